// Which keys a row sees, as a bit for each of 32 keys, and the masks that callers bring.
#pragma once

#include <neve/attention/batch.cuh>

namespace neve::attention {

// The bits of the keys in [first, end), for any two numbers.
__device__ inline uint32_t range_bits(int first, int end) {
  const auto below = [](int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); };
  return below(end) & ~below(first);
}

// Of 32 keys a lane holds 8, in tensor-core fragments. This is the distance of its i-th from its first.
__device__ constexpr int own_key(int i) { return i / 2 * 8 + i % 2; }
__device__ inline int first_own_key() { return threadIdx.x % 4 * 2; }

// Replaces the row's logits, or weights, whose bits are clear.
template <int kFragments, int kWords>
__device__ inline void hide_logits(float (&logits)[kFragments][4], int row, const uint32_t (&visible)[kWords],
                                   float hidden = -kInfinity) {
  static_assert(kFragments <= 4 * kWords && kWords <= 4,
                "a word covers four fragments, and a lane's bits fill one word");
  // One instruction makes predicates of a byte's bits, so the lane's own are brought together.
  uint32_t lane_bits = 0;
#pragma unroll
  for (int word = 0; word < kWords; ++word) lane_bits |= (visible[word] >> first_own_key() & 0x03030303) << 2 * word;
#pragma unroll
  for (int byte = 0; byte < 4; ++byte) {
#pragma unroll
    for (int bit = 0; bit < 8 && bit / 2 * 4 + byte < kFragments; ++bit) {
      if (!(lane_bits & 1u << (8 * byte + bit))) logits[bit / 2 * 4 + byte][2 * row + bit % 2] = hidden;
    }
  }
}

struct Mask {
  enum Kind {
    kNone,
    kOfKeys,   // Bool [requests, 1, 1, keys]. A hidden key is not even loaded.
    kAdded16,  // A bias in the queries' type, shaped [requests, heads, queries, keys].
    kAdded32,
    kBool,    // [requests, heads, queries, keys]
    kTree,    // Bool [tokens, new tokens]
    kPacked,  // Each request's [queries, keys], a bit each, from its byte in `offsets`.
  };

  // A row's entries for the keys from `first_key`. It hides no other key.
  struct Row {
    int64_t start;
    int first_key;
    uint32_t width;
  };

  Kind kind = kNone;
  const uint8_t* data = nullptr;
  int64_t request_stride = 0, head_stride = 0, token_stride = 0, columns = 0;
  int key_stride = 1;
  Indices offsets;

  Mask() = default;
  Mask(Tensor mask, Tensor packed_offsets) : offsets(packed_offsets) {
    if (!mask) return;
    data = mask.data<uint8_t>();
    columns = mask.size(mask.rank() - 1);
    if (mask.rank() == 1) {
      kind = kPacked;
      columns *= 8;
    } else if (mask.rank() == 2) {
      kind = kTree;
      token_stride = mask.stride(0);
    } else {
      request_stride = mask.stride(0);
      head_stride = mask.stride(1);
      token_stride = mask.stride(2);
      key_stride = mask.stride(3);
      const int bits = mask.dtype().bits;
      kind = bits == 32 ? kAdded32 : bits == 16 ? kAdded16 : head_stride || token_stride ? kBool : kOfKeys;
    }
  }

  __device__ bool is_added() const { return kind == kAdded16 || kind == kAdded32; }
  __device__ bool has_bits() const { return kind >= kBool; }

  // `shown_bits` is needed for no key before this one.
  __device__ int first_key_with_bits(const Request& r) const {
    return kind == kTree ? r.position(0) : has_bits() ? 0 : kMaxKeys;
  }

  __device__ bool hides_from_all(const Request& r, int key) const {
    return kind == kOfKeys && !data[r.index * request_stride + key * key_stride];
  }

  __device__ Row tree_row(const Request& r, int query) const {
    return {(r.first_token + query) * token_stride, r.position(0), static_cast<uint32_t>(clamp(columns, 0, r.queries))};
  }

  __device__ Row dense_row(const Request& r, int query, int head) const {
    return {r.index * request_stride + head * head_stride + query * token_stride, 0, static_cast<uint32_t>(r.keys)};
  }

  __device__ Row row(const Request& r, int query, int head) const {
    if (kind == kTree) return tree_row(r, query);
    if (kind != kPacked) return dense_row(r, query, head);
    const int64_t start = min(max(offsets.exact(0, r.index), int64_t{0}), columns / 8) * 8 + int64_t{query} * r.keys;
    return {start, 0, static_cast<uint32_t>(clamp(columns - start, 0, r.keys))};
  }

  // Returns which of the 32 keys from `key` the mask shows. Only the bits of keys that this lane holds mean anything.
  __device__ uint32_t shown_bits(const Row& row, int key) const {
    const int shift = kind == kPacked ? 3 : 0, first = key - row.first_key + first_own_key();
    const uint8_t* from = data + (row.start >> shift);
    const uint32_t bits_per_byte = 1 << shift, skipped = row.start & (bits_per_byte - 1);
    uint32_t shown = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t column = first + own_key(i), entry = skipped + column * key_stride;
      const uint32_t byte = column < row.width ? from[entry >> shift] : 0xFF;
      shown |= (byte >> (entry & (bits_per_byte - 1)) & 1) << own_key(i);
    }
    return shown << first_own_key();
  }

  // Finite entries stay finite in base 2, so that a row of a type's lowest value is a plain mean, as in PyTorch.
  template <class T>
  __device__ float added(const Row& row, int key) const {
    constexpr float kLowest = -1e38f;
    if (key >= row.width) return 0;
    const float entry = (reinterpret_cast<const T*>(data) + row.start)[static_cast<uint32_t>(key * key_stride)];
    if (std::is_same_v<T, bool>) return entry ? 0 : -kInfinity;
    return entry < kLowest && entry != -kInfinity ? kLowest : entry;
  }
};

}  // namespace neve::attention

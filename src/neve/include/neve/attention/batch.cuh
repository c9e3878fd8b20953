// A batch of requests, as every attention kernel sees it: whose rows and keys are where, and which keys a row sees.
#pragma once

#include <algorithm>
#include <neve/attention/softmax.cuh>
#include <neve/integer.cuh>
#include <neve/view.cuh>

namespace neve::attention {

// Keys and window sides are clamped to this, so that their sums fit an int.
constexpr int kMaxKeys = (1 << 30) - 1;

// Dense keys are a page for each request. Ragged ones are pages of one key, which a flat table would list in order.
enum class Layout { kPaged, kRagged, kDense };

// What every export takes.
struct Arguments {
  Tensor q, k, page_table, kv_lens, q_offsets, page_offsets, sinks, k_scales, v_scales, lse;
  double scale, softcap, k_scale, v_scale;
  int64_t window_left, window_right;
  bool batch_invariant;
};

struct Batch {
  Indices page_table, kv_lens, q_offsets, page_offsets;
  FloatTable sinks, k_scale, v_scale;
  float* lse;

  Layout layout;
  int requests, tokens, kv_heads, pages;  // Dense `tokens` are those of each request.
  int table_width, table_keys;            // What a row of the page table holds, in pages and in keys.
  Divisor q_heads, group, page_size;
  int window_left, window_right;
  float scale, softcap;  // With a cap, `scale` is already divided by it.
  bool batch_invariant;

  explicit Batch(const Arguments& a)
      : page_table(a.page_table), kv_lens(a.kv_lens), q_offsets(a.q_offsets), page_offsets(a.page_offsets),
        sinks(a.sinks, -kInfinity), k_scale(a.k_scales, a.k_scale), v_scale(a.v_scales, a.v_scale),
        lse(a.lse ? a.lse.data<float>() : nullptr), layout(a.q.rank() == 4   ? Layout::kDense
                                                           : a.k.rank() == 3 ? Layout::kRagged
                                                                             : Layout::kPaged),
        tokens(a.q.size(a.q.rank() - 3)), kv_heads(a.k.size(a.k.rank() - 2)), q_heads(a.q.size(a.q.rank() - 2)),
        group(q_heads.value / kv_heads), page_size(layout == Layout::kPaged ? a.k.size(1) : 1),
        window_left(clamp(a.window_left, 0, kMaxKeys)), window_right(clamp(a.window_right, 0, kMaxKeys)),
        scale(a.softcap != 0 ? a.scale / a.softcap : a.scale), softcap(a.softcap), batch_invariant(a.batch_invariant) {
    requests = layout == Layout::kDense ? a.q.size(0) : q_offsets ? a.q_offsets.size(0) - 1 : tokens;
    pages = layout == Layout::kRagged ? 1 : a.k.size(0);
    table_width = layout == Layout::kPaged ? a.page_table.size(a.page_table.rank() - 1) : a.k.size(a.k.rank() - 3);
    table_keys = clamp(int64_t{table_width} * page_size.value, 0, kMaxKeys);
  }
};

// A request's rows run through the heads of a KV head's group, then through its queries.
struct Request {
  int index, first_token, queries, keys, first_page;

  __device__ int position(int query) const { return keys - queries + query; }

  // The keys that a query sees are [first_key, end_key).
  __device__ int first_key(const Batch& b, int query) const { return max(position(query) - b.window_left, 0); }
  __device__ int end_key(const Batch& b, int query) const {
    return clamp(position(query) + 1 + b.window_right, 0, keys);
  }

  // What the table holds, which may be out of range.
  __device__ int page(const Batch& b, int key) const {
    return b.page_table.at(index, first_page + b.page_size.divide(key).quotient);
  }
};

__device__ inline int query_offset(const Batch& b, int index) {
  return b.q_offsets ? clamp(b.q_offsets[index], 0, b.tokens) : index;
}

// The first request from `earliest` that ends after the token, or `requests`. A whole warp calls it.
__device__ inline int owner_of(const Batch& b, int token, int earliest) {
  if (!b.q_offsets) return token;
  for (int first = earliest;; first += 32) {
    const int index = first + threadIdx.x % 32;
    const uint32_t later = __ballot_sync(kAllLanes, index >= b.requests || query_offset(b, index + 1) > token);
    if (later) return first + __ffs(later) - 1;
  }
}

// All that a schedule reads from memory about one request, clamped.
struct Lengths {
  int end_token, first_page, keys;

  bool operator==(const Lengths&) const = default;
};

__device__ inline Lengths read_lengths(const Batch& b, int index) {
  const int keys = b.kv_lens ? b.kv_lens[index] : kMaxKeys;
  int first_page = 0, capacity = b.table_keys;
  if (b.page_offsets) {
    first_page = clamp(b.page_offsets[index], 0, b.table_width);
    const uint32_t pages = clamp(b.page_offsets[index + 1], first_page, b.table_width) - first_page;
    capacity = min(uint64_t{pages} * static_cast<uint32_t>(b.page_size.value), uint64_t{kMaxKeys});
  }
  return {query_offset(b, index + 1), first_page, clamp(keys, 0, capacity)};
}

// What a head adds to its finished rows.
struct Finish {
  float sink, v_scale;

  __device__ Finish(float sink, float v_scale) : sink(sink * kLog2E), v_scale(v_scale) {}
  __device__ Finish(const Batch& b, int head) : Finish(b.sinks[head], b.v_scale[b.group.divide(head).quotient]) {}

  // Adds the sink to the row's mass, and returns what turns its unnormalised output into the result.
  __device__ float apply(Mass& mass) const {
    const float weight = mass.merge({sink, 1}).x;
    return mass.sum == 0 ? 0 : __fdividef(weight * v_scale, mass.sum);
  }
};

// The tokens of `q_offsets` from its first entry to its largest.
struct OwnedTokens {
  int first, end;
};

// The first `warps` warps of every block call it.
template <class T>
__device__ inline void zero_unowned_rows(const Batch& b, const Rows<T, 2>& out, OwnedTokens tokens, int warps) {
  const int before = tokens.first * b.q_heads.value, owned = tokens.end * b.q_heads.value - before;
  const int unowned = b.tokens * b.q_heads.value - owned, lane = threadIdx.x % 32;
  for (int i = blockIdx.x * warps + threadIdx.x / 32; i < unowned; i += gridDim.x * warps) {
    const int row = i < before ? i : i + owned;
    const auto [token, head] = b.q_heads.divide(row);
#pragma unroll 1
    for (int column = lane * 8; column < out.width; column += 32 * 8) {
      store(out.row(token, head) + column, Vector<T, 8>{});
    }
    if (b.lse && lane == 0) b.lse[row] = -kInfinity;
  }
}

}  // namespace neve::attention

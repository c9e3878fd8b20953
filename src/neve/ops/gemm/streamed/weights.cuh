// A warp's way through its chunks of the weights, and their products with x.
#pragma once

#include "../widen.cuh"
#include "problem.cuh"

namespace neve::gemm::streamed {

// A warp's place in the block's strips. It moves on a chunk at a time, from one strip into the next. One that `kCopies`
// brings chunks into shared memory, and any other only into L2.
template <bool kCopies, class Strips>
class Cursor {
 public:
  __device__ Cursor(const Problem& p, const Strips& strips, int chunk) : p_(p), strips_(strips) {
    const auto [strip, within] = p.chunks.divide(chunk);
    strip_ = strip;
    byte_ = within * kChunkBytes;
    enter_strip();
  }

  __device__ void advance() {
    byte_ += kChunkBytes;
    if (byte_ < p_.w.bytes.width) return;
    byte_ = 0;
    ++strip_;
    enter_strip();
  }

  // Eight lanes take a row. What lies past the end of K becomes zeros.
  __device__ void copy(Chunk& to, CachePolicy policy) const {
    const unsigned lane = threadIdx.x % 32, pair = lane / 8;
    // The address must not be a sum with a warp-uniform term; see `cp_async`.
    int first = shared_address(&to.runs[0][pair][Chunk::place_of(pair, lane % 8)]);
    forget(first);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      cp_async<16>(first + i * 4 * kChunkBytes, rows_[i] + byte_, byte_ + lane % 8 * kRunBytes < width_, policy);
    for_each_word([&](int index, const uint32_t* word, bool exists) {
      cp_async<4>(shared_address(&to.scales[index][lane % 16 / 2][lane % 2]), word, exists);
    });
  }

  // Two lanes take a row.
  __device__ void prefetch() const {
    if (byte_ + threadIdx.x / 16 % 2 * kHalfChunkBytes < width_) prefetch_l2(rows_[0] + byte_);
    for_each_word([](int, const uint32_t* word, bool exists) {
      if (exists) prefetch_l2(word);
    });
  }

 private:
  // Two lanes take turns at the words of a row's scales.
  template <class Visit>
  __device__ void for_each_word(Visit visit) const {
    const bool has_words = kWeightBits == 4 || (kWidens && p_.w.block_scales);
#pragma unroll
    for (int first = 0; first < kChunkWords && has_words; first += 2) {
      const int index = first + threadIdx.x / 16 % 2, byte = byte_ + index * (kChunkBytes / kChunkWords);
      if (index < kChunkWords) visit(index, scales_ + p_.w.block_scales.offset(byte * 8u / kWeightBits), byte < width_);
    }
  }

  // A row that does not exist repeats the last.
  __device__ void enter_strip() {
    const unsigned lane = fresh_thread_index() % 32;
    const Strip strip = strips_[min(strip_, strips_.count - 1)];
    const auto row = [&](int pair, bool lower) {
      return min(p_.row(strip.first_pair + min(pair, strip.pairs - 1), lower), p_.features - 1);
    };
    const int matrix = max(strip.matrix, 0), own = row(lane % 16 / 2, lane % 2);
    width_ = strip.matrix < 0 ? 0 : p_.w.bytes.width;
    if constexpr (kWidens) scales_ = p_.w.block_scales.row(matrix, own);
    if constexpr (kCopies) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        rows_[i] = p_.w.bytes.row(matrix, row(i % 2 * 4 + lane / 8, i / 2)) + lane % 8 * kRunBytes;
    } else {
      rows_[0] = p_.w.bytes.row(matrix, own) + lane / 16 * kHalfChunkBytes;
    }
  }

  const Problem& p_;
  const Strips& strips_;
  const char* rows_[kCopies ? 4 : 1];
  const uint32_t* scales_ = nullptr;
  int strip_, byte_, width_;
};

// A lane's run of an upper and a lower row, and the word of scales that covers each.
struct Runs {
  Vector<uint32_t, 4> codes[2];
  Vector<uint32_t, 2> scales;

  __device__ Runs(const Problem& p, const Chunk& chunk, int half) {
    const unsigned pair = threadIdx.x % 32 / 4, run = 4 * half + threadIdx.x % 4;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower)
      codes[lower] = load<4>(&chunk.runs[lower][pair][Chunk::place_of(pair, run)].x);
    if constexpr (kWidens) {
      scales = {__float_as_uint(1), __float_as_uint(1)};
      if (kWeightBits == 4 || p.w.block_scales) scales = load<2>(chunk.scales[run * kChunkWords / 8][pair]);
    }
  }

  // The two weights that meet word `i` of the run's vector `j` of x. The tensor cores sum over K in any order, so a
  // lane keeps the columns that it has read.
  template <class T>
  __device__ uint32_t widen(bool lower, int j, int i) const {
    const unsigned run = threadIdx.x % 4;
    const uint32_t own = codes[lower][i], word = scales[lower];
    if constexpr (!kWidens) return own;
    else if constexpr (kWeightsAre<int4>) return widen_int4<T>(own, j, scales.values, lower, true);
    else if constexpr (kWeightsAre<symmetric_int4>) return widen_symmetric_int4<T>(own, j, word >> run % 2 * 16, 0);
    else if constexpr (kWeightsAre<nvfp4>) return widen_nvfp4<T>(own, j, word >> run % 2 * 16, j / 2);
    else if constexpr (kWeightsAre<mxfp4>) return widen_mxfp4<T>(own, j, word >> run * 8, 0);
    else return widen_bytes<T>(codes[lower][2 * j + i / 2] >> i % 2 * 16, word, 0);
  }
};

// Sums go to two sets in turn, so that a product need not wait for the one before. Widening keeps them apart anyway.
constexpr int kSumSets = kWidens ? 1 : 2;

// `x` is where the lane's first vector of the chunk is staged, for each fragment of tokens.
template <int kFragments>
__device__ inline void multiply_chunk(float (&sums)[kSumSets][kFragments][4], const Runs (&halves)[2],
                                      const uint4* const (&x)[kFragments]) {
#pragma unroll
  for (int vector = 0; vector < 2 * kRunVectors; ++vector) {
    uint32_t a[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      a[i / 4][i % 4] = halves[vector / kRunVectors].widen<X>(i % 2, vector % kRunVectors, i / 2);
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const uint4 b = x[fragment][4 * vector];
      mma_m16n8k16<X>(sums[0][fragment], a[0], b.x, b.y);
      mma_m16n8k16<X>(sums[kSumSets - 1][fragment], a[1], b.z, b.w);
    }
  }
}

}  // namespace neve::gemm::streamed

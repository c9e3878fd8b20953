// Brings the scales of a stage's blocks into shared memory, from any layout.
//
// Copied by cp.async, the tokens' scales slow a large FP8 product by 5% (H100, 4096 x 7168 x 16384), so they go by TMA
// where their layout allows.
#pragma once

#include <neve/ptx/registers.cuh>
#include <neve/ptx/tma.cuh>

#include "operands.cuh"

namespace neve::gemm {

// An operand without scales along K has ones for them. All the block's threads call it.
template <class Tile>
__device__ inline void preset_scales(const Operands& p, typename Tile::Shared& shared) {
  if (!kScaleSpan || (p.w.block_scales && (kWidens || p.x.block_scales))) return;
  float* all = reinterpret_cast<float*>(shared.scales);
  for (int i = threadIdx.x; i < sizeof shared.scales / 4; i += Tile::kThreads) all[i] = 1;
  fence_proxy_async();
}

// A word for each of a tile's `kCount` rows, copied by `kThreads` threads. A producer warp gets about one instruction
// in ten cycles beside the consumers, so all that can be is worked out once for a work tile.
template <int kCount, int kThreads, bool kInBulk = false>
class RowScales {
 public:
  // `row_of(i)` is the operand's row for the tile's. `adjacent` is how many of the tile's rows follow each other in the
  // operand too, in runs of four that start on a multiple of 4. Past them it is not asked.
  template <class RowOf>
  __device__ RowScales(const ScaleWords& scales, int matrix, int adjacent, RowOf row_of)
      : scales_(scales), thread_(fresh_thread_index() % kThreads),
        adjacent_(kCount % 4 == 0 && scales.in_quads && adjacent % 4 == 0 ? adjacent : 0) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int own = thread_ + i * kThreads;
      if (i == 0 || !adjacent_ || (!kInBulk && 4 * i < kHeld))
        rows_[i] = scales.row(matrix, row_of(!adjacent_ ? own : kInBulk ? 0 : min(4 * own, adjacent_ - 4)));
    }
  }

  // For rows that all follow each other. One past the end repeats the last.
  __device__ RowScales(const ScaleWords& scales, Span span)
      : RowScales(scales, span.matrix, span.first % 4 == 0 ? max(span.count, 0) : 0,
                  [&](int i) { return span.count > 0 ? span.first + min(i, span.count - 1) : 0; }) {}

  __device__ void prefetch(int k) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (scales_ && (!adjacent_ || 4 * i < kHeld)) prefetch_l2(rows_[i] + scales_.offset(k));
    }
  }

  // A word past the end of K repeats the last, and meets only zeros.
  template <int kWords, int kRoom>
  __device__ void copy(uint32_t (&to)[kWords][kRoom], int k, int end_k, uint64_t& barrier) const {
    if (kCount == 0 || !scales_) return;
    if (!adjacent_) {
      copy_by_threads<1>(to, k, end_k);
    } else if constexpr (kInBulk) {
      static_assert(kWords == 1, "TMA would be asked for each word");
      if (thread_ < 32 && elect_sync())
        cp_async_bulk(shared_address(to), rows_[0] + scales_.offset(k), 4 * adjacent_, barrier);
    } else {
      copy_by_threads<4>(to, k, end_k);
    }
  }

 private:
  static constexpr int kHeld = ceil_div(kCount, kThreads);

  template <int kAtOnce, int kWords, int kRoom>
  __device__ void copy_by_threads(uint32_t (&to)[kWords][kRoom], int k, int end_k) const {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int64_t offset = scales_.offset(word == 0 ? k : min(k + word * kScaleSpan, end_k - 1));
#pragma unroll
      for (int i = 0; i * kThreads * kAtOnce < kCount; ++i) {
        const int row = (thread_ + i * kThreads) * kAtOnce;
        if ((i + 1) * kThreads * kAtOnce <= kCount || row < kCount)
          cp_async<4 * kAtOnce>(shared_address(&to[word][row]), rows_[i] + offset, true);
      }
    }
  }

  const ScaleWords& scales_;
  const unsigned thread_;
  const int adjacent_;
  const uint32_t* rows_[std::max(kHeld, 1)] = {};
};

// One word for each run of an unswapped tile's features, whose K starts at 0. A warp holds those of 32 stages, a lane
// for each, and loads the next 32 meanwhile.
template <int kRuns, int kRunLength>
class RunScales {
 public:
  __device__ RunScales(const ScaleWords& scales, Span span, int end_k) : scales_(scales), span_(span), end_k_(end_k) {
    load_next(0);
  }

  __device__ void copy(uint32_t (&to)[1][kRuns], unsigned k) {
    const unsigned turn = k / kBlock % 32;
    if (turn == 0) {
      memcpy(held_, next_, sizeof held_);
      load_next(k + 32 * kBlock);
    }
#pragma unroll
    for (int run = 0; run < kRuns && turn == threadIdx.x % 32; ++run) to[0][run] = held_[run];
  }

 private:
  __device__ void load_next(int k) {
    const int lane_k = k + threadIdx.x % 32 * kBlock;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int row = span_.first + min(run * kRunLength, span_.count - 1);
      next_[run] =
          scales_ && lane_k < end_k_ ? scales_.row(span_.matrix, row)[scales_.offset(lane_k)] : __float_as_uint(1);
    }
  }

  const ScaleWords& scales_;
  const Span span_;
  const int end_k_;
  uint32_t held_[kRuns], next_[kRuns];
};

}  // namespace neve::gemm

// Brings the scales of a stage's blocks into shared memory, from any layout.
//
// Copied by cp.async, the tokens' scales slow a large FP8 product by 5% (H100, 4096 x 7168 x 16384), so they go by TMA
// where their layout allows.
#pragma once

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

struct SameRow {
  __device__ explicit operator bool() const { return false; }
  __device__ int operator()(int row) const { return row; }
};

// A word for each of `kCount` rows, copied by `kThreads` threads.
template <int kCount, int kThreads>
class RowScales {
 public:
  // `source`, if true, says where each row of the span is gathered from.
  template <class Source = SameRow>
  __device__ RowScales(const ScaleWords& scales, Span span, Source source = {})
      : scales_(scales), thread_(threadIdx.x % kThreads), count_(scales ? span.count : 0) {
    // A row past the end repeats the last.
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      rows_[i] = scales.row(span.matrix, count_ > 0 ? source(span.first + min(thread_ + i * kThreads, count_ - 1)) : 0);
    first_ = scales.row(span.matrix, span.first);
    const auto words = reinterpret_cast<uintptr_t>(first_) / 4 | scales.column_stride | count_;
    in_bulk_ = tier::kTma && !source && scales.rows.value == 1 && scales.row_stride == 1 && words % 4 == 0;
  }

  __device__ void prefetch(int k) const {
#pragma unroll
    for (int i = 0; i < kHeld && count_ > 0; ++i) prefetch_l2(rows_[i] + scales_.offset(k));
  }

  // Fills the entries of each word of `to`, starting at `place`.
  template <int kWords, int kRoom>
  __device__ void copy(uint32_t (&to)[kWords][kRoom], int place, int k, int end_k, uint64_t& barrier) const {
    if (kCount == 0 || count_ <= 0) return;
    if (in_bulk_ && k + (kWords - 1) * kScaleSpan < end_k) {
      if constexpr (tier::kTma) {
        if (!elect_sync()) return;
#pragma unroll
        for (int word = 0; word < kWords; ++word)
          cp_async_bulk(shared_address(to[word] + place), first_ + scales_.offset(k + word * kScaleSpan), 4 * count_,
                        barrier);
      }
    } else {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const bool within = word == 0 || k + word * kScaleSpan < end_k;  // A word past the end becomes zeros.
        const int64_t offset = scales_.offset(within ? k + word * kScaleSpan : k);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          const int row = thread_ + i * kThreads;
          if (row < kCount) cp_async<4>(shared_address(&to[word][place + row]), rows_[i] + offset, within);
        }
      }
    }
  }

 private:
  static constexpr int kHeld = ceil_div(kCount, kThreads);

  const ScaleWords& scales_;
  const int thread_, count_;
  const uint32_t *first_, *rows_[std::max(kHeld, 1)];
  bool in_bulk_;
};

// One word for each run of an unswapped tile's features. A warp holds those of 32 stages, a lane for each.
template <int kRuns, int kRunLength>
class RunScales {
 public:
  __device__ RunScales(const ScaleWords& scales, Span span) : scales_(scales), span_(span) {}

  __device__ void look_ahead(int k, int end_k) {
    const int lane_k = k + threadIdx.x % 32 * kBlock;
    if (!scales_ || k % (32 * kBlock) != 0 || lane_k >= end_k) return;
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      held_[run] =
          scales_.row(span_.matrix, span_.first + min(run * kRunLength, span_.count - 1))[scales_.offset(lane_k)];
  }

  template <int kRoom>
  __device__ void copy(uint32_t (&to)[1][kRoom], int, int k, int, uint64_t&) const {
    if (!scales_ || k / kBlock % 32 != threadIdx.x % 32) return;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) to[0][run] = held_[run];
  }

 private:
  const ScaleWords& scales_;
  const Span span_;
  uint32_t held_[std::max(kRuns, 1)] = {};
};

}  // namespace neve::gemm

// Finds what makes a head's queries and keys fit INT8: the keys' mean, and a balance between the two for each column.
//
// Neither changes the softmax, so any estimate is right, and one from a few hundred rows is nearly the best.
#pragma once

#include <neve/reduce.cuh>
#include <neve/rows/access.cuh>

#include "problem.cuh"

namespace neve::dense_8_bit {

constexpr int kRowLanes = kWidth / 8, kSmoothingThreads = 512, kSamples = 256;

// Eight columns of a row, as they were loaded.
using Loaded = Words<8 * sizeof(Element)>;

// Zeros past the row's end.
__device__ inline Loaded load_columns(const Rows<const Element, 3>& rows, int request, int token, int head,
                                      int column) {
  return load_run<8, true>(rows.row(request, token, head) + column, rows.width - column);
}

// What is not finite must spoil only the rows that see it.
__device__ inline float tamed(float value) { return fabsf(value) < 0x1p50f ? value : 0; }

__device__ inline float fourth_root(float value) { return sqrtf(sqrtf(value)); }

// A block for each KV head of each request.
__global__ void __launch_bounds__(kSmoothingThreads) smoothing_kernel(const __grid_constant__ Problem p) {
  constexpr int kWarps = kSmoothingThreads / 32, kRowsAtOnce = kSmoothingThreads / kRowLanes;
  enum { kKeySums, kKeySquares, kQuerySquares, kMoments };
  __shared__ float of_warp[kMoments][kWarps][kWidth];
  __shared__ float2 totals[kWidth / 32];
  const auto [request, kv_head] = p.kv_heads.divide(blockIdx.x);
  const int column = threadIdx.x % kRowLanes * 8;
  admit_next_kernel();
  await_previous_kernel();
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *p.schedule.next_ticket = 0;
    for (int share = threadIdx.x; share < p.schedule.shares; share += kSmoothingThreads)
      p.schedule.handed_over[share] = 0;
  }

  const int own_column = threadIdx.x % kWidth;
  const float first_key = own_column < p.k.width ? tamed(p.k.row(request, 0, kv_head)[own_column]) : 0;
  float moments[kMoments][8] = {};
#pragma unroll
  for (int turn = 0; turn < kSamples / kRowsAtOnce; ++turn) {
    const int sample = turn * kRowsAtOnce + threadIdx.x / kRowLanes;
    const auto token_of = [&](int tokens) { return static_cast<int>((2 * sample + 1ll) * tokens / (2 * kSamples)); };
    const int head = kv_head * p.group.value + p.group.divide(sample).remainder;
    const auto q = to_floats<Element>(load_columns(p.q, request, token_of(p.queries), head, column));
    const auto k = to_floats<Element>(load_columns(p.k, request, token_of(p.keys), kv_head, column));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      moments[kKeySums][i] += tamed(k[i]);
      moments[kKeySquares][i] += tamed(k[i]) * tamed(k[i]);
      moments[kQuerySquares][i] += tamed(q[i]) * tamed(q[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < 8 * kMoments; ++i) {
    const float sum = moments[i / 8][i % 8] + __shfl_xor_sync(kAllLanes, moments[i / 8][i % 8], kRowLanes);
    if (threadIdx.x % 32 < kRowLanes) of_warp[i / 8][threadIdx.x / 32][column + i % 8] = sum;
  }
  __syncthreads();

  float means[kMoments] = {};
#pragma unroll
  for (int i = 0; i < kMoments * kWarps; ++i) {
    means[i / kWarps] += of_warp[i / kWarps][i % kWarps][own_column] / kSamples;
  }
  // The first key is often a sink, whose outliers set its tile's scale. They count as two standard deviations.
  const float lead = first_key - means[kKeySums], variance = means[kKeySquares] - means[kKeySums] * means[kKeySums];
  const float2 power{means[kQuerySquares], fmaxf(variance, lead * lead / 4)};
  const float2 sums{warp_reduce(fourth_root(power.x), Sum()), warp_reduce(fourth_root(power.y), Sum())};
  if (threadIdx.x < kWidth && threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = sums;
  __syncthreads();
  if (threadIdx.x >= kWidth) return;
  // A column that the sample found empty may not be so in other rows, so each counts as a little of the usual power.
  // That comes from a mean of roots, which a few outlying columns hardly raise.
  float2 root{};
#pragma unroll
  for (const float2 total : totals) root = {root.x + total.x / kWidth, root.y + total.y / kWidth};
  const auto floor_of = [](float mean) { return mean * mean * mean * mean / 512; };
  const float2 floor{floor_of(root.x), floor_of(root.y)};
  const bool has_both = fminf(floor.x, floor.y) > 0x1p-100f;
  Smoothing& smoothing = p.smoothing[blockIdx.x];
  smoothing.mean[threadIdx.x] = means[kKeySums];
  smoothing.balance[threadIdx.x] = has_both ? fourth_root(power.y + floor.y) / fourth_root(power.x + floor.x) : 1;
}

}  // namespace neve::dense_8_bit

// Turns partial results into output: at once for whole items, and in a second kernel for split ones.
#pragma once

#include <neve/attention/softmax.cuh>
#include <neve/ptx/grid.cuh>

#include "problem.cuh"

namespace neve::paged {

template <int kCount>
__device__ inline void add_scaled(Vector<float, kCount>& total, const Vector<float, kCount>& addend, float weight) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[i] = fmaf(addend[i], weight, total[i]);
}

// Eight columns of a row, over some of its keys.
struct Partial {
  Vector<float, 8> columns{};
  Mass mass;

  __device__ void raise_maximum(float maximum) {
    const float weight = mass.merge({maximum, 0}).x;
#pragma unroll
    for (float& column : columns.values) column *= weight;
  }

  // `other.mass.maximum` must not exceed ours.
  __device__ void add(const Partial& other) {
    const float weight = ex2(other.mass.maximum - softmax_origin(mass.maximum));
    add_scaled(columns, other.columns, weight);
    mass.sum = fmaf(other.mass.sum, weight, mass.sum);
  }
};

constexpr int kCombineWarps = 8, kCombineThreads = kCombineWarps * 32, kCombineRegisters = 80;
// Loads that a thread has in flight. Enough lanes share a vector that one batch, one wait for L2, suffices.
constexpr int kCombineBatch = 5;

// Merges the pieces over a few adjacent lanes, which take turns at them.
__device__ inline Partial merge_pieces(const Problem& p, const PieceRows& task, int index, uint32_t vector, int lanes,
                                       bool active) {
  Partial merged;
#pragma unroll 1
  for (int first = threadIdx.x & (lanes - 1); first < task.pieces && active; first += kCombineBatch * lanes) {
    await_previous_kernel();
    Partial batch[kCombineBatch];
    float maximum = -kInfinity;
#pragma unroll
    for (int i = 0; i < kCombineBatch; ++i) {
      const PartialRow& row = task.partial(p, first + i * lanes, index);
      if (first + i * lanes < task.pieces) batch[i] = {row.columns[vector], row.mass[0]};
    }
#pragma unroll
    for (const Partial& partial : batch) maximum = fmaxf(maximum, partial.mass.maximum);
    merged.raise_maximum(maximum);
#pragma unroll
    for (const Partial& partial : batch) merged.add(partial);
  }
  if (lanes == 1) return merged;

  float maximum = merged.mass.maximum;
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, distance));
  }
  merged.raise_maximum(maximum);
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (float& value : merged.columns.values) value += __shfl_xor_sync(kAllLanes, value, distance);
    merged.mass.sum += __shfl_xor_sync(kAllLanes, merged.mass.sum, distance);
  }
  return merged;
}

// Block b takes the item that block b of the first kernel continued. All blocks that did so share its rows,
// so each reads about as much, however the item was split. With `batch_invariant` a block has an item to itself.
__global__ void __maxnreg__(kCombineRegisters)
    combine_kernel(const __grid_constant__ Problem p, Divisor vectors_per_row) {
  // Everything but reading the partial results is done while the first kernel still runs.
  admit_next_kernel();
  fence_acquire_gpu();
  const PieceRows task = p.merge_tasks[blockIdx.x];
  if (task.pieces <= 1) return await_previous_kernel();
  const int log_lanes = min(32 - __clz((task.pieces - 1u) / kCombineBatch), 5);
  const int first = p.batch_invariant ? 0 : task.ordinal - 1, stride = p.batch_invariant ? 1 : task.pieces - 1;
  const int warp_vectors = 32 >> log_lanes, vectors = task.size() * vectors_per_row.value;

#pragma unroll 1
  for (int turn = first + threadIdx.x / 32 * stride; turn * warp_vectors < vectors; turn += kCombineWarps * stride) {
    const int vector = turn * warp_vectors + (threadIdx.x % 32 >> log_lanes);
    const auto [index, vector_in_row] = vectors_per_row.divide(vector);
    const auto [token, head] = task.place(p, min(index, task.size() - 1));
    const Finish finish(p, head);
    Partial merged = merge_pieces(p, task, index, vector_in_row, 1 << log_lanes, vector < vectors);
    Vector<float, 8> result{};
    add_scaled(result, merged.columns, finish.apply(merged.mass));
    if (vector >= vectors || threadIdx.x & ((1 << log_lanes) - 1)) continue;
    store(p.out.row(token, head) + vector_in_row * 8, result.to<Query>());
    if (p.lse && vector_in_row == 0) p.lse[token * p.q_heads.value + head] = merged.mass.lse();
  }
  await_previous_kernel();  // Without this wait, the stream could move on before the first kernel has ended.
}

}  // namespace neve::paged

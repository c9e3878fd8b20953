// Replaces the summaries of a cut request's parts by the states that those parts start from.
//
// A part takes a state S to M S + N, where N is its summary and M its transition matrix, or for a scan its decay.
// Values are independent, so a block takes a few through all the parts, in float32.
#pragma once

#include "plan.cuh"

namespace neve::recurrent::chunked {

constexpr int kJoinValues = 16, kJoinSlices = 4, kJoinThreads = kJoinSlices * kKeyDim;

// A thread takes one key. It holds some of the values, and multiplies all of them by a slice of M.
__global__ void __launch_bounds__(kJoinThreads)
    join_kernel(const __grid_constant__ Problem p, const __grid_constant__ Work work, const Divisor tiles) {
  constexpr int kHeld = kJoinValues / kJoinSlices, kSliceKeys = kKeyDim / kJoinSlices,
                kSharedKeys = kCorrects ? kKeyDim : 4;
  __shared__ alignas(16) float values[kSharedKeys][kJoinValues], sums[kJoinSlices][kJoinValues][kSharedKeys];
  const auto [item, tile] = tiles.divide(blockIdx.x);
  const auto [index, head] = p.heads.divide(item);
  const int key = threadIdx.x % kKeyDim, slice = threadIdx.x / kKeyDim, first = tile * kJoinValues + slice * kHeld;
  admit_next_kernel();
  await_previous_kernel();
  if (index >= work.plan->cut_count) return;
  const Segment segment = work.plan->segments()[index];
  if (segment.part > 0) return;

  const bool exists = first < p.v.width;
  Vector<float, kHeld> own{};
  const State initial = p.states.at(segment.initial_slot, head);
#pragma unroll
  for (int i = 0; i < kHeld && exists && key < p.k.width && segment.initial_slot >= 0; ++i)
    own[i] = initial.is_wide ? *initial.at<float>(key, first + i) : float(*initial.at<T>(key, first + i));

#pragma unroll 1
  for (int part = 0; part < segment.parts; ++part) {
    float* const summary = work.summaries.at(index + part, head).at<float>(0, 0);
    const bool is_last = part + 1 == segment.parts;
    Vector<float, kHeld> next{};
    float transition[kCorrects ? kSliceKeys : 1];
#pragma unroll
    for (int i = 0; i < kHeld && exists && !is_last; ++i) next[i] = summary[(first + i) * kKeyDim + key];
#pragma unroll
    for (int i = 0; i < (kCorrects ? kSliceKeys : 1) && !is_last; ++i)
      transition[i] = summary[p.v.width * kKeyDim + kCorrects * ((slice * kSliceKeys + i) * kKeyDim + key)];
#pragma unroll
    for (int i = 0; i < kHeld && exists; ++i) summary[(first + i) * kKeyDim + key] = own[i];
    if (is_last) return;

    if constexpr (kCorrects) {
      store(&values[key][slice * kHeld], own);
      __syncthreads();
      Vector<float, kJoinValues> partial{};
#pragma unroll
      for (int i = 0; i < kSliceKeys; ++i) {
        const Vector<float, kJoinValues> row = load<kJoinValues>(values[slice * kSliceKeys + i]);
#pragma unroll
        for (int value = 0; value < kJoinValues; ++value)
          partial[value] = fmaf(row[value], transition[i], partial[value]);
      }
#pragma unroll
      for (int value = 0; value < kJoinValues; ++value) sums[slice][value][key] = partial[value];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kHeld * kJoinSlices; ++i) next[i % kHeld] += sums[i / kHeld][slice * kHeld + i % kHeld][key];
    } else {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) next[i] = fmaf(own[i], transition[0], next[i]);
    }
    own = next;
  }
}

}  // namespace neve::recurrent::chunked

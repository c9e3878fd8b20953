// The kernel that goes by chunks, and the launches around it.
#pragma once

#include <neve/launch.cuh>

#include "consumer.cuh"
#include "join.cuh"
#include "producer.cuh"

namespace neve::recurrent::chunked {

template <bool kOutputs>
__global__ void __launch_bounds__(kThreads, 1)
    chunks_kernel(const __grid_constant__ Problem p, const __grid_constant__ Work work) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  await_previous_kernel();
  admit_next_kernel();
  if (blockIdx.x >= Item<kOutputs>::count(p, *work.plan)) return;
  const int consumers = 4 * Item<kOutputs>::groups(p, *work.plan);
  shared.barriers.init(1, consumers);
  __syncthreads();

  if (warp < kConsumerWarps) {
    if constexpr (kGroups > 1) setmaxnreg_inc<168>();
    if (warp < consumers) consume<kOutputs>(p, work, shared);
  } else {
    if constexpr (kGroups > 1) setmaxnreg_dec<88>();
    if (warp < kConsumerWarps + kStages) produce<kOutputs>(p, *work.plan, shared, warp - kConsumerWarps);
  }
}

// Blocks past the first wave let the GPU deal unequal items out as SMs come free. Any further items are taken in turns.
constexpr int kWaves = 4;

inline void launch(const Launcher& launcher, const Problem& p, const Work& work, int64_t most_segments) {
  const auto blocks_for = [&](int64_t segments, int values) {
    return std::min<int64_t>(segments * p.heads.value * ceil_div(values, kGroupValues), kWaves * work.sm_count);
  };
  launcher.launch<plan_kernel>(1, 32 * kPlanWarps, p, work);
  if (work.most_parts > 0) {
    const int64_t blocks = blocks_for(work.most_parts, p.v.width + kCorrects * kKeyDim);
    launcher.launch<chunks_kernel<false>, sizeof(Shared)>(blocks, kThreads, p, work);
    const Divisor tiles(ceil_div(p.v.width, kJoinValues));
    launcher.launch<join_kernel>(work.most_parts * p.heads.value * tiles.value, kJoinThreads, p, work, tiles);
  }
  launcher.launch<chunks_kernel<true>, sizeof(Shared)>(blocks_for(most_segments, p.v.width), kThreads, p, work);
}

}  // namespace neve::recurrent::chunked

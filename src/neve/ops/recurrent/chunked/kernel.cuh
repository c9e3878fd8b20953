// The kernel that goes by chunks, and the launches around it.
#pragma once

#include <neve/tensor_map.cuh>

#include "consumer.cuh"
#include "join.cuh"
#if CHANNEL_DECAYS
#include "channel_producer.cuh"
#else
#include "head_producers.cuh"
#endif

namespace neve::recurrent::chunked {

constexpr int kThreads = 32 * (kConsumers + kProducers);
// Where registers can move, they go to the consumers.
constexpr int kConsumerRegisters = kChannelDecays ? 152 : 168;
constexpr int kProducerRegisters = 256 - kConsumerRegisters;

template <bool kOutputs>
__global__ void __launch_bounds__(kThreads, 1)
    chunks_kernel(const __grid_constant__ Problem p, const __grid_constant__ Work work) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  await_previous_kernel();
  admit_next_kernel();
  const Items<kOutputs> items(p, *work.plan);
  if (blockIdx.x >= items.count) return;
  const int consumers = 4 * uniform(items.groups), producers = producers_beside(consumers);
  shared.item_barriers.init(1, consumers + producers);
  shared.barriers.init(kCorrects ? 1 : kScorers, consumers);
  if (threadIdx.x < kStages) {
    mbarrier_init(shared.loaded[threadIdx.x], 1);
    mbarrier_init(shared.scored[threadIdx.x], kScorers);
  }
  __syncthreads();
  if (warp == 0) deal<kOutputs>(p, *work.plan, shared, ItemRing(shared.item_barriers), true);

  if (warp < consumers) {
    setmaxnreg_inc<kConsumerRegisters>();
    consume<kOutputs>(p, work, shared);
  } else {
    setmaxnreg_dec<kProducerRegisters>();
    const int producer = warp < kConsumers ? kProducers + warp - consumers : warp - kConsumers;
    if (producer < producers) produce<kOutputs>(p, work, shared, producer, producers);
  }
}

inline void launch(const Launcher& launcher, const Problem& p, Work work, int64_t most_segments) {
  if constexpr (tier::kTma) {
    const auto map_of = [&](const auto& x, int heads) {
      return slab_map(x.data, {x.width, p.requests.tokens, heads, 1}, {x.strides[0], x.strides[1], 0}, kChunk);
    };
    const int heads = p.heads.value, key_heads = heads / p.group.value;
    work.maps = {map_of(p.q, key_heads), map_of(p.k, key_heads), map_of(p.v, heads), map_of(p.out, heads)};
  }
  const auto blocks_for = [&](int64_t segments, int values) {
    return std::min<int64_t>(segments * p.heads.value * ceil_div(values, kGroupValues), work.sm_count);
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

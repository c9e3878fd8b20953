// The prefill kernel around whichever `consume` was included before this, and its launch.
#pragma once

#include <neve/facts.h>
#include <neve/launch.cuh>

#include "merge.cuh"
#include "operands.cuh"
#include "prefetch.cuh"
#include "producer.cuh"
#include "work_list.cuh"

namespace neve::prefill {

constexpr int kThreads = (kConsumers + kProducers) * 32;

__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(shared_memory))));
  const uint32_t warp = uniform(threadIdx.x / 32);
  shared.query_barriers.init(kProducers, kHandsOver ? kRowWarps : kConsumers);
  shared.key_barriers.init(kProducers, kConsumers);
  if (kHandsOver) shared.value_barriers.init(kRowWarps, kRowWarps);
  else shared.value_barriers.init(kProducers, kConsumers);
  shared.item_barriers.init(1, kConsumers + kProducers);
  if constexpr (kConverts || k8Bit) {
    for (auto& landing : shared.landings) landing.init(1, 1);
  }
  if (threadIdx.x == 0) shared.last_slot = kNoSlot;
  write_rows_of_ones(shared.values);
  if constexpr (tier::kTma) {
    if (threadIdx.x == 0 && p.box_rows) {
      prefetch_tensormap(p.k.map);
      prefetch_tensormap((kLatent ? p.k_tail : p.v).map);
    }
    fence_proxy_async();
  }
  if constexpr (kValuesInKeys) prefetch_first_steps(p);
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();
  if constexpr (kValuesInKeys) fence_acquire_gpu();

  if (warp < kConsumers) {
    consume(p, shared, WarpTile{warp});
    merge_pieces(p, shared.last_slot, warp);
    if (p.q_offsets && p.fewest_queries == 1) zero_unowned_rows(p, p.out.inner(), p.work_list->owned, kConsumers);
  } else {
    setmaxnreg_dec<kProducerRegisters>();
    produce(p, shared, warp - kConsumers);
  }
}

// `partials` has a slot for each block, and any more are for split-KV.
inline void launch_attention(const Launcher& launcher, Problem& p, Tensor work_list, Tensor partials, int blocks) {
  p.work_list = work_list.data<WorkList>();
  p.slots = partials.data<Slot>();
  p.slot_count = partials.elements() / sizeof(Slot) - blocks;
  p.blocks = blocks;
  if (const char* knobs = getenv("KNOBS")) p.knobs = atoi(knobs);
  count_bands(p);
  expect_at_least("the size of the partial results", partials.elements(), blocks * sizeof(Slot));
  expect_at_least("the size of the work list", work_list.elements(),
                  sizeof(WorkList) + (kListThreads + p.bands) * sizeof(Band));
  if (p.bands > kListThreads) launcher.launch<list_many_kernel>(1, kListThreads, p);
  else if (!schedule_on_host(p)) launcher.launch<list_few_kernel>(1, kListThreads, p);
  launcher.launch<attention_kernel, sizeof(Shared)>(blocks, kThreads, p);
}

inline void list_facts(Facts& facts) {
  facts.add_line({{"list_bytes", sizeof(WorkList) + 2 * kListThreads * sizeof(Band)},
                  {"band_bytes", sizeof(Band)},
                  {"slot_bytes", sizeof(Slot)}});
}

}  // namespace neve::prefill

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

constexpr int kThreads = (kConsumers + kProducers + kConverters) * 32;

__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(shared_memory))));
  const uint32_t warp = uniform(threadIdx.x / 32);
  shared.query_barriers.init(kProducers, kHandsOver ? kRowWarps : kConsumers);
  // MLA's keys are read by the first warpgroup, and in 8 bits by the converters for the values.
  shared.key_barriers.init(kProducers, kHandsOver ? kRowWarps + k8Bit * kConverters : kConsumers);
  shared.value_barriers.init(kProducers, kConsumers);
  if (kHandsOver) shared.handover_barriers.init(kRowWarps, kRowWarps);
  shared.item_barriers.init(1, kThreads / 32);
  if constexpr (kConverts || k8Bit) {
    shared.landed_key_barriers.init(kProducers, 1);
    shared.landed_value_barriers.init(kProducers, 1);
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

  if (warp < kConsumers) {
    await_inputs();
    consume(p, shared, WarpTile{warp});
    merge_pieces(p, shared.last_slot, warp);
    if (p.q_offsets && p.fewest_queries == 1) zero_unowned_rows(p, p.out.inner(), p.work_list->owned, kConsumers);
  } else if (!kConverters || warp < kConsumers + kProducers) {
    if constexpr (!kFewHeads) setmaxnreg_dec<kProducerRegisters>();
    produce(p, shared, warp - kConsumers);
  } else if constexpr (kConverters > 0) {
    if constexpr (!kFewHeads) setmaxnreg_dec<kConverterRegisters>();
    await_inputs();
    convert(p, shared, warp - kConsumers - kProducers);
  }
}

// `partials` has a slot for each block, and any more are for split-KV.
inline void launch_attention(const Launcher& launcher, Problem& p, Tensor work_list, Tensor partials, int blocks) {
  p.work_list = work_list.data<WorkList>();
  p.slots = partials.data<Slot>();
  require(reinterpret_cast<uintptr_t>(p.slots) % kLineBytes == 0, "scratch must be aligned to 128 bytes");
  p.slot_count = partials.elements() / sizeof(Slot) - blocks;
  p.blocks = blocks;
  p.only_band = {.request = {0, 0, 1}, .requests = 1, .end_ticket = 1, .row_tiles = 1, .section_heads = 1, .splits = 1};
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
                  {"slot_bytes", sizeof(Slot)},
                  {"tile_rows", kRows},
                  {"step_keys", kKeys}});
}

}  // namespace neve::prefill

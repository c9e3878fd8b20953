// The producer warps: they walk through the items, and keep the rings of keys and of values full.
#pragma once

#include "converter.cuh"
#include "loads.cuh"
#include "schedule.cuh"

namespace neve::prefill {

// One warp's part in filling a ring. With `kLands` the rows go to the converters, and otherwise to the consumers.
template <bool kLands, int kStages>
class Filler {
 public:
  __device__ Filler(RingBarriers<kStages>& barriers, RingBarriers<kStages>& landed)
      : emptied_(barriers), filled_(kLands ? landed : barriers) {}

  __device__ int await_stage() {
    (kLands ? emptied_ : filled_).await_empty();
    emptied_.advance();
    return filled_.stage();
  }

  // `finish` must follow.
  template <class Rows>
  __device__ void start(const Problem& p, const Step& step, const Cache& cache, Rows rows) {
    if (kLatent && kConverts && p.format == Format::kPackedLatent) {
      gather_run_scales(rows, step.rows_in(p, cache.rows));
      cp_async_mbarrier_arrive(filled_.full_barrier());
    }
    if constexpr (tier::kTma) {
      if (step.by_tma) return load_boxes<kConverts>(p, step, cache, rows, filled_);
    }
    gather_rows(p, step, cache, rows);
    if (awaits_gather(p)) cp_async_commit_group();
    else filled_.commit_copies();
  }

  // `kLaterGathers` may have been started since.
  template <int kLaterGathers, class Rows>
  __device__ void finish(const Problem& p, const Step& step, const Cache& cache, Rows rows) {
    if (step.by_tma || !awaits_gather(p)) return;
    cp_async_wait_group<kLaterGathers>();
    if constexpr (kLands) widen_nvfp4(rows, step.rows_in(p, cache.block_scales), cache.rows.width);
    else fence_proxy_async();
    filled_.commit();
  }

 private:
  // The producer knows where NVFP4's scales are. And among steps that TMA loads, the consumers make no fence.
  __device__ static bool awaits_gather(const Problem& p) {
    return kLands ? kConverts && !kLatent && p.format == Format::kNvfp4 : p.box_rows != 0;
  }

  Ring<kStages> emptied_, filled_;
};

__device__ inline ValueTile& tile_for_values(ValueTile& stage) { return stage; }
__device__ inline ValueTile& tile_for_values(LandedValues& stage) { return stage.landed; }

// The last producer, which may have the fewest keys, also finds the items, and queues them for all the warps.
template <class Shared>
__device__ __forceinline__ void produce(const Problem& p, Shared& shared, int producer) {
  Ring queries(shared.query_barriers);
  Ring queue(shared.item_barriers), dealt(shared.item_barriers);
  Filler<kConverts, kTiling.key_stages> keys(shared.key_barriers, shared.landed_key_barriers);
  Filler<kConverts || k8Bit, kTiling.value_stages> values(shared.value_barriers, shared.landed_value_barriers);
  Converter converter(p, shared, producer);
  Dealer dealer;
  const bool deals = producer == kProducers - 1;

  // Code is slow until it is in the SM's cache. So the first item is dealt twice, and the first time while the list is
  // still being made.
  const int rehearsals = tier::kWgmma && deals && p.work_list;
#pragma unroll 1
  for (int left = rehearsals; left >= 0; --left) {
    if (left == 0) await_inputs();
    if (deals) dealer.deal_first(p, shared.items[0], shared.last_slot, left > 0);
  }
  if (deals) dealt.commit();

  for (;; queue.release()) {
    queue.await_full();
    const Item& item = shared.items[queue.stage()];
    const int steps = uniform(item.steps);
    if (steps == 0) break;
    const KeySource source(p, item);
    KeyFinder finder(p, item, source, producer * kProducerKeys);
    // Queries that go to registers free their tile at once. Others free it later than the keys' next stage.
    if (kTiling.queries_in_registers) load_queries(p, item, shared.queries, queries, producer);
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const KeyPlace place = finder.place(p);
      const uint32_t present = __ballot_sync(kAllLanes, place.page >= 0 || threadIdx.x % 32 >= keys_of_warp(producer));
      const Step step{source, place, finder.first_key(), present, p.box_rows && present == ~0u};
      const ListedStep listed = finder.listed_step();
      // Loads return in order, so a lookup must not follow a gather.
      if (left > 1) finder.advance(p, source);
      const int key_stage = keys.await_stage();
      if (threadIdx.x % 32 == 0) shared.presence[key_stage].of_producer[producer] = present;
      if constexpr (kSkips) {
        if (threadIdx.x % 32 == 0 && producer == 0) shared.presence[key_stage].step = listed;
      }
      const auto key_rows = [&] { return KeyRows::of_step(shared.keys[key_stage], producer); };
      keys.start(p, step, p.k, key_rows());

      // The values' stage is freed half a step after the keys', which leaves time for these.
      if (!kTiling.queries_in_registers && left == steps) [[unlikely]]
        load_queries(p, item, shared.queries, queries, producer);
      if (deals && left <= 2) [[unlikely]] {
        if (left == min(steps, 2) && !item.later_steps) dealer.draw(p);
        if (left == 1) {
          dealt.await_empty();
          dealer.deal(p, &item, shared.items[dealt.stage()], shared.last_slot);
          dealt.commit();
          finder.forget_loads();
        }
      }
      if constexpr (k8Bit && kLatent) {
        keys.template finish<0>(p, step, p.k, key_rows());
      } else {
        const auto value_rows = ValueRows::of_step(tile_for_values(shared.values[values.await_stage()]), producer);
        values.start(p, step, kLatent ? p.k : p.v, value_rows);
        keys.template finish<!k8Bit>(p, step, p.k, key_rows());
        values.template finish<0>(p, step, p.v, value_rows);
      }
      if constexpr (kConverts && !kConverters) converter.convert_step(step.first_key - producer * kProducerKeys);
    }
  }
  cp_async_wait_all();
}

}  // namespace neve::prefill

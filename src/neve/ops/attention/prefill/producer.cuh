// The producer warps: they walk through the items, and keep the rings of keys and of values full.
//
// Rows that need more work land behind a barrier of the warp's own. It works on the values of one step while the keys
// of the next are on their way, and on those keys while the next values are, so that it seldom waits for memory.
#pragma once

#include "loads.cuh"
#include "schedule.cuh"

namespace neve::prefill {

// One step of an item, as a warp sees it.
struct Step {
  const Item& item;
  KeyPlace place;
  bool by_tma;
};

// One warp's part in filling the stages. A step is `start_keys` and then `go_on`; an item ends with `finish_values`.
template <class Shared>
class Filler {
 public:
  __device__ Filler(const Problem& p, Shared& shared, int producer)
      : p_(p), shared_(shared), producer_(producer), keys_(shared.key_barriers), values_(shared.value_barriers),
        landed_keys_(shared.key_barriers), started_(shared.landings[producer]), landed_(shared.landings[producer]) {}

  __device__ int first() const { return producer_ * kProducerKeys; }
  __device__ int count() const {
    return kKeys == kProducers * kProducerKeys ? kProducerKeys : clamp(kKeys - first(), 0, kProducerKeys);
  }

  __device__ void start_keys(const Step& step, uint32_t present) {
    keys_.await_empty();
    if (threadIdx.x % 32 == 0) shared_.presence[keys_.stage()].of_producer[producer_] = present;
    if constexpr (kConverts) land(step, p_.k, key_rows(keys_));
    else start_final(step, p_.k, key_rows(keys_), keys_);
  }

  __device__ void go_on(const Step& step, bool follows_step) {
    if (follows_step) finish_values(step.item);
    if constexpr (kConverts) {
      // With two stages the values' is freed too late for the keys to wait.
      constexpr bool kValuesFirst = kTiling.value_stages > 2;
      if (kValuesFirst) start_values(step);
      convert<true>(step.item, step.place, key_rows(keys_), keys_);
      if (!kValuesFirst) start_values(step);
      earlier_ = step.place;
    } else {
      start_values(step);
      if (step.by_tma || !p_.box_rows) return;
      constexpr bool kHasFinalValues = !kValuesInKeys && !k8Bit;
      finish_gathered<kHasFinalValues>(keys_);
      if (kHasFinalValues) finish_gathered<0>(values_);
    }
  }

  __device__ void finish_values(const Item& item) {
    if constexpr (k8Bit) {
      auto& stage = shared_.values[values_.stage()];
      if constexpr (kLatent) {
        values_.await_empty();
        landed_keys_.await_full();
        transpose_codes(key_rows(landed_keys_), stage);
        landed_keys_.advance();
      } else {
        await_landing();
        transpose_codes(value_rows(stage.landed), stage);
      }
      fence_proxy_async();
      values_.commit();
    } else if constexpr (kConverts && !kValuesInKeys) {
      convert<false>(item, earlier_, value_rows(shared_.values[values_.stage()]), values_);
    }
  }

 private:
  __device__ KeyRows key_rows(const Ring<kTiling.key_stages>& ring) const {
    return {shared_.keys[ring.stage()], first(), count()};
  }
  __device__ ValueRows value_rows(ValueTile& tile) const { return {tile, first(), count()}; }

  __device__ void start_values(const Step& step) {
    if constexpr (!kValuesInKeys) {
      values_.await_empty();
      auto& stage = shared_.values[values_.stage()];
      if constexpr (k8Bit) land(step, p_.v, value_rows(stage.landed));
      else if constexpr (kConverts) land(step, p_.v, value_rows(stage));
      else start_final(step, p_.v, value_rows(stage), values_);
    }
  }

  // For rows that the consumers take as they land. If TMA loads other steps, `finish_gathered` must follow a gather.
  template <class Rows, int kStages>
  __device__ void start_final(const Step& step, const Cache& cache, Rows rows, Ring<kStages>& ring) {
    if constexpr (tier::kTma) {
      if (step.by_tma) return load_boxes<false>(p_, step.item, cache, rows, step.place, ring);
    }
    gather_rows(p_, step.item, cache, rows, step.place);
    if (p_.box_rows) cp_async_commit_group();
    else ring.commit_copies();
  }

  template <int kLaterGathers, int kStages>
  __device__ void finish_gathered(Ring<kStages>& ring) {
    cp_async_wait_group<kLaterGathers>();
    fence_proxy_async();
    ring.commit();
  }

  template <class Rows>
  __device__ void land(const Step& step, const Cache& cache, Rows rows) {
    if constexpr (tier::kTma) {
      if (step.by_tma) return load_boxes<kConverts>(p_, step.item, cache, rows, step.place, started_);
    }
    gather_rows(p_, step.item, cache, rows, step.place);
    started_.commit_copies();
  }

  __device__ void await_landing() {
    landed_.await_full();
    landed_.advance();
  }

  template <bool kOfKeys, class Rows, int kStages>
  __device__ void convert(const Item& item, KeyPlace place, Rows rows, Ring<kStages>& ring) {
    const Cache& cache = kOfKeys ? p_.k : p_.v;
    if (kLatent && p_.format == Format::kPackedLatent) {
      const RunScales scales(rows, place.in(cache.rows, p_, item), cache.rows.width);
      await_landing();
      widen_packed_latents(rows, scales);
    } else {
      await_landing();
      if (p_.format == Format::kE4m3) widen_fp8_rows<float8_e4m3fn>(rows);
      else if (p_.format == Format::kE5m2) widen_fp8_rows<float8_e5m2>(rows);
    }
    if constexpr (!kLatent) {
      if (p_.format == Format::kNvfp4) widen_nvfp4(rows, place.in(cache.block_scales, p_, item), cache.rows.width);
      if (kOfKeys && p_.rotates) rotate(p_, rows, place.key);
    }
    fence_proxy_async();
    ring.commit();
  }

  const Problem& p_;
  Shared& shared_;
  int producer_;
  Ring<kTiling.key_stages> keys_;
  Ring<kTiling.value_stages> values_;
  Ring<kTiling.key_stages> landed_keys_;
  Ring<2> started_, landed_;
  KeyPlace earlier_;
};

// A producer that works on its rows has fewer of them on their way. That matters where they come from memory.
__device__ inline bool prefetches_keys(const Problem& p, const Item& item) {
  const bool is_shared = p.chosen.positions ? bool(p.q_offsets) : item.request.queries * p.group.value > 4 * kRows;
  return ((kConverts || k8Bit) != bool(p.knobs & 1)) && !is_shared;
}

// The first producer also finds the items, and queues them for all the warps.
template <class Shared>
__device__ inline void produce(const Problem& p, Shared& shared, int producer) {
  Ring queries(shared.query_barriers);
  Ring queue(shared.item_barriers), dealt(shared.item_barriers);
  Filler filler(p, shared, producer);
  Dealer dealer;
  const auto deal = [&](const Item* previous) {
    dealt.await_empty();
    dealer.deal(p, previous, shared.items[dealt.stage()], shared.last_slot);
    dealt.commit();
  };

  if (producer == 0) {
    dealer.start(p);
    deal(nullptr);
  }
  for (;; queue.release()) {
    queue.await_full();
    const Item& item = shared.items[queue.stage()];
    const int steps = uniform(item.steps);
    if (steps == 0) break;
    int entry = item.top_key + filler.first() + threadIdx.x % kProducerKeys;
    KeyPlace place = find_key(p, item, entry);
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const uint32_t present = __ballot_sync(kAllLanes, place.page >= 0 || threadIdx.x % 32 >= filler.count());
      const Step step{item, place, p.box_rows && present == ~0u};
      filler.start_keys(step, present);

      // The values' stage is freed half a step after the keys', which leaves time for these.
      if (left == steps) load_queries(p, item, shared.queries, queries, producer);
      if (producer == 0 && left == min(steps, 2) && !item.later_steps) dealer.draw(p);
      if (left > 1) {
        place = find_key(p, item, entry -= kKeys);
        if ((kConverts || k8Bit || kLatent) && prefetches_keys(p, item)) prefetch_key(p, item, place);
      } else if (producer == 0) {
        deal(&item);
      }
      filler.go_on(step, left < steps);
    }
    filler.finish_values(item);
  }
  cp_async_wait_all();
}

}  // namespace neve::prefill

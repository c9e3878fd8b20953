// The consumers on Hopper. A warpgroup starts one step's Q K^T together with the P V of the step before, and then
// works on its softmax while another warpgroup's products run. The tensor cores stay busy if all that a warpgroup
// does between its products takes no longer than they do, so plain steps have a loop with nothing else in it.
#pragma once

#include <neve/ptx/barrier.cuh>

#include "logits.cuh"
#include "output.cuh"
#include "warpgroup_queries.cuh"

namespace neve::prefill {

constexpr int kWarpgroups = kConsumers / 4;

// Makes the warpgroups start their products in turn, so that each one's softmax runs under the others'.
class Turns {
 public:
  __device__ explicit Turns(int warpgroup) : own_(1 + warpgroup), next_(1 + (warpgroup + 1) % kWarpgroups) {
    if (warpgroup == kWarpgroups - 1) pass();
  }
  __device__ void await() const { bar_sync<256>(own_); }
  __device__ void pass() const { bar_arrive<256>(next_); }

 private:
  int own_, next_;
};

// An item's first step is cut to the keys that its rows see, rounded up to a multiple of this.
constexpr int kKeyGrain = 32;
// Steps with no soft cap have a loop without its branch, but the widest heads have no registers for two loops.
constexpr bool kHasUncappedLoop = kQkDim < 512 || !kExtras;

// Calls `visit` with the fewest fragments of scores that hold so many keys.
template <int kGrains = 1, class Visit>
__device__ inline void with_scores_for(int keys, Scores& scores, Visit visit) {
  constexpr int kHeld = kGrains * kKeyGrain < kKeys ? kGrains * kKeyGrain : kKeys;
  if (kHeld == kKeys || keys <= kHeld) visit(reinterpret_cast<float (&)[kHeld / 8][4]>(scores));
  else if constexpr (kHeld < kKeys) with_scores_for<kGrains + 1>(keys, scores, visit);
}

__device__ inline void consume(const Problem& p, Shared& shared, WarpTile tile) {
  setmaxnreg_inc<kConsumersRegisters / kWarpgroups>();
  Ring query_ring(shared.query_barriers);
  Ring keys(shared.key_barriers);
  Ring values(shared.value_barriers);
  const Turns turns(tile.warp / 4);

  for_each_item(p, shared, tile, [&](const Item& item, int steps, Output& output) {
    int steps_left = steps;
    StepRules rules(p, item);
    Softmax softmax;
    clear(output);
    WarpgroupQueries queries(shared, query_ring, tile);
    Scores scores;
    Weights weights;
    Presence presence;
    int live_keys;  // The keys that count in the step whose weights are held.

    const auto start_scores = [&](auto& scores) {
      queries.start(shared.keys[keys.stage()], [&](const auto&... operands) { wgmma<Element>(scores, operands...); });
      presence = shared.presence[keys.stage()];
    };
    const auto take_scores = [&](auto& scores) {
      pin(scores);
      keys.release();
      if (steps_left == 1) queries.finish();
    };
    const auto start_values = [&] {
      await_tile(p, values);
      pin(output);
      pin(weights);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) {
        if (k > 0 && 16 * k % kKeyGrain == 0 && 16 * k >= live_keys) break;
        start_product(output, weights[k], shared.values[values.stage()], 16 * k, tile.first_column());
      }
      wgmma_commit();
      live_keys = kKeys;
    };
    const auto finish_values = [&] {
      wgmma_wait<0>();
      pin(output);
      pin(weights);
      values.release();
    };

    live_keys = rules.live_keys(p, item, tile.first_row() | 63);
    await_tile(p, keys);
    bool weighed;
    with_scores_for(live_keys, scores, [&]<int kFragments>(float (&live)[kFragments][4]) {
      start_scores(live);
      wgmma_wait<0>();
      take_scores(live);
      weighed = kFragments < kKeys / 8;
      if constexpr (kFragments < kKeys / 8) rules.weigh_cut(p, item, tile, presence, live, softmax, weights);
      else rules.cap(p, item, scores);
    });

    // A soft cap is applied while the product with the values still runs.
    const auto take_plain_steps = [&](auto may_cap) {
#pragma unroll 1
      while (--steps_left > 0) {
        await_tile(p, keys);
        turns.await();
        start_scores(scores);
        start_values();
        turns.pass();
        wgmma_wait<1>();
        take_scores(scores);
        if constexpr (decltype(may_cap)::value) {
          if (kHasUncappedLoop || p.is_capped()) cap_scores(scores, item.factor);
        }
        const bool plain = rules.is_plain(presence);
        finish_values();
        if (!plain || !rules.try_weigh(scores, softmax, weights)) break;
      }
    };
#pragma unroll 1
    for (; steps_left > 0; weighed = false) {
      if (!weighed) {
        const Decay decay = rules.weigh(p, item, tile, presence, scores, softmax, weights);
        if (steps_left < steps) decay.apply(output);
      }
      if (kHasUncappedLoop && !p.is_capped()) take_plain_steps(std::false_type());
      else take_plain_steps(std::true_type());
    }
    start_values();
    finish_values();
    return softmax.masses();
  });
}

}  // namespace neve::prefill

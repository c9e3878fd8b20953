// The consumers on mma.sync. Each warp goes at its own pace, so one's softmax overlaps another's products. Where the
// registers allow, a warp holds two tiles of rows, which share each read of the keys and of the values.
#pragma once

#include "logits.cuh"
#include "output.cuh"

namespace neve::prefill {

struct ConsumerRings {
  Ring<1> queries;
  Ring<kTiling.key_stages> keys;
  Ring<kTiling.value_stages> values;
};

// A warp's tiles lie far apart, so that an item of few rows still has work for every warp.
template <int kTiles>
__device__ inline void attend(const Problem& p, Shared& shared, ConsumerRings& rings, uint32_t warp, const Item& item,
                              int steps) {
  const auto tile = [&](int i) { return WarpTile{warp + i * kConsumers}; };
  const bool has_rows = kTiles > 1 || tile(0).first_row() < item.rows;
  StepRules rules(p, item);
  Softmax softmax[kTiles];
  Output outputs[kTiles] = {};

  rings.queries.await_full();
#pragma unroll 1
  for (int steps_left = steps; steps_left > 0; --steps_left) {
    Scores scores[kTiles] = {};
    rings.keys.await_full();
    const Presence presence = shared.presence[rings.keys.stage()];
    if (has_rows) {
#pragma unroll
      for (int column = 0; column < kQkDim; column += 16) {
        uint32_t fragments[kTiles][4];
#pragma unroll
        for (int i = 0; i < kTiles; ++i) load_fragment(fragments[i], shared.queries, tile(i).first_row(), column);
        add_by_rows<Element>(scores, fragments, shared.keys[rings.keys.stage()], column);
      }
    }
    rings.keys.release();
    if (steps_left == 1) rings.queries.release();
    Weights weights[kTiles] = {};  // If unset, they would hold registers from step to step.
    if (has_rows) {
      const StepRules at_this_step = rules;
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        rules = at_this_step;
        rules.cap(p, item, scores[i]);
        rules.weigh(p, item, tile(i), presence, scores[i], softmax[i], weights[i]).apply(outputs[i]);
      }
    }
    rings.values.await_full();
    if (has_rows)
      add_by_columns<Element>(outputs, weights, shared.values[rings.values.stage()], tile(0).first_column());
    rings.values.release();
  }
  forget(warp);  // The addresses below must not hold registers through the steps.
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    Masses masses = softmax[i].masses();
    if (uniform(has_rows && item.piece < item.pieces)) write_tile(p, shared, item, tile(i), outputs[i], masses);
  }
}

__device__ inline void consume(const Problem& p, Shared& shared, WarpTile first) {
  ConsumerRings rings{Ring(shared.query_barriers), Ring(shared.key_barriers), Ring(shared.value_barriers)};
  for (Ring queue(shared.item_barriers);; queue.release()) {
    queue.await_full();
    const Item& item = shared.items[queue.stage()];
    const int steps = uniform(item.steps);
    if (steps == 0) break;
    if (kTiling.warp_tiles > 1 && uniform(first.first_row() + kRows / 2 < item.rows))
      attend<kTiling.warp_tiles>(p, shared, rings, first.warp, item, steps);
    else attend<1>(p, shared, rings, first.warp, item, steps);
  }
  if constexpr (kHasStoreBuffer) StoreBuffer<kValueDim>::await_sent();
}

}  // namespace neve::prefill

// The consumers of the portable tier, on mma.sync. Each warp goes at its own pace, so one's softmax overlaps
// another's products.
#pragma once

#include "logits.cuh"
#include "output.cuh"

namespace neve::prefill {

__device__ inline void consume(const Problem& p, Shared& shared, WarpTile tile) {
  Ring queries(shared.query_barriers);
  Ring keys(shared.key_barriers);
  Ring values(shared.value_barriers);
  for_each_item(p, shared, tile, [&](const Item& item, int steps, Output& output) {
    const bool has_rows = tile.first_row() < item.rows;
    StepRules rules(p, item);
    Softmax softmax;
    clear(output);

    queries.await_full();
#pragma unroll 1
    for (int steps_left = steps; steps_left > 0; --steps_left) {
      Scores scores = {};
      keys.await_full();
      const Presence presence = shared.presence[keys.stage()];
      if (has_rows) {
#pragma unroll
        for (int column = 0; column < kQkDim; column += 16) {
          uint32_t fragment[4];
          load_fragment(fragment, shared.queries, tile.first_row(), column);
          add_by_rows<Element>(scores, fragment, shared.keys[keys.stage()], column);
        }
      }
      keys.release();
      if (steps_left == 1) queries.release();
      Weights weights = {};  // If unset, they would hold registers from step to step.
      if (has_rows) {
        rules.cap(p, item, scores);
        rules.weigh(p, item, tile, presence, scores, softmax, weights).apply(output);
      }
      values.await_full();
      if (has_rows) add_by_columns<Element>(output, weights, shared.values[values.stage()], tile.first_column());
      values.release();
    }
    return softmax.masses();
  });
}

}  // namespace neve::prefill

// The consumers of the portable tier, on mma.sync. Each warp goes at its own pace, so one's softmax overlaps
// another's products.
#pragma once

#include "prefill_logits.cuh"
#include "prefill_output.cuh"

namespace neve::prefill {

__device__ inline void add_scores(Scores& scores, const uint32_t (&queries)[4], const KeyTile& keys, int column) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < kKeys / 8; n += 2) {
    uint32_t right[4];
    ldmatrix(right, keys.address(lane / 16 * 8 + lane % 8, column + lane / 8 % 2 * 8) + n * 8 * 128);
    mma_m16n8k16<Element>(scores[n], queries, right[0], right[1]);
    mma_m16n8k16<Element>(scores[n + 1], queries, right[2], right[3]);
  }
}

__device__ inline void add_values(Output& output, const Weights& weights, const ValueTile& values, WarpTile tile) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < kKeys / 16; ++k) {
#pragma unroll
    for (int n = 0; n < kWarpColumns / 8; n += 2) {
      uint32_t right[4];
      const uint32_t skipped = ValueTile::offset(16 * k, tile.first_column()) + ValueTile::offset(0, n / 8 * 64);
      ldmatrix_trans(right, values.address(lane % 16, n % 8 * 8 + lane / 16 * 8) + skipped);
      mma_m16n8k16<Element>(output[n], weights[k], right[0], right[1]);
      mma_m16n8k16<Element>(output[n + 1], weights[k], right[2], right[3]);
    }
  }
}

constexpr int kProducerRegisters = 0;  // Registers move on Hopper alone.

__device__ inline void consume(const Problem& p, Shared& shared, WarpTile tile) {
  Ring queries(shared.query_barriers);
  Ring keys(shared.key_barriers);
  Ring values(shared.value_barriers);
  for_each_item(p, shared, tile, [&](const Item& item, int steps, Output& output) {
    const bool has_rows = tile.first_row() < item.rows;
    StepRules rules(p, item);
    OnlineSoftmax softmax;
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
          tile.load_queries(fragment, shared.queries, column);
          add_scores(scores, fragment, shared.keys[keys.stage()], column);
        }
      }
      keys.release();
      if (steps_left == 1) queries.release();
      Weights weights;
      if (has_rows) rules.weigh(p, item, tile, presence, scores, softmax, weights).apply(output);
      values.await_full();
      if (has_rows) add_values(output, weights, shared.values[values.stage()], tile);
      values.release();
    }
    return softmax.masses();
  });
}

}  // namespace neve::prefill

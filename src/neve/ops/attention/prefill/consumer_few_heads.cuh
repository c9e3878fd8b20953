// The consumers of mla_few_heads.cu. K Q^T runs on wgmma, and leaves each warp 16 keys' scores. The warps pool these in
// shared memory. Each then makes all the weights, and multiplies them by a quarter of the values on mma.sync.
#pragma once

#include "logits.cuh"
#include "output.cuh"

namespace neve::prefill {

using TransposedScores = float[kRows / 8][4];

// Starts the product over the queries' columns from `kFirst` to `kEnd`, which are those that `half` holds.
template <int kFirst, int kEnd, class Half>
__device__ inline void start_scores(TransposedScores& scores, const Half& half, const QueryTile& queries) {
  wgmma_fence();
#pragma unroll
  for (int column = kFirst; column < kEnd; column += 16) {
    wgmma<Element>(scores, half.rows_from(0, column - kFirst), queries.rows_from(0, column), column > 0);
  }
  wgmma_commit();
}

__device__ inline void pool_scores(Scores& all, const TransposedScores& own, PooledScores& pool, int warp) {
  const int quad = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    pool.of_row[i / 4 * 8 + first + i % 2][16 * warp + i % 4 / 2 * 8 + quad] = own[i / 4][i % 4];
  }
  bar_sync<1, 32 * kConsumers>();
#pragma unroll
  for (int i = 0; i < kKeys / 4; ++i) {
    const Vector<float, 2> two = load<2>(&pool.of_row[i % 2 * 8 + quad][i / 2 * 8 + first]);
    all[i / 2][i % 2 * 2] = two[0];
    all[i / 2][i % 2 * 2 + 1] = two[1];
  }
}

__device__ inline void consume(const Problem& p, Shared& shared, WarpTile tile) {
  Ring queries(shared.query_barriers);
  Ring first_halves(shared.key_barriers);
  Ring second_halves(shared.value_barriers);
  for_each_item(p, shared, tile, [&](const Item& item, int steps, Output& output) {
    clear(output);
    StepRules rules(p, item);
    Softmax softmax;
    queries.await_full();
    fence_proxy_async();

#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const KeyTile& first_half = shared.keys[first_halves.stage()];
      const ValueTile& second_half = shared.values[second_halves.stage()];
      // The stage is always 0. Were that known, all the descriptors would be computed once, and spilled.
      const QueryTile& landed = (&shared.queries)[queries.stage()];
      TransposedScores own;
      await_tile(p, first_halves);
      start_scores<0, kSecondHalf>(own, first_half, landed);
      await_tile(p, second_halves);
      start_scores<kSecondHalf, kQkDim>(own, second_half, landed);
      const Presence presence = shared.presence[first_halves.stage()];
      const bool plain = rules.is_plain(presence);
      wgmma_wait<0>();
      pin(own);
      if (left == 1) queries.release();

      // A stage's pool is written again only once every warp has released that stage.
      Scores scores;
      pool_scores(scores, own, shared.handovers[second_halves.stage()], tile.warp);
      Weights weights;
      if (!plain || !rules.try_weigh(scores, softmax, weights)) [[unlikely]]
        rules.weigh(p, item, tile, presence, scores, softmax, weights).apply(output);

      const bool in_first = tile.first_column() < kSecondHalf;
      const KeyTile& values = in_first ? first_half : reinterpret_cast<const KeyTile&>(second_half);
      add_by_columns<Element>(output, weights, values, tile.first_column() % kSecondHalf);
      if (p.box_rows) fence_proxy_async();  // An ldmatrix may still be under way when TMA writes again.
      first_halves.release();
      second_halves.release();
    }
    return softmax.masses();
  });
}

}  // namespace neve::prefill

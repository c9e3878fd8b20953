// A chunk's L and P where a head has one decay: products of its keys and queries, times the decay between the two.
#pragma once

#include <neve/attention/tile_products.cuh>

#include "solve.cuh"

namespace neve::recurrent::chunked {

// Lane i has these for token i.
struct TokenScales {
  float log2_decay, beta;
  float key, query;  // What normalises them, and for the query the scale.
};

// Lane i gets the sum of the squares of row i.
__device__ inline float squared_norms(const KeyTile& tile) {
  const int row = threadIdx.x % 32;
  float sums[kChunk / 8][4] = {}, own = 0;
#pragma unroll
  for (int column = 0; column < kKeyDim; column += 16) {
#pragma unroll
    for (int block = 0; block < kChunk / 16; ++block) {
      uint32_t rows[4];
      attention::load_fragment(rows, tile, 16 * block, column);
      mma_m16n8k16<T>(sums[2 * block], rows, rows[0], rows[2]);
      mma_m16n8k16<T>(sums[2 * block + 1], rows, rows[1], rows[3]);
    }
  }
#pragma unroll
  for (int eight = 0; eight < kChunk / 8; ++eight) {
    const float held = own_row() % 2 ? sums[eight][eight % 2 * 2 + 1] : sums[eight][eight % 2 * 2];
    const float diagonal = __shfl_sync(kAllLanes, held, row % 8 * 4 + row % 8 / 2);
    if (row / 8 == eight) own = diagonal;
  }
  return own;
}

// Writes all that lies on or below the diagonal, and returns the factor of the lane's row of W.
template <bool kOutputs>
__device__ inline float write_scores(HeadStage& stage, Factors& factors, const TokenScales& own) {
  constexpr int kEights = kChunk / 8;
  float of_keys[kChunk / 16][kEights][4] = {}, of_queries[kChunk / 16][kEights][4] = {};
#pragma unroll 2
  for (int column = 0; column < kKeyDim; column += 16) {
    uint32_t keys[kChunk / 16][4], queries[4];
#pragma unroll
    for (int block = 0; block < kChunk / 16; ++block) {
      attention::load_fragment(keys[block], stage.k, 16 * block, column);
      if constexpr (kOutputs) attention::load_fragment(queries, stage.q, 16 * block, column);
#pragma unroll
      for (int eight = 0; eight < 2 * block + 2; ++eight) {
        const uint32_t low = keys[eight / 2][eight % 2], high = keys[eight / 2][eight % 2 + 2];
        if constexpr (kCorrects) mma_m16n8k16<T>(of_keys[block][eight], keys[block], low, high);
        if constexpr (kOutputs) mma_m16n8k16<T>(of_queries[block][eight], queries, low, high);
      }
    }
  }

  const auto of_token = [](float value, int token) { return __shfl_sync(kAllLanes, value, token); };
  const float since_start = warp_scan(own.log2_decay, Sum()), weight = own.key * own.beta;
  float2 columns[kEights][2];
#pragma unroll
  for (int down = 0; down < kEights; ++down) {
#pragma unroll
    for (int i = 0, token = 8 * down + own_column(); i < 2; ++i, ++token)
      columns[down][i] = {of_token(since_start, token), of_token(weight, token)};
    const int row = 8 * down + own_row();
    const float log2_decay = of_token(since_start, row), key = of_token(own.key, row), query = of_token(own.query, row);
#pragma unroll
    for (int across = 0; across <= down; ++across) {
      Vector<float, 2> lower, scores;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float between = ex2(log2_decay - columns[across][i].x) * columns[across][i].y;
        lower[i] = of_keys[down / 2][across][down % 2 * 2 + i] * key * between;
        scores[i] = of_queries[down / 2][across][down % 2 * 2 + i] * query * between;
      }
      if constexpr (kCorrects) store(element_of(stage.matrices, kLower, row, 8 * across + own_column()), lower);
      if constexpr (kOutputs) store(element_of(stage.matrices, kScores, row, 8 * across + own_column()), scores);
    }
  }

  const float whole = of_token(since_start, kChunk - 1), written = weight * ex2(whole - since_start);
  factors.keys[threadIdx.x % 32] = kCorrects ? own.key * ex2(since_start) : written;
  factors.queries[threadIdx.x % 32] = own.query * ex2(since_start);
  factors.decays[0] = ex2(whole);
  return written;
}

}  // namespace neve::recurrent::chunked

// Four warps' products of their registers with a tile, in either tier. With wgmma they run until they are awaited.
#pragma once

#include <neve/attention/tile_products.cuh>

#include "stage.cuh"

namespace neve::recurrent::chunked {

// Visits each pair of neighbouring columns of some sums, with the step and the word that it has in a left operand.
template <int kFragments, class Visit>
__device__ inline void for_each_pair(float (&sums)[kFragments][4], Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) visit(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1], i / 4, i % 4);
}

// sums = left tile^T, or += with `adds`, over runs of 16 of the tile's columns, `stride` apart.
template <int kFragments, int kSteps, class Tile>
__device__ inline void start_by_rows(float (&sums)[kFragments][4], const uint32_t (&left)[kSteps][4], const Tile& tile,
                                     int column, int stride, bool adds) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments && !tier::kWgmma && !adds; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if constexpr (tier::kWgmma) wgmma<T>(sums, left[step], tile.rows_from(0, column + stride * step), adds || step > 0);
    else attention::add_by_rows<T>(sums, left[step], tile, column + stride * step);
  }
}

// sums += left tile.
template <int kFragments, int kSteps, class Tile>
__device__ inline void start_by_columns(float (&sums)[kFragments][4], const uint32_t (&left)[kSteps][4],
                                        const Tile& tile) {
  if constexpr (tier::kWgmma) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) wgmma<T>(sums, left[step], tile.columns_from(16 * step, 0), true);
  } else {
    attention::add_by_columns<T>(sums, left, tile, 0);
  }
}

// `start` starts a batch of products, whose registers that it reads are given.
template <class Start, class... Registers>
__device__ inline void as_batch(Start start, Registers&... registers) {
  if constexpr (tier::kWgmma) {
    (pin(registers), ...);
    wgmma_fence();
  }
  start();
  if constexpr (tier::kWgmma) wgmma_commit();
}

// Waits for all batches but so many of the latest, and so for these sums.
template <int kUnfinished, class Sums>
__device__ inline void await_batch(Sums& sums) {
  if constexpr (tier::kWgmma) {
    wgmma_wait<kUnfinished>();
    pin(sums);
  }
}

}  // namespace neve::recurrent::chunked

// A warp's products with a tile in shared memory, on mma.sync.
#pragma once

#include <neve/ptx/products_8_bit.cuh>
#include <neve/swizzled_tile.cuh>

namespace neve::attention {

// The left operand for 16 rows and 16 columns.
template <class Tile>
__device__ inline void load_fragment(uint32_t (&fragment)[4], const Tile& tile, int row, int column) {
  ldmatrix(fragment, tile.address(row + threadIdx.x % 16, column + threadIdx.x % 32 / 16 * 8));
}

// sums += left tile^T, over the tile's 16 columns from `column`. In FP8 each column is a pair of values.
template <class T, int kFragments, class Tile>
__device__ inline void add_by_rows(float (&sums)[kFragments][4], const uint32_t (&left)[4], const Tile& tile,
                                   int column) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < kFragments; n += 2) {
    uint32_t right[4];
    ldmatrix(right, tile.address(lane / 16 * 8 + lane % 8, column + lane / 8 % 2 * 8) + n * 8 * 128);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (sizeof(T) == 1) mma_m16n8k32<T, T>(sums[n + i], left, right[2 * i], right[2 * i + 1]);
      else mma_m16n8k16<T>(sums[n + i], left, right[2 * i], right[2 * i + 1]);
    }
  }
}

// sums += left tile, for the tile's columns from `first_column`, a multiple of 64.
template <class T, int kFragments, int kSteps, class Tile>
__device__ inline void add_by_columns(float (&sums)[kFragments][4], const uint32_t (&left)[kSteps][4], const Tile& tile,
                                      int first_column) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
#pragma unroll
    for (int n = 0; n < kFragments; n += 2) {
      uint32_t right[4];
      const uint32_t skipped = Tile::offset(16 * k, first_column) + Tile::offset(0, n / 8 * 64);
      ldmatrix_trans(right, tile.address(lane % 16, n % 8 * 8 + lane / 16 * 8) + skipped);
      mma_m16n8k16<T>(sums[n], left[k], right[0], right[1]);
      mma_m16n8k16<T>(sums[n + 1], left[k], right[2], right[3]);
    }
  }
}

}  // namespace neve::attention

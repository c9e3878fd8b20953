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

// sums += left tile^T, over the tile's 16 columns from `column`. In FP8 each column is a pair of values. The reads of
// shared memory bound mma.sync, so several left operands may share them.
template <class T, int kLefts, int kFragments, class Tile>
__device__ inline void add_by_rows(float (&sums)[kLefts][kFragments][4], const uint32_t (&left)[kLefts][4],
                                   const Tile& tile, int column) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < kFragments; n += 2) {
    uint32_t right[4];
    ldmatrix(right, tile.address(lane / 16 * 8 + lane % 8, column + lane / 8 % 2 * 8) + n * 8 * 128);
#pragma unroll
    for (int product = 0; product < 2 * kLefts; ++product) {
      const int own = product / 2, i = product % 2;
      if constexpr (sizeof(T) == 1) mma_m16n8k32<T, T>(sums[own][n + i], left[own], right[2 * i], right[2 * i + 1]);
      else mma_m16n8k16<T>(sums[own][n + i], left[own], right[2 * i], right[2 * i + 1]);
    }
  }
}

// sums += left tile, for the tile's columns from `first_column`, a multiple of 64.
template <class T, int kLefts, int kFragments, int kSteps, class Tile>
__device__ inline void add_by_columns(float (&sums)[kLefts][kFragments][4], const uint32_t (&left)[kLefts][kSteps][4],
                                      const Tile& tile, int first_column) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
#pragma unroll
    for (int n = 0; n < kFragments; n += 2) {
      uint32_t right[4];
      const uint32_t skipped = Tile::offset(16 * k, first_column) + Tile::offset(0, n / 8 * 64);
      ldmatrix_trans(right, tile.address(lane % 16, n % 8 * 8 + lane / 16 * 8) + skipped);
#pragma unroll
      for (int own = 0; own < kLefts; ++own) {
        mma_m16n8k16<T>(sums[own][n], left[own][k], right[0], right[1]);
        mma_m16n8k16<T>(sums[own][n + 1], left[own][k], right[2], right[3]);
      }
    }
  }
}

template <class T>
__device__ inline T (&as_array_of_one(T& value))[1] {
  return reinterpret_cast<T(&)[1]>(value);
}

template <class T, int kFragments, class Tile>
__device__ inline void add_by_rows(float (&sums)[kFragments][4], const uint32_t (&left)[4], const Tile& tile,
                                   int column) {
  add_by_rows<T>(as_array_of_one(sums), as_array_of_one(left), tile, column);
}

template <class T, int kFragments, int kSteps, class Tile>
__device__ inline void add_by_columns(float (&sums)[kFragments][4], const uint32_t (&left)[kSteps][4], const Tile& tile,
                                      int first_column) {
  add_by_columns<T>(as_array_of_one(sums), as_array_of_one(left), tile, first_column);
}

}  // namespace neve::attention

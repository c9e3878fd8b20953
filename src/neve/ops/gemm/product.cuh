// The product of one slab of a stage, 128 bytes of x deep, on either tier. A warp has 16 rows and all of a part's
// columns. On Hopper it runs asynchronously.
#pragma once

#include <neve/ptx/products_8_bit.cuh>

#include "tile.cuh"

namespace neve::gemm {

constexpr int kSteps = 4;  // In a slab, of 16 of its columns each.

using RegisterRows = uint32_t[kSteps][4];
using SharedRows = Descriptor<false>[kSteps];

// A descriptor of the first stage, moved on to another: less work than making it anew.
template <class Tile>
__device__ inline Descriptor<false> in_stage(Descriptor<false> first, int stage) {
  const uint32_t low = static_cast<uint32_t>(first.bits) + stage * (sizeof(typename Tile::Stage) / 16);
  return {first.bits >> 32 << 32 | low};
}

// `row` is the first of the warp's 16.
template <class Tile, class Rows>
__device__ inline void take_rows(Rows& rows, const typename Tile::Stage* stages, int stage, int row, int slab) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int column = slab * kSlabColumns + step * 16;
    if constexpr (NEVE_HOPPER) rows[step] = in_stage<Tile>(stages->rows.rows_from(row & -kGroupRows, column), stage);
    else ldmatrix(rows[step], stages[stage].rows.address(row + lane % 16, column + lane / 16 * 8));
  }
}

// sums = rows * columns, plus sums if `adds`. The columns start at the tile's row `first`.
template <class Tile, int kFragments, class Rows>
__device__ inline void start_product(Partial (&sums)[kFragments][4], Rows& rows, const typename Tile::Stage* stages,
                                     int stage, int first, int slab, bool adds) {
  using A = typename Tile::RowType;
  using B = typename Tile::ColumnType;
  if constexpr (NEVE_HOPPER) {
    if constexpr (std::is_same_v<Rows, RegisterRows>) pin(rows);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto b = in_stage<Tile>(stages->columns.rows_from(first, slab * kSlabColumns + step * 16), stage);
      if constexpr (kXBits == 16) wgmma<X>(sums, rows[step], b, adds || step > 0);
      else wgmma_8_bit<A, B>(sums, rows[step], b, adds || step > 0);
    }
    wgmma_commit();
  } else {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4 * kFragments && !adds; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        uint32_t b[4];
        const int column = slab * kSlabColumns + step * 16 + lane / 8 * 8;
        ldmatrix(b, stages[stage].columns.address(first + 8 * i + lane % 8, column));
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if constexpr (kXBits == 16) mma_m16n8k16<X>(sums[i], rows[step + j], b[2 * j], b[2 * j + 1]);
          else mma_m16n8k32<A, B>(sums[i], rows[step + j], b[2 * j], b[2 * j + 1]);
        }
      }
    }
  }
}

// Until at most so many of the latest products are unfinished.
template <int kUnfinished>
__device__ inline void await_products() {
  if constexpr (NEVE_HOPPER) wgmma_wait<kUnfinished>();
}

}  // namespace neve::gemm

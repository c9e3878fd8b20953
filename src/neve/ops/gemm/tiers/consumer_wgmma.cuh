// The GEMMs' products on wgmma, which runs asynchronously and can read both operands from shared memory.
// product.cuh describes the functions.
#pragma once

#include <neve/ptx/products_8_bit.cuh>

#include "../tile.cuh"

namespace neve::gemm {

using PlainRows = Descriptor<false>[kSteps];

// Moving the first stage's descriptor on to another stage is less work than making it anew.
template <class Tile>
__device__ inline Descriptor<false> in_stage(Descriptor<false> first, int stage) {
  const uint32_t low = static_cast<uint32_t>(first.bits) + stage * (sizeof(typename Tile::Stage) / 16);
  return {first.bits >> 32 << 32 | low};
}

template <class Tile, class Rows>
__device__ inline void take_rows(Rows& rows, const typename Tile::Stage* stages, int stage, int row, int slab) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int column = slab * kSlabColumns + step * 16;
    rows[step] = in_stage<Tile>(stages->rows.rows_from(row & -kGroupRows, column), stage);
  }
}

template <class Tile, int kFragments, class Rows>
__device__ inline void start_product(Partial (&sums)[kFragments][4], Rows& rows, const typename Tile::Stage* stages,
                                     int stage, int first, int slab, bool adds) {
  if constexpr (std::is_same_v<Rows, RegisterRows>) pin(rows);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto b = in_stage<Tile>(stages->columns.rows_from(first, slab * kSlabColumns + step * 16), stage);
    if constexpr (kXBits == 16) wgmma<X>(sums, rows[step], b, adds || step > 0);
    else wgmma_8_bit<typename Tile::RowType, typename Tile::ColumnType>(sums, rows[step], b, adds || step > 0);
  }
  wgmma_commit();
}

template <int kUnfinished>
__device__ inline void await_products() {
  wgmma_wait<kUnfinished>();
}

}  // namespace neve::gemm

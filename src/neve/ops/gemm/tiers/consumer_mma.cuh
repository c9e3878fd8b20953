// The GEMMs' products on mma.sync, whose operands pass through registers. product.cuh describes the functions.
#pragma once

#include <neve/ptx/products_8_bit.cuh>

#include "../tile.cuh"

namespace neve::gemm {

using PlainRows = RegisterRows;

template <class Tile>
struct StageView {
  const typename Tile::Stage& tiles;

  __device__ StageView(const typename Tile::Stage* stages, int stage) : tiles(stages[stage]) {}
};

template <class Tile, class Rows>
__device__ inline void take_rows(Rows& rows, const StageView<Tile>& stage, int row, int slab) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int column = slab * kSlabColumns + step * 16;
    ldmatrix(rows[step], stage.tiles.rows.address(row + lane % 16, column + lane / 16 * 8));
  }
}

// Multiplies each part's rows by the same columns, which it reads once.
template <class Tile, int kParts, int kFragments>
__device__ inline void add_products(Partial (&sums)[kParts][kFragments][4], RegisterRows (&rows)[kParts],
                                    const StageView<Tile>& stage, int first, int first_step) {
  using A = typename Tile::RowType;
  using B = typename Tile::ColumnType;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      uint32_t b[4];
      const int column = (first_step + step) * 16 + lane / 8 * 8;
      ldmatrix(b, stage.tiles.columns.address(first + 8 * i + lane % 8, column));
#pragma unroll
      for (int product = 0; product < 2 * kParts; ++product) {
        const int j = product / kParts, part = product % kParts;
        if constexpr (kXBits == 16) mma_m16n8k16<X>(sums[part][i], rows[part][step + j], b[2 * j], b[2 * j + 1]);
        else mma_m16n8k32<A, B>(sums[part][i], rows[part][step + j], b[2 * j], b[2 * j + 1]);
      }
    }
  }
}

template <class Tile, int kFragments>
__device__ inline void start_product(Partial (&sums)[kFragments][4], RegisterRows& rows, const StageView<Tile>& stage,
                                     int first, int first_step, bool adds) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments && !adds; ++i) sums[i / 4][i % 4] = 0;
  add_products(reinterpret_cast<Partial(&)[1][kFragments][4]>(sums), reinterpret_cast<RegisterRows(&)[1]>(rows), stage,
               first, first_step);
}

// mma.sync has finished when it returns.
template <int kUnfinished>
__device__ inline void await_products() {}

}  // namespace neve::gemm

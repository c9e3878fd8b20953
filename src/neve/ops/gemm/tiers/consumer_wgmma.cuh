// The GEMMs' products on wgmma, which runs asynchronously and can read both operands from shared memory.
// product.cuh describes the functions.
#pragma once

#include <neve/ptx/products_8_bit.cuh>
#include <neve/ptx/registers.cuh>

#include "../tile.cuh"

namespace neve::gemm {

using PlainRows = Descriptor<false>[kSteps];

// Every descriptor is the stage's own plus a constant, which costs one uniform instruction.
template <class Tile>
class StageView {
 public:
  __device__ StageView(const typename Tile::Stage* stages, int stage) : first_(stages->columns.rows_from(0, 0)) {
    low_ = static_cast<uint32_t>(first_.bits) + stage * (sizeof(typename Tile::Stage) / 16);
    forget(low_);
  }

  __device__ Descriptor<false> rows(int row, int column) const {
    return moved(Tile::RowTile::offset(0, column) / 16 + row * 8 - sizeof(typename Tile::RowTile) / 16);
  }
  __device__ Descriptor<false> columns(int row, int column) const {
    return moved(Tile::ColumnTile::offset(0, column) / 16 + row * 8);
  }

 private:
  __device__ Descriptor<false> moved(uint32_t by) const { return {first_.bits >> 32 << 32 | low_ + by}; }

  Descriptor<false> first_;
  int low_;
};

template <class Tile, class Rows>
__device__ inline void take_rows(Rows& rows, const StageView<Tile>& stage, int row, int slab) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) rows[step] = stage.rows(row & -kGroupRows, slab * kSlabColumns + step * 16);
}

template <class Tile, int kFragments, class Row>
__device__ inline void start_product(Partial (&sums)[kFragments][4], Row (&rows)[kSteps], const StageView<Tile>& stage,
                                     int first, int first_step, bool adds) {
  if constexpr (std::is_array_v<Row>) pin(rows);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto b = stage.columns(first, (first_step + step) * 16);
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

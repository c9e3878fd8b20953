// Merges the pieces of split items, in the pieces' own order. The blocks that computed an item share the work.
//
// A block starts on this only when no ticket is left. Whatever it then waits for is in the hands of a block that
// is running, and that waits for no other before it has written its pieces. So the grid need not be resident at once.
#pragma once

#include "output.cuh"

namespace neve::prefill {

// A slice is a warp's rows by so many columns.
constexpr int kSliceColumns = 32, kSliceFragments = kSliceColumns / 8, kRowSlices = kValueDim / kSliceColumns;

__device__ inline void merge_slice(const Problem& p, const Item& item, uint32_t slice) {
  // The loads for so many pieces are in flight together.
  constexpr int kBatch = 4;
  const uint32_t lane = threadIdx.x % 32, column = slice % kRowSlices * kSliceColumns;
  const WarpTile tile{slice / kRowSlices + column / kWarpColumns * kRowWarps};
  const auto partial = [&](int piece) -> PartialRows& { return p.slots[item.first_slot + piece].of_warp[tile.warp]; };
  spin_until([&] { return uniform(ld_acquire(partial(0).finished_pieces)) == item.pieces; });

  Masses total = {};
  float output[kSliceFragments][4] = {};
#pragma unroll 1
  for (int first = 0; first < item.pieces; first += kBatch) {
    Masses masses[kBatch] = {};
    Vector<float, 4> parts[kBatch][kSliceFragments] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= item.pieces) continue;
      const PartialRows& theirs = partial(first + i);
      masses[i] = theirs.mass[lane];
#pragma unroll
      for (int n = 0; n < kSliceFragments; ++n) parts[i][n] = theirs.output[column % kWarpColumns / 8 + n][lane];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float2 weights[2] = {total[0].merge(masses[i][0]), total[1].merge(masses[i][1])};
#pragma unroll
      for (int j = 0; j < 4 * kSliceFragments; ++j) {
        float& sum = output[j / 4][j % 4];
        sum = fmaf(sum, weights[j % 4 / 2].x, parts[i][j / 4][j % 4] * weights[j % 4 / 2].y);
      }
    }
  }
  write_rows(p, item, tile, column, output, total);
}

__device__ inline void merge_pieces(const Problem& p, int last_slot, int warp) {
#pragma unroll 1
  for (int slot = uniform(last_slot); slot != kNoSlot; slot = uniform(p.slots[slot].earlier_slot)) {
    const Item item = p.slots[slot].item;
    const int slices = uniform(ceil_div<uint32_t>(item.rows, kWarpRows) * kRowSlices), pieces = uniform(item.pieces);
#pragma unroll 1
    for (int slice = uniform(item.piece) + warp * pieces; slice < slices; slice += kConsumers * pieces) {
      merge_slice(p, item, slice);
    }
  }
}

}  // namespace neve::prefill

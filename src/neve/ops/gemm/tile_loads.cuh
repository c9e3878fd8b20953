// Brings a stage's rows of an operand into shared memory: by TMA on Hopper, and by cp.async elsewhere.
#pragma once

#include <neve/ptx/tma.cuh>

#include "operands.cuh"

namespace neve::gemm {

// With each slab's offset in the tile, and its box's coordinates. `bits` is the size of an element.
template <class Slabs, class Visit>
__device__ inline void for_each_box(const Operand& operand, Span span, int k, int bits, Visit visit) {
#pragma unroll
  for (int slab = 0; slab < Slabs::kSlabs; ++slab) {
    const int column = k / 16 * bits + slab * Slabs::kWidth;
    visit(slab * Slabs::kSlabBytes, ::int4{column, span.first, operand.batched ? span.matrix : 0, 0});
  }
}

// By a warpgroup, into the tile's `kCount` rows from `first`. What lies past the operand's end becomes zeros.
template <int kCount, int kRows, int kColumns>
__device__ inline void copy_rows(SwizzledTile<kRows, kColumns>& tile, int first, const Rows<const char, 2>& bytes,
                                 Span span, int k, int bits) {
  constexpr int kChunks = kColumns / 8, kRowsAtOnce = 128 / kChunks;
  const int thread = threadIdx.x % 128, chunk = thread % kChunks, byte = k / 8 * bits + chunk * 16;
  const char* from = bytes.row(span.matrix, span.first + thread / kChunks) + byte;
#pragma unroll 4
  for (int row = thread / kChunks; row < kCount; row += kRowsAtOnce) {
    const bool wanted = row < span.count && byte < bytes.width;
    cp_async<16>(tile.address(first + row, chunk * 8), wanted ? from : bytes.data, wanted);
    from += kRowsAtOnce * bytes.strides[1];
  }
}

}  // namespace neve::gemm

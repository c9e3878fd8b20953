// Brings a stage's rows of an operand into shared memory by cp.async.
#pragma once

#include "../operands.cuh"

namespace neve::gemm {

// A warpgroup fills the tile's `kCount` rows from `first`. What lies past the operand's end becomes zeros.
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

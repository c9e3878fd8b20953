// Stores a warp's fragments of a swapped tile, whose rows are features, without shared memory.
#pragma once

#include <neve/ptx/transposes.cuh>

#include "operands.cuh"

namespace neve::gemm {

// The fragments follow each other along the tokens, and only so many of their `tokens` and 16 `features` exist.
// `row_of(token)` is where that token's first feature goes. Only a result in quads of 16 bits `accumulates`.
template <int kFragments, class RowOf>
__device__ inline void store_fragments(const Output& out, const float (&values)[kFragments][4], int tokens,
                                       int features, int lane, RowOf row_of, bool accumulates = false) {
  const int g = lane / 4, q = lane % 4;
  if (out.element_bytes == 4) {  // Eight lanes fill a sector as they are.
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int token = i / 2 * 8 + 2 * q + i % 2, within = token < tokens ? features : 0;
      float* to = reinterpret_cast<float*>(row_of(token)) + g;
      if (g < within) to[0] = values[i / 2][i % 2];
      if (g + 8 < within) to[8] = values[i / 2][i % 2 + 2];
    }
    return;
  }

  // After the transposition, two lanes exchange a pair, so that each has four adjacent features of token g.
  const int column = q % 2 * 8 + q / 2 * 4;
  uint2 quads[kFragments];
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    const uint32_t low = movmatrix_trans(out.pack_two(values[j][0], values[j][1]));
    const uint32_t high = movmatrix_trans(out.pack_two(values[j][2], values[j][3]));
    const uint32_t received = __shfl_xor_sync(kAllLanes, q % 2 ? low : high, 1);
    quads[j] = q % 2 ? uint2{received, high} : uint2{low, received};
  }
  const auto place = [&](int j) { return row_of(8 * j + g) + 2 * column; };
  const int own_tokens = column < features ? tokens - g : 0;
  if (accumulates) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      if (8 * j < own_tokens) out.add_quad(place(j), quads[j]);
    }
  } else if (out.in_quads) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      if (8 * j < own_tokens) st_global(place(j), quads[j]);
    }
  } else {
#pragma unroll
    for (int j = 0; j < kFragments; ++j)
      detail::store_pieces<2>(place(j), bit_cast<Words<8>>(quads[j]), 8 * j < own_tokens ? 2 * (features - column) : 0);
  }
}

}  // namespace neve::gemm

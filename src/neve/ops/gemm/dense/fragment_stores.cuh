// Stores a warp's fragments of a swapped tile, whose rows are features, without shared memory.
#pragma once

#include <neve/ptx/transposes.cuh>

#include "../operands.cuh"

namespace neve::gemm {

// `token` and `feature` say where the first fragment lies in the work tile. The others follow it along the tokens.
template <int kFragments>
__device__ inline void store_fragments(const Output& out, const float (&values)[kFragments][4], const Work& work,
                                       int token, int feature, int lane) {
  const int g = lane / 4, q = lane % 4, tokens = work.tokens.count - token, features = work.features.count - feature;
  const int64_t stride = out.bytes.strides[1];
  char* const corner = out.at(work.tokens.matrix, work.tokens.first + token, work.features.first + feature);
  if (out.element_bytes == 4) {  // Eight lanes fill a sector as they are.
    char* to = corner + 2 * q * stride + 4 * g;
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i, to += i % 2 ? stride : 7 * stride) {
      const int within = i / 2 * 8 + 2 * q + i % 2 < tokens ? features : 0;
      if (g < within) reinterpret_cast<float*>(to)[0] = values[i / 2][i % 2];
      if (g + 8 < within) reinterpret_cast<float*>(to)[8] = values[i / 2][i % 2 + 2];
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
  char* to = corner + g * stride + 2 * column;
  const int own_tokens = column < features ? tokens - g : 0;
  if (out.in_quads) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j, to += 8 * stride) {
      if (8 * j < own_tokens) st_global(to, quads[j]);
    }
  } else {
#pragma unroll
    for (int j = 0; j < kFragments; ++j, to += 8 * stride)
      detail::store_pieces<2>(to, bit_cast<Words<8>>(quads[j]), 8 * j < own_tokens ? 2 * (features - column) : 0);
  }
}

}  // namespace neve::gemm

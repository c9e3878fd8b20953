// Turns L and P into W = diag(f) (I + L)^-1 and P' = P (I + L)^-1, by substitution in float32.
//
// Keys that repeat make these sums cancel, so they do not go through the tensor cores' 16 bits.
#pragma once

#include "stage.cuh"

namespace neve::recurrent::chunked {

__device__ inline float* element_of(Matrices& matrices, int first, int row, int column) {
  return &matrices.at<float>(row, first + 2 * column);
}

// Half of the warp takes 16 rows of W, and half those of P'. They need L only up to the last of those rows, and replace
// it there. Lane i has f[i].
template <int kFirstRow>
__device__ inline void solve_rows(Matrices& matrices, float f) {
  constexpr int kWidth = kFirstRow + 16;
  const int row = kFirstRow + threadIdx.x % 16;
  const bool reads = threadIdx.x % 32 >= 16;
  f = __shfl_sync(kAllLanes, f, row);
  Vector<float, 4> x[kChunk / 4] = {};
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    if (j % 4 == 0) x[j / 4] = load<4>(element_of(matrices, kScores, row, j));
    float& own = x[j / 4][j % 4];
    own = reads && (j < kFirstRow || j <= row) ? own : j >= kFirstRow && j == row ? f : 0;
  }
#pragma unroll
  for (int m = kWidth - 1; m > 0 && kCorrects; --m) {
    Vector<float, 4> lower;
#pragma unroll
    for (int j = m - 1; j >= 0; --j) {
      if (j == m - 1 || j % 4 == 3) lower = load<4>(element_of(matrices, kLower, m, j / 4 * 4));
      x[j / 4][j % 4] = fmaf(-x[m / 4][m % 4], lower[j % 4], x[j / 4][j % 4]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int j = 0; j < kChunk; j += 8) {
    Vector<uint32_t, 4> rounded, rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Vector<float, 4>& four = x[j / 4 + i / 2];
      split(four[i % 2 * 2], four[i % 2 * 2 + 1], rounded[i], rest[i]);
    }
    store(&matrices.at<uint32_t>(row, (reads ? kReads : kWrites) + j), rounded);
    if (kCorrects && !reads) store(&matrices.at<uint32_t>(row, kWritesRest + j), rest);
  }
}

__device__ inline void solve(Matrices& matrices, float f) {
  __syncwarp();
  if constexpr (kChunk > 16) solve_rows<16>(matrices, f);
  solve_rows<0>(matrices, f);
}

}  // namespace neve::recurrent::chunked

// Stages a few rows of x in shared memory, and normalises them there.
//
// Lane q of a quad has run q of each half of a chunk. The vectors of x that meet those four runs are stored in the
// order in which the lanes need them, so that a quad reads 64 adjacent bytes.
#pragma once

#include <neve/rows/grid.cuh>

#include "problem.cuh"

namespace neve::gemm::streamed {

__device__ inline int column_at(unsigned place) {
  constexpr int kGroup = 4 * kRunVectors;
  return 8 * (place / kGroup * kGroup + place % 4 * kRunVectors + place % kGroup / 4);
}

// Each thread copies the same places of every row. Those past the end of K become zeros.
__device__ inline void request_tokens(const Problem& p, Shared& shared, int first_row) {
#pragma unroll 1
  for (int place = threadIdx.x; place < p.vectors(); place += kThreads) {
    const bool exists = 2 * column_at(place) < p.x.bytes.width;
    const int column = exists ? column_at(place) : 0;
    uint32_t to = shared_address(p.staged(shared, 0) + place);
#pragma unroll 2
    for (int row = 0; row < p.staged_rows; ++row, to += 16 * p.staged_stride())
      cp_async<16>(to, p.x.bytes.row(0, first_row + row) + 2 * column, exists);
    if (p.norm.weight) cp_async<16>(to, p.norm.weight + column, exists);
  }
  cp_async_commit_group();
}

// Rounds as `rms_norm` does. A thread reads only what it has copied.
__device__ inline void normalize_tokens(const Problem& p, Shared& shared) {
  const auto values_at = [&](int row, int place) {
    return to_floats<X>(bit_cast<Words<16>>(p.staged(shared, row)[place]));
  };
#pragma unroll 1
  for (int token = 0; token < p.tokens; ++token) {
    float squares = 0;
#pragma unroll 2
    for (int place = threadIdx.x; place < p.vectors(); place += kThreads)
      squares += rows::sum_of_squares({values_at(token, place)});
    squares = warp_reduce(squares, Sum());
    if (threadIdx.x % 32 == 0) shared.squares[token][threadIdx.x / 32] = squares;
  }
  __syncthreads();

#pragma unroll 1
  for (int token = 0; token < p.tokens; ++token) {
    float squares = 0;
#pragma unroll
    for (const float of_warp : shared.squares[token]) squares += of_warp;
    const float factor = rows::inverse_rms<X>(squares, p.norm.inverse_width, p.norm.eps);
#pragma unroll 1
    for (int place = threadIdx.x; place < p.vectors(); place += kThreads) {
      if (2 * column_at(place) >= p.x.bytes.width) continue;
      rows::Run values[1] = {values_at(token, place)};
      if (p.norm.weight) {
        const auto weigh = [&](float value, float weight) { return __fmul_rn(value, weight + p.norm.weight_offset); };
        rows::combine(values[0], values_at(p.tokens, place), weigh);
      }
      rows::multiply(values, factor);
      const uint4 rounded = bit_cast<uint4>(from_floats<X>(values[0]));
      p.staged(shared, token)[place] = rounded;
      if (p.norm.out.data && blockIdx.x == 0) st_global(p.norm.out.row(token) + column_at(place), rounded);
    }
  }
}

}  // namespace neve::gemm::streamed

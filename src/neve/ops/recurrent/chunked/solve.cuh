// Turns L and P into W = diag(f) (I + L)^-1 and P' = P (I + L)^-1, by substitution in float32.
//
// Keys that repeat make these sums cancel, so they do not go through the tensor cores' 16 bits.
#pragma once

#include <neve/ptx/tma.cuh>

#include "stage.cuh"

namespace neve::recurrent::chunked {

using Sixteen = Vector<float, 4>[4];

// A block of 16 x 16 in L, which all lanes read alike.
class Block {
 public:
  // The swizzle puts some of a row's numbers in its other half, so the right block is not a fixed distance away.
  __device__ Block(const Matrices& matrices, int first_row, int half)
      : halves_{matrices.bytes + first_row * kLineBytes + half * 64, matrices.bytes + first_row * kLineBytes - half * 64} {}

  // x -= factor times the first so many columns of a row.
  __device__ void subtract(Sixteen& x, float factor, int row, int columns) const {
    Vector<float, 4> lower;
#pragma unroll
    for (int j = columns - 1; j >= 0; --j) {
      const int offset = Matrices::offset(row, j / 4 * 8);
      if (j == columns - 1 || j % 4 == 3) lower = load<4>(reinterpret_cast<const float*>(halves_[offset / 64 % 2] + offset));
      x[j / 4][j % 4] = fmaf(-factor, lower[j % 4], x[j / 4][j % 4]);
    }
  }

 private:
  const char* halves_[2];
};

// f lies on L's diagonal, and P has zeros above its own. Half of the warp takes rows of W, and half those of P'.
//
// It goes by blocks of 16 x 16, from the last to the first, and each replaces a block of L that is no longer needed.
// The loops stay rolled, as an SM's instruction cache holds only 2,000 instructions for all the block's warps.
__device__ inline void solve(Matrices& matrices, unsigned lane) {
  const uint32_t corner = Matrices::offset(lane % 16, lane < 16 ? kLower : kScores);
  const auto vector_at = [&](uint32_t row, int vector) { return matrices.bytes + (row ^ vector * 16); };
  Sixteen right = {};  // The block that was solved before.
#pragma unroll 1
  for (int block = kChunk > 16 ? 2 : 0; block >= 0; --block) {
    const int half = block / 2;
    const uint32_t own = (corner ^ half * 64) + (block > 0) * 16 * kLineBytes;
    const float f = *reinterpret_cast<float*>(vector_at(own, lane % 16 / 4) + lane % 4 * 4);
    const int diagonal = block == 1 ? -1 : int(lane);
    Sixteen x;
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      if (j % 4 == 0) x[j / 4] = load<4>(reinterpret_cast<float*>(vector_at(own, j / 4)));
      x[j / 4][j % 4] = lane >= 16 ? x[j / 4][j % 4] : j == diagonal ? f : 0;
    }
#pragma unroll 1
    for (int eight = 0; eight < 2 && block == 1; ++eight) {
#pragma unroll
      for (int m = 0; m < 8; ++m) Block(matrices, 16 + 8 * eight, 0).subtract(x, right[m / 4][m % 4], m, 16);
      right[0] = right[2];
      right[1] = right[3];
    }
#pragma unroll
    for (int m = 15; m > 0; --m) Block(matrices, 16 * half, half).subtract(x, x[m / 4][m % 4], m, m);
    __syncwarp();
#pragma unroll
    for (int vector = 0; vector < 2; ++vector) {
      Vector<uint32_t, 4> rounded, rest;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Vector<float, 4>& four = right[2 * vector + i / 2] = x[2 * vector + i / 2];
        rounded[i] = pack<T>(four[i % 2 * 2], four[i % 2 * 2 + 1]);
        rest[i] = rest_of(four[i % 2 * 2], four[i % 2 * 2 + 1], rounded[i]);
      }
      store(reinterpret_cast<uint32_t*>(vector_at(own, vector)), rounded);
      store(reinterpret_cast<uint32_t*>(vector_at(own, 2 + vector)), rest);
    }
  }
#pragma unroll
  for (int vector = 4; vector < kChunk / 4; ++vector) store<4>(reinterpret_cast<float*>(vector_at(corner, vector)), {});
  fence_proxy_async();
}

}  // namespace neve::recurrent::chunked

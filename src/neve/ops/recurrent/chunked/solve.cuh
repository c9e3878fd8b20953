// A warp turns L and P into T = (I + L)^-1 and P' = P T.
//
// The diagonal blocks of T come by substitution in float32, and the rest by products of blocks of 16 x 16. Keys that
// repeat make these sums cancel, so every operand is a rounded part and its rest.
#pragma once

#include <neve/ptx/tma.cuh>

#include "stage.cuh"

namespace neve::recurrent::chunked {

// The offset of a block's row. Each 16 bytes of that row lie at this, exclusive or their distance from its start.
__device__ inline uint32_t row_in_block(int side, unsigned down, unsigned across, unsigned row) {
  return Matrices::offset(0, side) + (16 * down + row) * kLineBytes ^ across * 64 ^ row % 8 * 16;
}

template <class Element = float>
__device__ inline Element* at_offset(Matrices& matrices, uint32_t offset) {
  return reinterpret_cast<Element*>(matrices.bytes + offset);
}

// Each half of the warp takes a block, and each lane a row.
__device__ inline void invert_diagonal(Matrices& matrices, unsigned lane) {
  const unsigned block = kChunk > 16 ? lane / 16 : 0;
  // The swizzle puts some of a row's numbers in its other half, so the second block is at no fixed distance.
  const uint32_t halves[] = {block * (16 * kLineBytes + 64), block * (16 * kLineBytes - 64)};
  float x[16];
#pragma unroll
  for (int j = 0; j < 16; ++j) x[j] = j == lane % 16;
#pragma unroll
  for (int m = 15; m > 0; --m) {
    Vector<float, 4> lower;
#pragma unroll
    for (int j = m - 1; j >= 0; --j) {
      const uint32_t offset = Matrices::offset(m, j / 4 * 8);
      if (j == m - 1 || j % 4 == 3) lower = load<4>(at_offset(matrices, halves[offset / 64 % 2] + offset));
      x[j] = fmaf(-x[m], lower[j % 4], x[j]);
    }
  }
  __syncwarp();
  const uint32_t own = row_in_block(kLower, block, block, lane % 16);
#pragma unroll
  for (int vector = 0; vector < 2; ++vector) {
    Vector<uint32_t, 4> rounded, rest;
#pragma unroll
    for (int i = 0, j = 8 * vector; i < 4; ++i, j += 2) {
      rounded[i] = pack<T>(x[j], x[j + 1]);
      rest[i] = rest_of(x[j], x[j + 1], rounded[i]);
    }
    store(at_offset<uint32_t>(matrices, own ^ vector * 16), rounded);
    store(at_offset<uint32_t>(matrices, own ^ vector * 16 + 2 * kRest), rest);
  }
  __syncwarp();
}

// A block in float32, as a product's sums.
using Sums = float[2][4];

// A block as a left operand. Or as a right one, whose first two words are then its first eight columns.
struct Operand {
  uint32_t rounded[4], rest[4];

  Operand() = default;
  __device__ explicit Operand(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rounded[i] = pack<T>(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
      rest[i] = rest_of(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1], rounded[i]);
    }
  }
};

__device__ inline void add_product(Sums& sums, const Operand& left, const Operand& right) {
#pragma unroll
  for (int i = 0; i < 6; ++i) {
    const uint32_t (&b)[4] = i / 2 == 0 ? right.rest : right.rounded;
    mma_m16n8k16<T>(sums[i % 2], i / 2 == 1 ? left.rest : left.rounded, b[i % 2 * 2], b[i % 2 * 2 + 1]);
  }
}

class Blocks {
 public:
  __device__ Blocks(Matrices& matrices, unsigned lane) : matrices_(matrices), lane_(lane) {}

  template <bool kRight>
  __device__ Operand inverse(int block) const {
    const uint32_t row =
        shared_address(&matrices_) + (row_in_block(kLower, block, block, lane_ % 16) ^ lane_ / 16 * 16);
    Operand operand;
    (kRight ? ldmatrix_trans : ldmatrix)(operand.rounded, row);
    (kRight ? ldmatrix_trans : ldmatrix)(operand.rest, row ^ 2 * kRest);
    return operand;
  }

  __device__ void read_scores(Sums& sums, int down, int across) const {
    const uint32_t own = row_in_block(kScores, down, across, lane_ / 4) ^ lane_ % 4 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 two = *at_offset<float2>(matrices_, (own ^ i / 2 * 32) + i % 2 * 8 * kLineBytes);
      sums[i / 2][i % 2 * 2] = two.x;
      sums[i / 2][i % 2 * 2 + 1] = two.y;
    }
  }

  // The block of L below the diagonal, negated and as a right operand.
  __device__ Operand minus_lower() const {
    Sums transposed;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t own = row_in_block(kLower, 1, 0, lane_ % 4 * 2 + i % 2) ^ lane_ / 4 * 4;
      transposed[i / 4][i % 4] = -*at_offset(matrices_, (own ^ i / 4 * 32) + i / 2 % 2 * 8 * kLineBytes);
    }
    return Operand(transposed);
  }

  // P' needs no rest.
  __device__ void write(const Operand& operand, int side, int down, int across) const {
    const uint32_t own = row_in_block(side, down, across, lane_ / 4) ^ lane_ % 4 * 4;
#pragma unroll
    for (int i = 0; i < (side == kLower ? 8 : 4); ++i)
      *at_offset<uint32_t>(matrices_, (own ^ i / 2 * 16) + i % 2 * 8 * kLineBytes) =
          i < 4 ? operand.rounded[i] : operand.rest[i - 4];
  }

  // Returns a diagonal block of P'.
  __device__ Operand replace_scores(int block, const Operand& inverse) const {
    Sums scores, sums = {};
    read_scores(scores, block, block);
    add_product(sums, Operand(scores), inverse);
    const Operand result(sums);
    write(result, kScores, block, block);
    return result;
  }

  // Finishes a block below the diagonal, from its `sums` so far and the diagonal block to its right.
  __device__ void replace_corner(int side, Sums& sums, const Operand& right, const Operand& lower,
                                 const Operand& first) const {
    add_product(sums, right, lower);
    Sums result = {};
    add_product(result, Operand(sums), first);
    write(Operand(result), side, 1, 0);
  }

 private:
  Matrices& matrices_;
  unsigned lane_;
};

// P must have zeros above its diagonal. L's diagonal holds what multiplies each token's row of T R, which moves aside.
template <bool kOutputs>
__device__ inline void solve(Matrices& matrices, unsigned lane) {
  const unsigned token = lane % kChunk;
  const float written = *element_of(matrices, kLower, token, token);
  invert_diagonal(matrices, lane);
  const Blocks blocks(matrices, lane);
  const Operand first = blocks.inverse<true>(0);
  if constexpr (kOutputs) blocks.replace_scores(0, first);
  if constexpr (kChunk > 16) {
    const Operand lower = blocks.minus_lower();
    Sums sums = {};
    blocks.replace_corner(kLower, sums, blocks.inverse<false>(1), lower, first);
    if constexpr (kOutputs) {
      blocks.read_scores(sums, 1, 0);
      blocks.replace_corner(kScores, sums, blocks.replace_scores(1, blocks.inverse<true>(1)), lower, first);
    }
    const uint32_t above = row_in_block(kLower, 0, 1, lane % 16) + lane / 16 * Matrices::offset(0, kScores);
#pragma unroll
    for (int vector = 0; vector < 4; ++vector) store<4>(at_offset(matrices, above ^ vector * 16), {});
  }
  written_factors(matrices, token / 8)[token % 8] = written;
  fence_proxy_async();
}

}  // namespace neve::recurrent::chunked

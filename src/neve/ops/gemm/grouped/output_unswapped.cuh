// The grouped GEMM's epilogue for unswapped tiles. The result has 16 bits, in rows that are aligned to 16 bytes.
#pragma once

#include <neve/ptx/registers.cuh>

#include "fragments.cuh"
#include "tile.cuh"

namespace neve::gemm {

template <class Tile>
class UnswappedOutput {
 public:
  __device__ UnswappedOutput(const GroupedProblem& p, typename Tile::Shared& shared,
                             const typename Tile::Factors& factors, int warp)
      : p_(p), buffer_(shared.store_buffers[warp]), factors_(factors), work_(factors.work), first_token_(16 * warp),
        lane_(fresh_thread_index() % 32) {}

  __device__ void write(const typename Tile::Totals& totals) const {
    if (first_token_ >= work_.tokens.count) return;
    Half first, second;
    if (p_.features_differ()) {
      scale<true>(first, totals, 0);
      scale<true>(second, totals, 1);
    } else {
      scale<false>(first, totals, 0);
      scale<false>(second, totals, 1);
    }
    const bool gated = p_.gating != Gating::kNone;
    if (gated) apply_gates(p_, first, second);
    write_half(first, p_.half(work_, 0));
    if (!gated) write_half(second, p_.half(work_, 1));
  }

 private:
  static constexpr int kFragments = Tile::kHalf / 8;
  using Half = float[kFragments][4];

  template <bool kFeaturesDiffer>
  __device__ void scale(Half& values, const typename Tile::Totals& totals, int half) const {
    const float* of_tokens = factors_.token_scales + first_token_ + lane_ / 4;
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const int feature = half * Tile::kHalf + 8 * j + lane_ % 4 * 2;
      Vector<float, 2> scales{1, 1}, biases{0, 0};
      if constexpr (kFeaturesDiffer) {
        scales = load<2>(factors_.feature_scales + feature);
        biases = load<2>(factors_.biases + feature);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e)
        values[j][e] = fmaf(totals[half][j][e], of_tokens[e / 2 * 8] * scales[e % 2], biases[e % 2]);
    }
  }

  // A warp's 16 tokens pass through its buffer, 64 features at a time, so that eight lanes write a token's 128 bytes.
  // TMA could not scatter the rows, or stop at a segment's end.
  __device__ void write_half(const Half& values, Span features) const {
    uint32_t pairs[kFragments / 2][4];
    round_fragments(p_.out, values, pairs);
    const int token = first_token_ + lane_ / 8, column = lane_ % 8 * 8;
    char* to[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      to[i] = p_.out.bytes.row(0, factors_.destinations[token + 4 * i]) + 2 * (features.first + column);
#pragma unroll
    for (int first = 0; first < Tile::kHalf; first += kSlabColumns) {
      __syncwarp();
#pragma unroll
      for (int step = 0; step < kSlabColumns / 16; ++step)
        stmatrix(buffer_.address(lane_ % 16, 16 * step + lane_ / 16 * 8), pairs[first / 16 + step]);
      __syncwarp();
      uint4 runs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) runs[i] = buffer_.template at<uint4>(4 * i + lane_ / 8, column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (token + 4 * i < work_.tokens.count && first + column < features.count)
          st_global(to[i] + 2 * first, runs[i]);
      }
    }
  }

  const GroupedProblem& p_;
  SwizzledTile<16, kSlabColumns>& buffer_;
  const typename Tile::Factors& factors_;
  const Work& work_;
  const int first_token_, lane_;
};

}  // namespace neve::gemm

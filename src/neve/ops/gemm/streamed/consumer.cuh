// Multiplies a warp's chunk of each of its team's steps, on mma.sync.
#pragma once

#include <neve/ptx/tma.cuh>

#include "../widen.cuh"
#include "team.cuh"

namespace neve::gemm::streamed {

// A lane's run of an upper and a lower row, and the word of scales that covers each.
struct Runs {
  Vector<uint32_t, 4> codes[2];
  Vector<uint32_t, 2> scales;

  // The two weights that meet word `i` of the run's vector `j` of x. The tensor cores sum over K in any order, so a
  // lane keeps the columns that it has read.
  template <class T, bool kScaled>
  __device__ uint32_t widen(bool lower, int j, int i) const {
    const unsigned run = threadIdx.x % 4;
    const uint32_t own = codes[lower][i], word = kScaled ? scales[lower] : __float_as_uint(1);
    if constexpr (!kWidens) return own;
    else if constexpr (kWeightsAre<int4>) return widen_int4<T>(own, j, scales.values, lower, true);
    else if constexpr (kWeightsAre<symmetric_int4>) return widen_symmetric_int4<T>(own, j, word >> run % 2 * 16, 0);
    else if constexpr (kWeightsAre<nvfp4>) return widen_nvfp4<T>(own, j, word >> run % 2 * 16, j / 2);
    else if constexpr (kWeightsAre<mxfp4>) return widen_mxfp4<T>(own, j, word >> run * 8, 0);
    else return widen_bytes<T>(codes[lower][2 * j + i / 2] >> i % 2 * 16, word, 0);
  }
};

// The tokens are `kFragments` of 8.
template <int kFragments, class Strips>
class Consumer {
 public:
  __device__ Consumer(const Problem& p, Shared& shared, const Strips& strips, int warp)
      : p_(p), shared_(shared), strips_(strips), warp_(warp), team_(p, warp / kTeamConsumers, strips.count) {
    const unsigned chunk = warp % kTeamConsumers, run = threadIdx.x % 4;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const unsigned row = p.gap.value == 1 ? 2 * pair() + lower : lower * kStripPairs + pair();
      runs_[lower] = (row / 8 * kTeamConsumers + chunk) * 8 * kChunkBytes + row % 8 * kChunkBytes + (run ^ row % 8) * kRunBytes;
      forget(runs_[lower]);
    }
  }

  __device__ void multiply_all() {
    if (kWeightBits == 4 || has_scale_words(p_)) multiply_all<kWidens>();
    else multiply_all<false>();
  }

 private:
  // That of the lane's quad. Two quads load at once, and under TMA's swizzle these are then in different banks.
  __device__ static unsigned pair() { return threadIdx.x % 32 / 8 ^ threadIdx.x / 4 % 2 * 6; }

  template <bool kScaled>
  __device__ void multiply_all() {
    auto [strip, step] = p_.steps.divide(team_.first);
#pragma unroll 1
    for (int left = team_.count; left > 0; ++strip, step = 0) {
      const uint4* x[kFragments];
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        const int row = strips_[strip].x_row + min(8 * fragment + threadIdx.x % 32 / 4, p_.tokens - 1);
        x[fragment] = p_.staged(shared_, row) + (step * kTeamConsumers + warp_ % kTeamConsumers) * (kChunkColumns / 8) +
                      threadIdx.x % 4;
      }
      float sums[kFragments][4] = {};
      const int last = max(left - (p_.steps.value - step), 0);
#pragma unroll 1
      for (; left > last; --left, team_.advance(p_)) {
        multiply_chunk<kScaled>(sums, x);
#pragma unroll
        for (const uint4*& own : x) own += kStepColumns / 8;
      }
      put_aside(sums, strip);
    }
  }

  // `x` is where the lane's first vector of the chunk is staged, for each fragment of tokens.
  template <bool kScaled>
  __device__ void multiply_chunk(float (&sums)[kFragments][4], const uint4* const (&x)[kFragments]) const {
    const char* stage = p_.ring(shared_, team_.index)[team_.stage].rows[0][0][0];
    const auto* words = p_.scales(shared_, team_.index)[team_.stage].words + warp_ % kTeamConsumers * kChunkWords;
    await(team_.full(shared_), team_.lap);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Runs runs;
#pragma unroll
      for (int lower = 0; lower < 2; ++lower)
        runs.codes[lower] = load<4>(reinterpret_cast<const uint32_t*>(stage + (runs_[lower] ^ half * kChunkBytes / 2)));
      if constexpr (kScaled) runs.scales = load<2>(words[(4 * half + threadIdx.x % 4) * kChunkWords / 8][pair()]);
      if (half == 1) {
        fence_proxy_async();
        arrive_as_warp(team_.empty(shared_));
      }
#pragma unroll
      for (int vector = 0; vector < kRunVectors; ++vector) {
        uint32_t a[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = runs.widen<X, kScaled>(i % 2, vector, i / 2);
#pragma unroll
        for (int fragment = 0; fragment < kFragments; ++fragment) {
          const uint4 b = x[fragment][4 * (half * kRunVectors + vector)];
          mma_m16n8k16<X>(sums[fragment], a[0], b.x, b.y);
          mma_m16n8k16<X>(sums[fragment], a[1], b.z, b.w);
        }
      }
    }
  }

  __device__ void put_aside(const float (&sums)[kFragments][4], int strip) const {
    StripSums* to = p_.sums(shared_, strip, warp_);
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (token < p_.tokens) to[token][pair()] = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
    }
  }

  const Problem& p_;
  Shared& shared_;
  const Strips& strips_;
  const int warp_;
  Team team_;
  int runs_[2];  // The bytes in a stage before the lane's first run of each row.
};

}  // namespace neve::gemm::streamed

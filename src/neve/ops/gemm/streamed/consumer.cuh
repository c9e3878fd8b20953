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
  // It works out all that the first step needs.
  __device__ Consumer(const Problem& p, Shared& shared, const Strips& strips, int warp)
      : p_(p), shared_(shared), strips_(strips), team_(p, warp / kTeamConsumers, strips.count) {
    const unsigned chunk = warp % kTeamConsumers, run = threadIdx.x % 4;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const unsigned row = p.gap.value == 1 ? 2 * pair() + lower : lower * kStripPairs + pair();
      const char* line = p.ring(shared, team_.index)->rows[row / 8][chunk][row % 8];
      runs_[lower] = offset_of(line + (run ^ row % 8) * kRunBytes);
      forget(runs_[lower]);
    }
    scales_ = offset_of(p.scales(shared, team_.index)->words[chunk * kChunkWords + run * kChunkWords / 8][pair()]);
    enter_strip();
    if constexpr (kWidens) forget(scales_);
    forget(x_[0]);
    forget(left_in_strip_);
  }

  __device__ void multiply_all() {
    if (has_scale_words(p_)) multiply_all<kWidens>();
    else multiply_all<false>();
  }

 private:
  // That of the lane's quad. Two quads load at once, and under TMA's swizzle these are then in different banks.
  __device__ static unsigned pair(unsigned thread = threadIdx.x) { return thread % 32 / 8 ^ thread / 4 % 2 * 6; }

  __device__ int offset_of(const void* at) const {
    return static_cast<const char*>(at) - reinterpret_cast<char*>(&shared_);
  }

  template <int kWords>
  __device__ Vector<uint32_t, kWords> load_at(int offset) const {
    return load<kWords>(reinterpret_cast<const uint32_t*>(reinterpret_cast<char*>(&shared_) + offset));
  }

  __device__ void enter_strip() {
    const auto [strip, step] = p_.steps.divide(next_);
    left_in_strip_ = min(team_.first + team_.count - next_, p_.steps.value - step);
    next_ += left_in_strip_;
    if (left_in_strip_ <= 0) return;
    const unsigned thread = fresh_thread_index();
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const int row = strips_[strip].x_row + min(8 * fragment + thread % 32 / 4, p_.tokens - 1);
      const int chunk = step * kTeamConsumers + thread / 32 % kTeamConsumers;
      x_[fragment] = offset_of(p_.staged(shared_, row) + chunk * (kChunkColumns / 8) + thread % 4);
    }
  }

  template <bool kScaled>
  __device__ void multiply_all() {
#pragma unroll 1
    for (; left_in_strip_ > 0; enter_strip()) {
      float sums[kFragments][4] = {};
#pragma unroll 1
      for (; left_in_strip_ > 0; --left_in_strip_, team_.advance(p_.stages)) multiply_chunk<kScaled>(sums);
      put_aside(sums);
      if (next_ == team_.first + team_.count) break;
    }
  }

  template <bool kScaled>
  __device__ void multiply_chunk(float (&sums)[kFragments][4]) {
    await_phase(team_.full(shared_), team_.full_parity());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Runs runs;
      // Without this the second half's places would hold registers of their own.
      forget(runs_[0]);
      forget(runs_[1]);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower)
        runs.codes[lower] = load_at<4>((runs_[lower] ^ half * kChunkBytes / 2) + team_.stage() * sizeof(Stage));
      if constexpr (kScaled)
        runs.scales = load_at<2>(scales_ + team_.stage() * sizeof(StageScales) +
                                 half * kChunkWords / 2 * sizeof(StageScales::words[0]));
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
          const Vector<uint32_t, 4> b = load_at<4>(x_[fragment] + 4 * (half * kRunVectors + vector) * sizeof(uint4));
          mma_m16n8k16<X>(sums[fragment], a[0], b[0], b[1]);
          mma_m16n8k16<X>(sums[fragment], a[1], b[2], b[3]);
        }
      }
    }
#pragma unroll
    for (int& x : x_) x += kStepColumns * sizeof(X);
  }

  __device__ void put_aside(const float (&sums)[kFragments][4]) const {
    const unsigned thread = fresh_thread_index();
    StripSums* to = p_.sums(shared_, p_.steps.divide(next_ - 1).quotient, thread / 32);
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int token = i / 2 * 8 + thread % 4 * 2 + i % 2;
      if (token < p_.tokens) to[token][pair(thread)] = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
    }
  }

  const Problem& p_;
  Shared& shared_;
  const Strips& strips_;
  Team team_;
  int next_ = team_.first;  // The step after those in this strip.
  int left_in_strip_;
  // In bytes of shared memory: the lane's first run of each row and its scales, in the first stage, and its next
  // vector of x for each fragment.
  int runs_[2], scales_, x_[kFragments] = {};
};

}  // namespace neve::gemm::streamed

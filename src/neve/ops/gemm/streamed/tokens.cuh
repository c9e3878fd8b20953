// Stages a few rows of x in shared memory. A norm's weight is applied here, and its factor in the epilogue.
//
// Lane q of a quad has run q of each half of a chunk. The vectors of x that meet those four runs are stored in the
// order in which the lanes need them, so that a quad reads 64 adjacent bytes. They go through registers, as
// cp.async takes four times as long to a place out of order.
#pragma once

#include <neve/rows/grid.cuh>

#include "../widen.cuh"
#include "team.cuh"

namespace neve::gemm::streamed {

// Each row has a run of the consumers' threads. Columns past the end of K become zeros.
class TokenStager {
 public:
  __device__ TokenStager(const Problem& p, Shared& shared, int first_row) : p_(p), shared_(shared) {
    constexpr unsigned kGroup = 4 * kRunVectors;
    const unsigned row = threadIdx.x >> p.log_row_threads, vector = threadIdx.x & threads() - 1;
    const int place = vector / kGroup * kGroup + vector % kRunVectors * 4 + vector % kGroup / kRunVectors;
    vector_ = row < p.staged_rows ? vector : p.vectors();
    from_ = p.x.bytes.row(0, first_row + row);
    to_ = p.staged(shared, row) + place;
    forget(from_);
    forget(vector_);
  }

  // Returns once all rows are staged. A thread has so many loads in flight.
  template <int kVectors>
  __device__ void stage() {
    if (p_.norm.is_folded()) stage<true, kVectors / 2>();
    else stage<false, kVectors>();
    arrive_as_warp(shared_.staged);
    await_phase(shared_.staged);
  }

 private:
  __device__ int threads() const { return 1 << p_.log_row_threads; }

  template <bool kNormalizes, int kBatch>
  __device__ void stage() {
    // The offset is 0 or 1, so the product is rounded once. No weight is one of zeros, with an offset of 1.
    const uint32_t offset = !p_.norm.weight || p_.norm.weight_offset != 0 ? kPowerOfTwo<X, 0> : 0;
    float squares = 0;
#pragma unroll 1
    for (; vector_ < p_.vectors(); vector_ += kBatch * threads(), to_ += kBatch * threads()) {
      uint4 values[kBatch] = {}, weights[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int vector = vector_ + i * threads();
        const bool exists = 16 * vector < p_.x.bytes.width;
        if (exists) values[i] = __ldcg(reinterpret_cast<const uint4*>(from_) + vector);
        if (kNormalizes && exists && p_.norm.weight)
          weights[i] = reinterpret_cast<const uint4*>(p_.norm.weight)[vector];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (vector_ + i * threads() >= p_.vectors()) break;
        const auto weigh = [&](uint32_t two, uint32_t weight) {
          return times_plus<X>(two, weight, times<X>(two, offset));
        };
        const uint4 x = values[i], w = weights[i];
        to_[i * threads()] =
            kNormalizes ? uint4{weigh(x.x, w.x), weigh(x.y, w.y), weigh(x.z, w.z), weigh(x.w, w.w)} : x;
        if constexpr (kNormalizes) squares += rows::sum_of_squares({to_floats<X>(bit_cast<Words<16>>(x))});
      }
    }
    if constexpr (kNormalizes) {
      squares = lanes_reduce(squares, 16, Sum());
      if (threadIdx.x % 16 == 0) shared_.squares[threadIdx.x / 16] = squares;
    }
  }

  const Problem& p_;
  Shared& shared_;
  const char* from_;
  uint4* to_;
  int vector_;
};

// What the norm multiplies a token by. A whole warp calls it, for one token.
__device__ inline float norm_factor(const Problem& p, Shared& shared, int token) {
  if (!p.norm.is_folded()) return 1;
  const int halves = 1 << p.log_row_threads - 4, lane = threadIdx.x % 32;
  await_phase(shared.staged);
  const float squares = warp_reduce(lane < halves ? shared.squares[token * halves + lane] : 0, Sum());
  return rows::inverse_rms<X>(squares, p.norm.inverse_width, p.norm.eps);
}

// A warp writes its tile's part of a normalised row, rounded as `rms_norm` does.
__device__ inline void write_normalized(const Problem& p, Shared& shared, int tile, int token, int row) {
  const auto run_at = [](const void* row, int vector) {
    return to_floats<X>(bit_cast<Words<16>>(__ldcg(static_cast<const uint4*>(row) + vector)));
  };
  const float factor = norm_factor(p, shared, token);
#pragma unroll 1
  for (int vector = 32 * tile + threadIdx.x % 32; 16 * vector < p.x.bytes.width; vector += 32 * p.tiles) {
    rows::Run values[1] = {run_at(p.x.bytes.row(0, row), vector)};
    const auto weigh = [&](float value, float weight) { return __fmul_rn(value, weight + p.norm.weight_offset); };
    if (p.norm.weight) rows::combine(values[0], run_at(p.norm.weight, vector), weigh);
    rows::multiply(values, factor);
    st_global(p.norm.out.row(row) + 8 * vector, bit_cast<uint4>(from_floats<X>(values[0])));
  }
}

}  // namespace neve::gemm::streamed

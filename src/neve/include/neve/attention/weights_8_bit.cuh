// The softmax for products in 8 bits.
//
// e4m3 has little range, so a step's weights are rounded under that step's own maximum. And the tensor cores keep only
// about 14 bits of a sum, so each step's P V starts from zero, and is then added in float32.
#pragma once

#include <neve/attention/softmax.cuh>

namespace neve::attention {

// Of each of the lane's two rows.
using RowPair = Vector<float, 2>;

// A step's origin lies so far below its largest logit. The largest weight is then 256, near the top of e4m3.
constexpr float kWeightLift = 8;

// Leaves logit - origin, where a logit is a score times its row's factor.
template <class Score, int kFragments>
__device__ inline void find_exponents(const Score (&scores)[kFragments][4], RowPair factors, RowPair origins,
                                      float (&exponents)[kFragments][4]) {
  const RowPair shifts{-softmax_origin(origins[0]), -softmax_origin(origins[1])};
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) {
    exponents[i / 4][i % 4] = fmaf(static_cast<float>(scores[i / 4][i % 4]), factors[i % 4 / 2], shifts[i % 4 / 2]);
  }
}

// Among 16 keys, the lane's four codes are those of keys 2c, 2c + 1, 2c + 8 and 2c + 9, for its place c in its quad.
template <int kSteps>
__device__ inline void round_weights(const float (&exponents)[4 * kSteps][4], uint32_t (&codes)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) {
    const auto weight = [&](int j) { return ex2(exponents[i / 2 * 2 + j / 2][i % 2 * 2 + j % 2]); };
    codes[i / 4][i % 4] = __nv_fp8x4_e4m3(float4{weight(0), weight(1), weight(2), weight(3)}).__x;
  }
}

// Returns what the step's sums must be multiplied by to be added to `output`, whose origins it may raise.
template <int kFragments>
__device__ inline RowPair admit_step(RowPair origins, Masses& masses, float (&output)[kFragments][4]) {
  // So the origins soon stop moving. Float32 has room for it, whatever the number of keys.
  constexpr float kSlack = 16;
  const bool rises = origins[0] > masses[0].maximum + kSlack | origins[1] > masses[1].maximum + kSlack;
  Decay decay{__any_sync(kAllLanes, rises) != 0};
  if (decay.needed) [[unlikely]] {
#pragma unroll
    for (int row = 0; row < 2; ++row) decay.factors[row] = masses[row].merge({origins[row], 0}).x;
    decay.apply(output);
  }
  return {ex2(origins[0] - softmax_origin(masses[0].maximum)), ex2(origins[1] - softmax_origin(masses[1].maximum))};
}

}  // namespace neve::attention

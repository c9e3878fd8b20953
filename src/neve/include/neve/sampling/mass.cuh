// Probability in fixed point. Sums of integers do not depend on their order, so neither do the tokens drawn.
#pragma once

#include <cstdint>

namespace neve::sampling {

using Mass = uint64_t;
// With weights of at most 1, this leaves room for 2^23 tokens.
constexpr float kUnitMass = 0x1p40f;

__device__ inline Mass mass_of(float weight) { return __float2ull_rn(weight * kUnitMass); }
__device__ inline float weight_of(Mass mass) { return static_cast<float>(mass) / kUnitMass; }

// Less than `mass`, if that is not 0: its share `fraction / 2^64`.
__device__ inline Mass share_of(Mass mass, uint64_t fraction) { return __umul64hi(mass, fraction); }

}  // namespace neve::sampling

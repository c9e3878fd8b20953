// The online softmax. Logits are in base 2, and a sum is of 2^(logit - maximum).
#pragma once

#include <neve/numeric.cuh>
#include <neve/ptx/math.cuh>
#include <neve/reduce.cuh>

namespace neve {

// A row that has seen no key has a maximum of -inf, which must not be subtracted from itself.
__device__ inline float softmax_origin(float maximum) { return maximum == -kInfinity ? 0.f : maximum; }

// A softmax's denominator, as sum x 2^maximum. The two stay apart, as their logarithm would round the sum
// away beside a huge logit.
struct alignas(8) Mass {
  float maximum = -kInfinity, sum = 0;

  // Adds `other`, and returns what the two sides' unnormalised outputs must be multiplied by.
  __device__ float2 merge(Mass other) {
    const float largest = fmaxf(maximum, other.maximum), origin = softmax_origin(largest);
    const float2 weights{ex2(maximum - origin), ex2(other.maximum - origin)};
    *this = {largest, fmaf(sum, weights.x, other.sum * weights.y)};
    return weights;
  }

  __device__ float lse() const { return (maximum + __log2f(sum)) * kLn2; }
};

// The two rows that a lane holds of a tensor-core accumulator: elements 0 and 1 of a fragment, and 2 and 3.
struct OnlineSoftmax {
  float maximum[2] = {-kInfinity, -kInfinity};
  float lane_sum[2] = {0, 0};

  // Turns logits into weights, and brings the output so far to the new maximum.
  template <int kLogitFragments, int kOutputFragments>
  __device__ void update(float (&logits)[kLogitFragments][4], float (&output)[kOutputFragments][4]) {
    float decay[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float largest = maximum[row];
#pragma unroll
      for (auto& fragment : logits) largest = fmaxf(largest, fmaxf(fragment[2 * row], fragment[2 * row + 1]));
      largest = quad_reduce(largest, Max());
      const float origin = softmax_origin(largest);
      decay[row] = largest == maximum[row] ? 1.f : ex2(maximum[row] - origin);
      maximum[row] = largest;
      float added = 0;
#pragma unroll
      for (auto& fragment : logits) {
#pragma unroll
        for (int i = 2 * row; i < 2 * row + 2; ++i) added += fragment[i] = ex2(fragment[i] - origin);
      }
      lane_sum[row] = fmaf(lane_sum[row], decay[row], added);
    }
    // New maxima soon become rare.
    if (!__any_sync(kAllLanes, decay[0] != 1.f || decay[1] != 1.f)) return;
#pragma unroll
    for (auto& fragment : output) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] *= decay[i / 2];
    }
  }
};

}  // namespace neve

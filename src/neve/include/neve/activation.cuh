// Activation functions, as precise as a result of type T needs.
#pragma once

#include <neve/numeric.cuh>
#include <neve/ptx/math.cuh>

namespace neve {

// The order is that of KINDS in ops/rows/activation.py.
enum class Activation { kSilu, kGelu, kGeluTanh, kGeluSigmoid, kGptOss, kRelu2 };

// x sigmoid(t), for a `power` of -t in base 2.
template <class T>
__device__ inline float times_sigmoid(float x, float power) {
  if constexpr (sizeof(T) == 4) return x / (1 + exp2f(power));
  else return x * rcp(1 + ex2(power));
}

// Gives `apply` the function, so that the choice is made once for many values.
template <class T, class Apply>
__device__ inline void with_activation(Activation kind, Apply apply) {
  if (kind == Activation::kGelu) {
    apply([](float x) { return fmaf(0.5f * x, erff(x * 0.70710678f), 0.5f * x); });
  } else if (kind == Activation::kGeluTanh) {
    // 1 + tanh(t) is 2 sigmoid(2 t).
    constexpr float kLinear = -2 * 0.79788456f * kLog2E;
    apply([](float x) { return times_sigmoid<T>(x, x * fmaf(x * x, 0.044715f * kLinear, kLinear)); });
  } else if (kind == Activation::kRelu2) {
    apply([](float x) { return max_nan(x, 0) * max_nan(x, 0); });
  } else {
    const float slope = kind == Activation::kSilu ? -kLog2E : -1.702f * kLog2E;
    apply([&](float x) { return times_sigmoid<T>(x, x * slope); });
  }
}

// What comes before f(gate) up.
__device__ inline void limit_pair(Activation kind, float limit, float& gate, float& up) {
  gate = min_nan(gate, limit);
  up = max_nan(min_nan(up, limit), -limit);
  if (kind == Activation::kGptOss) up += 1;
}

}  // namespace neve

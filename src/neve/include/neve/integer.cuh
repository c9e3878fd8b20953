// Index arithmetic.
#pragma once

#include <cstdint>

namespace neve {

template <class T>
__host__ __device__ constexpr T ceil_div(T dividend, T divisor) {
  return (dividend + divisor - 1) / divisor;
}

__host__ __device__ constexpr int floor_log2(int value) { return value > 1 ? 1 + floor_log2(value / 2) : 0; }

template <class T>
__host__ __device__ inline int clamp(T value, int low, int high) {
  return static_cast<int>(max(min(value, T{high}), T{low}));
}

// Division of values in [0, 2^31) by a launch-time constant, as a multiplication and a shift.
struct Divisor {
  int value;
  uint32_t multiplier, shift;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(static_cast<int>(divisor)), shift(0) {
    while ((int64_t{1} << shift) < divisor) ++shift;
    multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }

  struct Result {
    int quotient, remainder;
  };

  __device__ Result divide(int dividend) const {
    const int quotient = (__umulhi(dividend, multiplier) + dividend) >> shift;
    return {quotient, dividend - quotient * value};
  }
};

}  // namespace neve

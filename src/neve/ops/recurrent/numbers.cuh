// An optional tensor of float32, float16 or bfloat16, with any strides. Loading and converting are apart, so that
// loads from several tensors are in flight at once.
#pragma once

#include <neve/ffi.h>
#include <neve/rows/access.cuh>

namespace neve::recurrent {

// A float32 comes in two halves. If loads of either width shared a register, each would wait for the other.
struct Bits {
  uint32_t first, second;
};

struct Numbers {
  const char* data = nullptr;
  int64_t strides[3] = {};  // In bytes.
  bool is_wide = false, is_bfloat16 = false;

  explicit Numbers(Tensor tensor) {
    if (!tensor) return;
    data = tensor.data<const char>();
    is_wide = tensor.dtype().bits == 32;
    is_bfloat16 = tensor.dtype().code == kDLBfloat;
    for (int axis = 0; axis < tensor.rank(); ++axis) strides[axis] = tensor.stride(axis) * (is_wide ? 4 : 2);
  }

  __host__ __device__ explicit operator bool() const { return data; }

  __device__ const char* address(uint32_t i, uint32_t j = 0, uint32_t k = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2];
  }

  // Those of a number, or of zero unless it is `wanted` and there is a tensor.
  __device__ Bits load(bool wanted, uint32_t i, uint32_t j = 0, uint32_t k = 0) const {
    const uint16_t* const at = reinterpret_cast<const uint16_t*>(address(i, j, k));
    return {wanted && data ? at[0] : 0u, wanted && is_wide ? at[1] : 0u};
  }

  __device__ float value(Bits bits) const {
    const float narrow = is_bfloat16 ? unpack<bfloat16>(bits.first).x : unpack<float16>(bits.first).x;
    return is_wide ? __uint_as_float(bits.first | bits.second << 16) : narrow;
  }

  // The same for four adjacent numbers, which are aligned and in float32 or in T.
  __device__ Words<16> load_four(bool wanted, uint32_t i, uint32_t j, uint32_t k) const {
    const uint2* const at = reinterpret_cast<const uint2*>(address(i, j, k));
    const uint2 first = wanted ? at[0] : uint2{}, second = wanted && is_wide ? at[1] : uint2{};
    return {first.x, first.y, second.x, second.y};
  }

  template <class T>
  __device__ Vector<float, 4> four_values(const Words<16>& bits) const {
    if constexpr (sizeof(T) == 2) {
      if (!is_wide) return to_floats<T>(Words<8>{bits.words[0], bits.words[1]});
    }
    return to_floats<float>(bits);
  }
};

}  // namespace neve::recurrent

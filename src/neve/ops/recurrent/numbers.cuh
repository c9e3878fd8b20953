// An optional tensor of float32, float16 or bfloat16, with any strides. Loading and converting are apart, so that
// loads from several tensors are in flight at once.
#pragma once

#include <neve/ffi.h>
#include <neve/numeric.cuh>

namespace neve::recurrent {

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

  // The bits of a number, or of zero unless it is `wanted` and there is a tensor.
  __device__ uint32_t load(bool wanted, uint32_t i, uint32_t j = 0, uint32_t k = 0) const {
    uint32_t bits = 0;
    if (wanted && data && is_wide) bits = *reinterpret_cast<const uint32_t*>(address(i, j, k));
    if (wanted && data && !is_wide) bits = *reinterpret_cast<const uint16_t*>(address(i, j, k));
    return bits;
  }

  __device__ float value(uint32_t bits) const {
    return is_wide ? __uint_as_float(bits) : is_bfloat16 ? unpack<bfloat16>(bits).x : unpack<float16>(bits).x;
  }
};

}  // namespace neve::recurrent

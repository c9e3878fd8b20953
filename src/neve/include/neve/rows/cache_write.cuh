// Writes keys or values into a paged cache, from a kernel that has just made them. The bits are those of append_kv.cu.
#pragma once

#include <neve/rows/codes.cuh>

namespace neve::rows {

// `T` is the type of the rows, and of a cache that is not in FP8.
template <class T>
struct CacheWriter {
  enum class Format { kPlain, kE4m3, kE5m2 };

  Rows<uint8_t, 3> cache{};  // Its strides are in elements.
  FloatTable scale;
  Divisor page_size;
  int64_t capacity = 0;
  Format format;

  CacheWriter(Tensor tensor, FloatTable scale) : scale(scale) {
    if (!tensor) return;
    cache = Rows<uint8_t, 3>(tensor);
    page_size = Divisor(tensor.size(1));
    capacity = tensor.size(0) * tensor.size(1);
    format = tensor.dtype().bits > 8                   ? Format::kPlain
             : tensor.dtype().code == kDLFloat8_e4m3fn ? Format::kE4m3
                                                       : Format::kE5m2;
  }

  __device__ bool has(int64_t slot) const { return slot >= 0 && slot < capacity; }

  // A column of a head's row, with the scale that divides its values.
  struct Place {
    int64_t offset;
    float divisor;
  };

  __device__ Place place(int slot, int head, int column) const {
    const auto [page, row] = page_size.divide(slot);
    return {cache.row(page, row, head) - cache.data + column, scale[head]};
  }

  template <int kBytes>
  __device__ void write(Place to, Words<kBytes> rounded) const {
    auto values = to_floats<T>(rounded);
    if (to.divisor != 1) {
#pragma unroll
      for (float& value : values.values) value /= to.divisor;
    }
    if (format == Format::kPlain) store_run<true>(reinterpret_cast<T*>(cache.data) + to.offset, from_floats<T>(values));
    else if (format == Format::kE4m3) store_run<true>(cache.data + to.offset, encode_fp8<float8_e4m3fn>(values));
    else store_run<true>(cache.data + to.offset, encode_fp8<float8_e5m2>(values));
  }
};

}  // namespace neve::rows

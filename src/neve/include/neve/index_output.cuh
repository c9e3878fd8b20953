// Index tensors that a kernel writes.
#pragma once

#include <neve/view.cuh>

namespace neve {

struct IndexOutput : Indices {
  using Indices::Indices;

  __device__ void set(uint32_t row, uint32_t column, int64_t value) const {
    void* element = const_cast<char*>(data) + row * row_bytes + column * column_bytes;
    if (wide) *static_cast<int64_t*>(element) = value;
    else *static_cast<int32_t*>(element) = static_cast<int32_t>(value);
  }
  __device__ void set(uint32_t column, int64_t value) const { set(0, column, value); }
};

}  // namespace neve

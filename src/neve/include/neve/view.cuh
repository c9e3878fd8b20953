// Tensors as kernels see them. Index width and the type of small tables cost nothing, so they are not variants.
#pragma once

#include <neve/ffi.h>
#include <neve/numeric.cuh>
#include <neve/ptx/math.cuh>

namespace neve {

// A tensor with `kAxes` strided axes before its contiguous last one.
template <class T, int kAxes>
struct Rows {
  T* data;
  int64_t strides[kAxes];
  int width;

  Rows() = default;

  // Leading axes that the tensor lacks are broadcast.
  explicit Rows(Tensor tensor) : data(tensor.data<T>()), width(static_cast<int>(tensor.size(tensor.rank() - 1))) {
    const int lacking = kAxes + 1 - tensor.rank();
    for (int axis = 0; axis < kAxes; ++axis) strides[axis] = axis < lacking ? 0 : tensor.stride(axis - lacking);
  }

  // Returns the rows at index 0 of the first axis.
  __device__ Rows<T, kAxes - 1> inner() const {
    Rows<T, kAxes - 1> inner;
    inner.data = data;
    inner.width = width;
#pragma unroll
    for (int axis = 1; axis < kAxes; ++axis) inner.strides[axis - 1] = strides[axis];
    return inner;
  }

  // Indices are below 2^32, which spares a multiplication each.
  template <class... Index>
  __device__ T* row(Index... index) const {
    static_assert(sizeof...(Index) == kAxes, "give an index for each axis but the last");
    T* at = data;
    int axis = 0;
    ((at += static_cast<uint32_t>(index) * strides[axis++]), ...);
    return at;
  }
};

// An optional vector, or matrix, of int32 or int64.
struct Indices {
  const char* data = nullptr;
  int64_t row_bytes = 0, column_bytes = 0;
  bool wide = false;

  Indices() = default;
  explicit Indices(Tensor tensor) {
    if (!tensor) return;
    const int bytes = tensor.dtype().bits / 8;
    data = tensor.data<char>();
    row_bytes = tensor.rank() == 2 ? tensor.stride(0) * bytes : 0;
    column_bytes = tensor.stride(tensor.rank() - 1) * bytes;
    wide = bytes == 8;
  }

  __host__ __device__ explicit operator bool() const { return data; }

  __device__ int64_t exact(uint32_t row, uint32_t column) const {
    const void* element = data + row * row_bytes + column * column_bytes;
    return wide ? *static_cast<const int64_t*>(element) : *static_cast<const int32_t*>(element);
  }

  // Saturated, so that a value out of range stays out of range.
  __device__ int at(uint32_t row, uint32_t column) const { return cvt_sat_s32(exact(row, column)); }
  __device__ int operator[](uint32_t column) const { return at(0, column); }

  // `at` for each i below `kCount` with `column(i)`, or -1 unless `wanted(i)`. All the loads are in flight at once.
  template <int kCount, class Column, class Wanted>
  __device__ void gather(int (&values)[kCount], uint32_t row, Column column, Wanted wanted) const {
    const auto load_as = [&]<class Index>(Index) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const void* element = data + row * row_bytes + static_cast<uint32_t>(column(i)) * column_bytes;
        values[i] = cvt_sat_s32(int64_t{wanted(i) ? *static_cast<const Index*>(element) : -1});
      }
    };
    if (wide) load_as(int64_t());
    else load_as(int32_t());
  }
};

// A small table of float32, float16 or bfloat16, or else a constant: a number for each head and perhaps each request,
// or a bias for each feature and perhaps each matrix.
struct FloatTable {
  const void* data = nullptr;
  int64_t stride = 0, row_stride = 0;
  DLDataType dtype{};
  float constant = 0;

  FloatTable() = default;
  FloatTable(Tensor tensor, double otherwise) : constant(static_cast<float>(otherwise)) {
    if (!tensor) return;
    data = tensor.data();
    stride = tensor.rank() ? tensor.stride(tensor.rank() - 1) : 0;
    row_stride = tensor.rank() == 2 ? tensor.stride(0) : 0;
    dtype = tensor.dtype();
  }

  __device__ float at(int row, int column) const {
    if (!data) return constant;
    const int64_t index = row * row_stride + column * stride;
    if (dtype.bits == 32) return static_cast<const float*>(data)[index];
    if (dtype.code == kDLBfloat) return static_cast<const bfloat16*>(data)[index];
    return static_cast<const float16*>(data)[index];
  }

  __device__ const void* address(int row, int column) const {
    return static_cast<const char*>(data) + (row * row_stride + column * stride) * (dtype.bits / 8);
  }

  // `at` for several columns, with all the loads in flight at once.
  template <int kCount>
  __device__ void gather(float (&values)[kCount], int row, const int (&columns)[kCount]) const {
    const auto from = [&](const auto* typed) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = typed[row * row_stride + columns[i] * stride];
    };
#pragma unroll
    for (float& value : values) value = constant;
    if (!data) return;
    if (dtype.bits == 32) from(static_cast<const float*>(data));
    else if (dtype.code == kDLBfloat) from(static_cast<const bfloat16*>(data));
    else from(static_cast<const float16*>(data));
  }

  __device__ float operator[](int column) const { return at(0, column); }
};

// The optional second scale of a quantised tensor `[matrices, rows, columns]`: a scalar, `[matrices]`, or
// `[matrices, 2]` for the two halves of each matrix's rows, which are an expert's gate and up projections.
struct GlobalScale {
  const float* data;
  int64_t matrix_stride = 0, half_stride = 0;
  int half_rows = 0;

  GlobalScale(Tensor scale, Tensor codes) : data(scale.data<const float>()) {
    if (!scale || scale.rank() == 0) return;
    matrix_stride = scale.stride(0);
    if (scale.rank() == 2) {
      half_stride = scale.stride(1);
      half_rows = codes.size(codes.rank() - 2) / 2;
    }
  }

  __host__ __device__ bool varies_by_row() const { return half_stride != 0; }
  __device__ float at(int matrix, int row) const {
    return data ? data[matrix * matrix_stride + (row < half_rows ? 0 : half_stride)] : 1;
  }
};

}  // namespace neve

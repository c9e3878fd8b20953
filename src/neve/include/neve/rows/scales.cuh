// The scales of a quantised tensor: one for each block of rows and columns of each matrix.
#pragma once

#include <neve/rows/codes.cuh>

namespace neve::rows {

constexpr float kSmallestScale = 0x1p-126f, kLargestFloat = 0x1.fffffep127f;

// The scale under which `magnitude` is `largest`. It is finite and positive, whatever the magnitude.
__device__ inline float scale_for(float magnitude, float largest) {
  return fminf(fmaxf(fminf(magnitude, kLargestFloat) / largest, kSmallestScale), kLargestFloat);
}

// The low bits that a scale goes without. INT4's fit bfloat16, in which `linear` applies them.
inline uint32_t dropped_bits(Code code, bool pow2) { return pow2 ? 0x7FFFFF : code == Code::kInt4 ? 0xFFFF : 0; }

__device__ inline float round_up(float scale, uint32_t dropped) {
  return dropped ? __uint_as_float(min((__float_as_uint(scale) + dropped) & ~dropped, 0x7F000000u)) : scale;
}

// An infinity becomes NaN, and every other value stays as it is.
__device__ inline float finite_or_nan(float value) { return fmaf(value, 0, value); }

// NaN if any value is.
__device__ inline float largest_magnitude(const Unit& unit) {
  float largest[2] = {0, 0};
#pragma unroll
  for (int i = 0; i < kUnit; ++i) largest[i % 2] = max_nan(largest[i % 2], fabsf(unit[i % 2][i / 2]));
  return max_nan(largest[0], largest[1]);
}

// What `unit` times `factor` adds to the search for its block's scale. A NaN or an infinity is passed over, so that it
// cannot spoil the others under that scale; with `marks`, it gives infinity instead.
__device__ inline float searched_magnitude(const Unit& unit, float factor, bool marks) {
  const float magnitude = largest_magnitude(unit) * factor;
  if (magnitude < kInfinity) [[likely]]
    return magnitude;
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kUnit; ++i) largest = fmaxf(largest, finite_or_nan(fabsf(unit[i / kRun][i % kRun])));
  return marks ? kInfinity : fmaxf(largest * factor, 0);
}

// Correctly rounded wherever that can change a code, at a third of a division's cost. `magnitude` is the unit's.
__device__ inline void divide(Unit& unit, float magnitude, float divisor) {
  if (divisor >= 0x1p-60f && max_nan(divisor, magnitude) <= 0x1p60f) {
    const float rough = rcp(divisor), inverse = fmaf(fmaf(-divisor, rough, 1), rough, rough);
#pragma unroll
    for (int i = 0; i < kUnit; ++i) {
      float& value = unit[i / kRun][i % kRun];
      const float quotient = __fmul_rn(value, inverse);
      value = fmaf(-fmaf(quotient, divisor, -value), inverse, quotient);
    }
    return;
  }
  // Lanes past a row's end hold zeros under the smallest scale, and must not hold their warp up.
  if (magnitude == 0 && divisor > 0) return;
#pragma unroll 1
  for (int turn = 0; turn < kUnit; ++turn) push(unit[0], push(unit[1], unit[0][0] / divisor));
}

struct Blocks {
  Divisor rows, columns;

  Blocks(int64_t rows, int64_t columns) : rows(rows), columns(columns) {}
};

class Scales {
 public:
  enum Type { kFloat32, kE4m3, kE8m0 };

  // A scalar stands for every block.
  Scales(Tensor tensor, bool swizzled) : data_(tensor.data<uint8_t>()), strides_(tensor) {
    if (!tensor || tensor.rank() == 0) return;
    type_ = tensor.dtype().bits == 32 ? kFloat32 : tensor.dtype().code == kDLFloat8_e4m3fn ? kE4m3 : kE8m0;
    column_stride_ = tensor.stride(tensor.rank() - 1);
    if (!swizzled) return;
    swizzled_columns_ = tensor.size(tensor.rank() - 1);
    require(column_stride_ == 1 && strides_.of_axis[kAxes - 1] == swizzled_columns_,
            "swizzled scales must be contiguous");
    strides_.of_axis[kAxes - 1] = 0;
  }

  __host__ __device__ explicit operator bool() const { return data_; }
  __host__ __device__ Type type() const { return type_; }

  // Returns the offset of the scale of the block at `place` and `column`, both counted in blocks.
  __device__ int64_t offset(Place place, uint32_t column) const {
    // Swizzled, they lie in tiles of 128 x 4, in which the rows that are 32 apart are together.
    const uint32_t row = place.row;
    const int64_t in_tiles = int64_t{row & ~127u} * swizzled_columns_ + row % 32 * 16 + row % 128 / 32 * 4;
    return strides_(place) + (swizzled_columns_ ? in_tiles : 0) + along_row(column);
  }

  __device__ int64_t along_row(uint32_t column) const {
    return swizzled_columns_ ? int64_t{column / 4} * 512 + column % 4 : column * column_stride_;
  }

  __device__ float& float_at(Place place, uint32_t column) const {
    return reinterpret_cast<float*>(data_)[strides_(place) + column * column_stride_];
  }

  __device__ float scalar() const { return *reinterpret_cast<const float*>(data_); }

  // A float32's bits, or a code.
  __device__ uint32_t load(int64_t offset) const {
    return type_ == kFloat32 ? reinterpret_cast<const uint32_t*>(data_)[offset] : data_[offset];
  }

  __device__ void store(int64_t offset, uint32_t stored) const {
    if (type_ == kFloat32) reinterpret_cast<uint32_t*>(data_)[offset] = stored;
    else data_[offset] = stored;
  }

  __device__ float value(uint32_t stored) const {
    if (type_ == kE4m3) return decode_e4m3(stored);
    if (type_ == kE8m0) stored = stored == 0 ? 1 << 22 : stored == 255 ? ~0u : stored << 23;
    return __uint_as_float(stored);
  }

 private:
  uint8_t* data_;
  Strides strides_;
  Type type_ = kFloat32;
  int64_t column_stride_ = 0;
  uint32_t swizzled_columns_ = 0;
};

// The block that an element lies in, which says where its scale is.
struct BlockPlace {
  Place place;
  int column;
  bool first;  // Whether the element is its block's first.

  __device__ BlockPlace(const Blocks& blocks, Place row, int element) : place(row) {
    const auto down = blocks.rows.divide(row.row), across = blocks.columns.divide(element);
    place.row = down.quotient;
    column = across.quotient;
    first = (down.remainder | across.remainder) == 0;
  }
};

}  // namespace neve::rows

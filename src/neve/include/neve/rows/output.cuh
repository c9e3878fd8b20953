// The last stage of a row operator: it rounds the values to the rows' type, or quantises them.
#pragma once

#include <neve/rows/scales.cuh>

namespace neve::rows {

// What the exports with such a stage all take.
struct OutputArguments {
  Tensor given_scale, out, scale, global_scale;
  int64_t code, block_rows, block_columns;
  bool swizzled, pow2;
  double given_constant;  // Counts without `given_scale`, unless it is 0.
};

template <class T>
struct PlainOutput {
  static constexpr bool kQuantizes = false;
  Operand<T> out;
  bool aligned;

  explicit PlainOutput(Tensor out) : out(out), aligned(in_whole_runs({out})) {}
  PlainOutput(const OutputArguments& a, const Shape&) : PlainOutput(a.out) {}

  bool needs_whole_rows() const { return false; }
  bool writes_without_rows() const { return false; }
  int fewest_lanes() const { return 1; }
};

// Instructions are nearly as short as bandwidth here, so a kernel pays only for the formats that it takes.
enum class Formats {
  kAny,
  kBytes,  // 8-bit codes, under float32 scales that are found within a row, or one that is given.
  // The same, but it multiplies by a scale's inverse. That may move a value at the edge of a code, as the rounding
  // in the source before it does too.
  kFused,
};

template <Formats kFormats>
class QuantizedOutput {
 public:
  static constexpr bool kQuantizes = true;
  // Where a block's scale comes from: the caller, the lanes that hold the block, or the team that holds the row.
  // Any other block is left to a kernel of its own.
  enum Source { kGiven, kLanes, kTeam, kOther };

  Blocks blocks;
  Source source;
  bool aligned;
  // Whether a NaN or an infinity makes its block's scale NaN. That is how codes without a NaN show one, provided that
  // the block lies within a row. The lanes or the team then look for one even if the scale is given.
  bool marks;

  QuantizedOutput(const OutputArguments& a, const Shape& shape)
      : blocks(a.block_rows, a.block_columns), out_(a.out), scales_(a.scale, a.swizzled), given_(a.given_scale, false),
        code_(static_cast<Code>(a.code)), largest_(largest_of(code_)), inverse_largest_(1 / largest_),
        given_constant_(a.given_constant),
        dropped_(dropped_bits(static_cast<Code>(a.code), a.pow2 || scales_.type() == Scales::kE8m0)) {
    const bool is_nvfp4 = a.global_scale.data(), is_scalar = a.scale.rank() == 0;
    const bool in_lanes =
        std::has_single_bit<uint64_t>(a.block_columns) && a.block_columns % kUnit == 0 && a.block_columns <= 32 * kUnit;
    const bool spans_rows = a.block_rows > 1 || is_scalar;
    is_static_ = (a.given_scale || a.given_constant != 0) && !is_nvfp4;
    marks = !has_nan(code_) && !spans_rows;
    source = is_static_ && !marks             ? kGiven
             : spans_rows                     ? kOther
             : in_lanes                       ? kLanes
             : a.block_columns >= shape.width ? kTeam
                                              : kOther;
    aligned = is_aligned(code_, a.out, kUnit);
    lanes_ = source == kLanes ? a.block_columns / kUnit : 1;
    tensor_scale_ = is_nvfp4 ? a.global_scale.data<float>() : is_scalar ? a.scale.data<float>() : nullptr;
    if (a.swizzled && a.scale) {
      const int rank = a.scale.rank();
      padded_ = {static_cast<int>(a.scale.size(rank - 1)), static_cast<int>(a.scale.size(rank - 2))};
    }
  }

  bool fits_bytes() const {
    return code_ <= Code::kInt8 && scales_.type() == Scales::kFloat32 &&
           (is_static_ ? !!tensor_scale_ : source != kOther);
  }
  bool needs_whole_rows() const { return source == kTeam; }
  bool writes_without_rows() const { return tensor_scale_; }
  __host__ __device__ int fewest_lanes() const { return lanes_; }

  // The scale that the caller gave for this unit, or NVFP4's global one.
  __device__ float given(Place place, int column, int count) const {
    if (!given_) return given_constant_;
    if (kFormats != Formats::kAny || tensor_scale_) return given_.scalar();
    const BlockPlace block(blocks, place, column);
    return count > 0 ? __uint_as_float(given_.load(given_.offset(block.place, block.column))) : 1;
  }

  // The values are `unit` times `factor`. `magnitude` is the largest `searched_magnitude` in the unit's block.
  template <bool kAligned>
  __device__ void write(Place place, int column, int count, Unit& unit, float factor, float magnitude,
                        float given) const {
    const float unit_magnitude = largest_magnitude(unit);
    // An infinity must not saturate into a finite code where there is one for NaN.
    if (!(unit_magnitude < kInfinity) && has_nan(code_)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kUnit; ++i) unit[i / kRun][i % kRun] = finite_or_nan(unit[i / kRun][i % kRun]);
    }
    if constexpr (kFormats != Formats::kAny)
      write_bytes<kAligned>(place, column, count, unit, factor, unit_magnitude, magnitude, given);
    else write_any<kAligned>(place, column, count, unit, unit_magnitude, magnitude, given);
  }

  // Writes what belongs to no unit: a scale for the whole tensor, and the padding of swizzled scales.
  __device__ void finish(const Shape& shape) const {
    if (blockIdx.x == 0 && threadIdx.x == 0 && tensor_scale_) *tensor_scale_ = given({}, 0, 0);
    if (kFormats == Formats::kAny && padded_.x > 0) zero_padding(shape);
  }

 private:
  __device__ float exact_scale(float magnitude) const {
    const float scale = scale_for(magnitude, largest_);
    return round_up(scale, dropped_);
  }

  // The scale itself, or NaN if the block's magnitude is infinite.
  __device__ static float marked(float scale, float magnitude) { return fmaf(magnitude, 0, scale); }

  template <bool kAligned>
  __device__ void write_bytes(Place place, int column, int count, Unit& unit, float factor, float unit_magnitude,
                              float magnitude, float scale) const {
    if (source != kGiven) {
      if constexpr (kFormats == Formats::kBytes) scale = exact_scale(magnitude);
      else scale = fmaxf(magnitude * inverse_largest_, kSmallestScale);
      scale = marked(scale, magnitude);
      const auto [block, in_block] = blocks.columns.divide(column);
      if (in_block == 0 && count > 0) scales_.float_at(place, block) = scale;
    }
    if constexpr (kFormats == Formats::kBytes) divide(unit, unit_magnitude, scale);
    else multiply(unit, min_nan(factor * rcp(scale), kLargestFloat));
    store_run<kAligned>(out_.row(place) + column, encode_8_bit(code_, unit), count);
  }

  template <bool kAligned>
  __device__ void write_any(Place place, int column, int count, Unit& unit, float unit_magnitude, float magnitude,
                            float given) const {
    float divisor = given;
    uint32_t stored = __float_as_uint(given);
    if (scales_.type() == Scales::kE4m3) {
      stored = encode_fp8<float8_e4m3fn>(finite_or_nan(magnitude) / largest_ / given, 0);
      divisor = decode_e4m3(stored) * given;
      if (divisor == 0) {
        unit[0] = unit[1] = {};
        divisor = 1;
      }
    } else if (source != kGiven) {
      divisor = marked(is_static_ ? given : exact_scale(magnitude), magnitude);
      stored = __float_as_uint(divisor) >> (scales_.type() == Scales::kE8m0 ? 23 : 0);
    }
    divide(unit, unit_magnitude, divisor);
    store_codes<kAligned>(code_, out_.row(place), column, count, unit);
    if (tensor_scale_ && scales_.type() == Scales::kFloat32) return;
    const BlockPlace block(blocks, place, column);
    if (block.first && count > 0) scales_.store(scales_.offset(block.place, block.column), stored);
  }

  __device__ void zero_padding(const Shape& shape) const {
    const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    const uint32_t rows = shape.matrix_rows(), columns = ceil_div(shape.width, blocks.columns.value);
    const uint32_t below = (padded_.y - rows) * columns, padding = below + padded_.y * (padded_.x - columns);
    for (int64_t i = thread; i < int64_t{padding} * (shape.rows / rows); i += int64_t{gridDim.x} * blockDim.x) {
      const uint32_t matrix = static_cast<uint32_t>(i) / padding, entry = i - matrix * padding;
      const uint32_t height = entry < below ? padded_.y - rows : padded_.y,
                     in_part = entry < below ? entry : entry - below;
      Place place = shape.place(matrix * rows);
      place.row = padded_.y - 1 - in_part % height;
      scales_.store(scales_.offset(place, in_part / height + (entry < below ? 0 : columns)), 0);
    }
  }

  Operand<uint8_t> out_;
  Scales scales_, given_;
  Code code_;
  float largest_, inverse_largest_, given_constant_;
  uint32_t dropped_;
  int lanes_;
  bool is_static_;
  float* tensor_scale_;
  int2 padded_{};  // The columns and rows of swizzled scales.
};

}  // namespace neve::rows

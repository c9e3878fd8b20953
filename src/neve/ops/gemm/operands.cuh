// A GEMM's tensors, as the kernels see them.
#pragma once

#include <neve/integer.cuh>
#include <neve/reduce.cuh>
#include <neve/rows/access.cuh>
#include <neve/tensor_map.cuh>
#include <neve/view.cuh>

#include "tile.cuh"

namespace neve::gemm {

// Some rows of one matrix of an operand, and of the result.
struct Span {
  int matrix, first, count;  // The count is 0 or less for one that lies past the end.
};

// A work tile, which is what a block does in one turn. The pipeline knows nothing else of the schedule.
struct Work {
  Span tokens, features;
  int first_k, end_k;
};

// Axes are counted from the last. One that the tensor lacks has size 1 and stride 0.
inline int64_t size_from_end(Tensor tensor, int axis) {
  return axis < tensor.rank() ? tensor.size(tensor.rank() - 1 - axis) : 1;
}

inline int64_t stride_from_end(Tensor tensor, int axis) {
  return axis < tensor.rank() ? tensor.stride(tensor.rank() - 1 - axis) : 0;
}

// An operand's scales, as words of 32 bits: one float32, or four bytes that follow each other along K.
struct ScaleWords {
  const uint32_t* words = nullptr;
  int64_t matrix_stride = 0, row_stride = 0, column_stride = 0;
  Divisor rows{1}, columns{1};  // The size of the block that one word covers.
  bool swizzled = false;
  bool in_quads = false;  // Whether the words of four rows, from a multiple of 4, are an aligned vector.

  ScaleWords() = default;
  ScaleWords(Tensor tensor, int64_t block_rows, int64_t block_columns, bool swizzled) : swizzled(swizzled) {
    if (!tensor) return;
    const int per_word = 32 / tensor.dtype().bits;
    words = tensor.data<const uint32_t>();
    matrix_stride = stride_from_end(tensor, 2) / per_word;
    row_stride = stride_from_end(tensor, 1) / per_word;
    column_stride = stride_from_end(tensor, 0);
    rows = Divisor(block_rows);
    columns = Divisor(std::max<int64_t>(block_columns, 1) * per_word);
    const int64_t starts = reinterpret_cast<intptr_t>(words) / 4 | matrix_stride | column_stride;
    in_quads = !swizzled && block_rows == 1 && row_stride == 1 && starts % 4 == 0;
    if (swizzled) {
      rows = Divisor(128);
      row_stride *= 128;
      column_stride = 128;
    }
  }

  __host__ __device__ explicit operator bool() const { return words; }

  __device__ const uint32_t* row(int matrix, int row) const {
    const auto [block, within] = rows.divide(row);
    return words + matrix * matrix_stride + block * row_stride + (swizzled ? within % 32 * 4 + within / 32 : 0);
  }
  __device__ int64_t offset(int k) const { return uint32_t(columns.divide(k).quotient) * column_stride; }
};

struct Operand {
  CUtensorMap map;
  Rows<const char, 2> bytes;
  bool batched;
  ScaleWords block_scales, row_scales;  // An operand has at most one of the two.
  GlobalScale global_scale;

  // With `block_columns` 0, a scale is for whole rows.
  Operand(Tensor data, Tensor scale, Tensor global, int64_t block_rows, int64_t block_columns, bool swizzled)
      : bytes(data), batched(size_from_end(data, 2) > 1), global_scale(global, data) {
    require(data.rows_aligned(16), "x and w: every row must start and end on a multiple of 16 bytes");
    const int element = data.dtype().bits / 8;
    bytes.width *= element;
    bytes.strides[0] *= element;
    bytes.strides[1] *= element;
    (block_columns ? block_scales : row_scales) = ScaleWords(scale, block_rows, block_columns, swizzled);
  }

  // Whether a stage that takes so many bytes of each row uses up the lines of L2 that it touches. If not, they must not
  // be evicted first: gpt-oss's rows of 1,440 bytes are then read from memory 1.3 times over (H100).
  bool fills_lines(int stage_bytes) const {
    return (reinterpret_cast<intptr_t>(bytes.data) | bytes.strides[0] | bytes.strides[1] | stage_bytes) % kLineBytes ==
           0;
  }

  __device__ float row_scale(int matrix, int row) const {
    return row_scales ? __uint_as_float(*row_scales.row(matrix, row)) : 1;
  }
};

// Rows of float32, float16 or bfloat16.
struct Output {
  Rows<char, 2> bytes;
  int element_bytes;
  bool half, in_quads;

  explicit Output(Tensor tensor)
      : bytes(tensor), element_bytes(tensor.dtype().bits / 8), half(tensor.dtype().code != kDLBfloat),
        in_quads(tensor.rows_aligned(4 * element_bytes)) {
    for (int64_t& stride : bytes.strides) stride *= element_bytes;
  }

  __device__ char* at(int matrix, int token, int feature) const {
    return bytes.row(matrix, token) + int64_t{feature} * element_bytes;
  }

  __device__ uint32_t pack_two(float low, float high) const {
    return half ? pack<float16>(low, high) : pack<bfloat16>(low, high);
  }

  __device__ void store_one(char* to, float value) const {
    if (element_bytes == 4) *reinterpret_cast<float*>(to) = value;
    else *reinterpret_cast<uint16_t*>(to) = pack_two(value, 0);
  }

  // Adds four aligned values of 16 bits to what is there. No other thread may write them.
  __device__ void add_quad(char* to, uint2 pairs) const {
#if __CUDA_ARCH__ >= 900
    if (half) red_add_pairs<true>(to, pairs);
    else red_add_pairs<false>(to, pairs);
#else
    const auto add = [&]<class Two>(Two) {
      const Vector<Two, 2> before = load<2>(reinterpret_cast<const Two*>(to));
      st_global(to, uint2{bit_cast<uint32_t>(__hadd2(before[0], bit_cast<Two>(pairs.x))),
                          bit_cast<uint32_t>(__hadd2(before[1], bit_cast<Two>(pairs.y)))});
    };
    if (half) add(__half2());
    else add(__nv_bfloat162());
#endif
  }

  // The first `count` of four features.
  __device__ void store(char* to, Vector<float, 4> values, int count) const {
    if (in_quads) {
      if (element_bytes == 4) store_run<true>(reinterpret_cast<float*>(to), from_floats<float>(values));
      else store_run<true>(reinterpret_cast<uint16_t*>(to), halves_of(values));
    } else {
      if (element_bytes == 4) detail::store_pieces<4>(to, from_floats<float>(values), 4 * count);
      else detail::store_pieces<2>(to, halves_of(values), 2 * count);
    }
  }

 private:
  __device__ Words<8> halves_of(Vector<float, 4> values) const {
    return half ? from_floats<float16>(values) : from_floats<bfloat16>(values);
  }
};

struct Operands {
  Operand x, w;
  FloatTable bias;
  Output out;
  bool packed;

  // If features have no scales of their own, the weights' one scale joins the tokens', and the epilogue is shorter.
  __host__ __device__ bool scales_features() const {
    return w.row_scales.row_stride != 0 || w.global_scale.varies_by_row();
  }

  __host__ __device__ bool features_differ() const { return scales_features() || bias.data; }

  __device__ float common_scale(int matrix) const {
    const float of_w = w.global_scale.varies_by_row() ? 1 : w.global_scale.at(matrix, 0);
    const float global = x.global_scale.at(0, 0) * of_w * kMissingFactor;
    return scales_features() ? global : global * w.row_scale(matrix, 0);
  }

  __device__ float feature_scale(int matrix, int row) const {
    if (!scales_features()) return 1;
    return w.row_scale(matrix, row) * (w.global_scale.varies_by_row() ? w.global_scale.at(matrix, row) : 1);
  }
};

}  // namespace neve::gemm

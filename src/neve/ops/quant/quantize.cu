// Quantises a tensor. Memory bounds it, so the blocks decide how often the tensor is read.
//
// Given scales, a row's groups, a whole row   Once, by the row loop (neve/rows/loop.cuh).
// Other blocks, such as 128 x 128             Once from memory: a thread block goes over each twice.
// The whole tensor, and NVFP4's global scale  Twice. Two kernels find the largest magnitude, and the row loop follows.
#include <neve/rows/loop.cuh>

namespace neve::quant {

using namespace rows;
using Element = DTYPE;
using Output = QuantizedOutput<Formats::kAny>;
constexpr int kThreads = 256, kInFlight = 2;

struct Source {
  static constexpr bool kNormalizes = false;
  Operand<const Element> x;

  template <class Share>
  __device__ void read(const Share& share, typename Share::Values& values, bool) const {
    share.load_all(x.row(share.place), values);
  }
  __device__ void prefetch(Place place, int width) const { x.prefetch(place, width); }
};

// Some rows by some units, which threads take in turn.
struct Tile {
  int first_row, rows, first_column;
  Divisor units;

  // Calls `visit(place, column, count, unit)`.
  template <bool kAligned, class Visit>
  __device__ void for_own_units(const Shape& shape, const Source& source, uint32_t first, uint32_t step,
                                Visit visit) const {
    const uint32_t total = rows * units.value;
#pragma unroll 1
    for (; first < total; first += kInFlight * step) {
      Place places[kInFlight];
      int columns[kInFlight], counts[kInFlight];
      Words<kUnit * sizeof(Element)> loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto [row, unit] = units.divide(min(first + i * step, total - 1));
        places[i] = shape.place(first_row + row);
        columns[i] = first_column + unit * kUnit;
        counts[i] = first + i * step < total ? shape.width - columns[i] : 0;
        loaded[i] = load_run<kUnit, kAligned>(source.x.row(places[i]) + columns[i], counts[i]);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        Unit unit;
        const auto values = to_floats<Element>(loaded[i]);
        memcpy(unit, &values, sizeof unit);
        visit(places[i], columns[i], counts[i], unit);
      }
    }
  }

  // Over the thread block.
  template <bool kAligned>
  __device__ float magnitude(const Shape& shape, const Source& source, uint32_t first, uint32_t step,
                             bool marks) const {
    float largest = 0;
    for_own_units<kAligned>(shape, source, first, step, [&](Place, int, int, Unit& unit) {
      largest = fmaxf(largest, searched_magnitude(unit, 1, marks));
    });
    return block_reduce(largest, kThreads / 32, LargestMagnitude());
  }
};

template <bool kAligned>
__global__ void __launch_bounds__(kThreads, 3)
    tile_kernel(const __grid_constant__ Shape shape, const __grid_constant__ Source source,
                const __grid_constant__ Output output, Divisor units, Divisor across, Divisor down) {
  const auto [tile_row, tile_column] = across.divide(blockIdx.x);
  const auto [matrix, own_row] = down.divide(tile_row);
  const int height = output.blocks.rows.value, matrix_rows = shape.matrix_rows();
  const Tile tile{matrix * matrix_rows + own_row * height, min(height, matrix_rows - own_row * height),
                  tile_column * units.value * kUnit, units};
  admit_next_kernel();
  await_previous_kernel();

  const float magnitude = tile.magnitude<kAligned>(shape, source, threadIdx.x, kThreads, output.marks);
  tile.for_own_units<kAligned>(shape, source, threadIdx.x, kThreads,
                               [&](Place place, int column, int count, Unit& unit) {
                                 const float given = output.given(place, column, count);
                                 output.write<kAligned>(place, column, count, unit, 1, magnitude, given);
                               });
}

template <bool kAligned>
__global__ void __launch_bounds__(kThreads)
    magnitude_kernel(const __grid_constant__ Shape shape, const __grid_constant__ Source source, Tile tensor,
                     float* magnitudes) {
  admit_next_kernel();
  await_previous_kernel();
  const float magnitude =
      tensor.magnitude<kAligned>(shape, source, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads, false);
  if (threadIdx.x == 0) magnitudes[blockIdx.x] = magnitude;
}

__global__ void __launch_bounds__(kThreads)
    scale_kernel(const float* magnitudes, int count, float largest, uint32_t dropped, float* scale) {
  admit_next_kernel();
  await_previous_kernel();
  float magnitude = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += kThreads) magnitude = fmaxf(magnitude, magnitudes[i]);
  const float exact = scale_for(block_reduce(magnitude, kThreads / 32, LargestMagnitude()), largest);
  if (threadIdx.x == 0) *scale = round_up(exact, dropped);
}

// `magnitudes` is scratch, which says that the tensor's one scale must be found.
void quantize(Tensor x, Tensor given_scale, Tensor out, Tensor out_scale, Tensor global_scale, Tensor magnitudes,
              int64_t code, int64_t block_rows, int64_t block_columns, bool swizzled, bool pow2,
              double given_constant) {
  const Shape shape(x, x.size(x.rank() - 1));
  const Source source{Operand<const Element>(x)};
  const bool aligned = in_whole_runs({x}) && shape.width % kUnit == 0;
  if (magnitudes) given_scale = global_scale ? global_scale : out_scale;
  const OutputArguments arguments{given_scale, out,           out_scale, global_scale, code,
                                  block_rows,  block_columns, swizzled,  pow2,         given_constant};
  const Output output(arguments, shape);
  const Launcher launcher(x);
  if (magnitudes) {
    const Tile tensor{0, shape.rows, 0, Divisor(ceil_div(shape.width, kUnit))};
    const int64_t units = int64_t{shape.rows} * tensor.units.value;
    const int blocks = clamp(ceil_div<int64_t>(units, kThreads * kInFlight), 1, magnitudes.elements());
    if (aligned)
      launcher.launch<magnitude_kernel<true>>(blocks, kThreads, shape, source, tensor, magnitudes.data<float>());
    else launcher.launch<magnitude_kernel<false>>(blocks, kThreads, shape, source, tensor, magnitudes.data<float>());
    const float largest = largest_of(static_cast<Code>(code)) * (global_scale ? largest_of(Code::kE4m3) : 1);
    launcher.launch<scale_kernel>(1, kThreads, magnitudes.data<const float>(), blocks, largest,
                                  dropped_bits(static_cast<Code>(code), pow2), given_scale.data<float>());
  }

  const auto by_rows = [&](const auto& stage) {
    launch_rows<sizeof(Element) == 4>(launcher, shape, source, stage, aligned);
  };
  if (output.fits_bytes()) return by_rows(QuantizedOutput<Formats::kBytes>(arguments, shape));
  if (output.source != Output::kOther) return by_rows(output);
  if (shape.rows == 0) return;
  const int64_t matrix_rows = shape.matrix_rows();
  const Divisor units(ceil_div(std::min<int>(block_columns, shape.width), kUnit));
  const Divisor across(ceil_div<int64_t>(shape.width, block_columns));
  const Divisor down(ceil_div(matrix_rows, block_rows));
  const int64_t tiles = shape.rows / matrix_rows * down.value * across.value;
  if (aligned && output.aligned)
    launcher.launch<tile_kernel<true>>(tiles, kThreads, shape, source, output, units, across, down);
  else launcher.launch<tile_kernel<false>>(tiles, kThreads, shape, source, output, units, across, down);
}

}  // namespace neve::quant

NEVE_EXPORT(quantize, neve::quant::quantize)

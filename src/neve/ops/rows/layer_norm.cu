// LayerNorm and its fusions, as a source for the row loop (neve/rows/loop.cuh):
//
//   r = residual + x gate, which is written back
//   out = ((r - mean(r)) / sqrt(variance(r) + eps) weight + bias) (1 + scale) + shift
//
// Every tensor but x is optional. The variance is taken around the mean, so a large offset costs no accuracy.
#include <neve/rows/loop.cuh>

namespace neve::layer_norm {

using namespace rows;
using Element = DTYPE;
using Input = Operand<const Element>;

struct Source {
  static constexpr bool kNormalizes = true, kCenters = true, kShortOfRegisters = true;
  // Instructions bound it, and most of them are the same for any number of runs: sums over the team, and addresses.
  static constexpr int kHeld = 4;
  Input x, weight, bias, gate, scale, shift;
  Operand<Element> residual;
  float eps, width, inverse_width;

  // Returns the sum of the values.
  template <class Share>
  __device__ float read(const Share& share, typename Share::Values& values, bool last) const {
    share.load_all(x.row(share.place), values);
    share.prefetch(gate);
    share.prefetch(scale);
    share.prefetch(shift);
    if (gate.data) share.combine(values, gate, Product());
    if (has_float_residual()) share.accumulate(residual.float_row(share.place), values, last);
    else if (residual.data) share.accumulate(residual.row(share.place), values, last);
    float sums[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < kHeld * kRun; ++i) sums[i % 2] += values[i / kRun][i % kRun];
    return sums[0] + sums[1];
  }

  // Returns the sum of the squares. Columns past the row's end stay zeros.
  template <class Share>
  __device__ float center(const Share& share, typename Share::Values& values, float sum) const {
    const float mean = sum / width;
#pragma unroll
    for (int i = 0; i < kHeld * kRun; ++i) {
      values[i / kRun][i % kRun] -= share.count(i / kRun) > (Share::kAligned ? 0 : i % kRun) ? mean : 0;
    }
    return sum_of_squares(values);
  }

  template <class Share>
  __device__ float normalize(const Share& share, typename Share::Values& values, float squares) const {
    float factor = inverse_rms<Element>(squares, inverse_width, eps);
    // The first sum takes the division with it.
    const auto add = [&](const Input& addend) {
      share.combine(values, addend, [&](float value, float added) { return fmaf(value, factor, added); });
      factor = 1;
    };
    if (weight.data) share.combine(values, weight, Product());
    if (bias.data) add(bias);
    if (scale.data) share.combine(values, scale, [](float value, float s) { return fmaf(value, s, value); });
    if (shift.data) add(shift);
    return factor;
  }

  __device__ void prefetch(Place place, int columns) const {
    x.prefetch(place, columns);
    if (!has_float_residual()) residual.prefetch(place, columns);
  }

  __device__ bool has_float_residual() const { return sizeof(Element) == 2 && residual.wide; }
};

void layer_norm(Tensor x, Tensor weight, Tensor bias, Tensor gate, Tensor scale, Tensor shift, Tensor given_scale,
                Tensor residual_before, Tensor residual, Tensor out, Tensor out_scale, Tensor global_scale, double eps,
                int64_t code, int64_t block_rows, int64_t block_columns, bool swizzled, bool pow2,
                double given_constant) {
  Shape shape(x, x.size(x.rank() - 1));
  if (residual) shape.elements_ahead /= 2;
  const Source source{Input(x),
                      Input(weight),
                      Input(bias),
                      Input(gate),
                      Input(scale),
                      Input(shift),
                      Operand<Element>(residual),
                      static_cast<float>(eps),
                      static_cast<float>(shape.width),
                      1.f / shape.width};
  const OutputStage<Element, QUANTIZED> output(
      {given_scale, out, out_scale, global_scale, code, block_rows, block_columns, swizzled, pow2, given_constant},
      shape);
  const bool aligned = in_whole_runs({x, weight, bias, gate, scale, shift, residual});
  launch_rows<sizeof(Element) == 4>(Launcher(x), shape, source, output, aligned);
}

}  // namespace neve::layer_norm

NEVE_EXPORT(layer_norm, neve::layer_norm::layer_norm)

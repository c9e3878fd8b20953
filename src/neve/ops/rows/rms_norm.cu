// RMSNorm and its fusions, as a source for the row loop (neve/rows/loop.cuh):
//
//   r = residual + x gate, which is written back
//   out = r (weight + offset) (1 + scale) / sqrt(mean(r^2) + eps) + shift
//
// Every tensor but x is optional. The division commutes with all before it, so only `shift` is loaded after the sum.
// A variant without EXTRAS takes only a residual and a weight, both of x's type, and so keeps to fewer registers.
#include <neve/rows/loop.cuh>

namespace neve::norm {

using namespace rows;
using Element = DTYPE;
using Input = Operand<const Element>;

struct Source {
  static constexpr bool kNormalizes = true, kShortOfRegisters = EXTRAS;
  Input x, weight, gate, scale, shift;
  Operand<Element> residual;
  float eps, weight_offset, inverse_width;

  template <class Share>
  __device__ float read(const Share& share, typename Share::Values& values, bool last) const {
    const Element* row = x.row(share.place);
    Element* sums = residual.data && !has_float_residual() ? residual.row(share.place) : nullptr;
    Words<kRun * sizeof(Element)> inputs[kHeld], added[kHeld], weights[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) inputs[i] = share.load(row, i);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      added[i] = share.load_if(sums, sums, i);
      if (!EXTRAS) weights[i] = share.load_if(weight.data, weight.data, i);
    }
    if constexpr (EXTRAS) {
      // These are loaded one after another, so they had better be near by then.
      share.prefetch(gate);
      share.prefetch(scale);
      share.prefetch(shift);
    }

#pragma unroll
    for (int i = 0; i < kHeld; ++i) values[i] = to_floats<Element>(inputs[i]);
    if (EXTRAS && gate.data) share.combine(values, gate, Product());
    if (sums) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        combine(values[i], to_floats<Element>(added[i]), Sum());
        if (last) share.store(sums, i, values[i]);
      }
    }
    if (has_float_residual()) share.accumulate(residual.float_row(share.place), values, last);
    const float squares = sum_of_squares(values);

    const auto weigh = [&](float value, float w) { return __fmul_rn(value, w + weight_offset); };
    if constexpr (EXTRAS) {
      if (weight.data) share.combine(values, weight, weigh);
      if (scale.data) share.combine(values, scale, [](float value, float s) { return fmaf(value, s, value); });
    } else {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) combine(values[i], to_floats<Element>(weights[i]), weigh);
    }
    return squares;
  }

  template <class Share>
  __device__ float normalize(const Share& share, typename Share::Values& values, float squares) const {
    const float factor = inverse_rms<Element>(squares, inverse_width, eps);
    if (!EXTRAS || !shift.data) return factor;
    share.combine(values, shift, [&](float value, float added) { return fmaf(value, factor, added); });
    return 1;
  }

  __device__ void prefetch(Place place, int width) const {
    x.prefetch(place, width);
    if (!has_float_residual()) residual.prefetch(place, width);
  }

  __device__ bool has_float_residual() const { return EXTRAS && sizeof(Element) == 2 && residual.wide; }
};

void rms_norm(Tensor x, Tensor weight, Tensor gate, Tensor scale, Tensor shift, Tensor given_scale,
              Tensor residual_before, Tensor residual, Tensor out, Tensor out_scale, Tensor global_scale, double eps,
              double weight_offset, int64_t code, int64_t block_rows, int64_t block_columns, bool swizzled, bool pow2,
              double given_constant) {
  Shape shape(x, x.size(x.rank() - 1));
  // Two inputs keep more bytes in flight. On an H200 these are 1 and 5% faster than the usual distance.
  if (residual) shape.elements_ahead = QUANTIZED ? 0 : 1 << 19;
  // A call of a few waves is up to 13% faster without a prefetch on an H100, and a larger one with half the distance.
  else if (!EXTRAS && !QUANTIZED) shape.elements_ahead = int64_t{shape.rows} * shape.width <= 1 << 23 ? 0 : 1 << 20;
  const Source source{Input(x),
                      Input(weight),
                      Input(gate),
                      Input(scale),
                      Input(shift),
                      Operand<Element>(residual),
                      static_cast<float>(eps),
                      weight ? static_cast<float>(weight_offset) : 1,
                      1.f / shape.width};
  const OutputStage<Element, QUANTIZED> output(
      {given_scale, out, out_scale, global_scale, code, block_rows, block_columns, swizzled, pow2, given_constant},
      shape);
  const bool aligned = in_whole_runs({x, weight, gate, scale, shift, residual});
  launch_rows<sizeof(Element) == 4>(Launcher(x), shape, source, output, aligned);
}

}  // namespace neve::norm

NEVE_EXPORT(rms_norm, neve::norm::rms_norm)

// A norm with a gate, as a source for the row loop (neve/rows/loop.cuh):
//
//   out = norm(x) weight f(z),   or norm(x f(z)) weight,   or without the norm x f(z) weight
//
// The division by the root commutes with the rest, so the two orders differ only in what is squared.
#include <neve/activation.cuh>
#include <neve/rows/loop.cuh>

namespace neve::gated_norm {

using namespace rows;
using Element = DTYPE;
using Input = Operand<const Element>;

struct Source {
  static constexpr bool kNormalizes = true, kShortOfRegisters = true;
  Input x, z, weight;
  float eps, weight_offset, inverse_width;
  bool silu, gate_first, normalizes;

  template <class Share>
  __device__ float read(const Share& share, typename Share::Values& values, bool) const {
    Words<kRun * sizeof(Element)> inputs[kHeld], gates[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      inputs[i] = share.load(x.row(share.place), i);
      gates[i] = share.load(z.row(share.place), i);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) values[i] = to_floats<Element>(inputs[i]);
    float squares = sum_of_squares(values);
    const auto gated = [&](float value, float gate) {
      return __fmul_rn(value, times_sigmoid<Element>(silu ? gate : 1, -kLog2E * gate));
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) combine(values[i], to_floats<Element>(gates[i]), gated);
    if (gate_first) squares = sum_of_squares(values);
    if (weight.data)
      share.combine(values, weight, [&](float value, float w) { return __fmul_rn(value, w + weight_offset); });
    return squares;
  }

  template <class Share>
  __device__ float normalize(const Share&, typename Share::Values&, float squares) const {
    return normalizes ? inverse_rms<Element>(squares, inverse_width, eps) : 1;
  }

  __device__ void prefetch(Place place, int width) const {
    x.prefetch(place, width);
    z.prefetch(place, width);
  }
};

void gated_rms_norm(Tensor x, Tensor z, Tensor weight, Tensor given_scale, Tensor out, Tensor out_scale,
                    Tensor global_scale, double eps, double weight_offset, bool silu, bool gate_first, bool normalize,
                    int64_t code, int64_t block_rows, int64_t block_columns, bool swizzled, bool pow2,
                    double given_constant) {
  const Shape shape(x, x.size(x.rank() - 1));
  const Source source{Input(x),          Input(z), Input(weight), float(eps), float(weight_offset),
                      1.f / shape.width, silu,     gate_first,    normalize};
  const OutputStage<Element, QUANTIZED> output(
      {given_scale, out, out_scale, global_scale, code, block_rows, block_columns, swizzled, pow2, given_constant},
      shape);
  launch_rows<true>(Launcher(x), shape, source, output, in_whole_runs({x, z, weight}));
}

}  // namespace neve::gated_norm

NEVE_EXPORT(gated_rms_norm, neve::gated_norm::gated_rms_norm)

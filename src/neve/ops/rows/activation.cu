// Activations, as a source for the row loop (neve/rows/loop.cuh): f(x), f(gate) up, or x 2 sigmoid(its head's logit).
// The gated forms are SwiGLU and GeGLU.
#include <neve/activation.cuh>
#include <neve/rows/loop.cuh>

namespace neve::activation {

using namespace rows;
using Element = DTYPE;

template <int kHeld>
__device__ inline void activate(Activation kind, Run (&values)[kHeld]) {
  with_activation<Element>(kind, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kHeld * kRun; ++i) values[i / kRun][i % kRun] = function(values[i / kRun][i % kRun]);
  });
}

struct Plain {
  static constexpr bool kNormalizes = false;
  // Two teams of a wide row then share an SM, and one loads while the other waits for its scale: 22% faster.
  static constexpr int kHeld = QUANTIZED ? 4 : 2;
  Operand<const Element> x, head_logits;
  Divisor head_dim;
  Activation kind;

  template <class Share>
  __device__ void read(const Share& share, typename Share::Values& values, bool) const {
    if (!head_logits.data) {
      share.load_all(x.row(share.place), values);
      return activate(kind, values);
    }
    // Aligned runs lie within a head.
    constexpr int kCount = Share::kAligned ? kRun : 1, kLogits = kHeld * kRun / kCount;
    const int64_t first = head_logits.strides(share.place);
    const auto load = [&](auto* row) {
      using Logit = std::remove_cvref_t<decltype(*row)>;
      Words<sizeof(Logit)> logits[kLogits];
#pragma unroll
      for (int i = 0; i < kLogits; ++i) {
        const int run = i * kCount / kRun, in_run = i * kCount % kRun;
        logits[i] =
            load_run<1, true>(row + head_dim.divide(share.column(run) + in_run).quotient, share.count(run) - in_run);
      }
      share.load_all(x.row(share.place), values);
#pragma unroll
      for (int i = 0; i < kHeld * kRun; ++i) {
        values[i / kRun][i % kRun] *= times_sigmoid<Element>(2, -kLog2E * to_floats<Logit>(logits[i / kCount])[0]);
      }
    };
    if (head_logits.wide) load(reinterpret_cast<const float*>(head_logits.data) + first);
    else load(head_logits.data + first);
  }

  __device__ void prefetch(Place place, int width) const { x.prefetch(place, width); }
};

struct Gated {
  static constexpr bool kNormalizes = false;
  Operand<const Element> x;
  Activation kind;
  bool interleaved;
  float limit;

  template <class Share>
  __device__ void read(const Share& share, typename Share::Values& gates, bool) const {
    decltype(share.load(x.data, 0)) first[kHeld], second[kHeld];
    const Element* row = x.row(share.place);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const Element* from = row + (share.column(i) << interleaved);
      const int count = clamp(share.count(i), 0, kRun) << interleaved;
      first[i] = load_run<kRun, Share::kAligned>(from, count);
      second[i] = load_run<kRun, Share::kAligned>(from + (interleaved ? kRun : share.width),
                                                  interleaved ? count - kRun : count);
    }
    Run ups[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (interleaved) deinterleave<Element>(first[i], second[i]);
      gates[i] = to_floats<Element>(first[i]);
      ups[i] = to_floats<Element>(second[i]);
    }
    if (limit < kInfinity || kind == Activation::kGptOss) {
#pragma unroll
      for (int i = 0; i < kHeld * kRun; ++i)
        limit_pair(kind, limit, gates[i / kRun][i % kRun], ups[i / kRun][i % kRun]);
    }
    activate(kind, gates);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) combine(gates[i], ups[i], Product());
  }

  __device__ void prefetch(Place place, int width) const { x.prefetch(place, 2 * width); }
};

void activation(Tensor x, Tensor head_logits, Tensor given_scale, Tensor out, Tensor out_scale, Tensor global_scale,
                int64_t kind, bool gated, bool interleaved, double limit, int64_t code, int64_t block_rows,
                int64_t block_columns, bool swizzled, bool pow2, double given_constant) {
  const Shape shape(x, x.size(x.rank() - 1) >> gated);
  const OutputStage<Element, QUANTIZED> output(
      {given_scale, out, out_scale, global_scale, code, block_rows, block_columns, swizzled, pow2, given_constant},
      shape);
  const Operand<const Element> input(x);
  const Launcher launcher(x);
  if (gated) {
    const Gated source{input, static_cast<Activation>(kind), interleaved,
                       limit == 0 ? kInfinity : static_cast<float>(limit)};
    return launch_rows<sizeof(Element) == 4>(launcher, shape, source, output, in_whole_runs({x}));
  }
  const Divisor head_dim(head_logits ? shape.width / head_logits.size(head_logits.rank() - 1) : kRun);
  const Plain source{input, Operand<const Element>(head_logits), head_dim, static_cast<Activation>(kind)};
  launch_rows<sizeof(Element) == 4>(launcher, shape, source, output, in_whole_runs({x}) && head_dim.value % kRun == 0);
}

}  // namespace neve::activation

NEVE_EXPORT(activation, neve::activation::activation)

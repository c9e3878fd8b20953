// RMSNorm and its fusions, as a source for the row loop (neve/rows/loop.cuh):
//
//   r = residual + x gate, which is written back
//   out = rope(r (weight + offset)) (1 + scale) / sqrt(mean(r^2) + eps) + shift
//
// Every tensor but x is optional. The division commutes with all before it, so only `shift` is loaded after the sum.
// A variant without EXTRAS takes only a residual and a weight of x's type, and so keeps to fewer registers.
#include <neve/rows/loop.cuh>

namespace neve::norm {

using namespace rows;
using Element = DTYPE;
using Input = Operand<const Element>;

// Angles for each pair of each head, or with a `head_dim` of 1 for each element.
struct Angles {
  Input cos, sin;
  int64_t cos_head_stride = 0, sin_head_stride = 0;
  Divisor head_dim{1};
  bool interleaved;

  Angles(Tensor x, Tensor cos, Tensor sin, bool interleaved)
      : cos(cos, inner_axes(x, cos)), sin(sin, inner_axes(x, cos)), interleaved(interleaved) {
    if (inner_axes(x, cos) == 1) return;
    cos_head_stride = cos.stride(cos.rank() - 2), sin_head_stride = sin.stride(sin.rank() - 2);
    head_dim = Divisor(2 * cos.size(cos.rank() - 1));
  }

  // Of a column's angle in a row of a table.
  __device__ int64_t offset(int column, int64_t head_stride) const {
    const auto [head, own] = head_dim.divide(column);
    const int half = head_dim.value / 2;
    return half == 0 ? column : head * head_stride + (interleaved ? own / 2 : own < half ? own : own - half);
  }

  __device__ void prefetch(Place place, int column, int count) const {
    if (count <= 0) return;
    prefetch_l2(cos.address(place, offset(column, cos_head_stride)));
    prefetch_l2(sin.address(place, offset(column, sin_head_stride)));
  }

  static int inner_axes(Tensor x, Tensor cos) { return cos ? cos.rank() - x.rank() + 1 : 1; }
};

// Turns `kCount` values from `column`, which lie in one half of a head; `neighbours` are theirs in interleaved pairs.
// Otherwise their partners are another thread's, and are loaded again.
template <int kCount>
__device__ inline void rotate(Vector<float, kCount>& values, Vector<float, kCount> neighbours, const Angles& angles,
                              const Element* x, const Input& weight, float weight_offset, Place place, int column,
                              int count) {
  const int half = angles.head_dim.value / 2;
  const bool upper = angles.head_dim.divide(column).remainder >= half,
             shared = kCount > 1 && half > 0 && angles.interleaved;
  const auto load = [&](const Input& table, int64_t head_stride) {
    const int64_t offset = table.strides(place) + angles.offset(column, head_stride);
    if (!shared) return load_floats<Element, kCount, true>(table.data, offset, table.wide, count);
    const auto of_pair = load_floats<Element, ceil_div(kCount, 2), true>(table.data, offset, table.wide, count);
    Vector<float, kCount> spread;
#pragma unroll
    for (int i = 0; i < kCount; ++i) spread[i] = of_pair[i / 2];
    return spread;
  };
  if (!angles.interleaved) {
    const int other = upper ? column - half : column + half;
    const auto partners = load_run<kCount, true>(x + other, count);
    neighbours = load_floats<Element, kCount, true>(weight.data, other, weight.wide, weight.data ? count : 0);
    combine(neighbours, to_floats<Element>(partners),
            [&](float w, float partner) { return (upper ? partner : -partner) * (w + weight_offset); });
  }
  combine(neighbours, load(angles.sin, angles.sin_head_stride), Product());
  const auto cos = load(angles.cos, angles.cos_head_stride);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = fmaf(values[i], cos[i], neighbours[i]);
}

struct Source {
  static constexpr bool kNormalizes = true;
  Input x, weight, gate, scale, shift;
  Operand<Element> residual;
  Angles angles;
  float eps, weight_offset, inverse_width;

  template <class Share>
  __device__ float read(const Share& share, typename Share::Values& values, bool last) const {
    const Element* row = x.row(share.place);
    Element* sums = residual.data ? residual.row(share.place) : nullptr;
    Words<kRun * sizeof(Element)> own[kHeld], added[kHeld], weights[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) own[i] = share.load(row, i);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      added[i] = share.load_if(sums, sums, i);
      if (!EXTRAS) weights[i] = share.load_if(weight.data, weight.data, i);
    }
    if constexpr (EXTRAS) {
      // These are loaded one after another, so they had better be near by then.
      share.prefetch(gate), share.prefetch(scale), share.prefetch(shift);
      if (angles.cos.data) {
#pragma unroll
        for (int i = 0; i < kHeld; ++i) angles.prefetch(share.place, share.column(i), share.count(i));
      }
    }

#pragma unroll
    for (int i = 0; i < kHeld; ++i) values[i] = to_floats<Element>(own[i]);
    if (EXTRAS && gate.data) share.combine(values, gate, Product());
    if (sums) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        combine(values[i], to_floats<Element>(added[i]), Sum());
        if (last) share.store(sums, i, values[i]);
      }
    }
    float squares[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < kHeld * kRun; ++i)
      squares[i % 2] = fmaf(values[i / kRun][i % kRun], values[i / kRun][i % kRun], squares[i % 2]);

    const auto weigh = [&](float value, float w) { return __fmul_rn(value, w + weight_offset); };
    if constexpr (EXTRAS) {
      if (weight.data) share.combine(values, weight, weigh);
      if (scale.data) share.combine(values, scale, [](float value, float s) { return fmaf(value, s, value); });
      if (angles.cos.data) {
#pragma unroll
        for (int i = 0; i < kHeld; ++i)
          rotate_run<Share::kAligned>(values[i], row, share.place, share.column(i), share.count(i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) combine(values[i], to_floats<Element>(weights[i]), weigh);
    }
    return squares[0] + squares[1];
  }

  template <bool kAligned>
  __device__ void rotate_run(Run& run, const Element* row, Place place, int column, int count) const {
    Run neighbours{{-run[1], run[0], -run[3], run[2], -run[5], run[4], -run[7], run[6]}};
    if constexpr (kAligned) {
      rotate(run, neighbours, angles, row, weight, weight_offset, place, column, count);
    } else {
#pragma unroll 1
      for (int i = 0; i < kRun; ++i) {
        Vector<float, 1> value{{run[0]}};
        rotate(value, {{push(neighbours, 0)}}, angles, row, weight, weight_offset, place, column + i, count - i);
        push(run, value[0]);
      }
    }
  }

  template <class Share>
  __device__ float normalize(const Share& share, typename Share::Values& values, float squares) const {
    const float factor = inverse_rms<Element>(squares, inverse_width, eps);
    if (!EXTRAS || !shift.data) return factor;
    share.combine(values, shift, [&](float value, float added) { return fmaf(value, factor, added); });
    return 1;
  }

  __device__ void prefetch(Place place, int width) const { x.prefetch(place, width), residual.prefetch(place, width); }
};

void rms_norm(Tensor x, Tensor weight, Tensor gate, Tensor scale, Tensor shift, Tensor cos, Tensor sin,
              Tensor given_scale, Tensor, Tensor residual, Tensor out, Tensor out_scale, Tensor global_scale,
              double eps, double weight_offset, bool interleaved, int64_t code, int64_t block_rows,
              int64_t block_columns, bool swizzled, bool pow2, double given_constant) {
  const Shape shape(x, x.size(x.rank() - 1));
  const Source source{Input(x), Input(weight), Input(gate), Input(scale), Input(shift), Operand<Element>(residual),
                      Angles(x, cos, sin, interleaved), static_cast<float>(eps),
                      weight ? static_cast<float>(weight_offset) : 1, 1.f / shape.width};
  const OutputStage<Element, QUANTIZED> output(
      {given_scale, out, out_scale, global_scale, code, block_rows, block_columns, swizzled, pow2, given_constant},
      shape);
  const bool aligned = in_whole_runs({x, weight, gate, scale, shift, residual, cos, sin}) &&
                       (!cos || cos.size(cos.rank() - 1) % kRun == 0);
  // A later pass would find its partners overwritten.
  require(!cos || interleaved || x.data() != out.data() || shape.runs() <= kHeld * kSmallerTeam,
          "out may be x only for rows of up to 8192 columns");
  launch_rows<Element>(Launcher(x), shape, source, output, aligned);
}

}  // namespace neve::norm

NEVE_EXPORT(rms_norm, neve::norm::rms_norm)

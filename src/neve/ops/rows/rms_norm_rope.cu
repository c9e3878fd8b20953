// RMSNorm over a row of heads, then the rotation of each head, as a source for the row loop (neve/rows/loop.cuh).
// The norm's division commutes with the rotation, so every load is made before the sum.
#include <neve/rows/loop.cuh>

namespace neve::norm_rope {

using namespace rows;
using Element = DTYPE;
using Input = Operand<const Element>;

// The cosines or the sines: one for each pair of each head, or one for each element.
template <class Angle>
struct Table {
  Operand<const Angle> rows;
  int64_t head_stride;

  Table(Tensor table, bool by_head)
      : rows(table, 1 + by_head), head_stride(by_head ? table.stride(table.rank() - 2) : 0) {}
};

template <class Angle>
struct Source {
  static constexpr bool kNormalizes = true, kShortOfRegisters = true;
  Input x, weight;
  Table<Angle> cos, sin;
  Divisor head_dim;  // The whole row, with an angle for each element.
  bool interleaved, shares_angles;
  bool partners_in_warp;
  float eps, inverse_width;

  struct Column {
    int head, angle;
    int to_partner;  // The distance to the column that it turns with, in the other half of the head.
  };

  __device__ Column locate(int column) const {
    const auto [head, in_head] = head_dim.divide(column);
    const int half = head_dim.value / 2;
    if (interleaved) return {head, in_head >> shares_angles, 0};
    return in_head < half ? Column{head, in_head, half} : Column{head, in_head - half, -half};
  }

  template <class Share>
  __device__ float read(const Share& share, typename Share::Values& values, bool) const {
    if constexpr (!Share::kAligned) return read_elements(share, values);
    else return shares_angles ? read_runs<2>(share, values) : read_runs<1>(share, values);
  }

  // `kSharing` adjacent columns have one angle.
  template <int kSharing, class Share>
  __device__ float read_runs(const Share& share, typename Share::Values& values) const {
    const Angle *cos_row = cos.rows.row(share.place), *sin_row = sin.rows.row(share.place);
    Words<kRun / kSharing * sizeof(Angle)> cosines[kHeld], sines[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const auto [head, angle, _] = locate(share.column(i));
      cosines[i] = load_run<kRun / kSharing, true>(cos_row + head * cos.head_stride + angle, share.count(i));
      sines[i] = load_run<kRun / kSharing, true>(sin_row + head * sin.head_stride + angle, share.count(i));
    }
    const float squares = read_weighted(share, values);

#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      Run& run = values[i];
      Run partners{{-run[1], run[0], -run[3], run[2], -run[5], run[4], -run[7], run[6]}};
      if (kSharing == 1 && !interleaved) {
        const int to_partner = locate(share.column(i)).to_partner;
        if (partners_in_warp) {
#pragma unroll
          for (int j = 0; j < kRun; ++j)
            partners[j] = __shfl_xor_sync(kAllLanes, run[j], head_dim.value / (2 * Share::kLaneColumns));
        } else {
          // Two at a time, as a whole run and its weights would not fit the registers.
#pragma unroll 1
          for (int j = 0; j < kRun; j += 2) {
            const auto two = load_weighted<2>(share.place, share.column(i) + to_partner + j, share.count(i) - j);
            push(partners, two[0]);
            push(partners, two[1]);
          }
        }
#pragma unroll
        for (float& partner : partners.values) partner *= to_partner > 0 ? -1.f : 1.f;
      }
      const auto c = to_floats<Angle>(cosines[i]), s = to_floats<Angle>(sines[i]);
#pragma unroll
      for (int j = 0; j < kRun; ++j) run[j] = fmaf(run[j], c[j / kSharing], partners[j] * s[j / kSharing]);
    }
    return squares;
  }

  template <class Share>
  __device__ float read_elements(const Share& share, typename Share::Values& values) const {
    const float squares = read_weighted(share, values);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
#pragma unroll 1
      for (int j = 0; j < kRun; ++j) {
        const int column = share.column(i) + j, count = share.count(i) - j;
        const Column located = locate(column);
        const int to_partner = !interleaved ? located.to_partner : j % 2 ? -1 : 1;
        const float partner = load_weighted<1>(share.place, column + to_partner, count)[0];
        const auto angle = [&](const Table<Angle>& table) {
          const Angle* from = table.rows.row(share.place) + located.head * table.head_stride + located.angle;
          return to_floats<Angle>(load_run<1, true>(from, count))[0];
        };
        push(values[i], fmaf(values[i][0], angle(cos), (to_partner > 0 ? -partner : partner) * angle(sin)));
      }
    }
    return squares;
  }

  template <class Share>
  __device__ float read_weighted(const Share& share, typename Share::Values& values) const {
    share.load_all(x.row(share.place), values);
    const float squares = sum_of_squares(values);
    if (weight.data) share.combine(values, weight, Product());
    return squares;
  }

  // Another thread's values.
  template <int kCount>
  __device__ Vector<float, kCount> load_weighted(Place place, int column, int count) const {
    auto values = to_floats<Element>(load_run<kCount, true>(x.row(place) + column, count));
    if (weight.data)
      combine(values, load_floats<Element, kCount, true>(weight.data, column, weight.wide, count), Product());
    return values;
  }

  template <class Share>
  __device__ float normalize(const Share&, typename Share::Values&, float squares) const {
    return inverse_rms<Element>(squares, inverse_width, eps);
  }

  __device__ void prefetch(Place place, int width) const { x.prefetch(place, width); }
};

void rms_norm_rope(Tensor x, Tensor weight, Tensor cos, Tensor sin, Tensor given_scale, Tensor out, Tensor out_scale,
                   Tensor global_scale, double eps, bool interleaved, int64_t code, int64_t block_rows,
                   int64_t block_columns, bool swizzled, bool pow2, double given_constant) {
  const Shape shape(x, x.size(x.rank() - 1));
  const bool by_head = cos.rank() > x.rank();
  const uint32_t angles = cos.size(cos.rank() - 1), head_dim = by_head ? 2 * angles : shape.width;
  // A team of whole warps then has each head within one.
  const bool partners_in_warp =
      std::has_single_bit(head_dim) && head_dim >= 2 * kUnit && head_dim <= 32 * kRun && shape.runs() >= 32 * kHeld;
  const OutputStage<Element, QUANTIZED> output(
      {given_scale, out, out_scale, global_scale, code, block_rows, block_columns, swizzled, pow2, given_constant},
      shape);
  // A second pass could find its partners overwritten.
  require(!x || x.data() != out.data() || shape.runs() <= kHeld * kSmallerTeam,
          "out may be x only for rows of up to 8192 columns");
  const auto launch = [&]<class Angle>() {
    const Source<Angle> source{
        Input(x),    Input(weight),          {cos, by_head},   {sin, by_head},          Divisor(head_dim),
        interleaved, interleaved && by_head, partners_in_warp, static_cast<float>(eps), 1.f / shape.width};
    const bool aligned = in_whole_runs({x, weight, cos, sin}) && angles % kRun == 0;
    launch_rows<sizeof(Angle) == 4 || !tier::kMovesRegisters>(Launcher(x), shape, source, output, aligned);
  };
  if (cos.dtype().bits == 32) launch.template operator()<float>();
  else launch.template operator()<Element>();
}

}  // namespace neve::norm_rope

NEVE_EXPORT(rms_norm_rope, neve::norm_rope::rms_norm_rope)

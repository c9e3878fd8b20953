// AWQ's weights, (code - zero) scale, as a source for the row loop (neve/rows/loop.cuh). A word holds a run.
#include <neve/rows/loop.cuh>

namespace neve::awq {

using namespace rows;
using Element = DTYPE;

struct Source {
  static constexpr bool kNormalizes = false;
  Operand<const uint32_t> weights, zeros;
  Operand<const Element> scales;
  Divisor group;

  template <class Share>
  __device__ void read(const Share& share, typename Share::Values& values, bool) const {
    const Place group_place{group.divide(share.place.row).quotient};
    uint32_t codes[kHeld] = {}, offsets[kHeld] = {};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int word = share.column(i) / kRun;
      if (share.count(i) > 0) codes[i] = weights.row(share.place)[word], offsets[i] = zeros.row(group_place)[word];
    }
    share.load_all(scales.row(group_place), values);
#pragma unroll
    for (int i = 0; i < kHeld * kRun; ++i) {
      // The even columns are in the low half. As the mantissa of 2^23, a nibble needs no conversion.
      const auto nibble = [&](uint32_t word) {
        return __uint_as_float((word >> (i % kRun / 2 * 4 + i % 2 * 16) & 15) | 0x4B000000);
      };
      values[i / kRun][i % kRun] *= nibble(codes[i / kRun]) - nibble(offsets[i / kRun]);
    }
  }
};

void awq_dequantize(Tensor weights, Tensor scales, Tensor zeros, Tensor out) {
  if (!out) return;
  const Source source{Operand<const uint32_t>(weights), Operand<const uint32_t>(zeros), Operand<const Element>(scales),
                      Divisor(weights.size(0) / scales.size(0))};
  launch_rows<Element>(Launcher(out), Shape(out, out.size(1)), source, PlainOutput<Element>(out),
                       in_whole_runs({scales}));
}

}  // namespace neve::awq

NEVE_EXPORT(awq_dequantize, neve::awq::awq_dequantize)

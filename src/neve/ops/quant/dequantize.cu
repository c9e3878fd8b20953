// Codes times their scales, or without scales the codes alone, as a source for the row loop (neve/rows/loop.cuh).
#include <neve/rows/loop.cuh>

namespace neve::dequant {

using namespace rows;
using Element = DTYPE;
constexpr float kLargest = sizeof(Element) == 4               ? kLargestFloat
                           : std::is_same_v<Element, float16> ? 65504
                                                              : 0x1.fep127f;

struct Source {
  static constexpr bool kNormalizes = false;
  Operand<const uint8_t> data;
  Scales scales;
  Blocks blocks;
  GlobalScale global_scale;
  Code code;
  bool packed, paired_scales;  // ops/quant/pack_weight.py describes both.
  const uint8_t* zeros;
  Strides zero_strides;

  template <class Share>
  __device__ void read(const Share& share, typename Share::Values& values, bool) const {
    Words<8> codes[kHeld];
    uint32_t stored[kHeld], zero[kHeld];
    const float global = global_scale.at(share.place.outer[kAxes - 2], share.place.row);
    const uint8_t* row = data.row(share.place);
    const Place block_row = BlockPlace(blocks, share.place, 0).place;
    const int64_t first_scale = scales.offset(block_row, 0);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int block = blocks.columns.divide(share.column(i)).quotient;
      stored[i] = scales && share.count(i) > 0 ? scales.load(first_scale + scales.along_row(block >> paired_scales))
                                               : 0x3F800000;
      zero[i] = zeros && share.count(i) > 0 ? zeros[zero_strides(block_row) + block] : 8;
      codes[i] = packed ? load_packed_codes<Share::kAligned>(row, share.column(i), share.count(i))
                        : load_codes<Share::kAligned>(code, row, share.column(i), share.count(i));
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      values[i] = decode(code, codes[i]);
      if (code == Code::kInt4) {
        if (paired_scales) {
          stored[i] = share.column(i) & 32 ? stored[i] & 0xFFFF0000 : stored[i] << 16;
        } else if (packed) {
          zero[i] = stored[i];
          stored[i] &= ~15;
        }
#pragma unroll
        for (float& value : values[i].values) value -= zero[i] & 15;
      }
      const float scale = scales.value(stored[i]) * global;
#pragma unroll
      for (float& value : values[i].values) value *= scale;
      // Except in E5M2, no code is over 448.
      if (code != Code::kE5m2 && fabsf(scale) <= kLargest / 512) continue;
#pragma unroll
      for (float& value : values[i].values) value = max_nan(min_nan(value, kLargest), -kLargest);
    }
  }
};

void dequantize(Tensor data, Tensor scale, Tensor zeros, Tensor global_scale, Tensor out, int64_t code,
                int64_t block_rows, int64_t block_columns, bool swizzled, int64_t packing) {
  const bool packed = packing != 0;
  const Shape shape(out, out.size(out.rank() - 1));
  const Source source{Operand<const uint8_t>(data),
                      Scales(scale, swizzled),
                      Blocks(block_rows, block_columns),
                      GlobalScale(global_scale, data),
                      static_cast<Code>(code),
                      packed,
                      packing == 2,
                      zeros.data<const uint8_t>(),
                      Strides(zeros)};
  launch_rows<sizeof(Element) == 4>(Launcher(out), shape, source, PlainOutput<Element>(out),
                                    is_aligned(source.code, data, packed ? 32 : kRun));
}

}  // namespace neve::dequant

NEVE_EXPORT(dequantize, neve::dequant::dequantize)

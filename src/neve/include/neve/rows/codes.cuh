// The codes of quantised tensors, a few at a time. Encoding rounds to nearest even and saturates; where a format has
// no NaN, NaN becomes 0.
#pragma once

#include <neve/rows/grid.cuh>

namespace neve::rows {

// The order is that of CODES in ops/quant/formats.py. FP6 is the FP8 values whose two top exponent bits are 0.
enum class Code { kE4m3, kE5m2, kInt8, kFp6, kE2m1, kInt4 };

__host__ __device__ constexpr bool has_4_bits(Code code) { return code >= Code::kE2m1; }

__host__ __device__ constexpr bool has_nan(Code code) { return code <= Code::kE5m2; }

constexpr float kLargestFp6 = 0.1171875f;

inline float largest_of(Code code) {
  constexpr float kLargest[] = {448, 57344, 127, kLargestFp6, 6, 7};
  return kLargest[static_cast<int>(code)];
}

// Whether the rows are in whole, aligned runs of `columns`.
inline bool is_aligned(Code code, Tensor codes, int columns) {
  return !codes || codes.rows_aligned(columns / (has_4_bits(code) ? 2 : code == Code::kFp6 ? 4 : 1));
}

// Two codes, the first in the low byte.
template <class T>
__device__ inline uint32_t encode_fp8(float first, float second) {
  constexpr bool kE4m3 = std::is_same_v<T, float8_e4m3fn>;
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, kE4m3 ? __NV_E4M3 : __NV_E5M2);
#else
  // The toolkit's emulation goes through double. Here adding a large power of two does the rounding.
  const auto encode = [](float value) -> uint32_t {
    constexpr int kMantissa = kE4m3 ? 3 : 2, kLowest = 127 - (kE4m3 ? 6 : 14);
    const float magnitude = fminf(fabsf(value), kE4m3 ? 448 : 57344);
    const int exponent = max(__float_as_int(magnitude) >> 23, kLowest);
    const int steps = __float_as_int(magnitude + __int_as_float((exponent + 23 - kMantissa) << 23)) & 0xFF;
    return value != value ? 0x7F
                          : (steps + ((exponent - kLowest) << kMantissa)) | (__float_as_uint(value) >> 24 & 0x80);
  };
  return encode(first) | encode(second) << 8;
#endif
}

template <class T, int kCount>
__device__ inline Words<kCount> encode_fp8(const Vector<float, kCount>& values) {
  Words<kCount> codes{};
#pragma unroll
  for (int i = 0; i < kCount; i += 2)
    codes.words[i / 4] |= encode_fp8<T>(values[i], values[min(i + 1, kCount - 1)]) << i % 4 * 8;
  return codes;
}

template <class T>
__device__ inline Run decode_fp8(Words<8> codes) {
  const uint2 low = widen_fp8<T>(codes.words[0]), high = widen_fp8<T>(codes.words[1]);
  return to_floats<float16>(Words<16>{low.x, low.y, high.x, high.y});
}

__device__ inline float decode_e4m3(uint32_t code) { return decode_fp8<float8_e4m3fn>({code})[0]; }

// Four FP8 codes make a big-endian group of 24 bits, each as its sign and its five low bits.
__device__ inline Words<6> pack_fp6(Words<8> fp8) {
  const auto group = [](uint32_t word) {
    const uint32_t codes = (word >> 2 & 0x20202020) | (word & 0x1F1F1F1F);
    return (codes & 0xFF) << 18 | (codes & 0xFF00) << 4 | (codes >> 10 & 0xFC0) | codes >> 24;
  };
  const uint32_t first = group(fp8.words[0]), second = group(fp8.words[1]);
  return {__byte_perm(first, second, 0x6012), __byte_perm(second, 0, 0x4401)};
}

__device__ inline Words<8> unpack_fp6(Words<6> packed) {
  const auto spread = [](uint32_t group) {
    const uint32_t codes = (group >> 18 & 0x3F) | (group >> 4 & 0x3F00) | (group & 0xFC0) << 10 | (group & 0x3F) << 24;
    return (codes & 0x20202020) << 2 | (codes & 0x1F1F1F1F);
  };
  return {spread(__byte_perm(packed.words[0], 0, 0x4012)),
          spread(__byte_perm(packed.words[0], packed.words[1], 0x0345))};
}

__device__ inline uint32_t encode_e2m1(const Run& values) {
  // A code is the least of three lines in the magnitude, rounded: adding 2^23 does that.
  constexpr float kRounder = 0x1p23f;
  uint32_t magnitudes = 0, signs = 0;
#pragma unroll
  for (int i = kRun - 1; i >= 0; --i) {
    const float eighth = __saturatef(fabsf(values[i]) * 0.125f);
    const float code = fminf(fminf(fmaf(eighth, 16, kRounder), fmaf(eighth, 8, kRounder + 2)),
                             fminf(fmaf(eighth, 4, kRounder + 4), kRounder + 7));
    magnitudes = magnitudes * 16 + (__float_as_uint(code) - __float_as_uint(kRounder));
    signs = __funnelshift_l(__float_as_uint(values[i]), signs, 4);
  }
  return magnitudes | (signs & 0x88888888);
}

// Each plus 8.
__device__ inline uint32_t encode_int4(const Run& values) {
  uint32_t codes = 0;
#pragma unroll
  for (int i = kRun - 1; i >= 0; --i) codes = codes * 16 + clamp(__float2int_rn(values[i]), -8, 7) + 8;
  return codes;
}

// FP6 gives the codes of E4M3.
__device__ inline Words<16> encode_8_bit(Code code, const Unit& unit) {
  Words<8> halves[2];
  if (code == Code::kInt8) {
#pragma unroll
    for (int i = 0; i < kUnit / 4; ++i) {
      const float* four = &unit[i / 2][i % 2 * 4];
      halves[i / 2].words[i % 2] = cvt_pack_sat_s8(four[0], four[1], four[2], four[3]);
    }
  } else if (code == Code::kE5m2) {
    halves[0] = encode_fp8<float8_e5m2>(unit[0]);
    halves[1] = encode_fp8<float8_e5m2>(unit[1]);
  } else {
    halves[0] = encode_fp8<float8_e4m3fn>(unit[0]);
    halves[1] = encode_fp8<float8_e4m3fn>(unit[1]);
  }
  return bit_cast<Words<16>>(halves);
}

// Writes the unit that starts at `column` of a row of codes; `count` columns are left of the row.
template <bool kAligned>
__device__ inline void store_codes(Code code, uint8_t* row, uint32_t column, int count, Unit& unit) {
  if (code == Code::kE2m1) {
    return store_run<kAligned>(row + column / 2, Words<8>{encode_e2m1(unit[0]), encode_e2m1(unit[1])}, count >> 1);
  }
  if (code == Code::kInt4) {
    return store_run<kAligned>(row + column / 2, Words<8>{encode_int4(unit[0]), encode_int4(unit[1])}, count >> 1);
  }
  if (code == Code::kFp6) {
#pragma unroll
    for (int i = 0; i < kUnit; ++i) {
      float& value = unit[i / kRun][i % kRun];
      value = value != value ? 0 : fminf(fmaxf(value, -kLargestFp6), kLargestFp6);
    }
  }
  const Words<16> codes = encode_8_bit(code, unit);
  if (code != Code::kFp6) return store_run<kAligned>(row + column, codes, count);
  const Words<6> first = pack_fp6({codes.words[0], codes.words[1]}),
                 second = pack_fp6({codes.words[2], codes.words[3]});
  const Words<12> both{first.words[0], first.words[1] | second.words[0] << 16,
                       __funnelshift_r(second.words[0], second.words[1], 16)};
  store_run<kAligned>(row + column / 8 * 6, both, (count >> 3) * 6);
}

template <bool kAligned>
__device__ inline Words<8> load_codes(Code code, const uint8_t* row, uint32_t column, int count) {
  if (has_4_bits(code)) return {load_run<4, kAligned>(row + column / 2, count >> 1).words[0]};
  if (code == Code::kFp6) return unpack_fp6(load_run<6, kAligned>(row + column / 8 * 6, (count >> 3) * 6));
  return load_run<8, kAligned>(row + column, count);
}

// What `load_codes` would give, of a row of 4-bit codes that is packed (ops/quant/pack_weight.py).
template <bool kAligned>
__device__ inline Words<8> load_packed_codes(const uint8_t* row, uint32_t column, int count) {
  const Words<16> chunk = load_run<16, kAligned>(row + column / 32 * 16, count > 0 ? 16 : 0);
  const uint32_t run = column / 8 % 4, byte = run % 2 * 0x1111, shift = run / 2 * 4;
  const uint32_t first = __byte_perm(chunk.words[0], chunk.words[1], 0x6240 + byte) >> shift;
  const uint32_t second = __byte_perm(chunk.words[2], chunk.words[3], 0x6240 + byte) >> shift;
  return {(__byte_perm(first, second, 0x5410) & 0x0F0F0F0F) | (__byte_perm(first, second, 0x7632) & 0x0F0F0F0F) << 4};
}

// Decodes what `load_codes` returns. INT4's zero point is not yet subtracted.
__device__ inline Run decode(Code code, Words<8> codes) {
  if (code == Code::kE5m2) return decode_fp8<float8_e5m2>(codes);
  if (code == Code::kE4m3 || code == Code::kFp6) return decode_fp8<float8_e4m3fn>(codes);
  Run values;
  if (code == Code::kInt8) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = static_cast<int8_t>(codes.words[i / 4] >> i % 4 * 8);
  } else if (code == Code::kInt4) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = __uint_as_float((codes.words[0] >> 4 * i & 15) | 0x4B000000) - 0x1p23f;
  } else {
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      const float2 pair = widen_fp4(codes.words[0] >> 4 * i);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  }
  return values;
}

}  // namespace neve::rows

// Dequantises W4A16 and W8A16 weights to pairs of x's type, in registers.
//
// Instructions bound this, and not any one pipe: beside wgmma an SM's scheduler spends about 8 + 0.3 N cycles on each
// step of N tokens, and one more on each instruction here (H200). A step has 46 at the rate of an H100's memory.
// So a code is taken where it lies as a subnormal number, and a multiplication that is needed anyway moves it up.
#pragma once

#include <neve/ptx/bits.cuh>

#include "formats.cuh"

namespace neve::gemm {

// These are templates throughout, as the variants of 8-bit x have no such type.
template <class T>
using Pair = std::conditional_t<std::is_same_v<T, float16>, __half2, __nv_bfloat162>;

template <class T>
__device__ inline uint32_t times(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2_rn(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b)));
}

template <class T>
__device__ inline uint32_t times_plus(uint32_t a, uint32_t b, uint32_t c) {
  return bit_cast<uint32_t>(__hfma2(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b), bit_cast<Pair<T>>(c)));
}

// Two to this power, in both halves.
template <class T, int kExponent>
constexpr uint32_t kPowerOfTwo = 0x10001 * (std::is_same_v<T, float16> ? kExponent + 15 << 10 : kExponent + 127 << 7);

// One half of a pair in both. That costs nothing in an operand of arithmetic, so two scales are prepared at once.
template <class T>
__device__ inline uint32_t spread(uint32_t pair, bool high) {
  const auto two = bit_cast<Pair<T>>(pair);
  return bit_cast<uint32_t>(high ? Pair<T>(two.y, two.y) : Pair<T>(two.x, two.x));
}

// A packed word holds four pairs of codes. Pair j is in the high nibbles of its bytes if j is 2 or 3.
__device__ constexpr uint32_t mask_of_pair(int j) { return j < 2 ? 0x000F000F : 0x00F000F0; }
__device__ inline uint32_t bytes_of_pair(uint32_t codes, int j) { return j % 2 ? codes >> 8 : codes; }

// Pair j of a packed word of INT4, less one of a pair of zero points.
template <class T>
__device__ inline uint32_t centred_int4(uint32_t codes, int j, uint32_t zeros, bool high) {
  if constexpr (std::is_same_v<T, float16>) {
    // Under the exponent of 1024 a low nibble counts in ones, and a high one in sixteens.
    const uint32_t biased = lop3_and_or(bytes_of_pair(codes, j), mask_of_pair(j), 0x64006400);
    const uint32_t offsets = j < 2 ? zeros | 0xE400E400 : zeros << 4 | 0xD400D400;
    return times_plus<T>(biased, j < 2 ? kPowerOfTwo<T, 0> : kPowerOfTwo<T, -4>, spread<T>(offsets, high));
  } else {
    // Below 256, the bits of a bfloat16 count in steps of 2^-133. What the largest factor leaves is `kMissingFactor`.
    const uint32_t offsets = times<T>(zeros, kPowerOfTwo<T, 127> | 0x80008000);
    return times_plus<T>(bytes_of_pair(codes, j) & mask_of_pair(j), j < 2 ? kPowerOfTwo<T, 127> : kPowerOfTwo<T, 123>,
                         spread<T>(offsets, high));
  }
}

constexpr uint32_t kMiddleZeros = 0x00080008;

// For the `lower` or the upper of two rows, which have these words of scales.
template <class T>
__device__ inline uint32_t widen_int4(uint32_t codes, int j, const uint32_t (&words)[2], bool lower, bool packed) {
  const uint32_t zeros =
      lop3_and_or(__byte_perm(words[0], words[1], 0x5410), packed ? 0x000F000F : 0, packed ? 0 : kMiddleZeros);
  const uint32_t scales = pack<T>(__uint_as_float(words[0]), __uint_as_float(words[1]));
  return times<T>(centred_int4<T>(codes, j, zeros, lower), spread<T>(scales, lower));
}

// This and the others below take the word's scale `index`.
template <class T>
__device__ inline uint32_t widen_symmetric_int4(uint32_t codes, int j, uint32_t word, int index) {
  const float2 two = unpack<bfloat16>(word);
  const uint32_t scales = std::is_same_v<T, bfloat16> ? word : pack<T>(two.x, two.y);
  return times<T>(centred_int4<T>(codes, j, kMiddleZeros, false), spread<T>(scales, index));
}

// Pair j of a packed word of FP4, placed in the type's lowest exponents, where the subnormal code is subnormal too.
// The values are too small by 2^14 in float16, and by 2^126 in bfloat16.
template <class T>
__device__ inline uint32_t tiny_fp4(uint32_t codes, int j) {
  if constexpr (std::is_same_v<T, float16>) {
    const int shift = j % 2 * 8 + j / 2 * 4;
    const uint32_t magnitudes = shift <= 9 ? codes << (9 - shift) : codes >> (shift - 9);
    return lop3_and_or(magnitudes, 0x0E000E00, codes << (12 - shift) & 0x80008000);
  } else {
    // One multiplication copies the code to where its magnitude belongs, and to where its sign does.
    return (bytes_of_pair(codes, j) & mask_of_pair(j)) * (j < 2 ? 0x1040 : 0x104) & 0x81C081C0;
  }
}

// Scale `index` of a word of e8m0. 2^-127 counts as 0.
__device__ inline float mx_scale(uint32_t word, int index) {
  return __uint_as_float(__byte_perm(word, 0, 0x4440 + index) << 23);
}

template <class T>
__device__ inline uint32_t widen_nvfp4(uint32_t codes, int j, uint32_t word, int index) {
  const uint2 halves = widen_fp8<float8_e4m3fn>(word);
  const float2 two = unpack<float16>(index < 2 ? halves.x : halves.y);
  constexpr float kFactor = (std::is_same_v<T, float16> ? 0x1p14f : 0x1p126f) / kMissingFactor;
  return times<T>(tiny_fp4<T>(codes, j), spread<T>(pack<T>(two.x * kFactor, two.y * kFactor), index % 2));
}

template <class T>
__device__ inline uint32_t widen_mxfp4(uint32_t codes, int j, uint32_t word, int index) {
  constexpr bool kHalf = std::is_same_v<T, float16>;
  const uint32_t scales = kHalf ? pack<T>(mx_scale(word, index % 2), mx_scale(word, index % 2 + 2))
                                : __byte_perm(word, 0, index % 2 ? 0x4341 : 0x4240) * 0x80;
  // One factor for both would save up to 7% (H100, gpt-oss), but could not hold every scale.
  return times<T>(times<T>(tiny_fp4<T>(codes, j), kPowerOfTwo < T, kHalf ? 14 : 126 >), spread<T>(scales, index / 2));
}

template <class T>
__device__ inline uint32_t widen_bytes(uint32_t two, uint32_t word, int index) {
  const float scale = kWeightsAre<mxfp8> ? mx_scale(word, index) : __uint_as_float(word);
  float2 values;
  if constexpr (kWeightsAre<int8>) {
    const auto value = [&](int i) { return __uint_as_float(__byte_perm(two ^ 0x8080, 0x4B00, 0x5440 + i)); };
    values = {value(0) - (0x1p23f + 128), value(1) - (0x1p23f + 128)};
  } else {
    values = unpack<float16>(widen_fp8<std::conditional_t<kWeightsAre<mxfp8>, float8_e4m3fn, W>>(two).x);
  }
  return pack<T>(values.x * scale, values.y * scale);
}

}  // namespace neve::gemm

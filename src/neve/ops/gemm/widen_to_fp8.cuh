// Turns 4-bit weights into FP8 in registers, for W4A8. A word holds eight codes: its low nibbles become the bytes of
// one register, and its high nibbles those of another. What FP8 cannot hold of the scale is left to the promotion.
#pragma once

#include <neve/ptx/bits.cuh>

#include "formats.cuh"

namespace neve::gemm {

// A row's 128 columns of INT4, as e4m3. Below 16, its bits count in steps of 2^-9.
struct Int4ToFp8 {
  uint32_t zeros;
  float scale;

  __device__ Int4ToFp8(uint32_t word, bool packed) {
    zeros = (packed ? word & 15 : 8) * 0x01010101;
    scale = __uint_as_float(packed ? word & ~15 : word) * 0x1p9f;
  }

  __device__ uint2 widen(uint32_t codes, int) const { return {centre(codes), centre(codes >> 4)}; }

 private:
  __device__ uint32_t centre(uint32_t codes) const {
    const uint32_t low = codes & 0x0F0F0F0F;
    // A byte of the difference reaches its top bit just if the code is below the zero point.
    return lop3_and_or(zeros + 0x7F7F7F7F - low, 0x80808080, __vabsdiffu4(low, zeros));
  }
};

// A row's 128 columns of MXFP4, as e5m2, with each run's scale relative to the largest of the four.
struct Mxfp4ToFp8 {
  // The ratio of scales that e5m2's normal numbers span. A scale that is smaller still counts as that much smaller.
  static constexpr int kExponents = 26;

  int exponents[4], least;
  float scale;

  // Most of this runs in the pipe of logic and permutations, so dot products do the shifting, in another.
  __device__ Mxfp4ToFp8(uint32_t word, bool) {
#pragma unroll
    for (int run = 0; run < 4; ++run) exponents[run] = __dp4a(word, 1u << 8 * run, 0u);
    const int largest = max(max(exponents[0], exponents[1]), max(exponents[2], exponents[3]));
    least = largest - kExponents;
    scale = __uint_as_float(largest << 23) * 0x1p-13f;
  }

  __device__ uint2 widen(uint32_t codes, int run) const {
    const uint32_t raised = max(exponents[run] - least, 0);
    // The eight magnitudes, times 2^-13 before they are raised.
    const uint32_t small = raised * 0x04040400 + 0x0A080400, large = raised * 0x04040404 + 0x12100E0C;
    const uint32_t magnitudes = codes & 0x77777777, later = __dp2a_lo(magnitudes, 0x100u, 0u);
    const uint32_t first = prmt(small, large, magnitudes), second = prmt(small, large, later);
    return {lop3_and_or(codes << 4, 0x80808080, __byte_perm(first, second, 0x6420)),
            lop3_and_or(codes, 0x80808080, __byte_perm(first, second, 0x7531))};
  }
};

using ToFp8 = std::conditional_t<kWeightsAre<int4>, Int4ToFp8, Mxfp4ToFp8>;

}  // namespace neve::gemm

// Tensor-core products of 8-bit values, 32 to a sum. Fragments are those of the 16-bit products, with two values in
// the place of one. FP8 sums keep only about 14 bits; INT8's are exact.
#pragma once

#include <neve/numeric.cuh>
#include <neve/ptx/math.cuh>
#include <neve/ptx/wgmma.cuh>

namespace neve {

#define NEVE_FOR_FP8_TYPES(EMIT, ...)                                                                     \
  if constexpr (std::is_same_v<A, float8_e4m3fn> && std::is_same_v<A, B>) EMIT("e4m3.e4m3", __VA_ARGS__); \
  else if constexpr (std::is_same_v<A, float8_e4m3fn>) EMIT("e4m3.e5m2", __VA_ARGS__);                    \
  else if constexpr (std::is_same_v<A, B>) EMIT("e5m2.e5m2", __VA_ARGS__);                                \
  else EMIT("e5m2.e4m3", __VA_ARGS__)

#define NEVE_MMA_8_BIT(TYPES, SUM, AS)                           \
  asm("mma.sync.aligned.m16n8k32.row.col." SUM "." TYPES "." SUM \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"   \
      : AS(d[0]), AS(d[1]), AS(d[2]), AS(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class A, class B, class Sum>
__device__ inline void mma_m16n8k32(Sum (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<A, int8_t>) {
#if __CUDA_ARCH__ >= 800
    NEVE_MMA_8_BIT("s8.s8", "s32", "+r");
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
          : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])
          : "r"(a[i]), "r"(i < 2 ? b0 : b1));
    }
#endif
  } else {
#if __CUDA_ARCH__ >= 890
    NEVE_FOR_FP8_TYPES(NEVE_MMA_8_BIT, "f32", "+f");
#else
    // Both sides change the order of the sum alike.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 upper = widen_fp8<A>(a[2 * half]), lower = widen_fp8<A>(a[2 * half + 1]);
      const uint2 b = widen_fp8<B>(half ? b1 : b0);
      mma_m16n8k16<float16>(d, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    }
#endif
  }
}

#define NEVE_WGMMA_8_BIT(TYPES, SUM, AS, N, ADDS, OPERANDS, ...)                                                  \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k32." SUM \
               "." TYPES " {" NEVE_SUMS_##N "}, " OPERANDS ";}"                                                   \
               : NEVE_BIND_##N(AS)                                                                                \
               : "r"(int{adds}), __VA_ARGS__)

// Only FP8 needs the form whose `a` is in registers.
#define NEVE_DEFINE_WGMMA_8_BIT(N, I0, I1, I2, I3, I4, I5, I6)                                                       \
  template <class A, class B, class Sum>                                                                             \
  __device__ inline void wgmma_8_bit(Sum(&d)[N / 8][4], Descriptor<false> a, Descriptor<false> b, bool adds) {       \
    if constexpr (std::is_same_v<A, int8_t>)                                                                         \
      NEVE_WGMMA_8_BIT("s8.s8", "s32", "+r", N, I0, I1 ", " I2 ", adds", "l"(a.bits), "l"(b.bits));                  \
    else                                                                                                             \
      NEVE_FOR_FP8_TYPES(NEVE_WGMMA_8_BIT, "f32", "+f", N, I0, I1 ", " I2 ", adds, 1, 1", "l"(a.bits), "l"(b.bits)); \
  }                                                                                                                  \
  template <class A, class B>                                                                                        \
  __device__ inline void wgmma_8_bit(float (&d)[N / 8][4], const uint32_t (&a)[4], Descriptor<false> b, bool adds) { \
    NEVE_FOR_FP8_TYPES(NEVE_WGMMA_8_BIT, "f32", "+f", N, I0, "{" I1 ", " I2 ", " I3 ", " I4 "}, " I5 ", adds, 1, 1", \
                       "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits));                                     \
  }

NEVE_WGMMA_WIDTHS(NEVE_DEFINE_WGMMA_8_BIT)

}  // namespace neve

// Tensor-core products and special functions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cstdint>
#include <type_traits>

namespace neve {

// d += a b, for a of 16 x 16 and b of 16 x 8. With g = lane / 4 and q = lane % 4, a lane holds
//   a[j]: row g + 8 (j % 2), columns 8 (j / 2) + 2q + {0, 1}
//   b0, b1: column g, rows 2q + {0, 1} and 8 + 2q + {0, 1}
//   d[i]: row g + 8 (i / 2), column 2q + i % 2
template <class T>
__device__ inline void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ < 800
  static_assert(std::is_same_v<T, __half> || NEVE_ARCH >= 80, "Turing's tensor cores have no bfloat16");
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
  }
#else
  if constexpr (std::is_same_v<T, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>, "the type must be float16 or bfloat16");
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
#endif
}

__device__ inline float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fminf and fmaxf, these give NaN if either side is.
__device__ inline float min_nan(float a, float b) {
#if __CUDA_ARCH__ < 800
  return a != a || b != b ? __uint_as_float(0x7FFFFFFF) : fminf(a, b);
#else
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#endif
}

__device__ inline float max_nan(float a, float b) {
#if __CUDA_ARCH__ < 800
  return a != a || b != b ? __uint_as_float(0x7FFFFFFF) : fmaxf(a, b);
#else
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#endif
}

// Four int8, the first in the low byte. It rounds to nearest even, and NaN gives 0.
__device__ inline uint32_t cvt_pack_sat_s8(float a, float b, float c, float d) {
  uint32_t packed;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(packed) : "r"(__float2int_rn(d)), "r"(__float2int_rn(c)));
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(packed) : "r"(__float2int_rn(b)), "r"(__float2int_rn(a)));
  return packed;
}

__device__ inline int cvt_sat_s32(int64_t wide) {
  int narrow;
  asm("cvt.sat.s32.s64 %0, %1;" : "=r"(narrow) : "l"(wide));
  return narrow;
}

}  // namespace neve

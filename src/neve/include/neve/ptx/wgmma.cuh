// Hopper's warpgroup products. They run asynchronously: a batch is wgmma_fence, products, wgmma_commit, wgmma_wait.
#pragma once

#include <cuda_fp16.h>
#include <cstdint>
#include <neve/ptx/wgmma_operands.cuh>
#include <type_traits>

namespace neve {

// An operand in shared memory (swizzled_tile.cuh makes them). Transposed, its rows run along the sum.
template <bool kTransposed>
struct Descriptor {
  uint64_t bits;
};

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most so many of the latest batches are unfinished.
template <int kUnfinished>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kUnfinished) : "memory");
}

// Keeps the compiler from moving a use of these registers past this point, and so into a batch.
template <class T, int kFragments>
__device__ inline void pin(T (&fragments)[kFragments][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) {
    if constexpr (std::is_same_v<T, float>) asm volatile("" : "+f"(fragments[i / 4][i % 4])::"memory");
    else asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
  }
}

#define NEVE_WGMMA_ASM(N, TYPE, ADDS, OPERANDS, ...)                                                                   \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE \
               "." TYPE " {" NEVE_SUMS_##N "}, " OPERANDS ";}"                                                         \
               : NEVE_BIND_##N("+f")                                                                                   \
               : "r"(int{adds}), __VA_ARGS__)

#define NEVE_WGMMA_16_BIT(N, ADDS, OPERANDS, ...)                                                 \
  if constexpr (std::is_same_v<T, __half>) NEVE_WGMMA_ASM(N, "f16", ADDS, OPERANDS, __VA_ARGS__); \
  else NEVE_WGMMA_ASM(N, "bf16", ADDS, OPERANDS, __VA_ARGS__)

// d = a b, plus d if `adds`, for a of 64 x 16 and b of 16 x N. Warp w holds rows 16 w to 16 w + 15 of d, and of an
// `a` in registers, as fragments of mma_m16n8k16.
#define NEVE_DEFINE_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                                               \
  template <class T, bool kTransposedA, bool kTransposedB>                                                             \
  __device__ inline void wgmma(float (&d)[N / 8][4], Descriptor<kTransposedA> a, Descriptor<kTransposedB> b,           \
                               bool adds) {                                                                            \
    NEVE_WGMMA_16_BIT(N, I0, I1 ", " I2 ", adds, 1, 1, " I3 ", " I4, "l"(a.bits), "l"(b.bits), "n"(int{kTransposedA}), \
                      "n"(int{kTransposedB}));                                                                         \
  }                                                                                                                    \
  template <class T, bool kTransposedB>                                                                                \
  __device__ inline void wgmma(float (&d)[N / 8][4], const uint32_t (&a)[4], Descriptor<kTransposedB> b, bool adds) {  \
    NEVE_WGMMA_16_BIT(N, I0, "{" I1 ", " I2 ", " I3 ", " I4 "}, " I5 ", adds, 1, 1, " I6, "r"(a[0]), "r"(a[1]),        \
                      "r"(a[2]), "r"(a[3]), "l"(b.bits), "n"(int{kTransposedB}));                                      \
  }

NEVE_WGMMA_WIDTHS(NEVE_DEFINE_WGMMA)

}  // namespace neve

// Transposes tensor-core fragments.
#pragma once

#include <cstdint>

namespace neve {

// Transposes an 8 x 8 matrix of 16-bit values.
__device__ inline uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The reverse of ldmatrix_trans.
__device__ inline void stmatrix_trans(uint32_t row, const uint32_t (&from)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t to = __shfl_sync(0xFFFFFFFF, row, 8 * i + lane / 4) + lane % 4 * 4;
    asm volatile("{.reg .b32 turned; movmatrix.sync.aligned.m8n8.trans.b16 turned, %1; st.shared.b32 [%0], turned;}"
                 :
                 : "r"(to), "r"(from[i])
                 : "memory");
  }
#endif
}

}  // namespace neve

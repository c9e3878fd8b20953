// A wait that ends by itself. It needs 9.0.
#pragma once

#include <neve/ptx/memory.cuh>

namespace neve {

// Like `mbarrier_try_wait`, with a limit on the sleep.
__device__ inline bool mbarrier_try_wait_for(uint64_t& barrier, int parity, int nanoseconds) {
  uint32_t ended;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2, %3; selp.u32 %0, 1, 0, p;}"
               : "=r"(ended)
               : "r"(shared_address(&barrier)), "r"(parity), "r"(nanoseconds)
               : "memory");
  return ended;
}

}  // namespace neve

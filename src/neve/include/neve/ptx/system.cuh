// Flags that other GPUs write and read, and a clock for giving up on them.
#pragma once

#include <cstdint>

namespace neve {

__device__ inline void st_release_sys(uint64_t& flag, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(&flag), "l"(value) : "memory");
}

__device__ inline uint64_t ld_acquire_sys(const uint64_t& flag) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&flag) : "memory");
  return value;
}

// Returns the time in nanoseconds.
__device__ inline uint64_t globaltimer() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace neve

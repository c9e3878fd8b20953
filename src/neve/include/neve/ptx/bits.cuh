// Logic that the compiler would spend two instructions on.
#pragma once

#include <cstdint>

namespace neve {

// (value & mask) | set
__device__ inline uint32_t lop3_and_or(uint32_t value, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(value) : "r"(mask), "r"(set));
  return value;
}

}  // namespace neve

// Logic that the compiler would spend two instructions on.
#pragma once

#include <cstdint>

namespace neve {

// (value & mask) | set
__device__ inline uint32_t lop3_and_or(uint32_t value, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(value) : "r"(mask), "r"(set));
  return value;
}

// Picks four of the eight bytes by the selector's low nibbles, which must be below 8. __byte_perm would mask them.
__device__ inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

}  // namespace neve

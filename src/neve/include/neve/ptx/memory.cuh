// Copies into shared memory and out of it. Shared addresses are 32-bit.
#pragma once

#include <cstdint>
#include <type_traits>

// For an instruction that Turing lacks and can do without.
#if __CUDA_ARCH__ >= 800
#define NEVE_FROM_AMPERE(...) __VA_ARGS__
#else
#define NEVE_FROM_AMPERE(...)
#endif

namespace neve {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// How long L2 keeps a line: `evict_first` is for data that is read once.
struct CachePolicy {
  uint64_t bits;
};

__device__ inline CachePolicy createpolicy(bool evict_first) {
  CachePolicy first{}, normal{};
  NEVE_FROM_AMPERE(asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first.bits)));
  NEVE_FROM_AMPERE(asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal.bits)));
  return evict_first ? first : normal;
}

// Writes zeros, and reads nothing, unless `wanted`. Before 8.0 it passes through registers, and needs no wait.
template <int kBytes>
__device__ inline void cp_async(uint32_t to, const void* from, bool wanted) {
#if __CUDA_ARCH__ < 800
  using Piece = std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t>>;
  *static_cast<Piece*>(__cvta_shared_to_generic(to)) = wanted ? __ldcg(static_cast<const Piece*>(from)) : Piece{};
#else
  const int size = wanted ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), "r"(size)
                 : "memory");
  }
#endif
}

// `to` must not be a sum with a warp-uniform term: ptxas then drops the policy, and the instruction faults.
// Every tier but Hopper's leaves the policy out, as that fault is also reported on GPUs where it is not tested.
template <int kBytes>
__device__ inline void cp_async(uint32_t to, const void* from, bool wanted, CachePolicy policy) {
  if constexpr (NEVE_WGMMA && kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(wanted ? 16 : 0), "l"(policy.bits)
                 : "memory");
  } else {
    cp_async<kBytes>(to, from, wanted);
  }
}

__device__ inline void cp_async_commit_group() {
  NEVE_FROM_AMPERE(asm volatile("cp.async.commit_group;" :: : "memory"));
}

// Waits until at most so many of the latest groups have not landed.
template <int kPending>
__device__ inline void cp_async_wait_group() {
  NEVE_FROM_AMPERE(asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory"));
}

__device__ inline void cp_async_wait_all() { NEVE_FROM_AMPERE(asm volatile("cp.async.wait_all;" :: : "memory")); }

// Stores 16 bytes at once, where the compiler would make four stores of a plain assignment.
__device__ inline void st_global(void* to, uint4 words) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x), "r"(words.y), "r"(words.z),
               "r"(words.w)
               : "memory");
}

__device__ inline void st_global(void* to, uint2 words) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(words.x), "r"(words.y) : "memory");
}

// Adds four floats atomically. It needs 9.0.
__device__ inline void red_add(float* to, float4 four) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(four.x), "f"(four.y), "f"(four.z),
               "f"(four.w)
               : "memory");
}

// Adds four values of float16 or bfloat16, without waiting for what is there. It needs 9.0.
template <bool kHalf>
__device__ inline void red_add_pairs(void* to, uint2 pairs) {
  if constexpr (kHalf)
    asm volatile("red.global.add.noftz.v2.f16x2 [%0], {%1, %2};" ::"l"(to), "r"(pairs.x), "r"(pairs.y) : "memory");
  else asm volatile("red.global.add.noftz.v2.bf16x2 [%0], {%1, %2};" ::"l"(to), "r"(pairs.x), "r"(pairs.y) : "memory");
}

// Whoever reads the new count with `ld_acquire` then sees all that was written before it was raised.
__device__ inline void red_release_increment(int& count) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(&count) : "memory");
}

__device__ inline int ld_acquire(const int& count) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(&count) : "memory");
  return value;
}

constexpr int kLineBytes = 128;

__device__ inline void prefetch_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
__device__ inline void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Leaves the aligned line undefined, and unwritten to memory if it is still in L2.
__device__ inline void discard_l2(void* line) {
  NEVE_FROM_AMPERE(asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"));
}

// The address and the size are multiples of 16. Does nothing before 9.0.
__device__ inline void cp_async_bulk_prefetch_l2(const void* address, int bytes, CachePolicy policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(address), "r"(bytes),
               "l"(policy.bits));
#endif
}

// Four 8 x 8 matrices of 16-bit values; lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void ldmatrix(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

__device__ inline void ldmatrix_trans(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// The reverse of ldmatrix, from 9.0.
__device__ inline void stmatrix(uint32_t row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

}  // namespace neve

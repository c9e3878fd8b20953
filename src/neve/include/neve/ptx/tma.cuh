// The tensor memory accelerator, from 9.0. tensor_map.cuh describes tensors to it.
#pragma once

#include <cuda.h>
#include <neve/ptx/memory.cuh>

// The GPUs without multicast serve a copy into the cluster's address space by a slow routine.
#if NEVE_MULTICAST
#define NEVE_OWN_SHARED "shared::cluster"
#else
#define NEVE_OWN_SHARED "shared::cta"
#endif

namespace neve {

__device__ inline void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// True in one lane of a whole warp. Under this condition, unlike a test of the lane, a copy needs no loop over lanes.
__device__ inline bool elect_sync() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Copies the box at these coordinates, the innermost first, and credits the barrier with all its bytes.
__device__ inline void cp_async_bulk_tensor(uint32_t to, const CUtensorMap& map, int4 at, uint64_t& barrier,
                                            CachePolicy policy) {
  asm volatile("cp.async.bulk.tensor.4d." NEVE_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)), "l"(policy.bits)
               : "memory");
}

// The same into each block of the cluster that has a bit in `blocks`, at the same offsets.
__device__ inline void cp_async_bulk_tensor_multicast(uint32_t to, const CUtensorMap& map, int4 at, uint64_t& barrier,
                                                      uint16_t blocks, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)), "h"(blocks),
      "l"(policy.bits)
      : "memory");
}

__device__ inline void cp_async_bulk_prefetch_tensor(const CUtensorMap& map, int4 at, CachePolicy policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy.bits));
}

// The addresses and the size are multiples of 16. The barrier's phase is held open until the bytes have landed.
__device__ inline void cp_async_bulk(uint32_t to, const void* from, int bytes, uint64_t& barrier) {
  asm volatile(
      "mbarrier.expect_tx.shared.b64 [%3], %2;"
      "cp.async.bulk." NEVE_OWN_SHARED ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Copies a box from shared memory into the tensor.
__device__ inline void cp_async_bulk_tensor(const CUtensorMap& map, int4 at, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
               : "memory");
}

__device__ inline void cp_async_bulk_commit_group() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's bulk copies have read their sources.
__device__ inline void cp_async_bulk_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Goes between ordinary writes to shared memory, cp.async's too, and their use by wgmma or TMA; and between ordinary
// reads that may be unfinished and TMA's next write.
__device__ inline void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

}  // namespace neve

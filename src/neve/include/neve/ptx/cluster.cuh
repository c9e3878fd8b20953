// Blocks that reach each other's shared memory, from 9.0.
#pragma once

#include <neve/ptx/memory.cuh>

namespace neve {

// Waits for all the cluster's threads that have not exited. It orders only shared memory: global would be far slower.
__device__ inline void cluster_sync() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
               :
               :
               : "memory");
}

__device__ inline void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Returns the address that `local` has in the shared memory of the cluster's block of that rank.
__device__ inline uint32_t mapa(const void* local, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

__device__ inline void mbarrier_arrive_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Does nothing for 0. It needs no branch, which among wgmma's of register operands would make ptxas serialise them.
__device__ inline void mbarrier_arrive_cluster_if_any(uint32_t barrier) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(barrier)
               : "memory");
}

__device__ inline float4 ld_shared_cluster(uint32_t address) {
  float4 values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
               : "r"(address)
               : "memory");
  return values;
}

// Stores into another block, whose mbarrier counts the bytes. `to` and `barrier` are given as this block has them.
__device__ inline void st_async(int rank, float* to, float value, uint64_t& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :
               : "r"(mapa(to, rank)), "f"(value), "r"(mapa(&barrier, rank))
               : "memory");
}

__device__ inline void st_async(int rank, float2* to, float2 two, uint64_t& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               :
               : "r"(mapa(to, rank)), "f"(two.x), "f"(two.y), "r"(mapa(&barrier, rank))
               : "memory");
}

}  // namespace neve

// Stores into another block of the cluster, whose mbarrier counts their bytes. They need 9.0.
#pragma once

#include <neve/ptx/cluster.cuh>

namespace neve {

// `to` and `barrier` are given as this block has them.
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

// Named barriers and mbarriers.
#pragma once

#include <neve/ptx/memory.cuh>

namespace neve {

// Barrier 0 belongs to __syncthreads.
template <int kName, int kThreads>
__device__ inline void bar_sync() {
  static_assert(kName > 0 && kName < 16 && kThreads % 32 == 0, "barriers 1 to 15 are free, and count whole warps");
  asm volatile("bar.sync %0, %1;" ::"n"(kName), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ inline void bar_sync(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ inline void bar_arrive(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}

#if __CUDA_ARCH__ < 800
// Turing has no mbarrier. The low word counts the arrivals of two phases and then wraps; the high word has those of
// one.
__device__ inline void mbarrier_init(uint64_t& barrier, int arrivals) { barrier = uint64_t(arrivals) << 32; }

__device__ inline void mbarrier_arrive(uint64_t& barrier) {
  asm volatile(
      "{.reg .u32 last; ld.shared.u32 last, [%0 + 4]; mad.lo.u32 last, last, 2, -1;"
      "fence.acq_rel.cta; red.relaxed.cta.shared.inc.u32 [%0], last;}" ::"r"(shared_address(&barrier))
      : "memory");
}

// Its copies have landed when they return.
__device__ inline void cp_async_mbarrier_arrive(uint64_t&) {}

__device__ inline bool mbarrier_try_wait(uint64_t& barrier, uint32_t parity) {
  uint32_t arrived, of_phase;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%2]; ld.shared.u32 %1, [%2 + 4];"
               : "=r"(arrived), "=r"(of_phase)
               : "r"(shared_address(&barrier))
               : "memory");
  return (arrived >= of_phase) != parity;
}
#else
__device__ inline void mbarrier_init(uint64_t& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

__device__ inline void mbarrier_arrive(uint64_t& barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(&barrier)) : "memory");
}

// Holds the barrier's phase open until this thread's earlier cp.async copies have landed.
__device__ inline void cp_async_mbarrier_arrive(uint64_t& barrier) {
#ifdef NEVE_FOR_SYNCCHECK
  // compute-sanitizer's synccheck takes the instruction for an arrival, which it is not.
  cp_async_wait_all();
#else
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
#endif
}

// Whether the phase of that parity has ended. From 9.0 the thread sleeps for a while before it says no.
__device__ inline bool mbarrier_try_wait(uint64_t& barrier, uint32_t parity) {
  uint32_t ended;
  asm volatile(
      "{.reg .pred p; "
#if __CUDA_ARCH__ >= 900
      "mbarrier.try_wait"
#else
      "mbarrier.test_wait"
#endif
      ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
      : "=r"(ended)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return ended;
}
#endif

// Arrives, and holds the phase open until TMA has delivered so many more bytes. It needs 9.0.
__device__ inline void mbarrier_arrive_expect_tx(uint64_t& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Like `mbarrier_try_wait`, with a limit on the sleep. It needs 9.0.
__device__ inline bool mbarrier_try_wait_for(uint64_t& barrier, int parity, int nanoseconds) {
  uint32_t ended;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2, %3; selp.u32 %0, 1, 0, p;}"
               : "=r"(ended)
               : "r"(shared_address(&barrier)), "r"(parity), "r"(nanoseconds)
               : "memory");
  return ended;
}

}  // namespace neve

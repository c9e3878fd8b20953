// A ring of shared-memory stages, filled by producer warps and drained by consumer warps.
#pragma once

#include <neve/ptx/barrier.cuh>
#include <neve/ptx/cluster.cuh>
#include <neve/ptx/tma.cuh>
#include <neve/tier.cuh>

namespace neve {

template <class Done>
__device__ inline void spin_until(Done done) {
#ifdef NEVE_TRAP_ON_STALL
  const long long deadline = clock64() + (1ll << 33);  // About four seconds.
  while (!done()) {
    if (clock64() > deadline) __trap();
  }
#else
  while (!done()) {
  }
#endif
}

__device__ inline void await_phase(uint64_t& barrier, uint32_t parity = 0) {
  spin_until([&] { return mbarrier_try_wait(barrier, parity); });
}

__device__ inline void arrive_as_warp(uint64_t& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) mbarrier_arrive(barrier);
}

// A stage and the parity of the lap. They share a register, as pipelined warps have none to spare.
class RingPlace {
 public:
  __device__ int stage() const { return bits_ & ~kOddLap; }
  __device__ uint32_t full_parity() const { return bits_ / kOddLap; }
  __device__ uint32_t empty_parity() const { return ~bits_ / kOddLap; }
  __device__ void advance(int stages) { bits_ += stage() == stages - 1 ? kOddLap - (stages - 1) : 1; }

 private:
  static constexpr uint32_t kOddLap = 1u << 31;
  uint32_t bits_ = 0;
};

template <int kStages>
struct RingBarriers {
  uint64_t full[kStages], empty[kStages];

  // Every thread calls it; a block-wide barrier must follow.
  __device__ void init(int producer_warps, int consumer_warps) {
    if (threadIdx.x >= kStages) return;
    mbarrier_init(full[threadIdx.x], producer_warps);
    mbarrier_init(empty[threadIdx.x], consumer_warps);
  }
};

// One warp's place in the ring. All its lanes make each call.
template <int kStages>
class Ring {
 public:
  __device__ explicit Ring(RingBarriers<kStages>& barriers) : barriers_(barriers) {}

  __device__ int stage() const { return place_.stage(); }
  __device__ bool in_odd_lap() const { return place_.full_parity(); }
  __device__ void await_empty() {
    if constexpr (NEVE_ARCH >= 90) return await_phase(barriers_.empty[stage()], place_.empty_parity());
    spin_until([&] {
      const bool is_empty = mbarrier_try_wait(barriers_.empty[stage()], place_.empty_parity());
      // Before 9.0 the test does not sleep, and a producer that spins takes up to 5% from the consumers.
      if (!is_empty) __nanosleep(200);
      return is_empty;
    });
  }
  __device__ void await_full() { await_phase(barriers_.full[stage()], place_.full_parity()); }
  __device__ bool try_full() { return mbarrier_try_wait(barriers_.full[stage()], place_.full_parity()); }
  __device__ void commit() { arrive_and_advance(barriers_.full[stage()]); }
  __device__ void release() {
    finish_reads();
    arrive_and_advance(barriers_.empty[stage()]);
  }

  // The stage becomes full when the warp's cp.async copies have landed.
  __device__ void commit_copies() {
    cp_async_mbarrier_arrive(barriers_.full[stage()]);
    commit();
  }

  // The stage becomes full when the TMA copies that name this barrier have delivered so many bytes.
  __device__ uint64_t& full_barrier() const { return barriers_.full[stage()]; }
  __device__ void commit_bytes(int bytes) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) mbarrier_arrive_expect_tx(full_barrier(), bytes);
    advance();
  }

  // Releases a stage that other blocks of the cluster fill too. Each lane gives the `mapa` of one block's `empty`, or
  // 0.
  __device__ void release_at(uint32_t empty) {
    finish_reads();
    __syncwarp();
    if (empty) mbarrier_arrive_cluster(empty + stage() * sizeof(uint64_t));
    advance();
  }

  // Moves on without a release, for a warp that holds several stages and releases them through a second Ring.
  __device__ void advance() { place_.advance(kStages); }

 private:
  // wgmma has read a stage by the time it is awaited. An ldmatrix may still be under way when TMA writes again.
  __device__ static void finish_reads() {
    if constexpr (tier::kTma && !tier::kWgmma) fence_proxy_async();
  }

  __device__ void arrive_and_advance(uint64_t& barrier) {
    arrive_as_warp(barrier);
    advance();
  }

  RingBarriers<kStages>& barriers_;
  RingPlace place_;
};

}  // namespace neve

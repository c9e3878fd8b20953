// A team's share of a block's steps, and its place in its ring of stages.
#pragma once

#include <neve/pipeline.cuh>

#include "problem.cuh"

namespace neve::gemm::streamed {

__device__ inline void await(uint64_t& barrier, int parity = 0) {
  spin_until([&] { return mbarrier_try_wait(barrier, parity); });
}

__device__ inline void arrive_as_warp(uint64_t& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) mbarrier_arrive(barrier);
}

// The block's steps, strip after strip, are cut into a range for each team.
__device__ inline int share_of(const Problem& p, int strips) { return strips * p.steps.value + p.teams - 1 >> p.log_teams; }

struct Team {
  int index, first, count;  // The last teams' count may be 0 or less.
  int stage = 0, lap = 0;

  __device__ Team(const Problem& p, int index, int strips)
      : index(index), first(index * share_of(p, strips)), count(min(strips * p.steps.value - first, share_of(p, strips))) {}

  __device__ uint64_t& full(Shared& shared) const { return shared.rings[index].full[stage]; }
  __device__ uint64_t& empty(Shared& shared) const { return shared.rings[index].empty[stage]; }

  __device__ void advance(const Problem& p) {
    if (++stage < p.stages) return;
    stage = 0;
    lap ^= 1;
  }
};

__device__ inline bool has_scale_words(const Problem& p) { return kWeightBits == 4 || (kWidens && p.w.block_scales); }

}  // namespace neve::gemm::streamed

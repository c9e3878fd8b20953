// A team's share of a block's steps, and its place in its ring of stages.
#pragma once

#include <neve/pipeline.cuh>
#include <neve/ptx/tma.cuh>

#include "problem.cuh"

namespace neve::gemm::streamed {

// The block's steps, strip after strip, are cut into a range for each team.
__device__ inline int share_of(const Problem& p, int strips) {
  return p.teams.divide(strips * p.steps.value + p.teams.value - 1).quotient;
}

struct Team : RingPlace {
  int index, first, count;  // The last teams' count may be 0 or less.

  __device__ Team(const Problem& p, int index, int strips)
      : index(index), first(index * share_of(p, strips)),
        count(min(strips * p.steps.value - first, share_of(p, strips))) {}

  __device__ uint64_t& full(Shared& shared) const { return shared.rings[index].full[stage()]; }
  __device__ uint64_t& empty(Shared& shared) const { return shared.rings[index].empty[stage()]; }
};

__device__ inline bool has_scale_words(const Problem& p) { return kWeightBits == 4 || (kWidens && p.w.block_scales); }

}  // namespace neve::gemm::streamed

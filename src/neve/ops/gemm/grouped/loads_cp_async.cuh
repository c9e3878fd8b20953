// How `grouped_linear` loads its weights without TMA: all four producer warps copy them, beside their other work.
// producer.cuh describes the members.
#pragma once

#include "../tiers/loads_cp_async.cuh"
#include "schedule.cuh"

namespace neve::gemm {

template <class Tile>
struct WeightLoads {
  static constexpr bool kByAllWarps = true;

  static void describe(GroupedProblem&, Tensor, Tensor) {}

  __device__ static void prefetch_maps(const GroupedProblem&) {}

  __device__ static void copy_stage(const GroupedProblem& p, typename Tile::Stage& stage, const Work& work, int k) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      Rows<const char, 2> bytes = p.w.bytes;
      if (p.gating == Gating::kInterleaved) {
        bytes.data += half * bytes.strides[1];
        bytes.strides[1] *= 2;
      }
      copy_rows<Tile::kHalf>(stage.rows, half * Tile::kHalf, bytes, p.half(work, half), k, kWeightBits);
    }
  }
};

}  // namespace neve::gemm

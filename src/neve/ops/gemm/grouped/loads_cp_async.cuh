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

  __device__ static void start(const GroupedProblem&, int) { await_previous_kernel(); }

  __device__ static void copy_stage(const GroupedProblem& p, typename Tile::Stage& stage, const Work& work, int k) {
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      Rows<const char, 2> bytes = p.w.bytes;
      if (p.rows_of(part)) {
        bytes.data += part * bytes.strides[1];
        bytes.strides[1] *= 2;
      }
      copy_rows<Tile::kPartRows>(stage.rows, part * Tile::kPartRows, bytes, p.part(work, part), k, kWeightBits);
    }
  }
};

}  // namespace neve::gemm

// How `grouped_linear` loads its weights with TMA: the first producer warp requests them, and x too unless it is
// gathered. producer.cuh describes the members.
#pragma once

#include "../tiers/loads_tma.cuh"
#include "schedule.cuh"

namespace neve::gemm {

template <class Tile>
struct WeightLoads {
  using WeightBoxes = Boxes<typename Tile::RowTile, kWeightBits>;
  static constexpr bool kByAllWarps = false;

  static void describe(GroupedProblem& p, Tensor x, Tensor w) {
    const int tokens = std::min<int64_t>(x.size(0), Tile::kTokens);
    describe_to_tma(p.w, w, p.part_rows, Tile::RowTile::kWidth, p.gating == Gating::kInterleaved ? 2 : 1);
    describe_to_tma(p.x, x, tokens, kSlabColumns);
    p.stage_bytes = Tile::bytes_of(2 * p.part_rows, p.sources.gathers ? 0 : tokens);
  }

  // A single token's second GEMM prefetches its weights while the first still runs, as the ids are final by then.
  // This takes 7% off the layer on an H100.
  __device__ static void start(const GroupedProblem& p, int warp) {
    if (warp == 0 && lane() < 2) prefetch_tensormap(lane() ? p.x.map : p.w.map);
    const bool looks_ahead = Tile::kTokens == 16 && p.scatters && !p.segments.offsets;
    if (looks_ahead && warp == 0) prefetch_first_stages(p);
    await_previous_kernel();
    if (looks_ahead) fence_acquire_gpu();
  }

  __device__ static void request_stages(const GroupedProblem& p, typename Tile::Shared& shared,
                                        Ring<Tile::kStages>& stages, const Work& work, CachePolicy policy) {
    const auto stage = [&]() -> typename Tile::Stage& { return shared.stages[stages.stage()]; };
    // Each block of a pair fetches one part, for both.
    const int part = blockIdx.x & p.paired;
    const WeightBoxes first = boxes_of(p, work, part), second = boxes_of(p, work, 1);
    const Boxes<typename Tile::ColumnTile, kXBits> tokens(p.x, 0, work.tokens.first);
    for (int k = 0; k < work.end_k; k += Tile::kDepth) {
      stages.await_empty();
      uint64_t& full = stages.full_barrier();
      if (elect_sync()) {
        first.request(stage().rows.address(part * Tile::kPartRows, 0), k, full, p.paired ? 0b11 : 0, policy);
        if (!p.paired) second.request(stage().rows.address(Tile::kPartRows, 0), k, full, 0, policy);
        if (!p.sources) tokens.request(stage().columns.address(0, 0), k, full, 0, createpolicy(false));
        if (Tile::kFeatures == 256 && kWeightBits == 16 && !p.sources) {
          prefetch_after(first, k, work.end_k, policy);
          if (!p.paired) prefetch_after(second, k, work.end_k, policy);
        }
      }
      stages.commit_bytes(p.stage_bytes);
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ static WeightBoxes boxes_of(const GroupedProblem& p, const Work& work, int part) {
    return {p.w, work.features.matrix, p.part(work, part).first, p.rows_of(part)(0)};
  }

  __device__ static void prefetch_first_stages(const GroupedProblem& p) {
    int k = 0;
    p.template for_each_work<Tile>([&](const Work& work, bool reads_weights_once) {
      const WeightBoxes parts[2] = {boxes_of(p, work, 0), boxes_of(p, work, 1)};
      const CachePolicy policy = createpolicy(reads_weights_once);
      for (; k < min(2 * Tile::kDepth, work.end_k); k += Tile::kDepth) {
        if (elect_sync()) {
          parts[0].prefetch(k, policy);
          parts[1].prefetch(k, policy);
        }
      }
    });
  }

  // A few shallow stages keep too little in flight. This takes 2 to 5% off groups of 256 rows on an H100, but slows
  // those that are gathered.
  __device__ static void prefetch_after(const WeightBoxes& part, int k, int end_k, CachePolicy policy) {
    if (k % (2 * Tile::kDepth) != 0) return;
    for (int ahead = k + 2 * Tile::kDepth; ahead < min(k + 4 * Tile::kDepth, end_k); ahead += Tile::kDepth)
      part.prefetch(ahead, policy);
  }
};

}  // namespace neve::gemm

// How `grouped_linear` loads its weights with TMA: the first producer warp requests them, and x too unless other
// warps copy it. producer.cuh describes the members.
#pragma once

#include "../tiers/loads_tma.cuh"
#include "schedule.cuh"

namespace neve::gemm {

template <class Tile>
struct WeightLoads {
  using WeightBoxes = Boxes<typename Tile::WeightTile, kWeightBits>;
  static constexpr bool kByAllWarps = false;

  static void describe(GroupedProblem& p, Tensor x, Tensor w) {
    const int features = 2 * p.half_rows, tokens = p.copies_x ? 0 : std::min<int64_t>(x.size(0), Tile::kTokens);
    describe_to_tma(p.w, w, p.half_rows, Tile::WeightTile::kWidth, p.gating == Gating::kInterleaved ? 2 : 1);
    if (tokens) describe_to_tma(p.x, x, tokens, kSlabColumns);
    p.stage_bytes = Tile::kSwapped ? Tile::bytes_of(features, tokens) : Tile::bytes_of(tokens, features);
  }

  __device__ static void prefetch_maps(const GroupedProblem& p) {
    const int lane = threadIdx.x % 32;
    if (lane < 2 - p.copies_x) prefetch_tensormap(lane ? p.x.map : p.w.map);
  }

  __device__ static void request_stages(const GroupedProblem& p, typename Tile::Shared& shared,
                                        Ring<Tile::kStages>& stages, const Work& work, CachePolicy policy) {
    // Each block of a pair fetches one half, for both.
    const int half = blockIdx.x & p.paired;
    const WeightBoxes first = boxes_of(p, work, half), second = boxes_of(p, work, 1);
    const Boxes<typename Tile::TokenTile, kXBits> tokens(p.x, 0, work.tokens.count > 0 ? work.tokens.first : 0);
    for (int k = 0; k < work.end_k; k += Tile::kDepth) {
      const typename Tile::Stage& stage = shared.stages[stages.stage()];
      stages.await_empty();
      uint64_t& full = stages.full_barrier();
      if (elect_sync()) {
        first.request(Tile::of_weights(stage).address(half * Tile::kHalf, 0), k, full, p.paired ? 0b11 : 0, policy);
        if (!p.paired) second.request(Tile::of_weights(stage).address(Tile::kHalf, 0), k, full, 0, policy);
        if (!p.copies_x) tokens.request(Tile::of_tokens(stage).address(0, 0), k, full, 0, createpolicy(false));
        if (Tile::kFeatures == 256 && (kWeightBits == 16 || (!Tile::kSwapped && !p.paired)) && !p.copies_x) {
          prefetch_after(first, k, work.end_k, policy);
          if (!p.paired) prefetch_after(second, k, work.end_k, policy);
        }
      }
      stages.commit_bytes(p.stage_bytes);
    }
  }

 private:
  __device__ static WeightBoxes boxes_of(const GroupedProblem& p, const Work& work, int half) {
    return {p.w, work.features.matrix, p.half(work, half).first, p.gating == Gating::kInterleaved ? half : 0};
  }

  // A few shallow stages keep too little in flight. This takes 2 to 5% off groups of 256 rows on an H100, but slows
  // those that are gathered.
  __device__ static void prefetch_after(const WeightBoxes& half, int k, int end_k, CachePolicy policy) {
    if (k % (2 * Tile::kDepth) != 0) return;
    for (int ahead = k + 2 * Tile::kDepth; ahead < min(k + 4 * Tile::kDepth, end_k); ahead += Tile::kDepth)
      half.prefetch(ahead, policy);
  }
};

}  // namespace neve::gemm

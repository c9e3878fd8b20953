// The GEMMs' mainloop over K. A stage either accumulates straight into the totals, or is scaled first (promotion).
#pragma once

#include <neve/ptx/registers.cuh>
#include <neve/ptx/tma.cuh>

#include "narrow_block.cuh"
#include "operands.cuh"

namespace neve::gemm {

template <class Tile>
class Consumer {
 public:
  using Totals = typename Tile::Totals;

  // `rank` is the block's in its cluster, where it has so many `partners` that fill its stages too: 0, 1 or 3.
  __device__ Consumer(const Operands& p, typename Tile::Shared& shared, int warp, int rank, int partners)
      : p_(p), shared_(shared), row_(16 * warp), stages_(shared.stage_barriers) {
    // `forget` keeps the compiler from working these out again in each stage, between the products.
    lane_ = threadIdx.x % 32;
    forget(lane_);
    if constexpr (kWidens) narrow_ = NarrowBlock<Tile>::place_of(warp);
    if constexpr (tier::kClusters) {
      empty_ = lane_ <= partners ? mapa(shared.stage_barriers.empty, (rank & ~partners) + lane_) : 0;
      forget(empty_);
    }
  }

  // Multiplies only the first `kColumns` of each part, or all of them if that is 0.
  template <int kColumns = 0>
  __device__ void multiply(Totals& totals, const Work& work) {
    constexpr int kFragments = (kColumns ? kColumns : Tile::kPartColumns) / 8;
#pragma unroll 1
    for (int k = work.first_k; k < work.end_k; k += Tile::kDepth) {
      if (!next_is_full_) stages_.await_full();
      if constexpr (tier::kWgmma && Tile::kGrouped) fence_proxy_async();  // x may have come by cp.async.
      if constexpr (kPromotes && kWidens) widen_and_promote_stage<kFragments>(totals);
      else if constexpr (kPromotes) promote_stage<kFragments>(totals, k + Tile::kDepth < work.end_k);
      else if constexpr (kWidensBoth && 8 * kFragments == Tile::kPartColumns) widen_both_parts(totals);
      else if constexpr (kWidens) widen_stage<kFragments>(totals);
      else accumulate_stage<kFragments>(totals);
    }
    if constexpr (kRunsOn) {
      await_products<0>();
      pin_used<kFragments>(totals);
      release_held();
    }
  }

  // For a warpgroup that has no rows in this tile.
  __device__ void skip(const Work& work) {
    for (int k = work.first_k; k < work.end_k; k += Tile::kDepth) {
      stages_.await_full();
      release();
    }
  }

 private:
  static constexpr int kSlabs = Tile::ColumnTile::kSlabs, kParts = Tile::kParts;
  // With no more totals than this, a thread has the registers to work ahead.
  static constexpr int kFewTotals = Tile::kResident == 1 ? 96 : Tile::kResident == 2 ? 16 : 0;
  static constexpr bool kHasSpareRegisters = sizeof(Totals) / 4 <= kFewTotals;
  // Whether a stage's last products run on into the next stage, which hides that stage's wait. ptxas would serialise
  // those of INT8.
  static constexpr bool kRunsOn = tier::kWgmma && !kPromotes &&
                                  (kWidens ? kHasSpareRegisters : Tile::kGrouped && kXBits == 16) &&
                                  Tile::kResident == 1 && Tile::kTokens > 16;
  // Whether two parts share each read of the tokens. There are registers for one block of K of each.
  static constexpr bool kWidensBoth = kWidens && !tier::kWgmma && kParts == 2 && Tile::kDepth == kBlock;
  static_assert(kParts <= 2 && (!kScaleSpan || Tile::kDepth % kBlock == 0), "a stage must hold whole blocks of scales");

  __device__ void release() {
    if constexpr (tier::kClusters) stages_.release_at(empty_);
    else stages_.release();
  }

  __device__ void release_held() {
    if constexpr (tier::kClusters) mbarrier_arrive_cluster_if_any(held_);
    held_ = 0;
  }

  template <int kFragments>
  __device__ static auto& used(Total (&part)[Tile::kPartColumns / 8][4]) {
    return reinterpret_cast<Total(&)[kFragments][4]>(part);
  }

  template <int kFragments>
  __device__ static void pin_used(Totals& totals) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) pin(used<kFragments>(totals[part]));
  }

  template <int kFragments>
  __device__ void finish_stage(Totals& totals) {
    if constexpr (kRunsOn) {
      held_ = empty_ ? empty_ + stages_.stage() * sizeof(uint64_t) : 0;
      stages_.advance();
    } else {
      await_products<0>();
      pin_used<kFragments>(totals);
      release();
    }
  }

  template <int kFragments>
  __device__ void accumulate_stage(Totals& totals) {
    PlainRows rows;
    const StageView<Tile> stage(shared_.stages, stages_.stage());
    if constexpr (!kRunsOn) pin_used<kFragments>(totals);
#pragma unroll
    for (int i = 0; i < kSlabs * kParts; ++i) {
      const int slab = i / kParts, part = i % kParts;
      take_rows<Tile>(rows, stage, row_ + part * Tile::kRowStep, slab);
      start_product<Tile>(used<kFragments>(totals[part]), rows, stage, part * Tile::kColumnStep, slab * kSteps, true);
      if (kRunsOn && i == 0) {
        await_products<1>();
        release_held();
      }
    }
    finish_stage<kFragments>(totals);
  }

  // Calls `visit(weights, block, part, is_first)` for the stage's blocks of K. If there are registers to spare, each is
  // read while the one before is used.
  template <class Visit>
  __device__ void for_each_narrow_block(Visit visit) const {
    constexpr int kCount = Tile::kDepth / kBlock * kParts;
    typename Tile::Stage& stage = shared_.stages[stages_.stage()];
    if (kWeightBits == 4 && !p_.packed) pack_in_place<Tile>(stage, row_);
    const auto& scales = scales_at<Tile>(shared_, stages_);
    constexpr int kAhead = kHasSpareRegisters;
    NarrowBlock<Tile> blocks[2];
#pragma unroll
    for (int read = 0; read < kCount + kAhead; ++read) {
      if (read < kCount) blocks[read % 2].read(stage, scales, narrow_, read % kParts, read / kParts, p_.packed);
      if (const int i = read - kAhead; i >= 0) visit(blocks[i % 2], i / kParts, i % kParts, i == 0);
    }
  }

  // A slab is widened while the one before is multiplied. ptxas gives them three or four sets of registers.
  template <int kFragments>
  __device__ void widen_stage(Totals& totals) {
    const StageView<Tile> stage(shared_.stages, stages_.stage());
    if constexpr (!kRunsOn) pin_used<kFragments>(totals);
    for_each_narrow_block([&](const NarrowBlock<Tile>& weights, int block, int part, bool is_first) {
#pragma unroll
      for (int step = 0; step < kBlock / 16; step += kSteps) {
        if (kRunsOn || !is_first || step > kSteps) await_products<1>();
        if (kRunsOn && is_first && step == kSteps) release_held();
        RegisterRows rows;
        weights.widen(rows, step);
        start_product<Tile>(used<kFragments>(totals[part]), rows, stage, 0, block * kBlock / 16 + step, true);
      }
    });
    finish_stage<kFragments>(totals);
  }

  template <class Both>
  __device__ void widen_both_parts(Both& totals) {
    const StageView<Tile> stage(shared_.stages, stages_.stage());
    NarrowBlock<Tile> parts[2];
    for_each_narrow_block([&](const NarrowBlock<Tile>& weights, int, int part, bool) { parts[part] = weights; });
#pragma unroll
    for (int step = 0; step < kBlock / 16; step += kSteps) {
      RegisterRows rows[2];
#pragma unroll
      for (int part = 0; part < 2; ++part) parts[part].widen(rows[part], step);
      add_products(totals, rows, stage, 0, step);
      scheduling_barrier();  // ptxas would widen the next slab meanwhile, and spill.
    }
    release();
  }

  // A block of K is widened once, and multiplied in as many passes as the registers need. If that is one, each but the
  // stage's first is widened while the one before is multiplied.
  template <int kFragments>
  __device__ void widen_and_promote_stage(Totals& totals) {
    constexpr int kPasses = kParts * kFragments > 24 ? 2 : 1, kInPass = kFragments / kPasses;
    const StageView<Tile> stage(shared_.stages, stages_.stage());
    const typename Tile::StageScales& scales = scales_at<Tile>(shared_, stages_);
    float sums[kInPass][4];
    Vector<float, 2> of_rows;
    const auto promote = [&](int i, int first) {
      await_products<0>();
      pin(sums);
      const auto add = [&](auto of_columns) {
#pragma unroll
        for (int j = 0; j < kInPass; ++j) {
          const Vector<float, 2> of_two = of_columns(8 * (first + j) + lane_ % 4 * 2);
          float (&total)[4] = totals[i % kParts][first + j];
#pragma unroll
          for (int e = 0; e < 4; ++e) total[e] = fmaf(sums[j][e], of_rows[e / 2] * of_two[e % 2], total[e]);
        }
      };
      const float* of_tokens = reinterpret_cast<const float*>(scales.columns[i / kParts]);
      if (p_.x.block_scales) add([&](int token) { return load<2>(of_tokens + token); });
      else add([](int) { return Vector<float, 2>{1, 1}; });
    };
    for_each_narrow_block([&](const NarrowBlock<Tile>& weights, int block, int part, bool is_first) {
      RegisterRows rows;
      const Vector<float, 2> next_scales = weights.widen_to_fp8(rows);
      pin(rows);
      if (kPasses == 1 && !is_first) promote(block * kParts + part - 1, 0);
      of_rows = next_scales;
#pragma unroll
      for (int first = 0; first < kFragments; first += kInPass) {
        start_product<Tile>(sums, rows, stage, 8 * first, block * kSteps, false);
        if (kPasses > 1) promote(block * kParts + part, first);
      }
    });
    if (kPasses == 1) promote(kSlabs * kParts - 1, 0);
    release();
  }

  // While one warpgroup scales, the other has the tensor cores.
  template <int kFragments>
  __device__ void promote_stage(Totals& totals, bool more) {
    PlainRows rows;
    const StageView<Tile> stage(shared_.stages, stages_.stage());
    const typename Tile::StageScales& scales = scales_at<Tile>(shared_, stages_);
    const int g = lane_ / 4, q = lane_ % 4;
    constexpr int kRuns = kScaleSpan && !Tile::kSwapped ? Tile::kPartColumns / Tile::kColumnsPerScale : 1;
#pragma unroll
    for (int i = 0; i < kSlabs * kParts; ++i) {
      const int slab = i / kParts, part = i % kParts, row = row_ + part * Tile::kRowStep;
      const bool last = i + 1 == kSlabs * kParts;
      Partial sums[kFragments][4];
      float of_rows[2], of_runs[kRuns];
#pragma unroll
      for (int e = 0; e < 2; ++e) of_rows[e] = kScaleSpan ? __uint_as_float(scales.rows[slab][row + g + 8 * e]) : 1;
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        of_runs[run] = kScaleSpan && !Tile::kSwapped ? __uint_as_float(scales.columns[slab][part * kRuns + run]) : 1;
      if (part == 0 || Tile::kSwapped) take_rows<Tile>(rows, stage, row, slab);
      start_product<Tile>(sums, rows, stage, part * Tile::kColumnStep, slab * kSteps, false);
      // The factors are found while the product runs. Between its instructions they would wait for the scales.
      if constexpr (kScaleSpan > 0 && !Tile::kSwapped) scheduling_barrier();
      float factors[kFragments][4];
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        Vector<float, 2> of_columns{1, 1};
        if constexpr (Tile::kSwapped && kScaleSpan > 0)
          of_columns = load<2>(reinterpret_cast<const float*>(scales.columns[slab]) + 8 * j + 2 * q);
#pragma unroll
        for (int e = 0; e < 4; ++e)
          factors[j][e] = of_rows[e / 2] * of_runs[j * kRuns / kFragments] * of_columns[e % 2];
      }
      if constexpr (Tile::kSwapped && kScaleSpan > 0) pin(factors);
      await_products<0>();
      pin(sums);
      if (last) release();
      // The next stage's barrier answers while the sums are scaled.
      if (last) next_is_full_ = more && stages_.try_full();
#pragma unroll
      for (int e = 0; e < 4 * kFragments; ++e) {
        float& total = totals[part][e / 4][e % 4];
        total = fmaf(sums[e / 4][e % 4], factors[e / 4][e % 4], total);
      }
    }
  }

  const Operands& p_;
  typename Tile::Shared& shared_;
  const int row_;
  int lane_;
  NarrowPlace narrow_;
  int empty_;          // The barriers that this lane releases stages at: its block's, a partner's, or none.
  uint32_t held_ = 0;  // The same for the stage whose last products run on.
  bool next_is_full_ = false;
  Ring<Tile::kStages> stages_;
};

}  // namespace neve::gemm

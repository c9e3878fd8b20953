// What the producer warps of `linear` do in every tier: copy the stages' scales, and load the epilogue's factors.
// The tier's file, loads_tma.cuh or loads_cp_async.cuh, adds the operands and defines:
//
//   kFillingWarps   how many warps fill each stage.
//   produce         all that a producer warp does.
//   describe_loads  what the launcher must prepare for that.
#pragma once

#include <neve/ptx/grid.cuh>

#include "../scale_loads.cuh"
#include "schedule.cuh"

namespace neve::gemm {

template <class Tile>
struct Producer {
  static constexpr int kRowBits = Tile::kSwapped ? kWeightBits : kXBits;

  const Problem& p;
  typename Tile::Shared& shared;
  const int warp;
  Ring<Tile::kStages> stages{shared.stage_barriers};
  Ring<1> factors{shared.factor_barriers};

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ const Operand& rows() const { return Tile::kSwapped ? p.w : p.x; }
  __device__ const Operand& columns() const { return Tile::kSwapped ? p.x : p.w; }
  __device__ static Span row_span(const Work& work) { return Tile::kSwapped ? work.features : work.tokens; }
  __device__ static Span column_span(const Work& work) { return Tile::kSwapped ? work.tokens : work.features; }

  // With TMA the first two stages are fetched into L2 while the previous kernel still runs. L2 is coherent, so it does
  // no harm if that kernel writes them. More than two would hold TMA up.
  __device__ int end_of_prefetch(const Work& work) const {
    return tier::kTma && Tile::kSwapped ? min(work.end_k, work.first_k + 2 * Tile::kDepth) : 0;
  }

  // `kThreads` copy each stage's scales, after `copy_operands(k)`.
  template <int kThreads, class CopyOperands>
  __device__ void copy_stages(const Work& work, CopyOperands copy_operands) {
    constexpr int kScaledRows = kScaleSpan ? Tile::kRows : 0,
                  kScaledColumns = kScaleSpan && kPromotes && Tile::kSwapped ? Tile::kColumns : 0;
    const RowScales<kScaledRows, kThreads, !Tile::kSwapped> of_rows(rows().block_scales, row_span(work));
    const RowScales<kScaledColumns, kThreads> of_columns(columns().block_scales, column_span(work));
    if constexpr (Tile::kSwapped && kScaleSpan > 0) {
      for (int k = work.first_k; k < end_of_prefetch(work); k += kScaleSpan) {
        of_rows.prefetch(k);
        of_columns.prefetch(k);
      }
    }
    await_previous_kernel();
#pragma unroll 1
    for (int k = work.first_k; k < work.end_k; k += Tile::kDepth) {
      stages.await_empty();
      copy_operands(k);
      typename Tile::StageScales& scales = scales_at<Tile>(shared, stages);
      of_rows.copy(scales.rows, k, work.end_k, stages.full_barrier());
      of_columns.copy(scales.columns, k, work.end_k, stages.full_barrier());
      stages.commit_copies();
    }
  }

  // An unswapped tile's stage may last only 400 cycles, in which one warp could not copy both operands' scales.
  __device__ void copy_run_scales(const Work& work) {
    await_previous_kernel();
    RunScales<Tile::kColumns / Tile::kColumnsPerScale, Tile::kColumnsPerScale> of_runs(p.w.block_scales, work.features,
                                                                                       work.end_k);
#pragma unroll 1
    for (int k = 0; k < work.end_k; k += Tile::kDepth) {
      stages.await_empty();
      of_runs.copy(scales_at<Tile>(shared, stages).columns, k);
      stages.commit();
    }
  }

  __device__ void load_factors(const Work& work, int piece) {
    const float common = p.common_scale(work.features.matrix);
    // Of a tile's pieces, which are scaled before they are added, only the first may hold the bias.
    const bool biased = p.schedule.splits() > 1 || work.first_k == 0;
    typename Tile::Factors& to = shared.factors;
    factors.await_empty();
    if (lane() == 0) {
      shared.finished_work = work;
      shared.finished_piece = piece;
    }
#pragma unroll 4
    for (int i = lane(); i < max(work.tokens.count, work.features.count); i += 32) {
      const bool has_token = i < work.tokens.count, has_feature = i < work.features.count;
      const float token_scale = has_token ? p.x.row_scale(work.tokens.matrix, work.tokens.first + i) : 0;
      const float feature_scale = has_feature ? p.feature_scale(work.features.matrix, work.features.first + i) : 1;
      const float bias = has_feature && biased ? p.bias.at(work.features.matrix, work.features.first + i) : 0;
      if (has_token) to.token_scales[i] = token_scale * common;
      if (has_feature) {
        to.feature_scales[i] = feature_scale;
        to.biases[i] = bias;
      }
    }
    factors.commit();
  }

  // Calls `fill(work)` for each of the block's work tiles.
  template <class Fill>
  __device__ void run(Fill fill) {
    p.schedule.template for_each<Tile>([&](const Work& work, int piece) {
      fill(work);
      if (warp == Tile::kProducerWarps - 1) load_factors(work, piece);
    });
    // Admitted sooner, the next kernel's blocks would crowd onto the SMs that happen to be free.
    if (warp == 0) admit_next_kernel();
    cp_async_wait_all();
  }
};

}  // namespace neve::gemm

// The producer warps of `grouped_linear`. The first finds the block's work tiles and hands them round, the second
// brings the scales and the epilogue's factors, and the other two gather x. The tier's `WeightLoads` has:
//
//   describe        what the launcher must prepare.
//   start           what a warp does first, which includes waiting for the previous kernel.
//   kByAllWarps     whether every warp calls `copy_stage`. Otherwise the first calls `request_stages`.
#pragma once

#include <neve/ptx/grid.cuh>

#include "../scale_loads.cuh"
#include "tile.cuh"
#if NEVE_TMA
#include "loads_tma.cuh"
#else
#include "loads_cp_async.cuh"
#endif

namespace neve::gemm {

// Every warp but the one that finds the work tiles gets them here. A tile with no K marks the end.
template <class Extras, class Visit>
__device__ inline void for_each_handed_work(Extras& extras, Visit visit) {
  for (Ring works(extras.work_barriers);;) {
    works.await_full();
    Work work = extras.works[works.stage()];
    work.first_k = 0;
    work.end_k = uniform(work.end_k);
    works.release();
    if (work.end_k == 0) return;
    visit(work);
  }
}

template <class Tile>
class GroupedProducer {
 public:
  __device__ GroupedProducer(const GroupedProblem& p, typename Tile::Shared& shared)
      : p_(p), shared_(shared), stages_(shared.stage_barriers) {}

  __device__ static int filling_warps(const GroupedProblem& p) {
    return Loads::kByAllWarps ? Tile::kProducerWarps : 1 + (kScaleSpan > 0) + 2 * p.sources.gathers;
  }

  __device__ void run(int warp) {
    Loads::start(p_, warp);
    if (warp == 0) {
      lead();
    } else if (warp == 1) {
      Ring factors(shared_.factor_barriers);
      for_each_handed_work(shared_.extras, [&](const Work& work) {
        if (Loads::kByAllWarps || kScaleSpan) copy_scales(work);
        load_factors(work, factors);
      });
    } else {
      for_each_handed_work(shared_.extras, [&](const Work& work) {
        if (Loads::kByAllWarps || p_.sources) gather(work);
      });
      if (p_.clears) clear_unowned_rows(2 * blockIdx.x + warp - 2, 2 * gridDim.x);
    }
    cp_async_wait_all();
  }

 private:
  using Loads = WeightLoads<Tile>;

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ typename Tile::Stage& stage() const { return shared_.stages[stages_.stage()]; }

  __device__ void lead() {
    Ring works(shared_.extras.work_barriers);
    const auto hand_round = [&](const Work& work) {
      works.await_empty();
      if (lane() == 0) shared_.extras.works[works.stage()] = work;
      works.commit();
    };
    p_.template for_each_work<Tile>([&](const Work& work, bool reads_weights_once) {
      hand_round(work);
      if constexpr (Loads::kByAllWarps) copy_stages(work, [](int) {});
      else Loads::request_stages(p_, shared_, stages_, work, createpolicy(reads_weights_once));
    });
    hand_round({});
    admit_next_kernel();
  }

  // Calls `copy(k)` for each stage.
  template <class Copy>
  __device__ void copy_stages(const Work& work, Copy copy) {
#pragma unroll 1
    for (int k = 0; k < work.end_k; k += Tile::kDepth) {
      stages_.await_empty();
      if constexpr (Loads::kByAllWarps) Loads::copy_stage(p_, stage(), work, k);
      copy(k);
      stages_.commit_copies();
    }
  }

  __device__ void copy_scales(const Work& work) {
    using OfPart = RowScales<kScaleSpan ? Tile::kPartRows : 0, 32>;
    const OfPart first(p_.w.block_scales, p_.part(work, 0), p_.rows_of(0));
    const OfPart second(p_.w.block_scales, p_.part(work, 1), p_.rows_of(1));
    const RowScales<kScaleSpan && kPromotes ? Tile::kTokens : 0, 32> of_x(p_.x.block_scales, work.tokens, p_.sources);
    copy_stages(work, [&](int k) {
      typename Tile::StageScales& to = shared_.scales[stages_.stage()];
      first.copy(to.rows, 0, k, work.end_k, stages_.full_barrier());
      second.copy(to.rows, Tile::kPartRows, k, work.end_k, stages_.full_barrier());
      of_x.copy(to.columns, 0, k, work.end_k, stages_.full_barrier());
    });
  }

  // Eight threads take a row. Rows past the last are left as they are, as their results are not written.
  __device__ void gather(const Work& work) {
    constexpr int kHeld = Tile::kTokens / 8;
    const int first = threadIdx.x % 64 / 8, column = threadIdx.x % 8 * 8;
    int sources[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      sources[i] = first + 8 * i < work.tokens.count ? p_.sources(work.tokens.first + first + 8 * i) : -1;
    copy_stages(work, [&](int k) {
#pragma unroll
      for (int slab = 0; slab < Tile::ColumnTile::kSlabs; ++slab) {
        const int in_tile = slab * kSlabColumns + column, byte = k / 8 * kXBits + 2 * in_tile;
        const bool within = byte < p_.x.bytes.width;
        const char* from = p_.x.bytes.data + (within ? byte : 0);
        const uint32_t to = stage().columns.address(first, in_tile);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          forget(sources[i]);
          if (sources[i] >= 0) cp_async<16>(to + 1024 * i, from + uint32_t(sources[i]) * p_.x.bytes.strides[1], within);
        }
      }
    });
  }

  __device__ void load_factors(const Work& work, Ring<1>& ring) {
    const int matrix = work.features.matrix;
    const float common = p_.common_scale(matrix) * p_.factor;
    ring.await_empty();
#pragma unroll 2
    for (int i = lane(); i < work.tokens.count; i += 32) {
      const int row = work.tokens.first + i;
      shared_.extras.destinations[i] = p_.scatters ? p_.sources.slot(row) : row;
      shared_.factors.token_scales[i] = p_.x.row_scales ? p_.x.row_scale(0, p_.sources(row)) * common : common;
    }
#pragma unroll 4
    for (int i = lane(); i < Tile::kFeatures; i += 32) {
      const Span part = p_.part(work, i / Tile::kPartRows);
      const int row = p_.rows_of(i / Tile::kPartRows)(part.first + i % Tile::kPartRows);
      const bool exists = i % Tile::kPartRows < part.count;
      shared_.factors.feature_scales[i] = exists ? p_.feature_scale(matrix, row) : 0;
      shared_.factors.biases[i] = exists ? p_.bias.at(matrix, row) : 0;
    }
    ring.commit();
  }

  // Zeroes this warp's share of the rows that no segment owns.
  __device__ void clear_unowned_rows(int warp, int warps) const {
    const auto clear = [&](int first, int end) {
      for (int row = first + (warp + warps - first % warps) % warps; row < end; row += warps) {
        for (int feature = 4 * lane(); feature < p_.features; feature += 4 * 32)
          p_.out.store(p_.out.at(0, row, feature), {}, p_.features - feature);
      }
    };
    int reached = p_.segments.start();
    clear(0, reached);
    p_.segments.walk([&](Segments::Segment segment) {
      for (unsigned gaps = __ballot_sync(kAllLanes, segment.first + segment.owned < segment.end); gaps;
           gaps &= gaps - 1) {
        const int owner = __ffs(gaps) - 1;
        clear(__shfl_sync(kAllLanes, segment.first + segment.owned, owner), __shfl_sync(kAllLanes, segment.end, owner));
      }
      reached = __shfl_sync(kAllLanes, segment.end, 31);
    });
    clear(reached, p_.segments.rows);
  }

  const GroupedProblem& p_;
  typename Tile::Shared& shared_;
  Ring<Tile::kStages> stages_;
};

}  // namespace neve::gemm

// The producer warps of `grouped_linear`. The first finds the block's work tiles and hands them round, the second
// brings the weights' scales, and the other two copy x and its scales. The last also loads the epilogue's factors.
// The tier's `WeightLoads` has:
//
//   describe        what the launcher must prepare.
//   prefetch_maps   what the first warp does before it waits for the previous kernel.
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

constexpr int64_t kMostCopiedBytes = int64_t{UINT32_MAX} * 16;  // `copy_tokens` reaches so far from x's first row.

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

  __device__ static int filling_warps(const GroupedProblem& p) { return 1 + kFillsScales + 2 * fills_tokens(p); }

  __device__ void run(int warp) {
    if (warp == 0) Loads::prefetch_maps(p_);
    if (warp < 2 && p_.starts_early) fence_acquire_gpu();
    else await_previous_kernel();
    if (warp == 0) {
      lead();
    } else if (warp == 1) {
      for_each_handed_work(shared_.extras, [&](const Work& work) {
        if constexpr (kFillsScales) copy_weight_scales(work);
      });
    } else {
      Ring factors(shared_.extras.factor_barriers);
      for_each_handed_work(shared_.extras, [&](const Work& work) {
        if (fills_tokens(p_)) copy_tokens(work);
        if (warp == 3) load_factors(work, factors);
      });
      if (p_.clears) clear_unowned_rows(2 * blockIdx.x + warp - 2, 2 * gridDim.x);
    }
    cp_async_wait_all();
  }

 private:
  using Loads = WeightLoads<Tile>;
  static constexpr bool kFillsScales = Loads::kByAllWarps || kScaleSpan;

  __device__ static bool fills_tokens(const GroupedProblem& p) {
    return p.copies_x || (kPromotes && kScaleSpan && p.x.block_scales);
  }

  __device__ static int lane() { return fresh_thread_index() % 32; }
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
      else Loads::request_stages(p_, shared_, stages_, work, createpolicy(reads_weights_once && p_.fills_lines));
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

  // An unswapped tile has one scale for each half.
  __device__ void copy_weight_scales(const Work& work) {
    constexpr int kOfHalf = Tile::kSwapped ? Tile::kHalf : 1;
    const bool in_quads = p_.gating != Gating::kInterleaved && p_.features % 8 == 0;
    const int step = in_quads && Tile::kSwapped && p_.w.block_scales.in_quads ? 4 : 1;
    const RowScales<kScaleSpan ? 2 * kOfHalf : 0, 32> scales(
        p_.w.block_scales, work.features.matrix, in_quads ? 2 * kOfHalf : 0,
        [&](unsigned i) { return min(p_.weight_row(work, i / kOfHalf, i % kOfHalf), p_.features - step); });
    copy_stages(work, [&](int k) {
      scales.copy(Tile::of_weights(scales_at<Tile>(shared_, stages_)), k, work.end_k, stages_.full_barrier());
    });
  }

  // Eight threads take a row. A warp's rows past the last repeat it or are left as they are: their results are not
  // written.
  __device__ void copy_tokens(const Work& work) {
    constexpr int kHeld = Tile::kTokens / 8, kSlabs = Tile::TokenTile::kSlabs;
    const int thread = fresh_thread_index() % 64, first = thread / 8, column = thread % 8 * 8;
    const auto source = [&](int i) {
      return work.tokens.count > 0 ? p_.sources(work.tokens.first + min(i, work.tokens.count - 1)) : 0;
    };
    const bool in_quads = !p_.sources && work.tokens.first % 4 == 0;
    const RowScales<kScaleSpan && kPromotes ? Tile::kTokens : 0, 64, !Tile::kSwapped> scales(
        p_.x.block_scales, 0, in_quads ? max(work.tokens.count, 0) : 0, source);
    // The rows are looked up one for each lane, and then handed to the threads that copy them.
    const int count = uniform(p_.copies_x ? work.tokens.count - (first & 4) : 0);
    const uint32_t stride = p_.x.bytes.strides[1] / 16;  // In these units a row's place takes one register.
    uint32_t found[ceil_div(kHeld, 8)], sources[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; i += 8) found[i / 8] = count > 0 ? source(first + 8 * (i + thread % 8)) * stride : 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) sources[i] = __shfl_sync(kAllLanes, found[i / 8], i % 8, 8);

    const auto in_row = [&](int i, const char* of_first) { return of_first + uint64_t{sources[i]} * 16; };
    copy_stages(work, [&](int k) {
      scales.copy(Tile::of_tokens(scales_at<Tile>(shared_, stages_)), k, work.end_k, stages_.full_barrier());
      const int byte = k / 8 * kXBits + 2 * column;
      const uint32_t to = Tile::of_tokens(stage()).address(first, column);
      if (k + Tile::kDepth <= work.end_k) {
        const char* of_first = p_.x.bytes.data + byte;
        forget(of_first);  // Each row's address then takes one instruction, and not three.
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          if (i % ceil_div(kHeld, 4) == 0 && 8 * i >= count) break;
          const char* from = in_row(i, of_first);
#pragma unroll
          for (int slab = 0; slab < kSlabs; ++slab)
            cp_async<16>(to + slab * Tile::TokenTile::kSlabBytes + 1024 * i, from + slab * 128, true);
        }
      } else if (count > 0) {
#pragma unroll 1
        for (int slab = 0; slab < kSlabs; ++slab) {
          const bool within = byte + slab * 128 < p_.x.bytes.width;
          const char* from = p_.x.bytes.data + (within ? byte + slab * 128 : 0);
#pragma unroll
          for (int i = 0; i < kHeld; ++i)
            cp_async<16>(to + slab * Tile::TokenTile::kSlabBytes + 1024 * i, in_row(i, from), within);
        }
      }
    });
  }

  __device__ void load_factors(const Work& work, Ring<kFactorsAhead>& ring) {
    const int matrix = work.features.matrix;
    const float common = p_.common_scale(matrix) * p_.factor;
    typename Tile::Factors& to = shared_.extras.factors[ring.stage()];
    ring.await_empty();
    if (lane() == 0) to.work = work;
#pragma unroll(Tile::kTokens > 32 ? 2 : 1)
    for (int i = lane(); i < work.tokens.count; i += 32) {
      const int row = work.tokens.first + i;
      to.destinations[i] = p_.scatters ? p_.sources.slot(row) : row;
      to.token_scales[i] = p_.x.row_scales ? p_.x.row_scale(0, p_.sources(row)) * common : common;
    }
    if (p_.features_differ()) {
      // Every load is asked for before the first is used.
      constexpr int kHeld = Tile::kFeatures / 32;
      int rows[kHeld];
      float values[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        rows[i] = min(p_.weight_row(work, 32 * i / Tile::kHalf, 32 * i % Tile::kHalf + lane()), p_.features - 1);
      p_.bias.gather(values, matrix, rows);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) to.biases[32 * i + lane()] = values[i];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) values[i] = p_.feature_scale(matrix, rows[i]);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) to.feature_scales[32 * i + lane()] = values[i];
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

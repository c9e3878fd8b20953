// The producer warps of `grouped_linear`. The first finds the block's works and hands them round, and on Hopper drives
// TMA; the second brings scales and terms; the other two gather x.
#pragma once

#include <neve/ptx/grid.cuh>

#include "grouped_schedule.cuh"
#include "grouped_tile.cuh"
#include "scale_loads.cuh"
#include "tile_loads.cuh"

namespace neve::gemm {

// For every warp but the one that finds them. A work with no K ends them.
template <class Extras, class Visit>
__device__ inline void for_each_handed_work(Extras& extras, Visit visit) {
  for (Ring works(extras.work_barriers);;) {
    works.await_full();
    Work work = extras.works[works.stage()];
    work.first_k = 0, work.end_k = uniform(work.end_k);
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
    return NEVE_HOPPER ? 1 + (kScaleSpan > 0) + 2 * p.sources.gathers : Tile::kProducerWarps;
  }

  __device__ void run(int warp) {
    if (NEVE_HOPPER && warp == 0 && lane() < 2) prefetch_tensormap(lane() ? p_.x.map : p_.w.map);
    const bool looks_ahead = NEVE_HOPPER && Tile::kTokens == 16 && p_.scatters && !p_.segments.offsets;
    if (looks_ahead && warp == 0) prefetch_first_stages();
    await_previous_kernel();
    if (looks_ahead) fence_acquire_gpu();
    if (warp == 0) {
      lead();
    } else if (warp == 1) {
      Ring terms(shared_.terms_barriers);
      for_each_handed_work(shared_.extras, [&](const Work& work) {
        if (!NEVE_HOPPER || kScaleSpan) copy_scales(work);
        load_terms(work, terms);
      });
    } else {
      for_each_handed_work(shared_.extras, [&](const Work& work) {
        if (!NEVE_HOPPER || p_.sources) gather(work);
      });
      if (p_.clears) clear_unowned_rows(2 * blockIdx.x + warp - 2, 2 * gridDim.x);
    }
    cp_async_wait_all();
  }

 private:
  using WeightBoxes = Boxes<typename Tile::RowTile, kWeightBits>;

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ typename Tile::Stage& stage() const { return shared_.stages[stages_.stage()]; }

  // For a single token's second product, while its first still runs: the ids are final by then. This takes 7% off the
  // layer on an H100.
  __device__ void prefetch_first_stages() const {
    if constexpr (NEVE_HOPPER) {
      int k = 0;
      p_.template for_each_work<Tile>([&](const Work& work, bool reads_weights_once) {
        const WeightBoxes parts[2] = {boxes_of(work, 0), boxes_of(work, 1)};
        const CachePolicy policy = createpolicy(reads_weights_once);
        for (; k < min(2 * Tile::kDepth, work.end_k); k += Tile::kDepth) {
          if (elect_sync()) parts[0].prefetch(k, policy), parts[1].prefetch(k, policy);
        }
      });
    }
  }

  __device__ WeightBoxes boxes_of(const Work& work, int part) const {
    return {p_.w, work.features.matrix, p_.part(work, part).first, p_.rows_of(part)(0)};
  }

  __device__ void lead() {
    Ring works(shared_.extras.work_barriers);
    const auto hand_round = [&](const Work& work) {
      works.await_empty();
      if (lane() == 0) shared_.extras.works[works.stage()] = work;
      works.commit();
    };
    p_.template for_each_work<Tile>([&](const Work& work, bool reads_weights_once) {
      hand_round(work);
      if constexpr (NEVE_HOPPER) request_stages(work, createpolicy(reads_weights_once));
      else copy_stages(work, [](int) {});
    });
    hand_round({});
    admit_next_kernel();
  }

  __device__ void request_stages(const Work& work, CachePolicy policy) {
    // Each block of a pair fetches one part, for both.
    const int own_part = blockIdx.x & p_.paired;
    const WeightBoxes own = boxes_of(work, own_part), second = boxes_of(work, 1);
    const Boxes<typename Tile::ColumnTile, kXBits> tokens(p_.x, 0, work.tokens.first);
    for (int k = 0; k < work.end_k; k += Tile::kDepth) {
      stages_.await_empty();
      uint64_t& full = stages_.full_barrier();
      if (elect_sync()) {
        own.request(stage().rows.address(own_part * Tile::kPartRows, 0), k, full, p_.paired ? 0b11 : 0, policy);
        if (!p_.paired) second.request(stage().rows.address(Tile::kPartRows, 0), k, full, 0, policy);
        if (!p_.sources) tokens.request(stage().columns.address(0, 0), k, full, 0, createpolicy(false));
        if (Tile::kFeatures == 256 && kWeightBits == 16 && !p_.sources) {
          prefetch_after(own, k, work.end_k, policy);
          if (!p_.paired) prefetch_after(second, k, work.end_k, policy);
        }
      }
      stages_.commit_bytes(p_.stage_bytes);
    }
  }

  // A few shallow stages keep too little in flight. This takes 2 to 5% off groups of 256 rows on an H100, but slows
  // those that are gathered.
  __device__ static void prefetch_after(const WeightBoxes& part, int k, int end_k, CachePolicy policy) {
    if (k % (2 * Tile::kDepth) != 0) return;
    for (int own = k + 2 * Tile::kDepth; own < min(k + 4 * Tile::kDepth, end_k); own += Tile::kDepth)
      part.prefetch(own, policy);
  }

  // Without TMA, all four warps copy weights beside what is their own.
  template <class CopyOwn>
  __device__ void copy_stages(const Work& work, CopyOwn copy_own) {
#pragma unroll 1
    for (int k = 0; k < work.end_k; k += Tile::kDepth) {
      stages_.await_empty();
#pragma unroll 1
      for (int part = 0; part < 2 * !NEVE_HOPPER; ++part) {
        Rows<const char, 2> bytes = p_.w.bytes;
        if (p_.rows_of(part)) bytes.data += part * bytes.strides[1], bytes.strides[1] *= 2;
        copy_rows<Tile::kPartRows>(stage().rows, part * Tile::kPartRows, bytes, p_.part(work, part), k, kWeightBits);
      }
      copy_own(k);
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
        const int own = slab * kSlabColumns + column, byte = k / 8 * kXBits + 2 * own;
        const bool within = byte < p_.x.bytes.width;
        const char* from = p_.x.bytes.data + (within ? byte : 0);
        const uint32_t to = stage().columns.address(first, own);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          forget(sources[i]);
          if (sources[i] >= 0) cp_async<16>(to + 1024 * i, from + uint32_t(sources[i]) * p_.x.bytes.strides[1], within);
        }
      }
    });
  }

  __device__ void load_terms(const Work& work, Ring<1>& ring) {
    const int matrix = work.features.matrix;
    const float common = p_.common_scale(matrix) * p_.factor;
    ring.await_empty();
#pragma unroll 2
    for (int i = lane(); i < work.tokens.count; i += 32) {
      const int row = work.tokens.first + i;
      shared_.extras.destinations[i] = p_.scatters ? p_.sources.slot(row) : row;
      shared_.terms.token_scales[i] = p_.x.row_scales ? p_.x.row_scale(0, p_.sources(row)) * common : common;
    }
#pragma unroll 4
    for (int i = lane(); i < Tile::kFeatures; i += 32) {
      const Span part = p_.part(work, i / Tile::kPartRows);
      const int row = p_.rows_of(i / Tile::kPartRows)(part.first + i % Tile::kPartRows);
      const bool exists = i % Tile::kPartRows < part.count;
      shared_.terms.feature_scales[i] = exists ? p_.feature_scale(matrix, row) : 0;
      shared_.terms.biases[i] = exists ? p_.bias.at(matrix, row) : 0;
    }
    ring.commit();
  }

  // Of the rows that no segment owns, this warp's share.
  __device__ void clear_unowned_rows(int warp, int warps) const {
    const auto clear = [&](int first, int end) {
      for (int row = first + (warp + warps - first % warps) % warps; row < end; row += warps) {
        for (int feature = 4 * lane(); feature < p_.features; feature += 4 * 32)
          p_.out.store(p_.out.at(0, row, feature), {}, p_.features - feature);
      }
    };
    int reached = p_.segments.start();
    clear(0, reached);
    p_.segments.walk([&](Segments::Segment own) {
      for (unsigned gaps = __ballot_sync(kAllLanes, own.first + own.owned < own.end); gaps; gaps &= gaps - 1) {
        const int owner = __ffs(gaps) - 1;
        clear(__shfl_sync(kAllLanes, own.first + own.owned, owner), __shfl_sync(kAllLanes, own.end, owner));
      }
      reached = __shfl_sync(kAllLanes, own.end, 31);
    });
    clear(reached, p_.segments.rows);
  }

  const GroupedProblem& p_;
  typename Tile::Shared& shared_;
  Ring<Tile::kStages> stages_;
};

}  // namespace neve::gemm

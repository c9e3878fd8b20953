// The producer warps of `linear`. They fill the stages with both operands and their scales, and then the tile's terms.
#pragma once

#include <neve/ptx/grid.cuh>

#include "dense_schedule.cuh"
#include "scale_loads.cuh"
#include "tile_loads.cuh"

namespace neve::gemm {

template <class Tile>
class Producer {
 public:
  __device__ Producer(const Problem& p, typename Tile::Shared& shared, int warp)
      : p_(p), shared_(shared), warp_(warp), stages_(shared.stage_barriers), terms_(shared.terms_barriers) {}

  // How many warps fill each stage. On Hopper the first drives TMA, and the second copies scales.
  static constexpr int kFillingWarps = NEVE_HOPPER ? 1 + (kScaleSpan > 0) : Tile::kProducerWarps;

  __device__ void run() {
    if (NEVE_HOPPER && warp_ == 0 && lane() < 2) prefetch_tensormap(lane() ? p_.x.map : p_.w.map);
    p_.schedule.template for_each<Tile>([&](const Work& work) {
      if (NEVE_HOPPER && warp_ == 0) request_stages(work);
      else if (warp_ < kFillingWarps) copy_stages(work);
      else await_previous_kernel();
      if (warp_ == Tile::kProducerWarps - 1) load_terms(work);
    });
    // No sooner, or its blocks would crowd onto the SMs that happen to be free.
    if (warp_ == 0) admit_next_kernel();
    cp_async_wait_all();
  }

 private:
  static constexpr int kRowBits = Tile::kSwapped ? kWeightBits : kXBits;

  // What a block fetches of one side of its tile.
  template <class Slabs, int kBits>
  struct Share {
    Boxes<Slabs, kBits> boxes;
    int offset, blocks;

    __device__ void request(const Slabs& tile, int k, uint64_t& barrier, CachePolicy policy) const {
      boxes.request(tile.address(0, 0) + offset, k, barrier, blocks, policy);
    }
  };

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ const Operand& rows() const { return Tile::kSwapped ? p_.w : p_.x; }
  __device__ const Operand& columns() const { return Tile::kSwapped ? p_.x : p_.w; }
  __device__ static Span row_span(const Work& work) { return Tile::kSwapped ? work.features : work.tokens; }
  __device__ static Span column_span(const Work& work) { return Tile::kSwapped ? work.tokens : work.features; }

  // The first stages are fetched into L2 while the kernel before still runs. L2 is coherent, so it does no harm if
  // that kernel writes them. More than two hold TMA up.
  __device__ int end_of_prefetch(const Work& work) const {
    return NEVE_HOPPER && Tile::kSwapped ? min(work.end_k, work.first_k + 2 * Tile::kDepth) : 0;
  }

  __device__ void request_stages(const Work& work) {
    if constexpr (NEVE_HOPPER) {
      auto of_rows =
          share_of<typename Tile::RowTile, kRowBits>(rows(), row_span(work), Tile::kRows, p_.schedule.row_sharers());
      if constexpr (Tile::kSwapped) of_rows.offset = of_rows.blocks = 0;  // As they are, but now the compiler knows.
      const CachePolicy row_policy = createpolicy(Tile::kSwapped && p_.reads_weights_once);
      for (int k = work.first_k; k < end_of_prefetch(work); k += Tile::kDepth) {
        if (elect_sync()) of_rows.boxes.prefetch(k, row_policy);
      }
      const auto of_columns = share_of<typename Tile::ColumnTile, kXBits>(columns(), column_span(work), Tile::kColumns,
                                                                          p_.schedule.column_sharers());
      await_previous_kernel();
      for (int k = work.first_k; k < work.end_k; k += Tile::kDepth) {
        const typename Tile::Stage& stage = shared_.stages[stages_.stage()];
        stages_.await_empty();
        if (elect_sync()) {
          of_rows.request(stage.rows, k, stages_.full_barrier(), row_policy);
          of_columns.request(stage.columns, k, stages_.full_barrier(), createpolicy(false));
        }
        stages_.commit_bytes(p_.stage_bytes);
      }
    }
  }

  __device__ void copy_stages(const Work& work) {
    constexpr int kThreads = NEVE_HOPPER ? 32 : 32 * kFillingWarps;
    constexpr int kScaledColumns = kScaleSpan && kPromotes ? Tile::kColumns : 0;
    using OfColumns = std::conditional_t<Tile::kSwapped, RowScales<kScaledColumns, kThreads>,
                                         RunScales<kScaledColumns / Tile::kColumnsPerScale, Tile::kColumnsPerScale>>;
    const RowScales<kScaleSpan ? Tile::kRows : 0, kThreads> of_rows(rows().block_scales, row_span(work));
    OfColumns of_columns(columns().block_scales, column_span(work));
    if constexpr (Tile::kSwapped && kScaleSpan > 0) {
      for (int k = work.first_k; k < end_of_prefetch(work); k += kScaleSpan)
        of_rows.prefetch(k), of_columns.prefetch(k);
    }
    await_previous_kernel();
#pragma unroll 1
    for (int k = work.first_k; k < work.end_k; k += Tile::kDepth) {
      if constexpr (!Tile::kSwapped) of_columns.look_ahead(k, work.end_k);
      stages_.await_empty();
      if constexpr (!NEVE_HOPPER) {
        typename Tile::Stage& stage = shared_.stages[stages_.stage()];
        copy_rows<Tile::kRows>(stage.rows, 0, rows().bytes, row_span(work), k, kRowBits);
        copy_rows<Tile::kColumns>(stage.columns, 0, columns().bytes, column_span(work), k, kXBits);
      }
      typename Tile::StageScales& scales = shared_.scales[stages_.stage()];
      of_rows.copy(scales.rows, 0, k, work.end_k, stages_.full_barrier());
      of_columns.copy(scales.columns, 0, k, work.end_k, stages_.full_barrier());
      stages_.commit_copies();
    }
  }

  // Of a side that two blocks share, each fetches half, for both.
  template <class Slabs, int kBits>
  __device__ Share<Slabs, kBits> share_of(const Operand& operand, Span span, int rows, int sharers) const {
    const int rank = p_.schedule.rank(), skipped = rank & sharers ? rows / 2 : 0;
    // TMA is slow to fill a box with zeros, so one that lies past the end takes any rows.
    return {{operand, span.matrix, skipped < span.count ? span.first + skipped : 0},
            uniform(skipped * 128),
            uniform(sharers ? 1 << rank | 1 << (rank ^ sharers) : 0)};
  }

  __device__ void load_terms(const Work& work) {
    const float common = p_.common_scale(work.features.matrix);
    // With K split between kernels, the bias must be added once.
    const bool biased = NEVE_HOPPER || p_.schedule.split() == 0;
    typename Tile::Terms& terms = shared_.terms;
    terms_.await_empty();
#pragma unroll 2
    for (int i = lane(); i < max(work.tokens.count, work.features.count); i += 32) {
      const bool has_token = i < work.tokens.count, has_feature = i < work.features.count;
      const float token_scale = has_token ? p_.x.row_scale(work.tokens.matrix, work.tokens.first + i) : 0;
      const float feature_scale = has_feature ? p_.feature_scale(work.features.matrix, work.features.first + i) : 1;
      const float bias = has_feature && biased ? p_.bias.at(work.features.matrix, work.features.first + i) : 0;
      if (has_token) terms.token_scales[i] = token_scale * common;
      if (has_feature) terms.feature_scales[i] = feature_scale, terms.biases[i] = bias;
    }
    terms_.commit();
  }

  const Problem& p_;
  typename Tile::Shared& shared_;
  const int warp_;
  Ring<Tile::kStages> stages_;
  Ring<1> terms_;
};

}  // namespace neve::gemm

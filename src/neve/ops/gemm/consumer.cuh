// The GEMMs' mainloop over K. A stage either accumulates straight into the totals, or is scaled first (promotion).
#pragma once

#include <neve/ptx/registers.cuh>
#include <neve/ptx/tma.cuh>

#include "operands.cuh"
#include "widen.cuh"

namespace neve::gemm {

template <class Tile>
class Consumer {
 public:
  using Totals = typename Tile::Totals;

  // `rank` is the block's in its cluster, where it has so many `partners` that fill its stages too: 0, 1 or 3.
  // `fences` is for stages that wgmma reads and cp.async has filled.
  __device__ Consumer(const Operands& p, typename Tile::Shared& shared, int warp, int rank, int partners,
                      bool fences = false)
      : p_(p), shared_(shared), row_(16 * warp), fences_(fences), stages_(shared.stage_barriers), held_(stages_) {
    // `forget` keeps the compiler from working these out again in each stage, between the products.
    lane_ = threadIdx.x % 32;
    forget(lane_);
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
      if (tier::kWgmma && Tile::kGrouped && fences_) fence_proxy_async();
      if constexpr (kPromotes) promote_stage<kFragments>(totals, k + Tile::kDepth < work.end_k);
      else accumulate_stage<kFragments>(totals, k > work.first_k);
    }
    if constexpr (kRunsOn) finish_stage<kFragments>(totals);
  }

 private:
  static constexpr int kSlabs = Tile::ColumnTile::kSlabs, kParts = Tile::kParts;
  // Whether a stage's last products run on into the next stage, which hides that stage's wait and fence.
  static constexpr bool kRunsOn = tier::kWgmma && Tile::kGrouped && Tile::kTokens > 32 && !kWidens && !kPromotes;
  static_assert(kParts <= 2 && (!kScaleSpan || Tile::kDepth % kBlock == 0), "a stage must hold whole blocks of scales");
  using Rows = std::conditional_t<kWidens, RegisterRows, PlainRows>;

  __device__ void release() {
    Ring<Tile::kStages>& ring = kRunsOn ? held_ : stages_;
    if constexpr (tier::kClusters) ring.release_at(empty_);
    else ring.release();
  }

  template <int kFragments>
  __device__ static auto& used(Total (&part)[Tile::kPartColumns / 8][4]) {
    return reinterpret_cast<Total(&)[kFragments][4]>(part);
  }

  template <int kFragments>
  __device__ void accumulate_stage(Totals& totals, bool follows) {
    const int stage = stages_.stage();
    Rows rows[2];  // One is widened while the other is multiplied.
    NarrowRows<Tile> narrow[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if constexpr (kWidens)
        narrow[part].read(shared_.stages[stage].rows, shared_.scales[stage], row_ + part * Tile::kRowStep, p_.packed);
      if constexpr (!kRunsOn) pin(used<kFragments>(totals[part]));
    }
#pragma unroll
    for (int i = 0; i < kSlabs * kParts; ++i) {
      const int slab = i / kParts, part = i % kParts, row = row_ + part * Tile::kRowStep;
      if constexpr (kWidens) {
        if (i >= 2) await_products<1>();
        narrow[part].widen(rows[i % 2], slab);
      } else {
        take_rows<Tile>(rows[i % 2], shared_.stages, stage, row, slab);
      }
      start_product<Tile>(used<kFragments>(totals[part]), rows[i % 2], shared_.stages, stage, part * Tile::kColumnStep,
                          slab, true);
      if (kRunsOn && i == 0) {
        await_products<1>();
        if (follows) release();
      }
    }
    if constexpr (kRunsOn) stages_.advance();
    else finish_stage<kFragments>(totals);
  }

  template <int kFragments>
  __device__ void finish_stage(Totals& totals) {
    await_products<0>();
#pragma unroll
    for (int part = 0; part < kParts; ++part) pin(used<kFragments>(totals[part]));
    release();
  }

  // While one warpgroup scales, the other has the tensor cores.
  template <int kFragments>
  __device__ void promote_stage(Totals& totals, bool more) {
    const int stage = stages_.stage();
    const typename Tile::StageScales& scales = shared_.scales[stage];
    const int g = lane_ / 4, q = lane_ % 4;
    // The scales are read first, or the compiler would put their loads between the products.
    constexpr int kRuns = kScaleSpan && !Tile::kSwapped ? Tile::kPartColumns / Tile::kColumnsPerScale : 1;
    float row_scales[kSlabs * kParts][2][kRuns];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs * kParts; ++i) {
      const int slab = i / 2 / kParts, part = i / 2 % kParts, row = row_ + part * Tile::kRowStep + g + i % 2 * 8;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        float& scale = row_scales[i / 2][i % 2][run] = kScaleSpan ? __uint_as_float(scales.rows[slab][row]) : 1;
        if (kScaleSpan && !Tile::kSwapped) scale *= __uint_as_float(scales.columns[slab][part * kRuns + run]);
      }
    }
    Rows rows;
#pragma unroll
    for (int i = 0; i < kSlabs * kParts; ++i) {
      const int slab = i / kParts, part = i % kParts, row = row_ + part * Tile::kRowStep;
      const bool last = i + 1 == kSlabs * kParts;
      Partial sums[kFragments][4];
      if (part == 0 || Tile::kSwapped) take_rows<Tile>(rows, shared_.stages, stage, row, slab);
      start_product<Tile>(sums, rows, shared_.stages, stage, part * Tile::kColumnStep, slab, false);

      // Where each column has a scale, the factors are found while the product runs.
      float factors[kFragments][4];
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        Vector<float, 2> of_columns{1, 1};
        if constexpr (Tile::kSwapped && kScaleSpan > 0)
          of_columns = load<2>(reinterpret_cast<const float*>(scales.columns[slab]) + 8 * j + 2 * q);
#pragma unroll
        for (int e = 0; e < 4; ++e) factors[j][e] = row_scales[i][e / 2][j * kRuns / kFragments] * of_columns[e % 2];
      }
      if constexpr (Tile::kSwapped && kScaleSpan > 0) pin(factors);
      // A release does not wait for loads, and TMA would overtake those that queue behind another block's.
      if (tier::kTma && kScaleSpan > 0 && last) fence_proxy_async();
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
  const bool fences_;
  int lane_;
  int empty_;  // The barriers that this lane releases stages at: its block's, a partner's, or none.
  bool next_is_full_ = false;
  Ring<Tile::kStages> stages_, held_;
};

}  // namespace neve::gemm

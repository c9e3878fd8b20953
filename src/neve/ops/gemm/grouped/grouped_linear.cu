// The grouped GEMM: segments of x's rows, each with a weight of its own. The rows may be gathered, and the epilogue may
// scatter the results, add them to what is there, or gate them (SwiGLU). So it is also both GEMMs of MoE and of LoRA.
//
// Segments of up to about 250 rows are bound by reading their weights, and longer ones by the tensor cores.
//
// It is the pipeline of linear.cu. Most tiles are swapped, as a segment may have a single row; long segments of 8 bits
// take an unswapped one. Blocks are persistent, and K is never split, so a row's bits do not depend on the others.
#include "../consumer.cuh"
#include "output_swapped.cuh"
#include "output_unswapped.cuh"
#include "producer.cuh"

namespace neve::gemm {

// Calls `visit` with the first of these widths that holds so many tokens, or with the last.
template <int kWidth, int... kWider, class Visit>
__device__ inline void with_narrowest(int tokens, Visit visit) {
  if constexpr (sizeof...(kWider) > 0) {
    if (tokens > kWidth) return with_narrowest<kWider...>(tokens, visit);
  }
  visit(std::integral_constant<int, kWidth>());
}

// A short segment, or the rest of a long one, takes a narrower product.
template <int kTokens, class Visit>
__device__ inline void with_width(int tokens, Visit visit) {
  constexpr int kNarrow = kWeightBits == 4 ? 64 : 48;
  if constexpr (kTokens > 96) with_narrowest<kNarrow, 96, kTokens>(tokens, visit);
  else if constexpr (kTokens > 64) with_narrowest<kNarrow, kTokens>(tokens, visit);
  else if constexpr (kTokens > 32 && tier::kWgmma && kWeightBits < 16) with_narrowest<32, kTokens>(tokens, visit);
  else with_narrowest<kTokens>(tokens, visit);
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident)
    grouped_kernel(const __grid_constant__ GroupedProblem p) {
  typename Tile::Shared& shared = shared_memory<Tile>();
  const int warp = uniform(threadIdx.x / 32);
  shared.stage_barriers.init(GroupedProducer<Tile>::filling_warps(p), Tile::kConsumerWarps << p.paired);
  shared.extras.factor_barriers.init(1, Tile::kConsumerWarps);
  shared.extras.work_barriers.init(1, Tile::kThreads / 32 - 1);
  preset_scales<Tile>(p, shared);
  __syncthreads();
  if (tier::kClusters && p.paired) {
    fence_mbarrier_init();
    cluster_sync();
  }

  if (warp >= Tile::kConsumerWarps) {
    if constexpr (Tile::kMovesRegisters) setmaxnreg_dec<kProducerRegisters>();
    GroupedProducer<Tile>(p, shared).run(warp - Tile::kConsumerWarps);
  } else {
    if constexpr (Tile::kMovesRegisters) setmaxnreg_inc<kConsumerRegisters>();
    Consumer<Tile> consumer(p, shared, warp, blockIdx.x & p.paired, p.paired);
    Ring ring(shared.extras.factor_barriers);
    for_each_handed_work(shared.extras, [&](const Work& work) {
      const int tokens = uniform(work.tokens.count);
      const typename Tile::Factors& factors = shared.extras.factors[uniform(ring.stage())];
      if constexpr (Tile::kSwapped) {
        with_width<Tile::kTokens>(tokens, [&](auto width) {
          typename Tile::Totals totals = {};
          consumer.template multiply<width.value>(totals, work);
          ring.await_full();
          SwappedOutput<Tile, width.value>(p, shared, factors, warp).write(totals);
        });
      } else {
        typename Tile::Totals totals = {};
        if (warp / 4 * kGroupRows < tokens) consumer.multiply(totals, work);
        else consumer.skip(work);
        ring.await_full();
        UnswappedOutput<Tile>(p, shared, factors, warp).write(totals);
      }
      ring.release();
    });
    // The other block still releases stages here.
    if (tier::kClusters && p.paired) cluster_sync();
  }
}

template <class Visit>
void for_each_tile(Visit visit_any) {
  const auto visit = if_it_fits(visit_any);
  visit(GroupedTile<true, 128, 16>());
#if NEVE_WGMMA
  visit(GroupedTile<true, 64, 8, 2 * kBlock, kWeightBits == 4 ? 3 : 2>());
  if constexpr (kWeightBits == 4) {
    visit(GroupedTile<true, 64, 8, 4 * kBlock>());
    visit(GroupedTile<true, 128, 8>());
  }
  visit(GroupedTile<true, kWeightBits == 4 ? 256 : 128, 32>());
  visit(GroupedTile<true, 256, kWeightBits == 4 ? 48 : 64>());
  visit(GroupedTile<true, 256, most_tokens()>());
  if constexpr (kXBits == 8 && !kWidens) visit(GroupedTile<false, 256, 128>());
#else
  visit(GroupedTile<true, 128, 32>());
  visit(GroupedTile<true, 128, 64>());
#endif
}

// With `slots_per_token`, row i of the segments is row order[i] / slots_per_token of x. A limit of 0 is none.
// `awaits_only_x` promises that the segments and the weights were final before the previous kernel admitted this one.
void grouped_linear(Tensor x, Tensor x_scale, Tensor x_global_scale, Tensor w, Tensor w_scale, Tensor w_global_scale,
                    Tensor bias, Tensor offsets, Tensor lens, Tensor weight_ids, Tensor order, Tensor out,
                    int64_t x_block_rows, int64_t x_block_columns, int64_t w_block_rows, int64_t w_block_columns,
                    bool swizzled, bool packed, int64_t slots_per_token, bool scatters, bool accumulates, bool clears,
                    int64_t gating, int64_t activation, double limit, double factor, int64_t tile_features,
                    int64_t tile_tokens, int64_t tile_depth, bool swap_ab, int64_t half_rows, bool paired,
                    int64_t blocks, bool awaits_only_x) {
  if (!out) return;
  const int rows = (slots_per_token ? out : x).size(0), features = w.size(1);
  const bool gated = static_cast<Gating>(gating) != Gating::kNone;
  const Launcher launcher(out);
  bool found = false;
  for_each_tile([&]<class Tile>(Tile) {
    if (Tile::kFeatures != tile_features || Tile::kTokens != tile_tokens || Tile::kDepth != tile_depth ||
        Tile::kSwapped != swap_ab)
      return;
    found = true;
    expect_at_least("the room in a tile's half", Tile::kHalf, half_rows);
    GroupedProblem p{{Operand(x, x_scale, x_global_scale, x_block_rows, x_block_columns, false),
                      Operand(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled), FloatTable(bias, 0),
                      Output(out), packed}};
    p.segments = {Indices(offsets), Indices(lens), Indices(weight_ids), offsets ? int(offsets.size(0)) - 1 : rows, rows,
                  int(w.size(0))};
    p.sources = {order.data<const int>(), Divisor(std::max<int64_t>(slots_per_token, 1)), slots_per_token != 0};
    p.scatters = scatters;
    p.accumulates = accumulates;
    p.clears = clears;
    p.in_whole_runs = out.rows_aligned(16);
    p.gating = static_cast<Gating>(gating);
    p.activation = static_cast<Activation>(activation);
    p.limit = limit == 0 ? kInfinity : limit;
    p.factor = factor;
    p.depth = x.size(1);
    p.features = features;
    p.half_rows = half_rows;
    p.paired = paired;
    p.fills_lines = p.w.fills_lines(Tile::kWeightRunBytes);
    p.feature_tiles = ceil_div<int>(features >> gated, half_rows << !gated);
    // With a few tokens, the weights of a layer's second GEMM so arrive while its first still runs.
    p.starts_early = awaits_only_x && tier::kTma && Tile::kTokens <= 16;
    p.copies_x = p.sources.gathers || p.starts_early || !tier::kTma;
    if (p.copies_x)
      expect_at_least("the limit on x's extent", kMostCopiedBytes, (x.size(0) - 1) * p.x.bytes.strides[1]);
    WeightLoads<Tile>::describe(p, x, w);
    launcher.launch_clusters<grouped_kernel<Tile>, sizeof(typename Tile::Shared)>(blocks, 1 + paired, Tile::kThreads,
                                                                                  p);
  });
  if (!found) fail_for_tile("does not exist", tile_features, tile_tokens);
}

void list_facts(Facts& facts) {
  for_each_tile([&]<class Tile>(Tile) { list_tile<Tile>(facts, 1); });
}

}  // namespace neve::gemm

NEVE_EXPORT(grouped_linear, neve::gemm::grouped_linear)
NEVE_EXPORT_FACTS(neve::gemm::list_facts)

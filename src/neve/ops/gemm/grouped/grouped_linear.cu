// The grouped GEMM: segments of x's rows, each with a weight of its own. The rows may be gathered, and the epilogue may
// scatter the results, add them to what is there, or gate them (SwiGLU). So it is also both GEMMs of MoE and of LoRA.
//
// Segments of up to about 250 rows are bound by reading their weights, and longer ones by the tensor cores.
//
// It is the pipeline of linear.cu with swapped tiles, as a segment may have a single row. Blocks are persistent,
// and K is never split, so a row's bits do not depend on the others. A tile has two parts, so that a gate and its `up`
// meet in one block.
#include "../consumer.cuh"
#include "output.cuh"
#include "producer.cuh"

namespace neve::gemm {

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident)
    grouped_kernel(const __grid_constant__ GroupedProblem p) {
  typename Tile::Shared& shared = shared_memory<Tile>();
  const int warp = uniform(threadIdx.x / 32);
  shared.stage_barriers.init(GroupedProducer<Tile>::filling_warps(p), Tile::kConsumerWarps << p.paired);
  shared.factor_barriers.init(1, Tile::kConsumerWarps);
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
    Consumer<Tile> consumer(p, shared, warp, blockIdx.x & p.paired, p.paired, p.sources.gathers);
    Ring factors(shared.factor_barriers);
    for_each_handed_work(shared.extras, [&](const Work& work) {
      typename Tile::Totals totals = {};
      // A short segment, or the rest of a long one, takes a narrower product.
      const int tokens = uniform(work.tokens.count);
      constexpr int kNarrow = Tile::kTokens > 64 ? 48 : 0, kMiddle = Tile::kTokens > 96 ? 96 : 0;
      if (kNarrow && tokens <= kNarrow) consumer.template multiply<kNarrow>(totals, work);
      else if (kMiddle && tokens <= kMiddle) consumer.template multiply<kMiddle>(totals, work);
      else consumer.multiply(totals, work);
      factors.await_full();
      GroupedOutput<Tile>(p, shared, work, warp).write(totals);
      factors.release();
    });
    // The other block still releases stages here.
    if (tier::kClusters && p.paired) cluster_sync();
  }
}

template <class Visit>
void for_each_tile(Visit visit) {
  visit(GroupedTile<128, 16>());
  visit(GroupedTile<128, 32>());
#if NEVE_WGMMA
  visit(GroupedTile<256, 64>());
  visit(GroupedTile<256, most_tokens()>());
#else
  visit(GroupedTile<128, 64>());
#endif
}

// With `slots_per_token`, row i of the segments is row order[i] / slots_per_token of x. A limit of 0 is none.
void grouped_linear(Tensor x, Tensor x_scale, Tensor x_global_scale, Tensor w, Tensor w_scale, Tensor w_global_scale,
                    Tensor bias, Tensor offsets, Tensor lens, Tensor weight_ids, Tensor order, Tensor out,
                    int64_t x_block_rows, int64_t x_block_columns, int64_t w_block_rows, int64_t w_block_columns,
                    bool swizzled, bool packed, int64_t slots_per_token, bool scatters, bool accumulates, bool clears,
                    int64_t gating, int64_t activation, double limit, double factor, int64_t tile_features,
                    int64_t tile_tokens, int64_t part_rows, bool paired, int64_t blocks) {
  if (!out) return;
  const int rows = (slots_per_token ? out : x).size(0), features = w.size(1);
  const bool gated = static_cast<Gating>(gating) != Gating::kNone;
  const Launcher launcher(out);
  bool found = false;
  for_each_tile([&]<class Tile>(Tile) {
    if (Tile::kFeatures != tile_features || Tile::kTokens != tile_tokens) return;
    found = true;
    expect_at_least("the room in a tile's part", Tile::kPartRows, part_rows);
    GroupedProblem p{{Operand(x, x_scale, x_global_scale, x_block_rows, x_block_columns, false),
                      Operand(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled), PerHead(bias, 0),
                      Output(out), packed}};
    p.segments = {Indices(offsets), Indices(lens), Indices(weight_ids), offsets ? int(offsets.size(0)) - 1 : rows, rows,
                  int(w.size(0))};
    p.sources = {Indices(order), Divisor(std::max<int64_t>(slots_per_token, 1)), slots_per_token != 0};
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
    p.part_rows = part_rows;
    p.paired = paired;
    p.feature_tiles = ceil_div<int>(features >> gated, part_rows << !gated);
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

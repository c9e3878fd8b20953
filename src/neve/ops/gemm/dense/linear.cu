// The dense GEMM: out = x w^T + bias, for x [tokens, K] and w [features, K], or for a batch of such. Either may be
// quantised (W8A8, W8A16, W4A16). Tokens are a GEMM's M, and features its N.
//
// Few tokens are bound by reading w, and from about 300 (8-bit) or 100 (4-bit) by the tensor cores.
//
// Producer warps fill a ring of stages (producer.cuh), and one or two warpgroups of consumers multiply them
// (consumer.cuh). Dequantising (widen.cuh), the scales (scale_loads.cuh), the tier's tensor cores (product.cuh), the
// order of the tiles (schedule.cuh) and the epilogue (output.cuh) each have a file. There are two kinds of tile:
//
// With A and B swapped, the weights are the A operand. They fill its 64 rows even for one token, and only A can come
// from registers, where narrow weights are dequantised. A block makes one tile. Up to eight blocks split K, and add
// their sums in the order of K.
//
// Unswapped, the tokens are A. That is for many tokens of 8 bits on wgmma: a thread then has two token scales and not
// 32. Blocks are persistent, and store one tile while they multiply the next. Five widths help to fill the last wave.
#include "../consumer.cuh"
#include "output.cuh"
#include "tile.cuh"
#if NEVE_TMA
#include "loads_tma.cuh"
#else
#include "loads_cp_async.cuh"
#endif

namespace neve::gemm {

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident) linear_kernel(const __grid_constant__ Problem p) {
  typename Tile::Shared& shared = shared_memory<Tile>();
  const int warp = uniform(threadIdx.x / 32);
  shared.stage_barriers.init(kFillingWarps<Tile>, Tile::kConsumerWarps * p.schedule.patch());
  shared.factor_barriers.init(1, Tile::kConsumerWarps);
  preset_scales<Tile>(p, shared);
  __syncthreads();
  if (tier::kClusters && p.schedule.patch() > 1) {
    fence_mbarrier_init();
    cluster_sync();
  }

  if (warp >= Tile::kConsumerWarps) {
    if constexpr (Tile::kMovesRegisters) setmaxnreg_dec<kProducerRegisters>();
    produce<Tile>(p, shared, warp - Tile::kConsumerWarps);
  } else {
    if constexpr (Tile::kMovesRegisters) setmaxnreg_inc<kConsumerRegisters>();
    Consumer<Tile> consumer(p, shared, warp, p.schedule.rank(), p.schedule.patch() - 1);
    Ring factors(shared.factor_barriers);
    p.schedule.for_each<Tile>([&](const Work& work) {
      typename Tile::Totals totals = {};
      consumer.multiply(totals, work);
      factors.await_full();
      if constexpr (Tile::kSwapped) write_swapped<Tile>(p, shared, work, warp, totals);
      else {
        write_unswapped<Tile>(p, shared, work, warp, totals);
        factors.release();
      }
    });
    // Shared memory must outlive its readers: TMA, and the cluster's other blocks.
    if constexpr (!Tile::kSwapped) Tile::WarpStoreBuffer::await_sent();
    if (tier::kClusters && p.schedule.team() > 1) cluster_sync();
  }
}

template <class Visit>
void for_each_tile(Visit visit) {
  visit(Swapped<64, 16>());
  visit(Swapped<128, 16>());
  visit(Swapped<128, 32>());
  visit(Swapped<64, 64>());
  visit(Swapped<128, 64>());
#if NEVE_WGMMA
  if constexpr (!kPromotes || !kScaleSpan) visit(Swapped<128, 96>());
  visit(Swapped<128, 128>());
  if constexpr (kXBits == 8) {
    visit(Unswapped<96>());
    visit(Unswapped<128>());
    visit(Unswapped<160>());
    visit(Unswapped<192>());
    visit(Unswapped<256>());
  }
  if constexpr (kWidens) {
    visit(Swapped<128, 160>());
    visit(Swapped<128, 192>());
    visit(Swapped<128, 256>());
  }
#else
  if constexpr (kXBits == 8 && !kPromotes) visit(Swapped<128, 128>());
#endif
}

// The tile is named by its sizes. A block is given `block_features` of its features.
void linear(Tensor x, Tensor x_scale, Tensor x_global_scale, Tensor w, Tensor w_scale, Tensor w_global_scale,
            Tensor bias, Tensor out, Tensor partials, int64_t x_block_rows, int64_t x_block_columns,
            int64_t w_block_rows, int64_t w_block_columns, bool swizzled, bool packed, int64_t tile_features,
            int64_t tile_tokens, bool swap_ab, int64_t block_features, int64_t splits, bool shares_columns,
            bool shares_rows, int64_t most_blocks) {
  if (!out) return;
  const Schedule::Shape shape{size_from_end(out, 2), size_from_end(out, 1), size_from_end(out, 0), size_from_end(x, 0)};
  const Operands operands{Operand(x, x_scale, x_global_scale, x_block_rows, x_block_columns, false),
                          Operand(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled),
                          PerHead(bias, 0), Output(partials ? partials : out), packed};
  const Launcher launcher(out);
  bool found = false;
  for_each_tile([&]<class Tile>(Tile tile) {
    if (Tile::kFeatures != tile_features || Tile::kTokens != tile_tokens || Tile::kSwapped != swap_ab) return;
    found = true;
    if (block_features > Tile::kFeatures || splits > Tile::kMostSplits || (Tile::kSwapped && shares_rows)) {
      fail_for_tile("cannot be split or shared like this", tile_features, tile_tokens);
    }
    Problem p{operands, Schedule(tile, shape, block_features, splits, shares_columns, shares_rows),
              Tile::kSwapped && shape.tokens <= Tile::kTokens};
    describe_loads<Tile>(p, x, w, block_features);
    if constexpr (!Tile::kSwapped) {
      p.schedule.limit_blocks(most_blocks);
      p.out_map =
          slab_map(out.data(), {shape.features, shape.tokens, shape.matrices, 1},
                   {stride_from_end(out, 1), stride_from_end(out, 2), 0}, 16, Tile::WarpStoreBuffer::Slab::kWidth);
    }
    launcher.launch_clusters<linear_kernel<Tile>, sizeof(typename Tile::Shared)>(
        p.schedule.blocks(), tier::kClusters ? p.schedule.team() : 1, Tile::kThreads, p);
  });
  if (!found) fail_for_tile("does not exist", tile_features, tile_tokens);
#if !NEVE_CLUSTERS
  if (splits == 1) return;
  const int64_t quads = partials.size(2) / 4, rows = shape.matrices * shape.tokens;
  launcher.launch<add_splits_kernel>(ceil_div<int64_t>(rows * quads, kAddingThreads), kAddingThreads,
                                     Rows<const float, 2>(partials), Output(out), static_cast<int>(splits),
                                     Divisor(quads), Divisor(shape.tokens), static_cast<int>(rows));
#endif
}

void list_facts(Facts& facts) {
  for_each_tile([&]<class Tile>(Tile) { list_tile<Tile>(facts, Tile::kMostSplits); });
}

}  // namespace neve::gemm

NEVE_EXPORT(linear, neve::gemm::linear)
NEVE_EXPORT_FACTS(neve::gemm::list_facts)

// The dense GEMM: out = x w^T + bias, for x [tokens, K] and w [features, K], or for a batch of such. Either may be
// quantised (W8A8, W8A16, W4A16, W4A8). Tokens are a GEMM's M, and features its N.
//
// Few tokens are bound by reading w, and from about 300 (8-bit) or 100 (4-bit) by the tensor cores.
//
// Producer warps fill a ring of stages (producer.cuh), and one or two warpgroups of consumers multiply them
// (consumer.cuh). Dequantising (narrow_block.cuh), the scales (scale_loads.cuh), the tier's tensor cores (product.cuh),
// the order of the tiles (schedule.cuh) and the epilogue (output.cuh) each have a file. There are two kinds of tile:
//
// With A and B swapped, the weights are the A operand. They fill its 64 rows even for one token, and only A can come
// from registers, where narrow weights are dequantised. K may be shared out among blocks, whose sums are added in the
// order of K.
//
// Unswapped, the tokens are A. That is for many tokens of 8 bits on wgmma: a thread then has two token scales and not
// 32. Blocks store one tile while they multiply the next. Five widths help to fill the last wave.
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
    p.schedule.for_each<Tile>([&](const Work& along_k, int) {
      typename Tile::Totals totals = {};
      consumer.multiply(totals, along_k);
      factors.await_full();
      const Work work = shared.finished_work;
      if constexpr (!Tile::kSwapped) write_unswapped<Tile>(p, shared, work, warp, totals);
      else if (Tile::kMostSplits == 1 || p.schedule.splits() == 1)
        write_swapped<Tile>(p, shared.factors, work, shared.finished_piece, warp, totals);
      else if constexpr (Tile::kMostSplits > 1) write_split<Tile>(p, shared, work, warp, totals);
      factors.release();
    });
    // Shared memory must outlive its readers: TMA, and the cluster's other blocks.
    if constexpr (!Tile::kSwapped) Tile::WarpStoreBuffer::await_sent();
    if (tier::kClusters && p.schedule.team() > 1) cluster_sync();
  }
}

template <class Visit>
void for_each_tile(Visit visit_any) {
  const auto visit = if_it_fits(visit_any);
  visit(Swapped<64, 16>());
  visit(Swapped<128, 32>());
  visit(Swapped<64, 64>());
  visit(Swapped<128, 64>());
#if NEVE_WGMMA
  if constexpr (!kPromotes || !kScaleSpan || kWidens) visit(Swapped<128, 96>());
  visit(Swapped<128, 128>());
  if constexpr (kXBits == 8 && !kWidens) {
    visit(Unswapped<96>());
    visit(Unswapped<128>());
    visit(Unswapped<160>());
    visit(Unswapped<192>());
    visit(Unswapped<256>());
  }
  if constexpr (kWidens) visit(Swapped<128, 160>());
  if constexpr (kWidens && !kPromotes) {
    visit(Swapped<128, 192>());
    visit(Swapped<128, 256>());
  }
  // With narrow weights it is the tokens that fill L2's bandwidth, and this tile fetches them half as often.
  if constexpr (kWeightBits == 4) visit(Swapped<256, 48>());
#else
  visit(Swapped<128, 16>());
  if constexpr (kXBits == 8 && !kPromotes) visit(Swapped<128, 128>());
  if constexpr (kWeightBits == 4 && kXBits == 16) visit(Swapped<128, 48>());
  // A warp has two parts, which share each read of the tokens. Those reads bound mma.sync.
  if constexpr (kWeightBits == 4 && kXBits == 16 && kScaleSpan >= 64 && !tier::kSmallShared) {
    visit(Swapped<256, 48>());
    // MXFP4's scales take more registers in float16, and this tile would spill on 8.0.
    if constexpr (!kWeightsAre<mxfp4> || !std::is_same_v<X, float16>) visit(Swapped<256, 64>());
  }
#endif
}

// The tile is named by its sizes. A block is given `block_features` of its features. `partials` is stream-K's scratch.
void linear(Tensor x, Tensor x_scale, Tensor x_global_scale, Tensor w, Tensor w_scale, Tensor w_global_scale,
            Tensor bias, Tensor out, Tensor partials, int64_t x_block_rows, int64_t x_block_columns,
            int64_t w_block_rows, int64_t w_block_columns, bool swizzled, bool packed, int64_t tile_features,
            int64_t tile_tokens, bool swap_ab, int64_t block_features, int64_t splits, int64_t pieces,
            bool shares_columns, bool shares_rows, int64_t most_blocks, bool accumulates) {
  if (!out) return;
  const Schedule::Shape shape{size_from_end(out, 2), size_from_end(out, 1), size_from_end(out, 0), size_from_end(x, 0)};
  const Schedule::Choice choice{block_features, splits, pieces, most_blocks, shares_columns, shares_rows};
  const Operands operands{Operand(x, x_scale, x_global_scale, x_block_rows, x_block_columns, false),
                          Operand(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled),
                          FloatTable(bias, 0), Output(out), packed};
  const Launcher launcher(out);
  bool found = false;
  for_each_tile([&]<class Tile>(Tile tile) {
    if (Tile::kFeatures != tile_features || Tile::kTokens != tile_tokens || Tile::kSwapped != swap_ab) return;
    found = true;
    if (block_features > Tile::kFeatures || splits > Tile::kMostSplits || (Tile::kSwapped ? shares_rows : pieces > 1)) {
      fail_for_tile("cannot be split or shared like this", tile_features, tile_tokens);
    }
    if (accumulates && !(Tile::kSwapped && operands.out.in_quads && operands.out.element_bytes == 2))
      fail_for_tile("cannot add to this result", tile_features, tile_tokens);
    Problem p{operands, Schedule(tile, shape, choice), partials.data<float4>(),
              Tile::kSwapped && shape.tokens <= Tile::kTokens && operands.w.fills_lines(Tile::kWeightRunBytes),
              accumulates};
    const int cut_tiles = p.schedule.cut_tiles();
    if (cut_tiles)
      expect_at_least("the room for pieces", partials.elements(),
                      (p.schedule.blocks() + cut_tiles) * tile_features * tile_tokens);
    describe_loads<Tile>(p, x, w, block_features);
    if constexpr (!Tile::kSwapped) {
      p.out_map =
          slab_map(out.data(), {shape.features, shape.tokens, shape.matrices, 1},
                   {stride_from_end(out, 1), stride_from_end(out, 2), 0}, 16, Tile::WarpStoreBuffer::Slab::kWidth);
    }
    launcher.launch_clusters<linear_kernel<Tile>, sizeof(typename Tile::Shared)>(p.schedule.blocks(), p.schedule.team(),
                                                                                 Tile::kThreads, p);
    if (!cut_tiles) return;
    const Divisor strips(tile_features / 16), fragments(tile_tokens / 8);
    launcher.launch<add_pieces_kernel>(cut_tiles * strips.value * fragments.value / kAddingWarps, 32 * kAddingWarps,
                                       p.schedule, p.pieces, p.out, strips, fragments, accumulates);
  });
  if (!found) fail_for_tile("does not exist", tile_features, tile_tokens);
}

void list_facts(Facts& facts) {
  for_each_tile([&]<class Tile>(Tile) { list_tile<Tile>(facts, Tile::kMostSplits); });
}

}  // namespace neve::gemm

NEVE_EXPORT(linear, neve::gemm::linear)
NEVE_EXPORT_FACTS(neve::gemm::list_facts)

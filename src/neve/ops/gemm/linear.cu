// out = x w^T + bias, for x [tokens, K] and w [features, K], either of which may be quantised, or for a batch of such.
//
// Few tokens are bound by reading w, and from about 300 (8-bit) or 100 (4-bit) by the tensor cores.
//
// Producer warps fill a ring of stages (dense_producer.cuh), and one or two groups of four consumer warps multiply them
// (consumer.cuh). The operands' formats (widen.cuh), their scales (scale_loads.cuh), the tier's tensor cores
// (product.cuh) and the order of the tiles (dense_schedule.cuh) are each a piece of their own. A tile has two stances:
//
// Swapped, features are the product's rows. They fill its 64 even for one token, and only rows can come from
// registers, where narrow weights are widened. A block makes one tile, and up to eight split K and add their sums in
// the order of K.
//
// Upright, tokens are the rows. That is for many tokens of 8 bits on Hopper: a thread then has two token scales and not
// 32. Blocks stay for many tiles, and write one while they multiply the next. Five widths help to fill the last wave.
#include "consumer.cuh"
#include "dense_output.cuh"
#include "dense_producer.cuh"
#include "dense_tile.cuh"

namespace neve::gemm {

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident) linear_kernel(const __grid_constant__ Problem p) {
  typename Tile::Shared& shared = shared_memory<Tile>();
  const int warp = uniform(threadIdx.x / 32);
  shared.stage_barriers.init(Producer<Tile>::kFillingWarps, Tile::kConsumerWarps * p.schedule.patch());
  shared.terms_barriers.init(1, Tile::kConsumerWarps);
  preset_scales<Tile>(p, shared);
  __syncthreads();
  if (NEVE_HOPPER && p.schedule.patch() > 1) fence_mbarrier_init(), cluster_sync();

  if (warp >= Tile::kConsumerWarps) {
    if constexpr (Tile::kMovesRegisters) setmaxnreg_dec<kProducerRegisters>();
    Producer<Tile>(p, shared, warp - Tile::kConsumerWarps).run();
  } else {
    if constexpr (Tile::kMovesRegisters) setmaxnreg_inc<kConsumerRegisters>();
    Consumer<Tile> consumer(p, shared, warp, p.schedule.rank(), p.schedule.patch() - 1);
    Ring terms(shared.terms_barriers);
    p.schedule.for_each<Tile>([&](const Work& work) {
      typename Tile::Totals totals = {};
      consumer.multiply(totals, work);
      terms.await_full();
      if constexpr (Tile::kSwapped) write_swapped<Tile>(p, shared, work, warp, totals);
      else write_upright<Tile>(p, shared, work, warp, totals), terms.release();
    });
    // Shared memory must outlive its readers: TMA, and the cluster's other blocks.
    if constexpr (!Tile::kSwapped) Tile::WarpOutbox::await_sent();
    if (NEVE_HOPPER && p.schedule.team() > 1) cluster_sync();
  }
}

// plan.py has the same list.
template <class Visit>
void for_each_tile(Visit visit) {
  visit(Swapped<64, 16>()), visit(Swapped<128, 16>()), visit(Swapped<128, 32>());
  visit(Swapped<64, 64>()), visit(Swapped<128, 64>());
#if NEVE_HOPPER
  if constexpr (!kPromotes || !kScaleSpan) visit(Swapped<128, 96>());
  visit(Swapped<128, 128>());
  if constexpr (kXBits == 8) {
    visit(Upright<96>()), visit(Upright<128>()), visit(Upright<160>()), visit(Upright<192>()), visit(Upright<256>());
  }
  if constexpr (kWidens) visit(Swapped<128, 160>()), visit(Swapped<128, 192>()), visit(Swapped<128, 256>());
#else
  if constexpr (kXBits == 8 && !kPromotes) visit(Swapped<128, 128>());
#endif
}

void linear(Tensor x, Tensor x_scale, Tensor x_global_scale, Tensor w, Tensor w_scale, Tensor w_global_scale,
            Tensor bias, Tensor out, Tensor partials, int64_t x_block_rows, int64_t x_block_columns,
            int64_t w_block_rows, int64_t w_block_columns, bool swizzled, bool packed, int64_t tile_index,
            int64_t tile_features, int64_t splits, bool shares_columns, bool shares_rows, int64_t most_blocks) {
  if (!out) return;
  const Schedule::Shape shape{size_from_end(out, 2), size_from_end(out, 1), size_from_end(out, 0), size_from_end(x, 0)};
  const Operands operands{Operand(x, x_scale, x_global_scale, x_block_rows, x_block_columns, false),
                          Operand(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled),
                          PerHead(bias, 0), Output(partials ? partials : out), packed};
  const Launcher launcher(out);
  for_each_tile([&]<class Tile>(Tile tile) {
    if (tile_index-- != 0) return;
    require(tile_features <= Tile::kFeatures && splits <= Tile::kMostSplits && !(Tile::kSwapped && shares_rows),
            "the tile cannot be used like this");
    Problem p{operands, Schedule(tile, shape, tile_features, splits, shares_columns, shares_rows),
              Tile::kSwapped && shape.tokens <= Tile::kTokens};
    if constexpr (NEVE_HOPPER) {
      // TMA is slow to fill a box with zeros. Rows that it leaves out give only results that are not written.
      const int tokens = std::min<int64_t>(shape.tokens, Tile::kTokens);
      const int rows = Tile::kSwapped ? tile_features : shares_rows ? Tile::kRows : tokens;
      const int columns = shares_columns || !Tile::kSwapped ? Tile::kColumns : tokens;
      (Tile::kSwapped ? p.w : p.x).describe_to_tma(Tile::kSwapped ? w : x, rows >> shares_rows, Tile::RowTile::kWidth);
      (Tile::kSwapped ? p.x : p.w).describe_to_tma(Tile::kSwapped ? x : w, columns >> shares_columns, kSlabColumns);
      p.stage_bytes = Tile::bytes_of(rows, columns);
    }
    if constexpr (!Tile::kSwapped) {
      p.schedule.limit_blocks(most_blocks);
      p.out_map = slab_map(out.data(), {shape.features, shape.tokens, shape.matrices, 1},
                           {stride_from_end(out, 1), stride_from_end(out, 2), 0}, 16, Tile::WarpOutbox::Slab::kWidth);
    }
    launcher.launch_clusters<linear_kernel<Tile>, sizeof(typename Tile::Shared)>(
        p.schedule.blocks(), NEVE_HOPPER ? p.schedule.team() : 1, Tile::kThreads, p);
  });
  require(tile_index < 0, "there is no such tile");
#if !NEVE_HOPPER
  if (splits == 1) return;
  const int64_t quads = partials.size(2) / 4, rows = shape.matrices * shape.tokens;
  launcher.launch<add_splits_kernel>(ceil_div<int64_t>(rows * quads, kAddingThreads), kAddingThreads,
                                     Rows<const float, 2>(partials), Output(out), static_cast<int>(splits),
                                     Divisor(quads), Divisor(shape.tokens), static_cast<int>(rows));
#endif
}

}  // namespace neve::gemm

NEVE_EXPORT(linear, neve::gemm::linear)

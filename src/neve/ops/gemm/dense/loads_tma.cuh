// The producer warps of `linear` with TMA: the first requests both operands, and the next one or two copy their
// scales. See producer.cuh.
#pragma once

#include "../tiers/loads_tma.cuh"
#include "producer.cuh"

namespace neve::gemm {

template <class Tile>
constexpr int kFillingWarps = kScaleSpan ? 2 + !Tile::kSwapped : 1;

// What a block fetches of one operand of its tile.
template <class Slabs, int kBits>
struct Share {
  Boxes<Slabs, kBits> boxes;
  int offset, blocks;

  __device__ void request(const Slabs& tile, int k, uint64_t& barrier, CachePolicy policy) const {
    boxes.request(tile.address(0, 0) + offset, k, barrier, blocks, policy);
  }
};

// Where two blocks share an operand, each fetches half of it for both.
template <class Slabs, int kBits>
__device__ inline Share<Slabs, kBits> share_of(const Problem& p, const Operand& operand, Span span, int rows,
                                               int sharers) {
  const int rank = p.schedule.rank(), skipped = rank & sharers ? rows / 2 : 0;
  // TMA is slow to fill a box with zeros, so a box that lies past the end takes the first rows instead.
  return {{operand, span.matrix, skipped < span.count ? span.first + skipped : 0},
          uniform(skipped * 128),
          uniform(sharers ? 1 << rank | 1 << (rank ^ sharers) : 0)};
}

template <class Tile>
__device__ inline void request_stages(Producer<Tile>& producer, const Work& work) {
  const Problem& p = producer.p;
  auto of_rows = share_of<typename Tile::RowTile, Producer<Tile>::kRowBits>(p, producer.rows(), producer.row_span(work),
                                                                            Tile::kRows, p.schedule.row_sharers());
  if constexpr (Tile::kSwapped) of_rows.offset = of_rows.blocks = 0;  // They are 0 already, and now the compiler knows.
  const CachePolicy row_policy = createpolicy(Tile::kSwapped && p.evicts_weights);
  for (int k = work.first_k; k < producer.end_of_prefetch(work); k += Tile::kDepth) {
    if (elect_sync()) of_rows.boxes.prefetch(k, row_policy);
  }
  const auto of_columns = share_of<typename Tile::ColumnTile, kXBits>(p, producer.columns(), producer.column_span(work),
                                                                      Tile::kColumns, p.schedule.column_sharers());
  await_previous_kernel();
  Ring<Tile::kStages>& stages = producer.stages;
  for (int k = work.first_k; k < work.end_k; k += Tile::kDepth) {
    const typename Tile::Stage& stage = producer.shared.stages[stages.stage()];
    stages.await_empty();
    if (elect_sync()) {
      of_rows.request(stage.rows, k, stages.full_barrier(), row_policy);
      of_columns.request(stage.columns, k, stages.full_barrier(), createpolicy(false));
    }
    stages.commit_bytes(p.stage_bytes);
  }
}

template <class Tile>
__device__ inline void produce(const Problem& p, typename Tile::Shared& shared, int warp) {
  Producer<Tile> producer{p, shared, warp};
  if (warp == 0 && producer.lane() < 2) prefetch_tensormap(producer.lane() ? p.x.map : p.w.map);
  producer.run([&](const Work& work) {
    if (warp == 0) request_stages(producer, work);
    else if (warp >= kFillingWarps<Tile>) await_previous_kernel();
    else if (warp == 1) producer.template copy_stages<32>(work, [](int) {});
    else if constexpr (kFillingWarps<Tile> > 2) producer.copy_run_scales(work);
  });
}

template <class Tile>
void describe_loads(Problem& p, Tensor x, Tensor w, int block_features) {
  const bool shares_rows = p.schedule.row_sharers(), shares_columns = p.schedule.column_sharers();
  // TMA is slow to fill a box with zeros. The rows that it leaves out give only results that are not written.
  const int tokens = std::min<int64_t>(size_from_end(x, 1), Tile::kTokens);
  const int rows = Tile::kSwapped ? block_features : shares_rows ? Tile::kRows : tokens;
  const int columns = shares_columns || !Tile::kSwapped ? Tile::kColumns : tokens;
  describe_to_tma(Tile::kSwapped ? p.w : p.x, Tile::kSwapped ? w : x, rows >> shares_rows, Tile::RowTile::kWidth);
  describe_to_tma(Tile::kSwapped ? p.x : p.w, Tile::kSwapped ? x : w, columns >> shares_columns, kSlabColumns);
  p.stage_bytes = Tile::bytes_of(rows, columns);
}

}  // namespace neve::gemm

// The producer warps of `linear` without TMA: all four copy both operands and their scales. See producer.cuh.
#pragma once

#include "../tiers/loads_cp_async.cuh"
#include "producer.cuh"

namespace neve::gemm {

template <class Tile>
constexpr int kFillingWarps = Tile::kProducerWarps;

template <class Tile>
__device__ inline void produce(const Problem& p, typename Tile::Shared& shared, int warp) {
  Producer<Tile> producer{p, shared, warp};
  producer.run([&](const Work& work) {
    producer.template copy_stages<32 * kFillingWarps<Tile>>(work, [&](int k) {
      typename Tile::Stage& stage = shared.stages[producer.stages.stage()];
      copy_rows<Tile::kRows>(stage.rows, 0, producer.rows().bytes, producer.row_span(work), k, producer.kRowBits);
      copy_rows<Tile::kColumns>(stage.columns, 0, producer.columns().bytes, producer.column_span(work), k, kXBits);
    });
  });
}

template <class Tile>
void describe_loads(Problem&, Tensor, Tensor, int) {}

}  // namespace neve::gemm

// Writes a warp's finished rows. Of a split item's pieces, the last to finish merges all, in their own order.
#pragma once

#include "fragment_rows.cuh"
#include "prefill_problem.cuh"

namespace neve::prefill {

__device__ inline void clear(Output& output, float zero = 0) {
#pragma unroll
  for (int i = 0; i < kWarpColumns / 2; ++i) output[i / 4][i % 4] = zero;
}

// Returns whether this was the last piece; `output` and `mass` are then the whole item's.
__device__ inline bool merge_pieces(const Problem& p, const Item& item, WarpTile tile, Output& output,
                                    Masses& mass) {
  const int lane = threadIdx.x % 32;
  const auto partial = [&](int piece) -> PartialRows& { return p.slots[item.first_slot + piece][tile.warp]; };
  PartialRows& own = partial(item.piece);
#pragma unroll
  for (int n = 0; n < kWarpColumns / 8; ++n) st_global(&own.output[n][lane], bit_cast<uint4>(output[n]));
  own.mass[lane] = mass;
  if (atom_add_acq_rel(&partial(0).finished_pieces) + 1 < item.pieces) return false;

  const Masses own_mass = mass;
  mass = {};
#pragma unroll 4
  for (int piece = 0; piece < item.pieces; ++piece) {
    const Masses theirs = partial(piece).mass[lane];
    mass[0].merge(theirs[0]), mass[1].merge(theirs[1]);
  }
  const auto weights_of = [&](const Masses& part) -> Vector<float, 2> {
    return {{ex2(part[0].maximum - softmax_origin(mass[0].maximum)), ex2(part[1].maximum - softmax_origin(mass[1].maximum))}};
  };
  // The first two terms commute, as no product is fused with its sum. So either may start from its registers.
  const bool kept = item.piece < 2;
  if (!kept) clear(output, -0.f);
  const Vector<float, 2> own_weights = weights_of(own_mass);
#pragma unroll
  for (int i = 0; i < kWarpColumns / 2; ++i) output[i / 4][i % 4] = __fmul_rn(output[i / 4][i % 4], own_weights[i % 4 / 2]);
#pragma unroll 1
  for (int piece = 0; piece < item.pieces; ++piece) {
    if (kept && piece == item.piece) continue;
    const PartialRows& theirs = partial(piece);
    const Vector<float, 2> weights = weights_of(theirs.mass[lane]);
#pragma unroll
    for (int n = 0; n < kWarpColumns / 8; ++n) {
      const Vector<float, 4> fragment = theirs.output[n][lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) output[n][i] += __fmul_rn(fragment[i], weights[i / 2]);
    }
  }
  return true;
}

__device__ inline void write_item(const Problem& p, const Item& item, WarpTile tile, Output& output, Masses mass) {
  if (uniform(tile.first_row() >= item.rows || item.piece >= item.pieces)) return;
  if (uniform(item.pieces) > 1 && !merge_pieces(p, item, tile, output, mass)) return;

  const Request r = item.request;
  const int rows = item.rows, column = tile.first_column();
  const Item::Place places[2] = {item.place(p, tile.own_row(0)), item.place(p, tile.own_row(1))};
  Finish finishes[2] = {Finish(p), Finish(p)};
  if (Finish::varies(p)) finishes[0] = Finish(p, places[0].head), finishes[1] = Finish(p, places[1].head);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Element* to = p.out.row(r.index, r.first_token + places[row].query, places[row].head) + column;
    store_fragment_row(to, tile.own_row(row) < rows ? p.out.width - column : 0, output, row, finishes[row].apply(mass[row]));
  }
  if (!p.lse || column + first_own_key() > 0) return;
  const int first_token = p.layout == Layout::kDense ? r.index * p.tokens : r.first_token;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto [query, head] = places[row];
    if (tile.own_row(row) < rows) p.lse[(first_token + query) * p.q_heads.value + head] = mass[row].lse();
  }
}

// Calls `attend(item, steps, output)`, which returns the rows' masses, and writes each item.
template <class Attend>
__device__ inline void for_each_item(const Problem& p, Shared& shared, WarpTile tile, Attend attend) {
  for (Ring queue(shared.item_barriers);; queue.release()) {
    queue.await_full();
    const Item& item = shared.items[queue.stage()];
    const int steps = uniform(item.steps);
    if (steps == 0) return;
    Output output;
    write_item(p, item, tile, output, attend(item, steps, output));
  }
}

}  // namespace neve::prefill

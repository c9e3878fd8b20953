// Writes a warp's finished rows. Of a split item's pieces, the last to finish merges all, in their own order.
#pragma once

#include "fragment_rows.cuh"
#include "prefill_problem.cuh"

namespace neve::prefill {

__device__ inline void clear(Output& output) {
#pragma unroll
  for (int i = 0; i < kWarpColumns / 2; ++i) output[i / 4][i % 4] = 0;
}

// Returns whether this was the last piece; `output` and `mass` are then the whole item's.
__device__ inline bool merge_pieces(const Problem& p, const Item& item, WarpTile tile, Output& output,
                                    Masses& mass) {
  const int lane = threadIdx.x % 32;
  const auto partial = [&](int piece) -> PartialRows& { return p.slots[item.first_slot + piece][tile.warp]; };
  PartialRows& own = partial(item.piece);
#pragma unroll
  for (int n = 0; n < kWarpColumns / 8; ++n) own.output[n][lane] = {output[n][0], output[n][1], output[n][2], output[n][3]};
  own.mass[lane] = mass;
  __threadfence();
  __syncwarp();
  if (uniform(lane == 0 ? atomicAdd(&partial(0).finished_pieces, 1) : 0) + 1 < item.pieces) return false;
  __threadfence();

  mass = {};
#pragma unroll 4
  for (int piece = 0; piece < item.pieces; ++piece) {
    const Masses theirs = partial(piece).mass[lane];
    mass[0].merge(theirs[0]), mass[1].merge(theirs[1]);
  }
  clear(output);
#pragma unroll 1
  for (int piece = 0; piece < item.pieces; ++piece) {
    const PartialRows& theirs = partial(piece);
    float weights[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) weights[row] = ex2(theirs.mass[lane][row].maximum - softmax_origin(mass[row].maximum));
#pragma unroll
    for (int n = 0; n < kWarpColumns / 8; ++n) {
      const Vector<float, 4> fragment = theirs.output[n][lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) output[n][i] = fmaf(fragment[i], weights[i / 2], output[n][i]);
    }
  }
  return true;
}

__device__ inline void write_item(const Problem& p, const Item& item, WarpTile tile, Output& output, Masses mass) {
  if (uniform(tile.first_row() >= item.rows || item.piece >= item.pieces)) return;
  if (uniform(item.pieces) > 1 && !merge_pieces(p, item, tile, output, mass)) return;

  const Request& r = item.request;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const bool exists = tile.own_row(row) < item.rows;
    const auto [query, head] = item.place(p, tile.own_row(row));
    const int token = r.first_token + query, column = tile.first_column();
    const float factor = Finish(p, head).apply(mass[row]);
    store_fragment_row(p.out.row(r.index, token, head) + column, exists ? p.out.width - column : 0, output, row, factor);
    if (p.lse && exists && column + first_own_key() == 0) {
      const int earlier_tokens = p.layout == Layout::kDense ? r.index * p.tokens : 0;
      p.lse[(earlier_tokens + token) * p.q_heads.value + head] = mass[row].lse();
    }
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

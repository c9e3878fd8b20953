// Writes a warp's finished rows: to the output, or to a slot if the item is split or goes on.
#pragma once

#include <neve/attention/fragment_rows.cuh>

#include "problem.cuh"

namespace neve::prefill {

__device__ inline void clear(Output& output) {
#pragma unroll
  for (int i = 0; i < kWarpColumns / 2; ++i) output[i / 4][i % 4] = 0;
}

// Leaves the rows to TMA, if they fill a box.
template <class Box>
__device__ inline bool send_rows(const Problem& p, const Item& item, WarpTile tile, const Output& output,
                                 float2 factors, Box& store_buffer) {
  if (!uniform(p.rows_fill_boxes && tile.first_row() + kWarpRows <= item.rows)) return false;
  store_buffer.template fill<Element>(output, factors);
  const auto [query, head] = item.place(p, tile.first_row());
  const int request = p.layout == Layout::kDense ? item.request.index : 0;
  store_buffer.send(p.out_map, {0, uniform(head), uniform(item.request.first_token + query), uniform(request)});
  return true;
}

// The fragments hold the tile's rows from `column`. All lanes call it, and whole quads of them write.
template <int kFragments, class Box = Nothing>
__device__ inline void write_rows(const Problem& p, const Item& item, WarpTile tile, int column,
                                  const float (&output)[kFragments][4], Masses mass, bool writes,
                                  Box* store_buffer = nullptr) {
  const Request r = item.request;
  const int rows = writes ? item.rows : 0;
  const Item::Place places[2] = {item.place(p, tile.own_row(0)), item.place(p, tile.own_row(1))};
  float sinks[2];
  p.sinks.gather(sinks, 0, {places[0].head, places[1].head});
  const float factors[2] = {Finish(sinks[0], item.v_scale).apply(mass[0]),
                            Finish(sinks[1], item.v_scale).apply(mass[1])};
  bool sent = false;
  if constexpr (!std::is_same_v<Box, Nothing>) {
    sent = send_rows(p, item, tile, output, {factors[0], factors[1]}, *store_buffer);
    if (sent && !p.lse) return;
  }
  if (!sent) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Element* to = p.out.row(r.index, r.first_token + places[row].query, places[row].head) + column;
      store_fragment_row(to, tile.own_row(row) < rows ? p.out.width - column : 0, output, row, factors[row]);
    }
  }
  if (!p.lse || column + first_own_key() > 0) return;
  const int first_token = p.layout == Layout::kDense ? r.index * p.tokens : r.first_token;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto [query, head] = places[row];
    if (tile.own_row(row) >= rows) continue;
    const int index = (first_token + query) * p.q_heads.value + head;
    p.lse[index] = mass[row].lse();
    if (p.masses) p.masses[index] = mass[row];
  }
}

__device__ inline int slot_of_segments(const Problem& p) { return p.slot_count + blockIdx.x; }

// Leaves the rows for the item's next segment, or else for the merge of its pieces.
__device__ inline void write_partial(const Problem& p, const Item& item, WarpTile tile, const Output& output,
                                     Masses mass) {
  const int lane = threadIdx.x % 32;
  const bool is_whole_piece = item.later_steps == 0;
  PartialRows& partial =
      p.slots[is_whole_piece ? item.first_slot + item.piece : slot_of_segments(p)].of_warp[tile.warp];
#pragma unroll
  for (int n = 0; n < kWarpColumns / 8; ++n) st_global(&partial.output[n][lane], bit_cast<uint4>(output[n]));
  partial.mass[lane] = mass;
  __syncwarp();
  if (lane == 0 && is_whole_piece) red_release_increment(p.slots[item.first_slot].of_warp[tile.warp].finished_pieces);
}

// Each lane reads what it wrote itself.
__device__ inline void add_earlier_segments(const Problem& p, WarpTile tile, Output& output, Masses& mass) {
  const int lane = threadIdx.x % 32;
  const PartialRows& earlier = p.slots[slot_of_segments(p)].of_warp[tile.warp];
  const Masses theirs = earlier.mass[lane];
  const float2 weights[2] = {mass[0].merge(theirs[0]), mass[1].merge(theirs[1])};
#pragma unroll
  for (int n = 0; n < kWarpColumns / 8; ++n) {
    const Vector<float, 4> part = earlier.output[n][lane];
#pragma unroll
    for (int i = 0; i < 4; ++i) output[n][i] = fmaf(output[n][i], weights[i / 2].x, part[i] * weights[i / 2].y);
    if (n % 4 == 3) scheduling_barrier();  // There are no registers for all the loads at once.
  }
}

// Calls `attend(item, steps, output)`, which returns the rows' masses, and writes each item.
template <class Attend>
__device__ inline void for_each_item(const Problem& p, Shared& shared, WarpTile tile, Attend attend) {
  for (Ring queue(shared.item_barriers);; queue.release()) {
    queue.await_full();
    const Item& item = shared.items[queue.stage()];
    const int steps = uniform(item.steps);
    if (steps == 0) break;
    Output output;
    Masses mass = attend(item, steps, output);
    if (uniform(tile.first_row() >= item.rows || item.piece >= item.pieces)) continue;
    forget(tile.warp);  // The addresses below must not hold registers through the steps.
    const int ending = uniform(item.ending);
    if (!k8Bit && ending & Item::kFollowsSegment) [[unlikely]]
      add_earlier_segments(p, tile, output, mass);
    if (ending & Item::kIsPartial) [[unlikely]]
      write_partial(p, item, tile, output, mass);
    else write_rows(p, item, tile, tile.first_column(), output, mass, true, shared.store_buffers + tile.warp);
  }
  if constexpr (kHasStoreBuffer) StoreBuffer<kValueDim>::await_sent();
}

}  // namespace neve::prefill

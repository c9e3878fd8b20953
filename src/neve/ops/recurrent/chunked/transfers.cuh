// A warp's copies of a chunk into a stage, and of the results out of it.
#pragma once

#include <neve/ptx/tma.cuh>

#include "items.cuh"

namespace neve::recurrent::chunked {

// Visits the lane's 16 bytes in each of its rows of a tile, with their shared address and the row's own in memory.
template <class Tile, class Visit>
__device__ inline void for_each_row(Tile& tile, const void* first, int64_t stride_bytes, unsigned lane, Visit visit) {
  const int own = lane / 8, offset = lane % 8 * 16;
  const char* at = static_cast<const char*>(first) + own * stride_bytes + offset;
#pragma unroll
  for (int row = 0; row < kChunk; row += 4, at += 4 * stride_bytes)
    visit(own + row, Tile::offset(own + row % 8, offset / 2) + row / 8 * 8 * kLineBytes, at);
}

// Fills so many slabs of a tile. What lies past `rows` or `row_bytes` becomes zeros, so no other request is read.
template <class Tile>
__device__ inline void request_rows(Tile& tile, const void* first, int64_t stride_bytes, int rows, int row_bytes,
                                    unsigned lane, int slabs = Tile::kSlabs) {
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    const int own_rows = int(lane) % 8 * 16 + slab * kLineBytes < row_bytes ? rows : 0;
    const auto request = [&](int row, uint32_t offset, const char* from) {
      cp_async<16>(shared_address(&tile) + slab * Tile::kSlabBytes + offset, from, row < own_rows);
    };
    for_each_row(tile, static_cast<const char*>(first) + slab * kLineBytes, stride_bytes, lane, request);
  }
}

// TMA would read or write the next request's rows past the end of a short chunk.
__device__ inline bool by_tma(int tokens) { return tier::kTma && tokens == kChunk; }

// Waits until the consumers have released the stage, and starts to write the results that they left there.
template <bool kOutputs>
__device__ inline void start_results(const Problem& p, const Work& work, Shared& shared, Turn turn, unsigned lane) {
  await_phase(shared.barriers.empty[turn.stage()], turn.parity() ^ 1);
  if (!kOutputs || turn.count < kStages) return;
  auto& tile = shared.stages[turn.stage()].v;
  const Place place = shared.factors[turn.stage()].place;
  fence_proxy_async();
  if (by_tma(place.tokens)) {
    if constexpr (tier::kTma) {
      if (elect_sync()) {
#pragma unroll
        for (int slab = 0; slab < kGroups; ++slab) {
          const int4 at{place.first_value + slab * kSlabColumns, place.first, place.head, 0};
          if (slab < place.slabs)
            cp_async_bulk_tensor(work.maps.out, at, shared_address(&tile) + slab * tile.kSlabBytes);
        }
        cp_async_bulk_commit_group();
      }
    }
  } else {
#pragma unroll 1
    for (int slab = 0, value = place.first_value; slab < place.slabs; ++slab, value += kSlabColumns) {
      const int rows = value + int(lane) % 8 * 8 < p.v.width ? place.tokens : 0;
      const auto write = [&](int row, uint32_t offset, const char* to) {
        const uint4 results = *reinterpret_cast<uint4*>(tile.bytes + slab * tile.kSlabBytes + offset);
        if (row < rows) st_global(const_cast<char*>(to), results);
      };
      for_each_row(tile, p.out.row(place.first, place.head) + value, p.out.strides[0] * sizeof(T), lane, write);
    }
  }
  __syncwarp();
}

__device__ inline void await_results() {
  if constexpr (tier::kTma) cp_async_bulk_wait_read();
  __syncwarp();
}

// Empties a stage and loads a chunk into it. `meanwhile` may write to the stage. Its barrier `loaded` covers both.
template <bool kOutputs, class Meanwhile>
__device__ inline void refill(const Problem& p, const Work& work, const Item& item, int chunk, Shared& shared,
                              Turn turn, unsigned lane, Meanwhile meanwhile) {
  const Place place{item.first_token(chunk), item.tokens(chunk), item.head, item.first_value,
                    item.values / kSlabColumns};
  if (kOutputs && chunk == 0 && item.parts == 1 && item.initial_slot >= 0) {
    const int end = min(place.first_value + item.values, p.v.width);
    p.states.at(item.initial_slot, place.head).prefetch(p.k.width, place.first_value, end, lane);
  }
  start_results<kOutputs>(p, work, shared, turn, lane);

  Stage& stage = shared.stages[turn.stage()];
  uint64_t& loaded = shared.loaded[turn.stage()];
  const auto request = [&]<class Tile>(Tile& tile, const Rows<const T, 2>& x, const CUtensorMap& map, int head,
                                       int column, int slabs) {
    if (!by_tma(place.tokens)) {
      request_rows(tile, x.row(place.first, head) + column, x.strides[0] * sizeof(T), place.tokens,
                   (x.width - column) * 2, lane, slabs);
    } else if constexpr (tier::kTma) {
      if (!elect_sync()) return;
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const int4 at{column + slab * kSlabColumns, place.first, head, 0};
        if (slab < slabs)
          cp_async_bulk_tensor(shared_address(&tile) + slab * Tile::kSlabBytes, map, at, loaded, createpolicy(false));
      }
    }
  };
  request(stage.k, p.k, work.maps.k, p.key_head(place.head), 0, KeyTile::kSlabs);
  if constexpr (kOutputs) request(stage.q(), p.q, work.maps.q, p.key_head(place.head), 0, KeyTile::kSlabs);
  shared.factors[turn.stage()].place = place;
  meanwhile();
  if constexpr (kOutputs) await_results();
  request(stage.v, p.v, work.maps.v, place.head, place.first_value, place.slabs);

  if (kChannelDecays || !by_tma(place.tokens)) cp_async_mbarrier_arrive(loaded);
  if constexpr (tier::kTma) {
    const int bytes = ((1 + kOutputs) * KeyTile::kSlabs + place.slabs) * kChunkSlabBytes;
    __syncwarp();
    if (lane == 0) mbarrier_arrive_expect_tx(loaded, by_tma(place.tokens) ? bytes : 0);
  } else {
    arrive_as_warp(loaded);
  }
}

// The block's last chunks have no later one to take their stages.
template <bool kOutputs>
__device__ inline void write_last_results(const Problem& p, const Work& work, Shared& shared, LastTurns turns,
                                          int stride) {
#pragma unroll 1
  for (uint32_t turn = turns.next; kOutputs && turn < turns.total + kStages; turn += stride)
    start_results<kOutputs>(p, work, shared, {turn}, fresh_lane());
  await_results();
  cp_async_wait_all();
}

}  // namespace neve::recurrent::chunked

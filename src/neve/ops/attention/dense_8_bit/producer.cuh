// The warp that takes items from the schedule, and copies their tiles into shared memory.
#pragma once

#include <neve/pipeline.cuh>
#include <neve/ptx/tma.cuh>
#include <neve/reduce.cuh>

#include "problem.cuh"

namespace neve::dense_8_bit {

using attention::BlockMask;

constexpr int kStages = 5, kQueryStages = 2;

// A tile of queries, and how many tiles of keys it sees. A negative count marks the end.
struct Item {
  int tile, steps;
  int taken_from, left_by;  // The shares whose `Handover` it starts from and ends in, or -1.
};

struct Shared {
  Codes queries[kQueryStages], keys[kStages];
  TransposedCodes values[kStages];
  QueryScales q_scales[kQueryStages];
  KeyScales key_scales[kStages];
  Item items[kQueryStages];
  RingBarriers<kQueryStages> query_barriers;
  RingBarriers<kStages> key_barriers;  // A stage holds a step's keys, values and scales.
};

template <class T, int kRingStages>
__device__ inline void start_copy(T& to, const void* all, int index, const Ring<kRingStages>& ring) {
  const char* from = static_cast<const char*>(all) + index * sizeof(T);
  if (elect_sync()) cp_async_bulk(shared_address(&to), from, sizeof(T), ring.full_barrier());
}

// Returns a bit for each of the 32 tiles of keys from `first` that the queries see.
__device__ inline uint32_t seen_tiles(const Problem& p, const Place& place, int first, int end) {
  const int tile = first + threadIdx.x % 32;
  const BlockMask& mask = p.block_mask;
  bool is_seen = tile < end;
  if (is_seen && mask.data) {
    is_seen = mask.shows(place.request, place.head, mask.block_of(place.first), mask.block_of(tile * kTile));
  }
  return __ballot_sync(kAllLanes, is_seen);
}

// Loads a tile of queries, and those of the tiles of keys in [begin, end) that it sees.
__device__ inline void load_item(const Problem& p, Shared& shared, Ring<kQueryStages>& queries, Ring<kStages>& keys,
                                 int tile, int begin, int end, int share) {
  const Place place(tile, p.query_tiles, p.heads);
  int steps = 0;
#pragma unroll 1
  for (int first = begin; first < end; first += 32) steps += __popc(seen_tiles(p, place, first, end));
  queries.await_empty();
  if (threadIdx.x % 32 == 0)
    shared.items[queries.stage()] = {tile, steps, begin > 0 ? share - 1 : -1, end < p.key_tiles.value ? share : -1};
  start_copy(shared.queries[queries.stage()], p.q_codes, tile, queries);
  start_copy(shared.q_scales[queries.stage()], p.q_scales, tile, queries);
  queries.commit();

  const int first_tile = (place.request * p.kv_heads.value + p.group.divide(place.head).quotient) * p.key_tiles.value;
#pragma unroll 1
  for (int first = begin; first < end; first += 32) {
#pragma unroll 1
    for (uint32_t seen = seen_tiles(p, place, first, end); seen; seen &= seen - 1) {
      const int key_tile = first_tile + first + __ffs(seen) - 1;
      keys.await_empty();
      start_copy(shared.keys[keys.stage()], p.k_codes, key_tile, keys);
      start_copy(shared.key_scales[keys.stage()], p.key_scales, key_tile, keys);
      start_copy(shared.values[keys.stage()], p.v_codes, key_tile, keys);
      keys.commit();
    }
  }
}

// Items go out head by head, so that those which run together share their keys in L2. A block only ever waits for an
// earlier ticket, whose block is therefore running.
__device__ inline void produce(const Problem& p, Shared& shared) {
  const Schedule& schedule = p.schedule;
  Ring queries(shared.query_barriers);
  Ring keys(shared.key_barriers);
  for (;;) {
    const int ticket = uniform(threadIdx.x % 32 == 0 ? atomicAdd(schedule.next_ticket, 1) : 0);
    const int share = ticket - schedule.whole_items;
    if (share >= schedule.shares) break;
    const int begin = share < 0 ? 0 : schedule.first_step(share);
#pragma unroll 1
    for (int end = share < 0 ? p.key_tiles.value : schedule.first_step(share + 1); end > begin;) {
      const auto [item, last_step] = p.key_tiles.divide(end - 1);
      end -= last_step + 1;
      load_item(p, shared, queries, keys, min(ticket, schedule.whole_items) + item, max(begin - end, 0), last_step + 1,
                share);
    }
  }
  queries.await_empty();
  if (threadIdx.x % 32 == 0) shared.items[queries.stage()].steps = -1;
  queries.commit();
}

}  // namespace neve::dense_8_bit

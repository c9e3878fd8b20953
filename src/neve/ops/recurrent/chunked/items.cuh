// Deals the plan's items out to blocks as they come free, and within a block to its warps.
#pragma once

#include "plan.cuh"

namespace neve::recurrent::chunked {

// With `kOutputs` they give the results. Otherwise they summarise the parts of cut requests.
template <bool kOutputs>
struct Items {
  int groups, tiles, count;

  __device__ Items(const Problem& p, const Plan& plan)
      : groups(kOutputs                                ? plan.groups
               : kCorrects || p.v.width > kGroupValues ? kGroups
                                                       : 1),
        tiles(ceil_div<unsigned>(p.v.width + (kOutputs || !kCorrects ? 0 : kKeyDim), kGroupValues) + groups - 1 >>
              groups / 2),
        count((kOutputs ? plan.count : plan.cut_count) * p.heads.value * tiles) {}

  __device__ Item at(const Problem& p, const Plan& plan, unsigned number) const {
    if (number >= count) return {{}, 0, 0, 0, 0, 0, -1};
    const auto [index, head] = p.heads.divide(number / tiles);
    Segment segment = plan.segments()[index];
    const int values = groups * kGroupValues, singles = segment.is_last() ? p.requests.kept - 1 : 0;
    segment.end -= singles;
    const int whole = ceil_div(segment.end - segment.first, kChunk);
    return {segment,
            index,
            head,
            int(number % tiles * values),
            values,
            whole,
            !kOutputs && segment.is_last() ? 0 : whole + singles};
  }
};

using ItemRing = Ring<kItemsAhead>;

// Puts the block's first item at the ring's place, or its next after that. One warp of a block calls it.
template <bool kOutputs>
__device__ inline void deal(const Problem& p, Plan& plan, Shared& shared, ItemRing ring, bool is_first) {
  if (!is_first) ring.advance();
  ring.await_empty();
  if (fresh_lane() == 0) {
    const int number = is_first ? blockIdx.x : gridDim.x + atomicAdd(&plan.tickets[kOutputs], 1);
    shared.items[ring.stage()] = Items<kOutputs>(p, plan).at(p, plan, number);
  }
  ring.commit();
}

// Calls `visit(item, chunks, ring)`. The item stays in shared memory, where it takes no registers.
template <class Visit>
__device__ inline void for_each_item(Shared& shared, Visit visit) {
#pragma unroll 1
  for (ItemRing ring(shared.item_barriers);; ring.release()) {
    ring.await_full();
    const Item& item = shared.items[ring.stage()];
    const int chunks = uniform(item.chunks);
    if (chunks < 0) return;
    visit(item, chunks, ring);
  }
}

// The block's chunks go to the stages in turn, from one item to the next.
struct Turn {
  uint32_t count;

  __device__ int stage() const { return count % kStages; }
  __device__ uint32_t parity() const { return count / kStages % 2; }
};

struct LastTurns {
  uint32_t next, total;  // The caller's own next turn, and those of the whole block.
};

// Calls `visit(item, chunk, turn)` for every `stride`th chunk of the block, from the `first`. A warp that `deals`
// does so before the last of those in each item: as late as it can be without holding other warps up.
template <bool kOutputs, class Visit>
__device__ inline LastTurns for_each_chunk(const Problem& p, Plan& plan, Shared& shared, int first, int stride,
                                           bool deals, Visit visit) {
  LastTurns turns{uint32_t(first), 0};
  for_each_item(shared, [&](const Item& item, int chunks, ItemRing ring) {
    int chunk = turns.next - turns.total;
#pragma unroll 1
    do {
      if (deals && chunk + stride >= chunks) deal<kOutputs>(p, plan, shared, ring, false);
      if (chunk >= chunks) break;
      visit(item, chunk, Turn{turns.total + chunk});
    } while ((chunk += stride) < chunks);
    turns = {turns.total + chunk, turns.total + chunks};
  });
  return turns;
}

}  // namespace neve::recurrent::chunked

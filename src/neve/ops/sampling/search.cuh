// Finds where, in the order of a row's tokens, their count or their mass reaches a goal. A block works on one row.
//
// Floor     Each chunk's largest token is a token, so where those alone reach the goal bounds the search from below.
//           Only chunks above the floor are read: about k of them for top-k.
// Rounds    A histogram of a range of keys gives the bin in which the goal is reached, which is the next range.
//           Keys are distinct, so at most six rounds leave a single token.
// Holding   Tokens of a range that has few enough are kept in shared memory, for this search and for later ones.
//           The few that a usual top-k leaves are ranked against each other once, and then need no rounds.
#pragma once

#include "visits.cuh"

namespace neve::sampling {

struct Cut {
  Range range;  // Around the token that reaches the goal; if none does, all that was searched.
  Mass mass;    // The probability mass of the tokens from `range.low` up.
  bool reached;
};

// Four lanes take a token.
__device__ inline void rank_held() {
  const int slot = threadIdx.x / 4, count = search.held_count;
  Mass* masses = search.held + kMostRanked;  // So few tokens leave this part free.
  if (threadIdx.x < count) masses[threadIdx.x] = mass_of(search.scale.weight(value_of(search.held[threadIdx.x])));
  __syncthreads();
  if (threadIdx.x / 32 * 8 < count) {
    const Key key = search.held[slot];
    Tally through = 0;
#pragma unroll 4
    for (int other = threadIdx.x % 4; other < count; other += 4) {
      if (search.held[other] >= key) through = through + Tally{masses[other], 1};
    }
    through = {quad_reduce(through.mass, Sum()), quad_reduce(through.count, Sum())};
    if (threadIdx.x % 4 == 0) search.through[slot] = through;
  }
  if (threadIdx.x == 0) search.is_ranked = true;
  __syncthreads();
}

// Among the ranked tokens, which start at the row's first.
__device__ inline Cut cut_ranked(Key floor, Tally goal) {
  const int slot = threadIdx.x;
  const Tally through = slot < search.held_count ? search.through[slot] : 0;
  const bool counts = slot < search.held_count && search.held[slot] >= floor;
  const int passed = __syncthreads_count(counts && !through.reaches(goal));
  const int all = __syncthreads_count(counts);
  if (counts && through.count == min(passed + 1, all)) {
    search.found = search.held[slot];
    search.found_mass = through.mass;
  }
  __syncthreads();
  return {passed < all ? Range{search.found, search.found} : search.from(floor), search.found_mass, passed < all};
}

// Gives up as soon as there are too many.
__device__ __noinline__ inline void try_to_hold(Range range) {
  __syncthreads();
  if (threadIdx.x == 0) {
    search.held_range = range;
    search.held_count = 0;
    search.is_ranked = false;
  }
  __syncthreads();
  const auto hold = [](Key key, float) {
    if (const int slot = atomicAdd(&search.held_count, 1); slot < kMostHeld) search.held[slot] = key;
  };
  visit_row(range, hold, [] { return const_cast<volatile int&>(search.held_count) <= kMostHeld; });
  __syncthreads();
  if (search.held_count <= kMostRanked && search.holds(search.from(range.low))) rank_held();
}

// Narrows the range until it has at most `few` tokens. `visit(range, before, within, use)` is told how many tokens
// come before the range and how many to expect in it, or at first 0.
template <class Visit>
__device__ inline Cut narrow(Range range, Tally goal, uint32_t few, Visit visit) {
  Tally before = 0, within = 0;
  do {
    const int shift = max(64 - __clzll(range.high - range.low) - kBinBits, 0);
    // Ties would otherwise queue at one bin.
    uint32_t last_bin = 0;
    Tally pending = 0;
    visit(range, before.count, within.count, [&, scale = search.scale](Key key, float value) {
      const uint32_t bin = (range.high - key) >> shift;
      if (bin != last_bin && pending.count) {
        search.histogram.add(last_bin, pending);
        pending = 0;
      }
      last_bin = bin;
      pending = pending + Tally{mass_of(scale.weight(value)), 1};
    });
    if (pending.count) search.histogram.add(last_bin, pending);
    __syncthreads();

    within = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) within = within + search.histogram.of_thread(i);
    const auto scanned = block_scan(within, search.of_warp, Sum());
    Tally earlier = before + scanned.before;
    if (!earlier.reaches(goal) && (earlier + within).reaches(goal)) {
      int i = 0;
      while (!(earlier + search.histogram.of_thread(i)).reaches(goal))
        earlier = earlier + search.histogram.of_thread(i++);
      search.crossing = {threadIdx.x * kOwnBins + i, earlier, search.histogram.of_thread(i)};
    }
    search.histogram.clear_own();
    __syncthreads();
    if (!(before + scanned.total).reaches(goal)) return {range, scanned.total.mass, false};

    before = search.crossing.before;
    within = search.crossing.within;
    range.high -= Key{search.crossing.bin} << shift;
    range.low = range.high - min(range.high - range.low, (Key{1} << shift) - 1);
  } while (within.count > few);
  return {range, before.mass + within.mass, true};
}

// Among the tokens from `floor` up. The goal is a count if it has one, and otherwise a mass; not 0.
__device__ __noinline__ inline Cut find_cut(Key floor, Tally goal) {
  if (!search.holds(search.from(floor))) {
    constexpr int kSpareChunks = 16;
    const auto tops = [](Range range, uint32_t, uint32_t, auto use) { visit_tops(range, use); };
    const Cut of_tops = narrow(search.from(max(floor, search.lowest_top)), goal, kSpareChunks, tops);
    if (of_tops.reached) floor = of_tops.range.low;
    // Tokens lighter than this could not together make up what the goal leaves over.
    if (!goal.count && goal.mass < search.total - (search.total >> 16))
      floor = max(floor, search.scale.floor_at(weight_of(search.total - goal.mass) / (2 * search.row.width)));
    try_to_hold(search.from(floor));
  }
  if (search.is_ranked) return cut_ranked(floor, goal);
  return narrow(search.from(floor), goal, 1, [](Range range, uint32_t before, uint32_t within, auto use) {
    // With the tokens before it too, the next filter needs no pass over the row.
    if (within && within <= kMostHeld && !search.holds(range))
      try_to_hold(before + within <= kMostHeld ? search.from(range.low) : range);
    visit_tokens(range, use);
  });
}

// The one token of a cut's range.
__device__ inline Key token_in(Range range) {
  if (range.low == range.high) return range.low;
  if (!search.holds(range)) try_to_hold(range);
  visit_held(range, [](Key key, float) { search.found = key; });
  __syncthreads();
  return search.found;
}

}  // namespace neve::sampling

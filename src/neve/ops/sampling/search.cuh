// Finds where, in the order of a row's tokens, their count or their mass reaches a goal. A block works on one row.
//
// Floor     Each chunk's largest token is a token, so where those alone reach the goal bounds the search from below.
//           Only chunks above the floor are read: about k of them for top-k.
// Rounds    A histogram of a range of keys gives the bin in which the goal is reached, which is the next range.
//           Keys are distinct, so at most six rounds leave a single token.
// Holding   Tokens of a range that has few enough are kept in shared memory, for this search and for later ones.
//           The few that a usual top-k leaves are ranked against each other once, and then need no rounds.
#pragma once

#include <neve/sampling/random.cuh>

#include "summaries.cuh"

namespace neve::sampling {

constexpr int kWarps = kProposals, kThreads = 32 * kWarps;
constexpr int kBinBits = 11, kOwnBins = (1 << kBinBits) / kThreads;
constexpr int kMostHeld = 2048, kMostRanked = kThreads / 4;
constexpr int kInFlight = 8;  // Chunks that a warp loads at once.
constexpr Mass kAnyMass = ~Mass{0};

struct Tally {
  Mass mass;
  uint32_t count;

  Tally() = default;
  __device__ Tally(Mass mass, uint32_t count = 0) : mass(mass), count(count) {}

  __device__ Tally operator+(Tally other) const { return {mass + other.mass, count + other.count}; }
  __device__ bool reaches(Tally goal) const { return goal.count ? count >= goal.count : mass >= goal.mass; }

  // This lets `block_scan` take tallies.
  __device__ friend Tally __shfl_up_sync(unsigned lanes, Tally tally, int distance) {
    return {::__shfl_up_sync(lanes, tally.mass, distance), ::__shfl_up_sync(lanes, tally.count, distance)};
  }
};

struct Range {
  Key low, high;
  __device__ bool has(Key key) const { return low <= key && key <= high; }
};

struct Cut {
  Range range;  // Around the token that reaches the goal; if none does, all that was searched.
  Mass mass;    // The probability mass of the tokens from `range.low` up.
  bool reached;
};

struct Histogram {
  Vector<uint32_t, kOwnBins> counts[kThreads], mass_lows[kThreads], mass_highs[kThreads];

  // A tally is added in halves, as shared memory has no 64-bit addition.
  __device__ void add(uint32_t bin, Tally tally) {
    const auto of = [&](auto& bins) { return &bins[bin / kOwnBins][bin % kOwnBins]; };
    const uint32_t low = tally.mass;
    atomicAdd(of(counts), tally.count);
    const uint32_t high = (tally.mass + atomicAdd(of(mass_lows), low)) >> 32;
    if (high) atomicAdd(of(mass_highs), high);
  }

  __device__ Tally of_thread(int i) const {
    return {Mass{mass_highs[threadIdx.x][i]} << 32 | mass_lows[threadIdx.x][i], counts[threadIdx.x][i]};
  }
  __device__ void clear_own() { counts[threadIdx.x] = mass_lows[threadIdx.x] = mass_highs[threadIdx.x] = {}; }
};

struct Tops {
  float highest;  // Above FLT_MAX if any value is NaN, or an infinite probability.
  float lowest;   // The least of the maxima of the chunks that have a token.
};

__device__ inline Tops survey(const Summary* summaries, int chunks) {
  __shared__ Tops of_warp[kWarps];
  const auto largest = [](float value) {
    return value_of(Key{redux_max(static_cast<uint32_t>(floor_of(value) >> 32))} << 32);
  };
  const auto in_warp = [&](Tops tops) { return Tops{largest(tops.highest), -largest(-tops.lowest)}; };
  Tops tops{-kInfinity, kInfinity};
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) {
    const float top = fminf(summaries[chunk].top, kInfinity);
    if (top >= kLowest) tops = {fmaxf(tops.highest, top), fminf(tops.lowest, top)};
  }
  tops = in_warp(tops);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = tops;
  __syncthreads();
  return in_warp(of_warp[threadIdx.x % kWarps]);
}

struct Search {
  Row row;
  Scale scale;
  const Summary* summaries;
  int chunks;
  Key lowest_top;  // The least of the maxima of the chunks that have a token.
  Mass total;      // The summaries' sum, which differs from the tokens' by rounding. It is 0 if not needed.

  Histogram histogram;
  Tally of_warp[kWarps];
  struct {
    uint32_t bin;
    Tally before, within;
  } crossing;

  Key held[kMostHeld];
  Range held_range;
  int held_count;
  bool is_ranked;
  Mass masses[kMostRanked];
  Tally through[kMostRanked];  // The tally of each ranked token together with those before it.
  Key found;
  Mass found_mass;

  // One thread calls it, and a barrier must follow.
  __device__ void start(Row of_row, Scale its_scale, const Summary* its_summaries, int its_chunks, float lowest) {
    row = of_row;
    scale = its_scale;
    summaries = its_summaries;
    chunks = its_chunks;
    lowest_top = floor_of(lowest);
    held_count = kMostHeld + 1;
  }

  __device__ Range from(Key floor) const { return {floor, row.key(scale.top, 0)}; }
  __device__ bool holds(Range range) const {
    return held_count <= kMostHeld && held_range.low <= range.low && min(range.high, from(0).high) <= held_range.high;
  }
};

// This is a global and not an argument, so that functions which are not inlined know its address space.
__shared__ Search search;

// Calls `use(key, value)` for the range's tokens, for as long as `goes_on()` in the warp.
template <class Use, class GoesOn>
__device__ inline void visit_row(Range range, Use use, GoesOn goes_on) {
  const Row row = search.row;
  const int lane = threadIdx.x % 32;
  // Neighbouring chunks go to different warps, as likely tokens tend to have low ids.
  for (int first = threadIdx.x / 32; first < search.chunks; first += 64 * kWarps) {
    const auto is_wanted = [&](int chunk) {
      return chunk < search.chunks && row.key(search.summaries[chunk].top, chunk * kChunk) >= range.low;
    };
    uint64_t wanted = __ballot_sync(kAllLanes, is_wanted(first + lane * kWarps));
    wanted |= uint64_t{__ballot_sync(kAllLanes, is_wanted(first + (32 + lane) * kWarps))} << 32;
    while (wanted && __all_sync(kAllLanes, goes_on())) {
      int columns[kInFlight];
#pragma unroll
      for (int& column : columns) {
        column = wanted ? (first + (__ffsll(wanted) - 1) * kWarps) * kChunk + lane * kRun : row.width;
        wanted &= wanted - 1;
      }
      Run runs[kInFlight];
      row.load(columns, runs);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (columns[i] >= row.width) break;
#pragma unroll
        for (int j = 0; j < kRun; ++j) {
          if (const Key key = row.key(runs[i][j], columns[i] + j); range.has(key)) use(key, runs[i][j]);
        }
      }
    }
  }
}

template <class Use>
__device__ inline void visit_tokens(Range range, Use use) {
  if (!search.holds(range)) return visit_row(range, use, [] { return true; });
  for (int i = threadIdx.x; i < search.held_count; i += kThreads) {
    if (const Key key = search.held[i]; range.has(key)) use(key, value_of(key));
  }
}

// Each chunk's largest token, under the lowest key that it may have.
template <class Use>
__device__ inline void visit_tops(Range range, Use use) {
  for (int chunk = threadIdx.x; chunk < search.chunks; chunk += kThreads) {
    const float top = search.summaries[chunk].top;
    if (const Key key = search.row.key(top, min((chunk + 1) * kChunk, search.row.width) - 1); range.has(key))
      use(key, top);
  }
}

// Four lanes take a token.
__device__ inline void rank_held() {
  const int slot = threadIdx.x / 4, count = search.held_count;
  if (threadIdx.x < count)
    search.masses[threadIdx.x] = mass_of(search.scale.weight(value_of(search.held[threadIdx.x])));
  __syncthreads();
  if (threadIdx.x / 32 * 8 < count) {
    const Key key = search.held[slot];
    Tally through = 0;
#pragma unroll 4
    for (int other = threadIdx.x % 4; other < count; other += 4) {
      if (search.held[other] >= key) through = through + Tally{search.masses[other], 1};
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

// Narrows the range until it has at most `few` tokens. `visit(range, count, use)` is told how many to expect,
// or at first 0.
template <class Visit>
__device__ inline Cut narrow(Range range, Tally goal, uint32_t few, Visit visit) {
  Tally before = 0, within = 0;
  do {
    const int shift = max(64 - __clzll(range.high - range.low) - kBinBits, 0);
    // Ties would otherwise queue at one bin.
    uint32_t last_bin = 0;
    Tally pending = 0;
    visit(range, within.count, [&, scale = search.scale](Key key, float value) {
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
    const auto tops = [](Range range, uint32_t, auto use) { visit_tops(range, use); };
    const Cut of_tops = narrow(search.from(max(floor, search.lowest_top)), goal, kSpareChunks, tops);
    if (of_tops.reached) floor = of_tops.range.low;
    // Tokens lighter than this could not together make up what the goal leaves over.
    if (!goal.count && goal.mass < search.total - (search.total >> 16))
      floor = max(floor, search.scale.floor_at(weight_of(search.total - goal.mass) / (2 * search.row.width)));
    try_to_hold(search.from(floor));
  }
  if (search.is_ranked) return cut_ranked(floor, goal);
  return narrow(search.from(floor), goal, 1, [](Range range, uint32_t count, auto use) {
    if (count && count <= kMostHeld && !search.holds(range)) try_to_hold(range);
    visit_tokens(range, use);
  });
}

__device__ __noinline__ inline Mass mass_from(Key floor) {
  Mass mass = 0;
  visit_tokens({floor, ~Key{0}}, [&, scale = search.scale](Key, float x) { mass += mass_of(scale.weight(x)); });
  __syncthreads();
  return block_scan(Tally{mass}, search.of_warp, Sum()).total.mass;
}

// The one token of a cut's range.
__device__ inline Key token_in(Range range) {
  if (range.low == range.high) return range.low;
  if (!search.holds(range)) try_to_hold(range);
  for (int i = threadIdx.x; i < search.held_count; i += kThreads) {
    if (range.has(search.held[i])) search.found = search.held[i];
  }
  __syncthreads();
  return search.found;
}

}  // namespace neve::sampling

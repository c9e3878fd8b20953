// What a block keeps in shared memory while it searches a row (search.cuh).
#pragma once

#include <neve/sampling/random.cuh>

#include "summaries.cuh"

namespace neve::sampling {

constexpr int kWarps = kProposals, kThreads = 32 * kWarps;
constexpr int kBinBits = 11, kOwnBins = (1 << kBinBits) / kThreads;
constexpr int kMostHeld = 2048, kMostRanked = kThreads / 4;
constexpr int kListedTurns = 64;  // A warp looks at the summaries of so many of its chunks at once, two to a lane.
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

  alignas(8) uint8_t wanted_turns[kWarps][kListedTurns];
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
    return held_count <= kMostHeld && held_range.low <= range.low && range.high <= held_range.high;
  }
};

// This is a global and not an argument, so that functions which are not inlined know its address space.
__shared__ Search search;

}  // namespace neve::sampling

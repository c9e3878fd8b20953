// A block's passes over a range of a row's tokens: over those that it holds, or else over the chunks that may have any.
// One SM's instructions bound a pass, so it spends few on the tokens outside the range.
#pragma once

#include "search_state.cuh"

namespace neve::sampling {

constexpr int kInFlight = 8;  // Chunks that a warp loads at once.

// Up to `kInFlight` chunks, of each of which a lane has one run.
struct Batch {
  int first_column;
  uint64_t turns;  // A byte for each chunk: the turn in which the warp takes it.
  Run runs[kInFlight];

  __device__ int column(int i) const { return first_column + int(turns >> 8 * i & 255) * kWarps * kChunk; }
};

// Calls `use(batch)` in each warp with the chunks that may have a token from `floor` up, until it returns false.
template <class Use>
__device__ inline void visit_chunks(const Row& row, Key floor, Use use) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  // The warps take neighbouring chunks in turns, as likely tokens tend to have low ids.
  for (int first = warp; first < search.chunks; first += kListedTurns * kWarps) {
    const auto is_wanted = [&](int turn) {
      const int chunk = first + turn * kWarps;
      const float top = search.summaries[min(chunk, search.chunks - 1)].top;
      return row.key(top, chunk * kChunk) >= floor && chunk < search.chunks;
    };
    const bool wanted[] = {is_wanted(lane), is_wanted(32 + lane)};
    int count = 0;
#pragma unroll
    for (int i = 0; i < kListedTurns / 32; ++i) {
      const uint32_t lanes = __ballot_sync(kAllLanes, wanted[i]);
      if (wanted[i]) search.wanted_turns[warp][count + __popc(lanes & ((1u << lane) - 1))] = 32 * i + lane;
      count += __popc(lanes);
    }
    __syncwarp();
    for (int done = 0; done < count; done += kInFlight) {
      Batch batch{first * kChunk + lane * kRun};
      memcpy(&batch.turns, __builtin_assume_aligned(&search.wanted_turns[warp][done], kInFlight), kInFlight);
      int columns[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) columns[i] = done + i < count ? batch.column(i) : row.width;
      row.load(columns, batch.runs);
      if (!use(batch)) return;
    }
    __syncwarp();
  }
}

// Calls `use(key, value)` for the range's tokens, for as long as `goes_on()` in the warp.
template <class Use, class GoesOn>
__device__ inline void visit_row(Range range, Use use, GoesOn goes_on) {
  const Row row = search.row;
  const float low = value_of(range.low), high = value_of(range.high);
  visit_chunks(row, range.low, [&](const Batch& batch) {
    // A branch for each place would mostly be taken for a lane or two. So each lane marks its places that may be in
    // the range, and reads those again, from L1.
    uint32_t places = 0;
#pragma unroll
    for (int i = 0; i < kInFlight * kRun; ++i) {
      const float value = batch.runs[i / kRun][i % kRun];
      if (value >= low && !(value > high)) places |= 1u << i;
    }
    for (; places; places &= places - 1) {
      const unsigned place = __ffs(places) - 1, id = batch.column(place / kRun) + place % kRun;
      const float value = row[id];
      if (const Key key = row.key(value, id); range.has(key)) use(key, value);
    }
    return __all_sync(kAllLanes, goes_on());
  });
}

template <class Use>
__device__ inline void visit_held(Range range, Use use) {
  for (int i = threadIdx.x; i < search.held_count; i += kThreads) {
    if (const Key key = search.held[i]; range.has(key)) use(key, value_of(key));
  }
}

template <class Use>
__device__ inline void visit_tokens(Range range, Use use) {
  if (search.holds(range)) visit_held(range, use);
  else visit_row(range, use, [] { return true; });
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

// A thread's part of the mass from `floor` up. It has no branches, so that the tokens' latencies overlap.
__device__ inline Mass row_mass_from(Key floor) {
  const Row row = search.row;
  const Scale scale = search.scale;
  const int last_tie = row.id(floor);
  const float tied = value_of(floor), above = value_of(floor + (Key{1} << 32));
  Mass mass = 0;
  visit_chunks(row, floor, [&](const Batch& batch) {
#pragma unroll
    for (int i = 0; i < kInFlight * kRun; ++i) {
      const float value = batch.runs[i / kRun][i % kRun], weight = scale.weight(value);
      const bool counts = value >= (last_tie - batch.column(i / kRun) >= i % kRun ? tied : above);
      mass += mass_of(counts ? weight : 0);
    }
    return true;
  });
  return mass;
}

__device__ __noinline__ inline Mass mass_from(Key floor) {
  Mass mass = 0;
  if (const Range range = search.from(floor); !search.holds(range)) mass = row_mass_from(floor);
  else visit_held(range, [&, scale = search.scale](Key, float x) { mass += mass_of(scale.weight(x)); });
  __syncthreads();
  return block_scan(Tally{mass}, search.of_warp, Sum()).total.mass;
}

}  // namespace neve::sampling

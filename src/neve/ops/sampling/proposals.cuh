// Draws from a whole row without reading it: a chunk by its mass, and then a token of that chunk.
// The first such proposal that the filters keep is a draw from what they keep.
#pragma once

#include "search.cuh"

namespace neve::sampling {

constexpr Key kNoToken = 0;

struct Proposals {
  Mass before[kThreads];  // The mass of the chunks before those that a thread added up.
  Key keys[kProposals];

  __device__ static int own_chunks(int chunks) { return ceil_div(chunks, kThreads); }
  __device__ static Mass chunk_mass(Scale scale, Summary chunk) {
    return mass_of(chunk.weight * scale.weight(chunk.top));
  }

  // Returns the mass of the row, or of the chunks whose largest value is at least `least`.
  __device__ Mass add_up(Scale scale, const Summary* summaries, int chunks, float least = -kInfinity) {
    const int first = threadIdx.x * own_chunks(chunks), end = min(first + own_chunks(chunks), chunks);
    Mass thread_mass = 0;
    for (int chunk = first; chunk < end; ++chunk) {
      if (const Summary summary = summaries[chunk]; summary.top >= least) thread_mass += chunk_mass(scale, summary);
    }
    const auto scanned = block_scan(Tally{thread_mass}, search.of_warp, Sum());
    before[threadIdx.x] = scanned.before.mass;
    return scanned.total.mass;
  }

  // Each warp makes one, with bits of its own.
  __device__ void make(ulonglong2 bits) {
    const int lane = threadIdx.x % 32;
    Mass target = share_of(search.total, bits.x);
    int passed = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) passed += before[32 * i + lane] <= target;
    const int owner = redux_add(passed) - 1;
    int chunk = owner * own_chunks(search.chunks);
    target -= before[owner];
    for (Mass mass; (mass = chunk_mass(search.scale, search.summaries[chunk])) <= target; ++chunk) target -= mass;

    const int column[] = {chunk * kChunk + lane * kRun};
    Run run[1];
    search.row.load(column, run);
    const Scale scale = Scale::from(search.summaries[chunk].top, search.scale.factor);
    Mass masses[kRun], thread_mass = 0;
#pragma unroll
    for (int j = 0; j < kRun; ++j) thread_mass += masses[j] = mass_of(scale.weight(run[0][j]));
    const Mass through = warp_scan(thread_mass, Sum());
    // It wraps around in the lanes after the token's.
    target = share_of(__shfl_sync(kAllLanes, through, 31), bits.y) - (through - thread_mass);
#pragma unroll
    for (int j = 0; j < kRun; target -= masses[j++]) {
      if (target < masses[j]) keys[threadIdx.x / 32] = search.row.key(run[0][j], column[0] + j);
    }
    __syncthreads();
  }

  // A bound on the mass before a token, from the summaries alone: all else in the chunks that reach its value.
  __device__ Mass most_before(Key key) {
    __syncthreads();
    const float value = value_of(key);
    const Mass of_chunks = add_up(search.scale, search.summaries, search.chunks, value);
    // The summaries and the tokens' own masses are rounded differently, by less than 2^-16 of the row's mass.
    return of_chunks + (search.total >> 14) - mass_of(search.scale.weight(value));
  }

  // The first from `floor` up that has less than `limit` before it, or before its ties.
  __device__ Key first_kept(Key floor, Mass limit, bool keeps_ties) {
#pragma unroll 1
    for (const Key key : keys) {
      if (key < floor) continue;
      floor = (keeps_ties ? key | ~uint32_t{0} : key) + 1;
      if (limit == kAnyMass || most_before(key) < limit || mass_from(floor) < limit) return key;
    }
    return kNoToken;
  }
};

}  // namespace neve::sampling

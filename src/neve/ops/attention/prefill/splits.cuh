// Chooses into how many pieces the items of some bands are cut along their keys, with a thread for each band.
//
// Items are cut where they exceed a block's share, and where they would leave most blocks idle in the last wave. The
// cuts follow from the lengths alone, so which block takes which ticket changes no bit.
#pragma once

#include "problem.cuh"

namespace neve::prefill {

// What some bands take of the list.
struct Taken {
  int bands, tickets, slots;
};

// A band's work before any cut.
struct Work {
  int items, longest;
  float steps;
};

// What the bands before the thread's own take, with the longest first, and what all take. One without work takes
// nothing.
__device__ inline Scanned<Taken> claim(int bands, Work work, int splits) {
  struct alignas(16) Claim {
    int longest, tickets, slots;
  };
  __shared__ Claim claims[kListThreads];
  claims[threadIdx.x] = {work.longest, work.items * splits, splits > 1 ? work.items * splits : 0};
  Scanned<Taken> sums{{}, {__syncthreads_count(work.items > 0)}};
  if (sums.total.bands == 0) return sums;
#pragma unroll 4
  for (int i = 0; i < bands; ++i) {
    const Claim other = claims[i];
    if (other.longest + (i < threadIdx.x) > work.longest) {
      ++sums.before.bands;
      sums.before.tickets += other.tickets;
      sums.before.slots += other.slots;
    }
    sums.total.tickets += other.tickets;
    sums.total.slots += other.slots;
  }
  __syncthreads();
  return sums;
}

// Of 32 ways to cut the longest item, each lane estimates one's time, in steps. Returns the best one's longest piece.
__device__ inline int choose_piece_steps(const Problem& p, int bands, Work work, int free_slots) {
  // What an item costs beside its steps, and a piece's partial results when they are written and when merged.
  constexpr float kItemSteps = 0.5f, kWriteSteps = 1, kMergeSteps = 0.08f;
  __shared__ Work works[kListThreads];
  __shared__ int scratch[kListWarps];
  __shared__ float sums[kListWarps][3][32];
  works[threadIdx.x] = work;
  const int longest = max(block_scan(work.longest, scratch, Max()).total, 1);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int ways = lane + 1 + max(lane - 19, 0) * 8, piece_steps = ceil_div<uint32_t>(longest, ways);
  float steps = 0, pieces = 0, slots = 0;
#pragma unroll 1
  for (int i = warp; i < bands; i += kListWarps) {
    const float splits = ceil_div<uint32_t>(works[i].longest, piece_steps);
    steps += works[i].steps;
    pieces += works[i].items * splits;
    slots += splits > 1 ? works[i].items * splits : 0;
  }
  sums[warp][0][lane] = steps;
  sums[warp][1][lane] = pieces;
  sums[warp][2][lane] = slots;
  __syncthreads();
  steps = pieces = slots = 0;
#pragma unroll
  for (const auto& sum : sums) {
    steps += sum[0][lane];
    pieces += sum[1][lane];
    slots += sum[2][lane];
  }

  const float mean = __fdividef(steps + slots * kWriteSteps, pieces) + kItemSteps;
  const float waves = ceilf(__fdividef(pieces - 0.5f, p.blocks));
  float time = fmaxf(waves * mean, piece_steps + kItemSteps + (lane ? kWriteSteps : 0));
  // More than eight pieces are merged by teams of lanes (merge.cuh).
  const int merge_turns = max(min(ways, 8), ways / 8);
  // A cut must gain more than the estimate's error.
  if (lane) time = slots <= free_slots ? 1.05f * time + kWriteSteps + kMergeSteps * merge_turns : kInfinity;
  return __shfl_sync(kAllLanes, piece_steps, redux_min((__float_as_uint(time) & ~31u) | lane) % 32);
}

// Returns the number of pieces for each item of the thread's band. With `batch_invariant` there are no slots, and so
// no cuts. `all_steps` is given if other bands follow these, and counts them too.
__device__ inline int choose_splits(const Problem& p, int bands, Work work, Taken earlier, float all_steps = 0) {
  __shared__ float step_scratch[kListWarps];
  __shared__ int slot_scratch[kListWarps];
  const int free_slots = p.slot_count - earlier.slots;
  if (free_slots == 0) return 1;
  const auto splits_for = [&](int piece_steps) { return max(ceil_div<uint32_t>(work.longest, piece_steps), 1u); };
  const float steps = all_steps > 0 ? all_steps : block_scan(work.steps, step_scratch, Sum()).total;
  // A little more than a share, as a second wave has its cost.
  const int splits = splits_for(__fdividef(1.1f * steps, p.blocks) + 3);
  const auto [before, all] = claim(bands, work, splits);
  if (all_steps > 0 && all.slots <= free_slots) return splits;
  const int tickets = work.items * splits, in_last_wave = (earlier.tickets + all.tickets) % p.blocks;
  const bool settled = before.tickets + tickets <= all.tickets - in_last_wave && all.slots <= free_slots;
  const int taken_slots = block_scan(settled && splits > 1 ? tickets : 0, slot_scratch, Sum()).total;
  const int last_piece_steps = choose_piece_steps(p, bands, settled ? Work{} : work, free_slots - taken_slots);
  return settled ? splits : splits_for(last_piece_steps);
}

}  // namespace neve::prefill

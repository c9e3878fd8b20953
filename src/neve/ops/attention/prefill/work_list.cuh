// The small kernel that orders a batch's items, on the device, and numbers them with tickets.
//
// A request's tiles form one band, or a few, and the bands with the longest tiles come first. Items are cut into pieces
// where they exceed a block's share, and where they would leave most blocks idle in the last wave. The cuts follow from
// the lengths alone, so which block takes which ticket changes no bit. With `batch_invariant` there are none.
#pragma once

#include <neve/ptx/grid.cuh>

#include "schedule.cuh"

namespace neve::prefill {

constexpr int kListWarps = 8, kListThreads = kListWarps * 32;
constexpr int kMostBands = 32;  // A batch of fewer requests than this is cut into at most so many bands.

// Where a wave holds several requests, the last one's long tiles would start late. Each request's tiles are then
// sorted in bands: 2 x 2000 tokens with 8/1 heads take 37 us and not 49 (H100). After a few waves that gains nothing.
inline int log_bands_of(const Problem& p) {
  constexpr int kMostWaves = 4;
  const int64_t items = int64_t{p.tokens} * (p.layout == Layout::kDense ? p.requests : 1) * p.q_heads.value / kRows;
  const bool few = items <= std::min(kMostWaves, p.requests) * p.blocks;
  return few && p.requests > 1 ? floor_log2(kMostBands / p.requests) : 0;
}

// A band's work before any cut.
struct Work {
  int items, longest;
  float steps;
};

// A band's place in the order, what the bands before it take, and what all take.
struct Claims {
  int rank, earlier_tickets, earlier_slots, tickets, slots;
};

__device__ inline Claims claim(int bands, Work work, int splits) {
  struct alignas(16) Claim {
    int longest, tickets, slots;
  };
  __shared__ Claim claims[kListThreads];
  claims[threadIdx.x] = {work.longest, work.items * splits, splits > 1 ? work.items * splits : 0};
  __syncthreads();
  Claims sums{};
#pragma unroll 4
  for (int i = 0; i < bands; ++i) {
    const Claim other = claims[i];
    if (other.longest + (i < threadIdx.x) > work.longest) {
      ++sums.rank;
      sums.earlier_tickets += other.tickets;
      sums.earlier_slots += other.slots;
    }
    sums.tickets += other.tickets;
    sums.slots += other.slots;
  }
  __syncthreads();
  return sums;
}

// Of 32 ways to cut the longest item, each lane estimates one's time, in steps. Returns the best one's longest piece.
__device__ inline int choose_piece_steps(const Problem& p, Work work, int free_slots) {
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
  for (int i = warp; i < p.bands; i += kListWarps) {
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
  // A cut must gain more than the estimate's error.
  if (lane) time = slots <= free_slots ? 1.05f * time + kWriteSteps + kMergeSteps * ways : kInfinity;
  return __shfl_sync(kAllLanes, piece_steps, __reduce_min_sync(kAllLanes, (__float_as_uint(time) & ~31u) | lane) % 32);
}

// Returns the number of split-KV pieces for each item of the thread's band.
__device__ inline int choose_splits(const Problem& p, Work work) {
  __shared__ float step_scratch[kListWarps];
  __shared__ int slot_scratch[kListWarps];
  const auto splits_for = [&](int piece_steps) { return max(ceil_div<uint32_t>(work.longest, piece_steps), 1u); };
  // A little more than a share, as a second wave has its cost.
  const int splits = splits_for(__fdividef(1.1f * block_scan(work.steps, step_scratch, Sum()).total, p.blocks) + 3);
  const Claims claims = claim(p.bands, work, splits);
  const int tickets = work.items * splits, whole_waves = claims.tickets - claims.tickets % p.blocks;
  const bool settled = claims.earlier_tickets + tickets <= whole_waves && claims.slots <= p.slot_count;
  const int taken_slots = block_scan(settled && splits > 1 ? tickets : 0, slot_scratch, Sum()).total;
  const int last_piece_steps = choose_piece_steps(p, settled ? Work{} : work, p.slot_count - taken_slots);
  return settled ? splits : splits_for(last_piece_steps);
}

__device__ inline void list_rope_turns(const Problem& p) {
  constexpr double kTurn = 6.283185307179586;
  for (int pair = threadIdx.x; pair < p.q.width / 2; pair += kListThreads) {
    const double turns = exp(-2.0 * pair / p.q.width * log(p.rope_theta)) / (p.rope_scale * kTurn);
    p.work_list->turns[pair] = static_cast<uint64_t>((turns - floor(turns)) * 0x1p64);
  }
}

// The thread's band in a run of `kListThreads`, and the totals up to that run's end.
struct Placed {
  Band band;
  int rank;
  OwnedTokens owned;
  int tickets, slots;
};

// Sorts the run of bands from `first`, a thread each. A batch of more than one run is never cut.
__device__ inline Placed place_bands(const Problem& p, int first, Lengths lengths, OwnedTokens owned, int tickets) {
  __shared__ int scratch[kListWarps];
  const int index = first + threadIdx.x, log_bands = p.log_bands_per_request;
  const int later_bands = ~index & ((1 << log_bands) - 1);
  Request r{index >> log_bands, 0, p.tokens, lengths.keys, lengths.first_page};
  if (p.layout != Layout::kDense) {
    // Only a request's last band counts its tokens, so that all its bands find the same start.
    const Scanned<int> offsets = block_scan(later_bands ? 0 : lengths.end_token, scratch, Max());
    r.first_token = max(offsets.before, owned.end);
    r.queries = max(lengths.end_token - r.first_token, 0);
    owned.end = max(offsets.total, owned.end);
  }

  Band band{r};
  if (index < p.bands && r.queries >= p.fewest_queries) {
    const int tiles = ceil_div<uint32_t>(r.queries * p.group.value, kRows);
    // Tiles of much the same length stay together, to share their keys in L2.
    const bool steep = 2 * keys_of_tile(p, r, 0).steps <= keys_of_tile(p, r, tiles - 1).steps;
    const int band_tiles = steep ? ceil_div<uint32_t>(tiles, 1 << log_bands) : tiles;
    const int end_tile = max(tiles - later_bands * band_tiles, 0);
    band.first_tile = max(end_tile - band_tiles, 0);
    band.row_tiles = end_tile - band.first_tile;
  }
  Work work{};
  if (band.row_tiles > 0) {
    const int top = keys_of_tile(p, r, band.first_tile).steps;
    const int bottom = keys_of_tile(p, r, band.first_tile + band.row_tiles - 1).steps;
    work = {band.row_tiles * p.kv_heads, max(top, bottom)};
    work.steps = work.items * 0.5f * (top + bottom);
    const int section_heads = top == bottom ? 1 : ceil_div<uint32_t>(2 * p.blocks, band.row_tiles);
    band.section_heads = min(section_heads, p.kv_heads);
  }
  band.splits = p.slot_count > 0 && p.bands <= kListThreads ? choose_splits(p, work) : 1;
  band.piece_steps = ceil_div<uint32_t>(work.longest, band.splits);

  const Claims claims = claim(min(p.bands - first, kListThreads), work, band.splits);
  band.first_ticket = tickets + claims.earlier_tickets;
  band.first_slot = claims.earlier_slots;
  band.end_ticket = band.first_ticket + work.items * band.splits;
  return {band, claims.rank, owned, tickets + claims.tickets, claims.slots};
}

// It runs as one block. The first run is placed while the previous kernel runs, and again if that changed the lengths.
__global__ void __launch_bounds__(kListThreads) work_list_kernel(const __grid_constant__ Problem p) {
  admit_next_kernel();
  const auto read = [&](int band) {
    return band < p.bands ? read_lengths(p, band >> p.log_bands_per_request) : Lengths{};
  };
  Placed earlier{};
  bool early = NEVE_ARCH >= 90;
#pragma unroll 1
  for (int first = 0; first == 0 || first < p.bands;) {
    const int index = first + threadIdx.x, first_token = query_offset(p, 0);
    const Lengths lengths = read(index);
    if (first == 0) earlier.owned = {first_token, first_token};
    const Placed placed = place_bands(p, first, lengths, earlier.owned, earlier.tickets);
    if (early) {
      early = false;
      await_previous_kernel();
      fence_acquire_gpu();
      if (__syncthreads_or((read(index) != lengths) | (query_offset(p, 0) != first_token))) continue;
    }
    if (index < p.bands) p.work_list->bands[first + placed.rank] = placed.band;
    earlier = placed;
    first += kListThreads;
  }
  for (int i = threadIdx.x; i < earlier.slots * kConsumers; i += kListThreads) {
    p.slots[i / kConsumers].of_warp[i % kConsumers].finished_pieces = 0;
  }
  if (threadIdx.x == 0) {
    p.work_list->next_ticket = 0;
    p.work_list->owned = earlier.owned;
  }
  if (p.rotates) list_rope_turns(p);
}

}  // namespace neve::prefill

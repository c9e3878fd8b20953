// The small kernel that orders a batch's items, on the device, and numbers them with tickets.
//
// Long requests come first. Where there are too few items to keep the blocks busy, the long ones are cut into
// pieces. The cuts follow from the lengths alone, so which block takes which ticket changes no bit. With
// `batch_invariant` there are none.
#pragma once

#include <neve/ptx/grid.cuh>

#include "prefill_schedule.cuh"

namespace neve::prefill {

constexpr int kPlanWarps = 8, kPlanThreads = kPlanWarps * 32;

// A request's work before any cut.
struct Work {
  int items, longest;
  float steps;
};

// Of 32 ways to cut the longest item, each lane estimates one's time, in steps. Returns the best one's longest piece.
__device__ inline int choose_piece_steps(const Problem& p, const Work* works, int longest) {
  // What an item costs beside its steps, and a piece's partial results when they are written and when merged.
  constexpr float kItemSteps = 0.5f, kWriteSteps = 1, kMergeSteps = 0.75f;
  __shared__ float sums[kPlanWarps][3][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, piece_steps = ceil_div<uint32_t>(longest, lane + 1);
  float steps = 0, pieces = 0, slots = 0;
#pragma unroll 1
  for (int i = warp; i < p.requests; i += kPlanWarps) {
    const float splits = ceil_div<uint32_t>(works[i].longest, piece_steps);
    steps += works[i].steps, pieces += works[i].items * splits, slots += splits > 1 ? works[i].items * splits : 0;
  }
  sums[warp][0][lane] = steps, sums[warp][1][lane] = pieces, sums[warp][2][lane] = slots;
  __syncthreads();
  steps = pieces = slots = 0;
#pragma unroll
  for (const auto& sum : sums) steps += sum[0][lane], pieces += sum[1][lane], slots += sum[2][lane];

  const float mean = __fdividef(steps + slots * kWriteSteps, pieces) + kItemSteps;
  const float waves = ceilf(__fdividef(pieces - 0.5f, p.blocks));
  float time = fmaxf(waves * mean, piece_steps + kItemSteps + (lane ? kWriteSteps : 0));
  // A cut must gain more than the estimate's error.
  if (lane) time = slots <= p.slot_count ? 1.05f * time + kMergeSteps * (lane + 1) : kInfinity;
  return __shfl_sync(kAllLanes, piece_steps, __reduce_min_sync(kAllLanes, (__float_as_uint(time) & ~31u) | lane) % 32);
}

__device__ inline void plan_rope(const Problem& p) {
  constexpr double kTurn = 6.283185307179586;
  for (int pair = threadIdx.x; pair < p.q.width / 2; pair += kPlanThreads) {
    const double turns = exp(-2.0 * pair / p.q.width * log(p.rope_theta)) / (p.rope_scale * kTurn);
    p.plan->turns[pair] = static_cast<uint64_t>((turns - floor(turns)) * 0x1p64);
  }
}

// The thread's request in a run of `kPlanThreads`, and the totals up to that run's end.
struct Placed {
  PlannedRequest planned;
  int rank;
  OwnedTokens owned;
  int tickets, slots;
};

// Sorts the run of requests from `first`, a thread each. A batch of more than one run is never cut.
__device__ inline Placed place_requests(const Problem& p, int first, Lengths lengths, OwnedTokens owned, int tickets) {
  struct alignas(16) Claim {
    int longest, tickets, slots;
  };
  __shared__ Work works[kPlanThreads];
  __shared__ Claim claims[kPlanThreads];
  __shared__ int scan_scratch[2][kPlanWarps];

  const int count = min(p.requests - first, kPlanThreads), index = first + threadIdx.x;
  Request r{index, 0, p.tokens, lengths.keys, lengths.first_page};
  if (p.layout != Layout::kDense) {
    const Scanned<int> offsets = block_scan(lengths.end_token, scan_scratch[0], Max());
    r.first_token = max(offsets.before, owned.end);
    r.queries = max(lengths.end_token - r.first_token, 0);
    owned.end = max(offsets.total, owned.end);
  }

  PlannedRequest planned{r, tickets};
  Work work{};
  if (index < p.requests && r.queries >= p.fewest_queries) {
    planned.row_tiles = ceil_div<uint32_t>(r.queries * p.group.value, kRows);
    const int top = keys_of_tile(p, r, 0).steps, bottom = keys_of_tile(p, r, planned.row_tiles - 1).steps;
    work = {planned.row_tiles * p.kv_heads, max(top, bottom)};
    work.steps = work.items * 0.5f * (top + bottom);
    const int section_heads = top == bottom ? 1 : ceil_div<uint32_t>(2 * p.blocks, planned.row_tiles);
    planned.section_heads = min(section_heads, p.kv_heads);
  }
  planned.splits = 1;
  if (p.slot_count > 0 && p.requests <= kPlanThreads) {
    works[threadIdx.x] = work;
    const int longest = max(block_scan(work.longest, scan_scratch[1], Max()).total, 1);
    planned.splits = max(ceil_div<uint32_t>(work.longest, choose_piece_steps(p, works, longest)), 1u);
  }
  planned.piece_steps = ceil_div<uint32_t>(work.longest, planned.splits);

  const int own_tickets = work.items * planned.splits;
  claims[threadIdx.x] = {work.longest, own_tickets, planned.splits > 1 ? own_tickets : 0};
  __syncthreads();
  int rank = 0, slots = 0;
  for (int i = 0; i < count; ++i) {
    const Claim other = claims[i];
    if (other.longest + (i < threadIdx.x) > work.longest) {
      ++rank, planned.first_ticket += other.tickets, planned.first_slot += other.slots;
    }
    tickets += other.tickets, slots += other.slots;
  }
  planned.end_ticket = planned.first_ticket + own_tickets;
  __syncthreads();
  return {planned, rank, owned, tickets, slots};
}

// One block. The first run is placed while the previous kernel runs, and again only if that changed the lengths.
__global__ void __launch_bounds__(kPlanThreads) plan_kernel(const __grid_constant__ Problem p) {
  admit_next_kernel();
  const auto read = [&](int index) { return index < p.requests ? read_lengths(p, index) : Lengths{}; };
  Placed earlier{};
  bool early = NEVE_ARCH >= 90;
#pragma unroll 1
  for (int first = 0; first == 0 || first < p.requests;) {
    const int index = first + threadIdx.x, first_token = query_offset(p, 0);
    const Lengths lengths = read(index);
    if (first == 0) earlier.owned = {first_token, first_token};
    const Placed placed = place_requests(p, first, lengths, earlier.owned, earlier.tickets);
    if (early) {
      early = false;
      await_previous_kernel();
      fence_acquire_gpu();
      if (__syncthreads_or((read(index) != lengths) | (query_offset(p, 0) != first_token))) continue;
    }
    if (index < p.requests) p.plan->requests[first + placed.rank] = placed.planned;
    earlier = placed;
    first += kPlanThreads;
  }
  for (int i = threadIdx.x; i < earlier.slots * kConsumers; i += kPlanThreads) p.slots[0][i].finished_pieces = 0;
  if (threadIdx.x == 0) p.plan->next_ticket = p.blocks, p.plan->owned = earlier.owned;
  if (p.rotates) plan_rope(p);
}

}  // namespace neve::prefill

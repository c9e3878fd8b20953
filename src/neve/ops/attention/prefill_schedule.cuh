// Orders a batch's items, on the device, and deals them out.
//
// A small kernel numbers the items with tickets, and a block takes the next ticket as its item nears its end.
// Long requests come first. Within one, KV heads come in sections of about two items for each block, and a
// section's longest tiles first: so items that run together share keys in L2, and the last ones are short.
//
// Where there are too few items to keep the blocks busy, the long ones are cut into pieces. The cuts follow from
// the lengths alone, so which block takes which ticket changes no bit. With `batch_invariant` there are none.
#pragma once

#include <neve/ptx/grid.cuh>

#include "prefill_problem.cuh"

namespace neve::prefill {

constexpr int kPlanWarps = 8, kPlanThreads = kPlanWarps * 32;

struct KeyRun {
  int first_key, steps;
};

// Even no keys take a step, after which the zeros are written.
__device__ inline KeyRun keys_of_tile(const Problem& p, const Request& r, int row_tile) {
  const int end_row = min((row_tile + 1) * kRows, r.queries * p.group.value);
  const int first_key = r.first_key(p, p.group.divide(row_tile * kRows).quotient) & -kWindowAlignment;
  const int end_key = r.end_key(p, p.group.divide(end_row - 1).quotient);
  return {first_key, static_cast<int>(ceil_div<uint32_t>(max(end_key - first_key, 1), kKeys))};
}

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

// One block. It sorts the requests a thread each, so in runs of `kPlanThreads`; more than one run is never cut.
__global__ void __launch_bounds__(kPlanThreads) plan_kernel(const __grid_constant__ Problem p) {
  struct alignas(16) Claim {
    int longest, tickets, slots;
  };
  __shared__ Work works[kPlanThreads];
  __shared__ Claim claims[kPlanThreads];
  __shared__ int scan_scratch[2][kPlanWarps];
  admit_next_kernel();
  await_previous_kernel();

  OwnedTokens owned{query_offset(p, 0), query_offset(p, 0)};
  int earlier_tickets = 0;
#pragma unroll 1
  for (int first = 0; first < p.requests; first += kPlanThreads) {
    const int count = min(p.requests - first, kPlanThreads), index = first + threadIdx.x;
    const Lengths lengths = index < p.requests ? read_lengths(p, index) : Lengths{};
    Request r{index, 0, p.tokens, lengths.keys, lengths.first_page};
    if (p.layout != Layout::kDense) {
      const Scanned<int> offsets = block_scan(lengths.end_token, scan_scratch[0], Max());
      r.first_token = max(offsets.before, owned.end);
      r.queries = max(lengths.end_token - r.first_token, 0);
      owned.end = max(offsets.total, owned.end);
    }

    const bool ours = index < p.requests && r.queries >= p.fewest_queries;
    PlannedRequest planned{r};
    Work work{};
    if (ours) {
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

    const int tickets = work.items * planned.splits;
    claims[threadIdx.x] = {work.longest, tickets, planned.splits > 1 ? tickets : 0};
    __syncthreads();
    int rank = 0, slots = 0;
    planned.first_ticket = earlier_tickets;
    for (int i = 0; i < count; ++i) {
      const Claim other = claims[i];
      if (other.longest + (i < threadIdx.x) > work.longest) {
        ++rank, planned.first_ticket += other.tickets, planned.first_slot += other.slots;
      }
      earlier_tickets += other.tickets, slots += other.slots;
    }
    planned.end_ticket = planned.first_ticket + tickets;
    if (index < p.requests) p.plan->requests[first + rank] = planned;
    for (int i = threadIdx.x; i < slots * kConsumers; i += kPlanThreads) p.slots[0][i].finished_pieces = 0;
    __syncthreads();
  }
  if (threadIdx.x == 0) p.plan->next_ticket = p.blocks, p.plan->owned = owned;
  if (p.rotates) plan_rope(p);
}

// Turns one warp's tickets into items.
class Dealer {
 public:
  __device__ void draw(const Problem& p) { ticket_ = uniform(threadIdx.x % 32 ? 0 : atomicAdd(&p.plan->next_ticket, 1)); }

  __device__ void deal(const Problem& p, Item& item) {
    for (int passed = 32; passed == 32; request_ += passed) {
      const int index = request_ + threadIdx.x % 32;
      passed = __popc(__ballot_sync(kAllLanes, index < p.requests && p.plan->requests[index].end_ticket <= ticket_));
    }
    if (request_ < p.requests) describe(p, item);
    else item.steps = 0;
  }

 private:
  __device__ void describe(const Problem& p, Item& item) const {
    const PlannedRequest& planned = p.plan->requests[request_];
    const uint32_t per_head = planned.row_tiles * planned.splits, number = ticket_ - planned.first_ticket;
    // The first section takes the remainder, so that the last is whole.
    const uint32_t heads = planned.section_heads, later_heads = p.kv_heads - 1 - number / per_head;
    const uint32_t end_head = p.kv_heads - later_heads / heads * heads, size = min(end_head, heads);
    const uint32_t in_section = number - (end_head - size) * per_head, in_head = in_section / size;
    const int kv_head = end_head - size + in_section - in_head * size;
    const int from_last = in_head / planned.splits, piece = in_head - from_last * planned.splits;
    const int row_tile = planned.row_tiles - 1 - from_last;

    const Request& r = item.request = planned.request;
    const KeyRun run = keys_of_tile(p, r, row_tile);
    const int first_step = piece * planned.piece_steps;
    // Under a window a middle tile may be the longest, so the last piece takes whatever is left.
    item.pieces = planned.splits == 1 ? 1 : min(ceil_div<uint32_t>(run.steps, planned.piece_steps), planned.splits);
    item.piece = piece;
    item.first_slot = planned.first_slot + (kv_head * planned.row_tiles + row_tile) * planned.splits;
    item.first_key = run.first_key + first_step * kKeys;
    item.steps = piece + 1 == item.pieces ? run.steps - first_step : planned.piece_steps;
    // A tile may be too short to need this piece. It then takes one step over no keys, and is not written.
    if (piece >= item.pieces) item.first_key = r.keys, item.steps = 1;
    item.kv_head = kv_head;
    item.first_row = row_tile * kRows;
    item.rows = min(r.queries * p.group.value - row_tile * kRows, kRows);
    item.factor = p.scale * p.k_scale[kv_head] * (p.softcap != 0 ? 1 : kLog2E);
    item.first_plain_key = r.first_key(p, item.place(p, kRows).query);
    item.end_plain_key = min(r.end_key(p, item.place(p, 0).query), p.mask.first_key_with_bits(r)) - kKeys + 1;
  }

  int ticket_ = blockIdx.x, request_ = 0;
};

}  // namespace neve::prefill

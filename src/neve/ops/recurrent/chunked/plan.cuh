// Lists the work of the requests that go by chunks. One block does it, as only the device knows their lengths.
#pragma once

#include <cuda.h>
#include <neve/ptx/grid.cuh>

#include "stage.cuh"

namespace neve::recurrent::chunked {

// The parts of cut requests come first and in order. Whole requests follow, roughly from the longest down.
struct alignas(sizeof(Segment)) Plan {
  int count, cut_count;
  int groups;      // Those of a block that work. With fewer, a head has more blocks and each chunk takes less time.
  int tickets[2];  // The items that have been dealt out after each block's first: for the summaries, and for the
                   // results.

  __device__ Segment* segments() const { return reinterpret_cast<Segment*>(const_cast<Plan*>(this) + 1); }
};

struct Work {
  Plan* plan;
  // Each part has a state here. A delta rule's is followed by its transition matrix, and a scan's by its decay.
  States summaries;
  int most_parts, least_gain, sm_count;
  struct {
    CUtensorMap q, k, v, out;
  } maps;
};

constexpr int kPlanWarps = 8, kLeastCutChunks = 2048 / kChunk;

template <class Visit>
__device__ inline void for_each_long_request(const Problem& p, Visit visit) {
  __shared__ int of_warps[kPlanWarps];
#pragma unroll 1
  for (int first = 0, start = 0; first < p.requests.count; first += 32 * kPlanWarps) {
    const int index = min(first + int(threadIdx.x), p.requests.count - 1);
    const Request request = p.requests.read(index, [&] {
      const int own = max(start, p.requests.offset(index));
      const Scanned<int> largest = block_scan(own, of_warps, Max());
      start = largest.total;
      return max(largest.before, own);
    });
    if (index == first + threadIdx.x && request.initial_slot >= 0 && request.length() > p.longest_by_tokens)
      visit(request, ceil_div(request.length() - p.requests.kept + 1, kChunk));
    __syncthreads();
  }
}

// Lengths within a quarter of each other are not told apart, and longer ones come first.
constexpr int kBuckets = 128;
__device__ inline int bucket_of(int chunks) { return kBuckets - 1 - ((__float_as_int(chunks) >> 21) - 4 * 127); }

__global__ void __launch_bounds__(32 * kPlanWarps)
    plan_kernel(const __grid_constant__ Problem p, const __grid_constant__ Work work) {
  __shared__ int total, longest, cut_count, buckets[kBuckets], of_warps[kPlanWarps];
  if (threadIdx.x < kBuckets) buckets[threadIdx.x] = 0;
  if (threadIdx.x == 0) total = longest = cut_count = 0;
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();

  for_each_long_request(p, [&](const Request&, int chunks) {
    atomicAdd(&total, chunks);
    atomicMax(&longest, chunks);
  });
  // Parts of this many chunks would give each SM one. Joining n parts takes n steps, hence the root.
  const int share = ceil_div(max(total, 1), max(work.most_parts, 1));
  const bool cuts = work.most_parts > 0 && longest >= kLeastCutChunks && longest / work.least_gain >= share;
  const auto parts_of = [&](int chunks) { return cuts ? clamp(chunks / share, 1, int(sqrtf(chunks))) : 1; };
  const auto whole = [](const Request& request) {
    return Segment{
        request.index, request.first, request.first, request.end, request.is_fresh ? -1 : request.initial_slot, 0, 1};
  };

  for_each_long_request(p, [&](const Request& request, int chunks) {
    const int parts = parts_of(chunks);
    if (parts == 1) return void(atomicAdd(&buckets[bucket_of(chunks)], 1));
    Segment* to = work.plan->segments() + atomicAdd(&cut_count, parts);
    Segment segment = whole(request);
#pragma unroll 1
    for (segment.parts = parts; segment.part < parts; ++segment.part, segment.first = segment.end) {
      const int own = chunks / parts + (segment.part < chunks % parts);
      segment.end = segment.is_last() ? request.end : segment.first + own * kChunk;
      *to++ = segment;
    }
  });
  const Scanned<int> places = block_scan(threadIdx.x < kBuckets ? buckets[threadIdx.x] : 0, of_warps, Sum());
  if (threadIdx.x < kBuckets) buckets[threadIdx.x] = cut_count + places.before;
  __syncthreads();
  for_each_long_request(p, [&](const Request& request, int chunks) {
    if (parts_of(chunks) == 1) work.plan->segments()[atomicAdd(&buckets[bucket_of(chunks)], 1)] = whole(request);
  });

  // Halving the blocks pays while the longest request, and not the sum of all, decides the time.
  const int64_t sum = int64_t{total} * p.heads.value * ceil_div(p.v.width, kGroups * kGroupValues);
  const bool halves = p.v.width <= kGroupValues || (!cuts && 2 * int64_t{longest} * work.sm_count > 3 * sum);
  if (threadIdx.x == 0) *work.plan = {cut_count + places.total, cut_count, halves ? 1 : kGroups, {}};
}

}  // namespace neve::recurrent::chunked

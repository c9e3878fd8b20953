// A stable counting sort of slots by their experts. A block places a share of them, and for more than one block a first
// kernel counts each share. Latency bounds it.
#include <algorithm>
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/reduce.cuh>

#include "choices.cuh"

namespace neve::moe {

constexpr int kThreads = kMostExperts, kWarps = kThreads / 32;

struct Sorting {
  Choices choices;
  Divisor per_token;
  int slots, share, align, room;
  int *order, *offsets;
  int* counts;                 // A count for each block and expert.
  int *run_ids, runs, *total;  // If wanted: the id of each `align` places of `order`, and the places in use.

  __device__ int expert_of(int slot) const {
    const auto [token, choice] = per_token.divide(slot);
    return choices.at(token, choice);
  }
};

// How many of this block's slots have the expert that is the thread's number.
__device__ inline int count_share(const Sorting& p) {
  __shared__ int counts[kMostExperts];
  counts[threadIdx.x] = 0;
  __syncthreads();
  const int first = blockIdx.x * p.share;
#pragma unroll 4
  for (int slot = first + threadIdx.x; slot < min(first + p.share, p.slots); slot += kThreads) {
    if (const int expert = p.expert_of(slot); expert >= 0) atomicAdd(counts + expert, 1);
  }
  __syncthreads();
  return counts[threadIdx.x];
}

__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ Sorting p) {
  admit_next_kernel();
  await_previous_kernel();
  const int count = count_share(p);
  if (threadIdx.x < p.choices.experts) p.counts[blockIdx.x * p.choices.experts + threadIdx.x] = count;
}

__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Sorting p) {
  __shared__ int next[kMostExperts];  // Where each expert's next slot goes.
  __shared__ int scratch[kWarps];
  __shared__ alignas(4) uint8_t of_warp[kWarps][kMostExperts];
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const int first = blockIdx.x * p.share, end = min(first + p.share, p.slots);
  for (int i = thread; i < sizeof of_warp / 4; i += kThreads) reinterpret_cast<int*>(of_warp)[i] = 0;
  admit_next_kernel();
  await_previous_kernel();

  int count = 0, earlier = 0;
  if (gridDim.x == 1) {
    count = count_share(p);
  } else if (thread < p.choices.experts) {
#pragma unroll 16
    for (int block = 0; block < gridDim.x; ++block) {
      const int in_block = p.counts[block * p.choices.experts + thread];
      count += in_block;
      earlier += block < blockIdx.x ? in_block : 0;
    }
  }
  const int padded = ceil_div(count, p.align) * p.align;
  const auto [start, total] = block_scan(padded, scratch, Sum());
  next[thread] = start + earlier;
  if (blockIdx.x == 0) {
    if (thread < p.choices.experts) p.offsets[thread] = start;
    if (thread == 0) p.offsets[p.choices.experts] = total;
    if (thread == 0 && p.total) *p.total = min(total, p.room / p.align * p.align);
    for (int place = start + count; place < min(start + padded, p.room); ++place) p.order[place] = p.slots;
    if (p.run_ids) {
      const int end_run = min((start + padded) / p.align, p.runs);
      for (int run = start / p.align; run < end_run; ++run) p.run_ids[run] = thread + p.choices.lowest_id;
    }
  }
  for (int place = total + blockIdx.x * kThreads + thread; place < p.room; place += gridDim.x * kThreads)
    p.order[place] = p.slots;

  for (int slot = first + thread; slot - thread < end; slot += kThreads) {
    const int expert = slot < end ? p.expert_of(slot) : -1;
    const unsigned alike = __match_any_sync(kAllLanes, expert);
    const int in_warp = __popc(alike & ((1u << lane) - 1));
    const bool leads = expert >= 0 && in_warp == 0;
    if (leads) of_warp[warp][expert] = __popc(alike);
    __syncthreads();
    if (expert >= 0) {
      int place = next[expert] + in_warp;
      for (int other = 0; other < warp; ++other) place += of_warp[other][expert];
      if (place < p.room) p.order[place] = slot;
    }
    __syncthreads();
    if (leads) {
      atomicAdd(next + expert, __popc(alike));
      of_warp[warp][expert] = 0;
    }
    __syncwarp();
  }
}

// `counts` is scratch of [blocks, experts], or absent for one block.
void moe_sort(Tensor ids, Tensor expert_map, Tensor order, Tensor offsets, Tensor run_ids, Tensor total, Tensor counts,
              int64_t align, int64_t lowest_id) {
  const int slots = ids.elements(), blocks = counts ? counts.size(0) : 1;
  Choices choices(ids, expert_map, offsets.size(0) - 1);
  choices.lowest_id = lowest_id;
  const Sorting p{choices,
                  Divisor(std::max<int64_t>(ids.size(ids.rank() - 1), 1)),
                  slots,
                  ceil_div(slots, blocks),
                  int(align),
                  int(order.size(0)),
                  order.data<int>(),
                  offsets.data<int>(),
                  counts.data<int>(),
                  run_ids.data<int>(),
                  int(run_ids ? run_ids.size(0) : 0),
                  total.data<int>()};
  const Launcher launcher(offsets);
  if (blocks > 1) launcher.launch<count_kernel>(blocks, kThreads, p);
  launcher.launch<sort_kernel>(blocks, kThreads, p);
}

}  // namespace neve::moe

NEVE_EXPORT(moe_sort, neve::moe::moe_sort)

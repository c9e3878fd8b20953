// A stable counting sort of slots by their experts, in one launch and without scratch: every block counts all the
// slots, and places its own share. For the sizes of a batch that takes less time than a second kernel would.
#include <algorithm>
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/reduce.cuh>

#include "choices.cuh"

namespace neve::moe {

constexpr int kThreads = kMostExperts, kWarps = kThreads / 32, kMostBlocks = 64;

struct Sorting {
  Choices choices;
  Divisor per_token;
  int slots, share, align, room;
  int *order, *offsets;

  __device__ int expert_of(int slot) const {
    const auto [token, choice] = per_token.divide(slot);
    return choices.at(token, choice);
  }
};

__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Sorting p) {
  __shared__ int earlier[kMostExperts], later[kMostExperts], scratch[kWarps];
  __shared__ alignas(4) uint8_t of_warp[kWarps][kMostExperts];
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const int first = blockIdx.x * p.share, end = min(first + p.share, p.slots);
  earlier[thread] = later[thread] = 0;
  for (int i = thread; i < sizeof of_warp / 4; i += kThreads) reinterpret_cast<int*>(of_warp)[i] = 0;
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();

  constexpr int kAtOnce = 8;
  for (int base = thread; base < p.slots; base += kAtOnce * kThreads) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      experts[i] = base + i * kThreads < p.slots ? p.expert_of(base + i * kThreads) : -1;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (experts[i] >= 0) atomicAdd((base + i * kThreads < first ? earlier : later) + experts[i], 1);
    }
  }
  __syncthreads();

  const int count = earlier[thread] + later[thread], padded = ceil_div(count, p.align) * p.align;
  const auto [start, total] = block_scan(padded, scratch, Sum());
  int* next = earlier;  // Where each expert's next slot goes.
  next[thread] += start;
  if (blockIdx.x == 0) {
    if (thread < p.choices.experts) p.offsets[thread] = start;
    if (thread == 0) p.offsets[p.choices.experts] = total;
    for (int place = start + count; place < start + padded; ++place) p.order[place] = p.slots;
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
      p.order[place] = slot;
    }
    __syncthreads();
    if (leads) atomicAdd(next + expert, __popc(alike)), of_warp[warp][expert] = 0;
    __syncwarp();
  }
}

void moe_sort(Tensor ids, Tensor expert_map, Tensor order, Tensor offsets, int64_t align) {
  const int slots = ids.elements(), share = ceil_div(std::max(slots, 1), kThreads * kMostBlocks) * kThreads;
  const Sorting p{Choices(ids, expert_map, offsets.size(0) - 1),
                  Divisor(std::max<int64_t>(ids.size(ids.rank() - 1), 1)),
                  slots, share, int(align), int(order.size(0)), order.data<int>(), offsets.data<int>()};
  Launcher(offsets).launch<sort_kernel>(ceil_div(std::max(slots, 1), share), kThreads, p);
}

}  // namespace neve::moe

NEVE_EXPORT(moe_sort, neve::moe::moe_sort)

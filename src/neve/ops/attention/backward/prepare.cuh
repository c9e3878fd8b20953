// The kernel in front of the passes. It finds each row's statistics, places ragged requests, and zeroes what the
// passes add to or may leave out.
#pragma once

#include <neve/ptx/grid.cuh>

#include "schedule.cuh"

namespace neve::backward {

constexpr int kPrepareWarps = 8, kPrepareThreads = kPrepareWarps * 32, kRowLanes = 8;

struct Zeroed {
  uint4* data = nullptr;
  int64_t count = 0;

  Zeroed() = default;
  explicit Zeroed(Tensor tensor) : data(tensor.data<uint4>()), count(tensor.elements() * tensor.dtype().bits / 128) {}
};

struct Preparation {
  Rows<const Element, 3> out, d_out;
  const float* d_lse;
  const Mass* masses;
  Zeroed zeroed[3];
};

// Compares every pair of requests, so it runs only if their keys are not in rising order.
__device__ inline void mark_shared_keys(const Problem& p) {
  for (int index = threadIdx.x; index < p.requests; index += kPrepareThreads) {
    const Request r = p.placed[index].request;
    for (int other = 0; other < p.requests; ++other) {
      const Request& o = p.placed[other].request;
      const bool overlap = max(r.first_page, o.first_page) < min(r.first_page + r.keys, o.first_page + o.keys);
      if (overlap && other != index) p.placed[index].shares_keys = true;
    }
  }
}

// The clamping is the forward kernel's.
__device__ inline void place_requests(const Problem& p) {
  __shared__ int scratch[4][kPrepareWarps];
  int end_token = query_offset(p, 0), earlier[2] = {0, 0}, end_key = 0;
  bool out_of_order = false;
#pragma unroll 1
  for (int first = 0; first <= p.requests; first += kPrepareThreads) {
    const int index = first + threadIdx.x;
    const Lengths lengths = index < p.requests ? read_lengths(p, index) : Lengths{};
    const Scanned<int> ends = block_scan(lengths.end_token, scratch[2], Max());
    const int first_token = max(ends.before, end_token), queries = max(lengths.end_token - first_token, 0);
    end_token = max(ends.total, end_token);
    PlacedRequest placed{{index, first_token, queries, queries ? lengths.keys : 0, lengths.first_page}};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      // Saturated, as keys that overlap have no bound on their sum.
      const auto sum = [](int a, int b) { return min(a + b, kMaxKeys); };
      const auto blocks = block_scan(blocks_for(side ? placed.request.keys : queries, p.paired), scratch[side], sum);
      placed.earlier_blocks[side] = sum(earlier[side], blocks.before);
      earlier[side] = sum(earlier[side], blocks.total);
    }
    const int keys = placed.request.keys;
    const Scanned<int> key_ends = block_scan(keys ? lengths.first_page + keys : 0, scratch[3], Max());
    out_of_order |= keys && lengths.first_page < max(key_ends.before, end_key);
    end_key = max(key_ends.total, end_key);
    if (index <= p.requests) p.placed[index] = placed;
  }
  if (__syncthreads_or(out_of_order)) mark_shared_keys(p);
}

__global__ void __launch_bounds__(kPrepareThreads)
    prepare_kernel(const __grid_constant__ Problem p, const __grid_constant__ Preparation given) {
  admit_next_kernel();
  await_previous_kernel();
  if (blockIdx.x == 0 && p.layout == Layout::kRagged) place_requests(p);

  const int64_t thread = int64_t{blockIdx.x} * kPrepareThreads + threadIdx.x, threads = gridDim.x * kPrepareThreads;
  const int rows = p.all_tokens * p.q_heads.value;
  for (int first = thread / 32 * (32 / kRowLanes); first < rows; first += threads / kRowLanes) {
    const int row = min(first + static_cast<int>(threadIdx.x % 32 / kRowLanes), rows - 1);
    const auto [token, head] = p.q_heads.divide(row);
    const int index = token / p.tokens, query = token % p.tokens;
    float dot = 0;
#pragma unroll
    for (int slab = 0; slab < kValueDim / kSlabColumns; ++slab) {
      const int column = slab * kSlabColumns + threadIdx.x % kRowLanes * 8;
      if (column >= given.out.width) break;
      const auto out = load<8>(given.out.row(index, query, head) + column).to<float>();
      const auto d_out = load<8>(given.d_out.row(index, query, head) + column).to<float>();
#pragma unroll
      for (int i = 0; i < 8; ++i) dot = fmaf(out[i], d_out[i], dot);
    }
    dot = lanes_reduce(dot, kRowLanes, Sum());
    if (threadIdx.x % kRowLanes) continue;
    const float lse = p.lse[row], delta = given.d_lse ? dot - given.d_lse[row] : dot;
    RowStats stats{lse * kLog2E, delta};
#if EXTRAS
    if (given.masses) stats = {given.masses[row].maximum, delta, __log2f(given.masses[row].sum)};
#endif
    p.stats[row] = lse == -kInfinity ? RowStats{kInfinity, 0} : stats;
  }
  for (const Zeroed& zeroed : given.zeroed) {
    for (int64_t i = thread; i < zeroed.count; i += threads) zeroed.data[i] = {};
  }
}

}  // namespace neve::backward

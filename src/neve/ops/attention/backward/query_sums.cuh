// dQ = dS K within the keys' pass, on Hopper. The product sums over the keys of both warpgroups, so dS goes through
// shared memory. It runs a step late, which lets the warpgroups stay out of phase. Each takes 64 x 64 of the result,
// and adds it to float32 sums in L2, in whatever order the blocks come. On an H100, bulk reductions are no faster.
#pragma once

#include <neve/pipeline.cuh>
#include <neve/ptx/grid.cuh>

#include "schedule.cuh"

namespace neve::backward {

// The sums are [heads, slabs, tokens / 8, 4 runs, 8 tokens, 16 columns], and a lane's four columns are adjacent. So a
// warp adds to whole lines of the cache, which makes the pass 4% faster on an H200 than rows of 64 columns do.
constexpr int kRunStride = kTokensTogether * 16;

__device__ inline float* query_sums_at(const Problem& p, int head, int slab, uint32_t token) {
  const int64_t part = int64_t{head} * (kQkDim / kSlabColumns) + slab;
  const int64_t group = part * ceil_div(p.all_tokens, kTokensTogether) + token / kTokensTogether;
  return p.query_sums + group * kTokensTogether * kSlabColumns + token % kTokensTogether * 16;
}

template <int kRows>
using QueryExchange = SwizzledTile<kResidentRows, kRows>[2];

template <int kRows>
class QuerySums {
  static_assert(kRows * kQkDim == 2 * 64 * 64, "each of two warpgroups makes 64 x 64 of dQ");

 public:
  __device__ QuerySums(QueryExchange<kRows>& exchange, RingBarriers<2>& barriers, int warp)
      : exchange_(exchange), written_(barriers), read_(barriers), warp_(warp) {}

  __device__ void share(const uint32_t (&slopes)[kRows / 16][4]) {
    const int lane = threadIdx.x % 32;
    written_.await_empty();
#pragma unroll
    for (int k = 0; k < kRows / 16; ++k) {
      stmatrix(exchange_[written_.stage()].address(16 * warp_ + lane % 16, 16 * k + lane / 16 * 8), slopes[k]);
    }
    fence_proxy_async();
    written_.commit();
  }

  // Without an earlier step it multiplies whatever is there, as a branch would serialise the products.
  __device__ void start(float (&sums)[8][4], const SwizzledTile<kResidentRows, kQkDim>& keys, bool has_step) {
    if (has_step) read_.await_full();
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kResidentRows / 16; ++k) {
      const auto slopes = exchange_[read_.stage()].columns_from(16 * k, kRows == 64 ? 0 : 64 * warpgroup());
      wgmma<Element>(sums, slopes, keys.columns_from(16 * k, 64 * slab()), k > 0);
    }
    wgmma_commit();
  }

  __device__ void finish(const Problem& p, const Request& r, Step step, const float (&sums)[8][4]) {
    read_.release();
    const int lane = threadIdx.x % 32, query = step.row + 16 * (kRows == 64 ? warp_ % 4 : warp_);
    const int token = p.first_token(r) + query, rows = min(r.queries - query, 16);
    float* to = query_sums_at(p, step.head, slab(), token + lane / 4) + lane % 4 * 4;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, row = 8 * half + lane / 4, run = i % 4;
      const float (&low)[4] = sums[2 * run], (&high)[4] = sums[2 * run + 1];
      const float4 four{low[2 * half], low[2 * half + 1], high[2 * half], high[2 * half + 1]};
      if (row < rows) red_add(to + (4 * half + run) * kRunStride, four);
    }
  }

 private:
  __device__ int warpgroup() const { return warp_ / 4; }
  __device__ int slab() const { return kRows == 64 ? warpgroup() : 0; }

  QueryExchange<kRows>& exchange_;
  Ring<2> written_, read_;
  int warp_;
};

constexpr int kRoundingThreads = 256;

// A thread for 16 columns.
__global__ void __launch_bounds__(kRoundingThreads) round_query_sums(const __grid_constant__ Problem p) {
  admit_next_kernel();
  await_previous_kernel();
  const int runs = ceil_div(p.all_tokens, kRoundingThreads / 4), part = blockIdx.x / runs;
  const int token = blockIdx.x % runs * (kRoundingThreads / 4) + threadIdx.x / 4, run = threadIdx.x % 4;
  const int head = part / (kQkDim / kSlabColumns), slab = part % (kQkDim / kSlabColumns);
  if (token >= p.all_tokens) return;
  const auto sums = load<16>(query_sums_at(p, head, slab, token) + run * kRunStride);
  const Rows<Element, 3>& dq = p.gradients.qk;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Vector<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = pack<Element>(sums[4 * i + 2 * half] * p.logit_scale, sums[4 * i + 2 * half + 1] * p.logit_scale);
    }
    const int column = slab * kSlabColumns + 16 * run + 8 * half;
    const int64_t row = int64_t{token} * p.q_heads.value + head;
    if (column < dq.width) st_global(dq.data + row * dq.width + column, bit_cast<uint4>(pairs));
  }
}

}  // namespace neve::backward

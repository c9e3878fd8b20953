// The one pass over all logits: the largest value of each chunk of a row, and the chunk's weight against it.
// Chunks have one size, so a row's summaries do not depend on its batch.
#pragma once

#include <neve/facts.h>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/reduce.cuh>
#include <neve/sampling/row.cuh>

namespace neve::sampling {

constexpr int kChunk = 32 * kRun;

struct alignas(8) Summary {
  float top;  // NaN if any value is.
  float weight;
};

struct Temperatures {
  FloatTable of_request;

  __device__ bool is_greedy(int request) const { return !(of_request[request] > 0); }

  // Neither 0 nor infinite, as either would make NaN of some logit.
  __device__ float sharpness(int request) const {
    return is_greedy(request) ? 1 : fminf(fmaxf(kLog2E / of_request[request], FLT_MIN), FLT_MAX);
  }
};

struct Summaries {
  static constexpr int kThreads = 128, kLanes = 8, kHeld = kChunk / kRun / kLanes;
  Logits logits;
  Temperatures temperatures;
  Summary* data;
  Divisor chunks;  // The number of chunks in a row.
  int count;

  Summaries(const Logits& logits, FloatTable temperatures, Tensor scratch)
      : logits(logits), temperatures{temperatures}, data(scratch.data<Summary>()),
        chunks(ceil_div(logits.first.width, kChunk)), count(logits.requests * logits.nodes.value * chunks.value) {
    expect_at_least("the number of summaries", scratch.elements() * 4 / sizeof(Summary), count);
  }
};

__global__ void __launch_bounds__(Summaries::kThreads) summarize_kernel(const __grid_constant__ Summaries p) {
  const int index = blockIdx.x * (p.kThreads / p.kLanes) + threadIdx.x / p.kLanes, lane = threadIdx.x % p.kLanes;
  const auto [row, chunk] = p.chunks.divide(min(index, p.count - 1));
  const auto [request, node] = p.logits.nodes.divide(row);
  int columns[p.kHeld];
#pragma unroll
  for (int i = 0; i < p.kHeld; ++i) columns[i] = chunk * kChunk + (i * p.kLanes + lane) * kRun;
  admit_next_kernel();
  await_previous_kernel();

  const float sharpness = p.temperatures.sharpness(request);
  Run runs[p.kHeld];
  p.logits.row(request, node).load(columns, runs);
  float top = -kInfinity, weight = 0;
#pragma unroll
  for (int i = 0; i < p.kHeld * kRun; ++i) top = max_nan(top, runs[i / kRun][i % kRun]);
  top = lanes_reduce(top, p.kLanes, [](float a, float b) { return max_nan(a, b); });
  const Scale scale = Scale::from(fmaxf(top, kLowest), sharpness);
#pragma unroll
  for (int i = 0; i < p.kHeld * kRun; ++i) weight += scale.weight(runs[i / kRun][i % kRun]);
  weight = lanes_reduce(weight, p.kLanes, Sum());
  if (lane == 0 && index < p.count) p.data[index] = {top, weight};
}

inline void summarize(const Launcher& launcher, const Summaries& p) {
  if (p.count) launcher.launch<summarize_kernel>(ceil_div(p.count, p.kThreads / p.kLanes), p.kThreads, p);
}

}  // namespace neve::sampling

// Writes what the filters left of each row: its probabilities, or its logits with the others masked.
#pragma once

#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/sampling/row.cuh>

namespace neve::sampling {

template <class Out>
struct Distribution {
  static constexpr int kThreads = 256, kHeld = 2, kColumns = kThreads * kHeld * kRun;
  Logits logits;
  const Choice* choices;
  Rows<Out, 1> out;
  bool aligned, masks;
  Divisor blocks;  // The number of blocks that write a row.
};

template <class Out>
__global__ void __launch_bounds__(Distribution<Out>::kThreads)
    write_kernel(const __grid_constant__ Distribution<Out> p) {
  const auto [request, block] = p.blocks.divide(blockIdx.x);
  const Row row = p.logits.row(request, 0);
  int columns[p.kHeld];
#pragma unroll
  for (int i = 0; i < p.kHeld; ++i) columns[i] = block * p.kColumns + (i * p.kThreads + threadIdx.x) * kRun;
  admit_next_kernel();
  await_previous_kernel();

  const Choice choice = p.choices[request];
  Run runs[p.kHeld];
  row.load_unsaturated(columns, runs);
#pragma unroll
  for (int i = 0; i < p.kHeld; ++i) {
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      float& value = runs[i][j];
      if (!choice.is_valid()) value = NAN;
      else if (!p.masks) value = choice.probability(row, saturated(value), columns[i] + j);
      else if (row.key(saturated(value), columns[i] + j) < choice.floor) value = -kInfinity;
    }
    Out* to = p.out.row(request) + columns[i];
    if (p.aligned) store_run<true>(to, from_floats<Out>(runs[i]), row.width - columns[i]);
    else store_run<false>(to, from_floats<Out>(runs[i]), row.width - columns[i]);
  }
}

template <class Out>
void write_distribution(const Launcher& launcher, const Logits& logits, const Choice* choices, Tensor out, bool masks) {
  using Write = Distribution<Out>;
  const Write p{logits,
                choices,
                Rows<Out, 1>(out),
                out.rows_aligned(kRun * sizeof(Out)),
                masks,
                Divisor(ceil_div<int64_t>(out.size(1), Write::kColumns))};
  launcher.launch<write_kernel<Out>>(out.size(0) * p.blocks.value, Write::kThreads, p);
}

}  // namespace neve::sampling

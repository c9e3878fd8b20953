// The kernel behind the row operators: values from a source, through an output stage (output.cuh).
//
// Roofline  Memory. Each element is read once and written once; a row that needs a sum or a maximum waits in
//           registers. One that is too wide for that is read again, from L2.
// A source  has `read(share, values, last)`, where `last` says that these runs will not be read again. One that
//           `kNormalizes` returns the sum of squares from it, and has `normalize(share, values, squares)`.
#pragma once

#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/rows/output.cuh>

namespace neve::rows {

#ifndef TUNE_HELD
#define TUNE_HELD 2
#endif
template <class Output>
constexpr int kHeldFor = Output::kQuantizes ? 2 : TUNE_HELD;

template <class Source, class Output, bool kAligned, bool kLoops>
__global__ void
#ifdef TUNE_REGS
__maxnreg__(kLoops ? 128 : TUNE_REGS)
#else
__launch_bounds__(kLoops ? kLargestLoopingTeam : kLargestTeam)
#endif
    row_kernel(const __grid_constant__ Grid grid, const __grid_constant__ Source source,
               const __grid_constant__ Output output) {
  constexpr int kHeld = kHeldFor<Output>;
  const Share<kHeld, kAligned, Output::kQuantizes> own(grid);
  const int passes = kLoops ? grid.passes : 1;
  Run values[kHeld];
  admit_next_kernel();
  await_previous_kernel();

  float squares = 0, given, row_magnitude = 0;
  if constexpr (Output::kQuantizes && !kLoops) given = output.given(own.place, own.column(0), own.count(0));
  if constexpr (Source::kNormalizes) {
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass) squares += source.read(own.in_pass(pass), values, passes == 1);
    squares = grid.reduce(squares, Sum());
  }

  // Passes before 0 only find the largest magnitude.
  int pass = 0;
  if constexpr (Output::kQuantizes) pass = output.source == Output::kTeam && passes > 1 ? -passes : 0;
#pragma unroll 1
  for (; pass < passes; ++pass) {
    const auto share = own.in_pass(pass < 0 ? pass + passes : pass);
    if (!Source::kNormalizes || passes > 1) source.read(share, values, pass >= 0);
    if constexpr (Source::kNormalizes) source.normalize(share, values, squares);

    if constexpr (Output::kQuantizes) {
      if (kLoops) given = output.given(share.place, share.column(0), share.count(0));
      float magnitude = lanes_reduce(largest_magnitude(values), output.fewest_lanes(), Max());
      if (output.source == Output::kTeam) {
        if (pass < 0 || passes == 1) row_magnitude = fmaxf(row_magnitude, magnitude);
        if (pass == -1 || passes == 1) row_magnitude = grid.reduce(row_magnitude, Max());
        magnitude = row_magnitude;
      }
      if (pass >= 0) output.template write<kAligned>(share.place, share.column(0), share.count(0), values, magnitude, given);
    } else {
      const auto row = output.out.row(share.place);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) share.store(row, i, values[i]);
    }
  }
  if constexpr (Output::kQuantizes) output.finish(grid);
}

// `aligned` says whether the source's tensors are all in whole runs.
template <class Source, class Output>
void launch_rows(const Launcher& launcher, const Shape& shape, const Source& source, const Output& output, bool aligned) {
  if (shape.rows == 0 && !output.writes_without_rows()) return;
  const bool whole_rows = Source::kNormalizes || output.needs_whole_rows();
  const auto launch = [&]<bool kAligned, bool kLoops>() {
#ifndef TUNE_TEAM
#define TUNE_TEAM 256
#endif
    const int largest_team = !whole_rows ? TUNE_TEAM : kLoops ? kLargestLoopingTeam : kLargestTeam;
    const Grid grid(shape, kHeldFor<Output>, whole_rows, largest_team, output.fewest_lanes());
    const int64_t blocks = std::max<int64_t>(grid.blocks(), 1);
    launcher.launch<row_kernel<Source, Output, kAligned, kLoops>>(blocks, grid.block_threads(), grid, source, output);
  };
  constexpr bool kMayLoop = Source::kNormalizes || Output::kQuantizes;
  if (!aligned || !output.aligned || shape.width % kRun) launch.template operator()<false, kMayLoop>();
  else if (whole_rows && shape.runs() > kHeldFor<Output> * kLargestTeam) launch.template operator()<true, kMayLoop>();
  else launch.template operator()<true, false>();
}

// For the kernels whose variants have QUANTIZED.
template <class T, bool kQuantized>
using OutputStage = std::conditional_t<kQuantized, QuantizedOutput, PlainOutput<T>>;

}  // namespace neve::rows

// The kernel behind the row operators: values from a source, through an output stage (output.cuh).
//
// Roofline  Memory. Each element is read once and written once; a row that needs a sum or a maximum waits in
//           registers. One that is too wide for that is read again, from L2.
// A source  has `read(share, values, last)`, where `last` says that these runs will not be read again. One that
//           `kNormalizes` returns the sum of squares from it, and has `normalize(share, values, squares)`, which
//           returns what the values must still be multiplied by. That, or one before a quantiser, also has
//           `prefetch(place, width)`. One that also `kCenters` returns the plain sum from `read`, and the sum of
//           squares from `center(share, values, sum)`. A source may have a `kHeld` of its own.
#pragma once

#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/rows/output.cuh>

namespace neve::rows {

// The runs that a thread holds. 1 keeps too few bytes in flight on an H200, and 4 is too many for most sources.
constexpr int kHeld = 2;
template <class Source>
constexpr int kHeldBy = kHeld;
template <class Source>
  requires(Source::kHeld > 0)
constexpr int kHeldBy<Source> = Source::kHeld;
// Several passes, and some sources, need more registers than a team of 1,024 leaves a thread.
constexpr int kLargeTeam = 1024, kMiddleTeam = 768, kSmallerTeam = 512;

// A block reduces at most once with each type.
struct SumForMean : Sum {};

template <class Source, class Output, bool kAligned, bool kLoops, int kLargestTeam>
__global__ void __launch_bounds__(kLargestTeam, kLoops)
    row_kernel(const __grid_constant__ Grid grid, const __grid_constant__ Source source,
               const __grid_constant__ Output output) {
  constexpr int kRuns = kHeldBy<Source>, kUnits = kRuns / 2;
  const Share<kRuns, kAligned, Output::kQuantizes> first_pass(grid);
  const int passes = kLoops ? grid.passes : 1;
  Run values[kRuns];
  admit_next_kernel();
  await_previous_kernel();

  if constexpr (kAligned && (Source::kNormalizes || Output::kQuantizes)) {
    // Too few blocks fit an SM for their own loads to keep memory busy: this takes 14% off rms_norm on an H200.
    const uint32_t later_row = grid.segments.divide(blockIdx.x).quotient + grid.rows_ahead;
    if (first_pass.first_column == 0 && later_row < grid.rows) source.prefetch(grid.place(later_row), grid.width);
  }

  float squares = 0, given, row_magnitude = 0;
  // A static scale is loaded early, to hide its latency, unless the source cannot spare the register.
  constexpr bool kLoadsScaleLate = kLoops || kUnits > 1 || requires { requires Source::kShortOfRegisters; };
  if constexpr (Output::kQuantizes && !kLoadsScaleLate)
    given = output.given(first_pass.place, first_pass.column(0), first_pass.count(0));
  constexpr bool kCenters = requires { requires Source::kCenters; };
  float sum = 0;
  if constexpr (kCenters) {
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass)
      sum += source.read(kLoops ? first_pass.in_pass(pass) : first_pass, values, passes == 1);
    sum = grid.reduce(sum, SumForMean());
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass) {
      const auto share = kLoops ? first_pass.in_pass(pass) : first_pass;
      if (passes > 1) source.read(share, values, false);
      squares += source.center(share, values, sum);
    }
    squares = grid.reduce(squares, Sum());
  } else if constexpr (Source::kNormalizes) {
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass)
      squares += source.read(kLoops ? first_pass.in_pass(pass) : first_pass, values, passes == 1);
    squares = grid.reduce(squares, Sum());
  }

  // Passes before 0 only find the largest magnitude.
  int pass = 0;
  if constexpr (Output::kQuantizes) pass = output.source == Output::kTeam && passes > 1 ? -passes : 0;
#pragma unroll 1
  for (; pass < passes; ++pass) {
    const auto share = kLoops ? first_pass.in_pass(pass < 0 ? pass + passes : pass) : first_pass;
    if (!Source::kNormalizes || passes > 1) source.read(share, values, pass >= 0);
    if constexpr (kCenters) {
      if (passes > 1) source.center(share, values, sum);
    }
    float factor = 1;
    if constexpr (Source::kNormalizes) factor = source.normalize(share, values, squares);

    if constexpr (Output::kQuantizes) {
      if (kLoadsScaleLate) given = output.given(share.place, share.column(0), share.count(0));
      auto& units = reinterpret_cast<Unit(&)[kUnits]>(values);
      float magnitudes[kUnits];
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        magnitudes[i] = lanes_reduce(searched_magnitude(units[i], factor, output.marks), output.fewest_lanes(), Max());
        if (output.source == Output::kTeam && (pass < 0 || passes == 1))
          row_magnitude = fmaxf(row_magnitude, magnitudes[i]);
      }
      if (output.source == Output::kTeam && (pass == -1 || passes == 1))
        row_magnitude = grid.reduce(row_magnitude, LargestMagnitude());
#pragma unroll
      for (int i = 0; i < kUnits && pass >= 0; ++i) {
        const float magnitude = output.source == Output::kTeam ? row_magnitude : magnitudes[i];
        output.template write<kAligned>(share.place, share.column(2 * i), share.count(2 * i), units[i], factor,
                                        magnitude, given);
      }
    } else {
      if constexpr (Source::kNormalizes) multiply(values, factor);
      const auto row = output.out.row(share.place);
#pragma unroll
      for (int i = 0; i < kRuns; ++i) share.store(row, i, values[i]);
    }
  }
  if constexpr (Output::kQuantizes) output.finish(grid);
}

// `aligned` says whether the source's tensors are all in whole runs.
template <bool kManyRegisters, class Source, class Output>
void launch_rows(const Launcher& launcher, const Shape& shape, const Source& source, const Output& output,
                 bool aligned) {
  if (shape.rows == 0 && !output.writes_without_rows()) return;
  const bool whole_rows = Source::kNormalizes || output.needs_whole_rows();
  constexpr int kRuns = kHeldBy<Source>;
  constexpr bool kHoldsMuch = kRuns > kHeld && requires { requires Source::kShortOfRegisters; };
  constexpr int kOnePassTeam = kManyRegisters ? kSmallerTeam : kHoldsMuch ? kMiddleTeam : kLargeTeam;
  // Smaller blocks spread a small call over more SMs: 1.5 us against 1.75 for 16 gated rows of 14,336 on an H200.
  const int segment_team = int64_t{shape.rows} * shape.width <= 1 << 20 ? 128 : 256;
  const auto launch = [&]<bool kAligned, bool kLoops>() {
    constexpr int kLargestTeam = kLoops ? kSmallerTeam : kOnePassTeam;
    const Grid grid(shape, kRuns, whole_rows, whole_rows ? kLargestTeam : segment_team, output.fewest_lanes());
    const int64_t blocks = std::max<int64_t>(grid.blocks(), 1);
    constexpr auto kKernel = row_kernel<Source, Output, kAligned, kLoops, kLargestTeam>;
    launcher.launch<kKernel>(blocks, grid.block_threads(), grid, source, output);
  };
  constexpr bool kMayLoop = Source::kNormalizes || Output::kQuantizes;
  if (!aligned || !output.aligned || shape.width % kRun) launch.template operator()<false, kMayLoop>();
  else if (whole_rows && shape.runs() > kRuns * kOnePassTeam) launch.template operator()<true, kMayLoop>();
  else launch.template operator()<true, false>();
}

// Picks the output stage of a kernel whose variants define QUANTIZED.
template <class T, bool kQuantized>
using OutputStage = std::conditional_t<kQuantized, QuantizedOutput<Formats::kFused>, PlainOutput<T>>;

}  // namespace neve::rows

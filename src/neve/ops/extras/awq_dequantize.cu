// AWQ's weights, (code - zero) scale. A thread takes the 8 columns of a word down a few rows, which mostly share
// their zeros and scales. Writing bounds it.
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/rows/access.cuh>
#include <neve/view.cuh>

namespace neve::awq {

using Element = DTYPE;
using Pair = std::conditional_t<std::is_same_v<Element, float16>, __half2, __nv_bfloat162>;
constexpr int kThreads = 128, kRows = 8;

struct Problem {
  Rows<const uint32_t, 1> weights, zeros;
  Rows<const Element, 1> scales;
  Rows<Element, 1> out;
  Divisor words, group;
  int rows;
};

// Columns 2 i and 2 i + 1, each plus the power of two at which the type's last place is 1.
__device__ inline Pair biased_nibbles(uint32_t word, int i) {
  return bit_cast<Pair>((word >> 4 * i & 0x000F000F) | (std::is_same_v<Element, float16> ? 0x64006400 : 0x43004300));
}

__global__ void __launch_bounds__(kThreads) dequantize_kernel(const __grid_constant__ Problem p) {
  const auto [strip, word] = p.words.divide(blockIdx.x * kThreads + threadIdx.x);
  const int first = strip * kRows, rows = p.rows - first;
  admit_next_kernel();
  await_previous_kernel();

  uint32_t codes[kRows], zeros;
  Words<16> scales;
#pragma unroll
  for (int row = 0; row < kRows; ++row) codes[row] = row < rows ? p.weights.row(first + row)[word] : 0;
#pragma unroll
  for (int row = 0; row < kRows && row < rows; ++row) {
    if (const auto [group, in_group] = p.group.divide(first + row); row == 0 || in_group == 0) {
      zeros = p.zeros.row(group)[word];
      scales = load_run<8, false>(p.scales.row(group) + 8 * word);
    }
    Words<16> run;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair difference = __hsub2(biased_nibbles(codes[row], i), biased_nibbles(zeros, i));
      run.words[i] = bit_cast<uint32_t>(__hmul2_rn(difference, bit_cast<Pair>(scales.words[i])));
    }
    store_run<true>(p.out.row(first + row) + 8 * word, run);
  }
}

void awq_dequantize(Tensor weights, Tensor scales, Tensor zeros, Tensor out) {
  if (!out) return;
  require(out.rows_aligned(16), "out: every row must start on a multiple of 8 elements");
  const Problem p{Rows<const uint32_t, 1>(weights), Rows<const uint32_t, 1>(zeros),
                  Rows<const Element, 1>(scales),   Rows<Element, 1>(out),
                  Divisor(weights.size(1)),         Divisor(weights.size(0) / scales.size(0)),
                  static_cast<int>(out.size(0))};
  const int64_t threads = int64_t{ceil_div(p.rows, kRows)} * p.words.value;
  Launcher(out).launch<dequantize_kernel>(ceil_div<int64_t>(threads, kThreads), kThreads, p);
}

}  // namespace neve::awq

NEVE_EXPORT(awq_dequantize, neve::awq::awq_dequantize)

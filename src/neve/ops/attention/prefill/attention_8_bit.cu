// Attention over an e4m3 cache with both products on Hopper's 8-bit tensor cores. Layouts, schedule and masks are those
// of prefill_attention.cu.
//
// Roofline  A step of 128 rows and 128 keys at width 128 keeps the tensor cores busy for 1,060 cycles, and its
//           exponentials take 1,024: the softmax bounds it as much as the products do.
// Queries   They are e4m3. A kernel in front rounds 16-bit ones, with a scale for each row.
// Warps     Keys are multiplied as they land. Converters transpose the values, as these products need (converter.cuh).
//           The consumers round the weights to e4m3 (consumer_8_bit.cuh).
#define PRODUCTS_IN_8_BITS 1
#define CONVERTS 0
#define EXTRAS 1

#include "consumer_8_bit.cuh"
#include "kernel.cuh"

namespace neve::prefill {

constexpr int kRowLanes = kQkDim <= 128 ? 16 : 32, kRoundingThreads = 256;

struct Rounding {
  Rows<const Element, 2> q, q_tail;
  Rows<Operand, 2> codes, tail_codes;
  float* scales;
  Divisor heads;
  int rows;
};

__global__ void __launch_bounds__(kRoundingThreads) round_queries(const __grid_constant__ Rounding r) {
  constexpr int kBodyRuns = ceil_div(kValueDim, 8 * kRowLanes), kRuns = kBodyRuns + kLatent;
  const int row = blockIdx.x * (kRoundingThreads / kRowLanes) + threadIdx.x / kRowLanes;
  const auto [token, head] = r.heads.divide(min(row, r.rows - 1));
  const auto column_of = [](int run) { return (run % kBodyRuns * kRowLanes + threadIdx.x % kRowLanes) * 8; };
  admit_next_kernel();
  await_previous_kernel();
  Vector<float, 8> runs[kRuns] = {};
  float largest = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const auto& from = run < kBodyRuns ? r.q : r.q_tail;
    if (column_of(run) < from.width) runs[run] = load<8>(from.row(token, head) + column_of(run)).to<float>();
  }
#pragma unroll
  for (int i = 0; i < 8 * kRuns; ++i) largest = max_nan(largest, fabsf(runs[i / 8][i % 8]));
  // A power of two leaves values exact that e4m3 can hold. It puts the largest in [128, 256), and keeps inf and NaN.
  const uint32_t exponent = __float_as_uint(lanes_reduce(largest, kRowLanes, max_nan)) & 0x7F800000;
  const float scale = fmaxf(__uint_as_float(exponent), 0x1p-60f) * 0x1p-7f, inverse = 1 / scale;
  if (row >= r.rows) return;
  if (threadIdx.x % kRowLanes == 0) r.scales[row] = scale;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const auto& to = run < kBodyRuns ? r.codes : r.tail_codes;
#pragma unroll
    for (float& value : runs[run].values) value *= inverse;
    if (column_of(run) < to.width) store(to.row(token, head) + column_of(run), runs[run].to<Operand>());
  }
}

// With `q_scales`, q is in 16 bits and is rounded into `q_codes` and `q_tail_codes`.
void attention_8_bit(Tensor q, Tensor k, Tensor v, Tensor page_table, Tensor kv_lens, Tensor q_offsets,
                     Tensor page_offsets, Tensor indices, Tensor sinks, Tensor k_scales, Tensor v_scales, Tensor mask,
                     Tensor mask_offsets, Tensor alibi_slopes, Tensor q_tail, Tensor k_tail, Tensor out, Tensor lse,
                     Tensor work_list, Tensor partials, Tensor q_codes, Tensor q_tail_codes, Tensor q_scales,
                     double scale, double softcap, double k_scale, double v_scale, int64_t window_left,
                     int64_t window_right, bool batch_invariant, int64_t fewest_queries, int64_t blocks) {
  const Launcher launcher(out);
  Problem p{Batch({q, k, page_table, kv_lens, q_offsets, page_offsets, sinks, k_scales, v_scales, lse, scale, softcap,
                   k_scale, v_scale, window_left, window_right, batch_invariant})};
  p.mask = Mask(mask, mask_offsets);
  p.alibi_slopes = FloatTable(alibi_slopes, 0);
  p.fewest_queries = fewest_queries;
  p.fewest_keys = INT32_MAX;
  if (q_scales) {
    Rounding r{};
    r.q = Rows<const Element, 2>(q);
    r.codes = Rows<Operand, 2>(q_codes);
    r.scales = q_scales.data<float>();
    r.heads = p.q_heads;
    r.rows = p.tokens * p.q_heads.value;
    if (q_tail) {
      r.q_tail = Rows<const Element, 2>(q_tail);
      r.tail_codes = Rows<Operand, 2>(q_tail_codes);
    }
    launcher.launch<round_queries>(ceil_div(r.rows, kRoundingThreads / kRowLanes), kRoundingThreads, r);
    p.q_scales = r.scales;
  }
  describe_operands(p, {q_scales ? q_codes : q, q_scales ? q_tail_codes : q_tail, k, k_tail, v, indices, out});
  launch_attention(launcher, p, work_list, partials, blocks);
}

}  // namespace neve::prefill

NEVE_EXPORT(attention_8_bit, neve::prefill::attention_8_bit)
NEVE_EXPORT_FACTS(neve::prefill::list_facts)

// Attention within each of many short sequences, dense or ragged, where the prefill kernel's tiles would be all but
// empty.
//
// Schedule  A warp takes one request and KV head, 16 rows and 16 keys at a time. There is no shared memory, so an SM
//           holds many warps, and their loads keep memory busy.
// Layouts   A lane loads eight adjacent columns of a row, as two steps of the product. That permutes the columns of Q
//           and K alike. V's fragments are transposed in registers, after which a lane's results are adjacent too.
// Roofline  Memory: each operand is read once, and read again only from L1.
#include <neve/attention/mask.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/ptx/memory.cuh>
#include <neve/ptx/transposes.cuh>

namespace neve::short_sequences {

using namespace attention;

using Element = DTYPE;
constexpr int kWarps = 4, kTile = 16, kRunColumns = 32, kScanWarps = 32;

struct Problem : Batch {
  Rows<const Element, 3> q, k, v;
  Rows<Element, 3> out;
  int* starts;                  // Of ragged requests: the largest of `q_offsets` up to each entry.
  int most_queries, most_keys;  // Longer requests are left to the prefill kernel.
};

// It runs as one block.
__global__ void __launch_bounds__(kScanWarps * 32) find_starts(const __grid_constant__ Problem p) {
  constexpr int kOwn = 8;
  __shared__ int scratch[kScanWarps];
  admit_next_kernel();
  await_previous_kernel();
  for (int first = 0, earlier = 0; first <= p.requests; first += kOwn * kScanWarps * 32) {
    const int own_first = first + threadIdx.x * kOwn;
    int offsets[kOwn];
    p.q_offsets.gather(
        offsets, 0, [&](int i) { return own_first + i; }, [&](int i) { return own_first + i <= p.requests; });
#pragma unroll
    for (int i = 0; i < kOwn; ++i) offsets[i] = clamp(offsets[i], i ? offsets[i - 1] : earlier, p.tokens);
    const Scanned<int> largest = block_scan(offsets[kOwn - 1], scratch, Max());
#pragma unroll
    for (int i = 0; i < kOwn && own_first + i <= p.requests; ++i)
      p.starts[own_first + i] = max(offsets[i], largest.before);
    earlier = largest.total;
    __syncthreads();
  }
}

// The lane's part of a tile: for each of its two rows, 8 columns of each run of 32.
template <int kRuns>
struct LaneRows {
  Vector<uint32_t, 4> runs[2][kRuns];

  // `row_at(i)` is null for a row of zeros.
  template <class RowAt>
  __device__ LaneRows(int width, RowAt row_at) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Element* row = row_at(i);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int column = run * kRunColumns + threadIdx.x % 4 * 8;
        runs[i][run] =
            row && column < width ? load<4>(reinterpret_cast<const uint32_t*>(row + column)) : Vector<uint32_t, 4>{};
      }
    }
  }
};

template <int kRuns>
__device__ inline void attend_tile(const Problem& p, const Request& r, int kv_head, int first_row) {
  const int rows = r.queries * p.group.value, lane_row = threadIdx.x % 32 / 4;
  const auto place_of = [&](int row) { return p.group.divide(min(row, rows - 1)); };
  const auto row_in = [&](const auto& tensor, int i) {
    const auto [query, head_in_group] = place_of(first_row + 8 * i + lane_row);
    const bool exists = first_row + 8 * i + lane_row < rows;
    return exists ? tensor.row(r.index, r.first_token + query, kv_head * p.group.value + head_in_group) : nullptr;
  };
  const LaneRows<kRuns> q(p.q.width, [&](int i) { return row_in(p.q, i); });
  const float scale = p.scale * p.k_scale[kv_head] * kLog2E;
  const int end_key = r.end_key(p, place_of(first_row + kTile - 1).quotient);
  OnlineSoftmax<Element> softmax;
  float output[4 * kRuns][4] = {};

#pragma unroll 1
  for (int first_key = r.first_key(p, place_of(first_row).quotient); first_key < end_key; first_key += kTile) {
    const auto keys_in = [&](const Rows<const Element, 3>& tensor) {
      return LaneRows<kRuns>(tensor.width, [&](int i) {
        const int key = first_key + 8 * i + lane_row;
        return key < end_key ? tensor.row(r.index, r.first_page + key, kv_head) : nullptr;
      });
    };
    const LaneRows<kRuns> k = keys_in(p.k), v = keys_in(p.v);
    float logits[2][4] = {};
#pragma unroll
    for (int step = 0; step < 2 * kRuns; ++step) {
      const int run = step / 2, at = step % 2 * 2;
      const uint32_t left[4] = {q.runs[0][run][at], q.runs[1][run][at], q.runs[0][run][at + 1], q.runs[1][run][at + 1]};
#pragma unroll
      for (int n = 0; n < 2; ++n) mma_m16n8k16<Element>(logits[n], left, k.runs[n][run][at], k.runs[n][run][at + 1]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) logits[i / 4][i % 4] = __fmul_rn(logits[i / 4][i % 4], scale);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int query = place_of(first_row + 8 * i + lane_row).quotient;
      hide_logits(logits, i, {range_bits(r.first_key(p, query) - first_key, r.end_key(p, query) - first_key)});
    }
    softmax.weigh(logits, 1).apply(output);
    uint32_t weights[1][4];
    pack_weights<Element>(weights, logits);
#pragma unroll
    for (int n = 0; n < 4 * kRuns; ++n) {
      mma_m16n8k16<Element>(output[n], weights[0], movmatrix_trans(v.runs[0][n / 4][n % 4]),
                            movmatrix_trans(v.runs[1][n / 4][n % 4]));
    }
  }

  Masses masses = softmax.masses();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    Element* to = row_in(p.out, i);
    if (!to) continue;
    const auto [query, head_in_group] = place_of(first_row + 8 * i + lane_row);
    const int head = kv_head * p.group.value + head_in_group;
    const float factor = Finish(p, head).apply(masses[i]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Vector<uint32_t, 4> pairs;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = pack<Element>(output[4 * run + j][2 * i] * factor, output[4 * run + j][2 * i + 1] * factor);
      }
      const int column = run * kRunColumns + threadIdx.x % 4 * 8;
      if (column < p.out.width) st_global(to + column, bit_cast<uint4>(pairs));
    }
    const int token = (p.layout == Layout::kDense ? r.index * p.tokens : r.first_token) + query;
    if (p.lse && threadIdx.x % 4 == 0) p.lse[token * p.q_heads.value + head] = masses[i].lse();
  }
}

template <int kRuns>
__global__ void __launch_bounds__(kWarps * 32, kRuns <= 2 ? 4 : 2) attention_kernel(const __grid_constant__ Problem p) {
  const uint64_t item = uint64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const int index = item / p.kv_heads, kv_head = item % p.kv_heads;
  admit_next_kernel();
  await_previous_kernel();
  if (p.starts) zero_unowned_rows(p, p.out.inner(), {p.starts[0], p.starts[p.requests]}, kWarps);
  if (index >= p.requests) return;
  Request r{index, 0, p.tokens, p.table_keys, 0};
  if (p.starts) {
    const Lengths lengths = read_lengths(p, index);
    r = {index, p.starts[index], p.starts[index + 1] - p.starts[index], lengths.keys, lengths.first_page};
  }
  if (r.queries > p.most_queries || r.keys > p.most_keys) return;
#pragma unroll 1
  for (int row = 0; row < r.queries * p.group.value; row += kTile) attend_tile<kRuns>(p, r, kv_head, row);
}

void short_attention(Tensor q, Tensor k, Tensor v, Tensor kv_lens, Tensor q_offsets, Tensor kv_offsets, Tensor sinks,
                     Tensor k_scales, Tensor v_scales, Tensor out, Tensor lse, Tensor starts, double scale,
                     double k_scale, double v_scale, int64_t window_left, int64_t window_right, int64_t most_queries,
                     int64_t most_keys) {
  const Problem p{Batch({q, k, Tensor(nullptr), kv_lens, q_offsets, kv_offsets, sinks, k_scales, v_scales, lse, scale,
                         0, k_scale, v_scale, window_left, window_right, false}),
                  Rows<const Element, 3>(q),
                  Rows<const Element, 3>(k),
                  Rows<const Element, 3>(v),
                  Rows<Element, 3>(out),
                  starts.data<int>(),
                  static_cast<int>(most_queries),
                  static_cast<int>(most_keys)};
  const Launcher launcher(out);
  if (starts) launcher.launch<find_starts>(1, kScanWarps * 32, p);
  const int64_t blocks = ceil_div<int64_t>(int64_t{p.requests} * p.kv_heads, kWarps);
  if (std::max(p.q.width, p.v.width) <= 2 * kRunColumns) launcher.launch<attention_kernel<2>>(blocks, kWarps * 32, p);
  else launcher.launch<attention_kernel<4>>(blocks, kWarps * 32, p);
}

}  // namespace neve::short_sequences

NEVE_EXPORT(short_attention, neve::short_sequences::short_attention)

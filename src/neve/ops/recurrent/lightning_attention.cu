// One step of lightning attention: state = exp(-slope) state + k^T v, then out = q state, for each request and head.
//
// Layouts   q and k are [requests, heads, D], v and out [requests, heads, E], and the state [requests, heads, D, E].
// Roofline  The float32 state is read once and written once; memory bounds it.
// Blocks    One takes a head's state, or a strip of its columns. A lane holds a vector of columns, and the warps deal
//           the rows out and sum their outputs in order.
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/view.cuh>

namespace neve::lightning {

using Element = DTYPE;
constexpr int kWarps = 8, kRowsInFlight = 8;

struct Problem {
  Rows<const Element, 2> q, k, v;
  FloatTable slope;
  Rows<float, 3> state;
  Rows<Element, 2> out;
  Divisor heads, strips;
};

template <int kVector>
__global__ void __launch_bounds__(kWarps * 32) step_kernel(const __grid_constant__ Problem p) {
  __shared__ Vector<float, kVector> sums[kWarps][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto [item, strip] = p.strips.divide(blockIdx.x);
  const auto [request, head] = p.heads.divide(item);
  const int column = (strip * 32 + lane) * kVector, rows = column < p.v.width ? p.q.width : 0;
  const Element *q = p.q.row(request, head), *k = p.k.row(request, head);
  admit_next_kernel();
  await_previous_kernel();

  const float decay = expf(-p.slope[head]);
  Vector<float, kVector> v{}, sum{};
#pragma unroll
  for (int i = 0; i < kVector && rows > 0; ++i) v[i] = p.v.row(request, head)[column + i];
  for (int first = warp; first < rows; first += kWarps * kRowsInFlight) {
    Vector<float, kVector> state[kRowsInFlight];
    Element own_q[kRowsInFlight], own_k[kRowsInFlight];
#pragma unroll
    for (int j = 0, row = first; j < kRowsInFlight; ++j, row += kWarps) {
      if (row >= rows) continue;
      state[j] = load<kVector>(p.state.row(request, head, row) + column);
      own_q[j] = q[row];
      own_k[j] = k[row];
    }
#pragma unroll
    for (int j = 0, row = first; j < kRowsInFlight; ++j, row += kWarps) {
      if (row >= rows) continue;
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        state[j][i] = fmaf(state[j][i], decay, __fmul_rn(own_k[j], v[i]));
        sum[i] = fmaf(own_q[j], state[j][i], sum[i]);
      }
      store(p.state.row(request, head, row) + column, state[j]);
    }
  }

  sums[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || column >= p.v.width) return;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
#pragma unroll
    for (int other = 1; other < kWarps; ++other) sum[i] += sums[other][lane][i];
    p.out.row(request, head)[column + i] = sum[i];
  }
}

// The state is passed as an input and as an output, which XLA requires.
void lightning_attention(Tensor q, Tensor k, Tensor v, Tensor state_before, Tensor slope, Tensor state, Tensor out) {
  require(state.data() == state_before.data(), "the state is updated in place");
  const bool vectors = state.rows_aligned(16);
  const Problem p{Rows<const Element, 2>(q), Rows<const Element, 2>(k),
                  Rows<const Element, 2>(v), FloatTable(slope, 0),
                  Rows<float, 3>(state),     Rows<Element, 2>(out),
                  Divisor(q.size(1)),        Divisor(ceil_div<int64_t>(v.size(2), vectors ? 128 : 32))};
  const int64_t blocks = q.size(0) * q.size(1) * p.strips.value;
  const Launcher launcher(q);
  if (vectors) launcher.launch<step_kernel<4>>(blocks, kWarps * 32, p);
  else launcher.launch<step_kernel<1>>(blocks, kWarps * 32, p);
}

}  // namespace neve::lightning

NEVE_EXPORT(lightning_attention, neve::lightning::lightning_attention)

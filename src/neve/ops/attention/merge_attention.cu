// Merges attention over two sets of keys: lse = log(e^lse_a + e^lse_b), out = e^(lse_a - lse) a + e^(lse_b - lse) b.
// One thread takes 8 columns of a row. Memory bounds it.
#include <neve/attention/softmax.cuh>
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/view.cuh>

namespace neve::merge {

using Element = DTYPE;
constexpr int kThreads = 128;

// `lse` is [tokens, heads, 1], so that either of its axes may be strided.
struct State {
  Rows<Element, 2> out;
  Rows<float, 2> lse;

  State(Tensor out, Tensor lse) : out(out), lse(lse) {}
};

struct Problem {
  State a, b, merged;
  int vectors;
  Divisor heads, vectors_per_row;
};

__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ Problem p) {
  const uint32_t vector = blockIdx.x * kThreads + threadIdx.x;
  admit_next_kernel();
  await_previous_kernel();
  if (vector >= p.vectors) return;
  const auto [row, vector_in_row] = p.vectors_per_row.divide(vector);
  const auto [token, head] = p.heads.divide(row);
  const int column = vector_in_row * 8;

  const Vector<float, 8> a = load<8>(p.a.out.row(token, head) + column).to<float>();
  const Vector<float, 8> b = load<8>(p.b.out.row(token, head) + column).to<float>();
  const float lse_a = *p.a.lse.row(token, head), lse_b = *p.b.lse.row(token, head);
  const float origin = softmax_origin(fmaxf(lse_a, lse_b));
  const float mass_a = expf(lse_a - origin), mass_b = expf(lse_b - origin), mass = mass_a + mass_b;
  const float weight_a = mass_a / mass, weight_b = mass_b / mass;
  Vector<float, 8> merged;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    // A side that saw no key may hold anything, NaN included.
    merged[i] = (lse_a == -kInfinity ? 0 : weight_a * a[i]) + (lse_b == -kInfinity ? 0 : weight_b * b[i]);
  }
  store(p.merged.out.row(token, head) + column, merged.to<Element>());
  if (column == 0) *p.merged.lse.row(token, head) = origin + logf(mass);
}

void merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor out, Tensor lse) {
  const Problem p{{out_a, lse_a},       {out_b, lse_b},          {out, lse}, static_cast<int>(out.elements() / 8),
                  Divisor(out.size(1)), Divisor(out.size(2) / 8)};
  Launcher(out).launch<merge_kernel>(ceil_div<int64_t>(p.vectors, kThreads), kThreads, p);
}

}  // namespace neve::merge

NEVE_EXPORT(merge_attention, neve::merge::merge_attention)

// out = f(norm(x) w^T + bias), or out += x w^T + bias, for a few tokens. The norm and the gated activation f are
// optional. stream.cuh has the design.
#include "output.cuh"
#include "stream.cuh"

namespace neve::gemm::streamed {

template <int kFragments>
__global__ void __maxnreg__(kRegisters)
    linear_kernel(const __grid_constant__ Problem p, const Activator activator, const PerHead residual) {
  Shared& shared = shared_memory();
  const BlockStrips strips(p, blockIdx.x);
  Stream<kFragments, BlockStrips> stream(p, shared, strips);
  await_previous_kernel();

  stream.multiply(0, [&] {
    if (!residual.data) return;
    strips.for_each_output(p, [&](int output, int token, int pair) {
      const int upper = 2 * (strips.first_pair + pair), lower = min(upper + 1, p.features - 1);
      float before[2];
      residual.gather(before, token, {upper, lower});
      p.of_outputs(shared)[output] = {before[0], before[1]};
    });
  });
  strips.for_each_output(p, [&](int output, int token, int pair) {
    float2 values = stream.result(token, pair);
    if (residual.data) values = {values.x + p.of_outputs(shared)[output].x, values.y + p.of_outputs(shared)[output].y};
    activator.write(p, token, strips.first_pair + pair, values);
  });
}

void streamed_linear(Tensor x, Tensor norm_weight, Tensor w, Tensor w_scale, Tensor w_global_scale, Tensor bias,
                     Tensor out, Tensor normalized, int64_t w_block_rows, int64_t w_block_columns, bool swizzled,
                     bool normalizes, double eps, double weight_offset, int64_t activation, bool interleaved,
                     double limit, bool accumulates, int64_t block_pairs, int64_t chunks_ahead) {
  const Operand weight(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled);
  const Activator activator(activation, true, limit);
  const int tokens = size_from_end(x, 1);
  const Problem p(operands_of(x, weight, bias, out), w,
                  Norm(normalizes, x, norm_weight, eps, weight_offset, normalized), tokens, 1,
                  activator.gap(w, interleaved), block_pairs, chunks_ahead);
  const PerHead residual(accumulates ? out : Tensor(nullptr), 0);
  if (tokens <= 8) launch<linear_kernel<1>>(out, p, p.blocks(), 1, activator, residual);
  else launch<linear_kernel<2>>(out, p, p.blocks(), 1, activator, residual);
}

}  // namespace neve::gemm::streamed

NEVE_EXPORT(streamed_linear, neve::gemm::streamed::streamed_linear)
NEVE_EXPORT_FACTS(neve::gemm::streamed::list_facts)

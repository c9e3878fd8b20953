// out = f(norm(x) w^T + bias), or out += x w^T + bias, for a few tokens. The norm and the gated activation f are
// optional. stream.cuh has the design. Where w has few rows, each token is a product with blocks of its own.
#include "output.cuh"
#include "stream.cuh"

namespace neve::gemm::streamed {

template <int kFragments>
__global__ void __maxnreg__(registers(kFragments))
    linear_kernel(const __grid_constant__ Problem p, const Divisor tiles, const Activator activator, bool accumulates) {
  Shared& shared = shared_memory();
  init_barriers(p, shared);
  __syncthreads();
  const Divisor::Result own = tiles.divide(block_index(p));
  multiply<kFragments>(p, shared, TileStrips(p, own.remainder), own.quotient);

  const auto [first_row, tile] = tiles.divide(block_index(p));
  const TileStrips strips(p, tile);
  for_each_output(p, [&](int token, int pair) {
    const bool exists = pair < strips.pairs(p);
    const Destination destination(p, first_row + token, strips.first_pair + pair, activator.gated);
    const PendingPair pending(p, shared, strips, token, pair);
    const float2 before = accumulates && exists ? destination.read() : float2{};
    const float2 values = activator(pending.get(p, shared, norm_factor(p, shared, token)));
    if (exists) destination.write(accumulates ? float2{values.x + before.x, values.y + before.y} : values);
  });
#pragma unroll 1
  for (int token = threadIdx.x / 32; token < p.tokens && p.norm.out.data && !is_filler(p); token += p.warps)
    write_normalized(p, shared, tile, token, first_row + token);
}

void streamed_linear(Tensor x, Tensor norm_weight, Tensor w, Tensor w_scale, Tensor w_global_scale, Tensor bias,
                     Tensor out, Tensor normalized, int64_t w_block_rows, int64_t w_block_columns, bool swizzled,
                     bool normalizes, double eps, double weight_offset, int64_t activation, bool interleaved,
                     double limit, bool accumulates, int64_t products, int64_t tiles, int64_t blocks, int64_t teams,
                     int64_t warps, int64_t stages, int64_t steps_ahead, int64_t least_shared_bytes) {
  const Operand weight(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled);
  const Activator activator(activation, true, limit);
  const int tokens = size_from_end(x, 1) / products;
  const Launcher launcher(out);
  const Problem p(
      operands_of(x, weight, bias, out), w, Norm(normalizes, x, norm_weight, eps, weight_offset, normalized), tokens, 1,
      activator.gap(w, interleaved), {products, tiles, blocks, teams, warps, stages, steps_ahead, least_shared_bytes});
  if (tokens <= 8) launch<linear_kernel<1>>(launcher, p, 1, Divisor(tiles), activator, accumulates);
  else launch<linear_kernel<2>>(launcher, p, 1, Divisor(tiles), activator, accumulates);
}

}  // namespace neve::gemm::streamed

NEVE_EXPORT(streamed_linear, neve::gemm::streamed::streamed_linear)
NEVE_EXPORT_FACTS(neve::gemm::streamed::list_facts)

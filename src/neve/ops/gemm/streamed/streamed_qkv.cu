// All that a layer does before attention, for a few tokens: the norm, the projection to q, k and v, the norm of each
// head of q and k, RoPE, and the write of k and v to the cache. stream.cuh has the design.
//
// A pair of rows is two columns of a head that turn together. Where heads are normalised, a block has a part of one
// head and its cluster has the rest.
#include <neve/rows/angles.cuh>
#include <neve/rows/cache_write.cuh>

#include "stream.cuh"

namespace neve::gemm::streamed {

struct Heads {
  Divisor head_dim;
  float inverse_head_dim;
  int q_heads, kv_heads;
  FloatTable norm_weights[2];  // For q and for k.
  int head_blocks;             // 1 if no head is normalised.
  rows::Angles<X> angles;
  Indices slots;
  rows::CacheWriter<X> caches[2];

  // 0 for q, 1 for k and 2 for v.
  __device__ int side_of(int head) const { return (head >= q_heads) + (head >= q_heads + kv_heads); }
};

// A warp has all the block's pairs of a token, and no warp has two tokens.
__device__ inline float sum_over_head(const Heads& heads, Shared& shared, int token, float squares) {
  squares = warp_reduce(squares, Sum());
  float* const of_blocks = shared.head_squares[token];
  if (threadIdx.x % 32 < heads.head_blocks)
    st_async(threadIdx.x % 32, of_blocks + (blockIdx.x & heads.head_blocks - 1), squares, shared.heads_summed);
  await_phase(shared.heads_summed);
  squares = 0;
#pragma unroll
  for (int block = 0; block < kLargestCluster; ++block) squares += block < heads.head_blocks ? of_blocks[block] : 0;
  return squares;
}

template <int kFragments>
__global__ void __maxnreg__(registers(kFragments))
    qkv_kernel(const __grid_constant__ Problem p, const __grid_constant__ Heads heads) {
  Shared& shared = shared_memory();
  const TileStrips strips(p, block_index(p));
  init_barriers(p, shared);
  if (heads.head_blocks > 1) {
    if (threadIdx.x == 96) {
      mbarrier_init(shared.heads_summed, 1);
      mbarrier_arrive_expect_tx(shared.heads_summed, p.tokens * heads.head_blocks * sizeof(float));
    }
    fence_mbarrier_init();
    cluster_sync();
  } else {
    __syncthreads();
  }
  multiply<kFragments>(p, shared, strips, 0);

  for_each_output(p, [&](int token, int pair) {
    const bool exists = pair < strips.pairs(p);
    const auto [head, column] = heads.head_dim.divide(p.row(strips.first_pair + (exists ? pair : 0), false));
    const int side = heads.side_of(head), kv_head = head - heads.q_heads - (side - 1) * heads.kv_heads;
    const bool normalizes = side < 2 && heads.norm_weights[side].data;
    const bool turns = side < 2 && column < 2 * heads.angles.pairs;

    const int64_t slot = heads.slots.exact(0, token);
    const PendingPair pending(p, shared, strips, token, pair);
    float weights[2] = {};
    if (normalizes) heads.norm_weights[side].gather(weights, 0, {column, column + p.gap.value});
    typename rows::Angles<X>::template OfPairs<1> angle{};
    if (turns) angle = heads.angles.on_axes<1>(0, token, p.gap.value == 1 ? column / 2 : column);
    const rows::CacheWriter<X>& cache = heads.caches[side > 1];
    const bool is_cached = side > 0 && cache.has(slot);
    const auto cached = cache.place(slot, side > 0 ? kv_head : 0, column);
    const char* to = p.out.at(0, token, head * heads.head_dim.value + column);
    forget(to);

    float2 values = pending.get(p, shared, norm_factor(p, shared, token));
    if (normalizes) {
      const float squares =
          sum_over_head(heads, shared, token, exists ? fmaf(values.x, values.x, values.y * values.y) : 0);
      const float factor = rows::inverse_rms<X>(squares, heads.inverse_head_dim, p.norm.eps);
      values = {values.x * (weights[0] + p.norm.weight_offset) * factor,
                values.y * (weights[1] + p.norm.weight_offset) * factor};
    }
    if (turns) rows::turn(values.x, values.y, angle.cos[0], angle.sin[0]);
#pragma unroll
    for (int lower = 0; lower < 2 && exists; ++lower) {
      const Words<2> rounded = from_floats<X>(Vector<float, 1>{lower ? values.y : values.x});
      store_run<true>(reinterpret_cast<X*>(const_cast<char*>(to)) + lower * p.gap.value, rounded);
      if (is_cached) cache.write({cached.offset + lower * p.gap.value, cached.divisor}, rounded);
    }
  });
}

// With `q_weight` or `k_weight`, each head has two, four or eight tiles, of at most 32 pairs.
void streamed_qkv(Tensor x, Tensor norm_weight, Tensor w, Tensor w_scale, Tensor w_global_scale, Tensor bias,
                  Tensor cos, Tensor sin, Tensor positions, Tensor axes, Tensor slots, Tensor q_weight, Tensor k_weight,
                  Tensor k_scales, Tensor v_scales, Tensor k_cache_before, Tensor v_cache_before, Tensor k_cache,
                  Tensor v_cache, Tensor out, int64_t w_block_rows, int64_t w_block_columns, bool swizzled,
                  bool normalizes, double eps, double weight_offset, bool interleaved, double k_scale, double v_scale,
                  int64_t products, int64_t tiles, int64_t blocks, int64_t teams, int64_t warps, int64_t stages,
                  int64_t steps_ahead, int64_t least_shared_bytes) {
  const int tokens = out.size(0), head_dim = k_cache.size(3), kv_heads = k_cache.size(2);
  const Heads heads{Divisor(head_dim),
                    1.f / head_dim,
                    int(out.size(1)) / head_dim - 2 * kv_heads,
                    kv_heads,
                    {FloatTable(q_weight, 0), FloatTable(k_weight, 0)},
                    q_weight || k_weight ? int(tiles * head_dim / out.size(1)) : 1,
                    rows::Angles<X>(cos, sin, positions, axes),
                    Indices(slots),
                    {{k_cache, FloatTable(k_scales, k_scale)}, {v_cache, FloatTable(v_scales, v_scale)}}};
  const Operand weight(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled);
  const Norm norm(normalizes, x, norm_weight, eps, weight_offset, Tensor(nullptr));
  const Launcher launcher(out);
  const Problem p(operands_of(x, weight, bias, out), w, norm, tokens, 1, interleaved ? 1 : heads.angles.pairs,
                  {products, tiles, blocks, teams, warps, stages, steps_ahead, least_shared_bytes});
  if (tokens <= 8) launch<qkv_kernel<1>>(launcher, p, heads.head_blocks, heads);
  else launch<qkv_kernel<2>>(launcher, p, heads.head_blocks, heads);
}

}  // namespace neve::gemm::streamed

NEVE_EXPORT(streamed_qkv, neve::gemm::streamed::streamed_qkv)
NEVE_EXPORT_FACTS(neve::gemm::streamed::list_facts)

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
  int q_heads, kv_heads;
  PerHead norm_weights[2];  // For q and for k.
  int head_blocks;
  rows::Angles<X> angles;
  Indices slots;
  rows::CacheWriter<X> caches[2];

  // 0 for q, 1 for k and 2 for v.
  __device__ int side_of(int head) const { return (head >= q_heads) + (head >= q_heads + kv_heads); }
};

// Leaves in `squares` what this block has of each token's head.
template <class Stream>
__device__ inline void share_squares(const Problem& p, const Heads& heads, Shared& shared, const Stream& stream) {
#pragma unroll 1
  for (int token = threadIdx.x / 32; token < p.tokens; token += kWarps) {
    float squares = 0;
#pragma unroll 1
    for (int pair = threadIdx.x % 32; pair < p.block_pairs.value; pair += 32) {
      const float2 values = stream.result(token, pair);
      squares = fmaf(values.x, values.x, fmaf(values.y, values.y, squares));
    }
    squares = warp_reduce(squares, Sum());
    if (threadIdx.x % 32 == 0) shared.squares[token][0] = squares;
  }
  if (tier::kClusters && heads.head_blocks > 1) cluster_sync();
  else __syncthreads();
}

__device__ inline float factor_of_head(const Problem& p, const Heads& heads, const Shared& shared, int token) {
  float squares = shared.squares[token][0];
  if (tier::kClusters && heads.head_blocks > 1) {
    squares = 0;
#pragma unroll 4
    for (int rank = 0; rank < heads.head_blocks; ++rank)
      squares += ld_shared_cluster(mapa(shared.squares[token], rank)).x;
  }
  return rows::inverse_rms<X>(squares, __frcp_rn(heads.head_dim.value), p.norm.eps);
}

template <int kFragments>
__global__ void __maxnreg__(kRegisters)
    qkv_kernel(const __grid_constant__ Problem p, const __grid_constant__ Heads heads) {
  Shared& shared = shared_memory();
  const BlockStrips strips(p, blockIdx.x);
  const auto place_of = [&](int pair) { return heads.head_dim.divide(p.row(strips.first_pair + pair, false)); };
  const auto norm_weight = [&]() -> const PerHead* {
    const int side = heads.side_of(place_of(0).quotient);
    return side < 2 && heads.norm_weights[side].data ? &heads.norm_weights[side] : nullptr;
  };
  Stream<kFragments, BlockStrips> stream(p, shared, strips);
  if (const PerHead* weight = norm_weight(); weight && threadIdx.x < heads.head_dim.value)
    prefetch_l2(weight->address(0, threadIdx.x));
  await_previous_kernel();

  // Each of the three has warps of its own, as long as the outputs leave them free.
  stream.multiply(0, [&] {
    if (const unsigned token = threadIdx.x - 64; token < p.tokens) {
      const int64_t slot = heads.slots.exact(0, token);
      shared.of_rows[token] = heads.caches[0].has(slot) ? slot : -1;
    }
    if (const PerHead* weight = norm_weight()) {
      if (const unsigned pair = (threadIdx.x - 96) % kThreads; pair < strips.pairs) {
        const int column = place_of(pair).remainder;
        float two[2];
        weight->gather(two, 0, {column, column + p.gap.value});
        shared.of_pairs[pair] = {two[0] + p.norm.weight_offset, two[1] + p.norm.weight_offset};
      }
    }
    strips.for_each_output(p, [&](int output, int token, int pair) {
      const auto [head, column] = place_of(pair);
      if (heads.side_of(head) == 2 || column >= 2 * heads.angles.pairs) return;
      const auto [cos, sin] = heads.angles.on_axes<1>(0, token, p.gap.value == 1 ? column / 2 : column);
      p.of_outputs(shared)[output] = {cos[0], sin[0]};
    });
  });

  const bool normalizes = norm_weight();
  if (normalizes) share_squares(p, heads, shared, stream);
  strips.for_each_output(p, [&](int output, int token, int pair) {
    const auto [head, column] = place_of(pair);
    const int side = heads.side_of(head), slot = shared.of_rows[token];
    float2 values = stream.result(token, pair);
    if (normalizes) {
      const float factor = factor_of_head(p, heads, shared, token);
      values = {values.x * shared.of_pairs[pair].x * factor, values.y * shared.of_pairs[pair].y * factor};
    }
    if (side < 2 && column < 2 * heads.angles.pairs)
      rows::turn(values.x, values.y, p.of_outputs(shared)[output].x, p.of_outputs(shared)[output].y);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int own_column = column + lower * p.gap.value, kv_head = head - heads.q_heads - (side - 1) * heads.kv_heads;
      const Words<2> rounded = from_floats<X>(Vector<float, 1>{lower ? values.y : values.x});
      store_run<true>(reinterpret_cast<X*>(p.out.at(0, token, head * heads.head_dim.value + own_column)), rounded);
      if (side > 0 && slot >= 0) heads.caches[side - 1].write(slot, kv_head, own_column, rounded);
    }
  });
  // The cluster's other blocks may still read the squares.
  if (tier::kClusters && normalizes && heads.head_blocks > 1) cluster_sync();
}

// With `q_weight` or `k_weight`, `block_pairs` divides half of the head dim.
void streamed_qkv(Tensor x, Tensor norm_weight, Tensor w, Tensor w_scale, Tensor w_global_scale, Tensor bias,
                  Tensor cos, Tensor sin, Tensor positions, Tensor axes, Tensor slots, Tensor q_weight, Tensor k_weight,
                  Tensor k_scales, Tensor v_scales, Tensor k_cache_before, Tensor v_cache_before, Tensor k_cache,
                  Tensor v_cache, Tensor out, int64_t w_block_rows, int64_t w_block_columns, bool swizzled,
                  bool normalizes, double eps, double weight_offset, bool interleaved, double k_scale, double v_scale,
                  int64_t block_pairs, int64_t chunks_ahead) {
  const int tokens = out.size(0), head_dim = k_cache.size(3), kv_heads = k_cache.size(2);
  const Heads heads{Divisor(head_dim),
                    int(out.size(1)) / head_dim - 2 * kv_heads,
                    kv_heads,
                    {PerHead(q_weight, 0), PerHead(k_weight, 0)},
                    q_weight || k_weight ? int(head_dim / 2 / block_pairs) : 1,
                    rows::Angles<X>(cos, sin, positions, axes),
                    Indices(slots),
                    {{k_cache, PerHead(k_scales, k_scale)}, {v_cache, PerHead(v_scales, v_scale)}}};
  const Operand weight(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled);
  const Norm norm(normalizes, x, norm_weight, eps, weight_offset, Tensor(nullptr));
  const Problem p(operands_of(x, weight, bias, out), w, norm, tokens, 1, interleaved ? 1 : heads.angles.pairs,
                  block_pairs, chunks_ahead);
  if (tokens <= 8) launch<qkv_kernel<1>>(out, p, p.blocks(), heads.head_blocks, heads);
  else launch<qkv_kernel<2>>(out, p, p.blocks(), heads.head_blocks, heads);
}

}  // namespace neve::gemm::streamed

NEVE_EXPORT(streamed_qkv, neve::gemm::streamed::streamed_qkv)
NEVE_EXPORT_FACTS(neve::gemm::streamed::list_facts)

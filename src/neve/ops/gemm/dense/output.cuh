// The dense GEMM's epilogue: total * (token's scale * feature's scale) + bias, rounded once.
#pragma once

#include <neve/ptx/grid.cuh>
#include <neve/ptx/tma.cuh>

#include "schedule.cuh"

namespace neve::gemm {

// The `kSharers` blocks that split a tile's K take turns at finishing its tokens. A thread has four features.
template <class Tile, int kSharers>
__device__ inline void write_share(const Problem& p, const typename Tile::Shared& shared, const Work& work) {
  constexpr int kQuads = Tile::kFeatures / 4, kTokenStep = 32 * Tile::kConsumerWarps / kQuads * kSharers;
  constexpr int kTurns = ceil_div(Tile::kTokens, kTokenStep), kRoom = kSharers == 1 ? 4 : 8 / kSharers;
  constexpr int kAtOnce = kTurns < kRoom ? kTurns : kRoom;
  const int feature = threadIdx.x % kQuads * 4, split = p.schedule.split();
  if (feature >= work.features.count) return;
  const Vector<float, 4> scales = load<4>(shared.factors.feature_scales + feature);
  const Vector<float, 4> biases = load<4>(shared.factors.biases + feature);
  int token = threadIdx.x / kQuads * kSharers + split % kSharers;
  // Without clusters each split has matrices of its own, which `add_splits_kernel` adds.
  const int matrix = tier::kClusters ? work.tokens.matrix : work.tokens.matrix * p.schedule.splits() + split;
  char* to = p.out.at(matrix, work.tokens.first + token, work.features.first + feature);
#pragma unroll 1
  while (token < work.tokens.count) {
    Vector<float, 4> sums[kAtOnce][kSharers];
    float token_scales[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int clamped = min(token + i * kTokenStep, Tile::kTokens - 1);
      token_scales[i] = shared.factors.token_scales[clamped];
#pragma unroll
      for (int sharer = 0; sharer < kSharers; ++sharer) {
        const float* from = &shared.sums[clamped][feature];
        if constexpr (kSharers == 1) sums[i][0] = load<4>(from);
        else sums[i][sharer] = bit_cast<Vector<float, 4>>(ld_shared_cluster(mapa(from, p.schedule.rank_of(sharer))));
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, token += kTokenStep, to += kTokenStep * p.out.bytes.strides[1]) {
      Vector<float, 4>& sum = sums[i][0];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
#pragma unroll
        for (int sharer = 1; sharer < kSharers; ++sharer) sum[e] += sums[i][sharer][e];
        sum[e] = fmaf(sum[e], token_scales[i] * scales[e], biases[e]);
      }
      if (token < work.tokens.count) p.out.store(to, sum, work.features.count - feature);
    }
  }
}

// A swapped tile is transposed in the memory of its stages, where a cluster's blocks also do split-K's reduction.
template <class Tile>
__device__ inline void write_swapped(const Problem& p, typename Tile::Shared& shared, const Work& work, int warp,
                                     const typename Tile::Totals& totals) {
  static_assert(Tile::kParts == 1, "a swapped dense tile is multiplied in one part");
  constexpr int kThreads = 32 * Tile::kConsumerWarps;
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  bar_sync<1, kThreads>();
#pragma unroll
  for (int i = 0; i < Tile::kTokens / 2; ++i) {
    shared.sums[i / 4 * 8 + 2 * q + i % 2][16 * warp + g + i / 2 % 2 * 8] = totals[0][i / 4][i % 4];
  }
  const bool in_cluster = tier::kClusters && p.schedule.team() > 1;
  if (in_cluster) cluster_sync();
  else bar_sync<1, kThreads>();

  const int splits = tier::kClusters ? p.schedule.splits() : 1;
  if (splits == 1) write_share<Tile, 1>(p, shared, work);
  if constexpr (tier::kClusters) {
    if (splits == 2) write_share<Tile, 2>(p, shared, work);
  }
  if constexpr (tier::kClusters && Tile::kMostSplits > 2) {
    if (splits == 4) write_share<Tile, 4>(p, shared, work);
    if (splits == 8) write_share<Tile, 8>(p, shared, work);
  }
}

template <class Tile>
__device__ inline void write_unswapped(const Problem& p, typename Tile::Shared& shared, const Work& work, int warp,
                                       const typename Tile::Totals& totals) {
  constexpr int kFragments = Tile::kFeatures / 8, kPartFragments = Tile::kPartColumns / 8;
  const int lane = threadIdx.x % 32;
  const typename Tile::Factors& factors = shared.factors;
  const float of_tokens[2] = {factors.token_scales[16 * warp + lane / 4],
                              factors.token_scales[16 * warp + lane / 4 + 8]};
  float values[kFragments][4];
  const auto scale = [&](auto of_features) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const Vector<float, 2> scales = of_features(factors.feature_scales + 8 * j, 1);
      const Vector<float, 2> biases = of_features(factors.biases + 8 * j, 0);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const Total total = totals[j / kPartFragments][j % kPartFragments][e];
        values[j][e] = fmaf(total, of_tokens[e / 2] * scales[e % 2], biases[e % 2]);
      }
    }
  };
  if (p.scales_features() || p.bias.data) scale([&](const float* from, float) { return load<2>(from + lane % 4 * 2); });
  else scale([](const float*, float same) { return Vector<float, 2>{same, same}; });
  if (p.out.half) shared.store_buffers[warp].template fill<float16>(values);
  else shared.store_buffers[warp].template fill<bfloat16>(values);
  shared.store_buffers[warp].send(p.out_map,
                                  {work.features.first, work.tokens.first + 16 * warp, work.tokens.matrix, 0});
}

#if !NEVE_CLUSTERS
constexpr int kAddingThreads = 128;

// `partials` is [matrices * splits, tokens, features rounded up to 4], and a thread has four features.
__global__ void add_splits_kernel(Rows<const float, 2> partials, Output out, int splits, Divisor quads, Divisor tokens,
                                  int rows) {
  const auto [row, quad] = quads.divide(blockIdx.x * kAddingThreads + threadIdx.x);
  const auto [matrix, token] = tokens.divide(row);
  admit_next_kernel();
  await_previous_kernel();
  if (row >= rows) return;
  Vector<float, 4> sums{};
  for (int split = 0; split < splits; ++split) {
    const Vector<float, 4> part = load<4>(partials.row(matrix * splits + split, token) + 4 * quad);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
  out.store(out.at(matrix, token, 4 * quad), sums, out.bytes.width - 4 * quad);
}
#endif

}  // namespace neve::gemm

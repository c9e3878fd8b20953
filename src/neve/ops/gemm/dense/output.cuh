// The dense GEMM's epilogue: total * (token's scale * feature's scale) + bias, rounded once. A swapped tile may
// then add that to what the result holds.
#pragma once

#include <neve/ptx/grid.cuh>
#include <neve/ptx/registers.cuh>
#include <neve/ptx/tma.cuh>

#include "../fragment_stores.cuh"
#include "schedule.cuh"

namespace neve::gemm {

// The `kSharers` blocks that split a tile's K take turns at finishing its tokens. A thread has four features.
template <class Tile, int kSharers>
__device__ inline void write_share(const Problem& p, const typename Tile::Shared& shared, const Work& work) {
  constexpr int kQuads = Tile::kFeatures / 4, kTokenStep = 32 * Tile::kConsumerWarps / kQuads * kSharers;
  constexpr int kTurns = ceil_div(Tile::kTokens, kTokenStep), kRoom = 8 / kSharers;
  constexpr int kAtOnce = kTurns < kRoom ? kTurns : kRoom;
  const unsigned thread = fresh_thread_index();
  const int feature = thread % kQuads * 4, split = p.schedule.split();
  if (feature >= work.features.count) return;
  const Vector<float, 4> scales = load<4>(shared.factors.feature_scales + feature);
  const Vector<float, 4> biases = load<4>(shared.factors.biases + feature);
  int token = thread / kQuads * kSharers + split;
  char* to = p.out.at(work.tokens.matrix, work.tokens.first + token, work.features.first + feature);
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
        sums[i][sharer] = bit_cast<Vector<float, 4>>(ld_shared_cluster(mapa(from, p.schedule.rank_of(sharer))));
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
      if (token >= work.tokens.count) continue;
      if (p.accumulates) p.out.add_quad(to, {p.out.pack_two(sum[0], sum[1]), p.out.pack_two(sum[2], sum[3])});
      else p.out.store(to, sum, work.features.count - feature);
    }
  }
}

// With split-K a tile is transposed in the memory of its stages, where the cluster's blocks add their sums.
template <class Tile>
__device__ inline void write_split(const Problem& p, typename Tile::Shared& shared, const Work& work, int warp,
                                   const typename Tile::Totals& totals) {
  const int lane = fresh_thread_index() % 32, g = lane / 4, q = lane % 4;
  bar_sync<1, 32 * Tile::kConsumerWarps>();
#pragma unroll
  for (int part = 0; part < Tile::kParts; ++part) {
    const int row = part * Tile::kRowStep + 16 * warp + g;
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 2; ++i)
      shared.sums[i / 4 * 8 + 2 * q + i % 2][row + i / 2 % 2 * 8] = totals[part][i / 4][i % 4];
  }
  cluster_sync();

  const int splits = p.schedule.splits();
  if (splits == 2) write_share<Tile, 2>(p, shared, work);
  if constexpr (Tile::kMostSplits >= 4) {
    if (splits == 4) write_share<Tile, 4>(p, shared, work);
  }
  if constexpr (Tile::kMostSplits >= 8) {
    if (splits == 8) write_share<Tile, 8>(p, shared, work);
  }
}

// `token` and `feature` say where the first fragment lies in the work tile.
template <int kFragments>
__device__ inline void store_in_tile(const Output& out, const float (&values)[kFragments][4], const Work& work,
                                     int token, int feature, int lane, bool accumulates) {
  char* const corner = out.at(work.tokens.matrix, work.tokens.first + token, work.features.first + feature);
  store_fragments(
      out, values, work.tokens.count - token, work.features.count - feature, lane,
      [&](int row) { return corner + row * out.bytes.strides[1]; }, accumulates);
}

// Without split-K the stages are already filling for the next tile, so each warp writes straight from its registers.
template <class Tile>
__device__ inline void write_swapped(const Problem& p, const typename Tile::Factors& factors, const Work& work,
                                     int piece, int warp, const typename Tile::Totals& totals) {
  // Two blocks on an SM leave the registers for only a few fragments at once.
  constexpr int kFragments = Tile::kTokens / 8, kAtOnce = Tile::kResident > 1 && kFragments > 4 ? 4 : kFragments;
  const int lane = fresh_thread_index() % 32;
#pragma unroll
  for (int i = 0; i < Tile::kParts * kFragments; i += kAtOnce) {
    const int part = i / kFragments, fragment = i % kFragments, token = 8 * fragment + lane % 4 * 2;
    const int first = part * Tile::kRowStep + 16 * warp, row = first + lane / 4;
    float values[kAtOnce][4];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const Vector<float, 2> of_tokens = load<2>(factors.token_scales + 8 * j + token);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int feature = row + e / 2 * 8;
        values[j][e] = fmaf(totals[part][fragment + j][e], of_tokens[e % 2] * factors.feature_scales[feature],
                            factors.biases[feature]);
      }
    }
    if (piece == Schedule::kWhole) {
      store_in_tile(p.out, values, work, 8 * fragment, first, lane, p.accumulates);
    } else {
      float4* to = p.pieces + ((piece * Tile::kFeatures + first) / 16 * kFragments + fragment) * 32 + lane;
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (8 * j + token < work.tokens.count) st_global(to + 32 * j, bit_cast<uint4>(values[j]));
      }
    }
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
  if (p.features_differ()) scale([&](const float* from, float) { return load<2>(from + lane % 4 * 2); });
  else scale([](const float*, float same) { return Vector<float, 2>{same, same}; });
  if (p.out.half) shared.store_buffers[warp].template fill<float16>(values);
  else shared.store_buffers[warp].template fill<bfloat16>(values);
  shared.store_buffers[warp].send(p.out_map,
                                  {work.features.first, work.tokens.first + 16 * warp, work.tokens.matrix, 0});
}

constexpr int kAddingWarps = 4;

// Adds the pieces of the tiles that stream-K has cut, in the order of K. A tile is `strips` of 16 features by
// `fragments` of 8 tokens, and a warp has one fragment.
__global__ void __launch_bounds__(32 * kAddingWarps, 8)
    add_pieces_kernel(const __grid_constant__ Schedule schedule, const float4* pieces, Output out, Divisor strips,
                      Divisor fragments, bool accumulates) {
  constexpr int kAtOnce = 8;
  const int lane = threadIdx.x % 32, piece_size = strips.value * fragments.value * 32;
  const auto [all_strips, fragment] = fragments.divide(blockIdx.x * kAddingWarps + threadIdx.x / 32);
  const auto [index, strip] = strips.divide(all_strips);
  const auto [work, first_piece, count] = schedule.cut_tile(index);
  const float4* from = pieces + first_piece * piece_size + (strip * fragments.value + fragment) * 32 + lane;
  const int wanted = 8 * fragment + lane % 4 * 2 < work.tokens.count ? count : 0;
  admit_next_kernel();
  await_previous_kernel();
  float sums[1][4] = {};
  for (int first = 0; first < count; first += kAtOnce) {
    Vector<float, 4> parts[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < wanted) parts[i] = load<4>(&from[(first + i) * schedule.patch() * piece_size].x);
    }
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) sums[0][i % 4] += parts[i / 4][i % 4];
  }
  store_in_tile(out, sums, work, 8 * fragment, 16 * strip, lane, accumulates);
}

}  // namespace neve::gemm

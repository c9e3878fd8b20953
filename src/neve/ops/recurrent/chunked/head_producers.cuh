// The warps that prepare chunks where a head has one decay. A chunk goes from a loader to the scorers, and for a delta
// rule on to a solver.
#pragma once

#include "products.cuh"
#include "solve.cuh"
#include "transfers.cuh"

namespace neve::recurrent::chunked {

// What the scorers need of two tokens. It passes through L's corner above the diagonal, which has no other use.
struct alignas(16) TokenPair {
  float log2_since_start[2];
  float weights[2];  // Beta, and then times what normalises the key.
};

// In the first four rows the swizzle leaves the second half where it is.
__device__ inline TokenPair& token_pair(Matrices& matrices, unsigned eight, unsigned pair) {
  return reinterpret_cast<TokenPair*>(matrices.bytes + eight * kLineBytes + kLineBytes / 2)[pair];
}

template <bool kOutputs>
__device__ inline void load_chunks(const Problem& p, const Work& work, Shared& shared, int loader) {
  Gates::Loaded loaded;
  const auto load = [&](const Item& item, int chunk, Turn turn) {
    const unsigned lane = fresh_lane();
    // A chunk's gates are loaded while this warp's previous chunk is.
    const auto load_gates = [&](int of) {
      p.gates.load_token(loaded, of < item.chunks && lane < item.tokens(of), item.first_token(of) + lane, item.head);
    };
    if (chunk < kLoaders) {
      loaded = p.gates.load(false, 0, item.head);
      load_gates(chunk);
    }
    refill<kOutputs>(p, work, item, chunk, shared, turn, lane, [&] {
      const bool exists = lane < item.tokens(chunk);
      const Gate gate = p.gates(loaded);
      load_gates(chunk + kLoaders);
      const float log2_decay = exists ? max_nan(gate.log_decay * kLog2E, kLeastLog2Decay) : 0;
      TokenPair& pair = token_pair(shared.stages[turn.stage()].matrices, lane / 8, lane / 2 % 4);
      pair.log2_since_start[lane % 2] = warp_scan(log2_decay, Sum());
      pair.weights[lane % 2] = exists ? gate.beta : 0;
    });
  };
  const LastTurns turns = for_each_chunk<kOutputs>(p, *work.plan, shared, loader, kLoaders, loader == 0, load);
  write_last_results<kOutputs>(p, work, shared, turns, kLoaders);
}

// Of the lane's two rows of a left operand.
__device__ inline void find_inverse_norms(const Problem& p, const uint32_t (&rows)[kKeyDim / 16][4],
                                          float (&norms)[2]) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kKeyDim / 4; ++i) {
    const float2 pair = unpack<T>(rows[i / 4][i % 4]);
    sums[i % 4] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, sums[i % 4]));
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) norms[half] = p.inverse_norm(quad_reduce(sums[half] + sums[half + 2], Sum()));
}

// Two warps multiply 16 keys each by all the keys, which gives L, and the other two the queries, which gives P.
template <bool kOutputs>
__device__ inline void score(const Problem& p, HeadStage& stage, Factors& factors, unsigned warp) {
  const bool has_keys = warp < 2;
  const unsigned lane = fresh_lane(), own = lane / 4, first_row = warp % 2 * 16 + own;
  Matrices& matrices = stage.matrices;
  const bool normalizes = kCorrects && p.normalizes;
  uint32_t rows[kKeyDim / 16][4];
  const auto load_rows = [&] {
    const uint32_t first = stage.k.address(16 * warp + lane % 16, lane / 16 * 8);
#pragma unroll
    for (int step = 0; step < kKeyDim / 16; ++step)
      ldmatrix(rows[step], (first ^ step % 4 * 32) + step / 4 * KeyTile::kSlabBytes);
  };
  float sums[kChunk / 8][4];
  as_batch([&] {
    if constexpr (tier::kWgmma) {
#pragma unroll
      for (int column = 0; column < kKeyDim; column += 16)
        wgmma<T>(sums, stage.k.rows_from(0, column), stage.k.rows_from(0, column), column > 0);
    } else {
      load_rows();
      start_by_rows(sums, rows, stage.k, 0, 16, false);
    }
  });

  float since_start[2], weights[2], norms[2] = {1, 1};
  const auto own_pair = [&](int half) -> TokenPair& { return token_pair(matrices, warp % 2 * 2 + half, own / 2); };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    since_start[half] = own_pair(half).log2_since_start[own % 2];
    weights[half] = has_keys ? own_pair(half).weights[own % 2] : 0;
  }
  const float whole = token_pair(matrices, 3, 3).log2_since_start[1];
  if (normalizes) {
    if constexpr (tier::kWgmma) load_rows();
    find_inverse_norms(p, rows, norms);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weights[half] *= norms[half];
      if (has_keys) own_pair(half).weights[own % 2] = weights[half];
    }
    bar_sync<1, 32 * kScorers>();
  }
  TokenPair columns[kChunk / 8];
#pragma unroll
  for (int eight = 0; eight < kChunk / 8; ++eight) columns[eight] = token_pair(matrices, eight, lane % 4);
  float written[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    written[half] = weights[half] * ex2(whole - since_start[half]);
    norms[half] *= has_keys ? 1 : p.scale;
    const float recalled = norms[half] * ex2(since_start[half]);
    (has_keys ? factors.keys : factors.queries)[first_row + 8 * half] =
        has_keys && !kCorrects ? written[half] : recalled;
  }
  factors.decays[0] = ex2(whole);
  float scales[kChunk / 8][4];
  const int past_diagonal = first_row - lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) {
    const int eight = i / 4, half = i / 2 % 2;
    const float between =
        ex2(since_start[half] - columns[eight].log2_since_start[i % 2]) * columns[eight].weights[i % 2];
    scales[eight][i % 4] = past_diagonal >= 8 * (eight - half) + i % 2 ? norms[half] * between : 0;
  }
  if constexpr (tier::kWgmma) pin(scales);
  await_batch<0>(sums);
  if (!kCorrects && has_keys) return;

  // A delta rule's numbers are in float32, and a scan's are final and in T.
  char* const row = matrices.bytes + !has_keys * Matrices::offset(0, kScores) + first_row * kLineBytes;
  const uint32_t swizzled = own * 16 ^ lane % 4 * (kCorrects ? 8 : 4);
#pragma unroll
  for (int i = 0; i < kChunk / 2; i += 2) {
    const int eight = i / 4, half = i / 2 % 2;
    const Vector<float, 2> two{sums[eight][i % 4] * scales[eight][i % 4],
                               sums[eight][i % 4 + 1] * scales[eight][i % 4 + 1]};
    char* const at =
        row + (swizzled ^ (kCorrects ? eight * 32 : eight / 2 * 64 + eight % 2 * 16)) + half * 8 * kLineBytes;
    if constexpr (!kCorrects) *reinterpret_cast<uint32_t*>(at) = pack<T>(two[0], two[1]);
    else if (eight < 2 || warp % 2) store(reinterpret_cast<float*>(at), two);
  }
  if (!has_keys) return;
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; ++half)
    *reinterpret_cast<float*>(row + half * 8 * kLineBytes + (own * 16 ^ (first_row + 8 * half) * 4)) = written[half];
}

template <bool kOutputs>
__device__ inline void produce(const Problem& p, const Work& work, Shared& shared, int warp, int warps) {
  Plan& plan = *work.plan;
  if (warp < kScorers) {
    for_each_chunk<kOutputs>(p, plan, shared, 0, 1, false, [&](const Item&, int, Turn turn) {
      await_phase(shared.loaded[turn.stage()], turn.parity());
      if (!by_tma(shared.factors[turn.stage()].place.tokens)) fence_proxy_async();
      score<kOutputs>(p, shared.stages[turn.stage()], shared.factors[turn.stage()], warp);
      if constexpr (!kCorrects) fence_proxy_async();
      arrive_as_warp(kCorrects ? shared.scored[turn.stage()] : shared.barriers.full[turn.stage()]);
    });
  } else if (warp < kScorers + kLoaders) {
    load_chunks<kOutputs>(p, work, shared, warp - kScorers);
  } else if constexpr (kCorrects) {
    for_each_chunk<kOutputs>(p, plan, shared, warp - kScorers - kLoaders, warps - kScorers - kLoaders, false,
                             [&](const Item&, int, Turn turn) {
                               await_phase(shared.scored[turn.stage()], turn.parity());
                               solve<kOutputs>(shared.stages[turn.stage()].matrices, fresh_lane());
                               arrive_as_warp(shared.barriers.full[turn.stage()]);
                             });
  }
}

}  // namespace neve::recurrent::chunked

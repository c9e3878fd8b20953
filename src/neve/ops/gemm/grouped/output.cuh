// The grouped GEMM's epilogue.
#pragma once

#include <neve/ptx/transposes.cuh>

#include "../widen.cuh"
#include "schedule.cuh"
#include "tile.cuh"

namespace neve::gemm {

template <class Tile>
class GroupedOutput {
 public:
  __device__ GroupedOutput(const GroupedProblem& p, typename Tile::Shared& shared, const Work& work, int warp)
      : p_(p), shared_(shared), work_(work), warp_(warp), lane_(threadIdx.x % 32) {}

  __device__ void write(const typename Tile::Totals& totals) const {
    Part first, second;
    scale(first, totals, 0);
    scale(second, totals, 1);
    const bool gated = p_.gating != Gating::kNone;
    if (gated) gate(first, second);
#pragma unroll 1
    for (int part = 0; part < 2 - gated; ++part) {
      if (p_.out.element_bytes == 4) write_floats(first, p_.part(work_, part));
      else write_halves(first, p_.part(work_, part));
      memcpy(first, second, sizeof first);
    }
  }

 private:
  static constexpr int kFragments = Tile::kTokens / 8, kRound = Tile::kRoundTokens;
  using Part = float[kFragments][4];

  __device__ void scale(Part& values, const typename Tile::Totals& totals, int part) const {
    const int row = part * Tile::kPartRows + 16 * warp_ + lane_ / 4;
    const typename Tile::Factors& factors = shared_.factors;
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const Vector<float, 2> of_tokens = load<2>(factors.token_scales + 8 * j + lane_ % 4 * 2);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int feature = row + e / 2 * 8;
        values[j][e] =
            fmaf(totals[part][j][e], of_tokens[e % 2] * factors.feature_scales[feature], factors.biases[feature]);
      }
    }
  }

  __device__ void gate(Part& gates, Part& ups) const {
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * kFragments; ++i) visit(gates[i / 4][i % 4], ups[i / 4][i % 4]);
    };
    if (p_.limit < kInfinity || p_.activation == Activation::kGptOss)
      for_each([&](float& gate, float& up) { limit_pair(p_.activation, p_.limit, gate, up); });
    with_activation<bfloat16>(
        p_.activation, [&](auto function) { for_each([&](float& gate, float up) { gate = function(gate) * up; }); });
  }

  // Eight lanes fill a sector as they are.
  __device__ void write_floats(const Part& values, Span features) const {
    const int feature = 16 * warp_ + lane_ / 4;
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int token = i / 2 * 8 + lane_ % 4 * 2 + i % 2;
      if (token >= work_.tokens.count) continue;
      float* to = reinterpret_cast<float*>(p_.out.at(0, shared_.extras.destinations[token], features.first + feature));
      if (feature < features.count) to[0] = values[i / 2][i % 2];
      if (feature + 8 < features.count) to[8] = values[i / 2][i % 2 + 2];
    }
  }

  // Each group of four warps transposes its part in shared memory, so that eight threads have a token's 64 features.
  __device__ void write_halves(const Part& values, Span features) const {
    auto& store_buffer = shared_.extras.store_buffers[warp_ / 4];
    uint32_t pairs[kFragments / 2][4];
    const auto round_to = [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i)
        pairs[i / 4][i % 4] = pack<T>(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
    };
    if (p_.out.half) round_to(float16());
    else round_to(bfloat16());
#pragma unroll
    for (int first = 0; first < Tile::kTokens; first += kRound) {
      if (first >= work_.tokens.count) break;
      bar_sync<128>(1 + warp_ / 4);
#pragma unroll
      for (int token = 0; token < kRound && first + token < Tile::kTokens; token += 16) {
        const auto* row = &store_buffer[token + lane_ / 16 * 8 + lane_ % 8][warp_ % 4 * 16 + lane_ / 8 % 2 * 8];
        stmatrix_trans(shared_address(row), pairs[(first + token) / 16]);
      }
      bar_sync<128>(1 + warp_ / 4);
      write_round(first, features);
    }
  }

  __device__ void write_round(int first, Span features) const {
    const int first_token = threadIdx.x % 128 / 8, column = lane_ % 8 * 8, feature = warp_ / 4 * kGroupRows + column;
    const int count = features.count - feature, tokens = count > 0 ? min(work_.tokens.count - first, kRound) : 0;
    const auto& store_buffer = shared_.extras.store_buffers[warp_ / 4];
    const auto place = [&](int token) {
      const int row = shared_.extras.destinations[first + token];
      return reinterpret_cast<uint16_t*>(p_.out.bytes.row(0, row)) + features.first + feature;
    };
    const auto run = [&](int token) { return load_run<8, true>(&store_buffer[token][column]); };
    if (!p_.in_whole_runs) {
#pragma unroll 1
      for (int token = first_token; token < tokens; token += 16) {
        const Words<16> sums = p_.accumulates ? add(run(token), load_run<8, false>(place(token), count)) : run(token);
        store_run<false>(place(token), sums, count);
      }
      return;
    }
    uint16_t* to[kRound / 16];
    Words<16> runs[kRound / 16], earlier[kRound / 16];
#pragma unroll
    for (int i = 0; i < kRound / 16; ++i) {
      const int token = first_token + 16 * i < tokens ? first_token + 16 * i : 0;
      to[i] = place(token);
      runs[i] = run(token);
    }
    if (p_.accumulates) {
#pragma unroll
      for (int i = 0; i < kRound / 16; ++i)
        earlier[i] = load_run<8, true>(to[i], first_token + 16 * i < tokens ? 8 : 0);
#pragma unroll
      for (int i = 0; i < kRound / 16; ++i) runs[i] = add(runs[i], earlier[i]);
    }
#pragma unroll
    for (int i = 0; i < kRound / 16; ++i) store_run<true>(to[i], runs[i], first_token + 16 * i < tokens ? 8 : 0);
  }

  // Only 16-bit products accumulate, into their own type.
  __device__ static Words<16> add(Words<16> a, const Words<16>& b) {
    using Two = Pair<typename Tile::ColumnType>;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a.words[i] = bit_cast<uint32_t>(__hadd2(bit_cast<Two>(a.words[i]), bit_cast<Two>(b.words[i])));
    return a;
  }

  const GroupedProblem& p_;
  typename Tile::Shared& shared_;
  const Work& work_;
  const int warp_, lane_;
};

}  // namespace neve::gemm

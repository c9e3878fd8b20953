// The grouped GEMM's epilogue for swapped tiles, which must be transposed.
#pragma once

#include <neve/ptx/registers.cuh>
#include <neve/ptx/transposes.cuh>

#include "../fragment_stores.cuh"
#include "../widen.cuh"
#include "fragments.cuh"
#include "tile.cuh"

namespace neve::gemm {

// It writes the first `kTokens` of the tile's.
template <class Tile, int kTokens>
class SwappedOutput {
 public:
  __device__ SwappedOutput(const GroupedProblem& p, typename Tile::Shared& shared,
                           const typename Tile::Factors& factors, int warp)
      : p_(p), shared_(shared), factors_(factors), work_(factors.work), warp_(warp), lane_(fresh_thread_index() % 32) {}

  __device__ void write(const typename Tile::Totals& totals) const {
    Part parts[Tile::kParts];
    scale(parts, totals);
    Part &first = parts[0], &second = parts[Tile::kParts - 1];
    if constexpr (Tile::kParts == 1) {
      write_single_part(first);
    } else {
      const bool gated = p_.gating != Gating::kNone;
      if (gated) apply_gates(p_, first, second);
      // With more tokens, stores of 32 bytes cost more than the way through shared memory saves.
      if constexpr (kTokens == 8) {
        write_directly(first, p_.half(work_, 0));
        if (!gated) write_directly(second, p_.half(work_, 1));
      } else {
#pragma unroll 1
        for (int half = 0; half < 2 - gated; ++half) {
          if (p_.out.element_bytes == 4) write_directly(first, p_.half(work_, half));
          else write_halves(first, p_.half(work_, half));
          memcpy(first, second, sizeof first);
        }
      }
    }
  }

 private:
  static constexpr int kFragments = kTokens / 8, kRound = std::min(Tile::kRoundTokens, kTokens);
  using Part = float[kFragments][4];

  __device__ void scale(Part (&parts)[Tile::kParts], const typename Tile::Totals& totals) const {
    float scales[2 * Tile::kParts], biases[2 * Tile::kParts];
#pragma unroll
    for (int i = 0; i < 2 * Tile::kParts; ++i) {
      const int row = i / 2 * Tile::kPartRows + 16 * warp_ + lane_ / 4 + i % 2 * 8;
      scales[i] = p_.features_differ() ? factors_.feature_scales[row] : 1;
      biases[i] = p_.features_differ() ? factors_.biases[row] : 0;
    }
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const Vector<float, 2> of_tokens = load<2>(factors_.token_scales + 8 * j + lane_ % 4 * 2);
#pragma unroll
      for (int e = 0; e < 4 * Tile::kParts; ++e)
        parts[e / 4][j][e % 4] = fmaf(totals[e / 4][j][e % 4], of_tokens[e % 2] * scales[e / 2], biases[e / 2]);
    }
  }

  // Gates and their ups are in different warps here, and meet in shared memory. A thread then has four features.
  __device__ void write_single_part(const Part& values) const {
    static_assert(Tile::kTokens * Tile::kFeatures == 4 * 128, "the warpgroup must hold the tile in one turn");
    auto& buffer = shared_.store_buffers;
    bar_sync<1, 128>();
#pragma unroll
    for (int e = 0; e < 4; ++e) buffer[lane_ % 4 * 2 + e % 2][16 * warp_ + lane_ / 4 + e / 2 * 8] = values[0][e];
    bar_sync<1, 128>();
    const int token = 2 * warp_ + lane_ / 16, column = lane_ % 16 * 4, feature = column % Tile::kHalf;
    const Span half = p_.half(work_, column / Tile::kHalf);
    const bool gated = p_.gating != Gating::kNone;
    if (token >= work_.tokens.count || feature >= half.count || (gated && column >= Tile::kHalf)) return;
    float own[1][4], ups[1][4];
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      own[0][e] = buffer[token][column + e];
      ups[0][e] = buffer[token][Tile::kHalf + feature + e];
    }
    if (gated) apply_gates(p_, own, ups);
    p_.out.store(p_.out.at(0, factors_.destinations[token], half.first + feature), bit_cast<Vector<float, 4>>(own),
                 half.count - feature);
  }

  __device__ void write_directly(const Part& values, Span features) const {
    char* const first = p_.out.at(0, 0, features.first + 16 * warp_);
    store_fragments(p_.out, values, work_.tokens.count, features.count - 16 * warp_, lane_,
                    [&](int token) { return first + factors_.destinations[token] * p_.out.bytes.strides[1]; });
  }

  // Each group of four warps transposes its part in shared memory, so that eight threads have a token's 64 features.
  __device__ void write_halves(const Part& values, Span features) const {
    auto& store_buffer = shared_.store_buffers[warp_ / 4];
    uint32_t pairs[kFragments / 2][4];
    round_fragments(p_.out, values, pairs);
#pragma unroll
    for (int first = 0; first < kTokens; first += kRound) {
      if (first >= work_.tokens.count) break;
      bar_sync<128>(1 + warp_ / 4);
#pragma unroll
      for (int token = 0; token < kRound && first + token < kTokens; token += 16) {
        const auto* row = &store_buffer[token + lane_ / 16 * 8 + lane_ % 8][warp_ % 4 * 16 + lane_ / 8 % 2 * 8];
        stmatrix_trans(shared_address(row), pairs[(first + token) / 16]);
      }
      bar_sync<128>(1 + warp_ / 4);
      write_round(first, features);
    }
  }

  __device__ void write_round(int first, Span features) const {
    const int first_token = warp_ % 4 * 4 + lane_ / 8, column = lane_ % 8 * 8,
              feature = warp_ / 4 * kGroupRows + column;
    const int count = features.count - feature, tokens = count > 0 ? min(work_.tokens.count - first, kRound) : 0;
    const auto& store_buffer = shared_.store_buffers[warp_ / 4];
    const auto place = [&](int token) {
      const int row = factors_.destinations[first + token];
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
  const typename Tile::Factors& factors_;
  const Work& work_;
  const int warp_, lane_;
};

}  // namespace neve::gemm

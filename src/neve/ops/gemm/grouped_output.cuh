// From a grouped tile's totals to the result. Each group of four warps turns its own round in shared memory, a chunk
// at a time, after which a thread has two runs of four features of a token: two results, or gates and their `up`s.
#pragma once

#include "grouped_schedule.cuh"
#include "grouped_tile.cuh"

namespace neve::gemm {

using Quad = Vector<float, 4>;

__device__ inline Quad gated(const GroupedProblem& p, Quad first, Quad second) {
  const bool interleaved = p.gating == Gating::kInterleaved;
  Quad gates = interleaved ? Quad{first[0], first[2], second[0], second[2]} : first;
  Quad ups = interleaved ? Quad{first[1], first[3], second[1], second[3]} : second;
#pragma unroll
  for (int i = 0; i < 4; ++i) limit_pair(p.activation, p.limit, gates[i], ups[i]);
  with_activation<bfloat16>(p.activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < 4; ++i) gates[i] = function(gates[i]) * ups[i];
  });
  return gates;
}

// To rows of 16-bit values.
__device__ inline void add_earlier(const Output& out, const char* from, Quad& values, int count) {
  const Words<8> run = load_run<4, false>(reinterpret_cast<const uint16_t*>(from), count);
  const Quad earlier = out.half ? to_floats<float16>(run) : to_floats<bfloat16>(run);
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] += earlier[i];
}

template <class Tile>
__device__ inline void write_grouped(const GroupedProblem& p, typename Tile::Shared& shared, const Work& work, int warp,
                                     const typename Tile::Totals& totals) {
  const int group = warp / 4, thread = threadIdx.x % 128, g = thread % 32 / 4, q = thread % 4;
  auto& chunks = shared.extras.chunks[group];
  const bool interleaved = p.gating == Gating::kInterleaved;

  const float* from[2];
  Quad scales[2], biases[2];
  int features[2], counts[2];
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    const int part = interleaved ? thread % 16 / 8 : run;
    const int column = interleaved ? thread % 8 * 8 + 4 * run : thread % 16 * 4;
    const int row = group * kGroupRows + column;
    const Span span = p.part(work, part);
    from[run] = &chunks[part][thread / 16][column];
    scales[run] = load<4>(shared.terms.feature_scales + part * Tile::kPartRows + row);
    biases[run] = load<4>(shared.terms.biases + part * Tile::kPartRows + row);
    features[run] = span.first + row >> interleaved, counts[run] = span.count - row >> interleaved;
  }

#pragma unroll 1
  for (int chunk = 0; chunk * kChunkTokens < work.tokens.count; ++chunk) {
    bar_sync<128>(1 + group);
    // Registers cannot be indexed.
#pragma unroll
    for (int own = 0; own < Tile::kTokens / kChunkTokens; ++own) {
      if (own != chunk) continue;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int part = i / 8, fragment = i / 4 % 2, e = i % 4;
        chunks[part][8 * fragment + 2 * q + e % 2][warp % 4 * 16 + g + e / 2 * 8] = totals[part][2 * own + fragment][e];
      }
    }
    bar_sync<128>(1 + group);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = chunk * kChunkTokens + 8 * half + thread / 16;
      if (token >= work.tokens.count) continue;
      const float token_scale = shared.terms.token_scales[token];
      const int row = shared.extras.destinations[token];
      Quad runs[2];
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        runs[run] = load<4>(from[run] + 8 * half * (kGroupRows + 4));
#pragma unroll
        for (int i = 0; i < 4; ++i) runs[run][i] = fmaf(runs[run][i], token_scale * scales[run][i], biases[run][i]);
      }
      if (p.gating != Gating::kNone) runs[0] = gated(p, runs[0], runs[1]);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        if (counts[run] <= 0 || (run == 1 && p.gating != Gating::kNone)) continue;
        char* to = p.out.at(0, row, features[run]);
        if (p.accumulates) add_earlier(p.out, to, runs[run], counts[run]);
        p.out.store(to, runs[run], counts[run]);
      }
    }
  }
}

}  // namespace neve::gemm

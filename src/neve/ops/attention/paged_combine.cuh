// Turns partial results into output: at once for whole items, and in a second kernel for split ones.
#pragma once

#include <neve/ptx/grid.cuh>

#include "paged_problem.cuh"
#include "softmax.cuh"

namespace neve::paged {

__device__ inline void store_output(const Problem& p, int token, int head, int column, Vector<float, 4> values,
                                    float lse) {
  store(p.out.row(token, head) + column, values.to<Query>());
  if (p.lse && column == 0) p.lse[token * p.q_heads.value + head] = lse;
}

__device__ inline void finish_row(const Problem& p, int token, int head, int column, Partial row) {
  if (p.sinks.data) row.merge({{}, p.sinks[head] * kLog2E, 1});
  store_output(p, token, head, column, row.normalized(p.v_scale[p.group.divide(head).quotient]), row.lse());
}

__device__ inline void store_partial(const Problem& p, int index, int column, const Partial& partial) {
  float* row = p.partials.row(index);
  store(row + column, partial.values);
  // The whole sector is written: to read a part of one, L2 would first fetch the rest from memory.
  if (column < kPartialTail) store(row + p.out.width + column, Vector<float, 4>{partial.maximum, partial.sum});
}

__device__ inline Partial load_partial(const Problem& p, int index, int column) {
  const float* row = p.partials.row(index);
  const Vector<float, 2> statistics = load<2>(row + p.out.width);
  return {load<4>(row + column), statistics[0], statistics[1]};
}

constexpr int kCombineThreads = 128;

// A warp takes some columns of one row. Its lanes form 2^log_ways teams, which take turns at the pieces.
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ Problem p, int log_ways, Divisor warps_per_row) {
  admit_next_kernel();
  const uint32_t warp = blockIdx.x * (kCombineThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto [row, warp_in_row] = warps_per_row.divide(warp);
  const auto [token, head] = p.q_heads.divide(row);
  const int team_lanes = 32 >> log_ways, team = lane >> (5 - log_ways);
  const int column = (warp_in_row * team_lanes + (lane & (team_lanes - 1))) * 4;
  const bool in_row = column < p.out.width;
  await_previous_kernel();
  if (token >= p.tokens) return;

  const RowPieces pieces = p.row_pieces[row];
  if (pieces.count == 1) return;
  // Loads come in batches, so that a row pays the latency of L2 once and not for each piece.
  constexpr int kBatch = 5;
  Partial merged;
  for (int first = team; first < pieces.count && in_row; first += kBatch << log_ways) {
    Partial batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int ordinal = first + (i << log_ways);
      const int index = ordinal == 0 ? pieces.first : pieces.second + (ordinal - 1) * p.piece_stride;
      if (ordinal < pieces.count) batch[i] = load_partial(p, index, column);
    }
#pragma unroll
    for (const Partial& partial : batch) merged.merge(partial);
  }
  for (int distance = team_lanes; distance < 32; distance *= 2) {
    const auto from_other_team = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    Partial other{{}, from_other_team(merged.maximum), from_other_team(merged.sum)};
#pragma unroll
    for (int i = 0; i < 4; ++i) other.values[i] = from_other_team(merged.values[i]);
    merged.merge(other);
  }
  if (team > 0 || !in_row) return;
  if (pieces.count == 0) store_output(p, token, head, column, {}, -kInfinity);
  else finish_row(p, token, head, column, merged);
}

}  // namespace neve::paged

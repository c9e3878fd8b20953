// The consumers of the 8-bit kernel. One warpgroup's products run while the other works on its softmax.
#pragma once

#include <neve/attention/weights_8_bit.cuh>
#include <neve/ptx/products_8_bit.cuh>

#include "logits.cuh"
#include "output.cuh"
#include "warpgroup_queries.cuh"

namespace neve::prefill {

// A wide output leaves registers for only a part of a step's sums.
constexpr int kPartColumns = kWarpColumns > 128 ? 64 : kWarpColumns;
constexpr int kPartFragments = kPartColumns / 8, kParts = kWarpColumns / kPartColumns;
constexpr int kProductDepth = 32;

using WeightCodes = uint32_t[kKeys / kProductDepth][4];

// They are -inf for a row that sees no key of the step.
__device__ inline RowPair find_origins(const Scores& scores, RowPair factors) {
  RowPair origins;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    origins[row] = fmaf(quad_reduce(largest_in_lane(scores, row), Max()), factors[row], -kWeightLift);
  }
  return origins;
}

// Adds the step's P V for some of the warp's columns. The last part also reads the rows of ones, for the weights' sum.
template <bool kIsLast>
__device__ inline void add_part(WeightCodes& codes, RowPair weights, const TransposedValues& values, int column,
                                float (*output)[4], Masses& masses) {
  float sums[kPartFragments + kIsLast][4];
  pin(codes);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kKeys / kProductDepth; ++k) {
    const auto right = values.transposed.rows_from(values.row_of(column), values.pair_of(column, k * kProductDepth));
    wgmma_8_bit<Operand, Operand>(sums, codes[k], right, k > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
#pragma unroll
  for (int i = 0; i < 4 * kPartFragments; ++i) output[i / 4][i % 4] += sums[i / 4][i % 4] * weights[i % 4 / 2];
  if constexpr (kIsLast) {
#pragma unroll
    for (int row = 0; row < 2; ++row) masses[row].sum += sums[kPartFragments][2 * row] * weights[row];
  }
}

__device__ inline RowPair scales_of_queries(const Problem& p, const Item& item, WarpTile tile) {
  RowPair scales{1, 1};
#pragma unroll
  for (int row = 0; row < 2 && p.q_scales; ++row) {
    const auto [query, head] = item.place(p, tile.own_row(row));
    scales[row] = p.q_scales[(item.request.first_token + query) * p.q_heads.value + head];
  }
  return scales;
}

__device__ inline void add_step(WeightCodes& codes, RowPair origins, const TransposedValues& values, WarpTile tile,
                                Ring<kTiling.value_stages>& ring, Output& output, Masses& masses) {
  const RowPair weights = admit_step(origins, masses, output);
  ring.await_full();
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const int column = tile.first_column() + part * kPartColumns;
    if (part < kParts - 1) add_part<false>(codes, weights, values, column, output + part * kPartFragments, masses);
    else add_part<true>(codes, weights, values, column, output + part * kPartFragments, masses);
    pin(output);
  }
  ring.release();
}

// MLA's second warpgroup.
template <class Shared>
__device__ inline void follow(const Problem& p, Shared& shared, WarpTile tile) {
  Ring values(shared.value_barriers);
  Ring handovers(shared.handover_barriers);
  for_each_item(p, shared, tile, [&](const Item&, int steps_left, Output& output) {
    Masses masses = {};
    clear(output);
#pragma unroll 1
    for (; steps_left > 0; --steps_left) {
      const Handover& handover = shared.handovers[handovers.stage()];
      WeightCodes codes;
      handovers.await_full();
#pragma unroll
      for (int k = 0; k < kKeys / kProductDepth; ++k) {
        const uint4 words = handover.weights[k][threadIdx.x % 128];
        memcpy(codes[k], &words, sizeof words);
      }
      const RowPair origins = handover.notes[threadIdx.x % 128].origins;
      handovers.release();
      add_step(codes, origins, shared.values[values.stage()], tile, values, output, masses);
    }
    return masses;
  });
}

template <class Shared>
__device__ inline void lead(const Problem& p, Shared& shared, WarpTile tile) {
  Ring query_ring(shared.query_barriers);
  Ring keys(shared.key_barriers);
  Ring values(shared.value_barriers);
  Ring handovers(shared.handover_barriers);

  for_each_item(p, shared, tile, [&](const Item& item, int steps_left, Output& output) {
    StepRules rules(p, item);
    const RowPair q_scales = scales_of_queries(p, item, tile);
    Masses masses = {};
    clear(output);
    WarpgroupQueries queries(shared, query_ring, tile);

#pragma unroll 1
    for (; steps_left > 0; --steps_left) {
      Scores scores;
      await_tile(p, keys);
      queries.start(shared.keys[keys.stage()],
                    [&](const auto&... operands) { wgmma_8_bit<Operand, Operand>(scores, operands...); });
      scheduling_barrier();
      const Presence presence = shared.presence[keys.stage()];
      const bool plain = rules.is_plain(presence) && (kLatent || p.softcap == 0);
      wgmma_wait<0>();
      pin(scores);
      keys.release();
      if (steps_left == 1) queries.finish();

      RowPair factors = q_scales;
      float factor;
      if (plain) [[likely]] {
        factor = rules.pass_step();
      } else {
        Decay{true, {factors[0], factors[1]}}.apply(scores);
        factors = {1, 1};
        rules.cap(p, item, scores);
        factor = rules.reshape(p, item, tile, presence, scores);
      }
      WeightCodes codes;
      factors = {factors[0] * factor, factors[1] * factor};
      const RowPair origins = find_origins(scores, factors);
      find_exponents(scores, factors, origins, scores);
      round_weights(scores, codes);
      if constexpr (kLatent) {
        Handover& handover = shared.handovers[handovers.stage()];
        handovers.await_empty();
#pragma unroll
        for (int k = 0; k < kKeys / kProductDepth; ++k) handover.weights[k][threadIdx.x] = bit_cast<uint4>(codes[k]);
        handover.notes[threadIdx.x].origins = origins;
        handovers.commit();
      }
      add_step(codes, origins, shared.values[values.stage()], tile, values, output, masses);
    }
    return masses;
  });
}

template <class Shared>
__device__ inline void consume(const Problem& p, Shared& shared, WarpTile tile) {
  setmaxnreg_inc<kConsumersRegisters / 2>();
  if (!kLatent || tile.warp < kRowWarps) lead(p, shared, tile);
  else if constexpr (kLatent) follow(p, shared, tile);
}

}  // namespace neve::prefill

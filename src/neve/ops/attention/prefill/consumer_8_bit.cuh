// The consumers of the 8-bit kernel. One warpgroup's products run while the other works on its softmax.
//
// e4m3 has little range, so a step's weights are rounded under that step's own maximum. And the tensor cores keep only
// about 14 bits of a sum, so each step's P V starts from zero, 64 columns at a time, and is then added in float32.
#pragma once

#include <neve/ptx/products_8_bit.cuh>

#include "logits.cuh"
#include "output.cuh"

namespace neve::prefill {

constexpr int kConsumerRegisters = 224, kProducerRegisters = 56;
constexpr int kPartColumns = 64, kPartFragments = kPartColumns / 8, kParts = kWarpColumns / kPartColumns;
constexpr int kProductDepth = 32;

using WeightCodes = uint32_t[kKeys / kProductDepth][4];
// Of each of the lane's two rows.
using RowPair = Vector<float, 2>;

// Leaves 2^(logit - origin) in `codes`, where a logit is a score times its row's factor. Returns the origins, which
// are -inf for a row that sees no key of the step.
__device__ inline RowPair round_weights(const Scores& scores, RowPair factors, WeightCodes& codes) {
  constexpr float kLift = 8;  // The largest weight is then 256, near the top of e4m3.
  RowPair origins, shifts;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    origins[row] = fmaf(quad_reduce(largest_in_lane(scores, row), Max()), factors[row], -kLift);
    shifts[row] = -softmax_origin(origins[row]);
  }
#pragma unroll
  for (int i = 0; i < kKeys / 8; ++i) {
    const int row = i % 2, n = i / 2 * 2;
    const auto weight = [&](int j) { return ex2(fmaf(scores[n + j / 2][2 * row + j % 2], factors[row], shifts[row])); };
    codes[i / 4][i % 4] = __nv_fp8x4_e4m3(float4{weight(0), weight(1), weight(2), weight(3)}).__x;
  }
  return origins;
}

// Returns what the step's sums must be multiplied by to be added to `output`, whose origins it may raise.
__device__ inline RowPair admit_step(RowPair origins, Masses& masses, Output& output) {
  // So the origins soon stop moving. Float32 has room for it, whatever the number of keys.
  constexpr float kSlack = 16;
  const bool rises = origins[0] > masses[0].maximum + kSlack | origins[1] > masses[1].maximum + kSlack;
  Decay decay{__any_sync(kAllLanes, rises) != 0};
  if (decay.needed) [[unlikely]] {
#pragma unroll
    for (int row = 0; row < 2; ++row) decay.factors[row] = masses[row].merge({origins[row], 0}).x;
    decay.apply(output);
  }
  return {ex2(origins[0] - softmax_origin(masses[0].maximum)), ex2(origins[1] - softmax_origin(masses[1].maximum))};
}

template <int kFragments>
__device__ inline void start_part(float (&sums)[kFragments][4], WeightCodes& codes, const TransposedValues& values,
                                  int column) {
  pin(codes);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kKeys / kProductDepth; ++k) {
    const auto right = values.transposed.rows_from(values.row_of(column), values.pair_of(column, k * kProductDepth));
    wgmma_8_bit<Operand, Operand>(sums, codes[k], right, k > 0);
  }
  wgmma_commit();
}

template <int kFragments>
__device__ inline void add_part(Output& output, int part, float (&sums)[kFragments][4], RowPair weights) {
  pin(sums);
#pragma unroll
  for (int i = 0; i < 4 * kPartFragments; ++i) {
    float& total = output[part * kPartFragments + i / 4][i % 4];
    total = fmaf(sums[i / 4][i % 4], weights[i % 4 / 2], total);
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

__device__ inline void consume(const Problem& p, Shared& shared, WarpTile tile) {
  setmaxnreg_inc<kConsumerRegisters>();
  Ring queries(shared.query_barriers);
  Ring keys(shared.key_barriers);
  Ring values(shared.value_barriers);

  for_each_item(p, shared, tile, [&](const Item& item, int steps_left, Output& output) {
    StepRules rules(p, item);
    const RowPair q_scales = scales_of_queries(p, item, tile);
    uint32_t held_queries[kTiling.queries_in_registers ? kQkDim / kProductDepth : 1][4];
    Scores scores;
    Masses masses = {};
    clear(output);

    const auto start_scores = [&] {
      await_tile(p, keys);
      // The stage is always 0. Were that known, all the descriptors would be computed once, and spilled.
      const QueryTile& query_tile = (&shared.queries)[queries.stage()];
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kQkDim / kProductDepth; ++k) {
        const auto right = shared.keys[keys.stage()].rows_from(0, 16 * k);
        if constexpr (kTiling.queries_in_registers)
          wgmma_8_bit<Operand, Operand>(scores, held_queries[k], right, k > 0);
        else wgmma_8_bit<Operand, Operand>(scores, query_tile.rows_from(tile.first_row() & -64, 16 * k), right, k > 0);
      }
      wgmma_commit();
    };

    queries.await_full();
    if constexpr (kTiling.queries_in_registers) {
#pragma unroll
      for (int k = 0; k < kQkDim / kProductDepth; ++k) {
        load_fragment(held_queries[k], shared.queries, tile.first_row(), 16 * k);
      }
      queries.release();
      pin(held_queries);
    } else {
      fence_proxy_async();
    }
    start_scores();
    wgmma_wait<0>();

#pragma unroll 1
    for (;;) {
      pin(scores);
      const Presence presence = shared.presence[keys.stage()];
      keys.release();
      if (!kTiling.queries_in_registers && steps_left == 1) queries.release();
      RowPair factors = q_scales;
      if (rules.reshapes()) [[unlikely]] {
        Decay{true, {factors[0], factors[1]}}.apply(scores);
        factors = {1, 1};
      }
      const float factor = rules.reshape(p, item, tile, presence, scores);
      WeightCodes codes;
      const RowPair origins = round_weights(scores, {factors[0] * factor, factors[1] * factor}, codes);
      const RowPair weights = admit_step(origins, masses, output);

      // The parts take turns in two sets of registers. The last also reads the rows of ones.
      float even[kPartFragments][4], odd[kPartFragments + 1][4];
      auto& narrow_odd = reinterpret_cast<float (&)[kPartFragments][4]>(odd);
      const TransposedValues& stage = shared.values[values.stage()];
      values.await_full();
      start_part(even, codes, stage, tile.first_column());
#pragma unroll
      for (int part = 1; part < kParts; ++part) {
        const int column = tile.first_column() + part * kPartColumns;
        if (part == kParts - 1) start_part(odd, codes, stage, column);
        else if (part % 2) start_part(narrow_odd, codes, stage, column);
        else start_part(even, codes, stage, column);
        wgmma_wait<1>();
        add_part(output, part - 1, part % 2 ? even : narrow_odd, weights);
        pin(output);
      }
      wgmma_wait<0>();
      pin(codes);
      pin(odd);
      values.release();
      const auto add_last_part = [&] {
        add_part(output, kParts - 1, odd, weights);
#pragma unroll
        for (int row = 0; row < 2; ++row) masses[row].sum += odd[kPartFragments][2 * row] * weights[row];
      };
      if (--steps_left == 0) {
        add_last_part();
        return masses;
      }
      start_scores();
      add_last_part();
      pin(output);
      wgmma_wait<0>();
    }
  });
}

}  // namespace neve::prefill

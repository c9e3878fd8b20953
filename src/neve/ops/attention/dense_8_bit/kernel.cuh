// Attention on the rounded tiles. One warp loads them, and two warpgroups take 64 queries each.
#pragma once

#include <neve/attention/fragment_rows.cuh>
#include <neve/attention/weights_8_bit.cuh>
#include <neve/ptx/products_8_bit.cuh>

#include "producer.cuh"

namespace neve::dense_8_bit {

using namespace attention;

constexpr int kThreads = (kConsumers + 4) * 32, kProductDepth = 32;

using Scores = int[kTile / 8][4];
using Output = float[kWidth / 8][4];

__device__ inline RowPair find_origins(const Scores& scores, RowPair factors) {
  RowPair origins;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    int largest[2] = {max(scores[0][2 * row], scores[0][2 * row + 1]), max(scores[1][2 * row], scores[1][2 * row + 1])};
#pragma unroll
    for (int n = 2; n < kTile / 8; ++n) {
      largest[n % 2] = __vimax3_s32(largest[n % 2], scores[n][2 * row], scores[n][2 * row + 1]);
    }
    origins[row] = fmaf(quad_reduce(max(largest[0], largest[1]), Max()), factors[row], -kWeightLift);
  }
  return origins;
}

__device__ inline void write_rows(const Problem& p, int tile, int first_row, const Output& output, Masses masses,
                                  RowPair offsets) {
  const Place place(tile, p.query_tiles, p.heads);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = place.first + first_row + 8 * row;
    const bool exists = query < p.queries, saw_keys = masses[row].sum != 0;
    Element* to = p.out.row(place.request, query, place.head);
    store_fragment_row(to, exists ? p.out.width : 0, output, row, saw_keys ? 1 / masses[row].sum : 0);
    if (!p.lse || !exists || threadIdx.x % 4) continue;
    const int index = (place.request * p.queries + query) * p.heads.value + place.head;
    p.lse[index] = saw_keys ? masses[row].lse() + offsets[row] * kLn2 : -kInfinity;
  }
}

__device__ inline void hand_over(const Schedule& schedule, int share, int warp, const Output& output, Masses masses) {
  auto& words = schedule.handovers[share].of_lane[warp];
  const int lane = fresh_thread_index() % 32;
#pragma unroll
  for (int i = 0; i < kWidth / 8; ++i) words[i][lane] = {output[i][0], output[i][1], output[i][2], output[i][3]};
  words[kWidth / 8][lane] = {masses[0].maximum, masses[0].sum, masses[1].maximum, masses[1].sum};
  __syncwarp();
  if (lane == 0) red_release_increment(schedule.handed_over[share]);
}

__device__ inline void take_over(const Schedule& schedule, int share, int warp, Output& output, Masses& masses) {
  spin_until([&] { return __all_sync(kAllLanes, ld_acquire(schedule.handed_over[share]) == kConsumers); });
  const auto& words = schedule.handovers[share].of_lane[warp];
  const int lane = fresh_thread_index() % 32;
#pragma unroll
  for (int i = 0; i < kWidth / 8; ++i) {
    const float4 four = __ldcg(&words[i][lane]);
    memcpy(output[i], &four, sizeof four);
  }
  const float4 four = __ldcg(&words[kWidth / 8][lane]);
  masses = {{{four.x, four.y}, {four.z, four.w}}};
}

// A warpgroup starts a step's Q K^T together with the P V of the step before. It finds the exponents under the second,
// and adds that one's sums between its exponentials.
__device__ inline void consume(const Problem& p, Shared& shared, int warp) {
  Ring queries(shared.query_barriers);
  Ring keys(shared.key_barriers), values(shared.key_barriers);
  // These are found anew, as the steps have no registers to spare.
  const auto first_row = [&] { return 16 * warp + fresh_thread_index() % 32 / 4; };
  const auto scale_of = [&](int row) { return shared.q_scales[queries.stage()].of_row[first_row() + 8 * row]; };
  for (;;) {
    queries.await_full();
    const int steps = uniform(shared.items[queries.stage()].steps);
    if (steps < 0) return;
    const RowPair q_factors{scale_of(0).factor, scale_of(1).factor};
    Masses masses = {};
    Output output = {};
    if (const int share = uniform(shared.items[queries.stage()].taken_from); share >= 0)
      take_over(p.schedule, share, warp, output, masses);
    Scores scores;
    float exponents[kTile / 8][4], sums[kWidth / 8 + 1][4];
    uint32_t codes[kTile / kProductDepth][4];
    RowPair origins, weights;
    float k_scale;

    const auto start_scores = [&] {
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kWidth / kProductDepth; ++k) {
        wgmma_8_bit<int8_t, int8_t>(scores, shared.queries[queries.stage()].rows_from(warp / 4 * 64, 16 * k),
                                    shared.keys[keys.stage()].rows_from(0, 16 * k), k > 0);
      }
      wgmma_commit();
      k_scale = shared.key_scales[keys.stage()].k;
    };
    const auto take_scores = [&] {
      pin(scores);
      keys.advance();
      const RowPair factors{q_factors[0] * k_scale, q_factors[1] * k_scale};
      origins = find_origins(scores, factors);
      find_exponents(scores, factors, origins, exponents);
      pin(exponents);
    };
    const auto start_values = [&] {
      pin(codes);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kTile / kProductDepth; ++k) {
        const auto transposed = shared.values[values.stage()].rows_from(0, 16 * k);
        wgmma_8_bit<float8_e4m3fn, float8_e4m3fn>(sums, codes[k], transposed, k > 0);
      }
      wgmma_commit();
    };
    const auto add_values = [&] {
      const float v_scale = shared.key_scales[values.stage()].v;
      scheduling_barrier();  // ptxas would move the wait above the exponents.
      wgmma_wait<0>();
      pin(sums);
      pin(codes);
      values.release();
      const RowPair scaled{weights[0] * v_scale, weights[1] * v_scale};
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) output[i / 4][i % 4] += sums[i / 4][i % 4] * scaled[i % 4 / 2];
#pragma unroll
      for (int row = 0; row < 2; ++row) masses[row].sum += sums[kWidth / 8][2 * row] * weights[row];
    };
    const auto weigh = [&] {
      round_weights(exponents, codes);
      pin(codes);
      weights = admit_step(origins, masses, output);
    };

    if (steps > 0) {
      keys.await_full();
      start_scores();
      wgmma_wait<0>();
      take_scores();
      weigh();
#pragma unroll 1
      for (int left = steps - 1; left > 0; --left) {
        keys.await_full();
        start_scores();
        start_values();
        wgmma_wait<1>();
        take_scores();
        add_values();
        weigh();
      }
      start_values();
      add_values();
    }
    const RowPair offsets{scale_of(0).offset, scale_of(1).offset};
    const int tile = shared.items[queries.stage()].tile, share = uniform(shared.items[queries.stage()].left_by);
    queries.release();
    if (share >= 0) hand_over(p.schedule, share, warp, output, masses);
    else write_rows(p, tile, first_row(), output, masses, offsets);
    // Without this ptxas takes the lanes for diverged, and the steps lose their uniform registers: 14% slower.
    __syncwarp();
  }
}

__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(shared_memory))));
  const int warp = uniform(threadIdx.x / 32);
  shared.query_barriers.init(1, kConsumers);
  shared.key_barriers.init(1, kConsumers);
  fence_proxy_async();
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();
  if (warp < kConsumers) {
    setmaxnreg_inc<240>();
    consume(p, shared, warp);
  } else {
    setmaxnreg_dec<24>();
    if (warp == kConsumers) produce(p, shared);
  }
}

}  // namespace neve::dense_8_bit

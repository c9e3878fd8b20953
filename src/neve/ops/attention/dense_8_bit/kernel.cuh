// Attention on the rounded tiles. One warp loads them, and two warpgroups take 64 queries each.
#pragma once

#include <neve/attention/fragment_rows.cuh>
#include <neve/attention/weights_8_bit.cuh>
#include <neve/pipeline.cuh>
#include <neve/ptx/products_8_bit.cuh>
#include <neve/ptx/tma.cuh>

#include "problem.cuh"

namespace neve::dense_8_bit {

using namespace attention;

constexpr int kConsumers = 8, kThreads = (kConsumers + 4) * 32;
constexpr int kStages = 5, kQueryStages = 2, kProductDepth = 32;

// A tile of queries, and how many tiles of keys it sees. A negative count marks the end.
struct Item {
  int tile, steps;
};

struct Shared {
  Codes queries[kQueryStages], keys[kStages];
  TransposedCodes values[kStages];
  QueryScales q_scales[kQueryStages];
  KeyScales key_scales[kStages];
  Item items[kQueryStages];
  RingBarriers<kQueryStages> query_barriers;
  RingBarriers<kStages> key_barriers;  // A stage holds a step's keys, values and scales.
};

template <class T, int kRingStages>
__device__ inline void start_copy(T& to, const void* all, int index, const Ring<kRingStages>& ring) {
  const char* from = static_cast<const char*>(all) + index * sizeof(T);
  if (elect_sync()) cp_async_bulk(shared_address(&to), from, sizeof(T), ring.full_barrier());
}

// Returns a bit for each of the 32 tiles of keys from `first` that the queries see.
__device__ inline uint32_t seen_tiles(const Problem& p, const Place& place, int first) {
  const int tile = first + threadIdx.x % 32;
  const BlockMask& mask = p.block_mask;
  bool is_seen = tile < p.key_tiles.value;
  if (is_seen && mask.data) {
    is_seen = mask.shows(place.request, place.head, mask.block_of(place.first), mask.block_of(tile * kTile));
  }
  return __ballot_sync(kAllLanes, is_seen);
}

// Items go out head by head, so that those which run together share their keys in L2.
__device__ inline void produce(const Problem& p, Shared& shared) {
  Ring queries(shared.query_barriers);
  Ring keys(shared.key_barriers);
  for (int tile = blockIdx.x; tile < p.all_query_tiles();) {
    const Place place(tile, p.query_tiles, p.heads);
    int steps = 0;
#pragma unroll 1
    for (int first = 0; first < p.key_tiles.value; first += 32) steps += __popc(seen_tiles(p, place, first));
    queries.await_empty();
    if (threadIdx.x % 32 == 0) shared.items[queries.stage()] = {tile, steps};
    start_copy(shared.queries[queries.stage()], p.q_codes, tile, queries);
    start_copy(shared.q_scales[queries.stage()], p.q_scales, tile, queries);
    queries.commit();

    const int first_tile = (place.request * p.kv_heads.value + p.group.divide(place.head).quotient) * p.key_tiles.value;
#pragma unroll 1
    for (int first = 0; first < p.key_tiles.value; first += 32) {
#pragma unroll 1
      for (uint32_t seen = seen_tiles(p, place, first); seen; seen &= seen - 1) {
        const int key_tile = first_tile + first + __ffs(seen) - 1;
        keys.await_empty();
        start_copy(shared.keys[keys.stage()], p.k_codes, key_tile, keys);
        start_copy(shared.key_scales[keys.stage()], p.key_scales, key_tile, keys);
        start_copy(shared.values[keys.stage()], p.v_codes, key_tile, keys);
        keys.commit();
      }
    }
    tile = gridDim.x + uniform(threadIdx.x % 32 == 0 ? atomicAdd(p.next_item, 1) : 0);
  }
  queries.await_empty();
  if (threadIdx.x % 32 == 0) shared.items[queries.stage()] = {0, -1};
  queries.commit();
}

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
    const int tile = shared.items[queries.stage()].tile;
    queries.release();
    write_rows(p, tile, first_row(), output, masses, offsets);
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

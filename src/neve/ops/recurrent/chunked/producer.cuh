// A warp that loads a chunk into its own stage, and works out all that does not depend on the state.
#pragma once

#include <neve/ptx/tma.cuh>

#include "channel_scores.cuh"
#include "plan.cuh"

namespace neve::recurrent::chunked {

// Fills so many slabs of a tile. What lies past `rows` or `row_bytes` becomes zeros, so no other request is read.
template <class Tile>
__device__ inline void request_rows(Tile& tile, const void* first, int64_t stride_bytes, int rows, int row_bytes,
                                    int slabs = Tile::kSlabs) {
  const int own = threadIdx.x % 32 / 8, offset = threadIdx.x % 8 * 16;
  const char* from = static_cast<const char*>(first) + own * stride_bytes + offset;
#pragma unroll
  for (int row = 0; row < kChunk; row += 4, from += 4 * stride_bytes) {
    const uint32_t to = tile.address(own + row % 8, offset / 2) + row / 8 * 8 * kLineBytes;
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const bool exists = own + row < rows && offset + slab * kLineBytes < row_bytes;
      if (slab < slabs) cp_async<16>(to + slab * Tile::kSlabBytes, from + slab * kLineBytes, exists);
    }
  }
}

template <bool kOutputs, class OwnStage>
__device__ inline void prepare(const Problem& p, const Item<kOutputs>& item, int groups, int chunk, OwnStage& stage,
                               Factors& factors) {
  const int first = item.first_token(chunk), tokens = item.tokens(chunk), lane = threadIdx.x % 32;
  const auto request = [&]<class Tile>(Tile& tile, const Rows<const T, 2>& x, int head, int column, int slabs) {
    request_rows(tile, x.row(first, head) + column, x.strides[0] * 2, tokens, (x.width - column) * 2, slabs);
  };
  const Gates::Loaded loaded = p.gates.load(lane < tokens, first + lane, item.head);
  request(stage.k, p.k, p.key_head(item.head), 0, KeyTile::kSlabs);
  if constexpr (kOutputs) request(stage.q, p.q, p.key_head(item.head), 0, KeyTile::kSlabs);
  uint32_t biases[4];
  if constexpr (kChannelDecays) {
    const Numbers& g = p.gates.g;
    request_rows(stage.decays, g.address(first, item.head), g.strides[0], tokens, p.k.width * (g.is_wide ? 4 : 2));
#pragma unroll
    for (int i = 0; i < 4; ++i) biases[i] = p.gates.dt_bias.load(4 * lane < p.k.width, item.head, 4 * lane + i);
  }
  cp_async_commit_group();
  request(stage.v, p.v, item.head, item.first_value, groups);
  cp_async_commit_group();

  const Gate gate = lane < tokens ? p.gates(loaded) : Gate{};
  TokenScales scales{max_nan(gate.log_decay * kLog2E, kLeastLog2Decay), gate.beta, 1, p.scale};
  cp_async_wait_group<1>();
  __syncwarp();
  if (kCorrects && p.normalizes) {
    scales.key = p.inverse_norm(squared_norms(stage.k));
    if constexpr (kOutputs) scales.query *= p.inverse_norm(squared_norms(stage.q));
  }
  if constexpr (kChannelDecays) find_decays(p.gates, stage, factors, tokens, biases, p.gates.rate(loaded));
  solve(stage.matrices, write_scores<kOutputs>(stage, factors, scales));
  cp_async_wait_group<0>();
  fence_proxy_async();
}

// The block's chunks go to the stages in turn, from one item to the next.
template <bool kOutputs>
__device__ inline void produce(const Problem& p, const Plan& plan, Shared& shared, int stage) {
  const int groups = Item<kOutputs>::groups(p, plan), items = Item<kOutputs>::count(p, plan);
  int chunk = stage, parity = 1;
#pragma unroll 1
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item<kOutputs> item(p, plan, index);
    if (kOutputs && chunk == 0 && item.parts == 1 && item.initial_slot >= 0) {
      const int end = min(item.first_value + groups * kGroupValues, p.v.width);
      p.states.at(item.initial_slot, item.head).prefetch(p.k.width, item.first_value, end, threadIdx.x % 32, 32);
    }
#pragma unroll 1
    for (; chunk < item.chunks; chunk += kStages, parity ^= 1) {
      await_phase(shared.barriers.empty[stage], parity);
      prepare(p, item, groups, chunk, shared.stages[stage], shared.factors[stage]);
      arrive_as_warp(shared.barriers.full[stage]);
    }
    chunk -= item.chunks;
  }
}

}  // namespace neve::recurrent::chunked

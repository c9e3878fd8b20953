// A warp that prepares whole chunks where each channel has its own decay, which must then go inside the products.
//
// The decay between two tokens is cut at the middle of the smallest aligned run of 2, 4, 8 or 16 tokens that holds
// both. Each side is a product of decays, so neither overflows, however fast the decay. At each of those sizes a token
// has one factor, and one product of tensor cores gives all the pairs of that size.
#pragma once

#include "solve.cuh"
#include "transfers.cuh"

namespace neve::recurrent::chunked {

// Replaces the rows of g by their decays. A lane takes four channels.
__device__ inline void find_decays(const Gates& gates, ChannelStage& stage, Factors& factors,
                                   const Vector<float, 4>& biases, float rate, unsigned lane) {
  Vector<float, 4> sums{};
#pragma unroll 1
  for (int first = 0; first < kChunk; first += 4) {
    Vector<float, 4> logs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (gates.g.is_wide) logs[i] = load<4>(&stage.decays.at<float>(first + i, 8 * lane));
      else logs[i] = load<4>(&stage.decays.at<T>(first + i, 4 * lane)).template to<float>();
    }
    __syncwarp();
    if (gates.a_log) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float of_token = first + i / 4 < factors.place.tokens ? rate : 0;
        logs[i / 4][i % 4] = of_token * softplus(logs[i / 4][i % 4] + biases[i % 4]);
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      sums[i % 4] += logs[i / 4][i % 4];
      logs[i / 4][i % 4] = exponential(logs[i / 4][i % 4]);
      if (i % 4 == 3) store(&stage.decays.at<float>(first + i / 4, 8 * lane), logs[i / 4]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) factors.decays[4 * lane + i] = exponential(sums[i]);
  __syncwarp();
}

// A lane's four channels of one token, with the products of its decays over the run that holds it.
struct Channels {
  float k[4], q[4];
  float since_start[4], until_end[4] = {1, 1, 1, 1}, whole[4];

  __device__ static unsigned column(unsigned first, int i) { return first + i / 2 * 8; }

  __device__ Channels(ChannelStage& stage, unsigned token, unsigned first) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float2 keys = unpack<T>(stage.k.at<uint32_t>(token, column(first, i)));
      const float2 queries = unpack<T>(stage.q().at<uint32_t>(token, column(first, i)));
      const float2 decays = stage.decays.at<float2>(token, 2 * column(first, i));
      k[i] = keys.x;
      k[i + 1] = keys.y;
      q[i] = queries.x;
      q[i + 1] = queries.y;
      since_start[i] = whole[i] = decays.x;
      since_start[i + 1] = whole[i + 1] = decays.y;
    }
  }

  __device__ static uint32_t times(const float (&values)[4], const float (&factors)[4], int i) {
    return pack<T>(values[i] * factors[i], values[i + 1] * factors[i + 1]);
  }

  // The first two sums are of this token's key, and the others of its query.
  __device__ void multiply(float (&sums)[4], const float (&factors)[4], const Channels& other,
                           const float (&other_factors)[4]) const {
    const uint32_t rows[] = {times(k, factors, 0), times(q, factors, 0), times(k, factors, 2), times(q, factors, 2)};
    mma_m16n8k16<T>(sums, rows, times(other.k, other_factors, 0), times(other.k, other_factors, 2));
  }

  // Adds the pairs across the middle of runs of twice `half` tokens, and makes those the runs.
  __device__ void join(float (&sums)[4], int token, int half) {
    const bool is_later = token & half;
    float factors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      factors[i] = is_later ? since_start[i] : until_end[i];
      const float other = __shfl_xor_sync(kAllLanes, whole[i], 4 * half);
      if (is_later) since_start[i] *= other;
      else until_end[i] *= other;
      whole[i] *= other;
    }
    multiply(sums, factors, *this, factors);
  }

  template <class Tile>
  __device__ static void write(Tile& tile, unsigned token, unsigned first, const float (&values)[4],
                               const float (&factors)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) tile.template at<uint32_t>(token, column(first, i)) = times(values, factors, i);
  }
};

// Writes L and P for the solve, and multiplies the stage's keys and queries by their decays. The keys' factors
// hold beta until then.
__device__ inline void write_scores(const Problem& p, ChannelStage& stage, Factors& factors, unsigned lane) {
  const unsigned own = lane / 4, own_columns = lane % 4 * 2;
  float within[2][3][4] = {}, across[4] = {}, kk[2] = {}, qk[2] = {}, qq[2] = {};
#pragma unroll 1
  for (int step = 0; step < kKeyDim / 16; ++step) {
    const unsigned first = 16 * step + own_columns;
    const auto join_eight = [&](int eight) {
      Channels token(stage, 8 * eight + own, first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        kk[eight] = fmaf(token.k[i], token.k[i], kk[eight]);
        qk[eight] = fmaf(token.q[i], token.k[i], qk[eight]);
        qq[eight] = fmaf(token.q[i], token.q[i], qq[eight]);
      }
#pragma unroll
      for (int size = 0; size < 3; ++size) token.join(within[eight][size], own, 1 << size);
      return token;
    };
    Channels early = join_eight(0);
    Channels::write(stage.k, own, first, early.k, early.since_start);
    Channels::write(stage.q(), own, first, early.q, early.since_start);
    Channels late = join_eight(1);
    late.multiply(across, late.since_start, early, early.until_end);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      early.until_end[i] *= late.whole[i];
      late.since_start[i] *= early.whole[i];
    }
    Channels::write(stage.later_k, own, first, early.k, early.until_end);
    Channels::write(stage.k, 8 + own, first, late.k, late.since_start);
    Channels::write(stage.q(), 8 + own, first, late.q, late.since_start);
    Channels::write(stage.later_k, 8 + own, first, late.k, late.until_end);
  }

  float weights[2];
#pragma unroll
  for (int down = 0, row = own; down < 2; ++down, row += 8) {
    const float key = p.inverse_norm(quad_reduce(kk[down], Sum())), diagonal = quad_reduce(qk[down], Sum());
    const float query = p.inverse_norm(quad_reduce(qq[down], Sum())) * p.scale;
    weights[down] = key * factors.keys[row];
    __syncwarp();
    factors.keys[row] = key;
    factors.queries[row] = query;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = i / 2 * 8 + own_columns + i % 2, apart = row ^ column;
      const auto sum = [&](int j) {
        const float (&of)[3][4] = within[down];
        return i / 2 < down ? across[j] : apart >= 4 ? of[2][j] : apart >= 2 ? of[1][j] : of[0][j];
      };
      const float weight = i / 2 > down ? 0 : __shfl_sync(kAllLanes, weights[i / 2], column % 8 * 4);
      const float score = (apart ? sum(2 + i % 2) : diagonal) * query * weight;
      *element_of(stage.matrices, kLower, row, column) = apart ? sum(i % 2) * key * weight : weight;
      *element_of(stage.matrices, kScores, row, column) = column <= row ? score : 0;
    }
  }
  __syncwarp();
}

template <bool kOutputs>
__device__ inline void produce(const Problem& p, const Work& work, Shared& shared, int warp, int) {
  ChannelStage& stage = shared.stages[warp];
  Factors& factors = shared.factors[warp];
  const auto prepare = [&](const Item& item, int chunk, Turn turn) {
    const int lane = fresh_lane(), first = item.first_token(chunk), tokens = item.tokens(chunk);
    const Numbers &g = p.gates.g, &dt_bias = p.gates.dt_bias;
    const Gates::Loaded loaded = p.gates.load(lane < tokens, first + lane, item.head);
    Bits biases[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) biases[i] = dt_bias.load(4 * lane < p.k.width, item.head, 4 * lane + i);
    refill<kOutputs>(p, work, item, chunk, shared, turn, lane, [&] {
      request_rows(stage.decays, g.address(first, item.head), g.strides[0], tokens, p.k.width * (g.is_wide ? 4 : 2),
                   lane);
    });
    if (lane < kChunk) factors.keys[lane] = lane < tokens ? p.gates(loaded).beta : 0;
    await_phase(shared.loaded[warp], turn.parity());
    const auto bias = [&](int i) { return dt_bias.value(biases[i]); };
    find_decays(p.gates, stage, factors, {bias(0), bias(1), bias(2), bias(3)}, p.gates.rate(loaded), lane);
    write_scores(p, stage, factors, fresh_lane());
    solve<kOutputs>(stage.matrices, fresh_lane());
    arrive_as_warp(shared.barriers.full[warp]);
  };
  const LastTurns turns = for_each_chunk<kOutputs>(p, *work.plan, shared, warp, kStages, warp == 0, prepare);
  write_last_results<kOutputs>(p, work, shared, turns, kStages);
}

}  // namespace neve::recurrent::chunked

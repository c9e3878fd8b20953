// A chunk's L and P where each channel has its own decay, which must then go inside the products.
//
// The decay between two tokens is cut at the middle of the smallest aligned run of 2, 4, 8 or 16 tokens that holds
// both. Each side is a product of decays, so neither overflows, however fast the decay. At each of those sizes a token
// has one factor, and one product of tensor cores gives all the pairs of that size.
#pragma once

#include "head_scores.cuh"

namespace neve::recurrent::chunked {

// Replaces the rows of g by their decays. A lane takes four channels.
__device__ inline void find_decays(const Gates& gates, ChannelStage& stage, Factors& factors, int tokens,
                                   const uint32_t (&biases)[4], float rate) {
  const int channel = threadIdx.x % 32 * 4;
  Vector<float, 4> sums{};
#pragma unroll 4
  for (int token = 0; token < kChunk; ++token) {
    float* const own = &stage.decays.at<float>(token, 2 * channel);
    Vector<float, 4> values =
        gates.g.is_wide ? load<4>(own) : load<4>(&stage.decays.at<T>(token, channel)).template to<float>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float log_decay = token < tokens ? gates.log_decay(values[i], gates.dt_bias.value(biases[i]), rate) : 0;
      sums[i] = fmaf(log_decay, kLog2E, sums[i]);
      values[i] = ex2(log_decay * kLog2E);
    }
    store(own, values);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) factors.decays[channel + i] = ex2(sums[i]);
  __syncwarp();
}

// A lane's four channels of one token, with the products of its decays over the run that holds it.
struct Channels {
  float k[4], q[4];
  float since_start[4], until_end[4] = {1, 1, 1, 1}, whole[4];

  __device__ static int column(int first, int i) { return first + i / 2 * 8 + own_column(); }

  __device__ Channels(ChannelStage& stage, int token, int first) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float2 keys = unpack<T>(stage.k.at<uint32_t>(token, column(first, i)));
      const float2 queries = unpack<T>(stage.q.at<uint32_t>(token, column(first, i)));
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
  __device__ void join(float (&sums)[4], int half) {
    const bool is_later = own_row() & half;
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

  __device__ void write(ChannelStage& stage, int token, int first) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      stage.k.at<uint32_t>(token, column(first, i)) = times(k, since_start, i);
      stage.q.at<uint32_t>(token, column(first, i)) = times(q, since_start, i);
      stage.later_k.at<uint32_t>(token, column(first, i)) = times(k, until_end, i);
    }
  }
};

// As in head_scores.cuh. It also multiplies the stage's keys and queries by their decays.
template <bool kOutputs>
__device__ inline float write_scores(ChannelStage& stage, Factors& factors, const TokenScales& own) {
  float within[2][3][4] = {}, across[4] = {}, diagonal[2] = {};
#pragma unroll 1
  for (int first = 0; first < kKeyDim; first += 16) {
    Channels eights[] = {{stage, own_row(), first}, {stage, 8 + own_row(), first}};
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
#pragma unroll
      for (int i = 0; i < 4; ++i) diagonal[eight] = fmaf(eights[eight].q[i], eights[eight].k[i], diagonal[eight]);
#pragma unroll
      for (int size = 0; size < 3; ++size) eights[eight].join(within[eight][size], 1 << size);
    }
    eights[1].multiply(across, eights[1].since_start, eights[0], eights[0].until_end);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      eights[0].until_end[i] *= eights[1].whole[i];
      eights[1].since_start[i] *= eights[0].whole[i];
    }
    eights[0].write(stage, own_row(), first);
    eights[1].write(stage, 8 + own_row(), first);
  }

  const float weight = own.key * own.beta;
#pragma unroll
  for (int block = 0; block < 3; ++block) {
    const int down = block > 0, row = 8 * down + own_row(), column = block / 2 * 8 + own_column();
    const float key = __shfl_sync(kAllLanes, own.key, row), query = __shfl_sync(kAllLanes, own.query, row);
    const float on_diagonal = quad_reduce(diagonal[down], Sum());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int apart = row ^ column + i;
      const auto sum = [&](int j) {
        const float (&of)[3][4] = within[down];
        return block == 1 ? across[j] : apart >= 4 ? of[2][j] : apart >= 2 ? of[1][j] : of[0][j];
      };
      const float of_column = __shfl_sync(kAllLanes, weight, column + i);
      *element_of(stage.matrices, kLower, row, column + i) = sum(i) * key * of_column;
      *element_of(stage.matrices, kScores, row, column + i) = (apart ? sum(2 + i) : on_diagonal) * query * of_column;
    }
  }
  if (threadIdx.x % 32 < kChunk) {
    factors.keys[threadIdx.x % 32] = own.key;
    factors.queries[threadIdx.x % 32] = own.query;
  }
  return weight;
}

}  // namespace neve::recurrent::chunked

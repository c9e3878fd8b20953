// A warp's part of each step, and the merge of the cluster's results.
#pragma once

#include <neve/pipeline.cuh>

#include "loads.cuh"

namespace neve::clustered {

class Attention {
 public:
  __device__ Attention(const Problem& p, Shared& shared) : p_(p), shared_(shared) {}

  // A row past the group's last repeats it.
  __device__ void request_queries(int index, int head) const {
    const unsigned row = threadIdx.x / kRowVectors, vector = threadIdx.x % kRowVectors;
    const T* from = p_.q.row(index, head * p_.group.value + min(row, p_.group.value - 1)) + 8 * vector;
    if (row < kBlocks) cp_async<16>(shared_address(&shared_.queries[row][vector ^ row]), from, 8 * vector < p_.q.width);
  }

  // Leaves the warp's maxima in shared memory.
  __device__ void score(float (&logits)[4], int tile, uint32_t present, float scale) const {
    const unsigned lane = threadIdx.x % 32;
    float sums[2][4] = {};
#pragma unroll
    for (int vector = 0; vector < kRowVectors; vector += 4) {
      uint32_t queries[4], keys[2][4];
      ldmatrix(queries, shared_address(&shared_.queries[lane % 8][(vector + lane / 8) ^ lane % 8]));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ldmatrix(keys[i],
                 tile_address(shared_, tile, threadIdx.x / 32 * kWarpKeys + lane % 16, vector + 2 * i + lane / 16));
        mma_m16n8k16<T>(sums[i], keys[i], queries[2 * i], queries[2 * i + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] = (sums[0][i] + sums[1][i]) * scale;
    if (p_.softcap != 0) [[unlikely]] {
#pragma unroll
      for (float& logit : logits) logit = p_.softcap * tanhf(logit);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      logits[i] = present >> lane / 4 + i / 2 * 8 & 1 ? __fmul_rn(logits[i], kLog2E) : -kInfinity;
    const float2 maxima = over_quads({fmaxf(logits[0], logits[2]), fmaxf(logits[1], logits[3])}, Max());
    if (threadIdx.x % 32 < 4) shared_.maxima[threadIdx.x / 32][threadIdx.x % 4] = maxima;
  }

  // Leaves the weights in shared memory. All warps follow the same maxima.
  __device__ void weigh(const float (&logits)[4]) {
    const float2 of_step = over_quads(shared_.maxima[threadIdx.x % 32 / 4][threadIdx.x % 4], Max());
    float weights[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float decay = masses_[i].merge({i ? of_step.y : of_step.x, 0}).x;
#pragma unroll
      for (int e = i; e < 4; e += 2) {
        weights[e] = ex2(logits[e] - softmax_origin(masses_[i].maximum));
        masses_[i].sum += weights[e];
        output_[e] *= decay;
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      shared_.weights[threadIdx.x / 32 * kWarpKeys + threadIdx.x % 32 / 4 + 8 * i][threadIdx.x % 4] =
          pack<T>(weights[2 * i] * kLift, weights[2 * i + 1] * kLift);
    }
  }

  __device__ void add_values(int tile) {
    if (!has_columns()) return;
    const unsigned lane = threadIdx.x % 32;
    const uint32_t first = tile_address(shared_, tile, lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 2 + lane / 8 % 2);
    float other_sums[4] = {};
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 32) {
      uint32_t weights[4], values[2][4];
      ldmatrix_trans(weights, shared_address(shared_.weights[key + lane]));
#pragma unroll
      for (int i = 0; i < 2; ++i) ldmatrix_trans(values[i], first + (key + 16 * i) * sizeof(shared_.tiles[0][0]));
      mma_m16n8k16<T>(output_, values[0], weights[0], weights[1]);
      mma_m16n8k16<T>(other_sums, values[1], weights[2], weights[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) output_[i] += other_sums[i];
  }

  __device__ void send() const {
    const unsigned block = blockIdx.x % kBlocks, warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4;
    const float2 sums = over_quads({masses_[0].sum, masses_[1].sum}, Sum());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int in_group = threadIdx.x % 4 * 2 + i;
      if (in_group >= p_.group.value) break;
      if (has_columns())
        st_async(in_group, &shared_.outputs[block][8 * warp + quad], {output_[i], output_[i + 2]}, shared_.barrier);
      if (quad == 0)
        st_async(in_group, &shared_.masses[block][warp], {masses_[i].maximum, i ? sums.y : sums.x}, shared_.barrier);
    }
  }

 private:
  __device__ static bool has_columns() { return kHeadDim == 16 * kWarps || threadIdx.x / 32 < kHeadDim / 16; }

  // Over the lanes that have the same two heads.
  template <class Op>
  __device__ static float2 over_quads(float2 two, Op op) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
      two = {op(two.x, __shfl_xor_sync(kAllLanes, two.x, distance)),
             op(two.y, __shfl_xor_sync(kAllLanes, two.y, distance))};
    }
    return two;
  }

  const Problem& p_;
  Shared& shared_;
  Mass masses_[2];  // The sums are of the lane's keys alone.
  float output_[4] = {};
};

// A thread takes a column.
__device__ inline void finish_head(const Problem& p, Shared& shared, int index, int head) {
  const int lane = threadIdx.x % 32, column = threadIdx.x / 16 * 16 + lane % 16 / 2 + lane % 2 * 8;
  const Finish finish(p, head);
  T* const to = p.out.row(index, head) + column;
  await_phase(shared.barrier);

  const Vector<float, 4> two = load<4>(&shared.masses[lane / 4][lane % 4 * 2].x);
  Mass mass{warp_reduce(two[0], Max())};
  const float weight = ex2(two[0] - softmax_origin(mass.maximum));
  mass.sum = warp_reduce((two[1] + two[3]) * weight, Sum());
  float output = 0;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
    output = fmaf((&shared.outputs[block][0].x)[threadIdx.x], __shfl_sync(kAllLanes, weight, 4 * block), output);
  output *= finish.apply(mass) * (1 / kLift);
  if (column < p.out.width) *to = T(output);
  if (p.lse && threadIdx.x == 0) p.lse[index * p.q_heads.value + head] = mass.lse();
}

}  // namespace neve::clustered

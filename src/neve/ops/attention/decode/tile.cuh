// One warp's attention of 16 query rows to a tile of keys in shared memory, on mma.sync.
//
// FP8 caches are widened to float16, in one instruction for two values. Their bytes pass through ldmatrix as
// if they were 16-bit, which permutes each 16 columns of K and V; Q and the output follow that order.
// Beside bfloat16 queries the weights need that type's range. Converting V on to bfloat16 is slow,
// so that is done only for a tile with a weight that is too small for float16.
#pragma once

#include <neve/attention/softmax.cuh>
#include <neve/ptx/memory.cuh>
#include <neve/ptx/registers.cuh>

#include "problem.cuh"

namespace neve::paged {

using Operand = std::conditional_t<kFp8, float16, Query>;
// Wider heads have no registers to spare for the test of the weights, so they always convert V.
using Weight = std::conditional_t<kHeadDim <= 128, Operand, Query>;

// A row of a stage holds one head of one key: K, then V. Its 16-byte chunks are swizzled by the key.
constexpr int kValueOffset = kHeadDim * sizeof(Cached);
constexpr int kStageRowBytes = 2 * kValueOffset;
static_assert(kStageRowBytes % 128 == 0, "the swizzle works on runs of 128 bytes");

__device__ inline uint32_t swizzle(uint32_t byte, int key) { return byte ^ (key % 8u * 16); }

// What the registers allow. A tile's time is mostly latency, so 32 keys cost little more than 16.
constexpr int kMostTileKeys = kHeadDim <= (kFp8 ? 192 : 128) ? 32 : 16;

// Keys in shared memory: the first one's row, and the distance from a key to the next.
struct KeyTile {
  uint32_t address, pitch;

  // `block` is a constant, in bits that `byte` leaves clear. In this form no part of the address is
  // the same for every tile, so none is kept in a register.
  __device__ uint32_t at(int key, int byte, int block) const {
    return (swizzle(address + key * pitch + byte, key) ^ block % 128) + block / 128 * 128;
  }
};

class WarpAttention {
 public:
  // `rows` are the lane's two query rows, or null where the tile has none.
  __device__ WarpAttention(const Query* const (&rows)[2], int width, float scale) {
    const int quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int i = 0; i < kHeadDim / 8; ++i) {
        const int column = kFp8 ? i / 2 * 16 + quad_lane * 4 + i % 2 * 2 : i * 8 + quad_lane * 2;
        const bool present = rows[row] && column < width;
        query(row, i) = present ? *reinterpret_cast<const uint32_t*>(rows[row] + column) : 0;
      }
      scale_[row] = scale;
    }
    if constexpr (!std::is_same_v<Query, Operand>) {
#pragma unroll
      for (int row = 0; row < 2; ++row) scale_[row] *= narrow_to_float16(row);
    }
  }

  // Bit i of `visible[row]` says whether the row sees key i. `softcap` is 0 for none.
  template <int kTileKeys>
  __device__ void attend(KeyTile tile, const uint32_t (&visible)[2], float softcap) {
    float logits[kTileKeys / 8][4] = {};
    multiply_keys<kTileKeys>(tile, logits);
    if (softcap != 0) {
#pragma unroll
      for (auto& fragment : logits) {
#pragma unroll
        for (int i = 0; i < 4; ++i) fragment[i] = tanhf(fragment[i] * scale_[i / 2]);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // The logits are scaled here, as each row may have a scale of its own, and of either sign.
      const float factor = (softcap != 0 ? softcap : scale_[row]) * kLog2E;
#pragma unroll
      for (int i = 0; i < kTileKeys / 4; ++i) {
        float& logit = logits[i / 2][2 * row + i % 2];
        logit = __fmul_rn(logit, factor);
      }
      hide_logits(logits, row, {visible[row]});
    }
    softmax_.weigh(logits, 1).apply(output_);
    if constexpr (!std::is_same_v<Query, Weight>) {
      if (__any_sync(kAllLanes, has_tiny_weight(logits))) [[unlikely]] {
        return multiply_values<kTileKeys, Query>(tile, logits);
      }
    }
    multiply_values<kTileKeys, Weight>(tile, logits);
  }

  // Adds the output to that of any earlier segments. The total stays in scratch, or after the last segment here.
  __device__ void end_segment(const Problem& p, bool has_earlier, bool is_last) {
    const uint32_t thread = fresh_thread_index(), lane = thread % 32;
    SegmentSums& sums = p.segment_sums[blockIdx.x * kConsumers + thread / 32];
    const Vector<float, 2> maxima{softmax_.maximum(0), softmax_.maximum(1)};
    const Vector<float, 2> earlier_maxima = has_earlier ? sums.maxima[lane] : maxima;
    sums.maxima[lane] = maxima;
    const auto decay = [&](int row) { return ex2(earlier_maxima[row] - softmax_origin(maxima[row])); };
    const float decays[2] = {decay(0), decay(1)};
#pragma unroll
    for (int n = 0; n < kHeadDim / 8; ++n) {
      Vector<float, 4> total = has_earlier ? sums.output[n][lane] : Vector<float, 4>{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        total[i] = fmaf(total[i], decays[i / 2], output_[n][i]);
        output_[n][i] = is_last ? total[i] : 0;
      }
      sums.output[n][lane] = total;
      if (n % 4 == 3) scheduling_barrier();  // There are no registers for all the loads at once.
    }
  }

  // Every lane calls it.
  __device__ Masses masses() const { return softmax_.masses(); }

  // Calls `visit(column, values)` for each run of adjacent columns that the lane holds of the unnormalised row.
  template <class Visit>
  __device__ void visit_output(int row, Visit visit) const {
    const int quad_lane = threadIdx.x % 4, i = 2 * row;
#pragma unroll
    for (int n = 0; n < kHeadDim / 8; n += kFp8 ? 2 : 1) {
      if constexpr (kFp8) {
        const float (&even)[4] = output_[n], (&odd)[4] = output_[n + 1];
        visit(n * 8 + quad_lane * 4, Vector<float, 4>{even[i], odd[i], even[i + 1], odd[i + 1]});
      } else {
        visit(n * 8 + quad_lane * 2, Vector<float, 2>{output_[n][i], output_[n][i + 1]});
      }
    }
  }

 private:
  __device__ uint32_t& query(int row, int pair) { return query_[pair / 2][pair % 2 * 2 + row]; }

  // Moves a bfloat16 row to the top of float16's range, where values down to 2^-31 of its largest stay exact.
  // Returns the power of two that undoes it.
  __device__ float narrow_to_float16(int row) {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) largest = __vmaxu2(largest, query(row, i) & 0x7FFF7FFF);
    const uint32_t exponent = max(quad_reduce(max(largest >> 16, largest & 0xFFFF), Max()) >> 7, 15u);
    const float factor = __uint_as_float((268 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) {
      uint32_t& pair = query(row, i);
      pair = pack<float16>(__uint_as_float(pair << 16) * factor, __uint_as_float(pair & 0xFFFF0000) * factor);
    }
    return __uint_as_float((exponent - 14) << 23);
  }

  template <int kTileKeys>
  __device__ void multiply_keys(KeyTile tile, float (&logits)[kTileKeys / 8][4]) const {
    const int lane = threadIdx.x % 32;
    // A narrow tile has too few products to hide their latency, so every other one goes to a sum of its own.
    constexpr bool kTwoSums = kTileKeys == 16 && kHeadDim <= 192;
    float other_sums[kTileKeys / 8][4] = {};
#pragma unroll
    for (int block = 0; block < kValueOffset / 64; ++block) {
#pragma unroll
      for (int n = 0; n < kTileKeys / 8; ++n) {
        uint32_t chunks[4];
        ldmatrix(chunks, tile.at(lane % 8, lane / 8 * 16, block * 64) + n * 8 * tile.pitch);
#pragma unroll
        for (int i = 0; i < 4; i += kFp8 ? 1 : 2) {
          if constexpr (kFp8) {
            const uint2 keys = widen_fp8<Cached>(chunks[i]);
            mma_m16n8k16<Operand>(logits[n], query_[block * 4 + i], keys.x, keys.y);
          } else {
            float (&sum)[4] = kTwoSums && i ? other_sums[n] : logits[n];
            mma_m16n8k16<Operand>(sum, query_[block * 2 + i / 2], chunks[i], chunks[i + 1]);
          }
        }
      }
    }
    if constexpr (kTwoSums) {
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) logits[i / 4][i % 4] += other_sums[i / 4][i % 4];
    }
  }

  // Whether a weight is below float16's normal range. Subtracting 1 from the bits passes over hidden keys' zeros.
  template <int kFragments>
  __device__ static bool has_tiny_weight(const float (&weights)[kFragments][4]) {
    uint32_t least = ~0u;
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) least = min(least, __float_as_uint(weights[i / 4][i % 4]) - 1);
    return least < __float_as_uint(0x1p-14f);
  }

  template <int kTileKeys, class T>
  __device__ void multiply_values(KeyTile tile, const float (&weights)[kTileKeys / 8][4]) {
    const int lane = threadIdx.x % 32;
    uint32_t packed[kTileKeys / 16][4];
    pack_weights<T>(packed, weights);
#pragma unroll
    for (int k = 0; k < kTileKeys / 16; ++k) {
#pragma unroll
      for (int block = 0; block < kValueOffset / 32; ++block) {
        uint32_t chunks[4];
        ldmatrix_trans(chunks, tile.at(lane % 16, lane / 16 * 16, kValueOffset + block * 32) + k * 16 * tile.pitch);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if constexpr (kFp8) {
            // A register holds two columns of two keys; regrouped, x is the even column and y the odd one.
            const uint2 low = widen_fp8<Cached>(__byte_perm(chunks[2 * i], 0, 0x3120));
            const uint2 high = widen_fp8<Cached>(__byte_perm(chunks[2 * i + 1], 0, 0x3120));
            const auto convert = [](uint32_t halves) { return convert_widened_fp8<T>(halves); };
            mma_m16n8k16<T>(output_[block * 4 + 2 * i], packed[k], convert(low.x), convert(high.x));
            mma_m16n8k16<T>(output_[block * 4 + 2 * i + 1], packed[k], convert(low.y), convert(high.y));
          } else {
            mma_m16n8k16<T>(output_[block * 2 + i], packed[k], chunks[2 * i], chunks[2 * i + 1]);
          }
        }
      }
    }
  }

  uint32_t query_[kHeadDim / 16][4];
  float output_[kHeadDim / 8][4] = {};
  float scale_[2];
  OnlineSoftmax<Weight> softmax_;
};

}  // namespace neve::paged

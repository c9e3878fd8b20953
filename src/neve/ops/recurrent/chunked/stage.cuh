// The shape of a block that goes by chunks, and its shared memory. ../recurrence.cu explains the design.
#pragma once

#include <algorithm>
#include <neve/pipeline.cuh>
#include <neve/swizzled_tile.cuh>
#include <neve/tier.cuh>

#include "../problem.cuh"

namespace neve::recurrent::chunked {

// One warp prepares a whole chunk, which is why it is so short.
constexpr int kChunk = kChannelDecays ? 16 : 32;
// A group of four consumer warps holds 64 values of every key.
constexpr int kGroupValues = 64, kGroups = tier::kMovesRegisters && kKeyDim == 128 ? 2 : 1;
// A decay below 2^-64 counts as that, which keeps a chunk's sums of logs precise.
constexpr float kLeastLog2Decay = -64;

using KeyTile = SwizzledTile<kChunk, kKeyDim>;

// It first holds L and P in float32. The solve replaces them by W and P', each as a rounded part and the rest.
using Matrices = SwizzledTile<kChunk, 4 * kChunk>;
constexpr int kLower = 0, kScores = 2 * kChunk;
constexpr int kWrites = 0, kWritesRest = kChunk, kReads = 2 * kChunk;

struct HeadStage {
  KeyTile k, q;
  SwizzledTile<kChunk, kGroups * kGroupValues> v;  // Consumers later pass their results through it.
  Matrices matrices;

  __device__ const KeyTile& written_keys() const { return k; }
};

// Here k and q are multiplied by their decays since the chunk's start, and `later_k` by that until its end.
struct ChannelStage : HeadStage {
  KeyTile later_k;
  SwizzledTile<kChunk, 2 * kKeyDim> decays;  // In float32.

  __device__ const KeyTile& written_keys() const { return later_k; }
};

using Stage = std::conditional_t<kChannelDecays, ChannelStage, HeadStage>;

struct alignas(16) Factors {
  // Of each token's product with the state. A scan has no such product of its keys, and this multiplies its values.
  float keys[kChunk];
  float queries[kChunk];
  float decays[kChannelDecays ? kKeyDim : 1];  // Over the whole chunk.
};

// Each stage has a producer warp of its own.
constexpr int kStages = std::min<int>(4 * kGroups, (tier::kSharedBytes - 128) / (sizeof(Stage) + sizeof(Factors)));
constexpr int kConsumerWarps = 4 * kGroups, kThreads = 32 * (kConsumerWarps + (kGroups > 1 ? 8 : kStages));

struct Shared {
  Stage stages[kStages];
  Factors factors[kStages];
  RingBarriers<kStages> barriers;
};

// A lane's row, and the first of its two columns, in each 8 x 8 block of a tensor core's fragments.
__device__ inline int own_row() { return threadIdx.x % 32 / 4; }
__device__ inline int own_column() { return threadIdx.x % 4 * 2; }

// Two numbers rounded to T, and what that left over.
__device__ inline void split(float low, float high, uint32_t& rounded, uint32_t& rest) {
  rounded = pack<T>(low, high);
  rest = pack<T>(low - unpack<T>(rounded).x, high - unpack<T>(rounded).y);
}

}  // namespace neve::recurrent::chunked

// The shape of a block that goes by chunks, and its shared memory. ../recurrence.cu explains the design.
#pragma once

#include <algorithm>
#include <neve/pipeline.cuh>
#include <neve/ptx/registers.cuh>
#include <neve/swizzled_tile.cuh>
#include <neve/tier.cuh>

#include "../problem.cuh"

namespace neve::recurrent::chunked {

// One warp solves a whole chunk, which is why it is so short.
constexpr int kChunk = kChannelDecays ? 16 : 32;
// A group of four consumer warps holds 64 values of every key.
constexpr int kGroupValues = 64, kGroups = tier::kMovesRegisters ? 2 : 1;
// A decay below 2^-64 counts as that, which keeps a chunk's sums of logs precise.
constexpr float kLeastLog2Decay = -64;

// Its keys are followed by its queries, so that one wgmma multiplies both.
using KeyTile = SwizzledTile<2 * kChunk, kKeyDim>;
constexpr int kChunkSlabBytes = kChunk * kLineBytes;

// It first holds L and P in float32. The solve replaces each run of 16 numbers by those of T or P', rounded, and then
// for T by the rest that this left.
using Matrices = SwizzledTile<kChunk, 4 * kChunk>;
constexpr int kLower = 0, kScores = 2 * kChunk;
constexpr int kRest = 16;

__device__ inline float* element_of(Matrices& matrices, int first, unsigned row, unsigned column) {
  return &matrices.at<float>(row, first + 2 * column);
}

// After the solve, what multiplies the rows of T R lies where the rest of P' would. These rows keep eight numbers in
// order.
__device__ inline float* written_factors(Matrices& matrices, unsigned eight) {
  return &matrices.at<float>(eight % 2 * 2 + eight / 2 * 8, kScores + kRest);
}

struct HeadStage {
  KeyTile k;
  SwizzledTile<kChunk, kGroups * kGroupValues> v;  // Consumers replace it by their results.
  Matrices matrices;

  __device__ KeyTile& q() { return *reinterpret_cast<KeyTile*>(k.bytes + kChunkSlabBytes); }
  __device__ const auto& written_keys() const { return k; }
};

// Here k and q are multiplied by their decays since the chunk's start, and `later_k` by that until its end.
struct ChannelStage : HeadStage {
  SwizzledTile<kChunk, kKeyDim> later_k;
  SwizzledTile<kChunk, 2 * kKeyDim> decays;  // In float32.

  __device__ const auto& written_keys() const { return later_k; }
};

using Stage = std::conditional_t<kChannelDecays, ChannelStage, HeadStage>;

// Where a chunk lies in v, and its results in out.
struct Place {
  int first, tokens, head, first_value, slabs;
};

struct alignas(16) Factors {
  // Of each token's product with the state. A scan has no such product of its keys, and this multiplies its values.
  float keys[kChunk];
  float queries[kChunk];
  float decays[kChannelDecays ? kKeyDim : 1];  // Over the whole chunk.
  Place place;
};

constexpr int kStages = std::min<int>(8, (tier::kSharedBytes - 1024) / (sizeof(Stage) + sizeof(Factors)));
// With a decay for each channel, each stage has a producer warp of its own. Otherwise four warps find the scores, and
// the others load or solve.
constexpr int kScorers = 4, kLoaders = kCorrects ? 2 : std::min(4, kStages), kSolvers = kCorrects ? 2 : 0;
constexpr int kConsumers = 4 * kGroups, kProducers = kChannelDecays ? kStages : kScorers + kLoaders + kSolvers;

// Where a group of consumers has no values, its warps solve.
__device__ inline int producers_beside(int consumers) {
  return kProducers + (kCorrects && !kChannelDecays ? kConsumers - consumers : 0);
}

// A request, or a part of one that is cut.
struct alignas(16) Segment {
  int request, request_first, first, end;
  int initial_slot;  // -1 to start from zeros.
  int part, parts;

  __device__ bool is_last() const { return part + 1 == parts; }
};

// What a block does at one time: some values of one head, through one segment. In a summary, the values past v's are
// the rows of the transition matrix.
struct Item : Segment {
  int index, head, first_value, values;
  int whole_chunks;  // These end at `end`. The kept tokens follow, as chunks of one.
  int chunks;        // -1 if there are no more items.

  __device__ int first_token(int chunk) const {
    return chunk < whole_chunks ? first + chunk * kChunk : end + chunk - whole_chunks;
  }
  __device__ int tokens(int chunk) const { return chunk < whole_chunks ? min(end - first_token(chunk), kChunk) : 1; }
};

constexpr int kItemsAhead = 4;

struct Shared {
  Stage stages[kStages];
  Factors factors[kStages];
  RingBarriers<kStages> barriers;
  uint64_t loaded[kStages], scored[kStages];  // A head's chunk passes these on its way from empty to full.
  Item items[kItemsAhead];
  RingBarriers<kItemsAhead> item_barriers;
};

// What follows from it is worked out for each chunk anew, as no warp has the registers to keep all its addresses.
__device__ inline unsigned fresh_lane() { return fresh_thread_index() % 32; }

// What is left of two numbers that were rounded to T.
__device__ inline uint32_t rest_of(float low, float high, uint32_t rounded) {
  return pack<T>(low - unpack<T>(rounded).x, high - unpack<T>(rounded).y);
}

}  // namespace neve::recurrent::chunked

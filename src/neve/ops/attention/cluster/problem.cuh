// The constants, the arguments and the shared memory of the cluster kernel. kernel.cuh explains the design.
#pragma once

#include <neve/attention/batch.cuh>

namespace neve::clustered {

using namespace attention;
using T = DTYPE;

constexpr int kHeadDim = HEAD_DIM, kBlocks = 8, kWarps = 8, kWarpKeys = 16, kStepKeys = kWarps * kWarpKeys;
constexpr int kRowVectors = kHeadDim / 8, kTiles = 3;
// So that a block fits on an SM beside a streamed product's.
constexpr int kRegisters = 112;
// Weights move to the top of float16's range, or a key that leads by 17 nats would round all others to zero.
constexpr float kLift = std::is_same_v<T, float16> ? 0x1p13f : 1;

using Cache = Rows<const T, 3>;

struct Problem : Batch {
  Rows<const T, 2> q;
  Cache k_cache, v_cache;
  Rows<T, 2> out;
  Divisor clusters;  // Those of a request.
};

struct Shared {
  uint4 tiles[kTiles][kStepKeys][kRowVectors];  // A step's keys, its values, the next step's keys and so on.
  uint4 queries[kBlocks][kRowVectors];
  uint32_t weights[kStepKeys][kBlocks / 2];
  float2 maxima[kWarps][kBlocks / 2];
  // What each block sends of this one's head. Columns c and c + 8 of each 16 are neighbours.
  float2 outputs[kBlocks][kHeadDim / 2], masses[kBlocks][kWarps];
  uint64_t barrier;
};

}  // namespace neve::clustered

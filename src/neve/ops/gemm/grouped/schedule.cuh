// Deals the tiles of `grouped_linear` out to blocks, from the segments' sizes on the device.
#pragma once

#include <neve/activation.cuh>

#include "../operands.cuh"

namespace neve::gemm {

// Rows that share a weight. Without offsets each row is a segment.
struct Segments {
  Indices offsets, lens, weight_ids;
  int count, rows, weights;

  struct Segment {
    int first, owned, end, weight;
  };

  // Calls `visit` in all of a warp's lanes, each with a segment, for 32 at a time. Past the last they are empty.
  template <class Visit>
  __device__ void walk(Visit visit) const {
    const int lane = threadIdx.x % 32;
    for (int segment = 32 * (lane + 1); segment < count; segment += 32 * 32) {
      for (const Indices& list : {offsets, lens, weight_ids}) {
        if (list) prefetch_l1(list.data + segment * list.column_bytes);
      }
    }
    int reached = start();
    for (int segment = lane; segment - lane < count; segment += 32) {
      const bool exists = segment < count;
      int end = !exists ? 0 : offsets ? clamp(offsets[segment + 1], 0, rows) : segment + 1;
      const int weight = exists && weight_ids ? weight_ids[segment] : segment;
      const int most = exists && lens ? lens[segment] : rows;
      // An offset below an earlier one counts as that one.
      end = warp_scan(max(end, reached), Max());
      const int before = __shfl_up_sync(kAllLanes, end, 1), first = lane ? before : reached;
      reached = __shfl_sync(kAllLanes, end, 31);
      visit(Segment{first, weight >= 0 && weight < weights ? clamp(most, 0, end - first) : 0, end, weight});
    }
  }

  __device__ int start() const { return offsets ? clamp(offsets[0], 0, rows) : 0; }
};

// Where the segments' rows are in x, if they are gathered.
struct Sources {
  Indices order;
  Divisor slots_per_token;
  bool gathers;

  __device__ explicit operator bool() const { return gathers; }
  __device__ int slot(int row) const { return order ? order[row] : row; }
  __device__ int operator()(int row) const { return gathers ? slots_per_token.divide(slot(row)).quotient : row; }
};

enum class Gating { kNone, kHalves, kInterleaved };

// Maps a row of a tile's part to the weight's row, which differs where gate and up are interleaved.
struct WeightRows {
  bool interleaved;
  int part;

  __device__ explicit operator bool() const { return interleaved; }
  __device__ int operator()(int row) const { return interleaved ? 2 * row + part : row; }
};

struct GroupedProblem : Operands {
  Segments segments;
  Sources sources;
  bool scatters, accumulates, clears;
  bool in_whole_runs;  // Whether the result's rows are aligned to 16 bytes.
  Gating gating;
  Activation activation;
  float limit, factor;
  int depth, features;  // The rows of a weight.
  int part_rows;        // The features that each of a tile's parts is given.
  int feature_tiles;
  int paired;
  int stage_bytes;  // What TMA delivers to a stage.

  // A work's features are those of its first part. Gated, the second has their `up`s. Interleaved rows are counted
  // in pairs.
  __device__ Span part(const Work& work, int index) const {
    const auto [matrix, first, count] = work.features;
    if (gating != Gating::kNone) return {matrix, first + (gating == Gating::kHalves) * index * (features / 2), count};
    return {matrix, first + index * part_rows, min(features - first - index * part_rows, part_rows)};
  }

  __device__ WeightRows rows_of(int part) const { return {gating == Gating::kInterleaved, part}; }

  // A pair of blocks shares its weights. Turns go through a segment's tokens first, so that the blocks which need the
  // same weights run together.
  template <class Tile, class Visit>
  __device__ void for_each_work(Visit visit) const {
    int ahead = blockIdx.x >> paired;  // Turns until the next of this block's.
    segments.walk([&](Segments::Segment segment) {
      const int segment_tiles = ceil_div(segment.owned, Tile::kTokens) + paired >> paired;
      const int until = warp_scan(segment_tiles * feature_tiles, Sum());
      const int total = __shfl_sync(kAllLanes, until, 31);
      for (; ahead < total; ahead += gridDim.x >> paired) {
        const int lane = __popc(__ballot_sync(kAllLanes, until <= ahead));
        const auto of_owner = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
        const unsigned tiles = of_owner(segment_tiles), turn = ahead - of_owner(until) + tiles * feature_tiles;
        const int owned = of_owner(segment.owned), each = ceil_div<unsigned>(owned, 4 * tiles << paired) * 4;
        const int token = ((turn % tiles << paired) + (blockIdx.x & paired)) * each;
        const bool gated = gating != Gating::kNone;
        const int feature = turn / tiles * (gated ? part_rows : 2 * part_rows);
        const Span tokens{0, of_owner(segment.first) + token, min(owned - token, each)};
        visit(
            Work{tokens, {of_owner(segment.weight), feature, min((features >> gated) - feature, part_rows)}, 0, depth},
            tiles == 1);
      }
      ahead -= total;
    });
  }
};

}  // namespace neve::gemm

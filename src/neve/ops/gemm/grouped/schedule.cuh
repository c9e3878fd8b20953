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
  const int* order;
  Divisor slots_per_token;
  bool gathers;

  __device__ explicit operator bool() const { return gathers; }
  __device__ int slot(int row) const { return order ? order[row] : row; }
  __device__ int operator()(int row) const { return gathers ? slots_per_token.divide(slot(row)).quotient : row; }
};

enum class Gating { kNone, kHalves, kInterleaved };

struct GroupedProblem : Operands {
  Segments segments;
  Sources sources;
  bool scatters, accumulates, clears;
  bool in_whole_runs;  // Whether the result's rows are aligned to 16 bytes.
  Gating gating;
  Activation activation;
  float limit, factor;
  int depth, features;  // The rows of a weight.
  int half_rows;        // The features that each of a tile's halves is given.
  int feature_tiles;
  int paired;
  bool copies_x;      // Whether x comes by cp.async, and not by TMA.
  bool starts_early;  // Whether the segments and the weights are read while the previous kernel still runs.
  bool fills_lines;   // See `Operand`.
  int stage_bytes;    // What TMA delivers to a stage.

  // A work's features are those of its first half. Gated, the second has their `up`s. Interleaved rows are counted
  // in pairs.
  __device__ Span half(const Work& work, int index) const {
    const auto [matrix, first, count] = work.features;
    if (gating != Gating::kNone) return {matrix, first + (gating == Gating::kHalves) * index * (features / 2), count};
    return {matrix, first + index * half_rows, min(features - first - index * half_rows, half_rows)};
  }

  // The weight's row for row i of a tile's half. It may lie past the end.
  __device__ int weight_row(const Work& work, int index, int i) const {
    const int row = half(work, index).first + i;
    return gating == Gating::kInterleaved ? 2 * row + index : row;
  }

  // A pair of blocks shares its weights. Turns go through a segment's tokens first, so that the blocks which need the
  // same weights run together.
  template <class Tile, class Visit>
  __device__ void for_each_work(Visit visit) const {
    // A segment is shared out evenly, but a warpgroup of an unswapped tile takes as long for a few rows as for all.
    constexpr int kUnit = Tile::kSwapped ? 4 : kGroupRows;
    int ahead = blockIdx.x >> paired;  // Turns until the next of this block's.
    segments.walk([&](Segments::Segment segment) {
      const int segment_tiles = ceil_div(segment.owned, Tile::kTokens) + paired >> paired;
      const int until = warp_scan(segment_tiles * feature_tiles, Sum());
      const int total = __shfl_sync(kAllLanes, until, 31);
      for (; ahead < total; ahead += gridDim.x >> paired) {
        const int lane = __popc(__ballot_sync(kAllLanes, until <= ahead));
        const auto of_owner = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
        const unsigned tiles = of_owner(segment_tiles), turn = ahead - of_owner(until) + tiles * feature_tiles;
        const int owned = of_owner(segment.owned), each = ceil_div<unsigned>(owned, kUnit * tiles << paired) * kUnit;
        const int token = ((turn % tiles << paired) + (blockIdx.x & paired)) * each;
        const bool gated = gating != Gating::kNone;
        const int feature = turn / tiles * (gated ? half_rows : 2 * half_rows);
        const Span tokens{0, of_owner(segment.first) + token, min(owned - token, each)};
        visit(
            Work{tokens, {of_owner(segment.weight), feature, min((features >> gated) - feature, half_rows)}, 0, depth},
            tiles == 1);
      }
      ahead -= total;
    });
  }
};

}  // namespace neve::gemm

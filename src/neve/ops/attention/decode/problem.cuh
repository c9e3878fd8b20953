// The constants and arguments that paged attention's two kernels share.
#pragma once

#include <neve/attention/mask.cuh>
#include <neve/tier.cuh>

namespace neve::paged {

using namespace attention;

using Query = DTYPE;
using Cached = CACHE_DTYPE;
constexpr int kHeadDim = HEAD_DIM;
constexpr bool kFp8 = sizeof(Cached) == 1;

// A step is `kWarpKeys` for each consumer warp. A tile is what a warp multiplies at a time.
constexpr int kWarpKeys = kFp8 || kHeadDim == 64 ? 32 : 16;
constexpr int kTileRows = 16;
constexpr int kConsumers = (tier::kLargeShared || kHeadDim <= 128 ? 4 : 2) >> tier::kSmallShared;
constexpr int kStepKeys = kConsumers * kWarpKeys;
// No piece has more rows than this, in any tier. It decides which requests `batch_invariant` splits.
constexpr int kPieceRows = 4 * kTileRows;

// With `batch_invariant`, only requests of so few queries are split, into at most so many pieces.
constexpr int kInvariantSplitQueries = 8;
constexpr int kInvariantPieces = 16;

// Attention over some of a row's keys, unnormalised.
struct PartialRow {
  Vector<float, 8> columns[kHeadDim / 8];
  // These fill a whole sector, because L2 would fetch the rest of a partly written one from memory.
  Mass mass[4];
};

// A piece of more steps goes in segments, whose outputs are added with rounding.
constexpr int kSegmentSteps = kMostChainedTerms<Query> / kStepKeys;

// The outputs of a piece's earlier segments as one warp's lanes hold them, and the maxima that they are under.
struct SegmentSums {
  Vector<float, 4> output[kHeadDim / 8][32];
  Vector<float, 2> maxima[32];
};

using Cache = Rows<const Cached, 3>;
struct PieceRows;

struct Problem : Batch {
  Rows<const Query, 2> q;
  Cache k_cache, v_cache;
  Mask tree_mask;

  Rows<Query, 2> out;
  PartialRow* partials;
  PieceRows* merge_tasks;
  SegmentSums* segment_sums;  // One for each consumer warp of the grid.

  int most_queries;  // Longer requests are left to the prefill kernel.
  int log_heads_per_step, log_team_blocks;
  int piece_stride;     // Rows of `partials` from a piece of an item to the next.
  bool narrow_copies;   // Some row of an FP8 cache is aligned to 8 bytes only.
  bool adjacent_heads;  // Whether a key's heads lie side by side, in both caches.
};

struct RowPlace {
  int token, head;
};

// The output rows that a piece of an item adds to (schedule.cuh), and where its partial results go.
struct alignas(32) PieceRows {
  int first_token;  // The request's rows run through the GQA group's heads, and then through its tokens.
  int first_row, rows_per_head;
  int first_kv_head, log_heads;
  int ordinal, pieces;  // Which of its item's pieces this is, and how many the item has.
  int first_partial;

  __device__ int size() const { return rows_per_head << log_heads; }

  // The KV head runs fastest in `index`.
  __device__ RowPlace place(const Problem& p, int index) const {
    const int row = index >> log_heads, kv_head = first_kv_head + index - (row << log_heads);
    const auto [query, head_in_group] = p.group.divide(first_row + row);
    return {first_token + query, kv_head * p.group.value + head_in_group};
  }

  // A team has two slots: one for a piece that continues an item, then one for a piece that starts an item.
  // With `batch_invariant`, each request has slots of its own instead.
  __device__ PartialRow& partial(const Problem& p, int piece, int index) const {
    const int to_first_slot = p.batch_invariant ? 0 : p.piece_stride >> 1;
    return p.partials[static_cast<uint32_t>(first_partial + index + max(piece * p.piece_stride - to_first_slot, 0))];
  }
};

}  // namespace neve::paged

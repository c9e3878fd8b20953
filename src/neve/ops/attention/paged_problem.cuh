// The constants and arguments that paged attention's two kernels share.
#pragma once

#include <neve/integer.cuh>
#include <neve/view.cuh>

namespace neve::paged {

using Query = DTYPE;
using Cached = CACHE_DTYPE;
constexpr int kHeadDim = HEAD_DIM;
constexpr bool kFp8 = sizeof(Cached) == 1;

// A tile is what one warp multiplies at a time; a step is one tile for each consumer warp.
constexpr int kTileRows = 16;
constexpr int kTileKeys = kFp8 || kHeadDim == 64 ? 32 : 16;
#ifdef X_WARPS
constexpr int kConsumers = X_WARPS;
#else
constexpr int kConsumers = NEVE_HOPPER || kHeadDim <= 128 ? 4 : 2;
#endif
constexpr int kStepKeys = kConsumers * kTileKeys;

// With `batch_invariant`, only requests of so few queries are split, into at most so many pieces.
// plan.py sizes the scratch by the same two numbers.
constexpr int kInvariantSplitQueries = 8;
constexpr int kInvariantPieces = 16;

// A row of partial results is the unnormalised output, then a 32-byte sector with the softmax's maximum and sum.
constexpr int kPartialTail = 8;

// Where the partial results of one output row lie: at `first`, then from `second` on, `Problem::piece_stride` apart.
// One piece means that the row is already written; none, that no request owns it.
struct alignas(16) RowPieces {
  int count, first, second, unused;
};

struct Problem {
  Rows<const Query, 2> q;
  Rows<const Cached, 3> k_cache, v_cache;
  Indices page_table, kv_lens, q_offsets, page_offsets;
  PerHead sinks, k_scale, v_scale;

  Rows<Query, 2> out;
  float* lse;
  Rows<float, 1> partials;
  RowPieces* row_pieces;

  int requests, tokens, kv_heads, pages, table_width;
  Divisor q_heads, group, page_size;
  int window_left, window_right;
  float scale, softcap;

  int piece_stride;
  int log_heads_per_step;
  bool batch_invariant;
  bool narrow_copies;  // Some row of an FP8 cache is aligned to 8 bytes only.
  int experiment;
};

}  // namespace neve::paged

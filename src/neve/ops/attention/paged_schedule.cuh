// Balances a batch over the blocks, on the device, from its lengths.
//
// An item is a block of one request's query rows, for a few KV heads; a row is a (token, head of the group).
// An item takes a whole number of steps, and every step moves the same bytes. The steps of all items, in order,
// are cut into one equal share per block, and the part of an item in a share is a piece. So a block holds at
// most two pieces of split items, and scratch memory is bounded by the number of blocks.
//
// With `batch_invariant` the cuts inside an item follow from its own request alone, and a piece goes to
// the block in whose share it starts.
#pragma once

#include <neve/reduce.cuh>

#include "paged_problem.cuh"

namespace neve::paged {

// Keys and window sides are clamped to this, so that their sums fit an int.
constexpr int kMaxKeys = (1 << 30) - 1;
constexpr int kMinInvariantSteps = 8;

struct Request {
  int index, first_token, queries, keys, first_page;
  // The consumer warps form a grid of KV heads x row tiles x key ranges.
  int log_heads, log_row_tiles;
  int row_blocks, steps_per_item;

  __device__ int step_keys() const { return kStepKeys >> log_heads; }
  // Even no keys take a step, in which the zeros are written.
  __device__ int steps_over(int count) const { return (max(count - 1, 0) >> (floor_log2(kStepKeys) - log_heads)) + 1; }
  __device__ int items(const Problem& p) const { return (p.kv_heads >> log_heads) * row_blocks; }
  __device__ int64_t steps(const Problem& p) const { return int64_t{items(p)} * steps_per_item; }

  // The keys that a query sees are [first_key, end_key).
  __device__ int first_key(const Problem& p, int query) const {
    return clamp(int64_t{keys - queries + query} - p.window_left, 0, keys);
  }
  __device__ int end_key(const Problem& p, int query) const {
    return clamp(keys - queries + query + 1 + p.window_right, 0, keys);
  }
};

__device__ inline int query_offset(const Problem& p, int index) {
  return p.q_offsets ? clamp(p.q_offsets[index], 0, p.tokens) : index;
}

// `first_token` is the largest offset so far: requests never overlap, whatever the offsets hold.
__device__ inline Request read_request(const Problem& p, int index, int first_token) {
  Request r{index, first_token, max(query_offset(p, index + 1) - first_token, 0)};
  int pages = p.table_width;
  if (p.page_offsets) {
    r.first_page = clamp(p.page_offsets[index], 0, p.table_width);
    pages = clamp(p.page_offsets[index + 1], r.first_page, p.table_width) - r.first_page;
  }
  r.keys = clamp(p.kv_lens[index], 0, clamp(int64_t{pages} * p.page_size.value, 0, kMaxKeys));

  constexpr int kLogConsumers = floor_log2(kConsumers);
  const int rows = r.queries * p.group.value;
  r.log_row_tiles = min(32 - __clz(max(rows - 1, 0) / kTileRows), kLogConsumers);
  r.log_heads = min(p.log_heads_per_step, kLogConsumers - r.log_row_tiles);
  const int block_rows = kTileRows << r.log_row_tiles;
  r.row_blocks = (rows + block_rows - 1) / kTileRows >> r.log_row_tiles;
  const int widest = clamp(int64_t{p.window_left} + p.window_right + block_rows, 0, r.keys - r.first_key(p, 0));
  r.steps_per_item = r.steps_over(widest);
  return r;
}

struct Piece {
  Request request;
  int first_head, first_row, rows;
  int first_key, end_key, steps;
  // Its place among the item's pieces, and how many they are. Only the first piece is sure of the count.
  int ordinal, count;

  __device__ bool whole() const { return ordinal == 0 && count == 1; }
};

// The row of `Problem::partials` that takes one row of the item's piece number `ordinal`, if this block holds it.
__device__ inline int partial_row(const Problem& p, const Piece& piece, int row_in_piece, int query, int head) {
  if (p.batch_invariant) {
    const int token = min(piece.request.first_token, piece.request.index * kInvariantSplitQueries) + query;
    return piece.ordinal * p.piece_stride + token * p.q_heads.value + head;
  }
  // A block has two slots: for the piece that continues an item, and for the one that starts an item.
  return blockIdx.x * p.piece_stride + (piece.ordinal == 0 ? p.piece_stride / 2 : 0) + row_in_piece;
}

__device__ inline RowPieces locate_pieces(const Problem& p, const Piece& first, int partial_row) {
  return {first.count, partial_row, partial_row + (p.batch_invariant ? p.piece_stride : p.piece_stride / 2)};
}

// Where a block's share starts.
struct Share {
  int request, first_token;
  int64_t skipped_steps, steps;
};

template <int kWarps>
struct ScheduleScratch {
  int offsets[kWarps];
  int64_t steps[kWarps];
  Share share;
  int steps_per_share;
};

// Every thread calls it. Also marks the rows that no request owns.
template <int kWarps>
__device__ inline void find_share(const Problem& p, ScheduleScratch<kWarps>& scratch) {
  constexpr int kThreads = kWarps * 32;
  const int per_thread = ceil_div(p.requests, kThreads);
  const int begin = min(static_cast<int>(threadIdx.x) * per_thread, p.requests);
  const int end = min(begin + per_thread, p.requests);

  int first_token = begin;
  if (p.q_offsets) {
    const int owned_begin = query_offset(p, 0);
    int largest = owned_begin;
    for (int index = begin; index < end; ++index) largest = max(largest, query_offset(p, index + 1));
    const Scanned<int> offsets = block_scan(largest, scratch.offsets, Max());
    first_token = max(offsets.before, owned_begin);

    const uint32_t before = owned_begin * p.q_heads.value, owned = offsets.total * p.q_heads.value - before;
    const uint32_t unowned = p.tokens * p.q_heads.value - owned;
    for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < unowned; i += gridDim.x * kThreads) {
      p.row_pieces[i < before ? i : i + owned] = {};
    }
  }

  int64_t own_steps = 0;
  for (int index = begin, token = first_token; index < end; ++index) {
    const Request request = read_request(p, index, token);
    own_steps += request.steps(p);
    token += request.queries;
  }
  if (threadIdx.x == 0) scratch.share = {};
  const Scanned<int64_t> steps = block_scan(own_steps, scratch.steps, Sum());

  const int64_t per_share = ceil_div<uint64_t>(steps.total, gridDim.x), start = per_share * blockIdx.x;
  if (steps.before <= start && start < steps.before + own_steps) {
    scratch.share = {begin, first_token, start - steps.before, min(per_share, steps.total - start)};
    scratch.steps_per_share = clamp(per_share, 1, kMaxKeys);
  }
  __syncthreads();
}

// Walks through a block's pieces. Producers and consumers each walk alone, and meet the same ones.
class Pieces {
 public:
  __device__ Pieces(const Share& share, const int& steps_per_share) : left_(share), steps_per_share_(steps_per_share) {}

  __device__ bool next(const Problem& p, Piece& piece) {
    while (left_.steps > 0) {
      const Request r = read_request(p, left_.request, left_.first_token);
      if (left_.skipped_steps >= r.steps(p)) {
        left_ = {r.index + 1, r.first_token + r.queries, left_.skipped_steps - r.steps(p), left_.steps};
        continue;
      }
      const int item = static_cast<uint64_t>(left_.skipped_steps) / static_cast<uint32_t>(r.steps_per_item);
      const int first_step = left_.skipped_steps - int64_t{item} * r.steps_per_item;
      int steps = r.steps_per_item - first_step;
      bool ours = true;
      if (p.batch_invariant) {
        const int length = r.queries > kInvariantSplitQueries
                               ? r.steps_per_item
                               : max(ceil_div(r.steps_per_item, kInvariantPieces), kMinInvariantSteps);
        piece.ordinal = first_step / length;
        piece.count = ceil_div(r.steps_per_item, length);
        steps = min(steps, (piece.ordinal + 1) * length - first_step);
        ours = first_step == piece.ordinal * length;
      } else {
        const int beyond = clamp(steps - left_.steps, 0, steps);
        piece.ordinal = first_step > 0;
        piece.count = beyond ? 1 + ceil_div<uint32_t>(beyond, steps_per_share_) : 1;
        steps -= beyond;
      }
      left_.skipped_steps += steps;
      left_.steps -= steps;
      if (!ours) continue;
      place(p, r, item, first_step, steps, piece);
      return true;
    }
    return false;
  }

 private:
  __device__ static void place(const Problem& p, const Request& r, int item, int first_step, int steps, Piece& piece) {
    int head_block = item, row_block = 0;
    if (r.row_blocks > 1) {
      // Under a causal mask early rows end early. Taking blocks from either end in turn evens the shares out.
      head_block = item / r.row_blocks;
      const int turn = item % r.row_blocks;
      row_block = turn % 2 ? r.row_blocks - 1 - turn / 2 : turn / 2;
    }
    const int block_rows = kTileRows << r.log_row_tiles;
    piece.request = r;
    piece.first_head = head_block << r.log_heads;
    piece.first_row = row_block * block_rows;
    piece.rows = min(r.queries * p.group.value - piece.first_row, block_rows);
    const int first_query = p.group.divide(piece.first_row).quotient;
    const int last_query = p.group.divide(piece.first_row + piece.rows - 1).quotient;
    piece.first_key = r.first_key(p, first_query) + first_step * r.step_keys();
    const int keys = clamp(r.end_key(p, last_query) - piece.first_key, 0, steps * r.step_keys());
    piece.end_key = piece.first_key + keys;
    piece.steps = r.steps_over(keys);
  }

  Share left_;
  const int& steps_per_share_;
};

}  // namespace neve::paged

// Balances a batch over the blocks, on the device, from its lengths.
//
// An item is a block of one request's query rows, for a few KV heads; a row is a (token, head of the group).
// An item takes a whole number of steps, and every step moves the same bytes. The steps of all items, in order,
// are cut into one equal share per block, and the part of an item in a share is a piece. So a block holds at
// most two pieces of split items, and scratch memory is bounded by the number of blocks.
//
// Blocks form teams of up to four, which take the same share of neighbouring heads. Memory then sees the whole of
// a key asked for at about one time, which is worth up to 4% on an H100.
//
// With `batch_invariant` the cuts inside an item follow from its own request alone, and a piece goes to
// the block in whose share it starts.
#pragma once

#include <neve/ptx/grid.cuh>
#include <neve/ptx/memory.cuh>
#include <neve/reduce.cuh>

#include "problem.cuh"

namespace neve::paged {

constexpr int kMinInvariantSteps = 8;

struct Request : attention::Request {
  int end_token;
  // The consumer warps form a grid of KV heads x row tiles x key ranges.
  int log_heads, log_row_tiles;
  int row_blocks, steps_per_item;

  __device__ int step_keys() const { return kStepKeys >> log_heads; }
  // Even no keys take a step, in which the zeros are written.
  __device__ int steps_over(int count) const { return (max(count - 1, 0) >> (floor_log2(kStepKeys) - log_heads)) + 1; }
  __device__ int items(const Problem& p) const { return (p.kv_heads >> (log_heads + p.log_team_blocks)) * row_blocks; }
  __device__ int64_t steps(const Problem& p) const { return int64_t{items(p)} * steps_per_item; }
};

// `first_token` is the largest offset so far: requests never overlap, whatever the offsets hold.
__device__ inline Request shape_request(const Problem& p, int index, int first_token, Lengths lengths) {
  const int end_token = max(lengths.end_token, first_token);
  const int queries = end_token - first_token <= p.most_queries ? end_token - first_token : 0;
  Request r{{index, first_token, queries, queries ? lengths.keys : 0, lengths.first_page}, end_token};
  constexpr int kLogConsumers = floor_log2(kConsumers);
  const uint32_t rows = r.queries * p.group.value;
  r.log_row_tiles = min((rows > kTileRows) + (rows > 2 * kTileRows), kLogConsumers);
  r.log_heads = min(p.log_heads_per_step, kLogConsumers - r.log_row_tiles);
  const uint32_t block_rows = kTileRows << r.log_row_tiles;
  // With `batch_invariant` a request without queries still has items, which tell the second kernel to skip it.
  r.row_blocks = max((rows + block_rows - 1) / kTileRows >> r.log_row_tiles, uint32_t{p.batch_invariant});
  r.steps_per_item = r.steps_over(min(block_rows + p.window_left + p.window_right, r.keys - r.first_key(p, 0)));
  return r;
}

__device__ inline Request next_request(const Problem& p, const Request& r) {
  return shape_request(p, r.index + 1, r.end_token, read_lengths(p, r.index + 1));
}

struct Piece {
  PieceRows rows;
  Request request;
  int first_key, end_key;
  int steps;  // 0 after the last piece.

  // With one block of rows, no other piece reads these keys.
  __device__ CachePolicy cache_policy() const { return createpolicy(request.row_blocks == 1); }
};

// What is left of a block's share: it starts some steps after the start of a request.
struct Share {
  Request request;
  int steps_per_share;
  int64_t skipped_steps, steps;
};

template <int kWarps>
struct ScheduleScratch {
  int offsets[kWarps];
  int64_t steps[kWarps];
  Share share;
  OwnedTokens owned;
};

// A thread's part in finding the share: a run of requests, and what it read of the first of them.
template <int kThreads>
struct Survey {
  int begin, end, first_owned_token;
  Lengths first{};

  __device__ explicit Survey(const Problem& p) {
    const int per_thread = ceil_div<uint32_t>(p.requests, kThreads);
    begin = min(static_cast<int>(threadIdx.x) * per_thread, p.requests);
    end = min(begin + per_thread, p.requests);
    first_owned_token = query_offset(p, 0);
    if (begin < end) first = read_lengths(p, begin);
  }

  bool operator==(const Survey&) const = default;
};

// Every thread of the block calls it.
template <int kWarps>
__device__ inline Share find_share(const Problem& p, const Survey<kWarps * 32>& survey,
                                   ScheduleScratch<kWarps>& scratch) {
  int first_token = survey.begin;
  if (p.q_offsets) {
    int largest = max(survey.first_owned_token, survey.first.end_token);
#pragma unroll 1
    for (int index = survey.begin + 1; index < survey.end; ++index) largest = max(largest, query_offset(p, index + 1));
    const Scanned<int> offsets = block_scan(largest, scratch.offsets, Max());
    first_token = max(offsets.before, survey.first_owned_token);
    if (threadIdx.x == 0) scratch.owned = {first_token, offsets.total};
  }

  const Request first = shape_request(p, survey.begin, first_token, survey.first);
  int64_t own_steps = survey.begin < survey.end ? first.steps(p) : 0;
#pragma unroll 1
  for (Request request = first; request.index + 1 < survey.end;) {
    request = next_request(p, request);
    own_steps += request.steps(p);
  }
  const Scanned<int64_t> steps = block_scan(own_steps, scratch.steps, Sum());

  const int64_t per_share = ceil_div<uint64_t>(steps.total, gridDim.x >> p.log_team_blocks);
  const int64_t start = per_share * (blockIdx.x >> p.log_team_blocks);
  if (start >= steps.total) return {};
  if (steps.before <= start && start < steps.before + own_steps) {
    scratch.share = {first, clamp(per_share, 1, kMaxKeys), start - steps.before, min(per_share, steps.total - start)};
  }
  __syncthreads();
  return scratch.share;
}

__device__ inline Piece place_piece(const Problem& p, const Request& r, int item, int first_step, int steps,
                                    int ordinal, int pieces) {
  int head_block = item, row_block = 0;
  if (r.row_blocks > 1) {
    // Under a causal mask early rows end early. Taking blocks from either end in turn evens the shares out.
    head_block = item / r.row_blocks;
    const int turn = item % r.row_blocks;
    row_block = turn % 2 ? r.row_blocks - 1 - turn / 2 : turn / 2;
  }
  const int team = blockIdx.x >> p.log_team_blocks, member = blockIdx.x - (team << p.log_team_blocks);
  const int block_rows = kTileRows << r.log_row_tiles, first_row = row_block * block_rows;
  const int rows = min(r.queries * p.group.value - first_row, block_rows);
  const int first_head = ((head_block << p.log_team_blocks) + member) << r.log_heads;
  const int slot_rows = p.piece_stride >> 1;
  const int first_partial =
      p.batch_invariant ? min(r.first_token, r.index * kInvariantSplitQueries) * p.q_heads.value + first_head * rows
                        : (team - ordinal) * p.piece_stride + slot_rows + member * (slot_rows >> p.log_team_blocks);

  const int first_key = r.first_key(p, p.group.divide(first_row).quotient) + first_step * r.step_keys();
  const int last_query = p.group.divide(max(first_row + rows - 1, 0)).quotient;
  const int keys = clamp(r.end_key(p, last_query) - first_key, 0, steps * r.step_keys());
  return {{r.first_token, first_row, rows, first_head, r.log_heads, ordinal, pieces, first_partial},
          r,
          first_key,
          first_key + keys,
          r.steps_over(keys)};
}

// Leaves the second kernel its tasks: one for each block, or with `batch_invariant` for each request and KV head.
__device__ inline void assign_merge(const Problem& p, const Piece& piece, bool first_of_share) {
  const PieceRows& rows = piece.rows;
  if (!p.batch_invariant && first_of_share) {
    p.merge_tasks[blockIdx.x] = rows.ordinal > 0 ? rows : PieceRows{};
  } else if (p.batch_invariant && piece.steps > 0 && rows.first_row == 0 && rows.ordinal == 0) {
    p.merge_tasks[int64_t{piece.request.index} * p.kv_heads + rows.first_kv_head] = rows;
  }
}

// The second kernel reads its tasks before it waits for this one, so it is admitted only once they are visible.
__device__ inline void publish_merge_tasks() {
  __threadfence();
  admit_next_kernel();
}

// Takes the next piece off the share.
__device__ inline Piece take_piece(const Problem& p, Share& share) {
  while (share.steps > 0) {
    const Request& r = share.request;
    if (share.skipped_steps >= r.steps(p)) {
      share.skipped_steps -= r.steps(p);
      share.request = next_request(p, r);
      continue;
    }
    const int item = static_cast<uint64_t>(share.skipped_steps) / static_cast<uint32_t>(r.steps_per_item);
    const uint32_t first_step = share.skipped_steps - int64_t{item} * r.steps_per_item;
    int steps = r.steps_per_item - first_step, ordinal, pieces;
    bool ours = true;
    if (p.batch_invariant) {
      const bool splits = r.queries <= kInvariantSplitQueries && r.row_blocks == 1;
      const uint32_t length = max(ceil_div(r.steps_per_item, splits ? kInvariantPieces : 1), kMinInvariantSteps);
      ordinal = first_step / length;
      pieces = ceil_div<uint32_t>(r.steps_per_item, length);
      steps = min(steps, (ordinal + 1) * length - first_step);
      ours = first_step == ordinal * length;
    } else {
      const int beyond = clamp(steps - share.steps, 0, steps);
      ordinal = ceil_div<uint32_t>(first_step, share.steps_per_share);
      pieces = ordinal + 1 + ceil_div<uint32_t>(beyond, share.steps_per_share);
      steps -= beyond;
    }
    share.skipped_steps += steps;
    share.steps -= steps;
    if (ours) return place_piece(p, r, item, first_step, steps, ordinal, pieces);
  }
  return {};
}

}  // namespace neve::paged

// Attention over a paged KV cache: out = softmax(cap(scale q K^T) + mask) V, for each request of a ragged batch.
//
// Layouts   q and out are [tokens, heads, width]; the caches are [pages, page size, KV heads, width].
// Roofline  Decoding reads each K and V once and does 2 x group flops a byte, so memory bounds it: at the floor
//           an H100's SM has 600 cycles for every 8 KB. The aims are to keep loads in flight on every SM from
//           start to end, and to make them wide; the tensor cores idle most of the time.
// Schedule  A fixed grid; each block finds its equal share of the batch from kv_lens (schedule.cuh).
// Warps     Producers look pages up and fill a ring of stages with cp.async, running ahead across requests
//           (loads.cuh). A stage holds several heads of each key, which lie side by side in a token-major
//           cache. TMA measures the same on rows of 1 KB, but needs large pages and cannot zero a masked row.
//           Consumers each attend to a tile of it (tile.cuh), and merge their results in the last stage.
// Split-KV  An item that spans blocks leaves partial results, which a second kernel merges (combine.cuh).
// Latency   A lone warp runs 100 instructions in 0.2 us, while memory could have delivered 0.6 MB. So with PDL
//           both kernels do all that they can before they wait for the kernel in front of them.
#include <neve/facts.h>
#include <algorithm>
#include <neve/launch.cuh>
#include <neve/pipeline.cuh>
#include <neve/ptx/registers.cuh>

#include "../cluster/kernel.cuh"
#include "combine.cuh"
#include "loads.cuh"

namespace neve::paged {

constexpr int kProducers = kConsumers;
constexpr int kWarps = kConsumers + kProducers;
// On Hopper a block of the second kernel fits on the SM beside this one, whose producers pay for its consumers.
constexpr int kRegisters = tier::kMovesRegisters ? 256 - kCombineRegisters : 255;
constexpr int kConsumerRegisters = kHeadDim <= 128 ? 224 : 256;
constexpr int kProducerRegisters = 2 * kRegisters - kConsumerRegisters;

// On Hopper, over half of an SM's shared memory: launched early, two blocks that fit one SM would often share it
// and leave another idle, which costs 5 to 10%. Six stages of 32 KB measure no better than four.
constexpr int kStageBytes = kStepKeys * kStageRowBytes;
constexpr int kStages =
    tier::kLargeShared ? std::max(3, (128 << 10) / kStageBytes) : (tier::kSharedBytes - 3072) / kStageBytes;
constexpr int kQueuedPieces = 3;
constexpr int kConsumerBarrier = 1;

struct Shared {
  union alignas(128) Stage {
    char rows[kStepKeys][kStageRowBytes];
    float outputs[kConsumers][kTileRows][kHeadDim];
  } stages[kStages];
  bool key_present[kStages][kStepKeys];
  Mass masses[kConsumers][kTileRows];
  Piece pieces[kQueuedPieces];
  RingBarriers<kStages> stage_barriers;
  RingBarriers<kQueuedPieces> piece_barriers;
  ScheduleScratch<kWarps> schedule;
};
static_assert(sizeof(Shared::Stage) == kStageBytes, "the warps' outputs must fit a stage");
static_assert(kStages >= 2, "loads can overlap the products only with two stages");

// Fills the stages of one piece. Calls `on_ring_full` whenever it has filled the ring's last stage.
template <class Callback>
__device__ inline void load_piece(const Problem& p, Shared& shared, Ring<kStages>& ring, const Piece& piece,
                                  int producer, Callback on_ring_full) {
  constexpr int kRounds = kStepKeys / (kProducers * kCopiedRows);
  const int lane = threadIdx.x % 32, log_heads = piece.rows.log_heads, step_keys = piece.request.step_keys();
  const auto first_row = [&](int round) { return (producer * kRounds + round) * kCopiedRows; };
  const auto key_in_step = [&](int round) { return (first_row(round) + lane % kCopiedRows) >> log_heads; };
  const Cache& cache = lane < kCopiedRows ? p.k_cache : p.v_cache;
  const CachePolicy policy = piece.cache_policy();

  // Pages are looked up a step ahead, or each lookup would queue behind the copies before it.
  int pages[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) pages[round] = page_of(p, piece, piece.first_key + key_in_step(round));
#pragma unroll 1
  for (int step = 0; step < piece.steps; ++step) {
    const char* sources[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int key = piece.first_key + step * step_keys + key_in_step(round);
      sources[round] = source_of(p, cache, piece, pages[round], key, lane);
      pages[round] = page_of(p, piece, key + step_keys);
    }
    ring.await_empty();
    const uint32_t stage = shared_address(&shared.stages[ring.stage()]);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (kFp8 && p.narrow_copies) copy_rows<8>(p, stage, first_row(round), log_heads, sources[round], policy);
      else copy_rows<16>(p, stage, first_row(round), log_heads, sources[round], policy);
      shared.key_present[ring.stage()][key_in_step(round)] = sources[round];
    }
    ring.commit_copies();
    if (ring.stage() == 0) on_ring_full();
  }
}

// Every producer warp walks through the share; the first also tells the consumers of each piece.
__device__ inline void produce(const Problem& p, Shared& shared, int producer, Share share, Piece piece) {
  Ring ring(shared.stage_barriers);
  Ring queue(shared.piece_barriers);
  const bool assigns_merges = threadIdx.x == kWarps * 32 - 1;
  bool unpublished = assigns_merges;
  for (bool first = true;; first = false, piece = take_piece(p, share)) {
    if (producer == 0) {
      queue.await_empty();
      if (threadIdx.x % 32 == 0) shared.pieces[queue.stage()] = piece;
      queue.commit();
    }
    if (producer == 1 && !first) prefetch_queries(p, piece);
    if (assigns_merges) assign_merge(p, piece, first);
    if (piece.steps == 0) break;
    // Publishing takes a microsecond, so it waits until there is nothing else to do.
    load_piece(p, shared, ring, piece, producer, [&] {
      if (unpublished && !p.batch_invariant) {
        publish_merge_tasks();
        unpublished = false;
      }
    });
  }
  if (unpublished) publish_merge_tasks();
  cp_async_wait_all();
}

// Spreads the rows that a warp writes at once over the banks.
__device__ inline int output_column(int row, int column) { return column ^ (row % 2 * 16 + row % 4 / 2 * 8); }

// Merges the warps that shared rows, and writes the piece's output or its partial results.
__device__ inline void write_piece(const Problem& p, Shared& shared, int stage, const Piece& piece) {
  constexpr int kRowThreads = 8, kRowColumns = kRowThreads * 4;
  const int first_column = threadIdx.x % kRowThreads * 4;
  const Request& request = piece.request;
  const int head_warps = kConsumers >> request.log_heads;
  const PieceRows rows = piece.rows;
  const bool whole = rows.pieces == 1;
  for (int index = threadIdx.x / kRowThreads; index < rows.size(); index += kConsumers * 32 / kRowThreads) {
    const int row = index >> rows.log_heads, head_in_step = index - (row << rows.log_heads);
    const auto [token, head] = rows.place(p, index);
    const int first_warp = head_in_step * head_warps + row / kTileRows, tile_row = row % kTileRows;
    const int sharers = head_warps >> request.log_row_tiles;
    const auto sharer = [&](int i) { return first_warp + (i << request.log_row_tiles); };

    Mass mass = shared.masses[first_warp][tile_row];
#pragma unroll 1
    for (int i = 1; i < sharers; ++i) mass.merge(shared.masses[sharer(i)][tile_row]);
    const float origin = softmax_origin(mass.maximum);
    const float factor = whole ? Finish(p, head).apply(mass) : 1;
    Vector<float, 4> totals[kHeadDim / kRowColumns] = {};
#pragma unroll 1
    for (int i = 0; i < sharers; ++i) {
      const float weight = factor * ex2(shared.masses[sharer(i)][tile_row].maximum - origin);
      const float* from = shared.stages[stage].outputs[sharer(i)][tile_row] + output_column(tile_row, first_column);
#pragma unroll
      for (int j = 0; j < kHeadDim / kRowColumns; ++j) add_scaled(totals[j], load<4>(from + j * kRowColumns), weight);
    }

    const auto store_row = [&](auto* to) {
#pragma unroll
      for (int j = 0; j < kHeadDim / kRowColumns; ++j) {
        const int column = j * kRowColumns + first_column;
        if (column < p.out.width) store(to + column, totals[j].to<std::remove_pointer_t<decltype(to)>>());
      }
    };
    if (whole) {
      store_row(p.out.row(token, head));
      if (p.lse && first_column == 0) p.lse[token * p.q_heads.value + head] = mass.lse();
    } else {
      PartialRow& partial = rows.partial(p, rows.ordinal, index);
      store_row(partial.columns[0].values);
      if (threadIdx.x % kRowThreads < 4) partial.mass[threadIdx.x % kRowThreads] = mass;
    }
  }
}

// The part of a tree mask for the lane's row `i` of a tile. It is needed so rarely that nothing is kept for it.
__device__ inline uint32_t tree_bits(const Problem& p, const Piece& piece, int row_tile, int i, int key) {
  const int lane_row = threadIdx.x % 32 / 4;
  const int row = min(row_tile * kTileRows + i * 8 + lane_row, piece.rows.rows_per_head - 1);
  const int query = p.group.divide(piece.rows.first_row + row).quotient;
  const Mask::Row mask_row = p.tree_mask.tree_row(piece.request, query);
  if constexpr (kHeadDim <= 192) return p.tree_mask.shown_bits(mask_row, key);
  // The widest heads leave registers for only one key at a time.
  uint32_t shown = ~0u;
#pragma unroll 1
  for (int j = 0; j < kMostTileKeys / 4; ++j) {
    const uint32_t bit = first_own_key() + own_key(j), column = key + bit - mask_row.first_key;
    if (column < mask_row.width && !p.tree_mask.data[mask_row.start + column]) shown &= ~(1u << bit);
  }
  return shown;
}

// Attends to one piece, and leaves each warp's result in the piece's last stage, which it does not release.
__device__ inline void attend_piece(const Problem& p, Shared& shared, Ring<kStages>& ring, const Piece& piece,
                                    int warp) {
  const int lane = threadIdx.x % 32;
  const Request request = piece.request;
  const int row_tiles = 1 << request.log_row_tiles;
  const int head_in_step = (warp << request.log_heads) / kConsumers;
  const int warp_in_head = warp & ((kConsumers >> request.log_heads) - 1);
  const int row_tile = warp_in_head & (row_tiles - 1);
  // Warps that hold different rows of a head all read their joint keys.
  const int first_in_step = (warp_in_head - row_tile) * kWarpKeys, end_in_step = first_in_step + row_tiles * kWarpKeys;
  const int kv_head = piece.rows.first_kv_head + head_in_step;
  const int rows = piece.rows.rows_per_head - row_tile * kTileRows;

  const Query* q_rows[2];
  int first_visible[2], end_visible[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int tile_row = i * 8 + lane / 4;
    const auto [query, head_in_group] = p.group.divide(piece.rows.first_row + row_tile * kTileRows + tile_row);
    const int head = kv_head * p.group.value + head_in_group;
    q_rows[i] = tile_row < rows ? p.q.row(request.first_token + query, head) : nullptr;
    first_visible[i] = request.first_key(p, query);
    end_visible[i] = tile_row < rows ? request.end_key(p, query) : 0;
  }
  WarpAttention attention(q_rows, p.q.width, p.scale * p.k_scale[kv_head]);

  const int end_key = rows > 0 ? piece.end_key : 0;
  for (int step = 0;; ring.release()) {
    ring.await_full();
    const int step_key = piece.first_key + step * request.step_keys();
    const auto attend_tiles = [&]<int kTileKeys>() {
#pragma unroll 1
      for (int key_in_step = first_in_step; key_in_step < end_in_step; key_in_step += kTileKeys) {
        const int key = step_key + key_in_step;
        if (key >= end_key) break;
        const uint32_t present =
            __ballot_sync(kAllLanes, lane < kTileKeys && shared.key_present[ring.stage()][key_in_step + lane]);
        uint32_t visible[2] = {present & range_bits(first_visible[0] - key, end_visible[0] - key),
                               present & range_bits(first_visible[1] - key, end_visible[1] - key)};
        if (p.tree_mask.kind && key + kTileKeys > piece.request.position(0)) {
          visible[0] &= tree_bits(p, piece, row_tile, 0, key);
          visible[1] &= tree_bits(p, piece, row_tile, 1, key);
        }
        const char* first = shared.stages[ring.stage()].rows[(key_in_step << request.log_heads) + head_in_step];
        const KeyTile tile{shared_address(first), uint32_t{kStageRowBytes} << request.log_heads};
        attention.attend<kTileKeys>(tile, visible, p.softcap);
      }
    };
    if (kWarpKeys < kMostTileKeys && row_tiles == 1) attend_tiles.template operator()<16>();
    else attend_tiles.template operator()<kMostTileKeys>();
    if (++step == piece.steps) break;
    if (step % kSegmentSteps == 0) [[unlikely]]
      attention.end_segment(p, step > kSegmentSteps, false);
  }
  if (piece.steps > kSegmentSteps) [[unlikely]]
    attention.end_segment(p, true, true);

  const Masses masses = attention.masses();
  bar_sync<kConsumerBarrier, kConsumers * 32>();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int tile_row = i * 8 + lane / 4;
    if (tile_row >= rows) continue;
    if (lane % 4 == 0) shared.masses[warp][tile_row] = masses[i];
    float* row = shared.stages[ring.stage()].outputs[warp][tile_row];
    attention.visit_output(i, [&](int column, auto values) { store(row + output_column(tile_row, column), values); });
  }
  bar_sync<kConsumerBarrier, kConsumers * 32>();
}

__device__ inline void consume(const Problem& p, Shared& shared, int warp) {
  Ring ring(shared.stage_barriers);
  for (Ring queue(shared.piece_barriers);; queue.release()) {
    queue.await_full();
    const Piece& piece = shared.pieces[queue.stage()];
    if (piece.steps == 0) break;
    attend_piece(p, shared, ring, piece, warp);
    write_piece(p, shared, ring.stage(), piece);
    ring.release();
  }
  if (p.q_offsets) zero_unowned_rows(p, p.out, shared.schedule.owned, kConsumers);
}

__global__ void __maxnreg__(kRegisters) attention_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  shared.stage_barriers.init(kProducers, kConsumers);
  shared.piece_barriers.init(1, kConsumers);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);

  // The first piece is found while the previous kernel runs, and found again only if that kernel changed the
  // lengths. To tell, the threads' surveys must hold all that the piece depends on: one request each.
  bool early = NEVE_ARCH >= 90 && p.requests <= kWarps * 32 && !p.batch_invariant;
  if (!early) await_previous_kernel();
  Survey<kWarps * 32> survey(p);
  Share share;
  Piece piece;
#pragma unroll 1
  for (;; early = false) {
    share = find_share(p, survey, shared.schedule);
    piece = take_piece(p, share);
    if (!early) break;
    prefetch_keys<kWarps>(p, piece);
    if (warp == 0) prefetch_queries(p, piece);
    await_previous_kernel();
    fence_acquire_gpu();
    const auto before = survey;
    survey = Survey<kWarps * 32>(p);
    if (!__syncthreads_or(survey != before)) break;
  }
  if (warp < kConsumers) {
    setmaxnreg_inc<kConsumerRegisters>();
    consume(p, shared, warp);
  } else {
    setmaxnreg_dec<kProducerRegisters>();
    produce(p, shared, warp - kConsumers, share, piece);
  }
}

// Without `partials`, the cluster kernel takes the call.
void paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor q_offsets,
                     Tensor page_offsets, Tensor sinks, Tensor k_scales, Tensor v_scales, Tensor tree_mask, Tensor out,
                     Tensor lse, Tensor partials, Tensor merge_tasks, Tensor segment_sums, double scale, double softcap,
                     double k_scale, double v_scale, int64_t window_left, int64_t window_right, bool batch_invariant,
                     int64_t most_queries, int64_t blocks, int64_t log_heads_per_step, int64_t log_team_blocks) {
  const int cache_alignment = 8 * sizeof(Cached);
  require(k_cache.rows_aligned(cache_alignment) && v_cache.rows_aligned(cache_alignment),
          "k_cache and v_cache: every row must start on a multiple of 8 elements");
  const Batch batch({q, k_cache, page_table, kv_lens, q_offsets, page_offsets, sinks, k_scales, v_scales, lse, scale,
                     softcap, k_scale, v_scale, window_left, window_right, batch_invariant});
  if (!partials) return clustered::launch<Cached>(batch, q, k_cache, v_cache, out);
  Problem p{batch,
            Rows<const Query, 2>(q),
            Cache(k_cache),
            Cache(v_cache),
            Mask(tree_mask, Tensor(nullptr)),
            Rows<Query, 2>(out),
            partials.data<PartialRow>(),
            merge_tasks.data<PieceRows>(),
            segment_sums.data<SegmentSums>()};
  p.most_queries = most_queries;
  p.piece_stride = partials.size(0) / (batch_invariant ? kInvariantPieces : blocks >> log_team_blocks);
  const int64_t rows = q.size(0) * q.size(1),
                split_rows = std::min<int64_t>(q.size(0), p.requests * kInvariantSplitQueries) * q.size(1);
  expect_at_least("the number of partial rows", partials.elements() * 4 / sizeof(PartialRow),
                  batch_invariant ? kInvariantPieces * split_rows : 2 * blocks * std::min<int64_t>(rows, kPieceRows));
  p.log_team_blocks = log_team_blocks;
  p.log_heads_per_step = log_heads_per_step;
  p.narrow_copies = !k_cache.rows_aligned(16) || !v_cache.rows_aligned(16);
  p.adjacent_heads = k_cache.stride(2) == k_cache.size(3) && v_cache.stride(2) == v_cache.size(3);

  const Launcher launcher(q);
  launcher.launch<attention_kernel, sizeof(Shared)>(blocks, kWarps * 32, p);
  if (merge_tasks) launcher.launch<combine_kernel>(merge_tasks.size(0), kCombineThreads, p, Divisor(p.out.width / 8));
}

void list_facts(Facts& facts) {
  facts.add_line({{"piece_rows", kPieceRows},
                  {"invariant_split_queries", kInvariantSplitQueries},
                  {"invariant_pieces", kInvariantPieces},
                  {"partial_row_words", sizeof(PartialRow) / 4},
                  {"segment_words", kConsumers * sizeof(SegmentSums) / 4},
                  {"merge_task_words", sizeof(PieceRows) / 4}});
}

}  // namespace neve::paged

NEVE_EXPORT(paged_attention, neve::paged::paged_attention)
NEVE_EXPORT_FACTS(neve::paged::list_facts)

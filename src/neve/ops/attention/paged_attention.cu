// Attention over a paged KV cache: out = softmax(cap(scale q K^T) + mask) V, for each request of a ragged batch.
//
// Layouts   q and out are [tokens, heads, width]; the caches are [pages, page size, KV heads, width].
// Roofline  Decoding reads each K and V once and does 2 x group flops a byte, so memory bounds it: at the floor
//           an H100's SM has 600 cycles for every 8 KB. The aims are to keep loads in flight on every SM from
//           start to end, and to make them wide; the tensor cores idle most of the time.
// Schedule  A fixed grid; each block finds its equal share of the batch from kv_lens (paged_schedule.cuh).
// Warps     Producers look pages up and fill a ring of stages with cp.async, running ahead across requests.
//           A stage holds several heads of each key, which lie side by side in a token-major cache.
//           Consumers each attend to a tile of it (paged_tile.cuh), and merge their results in the last stage.
// Splits    An item that spans blocks leaves partial results, which a second kernel merges (paged_combine.cuh).
#include <neve/launch.cuh>
#include <neve/pipeline.cuh>

#include "paged_combine.cuh"
#include "paged_schedule.cuh"
#include "paged_tile.cuh"

namespace neve::paged {

constexpr int kProducers = kConsumers / 2;
constexpr int kWarps = kConsumers + kProducers;
constexpr int kStageBytes = kStepKeys * kStageRowBytes;
#ifdef X_WARPS
constexpr int kBlocksPerSm = X_BLOCKS, kStages = X_STAGES, kSharedLimit = 227 << 10;
#else
constexpr int kBlocksPerSm = NEVE_HOPPER && kHeadDim <= 128 ? 2 : 1;
constexpr int kSharedLimit = (NEVE_HOPPER ? 226 / kBlocksPerSm : 99) << 10;
constexpr int kStages = (kSharedLimit - 2048) / kStageBytes;
#endif

struct Shared {
  union alignas(128) Stage {
    char rows[kStepKeys][kStageRowBytes];
    float outputs[kConsumers][kTileRows][kHeadDim];
  } stages[kStages];
  bool key_present[kStages][kStepKeys];
  float2 statistics[kConsumers][kTileRows];
  RingBarriers<kStages> barriers;
  ScheduleScratch<kWarps> schedule;
};
static_assert(sizeof(Shared::Stage) == kStageBytes && kStages >= 2 && sizeof(Shared) <= kSharedLimit);

// Copies 32 rows of a stage. Each lane brings the sources of one row, or nulls for zeros.
template <int kBytes>
__device__ inline void copy_rows(const Problem& p, uint32_t stage, int first_row, int log_heads, const Cached* k_row,
                                 const Cached* v_row) {
  constexpr int kRowLanes = kValueOffset % (8 * kBytes) == 0 ? 8 : 4;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int pass = 0; pass < kRowLanes; ++pass) {
    const int owner = pass * (32 / kRowLanes) + lane / kRowLanes, row = first_row + owner;
    const auto copy = [&](const Cached* own_source, int width, int offset) {
      const auto source =
          reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_source), owner));
#pragma unroll
      for (int base = 0; base < kValueOffset; base += kRowLanes * kBytes) {
        const int byte = base + lane % kRowLanes * kBytes;
        cp_async<kBytes>(stage + row * kStageRowBytes + swizzle(offset + byte, row >> log_heads), source + byte,
                         source && byte < width * sizeof(Cached));
      }
    };
    copy(k_row, p.k_cache.width, 0);
    copy(v_row, p.v_cache.width, kValueOffset);
  }
}

__device__ inline void produce(const Problem& p, Shared& shared, int producer) {
  constexpr int kRounds = kStepKeys / (kProducers * 32);
  const int lane = threadIdx.x % 32;
  Ring ring(shared.barriers);
  Pieces pieces(shared.schedule.share, shared.schedule.steps_per_share);
  for (Piece piece; pieces.next(p, piece);) {
    const Request& request = piece.request;
    const auto first_row = [&](int round) { return (producer * kRounds + round) * 32; };
    const auto key_in_step = [&](int round) { return (first_row(round) + lane) >> request.log_heads; };
    const auto look_up = [&](int key) {
      return key < piece.end_key ? p.page_table.at(request.index, request.first_page + p.page_size.divide(key).quotient)
                                 : -1;
    };
    const int head = piece.first_head + (lane & ((1 << request.log_heads) - 1));

    // Pages are looked up a step ahead, or each lookup would queue behind the copies before it.
    int64_t next_pages[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) next_pages[round] = look_up(piece.first_key + key_in_step(round));
    for (int step = 0, first_key = piece.first_key; step < piece.steps; ++step, first_key += request.step_keys()) {
      int64_t pages[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        pages[round] = next_pages[round];
        next_pages[round] = look_up(first_key + request.step_keys() + key_in_step(round));
      }
      ring.await_empty();
      const uint32_t stage = shared_address(&shared.stages[ring.stage()]);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const bool present = pages[round] >= 0 && pages[round] < p.pages;
        const int page = static_cast<int>(pages[round]);
        const int offset = p.page_size.divide(first_key + key_in_step(round)).remainder;
        const Cached* k_row = present ? p.k_cache.row(page, offset, head) : nullptr;
        const Cached* v_row = present ? p.v_cache.row(page, offset, head) : nullptr;
        if (head == piece.first_head) shared.key_present[ring.stage()][key_in_step(round)] = present;
        if (kFp8 && p.narrow_copies) copy_rows<8>(p, stage, first_row(round), request.log_heads, k_row, v_row);
        else copy_rows<16>(p, stage, first_row(round), request.log_heads, k_row, v_row);
      }
      ring.commit_copies();
    }
  }
  cp_async_wait_all();
}

// Spreads the rows that a warp writes at once over the banks.
__device__ inline int output_column(int row, int column) { return column ^ (row % 2 * 16 + row % 4 / 2 * 8); }

// Merges the warps that shared rows, and writes the piece's output or its partial results.
__device__ inline void write_piece(const Problem& p, Shared& shared, int stage, const Piece& piece) {
  constexpr int kRowThreads = 8;
  const Request& request = piece.request;
  const int head_warps = kConsumers >> request.log_heads;
  for (int index = threadIdx.x / kRowThreads; index < piece.rows << request.log_heads;
       index += kConsumers * 32 / kRowThreads) {
    const int row = index >> request.log_heads, head_in_step = index - (row << request.log_heads);
    const auto [query, head_in_group] = p.group.divide(piece.first_row + row);
    const int token = request.first_token + query;
    const int head = (piece.first_head + head_in_step) * p.group.value + head_in_group;
    const int partial_index = partial_row(p, piece, index, query, head);
    if (piece.ordinal == 0 && threadIdx.x % kRowThreads == 0) {
      p.row_pieces[token * p.q_heads.value + head] = locate_pieces(p, piece, partial_index);
    }
    const int first_warp = head_in_step * head_warps + row / kTileRows, tile_row = row % kTileRows;
#pragma unroll 4
    for (int column = threadIdx.x % kRowThreads * 4; column < p.out.width; column += kRowThreads * 4) {
      const auto from_warp = [&](int warp) -> Partial {
        const float2 statistics = shared.statistics[warp][tile_row];
        const float* values = shared.stages[stage].outputs[warp][tile_row] + output_column(tile_row, column);
        return {load<4>(values), statistics.x, statistics.y};
      };
      Partial merged = from_warp(first_warp);
      for (int other = 1 << request.log_row_tiles; other < head_warps; other += 1 << request.log_row_tiles) {
        merged.merge(from_warp(first_warp + other));
      }
      if (piece.whole()) finish_row(p, token, head, column, merged);
      else store_partial(p, partial_index, column, merged);
    }
  }
}

// The lowest `count` bits, for any count.
__device__ inline uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

__device__ inline void consume(const Problem& p, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32;
  Ring ring(shared.barriers);
  Pieces pieces(shared.schedule.share, shared.schedule.steps_per_share);
  for (Piece piece; pieces.next(p, piece);) {
    const Request& request = piece.request;
    const int row_tiles = 1 << request.log_row_tiles;
    const int head_in_step = (warp << request.log_heads) / kConsumers;
    const int warp_in_head = warp & ((kConsumers >> request.log_heads) - 1);
    const int row_tile = warp_in_head & (row_tiles - 1), first_tile = warp_in_head - row_tile;
    const int kv_head = piece.first_head + head_in_step;

    const Query* q_rows[2];
    int first_visible[2], end_visible[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = row_tile * kTileRows + i * 8 + lane / 4;
      const auto [query, head_in_group] = p.group.divide(piece.first_row + row);
      const bool present = row < piece.rows;
      q_rows[i] = present ? p.q.row(request.first_token + query, kv_head * p.group.value + head_in_group) : nullptr;
      first_visible[i] = request.first_key(p, query);
      end_visible[i] = present ? request.end_key(p, query) : 0;
    }
    WarpAttention attention(q_rows, p.q.width, p.scale * p.k_scale[kv_head]);

    for (int step = 0;; ring.release()) {
      ring.await_full();
      for (int tile = first_tile; tile < first_tile + row_tiles; ++tile) {
        const int key_in_step = tile * kTileKeys, key = piece.first_key + step * request.step_keys() + key_in_step;
        const uint32_t present =
            __ballot_sync(kAllLanes, lane < kTileKeys && shared.key_present[ring.stage()][key_in_step + lane]);
        const uint32_t visible[2] = {present & low_bits(end_visible[0] - key) & ~low_bits(first_visible[0] - key),
                                     present & low_bits(end_visible[1] - key) & ~low_bits(first_visible[1] - key)};
        if (!__any_sync(kAllLanes, visible[0] | visible[1])) continue;
        const char* first = shared.stages[ring.stage()].rows[(key_in_step << request.log_heads) + head_in_step];
        attention.attend({shared_address(first), uint32_t{kStageRowBytes} << request.log_heads}, visible, p.softcap);
      }
      if (++step == piece.steps) break;
    }

    bar_sync<1, kConsumers * 32>();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int tile_row = i * 8 + lane / 4;
      const float2 statistics = attention.statistics(i);
      if (row_tile * kTileRows + tile_row >= piece.rows) continue;
      if (lane % 4 == 0) shared.statistics[warp][tile_row] = statistics;
      float* row = shared.stages[ring.stage()].outputs[warp][tile_row];
      attention.visit_output(i, [&](int column, auto values) { store(row + output_column(tile_row, column), values); });
    }
    bar_sync<1, kConsumers * 32>();
    write_piece(p, shared, ring.stage(), piece);
    ring.release();
  }
}

// The lengths and the page table are the start of a chain of dependent loads. A prefetch cannot go stale,
// so they may be brought to L2 while the previous kernel runs.
__device__ inline void prefetch_indices(const Problem& p) {
  constexpr int kSpacing = 8;
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) * kSpacing;
  if (first < p.requests) {
    prefetch_l2(p.kv_lens.address(0, first));
    if (p.q_offsets) prefetch_l2(p.q_offsets.address(0, first));
    if (p.page_offsets) prefetch_l2(p.page_offsets.address(0, first));
  }
  if (!p.page_table || p.experiment & 1) return;
  const int row = first / p.table_width;
  if (row < (p.page_offsets ? 1 : p.requests)) prefetch_l2(p.page_table.address(row, first % p.table_width));
}

__global__ void __launch_bounds__(kWarps * 32, kBlocksPerSm) attention_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  shared.barriers.init(kProducers, kConsumers);
  if (!(p.experiment & 2)) prefetch_indices(p);
  await_previous_kernel();
  if (!(p.experiment & 4)) admit_next_kernel();
  find_share(p, shared.schedule);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp < kConsumers) consume(p, shared, warp);
  else produce(p, shared, warp - kConsumers);
}

void paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor q_offsets,
                     Tensor page_offsets, Tensor sinks, Tensor k_scales, Tensor v_scales, Tensor out, Tensor lse,
                     Tensor partials, Tensor row_pieces, double scale, double softcap, double k_scale, double v_scale,
                     int64_t window_left, int64_t window_right, bool batch_invariant, int64_t blocks,
                     int64_t log_heads_per_step, int64_t log_combine_ways, int64_t experiment) {
  const int cache_alignment = 8 * sizeof(Cached);
  require(k_cache.rows_aligned(cache_alignment) && v_cache.rows_aligned(cache_alignment),
          "k_cache and v_cache: every row must start on a multiple of 8 elements");
  Problem p{};
  p.q = Rows<const Query, 2>(q);
  p.k_cache = Rows<const Cached, 3>(k_cache);
  p.v_cache = Rows<const Cached, 3>(v_cache);
  p.page_table = Indices(page_table);
  p.kv_lens = Indices(kv_lens);
  p.q_offsets = Indices(q_offsets);
  p.page_offsets = Indices(page_offsets);
  p.sinks = PerHead(sinks, -kInfinity);
  p.k_scale = PerHead(k_scales, k_scale);
  p.v_scale = PerHead(v_scales, v_scale);
  p.out = Rows<Query, 2>(out);
  p.lse = lse ? lse.data<float>() : nullptr;
  p.partials = Rows<float, 1>(partials);
  p.row_pieces = row_pieces.data<RowPieces>();
  p.requests = kv_lens.size(0);
  p.tokens = q.size(0);
  p.kv_heads = k_cache.size(2);
  p.pages = k_cache.size(0);
  p.table_width = page_table.size(page_table.rank() - 1);
  p.q_heads = Divisor(q.size(1));
  p.group = Divisor(q.size(1) / p.kv_heads);
  p.page_size = Divisor(k_cache.size(1));
  p.window_left = clamp(window_left, 0, kMaxKeys);
  p.window_right = clamp(window_right, 0, kMaxKeys);
  p.scale = softcap != 0 ? scale / softcap : scale;
  p.softcap = softcap;
  p.piece_stride = partials.size(0) / (batch_invariant ? kInvariantPieces : blocks);
  p.log_heads_per_step = log_heads_per_step;
  p.batch_invariant = batch_invariant;
  p.narrow_copies = !k_cache.rows_aligned(16) || !v_cache.rows_aligned(16);
  p.experiment = experiment;

  const Launcher launcher(q);
  launcher.launch<attention_kernel, sizeof(Shared)>(blocks, kWarps * 32, p);
  if (experiment & 8) return;
  const Divisor warps_per_row(ceil_div(p.out.width, 128 >> log_combine_ways));
  const int64_t threads = int64_t{p.tokens} * p.q_heads.value * warps_per_row.value * 32;
  launcher.launch<combine_kernel>(ceil_div<int64_t>(threads, kCombineThreads), kCombineThreads, p,
                                  static_cast<int>(log_combine_ways), warps_per_row);
}

}  // namespace neve::paged

NEVE_EXPORT(paged_attention, neve::paged::paged_attention)

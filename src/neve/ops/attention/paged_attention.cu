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

constexpr int kProducers = kConsumers;
constexpr int kWarps = kConsumers + kProducers;
constexpr int kStageBytes = kStepKeys * kStageRowBytes;
#ifdef X_WARPS
constexpr int kBlocksPerSm = X_BLOCKS, kStages = X_STAGES, kSharedLimit = 227 << 10;
#else
constexpr int kBlocksPerSm = 1;
constexpr int kSharedLimit = (NEVE_HOPPER ? 227 : 99) << 10;
constexpr int kStages = NEVE_HOPPER ? ceil_div(128 << 10, kStageBytes) : (96 << 10) / kStageBytes;
#endif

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
static_assert(sizeof(Shared::Stage) == kStageBytes && kStages >= 2 && sizeof(Shared) <= kSharedLimit);

// A producer warp copies 16 rows of a stage in a round. Half of its lanes find a row's K, and half its V.
constexpr int kRounds = kStepKeys / (kProducers * 16);

class RowFinder {
 public:
  __device__ RowFinder(const Problem& p, const Piece& piece, int producer)
      : p_(p), piece_(piece), first_row_(producer * kRounds * 16) {}

  __device__ int first_row(int round) const { return first_row_ + round * 16; }
  __device__ int key_in_step(int round) const { return (first_row(round) + threadIdx.x % 16) >> piece_.request.log_heads; }

  // -1 past the end of the piece.
  __device__ int page(int step, int round) const {
    const Request& request = piece_.request;
    if (key(step, round) >= piece_.end_key) return -1;
    return p_.page_table.at(request.index, request.first_page + p_.page_size.divide(key(step, round)).quotient);
  }

  // Null for a page out of range.
  __device__ const char* source(int page, int step, int round) const {
    const int head = piece_.rows.first_kv_head + (threadIdx.x & ((1 << piece_.request.log_heads) - 1));
    const Cached* row = cache().row(page, p_.page_size.divide(key(step, round)).remainder, head);
    return static_cast<uint32_t>(page) < p_.pages ? reinterpret_cast<const char*>(row) : nullptr;
  }

  __device__ const Rows<const Cached, 3>& cache() const { return threadIdx.x % 32 < 16 ? p_.k_cache : p_.v_cache; }

 private:
  __device__ int key(int step, int round) const {
    return piece_.first_key + step * piece_.request.step_keys() + key_in_step(round);
  }

  const Problem& p_;
  const Piece& piece_;
  int first_row_;
};

template <int kBytes>
__device__ inline void copy_rows(const Problem& p, uint32_t stage, int first_row, int log_heads, const char* own_source, uint64_t policy) {
  constexpr int kRowLanes = kValueOffset % (8 * kBytes) == 0 ? 8 : 4;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int first_owner = 0; first_owner < 32; first_owner += 32 / kRowLanes) {
    const bool values = first_owner >= 16;
    const int owner = first_owner + lane / kRowLanes, row = first_row + owner % 16;
    const int row_bytes = (values ? p.v_cache : p.k_cache).width * sizeof(Cached);
    const auto source = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_source), owner));
#pragma unroll
    for (int base = 0; base < kValueOffset; base += kRowLanes * kBytes) {
      const int byte = base + lane % kRowLanes * kBytes;
      cp_async<kBytes>(stage + row * kStageRowBytes + swizzle(values * kValueOffset + byte, row >> log_heads),
                       source + byte, source && byte < row_bytes, policy);
    }
  }
}

// Tells the consumers of the piece, and asks L2 for its queries.
__device__ inline void announce(const Problem& p, Shared& shared, Ring<kQueuedPieces>& queue, const Piece& piece) {
  const int lane = threadIdx.x % 32;
  queue.await_empty();
  if (lane == 0) shared.pieces[queue.stage()] = piece;
  queue.commit();
  if (lane >= piece.rows.size()) return;
  const auto [token, head] = piece.rows.place(p, lane);
#pragma unroll
  for (int column = 0; column < kHeadDim; column += kLineBytes / sizeof(Query)) {
    if (column < p.q.width) prefetch_l2(p.q.row(token, head) + column);
  }
}

__device__ inline void produce(const Problem& p, Shared& shared, int producer, Share share, Piece piece) {
  Ring ring(shared.stage_barriers);
  Ring queue(shared.piece_barriers);
  bool first = true;
  for (;; piece = take_piece(p, share), first = false) {
    if (first) { STAMP(4) }
    const RowFinder finder(p, piece, producer);
    const uint64_t policy = createpolicy_evict_first();
    // Pages are looked up a step ahead, or each lookup would queue behind the copies before it.
    int pages[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) pages[round] = finder.page(0, round);
    if (producer == 0) announce(p, shared, queue, piece);
    if (piece.steps == 0) break;

    for (int step = 0; step < piece.steps; ++step) {
      const char* sources[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        sources[round] = finder.source(pages[round], step, round);
        pages[round] = finder.page(step + 1, round);
      }
      if (!p.batch_invariant && (step > 4 || !first) && share.steps + piece.steps - step <= (p.experiment >> 8 & 15)) admit_next_kernel();
      ring.await_empty();
      const uint32_t stage = shared_address(&shared.stages[ring.stage()]);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int first_row = finder.first_row(round), log_heads = piece.request.log_heads;
        if (kFp8 && p.narrow_copies) copy_rows<8>(p, stage, first_row, log_heads, sources[round], policy);
        else copy_rows<16>(p, stage, first_row, log_heads, sources[round], policy);
        shared.key_present[ring.stage()][finder.key_in_step(round)] = sources[round];
      }
      ring.commit_copies();
      if (first && step == 0) { STAMP(5) }
    }
  }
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

__device__ inline void zero_unowned_rows(const Problem& p, int first_owned_token, int end_owned_token) {
  const int before = first_owned_token * p.q_heads.value, owned = end_owned_token * p.q_heads.value - before;
  const int unowned = p.tokens * p.q_heads.value - owned, column = threadIdx.x % 32 * 8;
  for (int i = blockIdx.x * kConsumers + threadIdx.x / 32; i < unowned; i += gridDim.x * kConsumers) {
    const int row = i < before ? i : i + owned;
    const auto [token, head] = p.q_heads.divide(row);
    if (column < p.out.width) store(p.out.row(token, head) + column, Vector<Query, 8>{});
    if (p.lse && column == 0) p.lse[row] = -kInfinity;
  }
}

// The lowest `count` bits, for any count.
__device__ inline uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

__device__ inline void consume(const Problem& p, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32;
  Ring ring(shared.stage_barriers);
  Ring queue(shared.piece_barriers);
  bool first = true;
  for (bool first_of_share = true;; first_of_share = false, queue.release()) {
    queue.await_full();
    const Piece& piece = shared.pieces[queue.stage()];
    if (threadIdx.x == 0) assign_merge(p, piece, first_of_share);
    if (piece.steps == 0) break;
    const Request request = piece.request;
    const int row_tiles = 1 << request.log_row_tiles;
    const int head_in_step = (warp << request.log_heads) / kConsumers;
    const int warp_in_head = warp & ((kConsumers >> request.log_heads) - 1);
    const int row_tile = warp_in_head & (row_tiles - 1), first_tile = warp_in_head - row_tile;
    const int kv_head = piece.rows.first_kv_head + head_in_step;

    const Query* q_rows[2];
    int first_visible[2], end_visible[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = row_tile * kTileRows + i * 8 + lane / 4;
      const auto [query, head_in_group] = p.group.divide(piece.rows.first_row + row);
      const bool present = row < piece.rows.rows_per_head;
      q_rows[i] = present ? p.q.row(request.first_token + query, kv_head * p.group.value + head_in_group) : nullptr;
      first_visible[i] = request.first_key(p, query);
      end_visible[i] = present ? request.end_key(p, query) : 0;
    }
    WarpAttention attention(q_rows, p.q.width, p.scale * p.k_scale[kv_head]);

    for (int step = 0;; ring.release()) {
      ring.await_full();
      if (first) { STAMP(6) first = false; }
      if (step == piece.steps - 1) { STAMP(7) }
      for (int tile = first_tile; tile < first_tile + row_tiles; ++tile) {
        const int key_in_step = tile * kTileKeys, key = piece.first_key + step * request.step_keys() + key_in_step;
        const uint32_t present =
            __ballot_sync(kAllLanes, lane < kTileKeys && shared.key_present[ring.stage()][key_in_step + lane]);
        const uint32_t visible[2] = {present & low_bits(end_visible[0] - key) & ~low_bits(first_visible[0] - key),
                                     present & low_bits(end_visible[1] - key) & ~low_bits(first_visible[1] - key)};
        if (!__any_sync(kAllLanes, visible[0] | visible[1]) || p.experiment & 8192) continue;
        const char* first = shared.stages[ring.stage()].rows[(key_in_step << request.log_heads) + head_in_step];
        attention.attend({shared_address(first), uint32_t{kStageRowBytes} << request.log_heads}, visible, p.softcap);
      }
      if (++step == piece.steps) break;
    }

    STAMP(8)
    bar_sync<kConsumerBarrier, kConsumers * 32>();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int tile_row = i * 8 + lane / 4;
      const Mass mass = attention.mass(i);
      if (row_tile * kTileRows + tile_row >= piece.rows.rows_per_head) continue;
      if (lane % 4 == 0) shared.masses[warp][tile_row] = mass;
      float* row = shared.stages[ring.stage()].outputs[warp][tile_row];
      attention.visit_output(i, [&](int column, auto values) { store(row + output_column(tile_row, column), values); });
    }
    bar_sync<kConsumerBarrier, kConsumers * 32>();
    write_piece(p, shared, ring.stage(), piece);
    STAMP(9)
    ring.release();
  }
  if (p.q_offsets) zero_unowned_rows(p, shared.schedule.first_owned_token, shared.schedule.end_owned_token);
}

// Asks L2 for the piece's first rows. Unlike a copy, that cannot go stale.
__device__ inline void prefetch_piece(const Problem& p, const Piece& piece, int producer) {
  const RowFinder finder(p, piece, producer);
  constexpr int kSteps = 4 / kRounds;
  int pages[kSteps][kRounds];
#pragma unroll
  for (int i = 0; i < kSteps * kRounds; ++i) pages[i / kRounds][i % kRounds] = i / kRounds < (p.experiment & 15) ? finder.page(i / kRounds, i % kRounds) : -1;
#pragma unroll
  for (int i = 0; i < kSteps * kRounds; ++i) {
    const char* source = finder.source(pages[i / kRounds][i % kRounds], i / kRounds, i % kRounds);
#pragma unroll
    for (int byte = 0; byte < kValueOffset; byte += kLineBytes) {
      if (source && byte < finder.cache().width * sizeof(Cached)) prefetch_l2(source + byte);
    }
  }
  STAMP(10)
}

#ifdef X_REGS
__global__ void __maxnreg__(X_REGS) attention_kernel(const __grid_constant__ Problem p) {
#else
__global__ void __launch_bounds__(kWarps * 32, kBlocksPerSm) attention_kernel(const __grid_constant__ Problem p) {
#endif
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  STAMP(0)
#ifdef X_STAMPS
  if (p.stamps && threadIdx.x == 0) { unsigned id; asm("mov.u32 %0, %smid;" : "=r"(id)); p.stamps[blockIdx.x * 16 + 15] = id; }
#endif
  shared.stage_barriers.init(kProducers, kConsumers);
  shared.piece_barriers.init(1, kConsumers);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), producer = warp - kConsumers;

  // Finding the first piece takes as long as reading 5 MB, so it is done while the previous kernel runs. Only if
  // that kernel changed the lengths is it done again. One survey must hold all that the piece depends on.
  bool early = NEVE_ARCH >= 90 && p.requests <= kWarps * 32 && !p.batch_invariant && !(p.experiment & 4096);
  if (!early) { await_previous_kernel(); STAMP(2) }
  Survey<kWarps * 32> survey(p);
  Share share;
  Piece piece;
#pragma unroll 1
  for (;; early = false) {
    share = find_share(p, survey, shared.schedule);
    STAMP(3)
    if (producer >= 0) piece = take_piece(p, share);
    if (!early) break;
    if (producer >= 0) prefetch_piece(p, piece, producer);
    await_previous_kernel();
    fence_acquire_gpu();
    if (warp == 0) { STAMP(2) }
    const Survey<kWarps * 32> before = survey;
    survey = Survey<kWarps * 32>(p);
    if (!__syncthreads_or(survey != before)) break;
  }
  if (producer >= 0) produce(p, shared, producer, share, piece);
  else consume(p, shared, warp);
}

void paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor q_offsets,
                     Tensor page_offsets, Tensor sinks, Tensor k_scales, Tensor v_scales, Tensor out, Tensor lse,
                     Tensor partials, Tensor merge_tasks, double scale, double softcap, double k_scale, double v_scale,
                     int64_t window_left, int64_t window_right, bool batch_invariant, int64_t blocks,
                     int64_t log_heads_per_step, int64_t experiment, Tensor stamps) {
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
  p.partials = partials.data<PartialRow>();
  p.merge_tasks = merge_tasks.data<PieceRows>();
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
  p.stamps = stamps.data<unsigned long long>();
  p.table_keys = clamp(int64_t{p.table_width} * p.page_size.value, 0, kMaxKeys);

  const Launcher launcher(q);
  launcher.launch<attention_kernel, sizeof(Shared)>(blocks, kWarps * 32, p);
  if (experiment & 128) return;
  if (merge_tasks) launcher.launch<combine_kernel>(merge_tasks.size(0), kCombineThreads, p, Divisor(p.out.width / 8));
}

}  // namespace neve::paged

NEVE_EXPORT(paged_attention, neve::paged::paged_attention)

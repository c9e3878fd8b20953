// Finds a piece's rows in the paged cache, and brings them to shared memory or to L2.
#pragma once

#include <neve/ptx/memory.cuh>

#include "schedule.cuh"
#include "tile.cuh"

namespace neve::paged {

// -1 past the end of the piece.
__device__ inline int page_of(const Problem& p, const Piece& piece, int key) {
  return key < piece.end_key ? piece.request.page(p, key) : -1;
}

// Null for a page out of range. The rows of a step run through its heads, then through its keys.
__device__ inline const char* source_of(const Problem& p, const Cache& cache, const Piece& piece, int page, int key,
                                        int row) {
  const int head = piece.rows.first_kv_head + (row & ((1 << piece.rows.log_heads) - 1));
  const Cached* source = cache.row(page, p.page_size.divide(key).remainder, head);
  return static_cast<uint32_t>(page) < p.pages ? reinterpret_cast<const char*>(source) : nullptr;
}

constexpr int kCopiedRows = 16;

// A warp copies 16 rows of a stage. Lane i brings the source of row i's K, and lane 16 + i that of its V.
// A null source gives zeros, as do the columns past the cache's width.
template <int kBytes>
__device__ inline void copy_rows(const Problem& p, uint32_t stage, int first_row, int log_heads, const char* own_source,
                                 CachePolicy policy) {
  constexpr int kRowLanes = kValueOffset % (8 * kBytes) == 0 ? 8 : 4;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int first_owner = 0; first_owner < 32; first_owner += 32 / kRowLanes) {
    const bool values = first_owner >= kCopiedRows;
    const int owner = first_owner + lane / kRowLanes, row = first_row + owner % kCopiedRows;
    const int row_bytes = (values ? p.v_cache : p.k_cache).width * sizeof(Cached);
    const auto source =
        reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_source), owner));
#pragma unroll
    for (int base = 0; base < kValueOffset; base += kRowLanes * kBytes) {
      const int byte = base + lane % kRowLanes * kBytes;
      // Swizzled last, as cp_async requires; rows are aligned, so the result is the same.
      const uint32_t to = swizzle(stage + row * kStageRowBytes + values * kValueOffset + byte, row >> log_heads);
      cp_async<kBytes>(to, source + byte, source && byte < row_bytes, policy);
    }
  }
}

// One warp calls it.
__device__ inline void prefetch_queries(const Problem& p, const Piece& piece) {
  if (threadIdx.x % 32 >= piece.rows.size()) return;
  const auto [token, head] = piece.rows.place(p, threadIdx.x % 32);
#pragma unroll
  for (int column = 0; column < kHeadDim; column += kLineBytes / sizeof(Query)) {
    if (column < p.q.width) prefetch_l2(p.q.row(token, head) + column);
  }
}

// Asks L2 for the piece's first keys and values, a run of adjacent rows for each thread of the block.
// Unlike a copy, that cannot go stale.
template <int kWarps>
__device__ inline void prefetch_keys(const Problem& p, const Piece& piece) {
  // On an H100, 2 to 4 steps save 2 to 4 us a call, and 8 delay the copies themselves.
  constexpr int kMostSteps = 4;
  // A warp issues its lanes' requests one by one, so each takes some of the earliest.
  const int run = threadIdx.x % 32 / 2 * kWarps + threadIdx.x / 32;
  const int log_run_rows = p.adjacent_heads ? piece.rows.log_heads : 0, row = run << log_run_rows;
  if (row >= kMostSteps * kStepKeys || p.narrow_copies) return;
  const Cache& cache = threadIdx.x % 2 ? p.v_cache : p.k_cache;
  const int key = piece.first_key + (row >> piece.rows.log_heads);
  if (const char* source = source_of(p, cache, piece, page_of(p, piece, key), key, row)) {
    cp_async_bulk_prefetch_l2(source, cache.width * sizeof(Cached) << log_run_rows, createpolicy(true));
  }
}

}  // namespace neve::paged

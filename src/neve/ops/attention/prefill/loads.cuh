// Finds an item's queries, keys and values, and starts their way to shared memory.
//
// Each producer warp takes some adjacent keys of a step. If all are present, and TMA can load them, a box goes out for
// each page. Otherwise the warp gathers the rows with cp.async, which takes any page size and writes zeros for an
// absent key: its weight will be 0, but 0 x NaN is NaN.
#pragma once

#include "conversions.cuh"

namespace neve::prefill {

// The lane's key of a step.
struct KeyPlace {
  int key, page;  // An absent key has a negative page.

  __device__ int row(const Problem& p, const Item& item) const {
    return p.layout == Layout::kPaged ? p.page_size.divide(key).remainder : item.request.first_page + key;
  }

  template <class T>
  __device__ T* in(const Rows<T, 3>& cache, const Problem& p, const Item& item) const {
    return page < 0 ? nullptr : cache.row(page, row(p, item), item.kv_head);
  }
};

// `entry` counts the item's keys. It is the key's position, unless the keys are chosen.
__device__ inline KeyPlace find_key(const Problem& p, const Item& item, int entry) {
  const Request& r = item.request;
  int key = entry;
  if (const Indices& positions = p.chosen.positions) {
    key = entry < r.keys ? positions.at(r.first_token, entry) : -1;
    const int later = clamp(entry - kKeys, 0, r.keys - 1);
    prefetch_l1(positions.data + r.first_token * positions.row_bytes + later * positions.column_bytes);
  }
  if (key < item.first_position || key >= item.end_position || p.mask.hides_from_all(r, key)) return {key, -1};
  const int page = p.layout == Layout::kPaged ? r.page(p, key) : p.layout == Layout::kDense ? r.index : 0;
  return {key, page < p.pages ? page : -1};
}

// Asks L2 for the lane's share of its key and value.
__device__ inline void prefetch_key(const Problem& p, const Item& item, KeyPlace place) {
  const auto prefetch = [&](const Cache& cache) {
    const char* row = place.in(cache.rows, p, item);
#pragma unroll 1
    for (int byte = producer_lane() / kProducerKeys * kLineBytes; byte < cache.rows.width;
         byte += kKeyLanes * kLineBytes) {
      prefetch_l2(row + byte);
    }
  };
  if (place.page < 0) return;
  prefetch(p.k);
  prefetch(kLatent ? p.k_tail : p.v);
}

// Fills a stage of `ring`. `kNarrow` rows land where they can be widened.
template <bool kNarrow, class Tile, bool kHasTail, int kStages>
__device__ inline void load_boxes(const Problem& p, const Item& item, const Cache& cache, WarpRows<Tile, kHasTail> rows,
                                  KeyPlace place, Ring<kStages>& ring) {
  using Narrow = WarpRows<Tile, kHasTail>::Narrow;
  constexpr int kSlabs = kNarrow ? Narrow::kCount : rows.kBodySlabs;
  const int own_row = place.row(p, item), head = uniform(item.kv_head);
  const CachePolicy policy = item.cache_policy(p);
#pragma unroll 1
  for (int box = 0; box < rows.count; box += p.box_rows) {
    const int row = __shfl_sync(kAllLanes, own_row, box), page = __shfl_sync(kAllLanes, place.page, box);
    if (!elect_sync()) continue;
    const auto load = [&](int slab, const Cache& from, int column) {
      const uint32_t to = rows.tile.address(0, slab * kSlabColumns) + (rows.first + box) * 128;
      cp_async_bulk_tensor(to, from.map, {column, row, head, page}, ring.full_barrier(), policy);
    };
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) load(kNarrow ? Narrow::landing(slab) : slab, cache, slab * kSlabColumns);
    // Without a tail the map is the keys' own, in which this box lies outside and reads as zeros.
    if (kHasTail) load(rows.kBodySlabs, p.k_tail, p.k_tail.rows.width ? 0 : kQkDim);
  }
  ring.commit_bytes(rows.count * (kSlabs + kHasTail) * 128);
}

// Starts the copies of the rows in the cache's format, and commits none.
template <class Tile, bool kHasTail>
__device__ inline void gather_rows(const Problem& p, const Item& item, const Cache& cache,
                                   WarpRows<Tile, kHasTail> rows, KeyPlace place) {
  const char* source = place.in(cache.rows, p, item);
  const int bytes = cache.rows.width;
  if (!kConverts || (!kLatent && p.format == Format::kPlain)) rows.template gather<16>(source, bytes);
  else if (!kLatent && p.format == Format::kNvfp4) rows.template gather<4>(source, bytes);
  else if (!kLatent && p.narrow_copies) rows.template gather_narrow<8>(source, bytes);
  else rows.template gather_narrow<16>(source, bytes);
  if (kHasTail) rows.gather_tail(place.in(p.k_tail.rows, p, item), p.k_tail.rows.width);
}

__device__ inline void load_queries(const Problem& p, const Item& item, QueryTile& tile, Ring<1>& ring, int producer) {
  constexpr int kOwnRows = kRows / kProducers;
  ring.await_empty();
#pragma unroll 1
  for (int first = 0; first < kOwnRows; first += 32) {
    const QueryRows rows{tile, producer * kOwnRows + first, min(kOwnRows - first, 32)};
    const int row = rows.first + rows.lane;
    const auto [query, head] = item.place(p, row);
    const auto source = [&](const auto& from) {
      return row < item.rows ? from.row(item.request.index, item.request.first_token + query, head) : nullptr;
    };
    rows.gather<16>(source(p.q), p.q.width * sizeof(Operand));
    rows.gather_tail(source(p.q_tail), p.q_tail.width * sizeof(Operand));
    if (kConverts && !kLatent && p.rotates) {
      cp_async_wait_all();
      rotate(p, rows, item.request.position(query));
    }
  }
  ring.commit_copies();
}

}  // namespace neve::prefill

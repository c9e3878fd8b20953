// The producer warps: they bring an item's queries, keys and values to shared memory, as 16-bit tiles.
//
// Each warp takes some adjacent keys of a step, a lane for each. If all are present, and TMA can load them, a box
// goes out for each page. Otherwise the warp gathers the rows with cp.async, which takes any page size and writes
// zeros for an absent key: its weight will be 0, but 0 x NaN is NaN. FP8 and FP4 land narrow, and are widened in place.
#pragma once

#include "schedule.cuh"

namespace neve::prefill {

// The rows of a tile that a warp fills. Lane i knows where the i-th comes from.
template <class Tile>
struct WarpRows {
  Tile& tile;
  int first, count;

  // A lane reads for so many of its rows before it writes for any, as shared memory is slow under the products.
  static constexpr int kBatch = kProducerKeys < 16 || Tile::kSlabs > 4 ? 1 : Tile::kSlabs > 2 ? 2 : 4;
  __device__ static int own_row(int i) { return 4 * i + threadIdx.x % 32 / 8; }
  __device__ static int own_column(int slab) { return slab * kSlabColumns + threadIdx.x % 8 * 8; }

  // Eight lanes share a row of a slab. Calls `visit(row, source, column)` for each run of 8 columns of the lane's.
  template <int kFirstSlab = 0, int kEndSlab = Tile::kSlabs, class Source, class Visit>
  __device__ void for_own_chunks(const Source* own_source, Visit visit) const {
#pragma unroll 1
    for (int batch = 0; batch < count; batch += 4 * kBatch) {
      uint64_t sources[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        sources[i] = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_source), batch + own_row(i));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int slab = kFirstSlab; slab < kEndSlab; ++slab) {
          visit(first + batch + own_row(i), reinterpret_cast<const Source*>(sources[i]), own_column(slab));
        }
      }
    }
  }

  // A null source gives zeros, as do the columns from `width`. Narrow values land at the start of their chunk.
  template <int kChunkBytes, int kFirstSlab = 0, int kEndSlab = Tile::kSlabs>
  __device__ void gather(const char* own_source, int width) const {
    for_own_chunks<kFirstSlab, kEndSlab>(own_source, [&](int row, auto source, uint32_t column) {
      const uint32_t in_source = column - kFirstSlab * kSlabColumns;
      const bool wanted = source && in_source < width;
      cp_async<kChunkBytes>(tile.address(row, column), source + in_source / 8 * kChunkBytes, wanted);
    });
  }

  __device__ void gather_with_tail(const void* own_source, int width, const void* own_tail, int tail_width) const {
    gather<16, 0, Tile::kSlabs - kLatent>(static_cast<const char*>(own_source), width);
    if constexpr (kLatent) gather<16, Tile::kSlabs - 1>(static_cast<const char*>(own_tail), tail_width);
  }

  template <class Narrow>
  __device__ void widen_fp8() const {
    const auto as_element = [](uint32_t halves) { return convert_widened_fp8<Element>(halves); };
#pragma unroll 1
    for (int batch = first; batch < first + count; batch += 4 * kBatch) {
      const auto chunk = [&](int i) {
        return &tile.template at<uint4>(batch + own_row(i / Tile::kSlabs), own_column(i % Tile::kSlabs));
      };
      uint2 codes[kBatch * Tile::kSlabs];
#pragma unroll
      for (int i = 0; i < kBatch * Tile::kSlabs; ++i) codes[i] = *reinterpret_cast<const uint2*>(chunk(i));
#pragma unroll
      for (int i = 0; i < kBatch * Tile::kSlabs; ++i) {
        const uint2 low = neve::widen_fp8<Narrow>(codes[i].x), high = neve::widen_fp8<Narrow>(codes[i].y);
        *chunk(i) = {as_element(low.x), as_element(low.y), as_element(high.x), as_element(high.y)};
      }
    }
  }

  // Either 16-bit type holds a code times its scale exactly.
  __device__ void widen_nvfp4(const float8_e4m3fn* own_scales, int width) const {
    for_own_chunks(own_scales, [&](int row, auto scales, int column) {
      const float scale = scales && column < width ? static_cast<float>(scales[column / 16]) : 0;
      const uint32_t codes = tile.template at<uint32_t>(row, column);
      Vector<uint32_t, 4> pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = widen_fp4(codes >> 8 * i);
        pairs[i] = pack<Element>(pair.x * scale, pair.y * scale);
      }
      tile.template at<Vector<uint32_t, 4>>(row, column) = pairs;
    });
  }

  // Turns column i and column i + width / 2 of each row by its position times the i-th angle.
  __device__ void rotate(const Problem& p, int own_position) const {
    __syncwarp();
    const int half = p.q.width / 2;
#pragma unroll 1
    for (int row = 0; row < count; ++row) {
      const int64_t position = __shfl_sync(kAllLanes, own_position, row);
#pragma unroll 1
      for (int column = threadIdx.x % 32; column < half; column += 32) {
        const float angle = static_cast<int32_t>(position * p.work_list->turns[column] >> 32) * (6.2831853f * 0x1p-32f);
        Element& a = tile.template at<Element>(first + row, column);
        Element& b = tile.template at<Element>(first + row, column + half);
        const float x = a, y = b, cos = __cosf(angle), sin = __sinf(angle);
        a = x * cos - y * sin;
        b = y * cos + x * sin;
      }
    }
  }
};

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

__device__ inline KeyPlace find_key(const Problem& p, const Item& item, int key) {
  const Request& r = item.request;
  if (key < r.first_key(p, 0) || key >= r.keys || p.mask.hides_from_all(r, key)) return {key, -1};
  const int page = p.layout == Layout::kPaged ? r.page(p, key) : p.layout == Layout::kDense ? r.index : 0;
  return {key, page < p.pages ? page : -1};
}

template <class Tile>
__device__ inline void load_boxes(const Problem& p, const Item& item, const Cache& cache, WarpRows<Tile> rows,
                                  KeyPlace place, uint64_t& barrier) {
  const int own_row = place.row(p, item), head = uniform(item.kv_head);
  const CachePolicy policy = item.cache_policy(p);
#pragma unroll 1
  for (int box = 0; box < rows.count; box += p.box_rows) {
    const int row = __shfl_sync(kAllLanes, own_row, box), page = __shfl_sync(kAllLanes, place.page, box);
    if (!elect_sync()) continue;
#pragma unroll
    for (int column = 0; column < Tile::kSlabs * kSlabColumns; column += kSlabColumns) {
      const bool tail = kLatent && column == kValueDim;
      cp_async_bulk_tensor(rows.tile.address(0, column) + (rows.first + box) * 128, (tail ? p.k_tail : cache).map,
                           {tail ? 0 : column, row, head, page}, barrier, policy);
    }
  }
}

// Starts to fill the warp's rows of a stage. Returns whether that was all; otherwise `finish_rows` must follow.
template <bool kOfKeys, class Tile, int kStages>
__device__ inline bool start_rows(const Problem& p, const Item& item, WarpRows<Tile> rows, Ring<kStages>& ring,
                                  KeyPlace place, bool by_tma) {
  const Cache& cache = kOfKeys ? p.k : p.v;
  if constexpr (tier::kTma) {
    if (by_tma) {
      load_boxes(p, item, cache, rows, place, ring.full_barrier());
      ring.commit_bytes(rows.count * Tile::kSlabs * 128);
      return true;
    }
  }
  const char* source = place.in(cache.rows, p, item);
  const int width = cache.rows.width;
  if (kLatent || p.format == Format::kPlain) {
    if constexpr (kOfKeys) rows.gather_with_tail(source, width, place.in(p.k_tail.rows, p, item), p.k_tail.rows.width);
    else rows.template gather<16>(source, width);
    if (!p.rotates && !p.box_rows) {
      ring.commit_copies();
      return true;
    }
  } else if (p.format == Format::kNvfp4) {
    rows.template gather<4>(source, width);
  } else {
    rows.template gather<8>(source, width);
  }
  cp_async_commit_group();
  return false;
}

// The keys are finished while the values are still on their way.
template <bool kOfKeys, class Tile, int kStages>
__device__ inline void finish_rows(const Problem& p, const Item& item, WarpRows<Tile> rows, Ring<kStages>& ring,
                                   KeyPlace place) {
  cp_async_wait_group<kOfKeys && !kValuesInKeys>();
  if constexpr (!kLatent) {
    const Cache& cache = kOfKeys ? p.k : p.v;
    if (p.format == Format::kNvfp4) rows.widen_nvfp4(place.in(cache.block_scales, p, item), cache.rows.width);
    else if (p.format == Format::kE4m3) rows.template widen_fp8<float8_e4m3fn>();
    else if (p.format == Format::kE5m2) rows.template widen_fp8<float8_e5m2>();
    if (kOfKeys && p.rotates) rows.rotate(p, place.key);
  }
  if (p.box_rows) fence_proxy_async();
  ring.commit();
}

__device__ inline void load_queries(const Problem& p, const Item& item, QueryTile& tile, Ring<1>& ring, int producer) {
  constexpr int kOwnRows = kRows / kProducers;
  ring.await_empty();
#pragma unroll 1
  for (int first = 0; first < kOwnRows; first += 32) {
    const WarpRows<QueryTile> rows{tile, producer * kOwnRows + first, min(kOwnRows - first, 32)};
    const int row = rows.first + threadIdx.x % 32;
    const auto [query, head] = item.place(p, row);
    const auto source = [&](const auto& from) {
      return row < item.rows ? from.row(item.request.index, item.request.first_token + query, head) : nullptr;
    };
    rows.gather_with_tail(source(p.q), p.q.width, source(p.q_tail), p.q_tail.width);
    if (!kLatent && p.rotates) {
      cp_async_wait_all();
      rows.rotate(p, item.request.position(query));
    }
  }
  ring.commit_copies();
}

// The first producer also finds the items, and queues them for all the warps.
template <class Shared>
__device__ inline void produce(const Problem& p, Shared& shared, int producer) {
  Ring queries(shared.query_barriers);
  Ring keys(shared.key_barriers);
  Ring values(shared.value_barriers);
  Ring queue(shared.item_barriers), dealt(shared.item_barriers);
  Dealer dealer;
  const auto deal = [&] {
    dealt.await_empty();
    dealer.deal(p, shared.items[dealt.stage()], shared.last_slot);
    dealt.commit();
  };
  const int lane = threadIdx.x % 32, first = producer * kProducerKeys;
  const int count = kKeys == kProducers * kProducerKeys ? kProducerKeys : clamp(kKeys - first, 0, kProducerKeys);

  if (producer == 0) {
    prefetch_l1(&p.work_list->bands[clamp(p.bands - 1, 0, lane)]);
    dealer.draw(p);
    deal();
  }
  for (;; queue.release()) {
    queue.await_full();
    const Item& item = shared.items[queue.stage()];
    const int steps = uniform(item.steps);
    if (steps == 0) break;
    KeyPlace place = find_key(p, item, item.top_key + first + lane);
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const uint32_t present = __ballot_sync(kAllLanes, place.page >= 0 || lane >= count);
      const bool by_tma = p.box_rows && present == ~0u;
      keys.await_empty();
      if (lane == 0) shared.presence[keys.stage()].of_producer[producer] = present;
      const auto key_rows = [&] { return WarpRows{shared.keys[keys.stage()], first, count}; };
      const bool committed = start_rows<true>(p, item, key_rows(), keys, place, by_tma);

      // The values' stage is freed half a step after the keys', which leaves time for these.
      if (left == steps) load_queries(p, item, shared.queries, queries, producer);
      if (producer == 0 && left == min(steps, 2)) dealer.draw(p);
      KeyPlace next;
      if (left > 1) next = find_key(p, item, place.key - kKeys);
      else if (producer == 0) deal();

      if constexpr (kValuesInKeys) {
        if (!committed) finish_rows<true>(p, item, key_rows(), keys, place);
      } else {
        values.await_empty();
        const WarpRows value_rows{shared.values[values.stage()], first, count};
        if (!start_rows<false>(p, item, value_rows, values, place, by_tma)) {
          finish_rows<true>(p, item, key_rows(), keys, place);
          finish_rows<false>(p, item, value_rows, values, place);
        }
      }
      place = next;
    }
  }
  cp_async_wait_all();
}

}  // namespace neve::prefill

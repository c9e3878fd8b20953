// Finds an item's queries, keys and values, and starts their way to shared memory.
//
// Each producer warp takes some adjacent keys of a step. If all are present, and TMA can load them, a box goes out for
// each page. Otherwise the warp gathers the rows with cp.async, which takes any page size and writes zeros for an
// absent key: its weight will be 0, but 0 x NaN is NaN.
#pragma once

#include "conversions.cuh"

namespace neve::prefill {

// Where an item's keys are. Shared memory is slow under the products, so this stays in the warp's uniform registers.
struct KeySource {
  int request, first_page, first_row, kv_head;
  CachePolicy policy;  // With one tile of rows, no other item reads these keys.

  __device__ KeySource(const Problem& p, const Item& item)
      : request(uniform(item.request.index)), first_page(uniform(item.request.first_page)),
        first_row(p.layout == Layout::kPaged ? 0 : first_page), kv_head(uniform(item.kv_head)),
        policy{uniform(createpolicy(item.request.queries * p.group.value <= kRows).bits)} {}

  __device__ int row_of(const Problem& p, int key) const { return first_row + p.page_rows.divide(key).remainder; }
};

// The lane's key of a step.
struct KeyPlace {
  int key, page;  // An absent key has a negative page.
};

// An index on its way from memory. Nothing waits for it before `value`, which is negative if it is out of int's range.
struct PendingIndex {
  int low = -1, high = 0;

  __device__ void load(const Indices& from, uint32_t row, uint32_t column, bool wanted) {
    const int* words = reinterpret_cast<const int*>(from.data + row * from.row_bytes + column * from.column_bytes);
    low = wanted ? words[0] : -1;
    high = wanted && from.wide ? words[1] : 0;
  }
  __device__ int value() const { return high ? -1 : low; }
};

// Looks up the lane's page a step ahead, and a chosen key's position two steps ahead.
class KeyFinder {
 public:
  __device__ KeyFinder(const Problem& p, const Item& item, const KeySource& source, int first_in_step)
      : first_entry_(uniform(item.top_key) + first_in_step), first_position_(uniform(item.first_position)),
        end_position_(uniform(item.end_position)), token_(uniform(item.request.first_token)) {
    if constexpr (kSkips) {
      listed_ = p.skipping.list(p, source.request, source.kv_head, item.first_row / kRows) + 1 + item.top_key / kKeys;
      next_step_ = {*listed_};
      take_listed_step(first_in_step);
    }
    if (p.is_sparse()) [[unlikely]]
      load_position(p, first_entry_);
    load_page(p, source);
  }

  // After an item's last step this frees the registers.
  __device__ void forget_loads() {
    key_ = 0;
    position_ = page_ = {};
  }

  // The step's key for the warp's first lane, unless the keys are chosen.
  __device__ int first_key() const { return first_entry_; }
  __device__ KeyPlace place(const Problem& p) const { return {key_, page_.value() < p.pages ? page_.value() : -1}; }

  __device__ void advance(const Problem& p, const KeySource& source) {
    if constexpr (kSkips) take_listed_step(first_entry_ - step_.key());
    else first_entry_ -= kKeys;
    load_page(p, source);
  }

  __device__ ListedStep listed_step() const { return step_; }

 private:
  // The list is read a step ahead. After its first entry that is its count, which is not used.
  __device__ void take_listed_step(int first_in_step) {
    step_ = {uniform(next_step_.bits)};
    next_step_ = {*--listed_};
    first_entry_ = step_.key() + first_in_step;
  }

  __device__ void load_position(const Problem& p, int first_entry) {
    const uint32_t entry = first_entry + threadIdx.x % kProducerKeys;
    position_.load(p.chosen.positions, token_, entry, entry < p.chosen.count);
  }

  __device__ void load_page(const Problem& p, const KeySource& source) {
    key_ = first_entry_ + threadIdx.x % kProducerKeys;
    if (p.is_sparse()) key_ = position_.value();
    const bool is_seen = key_ >= first_position_ && key_ < end_position_;
    if (p.layout == Layout::kPaged) {
      page_.load(p.page_table, source.request, source.first_page + p.page_size.divide(key_).quotient, is_seen);
    } else {
      const bool is_present = is_seen && !(kExtras && p.mask.hides_from_all({source.request}, key_));
      page_ = {!is_present ? -1 : p.layout == Layout::kDense ? source.request : 0};
    }
    if (p.is_sparse()) [[unlikely]]
      load_position(p, first_entry_ - kKeys);
  }

  int first_entry_, first_position_, end_position_, token_;
  int key_;
  PendingIndex position_, page_;
  const int* listed_;
  ListedStep step_, next_step_;
};

// One step of an item, as a warp sees it.
struct Step {
  const KeySource& source;
  KeyPlace place;
  int first_key;
  uint32_t present;
  bool by_tma;

  template <class T>
  __device__ RowSources<T> rows_in(const Problem& p, const Rows<const T, 3>& cache) const {
    return {cache.row(place.page, source.row_of(p, place.key), source.kv_head), present};
  }
};

// Fills a stage of `ring`. `kNarrow` rows land where they can be widened.
template <bool kNarrow, class Rows, int kStages>
__device__ inline void load_boxes(const Problem& p, const Step& step, const Cache& cache, Rows rows,
                                  Ring<kStages>& ring) {
  using Narrow = Rows::Narrow;
  constexpr bool kHasTail = Rows::kHasTail;
  constexpr int kSlabs = kNarrow ? Narrow::kCount : Rows::kBodySlabs, kFirst = Rows::kFirstColumn >> kNarrow;
#pragma unroll 1
  for (int box = 0; box < rows.count; box += p.box_rows) {
    // Unlike a shuffle, a reduction does not queue behind the products' reads of shared memory.
    const int page = redux_max(rows.lane == box ? step.place.page : 0);
    const int row = step.source.row_of(p, step.first_key + box);
    if (!elect_sync()) continue;
    const auto load = [&](int slab, const Cache& from, int column) {
      const uint32_t to = rows.tile.address(0, slab * kSlabColumns) + (rows.first + box) * 128;
      cp_async_bulk_tensor(to, from.map, {column, row, step.source.kv_head, page}, ring.full_barrier(),
                           step.source.policy);
    };
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      load(kNarrow ? Narrow::landing(slab) : slab, cache, kFirst + slab * kSlabColumns);
    }
    // Without a tail the map is the keys' own, in which this box lies outside and reads as zeros.
    if (kHasTail) load(rows.kBodySlabs, p.k_tail, p.k_tail.rows.width ? 0 : kQkDim);
  }
  ring.commit_bytes(rows.count * (kSlabs + kHasTail) * 128);
}

// Starts the copies of the rows in the cache's format, and commits none.
template <class Rows>
__device__ inline void gather_rows(const Problem& p, const Step& step, const Cache& cache, Rows rows) {
  const RowSources<char> source = step.rows_in(p, cache.rows);
  const int bytes = cache.rows.width;
  if (!kConverts || (!kLatent && p.format == Format::kPlain)) rows.template gather<16>(source, bytes);
  else if (!kLatent && p.format == Format::kNvfp4) rows.template gather<4>(source, bytes);
  else if (!kLatent && p.narrow_copies) rows.template gather_narrow<8>(source, bytes);
  else rows.template gather_narrow<16>(source, bytes);
  if (Rows::kHasTail) rows.gather_tail(step.rows_in(p, p.k_tail.rows), p.k_tail.rows.width);
}

__device__ inline void load_queries(const Problem& p, const Item& item, QueryTile& tile, Ring<1>& ring, int producer) {
  constexpr int kOwnRows = kRows / kProducers;
  const int item_rows = uniform(item.rows), end = (producer + 1) * kOwnRows;
  ring.await_empty();
#pragma unroll 1
  for (int first = producer * kOwnRows; first < end; first += 32) {
    const QueryRows rows{tile, first, min(end - first, 32), fresh_thread_index() % 32};
    const auto [query, head] = item.place(p, first + rows.lane);
    const auto source = [&](const auto& from) {
      const Operand* own = from.row(item.request.index, item.request.first_token + query, head);
      return RowSources<char>{reinterpret_cast<const char*>(own), range_bits(0, item_rows - first)};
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

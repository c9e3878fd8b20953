// The prefill kernel's tile sizes, its arguments and its shared memory.
#pragma once

#include <neve/attention/mask.cuh>
#include <neve/attention/tile_products.cuh>
#include <neve/pipeline.cuh>
#include <neve/ptx/registers.cuh>
#include <neve/ptx/tma.cuh>
#include <neve/store_buffer.cuh>
#include <neve/swizzled_tile.cuh>
#include <neve/tier.cuh>

namespace neve::prefill {

using namespace attention;

using Element = DTYPE;
constexpr int kQkDim = QK_DIM, kValueDim = V_DIM;
// In MLA the last slab of a query, and of a key, comes from a tensor of its own.
constexpr bool kLatent = kQkDim == 576;
constexpr bool kValuesInKeys = kLatent && tier::kWgmma;

struct Tiling {
  int rows, keys;  // The query rows and the keys that a step multiplies.
  int key_stages, value_stages;
  int column_parts;  // So many warps share a row, where one cannot hold its output.
  bool queries_in_registers;
};

constexpr Tiling kTiling =
#if NEVE_WGMMA
    kQkDim == 64       ? Tiling{192, 96, 4, 4, 1, true}
    : kQkDim == 128    ? Tiling{128, 128, 2, 3, 1, true}
    : kValueDim == 128 ? Tiling{128, 128, 2, 2, 1, false}
    : kQkDim == 192    ? Tiling{128, 96, 2, 2, 1, false}
    : kQkDim == 256    ? Tiling{128, 80, 2, 2, 1, false}
    : kLatent          ? Tiling{64, 64, 2, 1, 2, false}
                       : Tiling{64, 32, 2, 2, 2, false};
#else
    kQkDim == 64       ? Tiling{128, 64, 4, 4, 1, false}
    : kQkDim == 128    ? Tiling{128, 64, 2, 2, 1, false}
    : kValueDim == 128 ? Tiling{128, 32, 2, 2, 1, false}
    : kQkDim <= 256    ? Tiling{64, 32, 2, 2, 1, false}
                       : Tiling{32, 16, 2, kLatent ? 1 : 2, 2, false};
#endif

constexpr int kRows = kTiling.rows, kKeys = kTiling.keys;
constexpr int kWarpRows = 16, kRowWarps = kRows / kWarpRows, kWarpColumns = kValueDim / kTiling.column_parts;
constexpr int kConsumers = kRowWarps * kTiling.column_parts, kProducers = 4;
// A producer warp loads so many adjacent keys of a step, one for each lane, unless the step ends first.
constexpr int kProducerKeys = kKeys > 64 ? 32 : kKeys / kProducers;
// Under a window an item's keys start on a multiple of this, whatever the page size.
constexpr int kWindowAlignment = 16;
static_assert(kKeys % 16 == 0 && kKeys <= 32 * kProducers,
              "a step has whole fragments, and a producer's lane for each key");

enum class Format { kPlain, kE4m3, kE5m2, kNvfp4 };

// Keys or values as [pages, page size, KV heads, width], with strides in bytes.
struct Cache {
  CUtensorMap map;
  Rows<const char, 3> rows;
  Rows<const float8_e4m3fn, 3> block_scales;  // One for 16 values of NVFP4.
};

struct Slot;

// The items of a request, or of a band of its tiles of rows, and their tickets (work_list.cuh).
struct Band {
  Request request;
  int first_ticket, end_ticket;
  int first_tile, row_tiles, section_heads;
  int splits, piece_steps, first_slot;
};

struct WorkList {
  int next_ticket;
  OwnedTokens owned;
  uint64_t turns[kQkDim / 2];  // RoPE's angle for each step in position, in 2^-64 of a turn.
  Band bands[];
};

struct Problem : Batch {
  Cache k, k_tail, v;
  CUtensorMap out_map;
  Rows<const Element, 3> q, q_tail;
  Mask mask;
  PerHead alibi_slopes;
  Rows<Element, 3> out;
  WorkList* work_list;
  Slot* slots;

  int slot_count, blocks;
  int bands, log_bands_per_request;
  int fewest_queries;  // Shorter requests are left to the decode kernel.
  Format format;
  int box_rows;  // The height of the tensor maps' boxes, or 0 where TMA cannot load the keys.
  bool rows_fill_boxes, rotates;
  double rope_theta, rope_scale;
  Mass* masses;  // Optional, and laid out like the LSE.
};

using Softmax = OnlineSoftmax<Element>;

// A tile of one request's rows, for one KV head, and a run of steps through the keys. They go backwards, so that the
// first, which must find the maxima, is also the one that a causal mask cuts.
struct alignas(16) Item {
  int top_key, steps;  // The first step starts at `top_key`. An item without steps marks the end.
  // Every row sees all of a step that starts in [first_plain_key, end_plain_key), if its keys are present.
  int first_plain_key, end_plain_key;
  float factor;  // Turns a score into a logit in base 2, unless there is a soft cap.
  Request request;
  int kv_head, first_row, rows;
  int piece, pieces, first_slot;

  // With one tile of rows, no other item reads these keys.
  __device__ CachePolicy cache_policy(const Batch& b) const {
    return createpolicy(request.queries * b.group.value <= kRows);
  }

  struct Place {
    int query, head;
  };

  // A row past the item's end stands for its last.
  __device__ Place place(const Batch& b, int row) const {
    const auto [query, head_in_group] = b.group.divide(first_row + min(row, rows - 1));
    return {query, kv_head * b.group.value + head_in_group};
  }
};

// What a consumer warp leaves of a piece of a split item, as its lanes hold it.
struct alignas(128) PartialRows {
  Vector<float, 4> output[kWarpColumns / 8][32];
  Masses mass[32];
  int finished_pieces;  // Counted in the item's first slot.
};

constexpr int kNoSlot = -1;

struct Slot {
  PartialRows of_warp[kConsumers];
  Item item;
  int earlier_slot;  // The one that the same block filled before.
};

constexpr int kQueuedItems = 4;
// Wider heads leave no room for one.
constexpr bool kHasStoreBuffer = tier::kTma && kQkDim <= 128;
struct NoStoreBuffer {};

using QueryTile = SwizzledTile<kRows, kQkDim>;
using KeyTile = SwizzledTile<kKeys, kQkDim>;
using ValueTile = SwizzledTile<kKeys, kValueDim>;

// Which of a step's keys were loaded; the others are zeros. Bits past a producer's keys are set.
struct Presence {
  Vector<uint32_t, kProducers> of_producer;

  __device__ bool all() const { return (of_producer[0] & of_producer[1] & of_producer[2] & of_producer[3]) == ~0u; }

  // Returns which of the 32 keys from `first`, a multiple of 32, are present.
  __device__ uint32_t bits(int first) const {
    uint32_t bits = 0;
#pragma unroll
    for (int key = first; key < first + 32 && key < kKeys; key += kProducerKeys) {
      bits |= (of_producer[key / kProducerKeys] & ~0u >> (32 - kProducerKeys)) << (key - first);
    }
    return bits;
  }
};

// With the values in the keys' stages, their own ring carries this instead (consumer_latent.cuh).
struct Handover {
  uint4 weights[kKeys / 16][128];
  union {
    Decay decay;
    Masses masses;
  } notes[128];
};

struct Shared {
  QueryTile queries;
  KeyTile keys[kTiling.key_stages];
  std::conditional_t<kValuesInKeys, Handover, ValueTile> values[kTiling.value_stages];
  std::conditional_t<kHasStoreBuffer, StoreBuffer<kValueDim>, NoStoreBuffer> store_buffers[kConsumers];
  Presence presence[kTiling.key_stages];
  Item items[kQueuedItems];
  int last_slot;
  RingBarriers<1> query_barriers;
  RingBarriers<kTiling.key_stages> key_barriers;
  RingBarriers<kTiling.value_stages> value_barriers;
  RingBarriers<kQueuedItems> item_barriers;
};

// wgmma sees gathered rows only after a fence. Where TMA loads the rest, the producer has made it.
template <int kStages>
__device__ inline void await_tile(const Problem& p, Ring<kStages>& ring) {
  ring.await_full();
  if (!p.box_rows) fence_proxy_async();
}

// The part of an item that a consumer warp holds.
struct WarpTile {
  uint32_t warp;

  __device__ int first_row() const { return warp % kRowWarps * kWarpRows; }
  __device__ int first_column() const { return kTiling.column_parts > 1 ? warp / kRowWarps * kWarpColumns : 0; }
  __device__ int own_row(int i) const { return first_row() + i * 8 + threadIdx.x % 32 / 4; }
};

using Scores = float[kKeys / 8][4];
using Weights = uint32_t[kKeys / 16][4];
using Output = float[kWarpColumns / 8][4];

}  // namespace neve::prefill

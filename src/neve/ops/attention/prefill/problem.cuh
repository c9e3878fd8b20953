// The prefill kernel's arguments and its shared memory.
#pragma once

#include <neve/attention/block_mask.cuh>
#include <neve/attention/mask.cuh>
#include <neve/attention/tile_products.cuh>
#include <neve/pipeline.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/ptx/registers.cuh>
#include <neve/ptx/tma.cuh>
#include <neve/store_buffer.cuh>

#include "tiling.cuh"

namespace neve::prefill {

using namespace attention;

// A packed latent row is e4m3 codes, a float32 scale for each 128 of them, and then the tail in 16 bits.
enum class Format { kPlain, kE4m3, kE5m2, kNvfp4, kPackedLatent };

// Keys or values as [pages, page size, KV heads, width], with the width and the strides in bytes.
struct Cache {
  CUtensorMap map;
  Rows<const char, 3> rows;
  Rows<const float8_e4m3fn, 3> block_scales;  // One for 16 values of NVFP4.
};

struct Slot;

// The items of a request, or of a band of its tiles of rows, and their tickets (work_list.cuh).
struct Band {
  Request request;
  int requests;  // Where all requests are alike, a band may stand for so many in a row.
  int first_ticket, end_ticket;
  int first_tile, row_tiles, section_heads;
  int splits, piece_steps, first_slot;
};

// The kernel that makes the list has a thread for each band of a run.
constexpr int kListWarps = 8, kListThreads = kListWarps * 32;

struct WorkList {
  uint32_t next_ticket;      // It counts with `atomicInc`, for whose result a warp does not wait at once.
  int first_band, end_band;  // They matter only with more than one run.
  OwnedTokens owned;
  uint64_t turns[kQkDim / 2];  // RoPE's angle for each step in position, in 2^-64 of a turn.
  Band bands[];
};

// In sparse attention each token is scheduled as a request of its own, whose keys are the entries of its row here.
struct ChosenKeys {
  Indices positions;
  int count;
  int window_left, window_right;  // They apply to the positions, so the batch's own window is open.
};

// An entry of a list of steps (step_list.cuh): the step's first key, and whether the block mask hides a part of it.
struct ListedStep {
  int bits;

  __device__ static ListedStep of(int key, bool is_cut) { return {key | is_cut}; }
  __device__ int key() const { return bits & ~1; }
  __device__ bool is_cut() const { return bits & 1; }
};

struct UnlistedStep {
  __device__ int key() const { return 0; }
  __device__ bool is_cut() const { return false; }
};

// Each list is a count and then the entries. An item's `top_key` counts keys as if its steps lay end to end.
struct Skipping {
  BlockMask mask;
  int* lists;
  int row_tiles, list_words;

  __device__ int* list(const Batch& b, int request, int kv_head, int row_tile) const {
    return lists + ((int64_t{request} * b.kv_heads + kv_head) * row_tiles + row_tile) * list_words;
  }
};

struct Problem : Batch {
  Cache k, k_tail, v;
  CUtensorMap out_map;
  Rows<const Operand, 3> q, q_tail;
  const float* q_scales;  // Optional in 8 bits, and laid out like the LSE.
  ChosenKeys chosen;
  Mask mask;
  FloatTable alibi_slopes;
  Rows<Element, 3> out;
  WorkList* work_list;  // Null if the host has made the schedule, which is then `only_band`.
  Band only_band;
  Slot* slots;  // Those for split items, and then each block's for the earlier segments of its item.

  int slot_count, blocks;
  int bands, log_bands_per_request, requests_per_band;
  int fewest_queries, fewest_keys;  // A request that has neither is left to another kernel.
  Format format;
  Divisor page_rows;  // The page size, or without pages more than any request has keys.
  int box_rows;       // The height of the tensor maps' boxes, or 0 where TMA cannot load the keys.
  bool rows_fill_boxes, rotates;
  bool narrow_copies;  // Some row of an FP8 cache is aligned to 8 bytes only.
  double rope_theta, rope_scale;
  Mass* masses;  // Optional, and laid out like the LSE.
  Skipping skipping;

  __host__ __device__ bool is_sparse() const { return kExtras && !kSkips && chosen.positions; }
  __device__ bool is_capped() const { return kExtras && softcap != 0; }
  __device__ bool is_biased() const { return kExtras && (alibi_slopes.data || mask.is_added()); }
  __device__ bool has_mask_bits() const { return kExtras && mask.has_bits(); }
};

using Softmax = OnlineSoftmax<Element>;

// A tile of one request's rows, for one KV head, and a run of steps through the keys. They go backwards, so that the
// first, which must find the maxima, is also the one that a causal mask cuts.
struct alignas(16) Item {
  int top_key, steps;  // The first step starts at `top_key`. An item without steps marks the end.
  // Every row sees all of a step that starts in [first_plain_key, end_plain_key), if its keys are present.
  int first_plain_key, end_plain_key;
  float factor;  // Turns a score into a logit in base 2, unless there is a soft cap.
  float v_scale;
  Request request;
  int kv_head, first_row, rows;
  int piece, pieces, first_slot;
  int later_steps;  // Those of the segments that follow this one.
  enum { kFollowsSegment = 1, kIsPartial = 2 };
  int ending;
  int first_position, end_position;  // Of the keys that some row may see.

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

struct Nothing {};

constexpr int kQueuedItems = 4;
// Wider heads leave no room for one, nor does the third stage of keys that converting needs.
constexpr bool kHasStoreBuffer = tier::kTma && tier::kLargeShared && kQkDim <= (kConverts ? 64 : 128);

// Which of a step's keys were loaded; the others are zeros. Bits past a producer's keys are set.
struct Presence {
  Vector<uint32_t, kProducers> of_producer;
  [[no_unique_address]] std::conditional_t<kSkips, ListedStep, UnlistedStep> step;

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

// What each thread of MLA's first warpgroup gives the one of the second that has the same rows.
struct Handover {
  uint4 weights[kKeys * sizeof(Operand) / 32][128];
  union {
    Decay decay;
    Masses masses;
    Vector<float, 2> origins;
  } notes[128];
};

// With few heads the warps hand each other their scores. The padding keeps a warp's reads in different banks.
struct alignas(8) PooledScores {
  float of_row[kRows][kKeys + 8];
};

constexpr int kHandovers = k8Bit || kFewHeads ? 2 : 1;

// The 8-bit products take their right operand with the keys along a row. Steps of 64 keys put the second half of the
// columns beside the first. Eight rows of ones follow, whose product is the sum of the weights.
struct TransposedValues {
  static constexpr int kValueRows = k8Bit ? kValueDim * kKeys / 128 : 8;
  using Tile = SwizzledTile<kValueRows + 8, kSlabColumns>;

  Tile transposed;

  __device__ static int row_of(int column) { return column % kValueRows; }
  __device__ static int pair_of(int column, int key) { return (column / kValueRows * kKeys + key) / 2; }
};

struct LandedValues : TransposedValues {
  ValueTile landed;
};

using ValueStage = std::conditional_t<k8Bit, std::conditional_t<kLatent, TransposedValues, LandedValues>, ValueTile>;

struct Shared {
  QueryTile queries;
  KeyTile keys[kTiling.key_stages];
  ValueStage values[kTiling.value_stages];
  std::conditional_t<kHasStoreBuffer, StoreBuffer<kValueDim>, Nothing> store_buffers[kConsumers];
  std::conditional_t<kHandsOver, Handover, std::conditional_t<kFewHeads, PooledScores, Nothing>> handovers[kHandovers];
  Presence presence[kTiling.key_stages];
  Item items[kQueuedItems];
  int last_slot;
  RingBarriers<1> query_barriers;
  RingBarriers<kTiling.key_stages> key_barriers;
  RingBarriers<kTiling.value_stages> value_barriers;
  RingBarriers<kHandovers> handover_barriers;
  RingBarriers<kQueuedItems> item_barriers;
  // A stage that must still be converted is full here first.
  RingBarriers<kTiling.key_stages> landed_key_barriers;
  RingBarriers<kTiling.value_stages> landed_value_barriers;
};

// Every warp calls it before it reads anything but to prefetch. What was so read may be stale in L1.
__device__ inline void await_inputs() {
  await_previous_kernel();
  if (kValuesInKeys) fence_acquire_gpu();
}

// wgmma sees gathered rows only after a fence. The producer has made it, unless it never waits for its copies.
template <int kStages>
__device__ inline void await_tile(const Problem& p, Ring<kStages>& ring) {
  ring.await_full();
  if (!kConverts && !p.box_rows) fence_proxy_async();
}

// The part of an item that a consumer warp holds.
struct WarpTile {
  uint32_t warp;

  __device__ int first_row() const { return warp % kRowWarps * kWarpRows; }
  __device__ int first_column() const { return kTiling.column_parts > 1 ? warp / kRowWarps * kWarpColumns : 0; }
  __device__ int own_row(int i) const { return first_row() + i * 8 + threadIdx.x % 32 / 4; }
};

// Starts output += weights values, for the 16 keys from `key`. ptxas takes no product that needs more registers than a
// thread starts with, and beside converters those are 128.
template <class Tile>
__device__ inline void start_product(Output& output, const uint32_t (&weights)[4], const Tile& values, int key,
                                     int first_column) {
  constexpr int kColumns = kConverters && kWarpColumns == 256 ? 128 : kWarpColumns;
#pragma unroll
  for (int column = 0; column < kWarpColumns; column += kColumns) {
    auto& part = reinterpret_cast<float (&)[kColumns / 8][4]>(output[column / 8]);
    wgmma<Element>(part, weights, values.columns_from(key, first_column + column), true);
  }
}

}  // namespace neve::prefill

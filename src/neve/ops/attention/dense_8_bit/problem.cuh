// The arguments of the dense 8-bit kernels, and the tiles that they pass through scratch.
#pragma once

#include <neve/attention/block_mask.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/swizzled_tile.cuh>

namespace neve::dense_8_bit {

using Element = DTYPE;
constexpr int kTile = 128, kWidth = 128;
constexpr int kConsumers = 8;

// Scratch holds tiles as shared memory does, so that each is one plain copy. A column of these is two codes.
using Codes = SwizzledTile<kTile, kWidth / 2>;
// A row for each of the values' columns. Eight rows of ones follow, whose product is the sum of the weights.
using TransposedCodes = SwizzledTile<kWidth + 8, kTile / 2>;

// A logit in base 2 is the product of codes times `factor` and the keys' scale, plus `offset`.
struct QueryScale {
  float factor, offset;
};

struct alignas(16) QueryScales {
  QueryScale of_row[kTile];
};

struct alignas(16) KeyScales {
  float k, v;
};

// Of one KV head's columns. Keys lose `mean` and are divided by `balance`, by which queries are multiplied.
struct Smoothing {
  float mean[kWidth], balance[kWidth];
};

// What the consumers hold of an item that another block finishes: each lane's output, and then its masses.
struct Handover {
  float4 of_lane[kConsumers][kWidth / 8 + 1][32];
};

// Whole items would leave SMs idle in the last wave. So the steps of the last two waves are cut into equal shares, one
// for each block. A share begins with the item that it leaves unfinished, and ends with the one that it takes over:
// no block waits long, and the bits are those of an item that is not cut.
struct Schedule {
  int whole_items, shares, share_steps, longer_shares;
  int* next_ticket;  // A ticket is a whole item, or after those a share.
  int* handed_over;  // For each share, the consumers that have written its `Handover`.
  Handover* handovers;

  __device__ int first_step(int share) const { return share * share_steps + min(share, longer_shares); }
};

struct Problem {
  Rows<const Element, 3> q, k, v;
  Rows<Element, 3> out;
  float* lse;
  attention::BlockMask block_mask;
  // By request, head and tile.
  char *q_codes, *k_codes, *v_codes;
  QueryScales* q_scales;
  KeyScales* key_scales;
  Smoothing* smoothing;
  Schedule schedule;
  int requests, queries, keys;
  Divisor heads, kv_heads, group, query_tiles, key_tiles;
  float logit_scale;

  __host__ __device__ int all_query_tiles() const { return requests * heads.value * query_tiles.value; }
  __host__ __device__ int all_key_tiles() const { return requests * kv_heads.value * key_tiles.value; }
};

// A tile's place, from its number in scratch.
struct Place {
  int request, head, first;

  __device__ Place(int tile, Divisor tiles, Divisor heads) {
    const auto [all_heads, in_head] = tiles.divide(tile);
    const auto in_request = heads.divide(all_heads);
    request = in_request.quotient;
    head = in_request.remainder;
    first = in_head * kTile;
  }
};

}  // namespace neve::dense_8_bit

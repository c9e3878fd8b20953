// The arguments of the dense 8-bit kernels, and the tiles that they pass through scratch.
#pragma once

#include <neve/attention/block_mask.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/swizzled_tile.cuh>

namespace neve::dense_8_bit {

using Element = DTYPE;
constexpr int kTile = 128, kWidth = 128;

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
  uint32_t* next_item;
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

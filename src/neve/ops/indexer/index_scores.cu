// The indexer's scores: out[t, s] = key_scale[s] * sum over h of weights[t, h] * relu(q[t, h] . key[s]).
//
// Layouts   Keys are the rows of a product. Its columns run through the heads, padded to a power of two, and then
//           through the tokens. So a lane sums most of a token's heads in its own registers.
// Schedule  A unit is a block of keys and up to 32 tokens of one request. The blocks of a fixed grid take turns
//           at them. The keys stay in shared memory while tiles of queries stream past.
// Roofline  Decoding reads each key once, so memory bounds it. For a prompt in FP8 the products of 64 keys and 128
//           columns take 256 cycles, and their sums about as many, so three blocks share an SM and overlap the two.
#include <neve/attention/batch.cuh>
#include <neve/attention/tile_products.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/ptx/products_8_bit.cuh>
#include <neve/ptx/tma.cuh>

#include "seen.cuh"

namespace neve::indexer {

using namespace attention;

using Element = DTYPE;
constexpr int kWarps = 4, kThreads = kWarps * 32, kRowBytes = HEAD_DIM * sizeof(Element), kRowPairs = kRowBytes / 2;
constexpr int kKeys = (tier::kSmallShared ? 16 << 10 : 32 << 10) / kRowBytes;
constexpr int kMostColumns = kRowBytes == 128 ? 128 : 64, kUnitTokens = 32;
constexpr int kBlocksForAnSm = kRowBytes <= 256 ? 3 : 2;

struct Problem : Batch {
  Rows<const Element, 2> q;
  Rows<const Element, 3> keys;
  FloatTable weights, key_scales;
  SeenKeys seen;
  Rows<float, 1> out;
  bool fills_unseen;
};

struct Shared {
  SwizzledTile<kKeys, kRowPairs> keys;
  SwizzledTile<kMostColumns, kRowPairs> queries[2];
  alignas(8) float weights[2][kMostColumns];
  float key_scales[kKeys];
  bool key_present[kKeys];
};

// A tile of queries.
template <int kPaddedHeads, int kTileColumns>
struct QueryTile {
  static constexpr int kHeads = kPaddedHeads, kColumns = kTileColumns, kTokens = kColumns / kHeads;
  static constexpr int kWarpColumns = kColumns / kWarps;

  __device__ static int own_column() { return threadIdx.x / 32 * kWarpColumns + threadIdx.x % kWarpColumns; }
};

struct Unit {
  Request request;
  int first_token, tokens, first_key;
};

// A warp copies up to 32 rows from `first`. Lane i brings the source of the i-th, and a null one gives zeros.
template <int kRows, class Tile>
__device__ inline void copy_rows(Tile& tile, int first, const Element* own_source, int width) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kRows; i += 4) {
    const int row = i + lane / 8;
    const auto source =
        reinterpret_cast<const Element*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_source), row));
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const int pair = slab * kSlabColumns + lane % 8 * 8, column = pair * 2 / sizeof(Element);
      cp_async<16>(tile.address(first + row, pair), source + column, source && column < width);
    }
  }
}

__device__ inline void load_keys(const Problem& p, Shared& shared, const Unit& unit) {
  constexpr int kWarpRows = kKeys < kThreads ? kKeys / kWarps : 32, kOwnKeys = kKeys / kWarps / kWarpRows;
  const auto first_row = [](int i) { return (i * kWarps + threadIdx.x / 32) * kWarpRows; };
  const auto key_of = [&](int i) { return unit.first_key + first_row(i) + threadIdx.x % kWarpRows; };
  int pages[kOwnKeys];
  p.page_table.gather(
      pages, unit.request.index, [&](int i) { return p.page_size.divide(key_of(i)).quotient; },
      [&](int i) { return key_of(i) < unit.request.keys; });
#pragma unroll
  for (int i = 0; i < kOwnKeys; ++i) {
    const bool present = static_cast<uint32_t>(pages[i]) < p.pages;
    const int in_page = p.page_size.divide(key_of(i)).remainder, row = key_of(i) - unit.first_key;
    copy_rows<kWarpRows>(shared.keys, first_row(i), present ? p.keys.row(pages[i], in_page, 0) : nullptr, p.keys.width);
    shared.key_present[row] = present;
    if (const FloatTable& scales = p.key_scales; scales.data) {
      cp_async<4>(shared_address(shared.key_scales + row), scales.address(pages[i], in_page), present);
    }
  }
}

// Returns the weight of `own_column`.
template <class Tile>
__device__ inline float load_queries(const Problem& p, Shared& shared, const Unit& unit, int tile) {
  const int in_unit = tile * Tile::kTokens + Tile::own_column() / Tile::kHeads,
            head = Tile::own_column() % Tile::kHeads;
  const bool exists = in_unit < unit.tokens && head < p.q_heads.value;
  const Element* source = exists ? p.q.row(unit.first_token + in_unit, head) : nullptr;
  copy_rows<Tile::kWarpColumns>(shared.queries[tile % 2], threadIdx.x / 32 * Tile::kWarpColumns, source, p.q.width);
  return exists ? p.weights.at(unit.first_token + in_unit, head) : 0;
}

// For the 64 keys from `first_key`, of which a warp has 16.
template <class T, int kFragments, class Keys, class Queries>
__device__ inline void multiply(float (&products)[kFragments][4], const Keys& keys, int first_key,
                                const Queries& queries) {
  if constexpr (tier::kWgmma) {
    __syncwarp();
    wgmma_fence();
#pragma unroll
    for (int pair = 0; pair < kRowPairs; pair += 16) {
      const auto left = keys.rows_from(first_key, pair), right = queries.rows_from(0, pair);
      if constexpr (sizeof(T) == 1) wgmma_8_bit<T, T>(products, left, right, pair > 0);
      else wgmma<T>(products, left, right, pair > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(products);
  } else {
    memset(products, 0, sizeof products);
#pragma unroll
    for (int pair = 0; pair < kRowPairs; pair += 16) {
      uint32_t left[4];
      load_fragment(left, keys, first_key + threadIdx.x / 32 * 16, pair);
      add_by_rows<T>(products, left, queries, pair);
    }
  }
}

// `seen` are the keys of the token that has this lane's number.
template <class Tile>
__device__ inline void score_tile(const Problem& p, Shared& shared, const Unit& unit, Range seen, int tile) {
  constexpr int kColumns = Tile::kColumns, kTokens = Tile::kTokens, kTokenFragments = Tile::kHeads / 8;
  const int lane = threadIdx.x % 32, own_row = lane % 2;
  float2 weights[kColumns / 8];
#pragma unroll
  for (int n = 0; n < kColumns / 8; ++n)
    weights[n] = reinterpret_cast<float2*>(shared.weights[tile % 2])[4 * n + lane % 4];

#pragma unroll 1
  for (int first = 0; first < kKeys; first += 64) {
    const int in_block = first + threadIdx.x / 32 * 16 + own_row * 8 + lane / 4, key = unit.first_key + in_block;
    const float scale = p.key_scales.data ? shared.key_scales[in_block] : 1;
    const bool present = shared.key_present[in_block];
    float products[kColumns / 8][4];
    multiply<Element>(products, shared.keys, first, shared.queries[tile % 2]);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      float sums[4] = {};
#pragma unroll
      for (int j = 0; j < 4 * kTokenFragments; ++j) {
        const int n = i * kTokenFragments + j / 4;
        sums[j % 4] = fmaf(max_nan(products[n][j % 4], 0), j % 2 ? weights[n].y : weights[n].x, sums[j % 4]);
      }
      // Even lanes finish the upper row, and odd ones the lower.
      const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
      float sum = (own_row ? lower : upper) + __shfl_xor_sync(kAllLanes, own_row ? upper : lower, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      const int token = tile * kTokens + i;
      const bool is_seen =
          Range{__shfl_sync(kAllLanes, seen.first, token), __shfl_sync(kAllLanes, seen.end, token)}.holds(key);
      if (lane % 4 < 2 && token < unit.tokens && key < p.out.width && (is_seen || p.fills_unseen)) {
        p.out.row(unit.first_token + token)[key] = is_seen && present ? sum * scale : -kInfinity;
      }
    }
  }
}

template <class Tile>
__device__ inline void score_unit(const Problem& p, Shared& shared, const Unit& unit) {
  const Request& r = unit.request;
  const int lane = threadIdx.x % 32, token = unit.first_token + lane;
  const Range seen = lane < unit.tokens ? p.seen.of(token, r.keys, r.position(token - r.first_token) + 1) : Range{};
  if (!__any_sync(kAllLanes, max(seen.first, unit.first_key) < min(seen.end, unit.first_key + kKeys))) {
    for (int i = threadIdx.x; i < unit.tokens * kKeys && p.fills_unseen; i += kThreads) {
      const int key = unit.first_key + i % kKeys;
      if (key < p.out.width) p.out.row(unit.first_token + i / kKeys)[key] = -kInfinity;
    }
    return;
  }
  __syncthreads();
  load_keys(p, shared, unit);
  float weight = load_queries<Tile>(p, shared, unit, 0);
  const int tiles = ceil_div(unit.tokens, Tile::kTokens);
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    shared.weights[tile % 2][Tile::own_column()] = weight;
    cp_async_wait_all();
    fence_proxy_async();
    __syncthreads();
    if (tile + 1 < tiles) weight = load_queries<Tile>(p, shared, unit, tile + 1);
    score_tile<Tile>(p, shared, unit, seen, tile);
  }
}

// Every warp walks through the requests, 32 at a time. The tokens before the first and after the last count as two
// more, which have no keys.
template <class Tile>
__global__ void __launch_bounds__(kThreads, tier::kLargeShared ? kBlocksForAnSm : 1)
    scores_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared_memory[];
  const int lane = threadIdx.x % 32;
  admit_next_kernel();
  await_previous_kernel();
  int64_t turn = blockIdx.x;
#pragma unroll 1
  for (int first = -1, earlier_end = 0; first <= p.requests; first += 32) {
    const int index = first + lane;
    Lengths lengths{index < 0 ? query_offset(p, 0) : p.tokens, 0, 0};
    if (index >= 0 && index < p.requests) lengths = read_lengths(p, index);
    const int end = warp_scan(max(lengths.end_token, earlier_end), Max()),
              end_below = __shfl_up_sync(kAllLanes, end, 1);
    const int start = lane ? end_below : earlier_end;
    const int key_blocks = ceil_div(p.fills_unseen ? p.out.width : min(lengths.keys, p.out.width), kKeys);
    const int64_t units = int64_t{ceil_div(end - start, kUnitTokens)} * key_blocks, through = warp_scan(units, Sum());
#pragma unroll 1
    for (; turn < __shfl_sync(kAllLanes, through, 31); turn += gridDim.x) {
      const int owner = __popc(__ballot_sync(kAllLanes, through <= turn));
      const auto owners = [&](auto value) { return __shfl_sync(kAllLanes, value, owner); };
      const Request r{first + owner, owners(start), owners(end - start), owners(lengths.keys), 0};
      const uint32_t blocks = owners(key_blocks);
      const uint64_t number = turn - owners(through - units);
      const uint32_t run = number / blocks;
      // Each run of tokens starts a block later, or one block of the grid might get only keys that are all seen.
      const int key_block = (static_cast<uint32_t>(number - uint64_t{run} * blocks) + run) % blocks;
      const int earlier = run * kUnitTokens;
      score_unit<Tile>(p, shared_memory[0],
                       {r, r.first_token + earlier, min(r.queries - earlier, kUnitTokens), key_block * kKeys});
    }
    turn -= __shfl_sync(kAllLanes, through, 31);
    earlier_end = __shfl_sync(kAllLanes, end, 31);
  }
}

// `key_cache` has an axis for its one head.
void index_scores(Tensor q, Tensor weights, Tensor key_cache, Tensor key_scales, Tensor page_table, Tensor kv_lens,
                  Tensor q_offsets, Tensor starts, Tensor lens, Tensor out, bool fill, int64_t sm_count) {
  const Tensor none(nullptr);
  const Problem p{Batch({q, key_cache, page_table, kv_lens, q_offsets, none, none, none, none, none}),
                  Rows<const Element, 2>(q),
                  Rows<const Element, 3>(key_cache),
                  FloatTable(weights, 0),
                  FloatTable(key_scales, 1),
                  {Indices(starts), Indices(lens)},
                  Rows<float, 1>(out),
                  fill};
  const Launcher launcher(out);
  const auto launch = [&]<int kHeads>() {
    const int blocks = kBlocksForAnSm * sm_count;
    // Decoding would leave most of a wide tile empty.
    using Narrow = QueryTile<kHeads, std::max(kHeads, 16)>;
    if (p.tokens <= p.requests) launcher.launch<scores_kernel<Narrow>, sizeof(Shared)>(blocks, kThreads, p);
    else launcher.launch<scores_kernel<QueryTile<kHeads, kMostColumns>>, sizeof(Shared)>(blocks, kThreads, p);
  };
  if (p.q_heads.value <= 8) launch.template operator()<8>();
  else if (p.q_heads.value <= 16) launch.template operator()<16>();
  else if (p.q_heads.value <= 32) launch.template operator()<32>();
  else launch.template operator()<64>();
}

}  // namespace neve::indexer

NEVE_EXPORT(index_scores, neve::indexer::index_scores)

// The small kernel that orders a batch's items, on the device, and numbers them with tickets.
//
// A request's tiles form one band, or a few, and the bands with the longest tiles come first. A thread takes each band.
// A larger batch goes in runs that are sorted by themselves, but its long bands are gathered in front of all runs.
#pragma once

#include <neve/ptx/grid.cuh>

#include "schedule.cuh"
#include "splits.cuh"

namespace neve::prefill {

constexpr int kMostBands = 32;  // A batch of fewer requests than this is cut into at most so many bands.

// Whether the host knows that all requests have the same lengths.
__host__ __device__ inline bool are_alike(const Problem& p) { return p.layout == Layout::kDense || p.is_sparse(); }
__host__ __device__ inline int listed_requests(const Problem& p) { return p.is_sparse() ? p.tokens : p.requests; }

// Where a wave holds several requests, the last one's long tiles would start late. Each request's tiles are then
// sorted in bands: 2 x 2000 tokens with 8/1 heads take 37 us and not 49 (H100). After a few waves that gains nothing.
inline void count_bands(Problem& p) {
  constexpr int kMostWaves = 4;
  const int64_t items = int64_t{p.tokens} * (p.layout == Layout::kDense ? p.requests : 1) * p.q_heads.value / kRows;
  const bool few = items <= std::min(kMostWaves, p.requests) * p.blocks && !p.is_sparse();
  p.log_bands_per_request = few && p.requests > 1 ? floor_log2(kMostBands / p.requests) : 0;
  p.requests_per_band = are_alike(p) ? std::max(ceil_div(listed_requests(p), kListThreads), 1) : 1;
  p.bands = ceil_div(listed_requests(p), p.requests_per_band) << p.log_bands_per_request;
}

// A short dense call loses more by waiting for the list than by an uneven last wave. Then this schedules it instead.
inline bool schedule_on_host(Problem& p) {
  constexpr double kLongestShare = 64, kListSteps = 5;
  if (p.layout != Layout::kDense || p.rotates || kSkips) return false;
  const int tiles = ceil_div(p.tokens * p.group.value, kRows), heads = p.requests * p.kv_heads, keys = p.table_keys;
  const int64_t widest = int64_t{p.window_left} + p.window_right + ceil_div(kRows, p.group.value);
  const double longest = ceil_div<int64_t>(std::min<int64_t>(keys, widest), kKeys) + 0.5;
  const double mean = longest - (p.window_right == 0 && widest > keys ? 0.5 * std::min(p.tokens, keys) / kKeys : 0);
  const double share = mean * tiles * heads / p.blocks;
  const double time = std::max(longest, mean * ceil_div(tiles * heads, p.blocks));
  if (share > kLongestShare || time > share + kListSteps) return false;
  p.work_list = nullptr;
  p.only_band = {.request = {0, 0, p.tokens, keys, 0},
                 .requests = p.requests,
                 .end_ticket = tiles * heads,
                 .row_tiles = tiles,
                 .section_heads = mean < longest ? std::min(ceil_div(4 * p.blocks, tiles), heads) : 1,
                 .splits = 1};
  return true;
}

__device__ inline void list_rope_turns(const Problem& p) {
  constexpr double kTurn = 6.283185307179586;
  for (int pair = threadIdx.x; pair < p.q.width / 2; pair += kListThreads) {
    const double turns = exp(-2.0 * pair / p.q.width * log(p.rope_theta)) / (p.rope_scale * kTurn);
    p.work_list->turns[pair] = static_cast<uint64_t>((turns - floor(turns)) * 0x1p64);
  }
}

struct SizedBand {
  Band band;
  Work work;
};

__device__ inline int later_bands_of(const Problem& p, int index) {
  return ~index & ((1 << p.log_bands_per_request) - 1);
}

__device__ inline SizedBand size_band(const Problem& p, int index, const Request& r) {
  Band band{r, min(p.requests_per_band, listed_requests(p) - r.index)};
  const bool is_ours = r.queries >= p.fewest_queries || (r.queries > 0 && r.keys >= p.fewest_keys);
  if (index < 0 || index >= p.bands || !is_ours) return {};
  const int tiles = ceil_div<uint32_t>(r.queries * p.group.value, kRows);
  // Tiles of much the same length stay together, to share their keys in L2.
  const bool steep = 2 * keys_of_tile(p, r, 0).steps <= keys_of_tile(p, r, tiles - 1).steps;
  const int band_tiles = steep ? ceil_div<uint32_t>(tiles, 1 << p.log_bands_per_request) : tiles;
  const int end_tile = max(tiles - later_bands_of(p, index) * band_tiles, 0);
  band.first_tile = max(end_tile - band_tiles, 0);
  band.row_tiles = end_tile - band.first_tile;
  if (band.row_tiles == 0) return {};
  const int top = keys_of_tile(p, r, band.first_tile).steps, bottom = keys_of_tile(p, r, end_tile - 1).steps;
  const int heads = band.requests * p.kv_heads, items = band.row_tiles * heads;
  band.section_heads = top == bottom ? 1 : min(ceil_div<uint32_t>(2 * p.blocks, band.row_tiles), heads);
  return {band, {items, max(top, bottom), items * 0.5f * (top + bottom)}};
}

__device__ inline Lengths read_band(const Problem& p, int index) {
  return index >= 0 && index < p.bands && !are_alike(p) ? read_lengths(p, index >> p.log_bands_per_request) : Lengths{};
}

// All threads call it with adjacent bands. `end_token` is the largest offset before these, and then up to their end.
__device__ inline Request request_of(const Problem& p, int index, Lengths lengths, int& end_token) {
  __shared__ int scratch[kListWarps];
  const int number = (index >> p.log_bands_per_request) * p.requests_per_band;
  if (p.is_sparse()) return {number, number, 1, p.chosen.count, 0};
  if (p.layout == Layout::kDense) return {number, 0, p.tokens, p.table_keys, 0};
  // Only a request's last band counts its tokens, so that all its bands find the same start.
  const Scanned<int> offsets = block_scan(later_bands_of(p, index) ? 0 : lengths.end_token, scratch, Max());
  const int first_token = max(offsets.before, end_token);
  end_token = max(offsets.total, end_token);
  return {number, first_token, max(lengths.end_token - first_token, 0), lengths.keys, lengths.first_page};
}

// The thread's band with its place among the block's.
struct PlacedBand {
  SizedBand sized;
  Scanned<Taken> taken;

  __device__ PlacedBand(SizedBand own, int bands, int splits) : sized(own), taken(claim(bands, own.work, splits)) {
    sized.band.splits = splits;
    sized.band.piece_steps = ceil_div<uint32_t>(own.work.longest, splits);
  }

  // Returns what the list holds with these bands.
  __device__ Taken write(const Problem& p, Taken earlier) const {
    Band band = sized.band;
    band.first_ticket = earlier.tickets + taken.before.tickets;
    band.end_ticket = band.first_ticket + sized.work.items * band.splits;
    band.first_slot = earlier.slots + taken.before.slots;
    if (sized.work.items > 0) p.work_list->bands[earlier.bands + taken.before.bands] = band;
    return {earlier.bands + taken.total.bands, earlier.tickets + taken.total.tickets,
            earlier.slots + taken.total.slots};
  }
};

__device__ inline void finish_list(const Problem& p, Taken start, Taken end, OwnedTokens owned) {
  for (int i = threadIdx.x; i < end.slots * kConsumers; i += kListThreads) {
    p.slots[i / kConsumers].of_warp[i % kConsumers].finished_pieces = 0;
  }
  if (threadIdx.x == 0) {
    p.work_list->next_ticket = start.tickets;
    p.work_list->first_band = start.bands;
    p.work_list->end_band = end.bands;
    p.work_list->owned = owned;
  }
  if (kConverts && p.rotates) list_rope_turns(p);
}

// The bands are placed while the previous kernel runs, and again if that changed the lengths.
__global__ void __launch_bounds__(kListThreads, 1) list_few_kernel(const __grid_constant__ Problem p) {
  __shared__ int scratch[kListWarps];
  admit_next_kernel();
#pragma unroll 1
  for (bool early = NEVE_ARCH >= 90;; early = false) {
    const int index = threadIdx.x, first_token = query_offset(p, 0);
    const Lengths lengths = read_band(p, index);
    OwnedTokens owned{first_token, first_token};
    const SizedBand sized = size_band(p, index, request_of(p, index, lengths, owned.end));
    const PlacedBand placed(sized, p.bands, choose_splits(p, p.bands, sized.work, {}));
    if (early) {
      await_previous_kernel();
      fence_acquire_gpu();
      if (__syncthreads_or((read_band(p, index) != lengths) | (query_offset(p, 0) != first_token))) continue;
    }
    if (p.is_sparse() && p.q_offsets) {
      for (int i = index; i <= p.requests; i += kListThreads) owned.end = max(owned.end, query_offset(p, i));
      owned.end = block_scan(owned.end, scratch, Max()).total;
    }
    const Taken listed = placed.write(p, {});
    if (index >= listed.bands) p.work_list->bands[index].end_ticket = listed.tickets;
    return finish_list(p, {}, listed, owned);
  }
}

// It takes each request to start at its own offset, which is too early only if an offset before that one is larger.
__device__ inline float estimate_steps(const Problem& p) {
  __shared__ float scratch[kListWarps];
  float steps = 0;
#pragma unroll 4
  for (int index = threadIdx.x; index < p.bands; index += kListThreads) {
    const Lengths lengths = read_lengths(p, index);
    const int queries = lengths.end_token - query_offset(p, index);
    steps += size_band(p, index, {index, 0, queries, lengths.keys, 0}).work.steps;
  }
  return block_scan(steps, scratch, Sum()).total;
}

// The long bands have negative tickets, and end where the runs start. The first run is the short one, so that the last
// holds all of the last wave.
__global__ void __launch_bounds__(kListThreads, 1) list_many_kernel(const __grid_constant__ Problem p) {
  __shared__ SizedBand long_bands[kListThreads];
  __shared__ int scratch[kListWarps];
  admit_next_kernel();
  await_previous_kernel();
  const float steps = estimate_steps(p);
  OwnedTokens owned{query_offset(p, 0), query_offset(p, 0)};
  Taken listed{kListThreads};
  if (steps == 0) return finish_list(p, listed, listed, owned);

  SizedBand sized{};
  int long_count = 0;
#pragma unroll 1
  for (int first = (p.bands - 1) % kListThreads + 1 - kListThreads; first < p.bands; first += kListThreads) {
    const int index = first + threadIdx.x;
    const Lengths lengths = read_band(p, index);
    listed = PlacedBand(sized, kListThreads, 1).write(p, listed);
    sized = size_band(p, index, request_of(p, index, lengths, owned.end));
    const bool is_long = 2.f * p.blocks * sized.work.longest > steps && kListThreads * sized.work.steps > steps;
    const Scanned<int> places = block_scan(int{is_long}, scratch, Sum());
    if (is_long && long_count + places.before < kListThreads) {
      long_bands[long_count + places.before] = sized;
      sized = {};
    }
    long_count = min(long_count + places.total, kListThreads);
  }
  __syncthreads();

  Taken start{kListThreads};
  if (long_count > 0) {
    const SizedBand own = threadIdx.x < long_count ? long_bands[threadIdx.x] : SizedBand{};
    const PlacedBand placed(own, long_count, choose_splits(p, long_count, own.work, {}, steps));
    start = {kListThreads - long_count, -placed.taken.total.tickets};
    listed.slots = placed.write(p, start).slots;
  }
  const PlacedBand last(sized, kListThreads, choose_splits(p, kListThreads, sized.work, listed));
  finish_list(p, start, last.write(p, listed), owned);
}

}  // namespace neve::prefill

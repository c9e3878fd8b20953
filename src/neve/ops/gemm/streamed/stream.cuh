// A product of up to 16 tokens, built to follow one kernel and to lead to the next with no pause in the reading of
// memory. streamed_linear.cu, streamed_qkv.cu and streamed_experts.cu each add an epilogue.
//
// Roofline  Memory: each weight is read once. A boundary between kernels takes as long as several megabytes do.
// Blocks    A block has some pairs of the weight's rows, and all of K, so its epilogue has finished sums. A pair is two
//           rows that an epilogue needs together: a gate and its up, or the columns that RoPE turns. The block stages
//           all of x, where it can also normalise it (tokens.cuh).
// Warps     The block's chunks, strip after strip, are cut into a range for each warp. A warp copies them into a
//           ring of its own and multiplies them on mma.sync (weights.cuh), so no warp waits for another until their
//           sums are added, in the order of K.
// Overlap   Each warp prefetches into L2 a fixed distance ahead of its copies, and starts on that before the previous
//           kernel has ended. With its last prefetch it admits the next kernel, whose own then keep memory busy.
//           L2 is coherent, so it does no harm if the previous kernel writes the weights.
#pragma once

#include <neve/ptx/grid.cuh>

#include "tokens.cuh"
#include "weights.cuh"

namespace neve::gemm::streamed {

// A block's strips of one matrix.
struct BlockStrips {
  int matrix, first_pair, pairs, count;

  __device__ BlockStrips(const Problem& p, int block, int matrix = 0)
      : matrix(matrix), first_pair(block * p.block_pairs.value), pairs(min(p.pairs - first_pair, p.block_pairs.value)),
        count(ceil_div<unsigned>(pairs, kStripPairs)) {}

  __device__ Strip operator[](int strip) const {
    return {matrix, first_pair + strip * kStripPairs, min(pairs - strip * kStripPairs, kStripPairs)};
  }

  // Calls `visit(output, token, pair)`, where both count from the block's first. A thread has the same ones each time.
  template <class Visit>
  __device__ void for_each_output(const Problem& p, Visit visit) const {
#pragma unroll 1
    for (int output = threadIdx.x; output < p.tokens * p.block_pairs.value; output += kThreads) {
      const auto [token, pair] = p.block_pairs.divide(output);
      if (pair < pairs) visit(output, token, pair);
    }
  }
};

// `Strips` has a `count`, and gives each `Strip` by its index. The tokens are `kFragments` of 8.
template <int kFragments, class Strips>
class Stream {
 public:
  // Starts to prefetch, so it may come before `await_previous_kernel`.
  __device__ Stream(const Problem& p, Shared& shared, const Strips& strips)
      : p_(p), shared_(shared), strips_(strips), warp_(uniform(threadIdx.x / 32)),
        share_(ceil_div<unsigned>(strips.count * p.chunks.value, kWarps)), first_(warp_ * share_),
        count_(min(strips.count * p.chunks.value - first_, share_)), ahead_(p, strips, first_),
        cursor_(p, strips, first_) {
    prefetch_factors();
    prefetch(p.chunks_ahead, count_);
    list_warps();
  }

  // Multiplies by the rows of x from `first_row`. It calls `prepare` while those are on their way, for the epilogue's
  // loads. A barrier comes after that, and another at the end.
  template <class Prepare>
  __device__ void multiply(int first_row, Prepare prepare) {
    request_tokens(p_, shared_, first_row);
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) request(stage, stage < count_);
    load_factors();
    prepare();
    cp_async_wait_group<kStages>();
    if (p_.norm.applies) normalize_tokens(p_, shared_);
    __syncthreads();

    auto [strip, chunk] = p_.chunks.divide(first_);
    float sums[kSumSets][kFragments][4] = {};
#pragma unroll 1
    for (int left = count_, stage = 0; left > 0; stage = stage == kStages - 1 ? 0 : stage + 1) {
      if ((count_ - left) % kPrefetchedAtOnce == 0) prefetch(kPrefetchedAtOnce, left - p_.chunks_ahead);
      cp_async_wait_group<kStages - 1>();
      __syncwarp();
      const Runs halves[] = {{p_, shared_.stages[warp_][stage], 0}, {p_, shared_.stages[warp_][stage], 1}};
      __syncwarp();
      request(stage, left-- > kStages);
      const uint4* x[kFragments];
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        const int row = strips_[strip].x_row + min(8 * fragment + threadIdx.x % 32 / 4, p_.tokens - 1);
        x[fragment] = p_.staged(shared_, row) + chunk * (kChunkColumns / 8) + threadIdx.x % 4;
      }
      multiply_chunk(sums, halves, x);
      if (++chunk == p_.chunks.value || left == 0) {
        put_aside(sums, strip++);
        chunk = 0;
      }
    }
    __syncthreads();
  }

  // The scaled sums of a pair's two rows, with their biases. `pair` counts through the block's strips.
  __device__ float2 result(int token, unsigned pair) const {
    const int strip = pair / kStripPairs;
    const auto [first, last] = shared_.warps[strip];
    float2 sum{};
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if (first + i > last) continue;
      const float2 part = p_.sums(shared_, strip, first + i)[token][pair % kStripPairs];
      sum = {sum.x + part.x, sum.y + part.y};
    }
    const float2 scale = shared_.scales[pair], bias = shared_.biases[pair];
    return {fmaf(sum.x, scale.x, bias.x), fmaf(sum.y, scale.y, bias.y)};
  }

 private:
  // Memory is read faster in runs of 512 bytes than of 128, as grouped/tile.cuh says.
  static constexpr int kPrefetchedAtOnce = 4;
  static_assert(kMostStrips * kStripPairs <= kThreads, "each pair needs a thread");

  // Every call commits a group, so that a stage's is always as many from the latest.
  __device__ void request(int stage, bool wanted) {
    if (wanted) {
      cursor_.copy(shared_.stages[warp_][stage], createpolicy(p_.evicts_weights));
      cursor_.advance();
    }
    cp_async_commit_group();
  }

  __device__ void prefetch(int chunks, int unrequested) {
#pragma unroll 1
    for (int i = min(chunks, unrequested); i > 0; --i) {
      ahead_.prefetch();
      ahead_.advance();
    }
    if (unrequested <= chunks) admit_next_kernel();
  }

  // Calls `visit(pair, matrix, rows)` in a thread for each pair. They are the block's last, as the epilogue's own loads
  // fall to the first.
  template <class Visit>
  __device__ void with_own_pair(Visit visit) const {
    const unsigned pair = kThreads - 1 - threadIdx.x;
    if (pair >= strips_.count * kStripPairs) return;
    const Strip strip = strips_[pair / kStripPairs];
    const int own = strip.first_pair + min(int(pair % kStripPairs), strip.pairs - 1);
    const int rows[] = {p_.row(own, false), min(p_.row(own, true), p_.features - 1)};
    visit(pair, max(strip.matrix, 0), rows);
  }

  __device__ void prefetch_factors() const {
    with_own_pair([&](int, int matrix, const int (&rows)[2]) {
#pragma unroll
      for (const int row : rows) {
        if (p_.w.row_scales) prefetch_l2(p_.w.row_scales.row(matrix, row));
        if (p_.bias.data) prefetch_l2(p_.bias.address(matrix, row));
      }
    });
#pragma unroll 1
    for (int column = 32 * threadIdx.x; p_.norm.weight && 2 * column < p_.x.bytes.width; column += 32 * kThreads)
      prefetch_l2(p_.norm.weight + column);
  }

  __device__ void list_warps() const {
    const unsigned strip = threadIdx.x, chunks = p_.chunks.value;
    if (strip < strips_.count)
      shared_.warps[strip] = {int(strip * chunks / share_), int(((strip + 1) * chunks - 1) / share_)};
  }

  __device__ void load_factors() const {
    with_own_pair([&](unsigned pair, int matrix, const int (&rows)[2]) {
      // Every load is asked for before the first is used.
      const float own[] = {p_.w.row_scale(matrix, rows[0]), p_.w.row_scale(matrix, rows[1])};
      const float global[] = {p_.w.global_scale.at(matrix, rows[0]), p_.w.global_scale.at(matrix, rows[1])};
      float biases[2];
      p_.bias.gather(biases, matrix, rows);
      shared_.scales[pair] = {own[0] * global[0] * kMissingFactor, own[1] * global[1] * kMissingFactor};
      shared_.biases[pair] = {biases[0], biases[1]};
    });
  }

  __device__ void put_aside(float (&sums)[kSumSets][kFragments][4], int strip) const {
    const int lane = fresh_thread_index() % 32;
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
      const auto sum = [&](int e) {
        return kSumSets == 1 ? sums[0][i / 2][e] : sums[0][i / 2][e] + sums[kSumSets - 1][i / 2][e];
      };
      if (token < p_.tokens) p_.sums(shared_, strip, warp_)[token][lane / 4] = {sum(i % 2), sum(i % 2 + 2)};
    }
#pragma unroll
    for (int i = 0; i < 4 * kSumSets * kFragments; ++i) sums[i / 4 % kSumSets][i / 4 / kSumSets][i % 4] = 0;
  }

  const Problem& p_;
  Shared& shared_;
  const Strips& strips_;
  const int warp_;
  const int share_, first_, count_;  // In chunks. The last warps' count may be 0 or less.
  Cursor<false, Strips> ahead_;
  Cursor<true, Strips> cursor_;
};

}  // namespace neve::gemm::streamed

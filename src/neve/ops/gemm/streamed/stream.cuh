// A product of a few tokens, built to follow one kernel and to lead to the next with little pause in the reading of
// memory. streamed_linear.cu, streamed_qkv.cu and streamed_experts.cu each add an epilogue.
//
// Roofline  Memory: each weight is read once. But a lone warp runs only 100 instructions in 0.2 us, in which memory
//           could have delivered 0.6 MB. So a kernel does all it can before its wait, or in several warps at once.
// Tiles     A block has some pairs of the weight's rows, and all of K, so its epilogue has finished sums. A pair is two
//           rows that an epilogue needs together: a gate and its up, or the columns that RoPE turns.
// Warps     Consumers stage all of x (tokens.cuh). Then each team streams a range of the tile through a ring of its own
//           (producer.cuh, consumer.cuh). The producers and a few spare warps have the epilogue ready by the time the
//           sums are.
// Overlap   Producers prefetch into L2 until the previous kernel has ended, and near their end admit the next kernel.
//           L2 is coherent, so it does no harm if the previous kernel writes the weights.
#pragma once

#include "consumer.cuh"
#include "producer.cuh"
#include "tokens.cuh"

namespace neve::gemm::streamed {

// A tile's strips of one matrix.
struct TileStrips {
  int matrix, first_pair, count;

  __device__ TileStrips(const Problem& p, int tile, int matrix = 0)
      : matrix(matrix), first_pair((tile * p.least_strips + min(tile, p.larger_tiles)) * kStripPairs),
        count(p.least_strips + (tile < p.larger_tiles)) {}

  __device__ Strip operator[](int strip) const { return {matrix, first_pair + strip * kStripPairs}; }
  __device__ int pairs(const Problem& p) const { return min(count * kStripPairs, p.pairs - first_pair); }
};

// A barrier of the block, or of its cluster, must follow.
__device__ inline void init_barriers(const Problem& p, Shared& shared) {
  if (threadIdx.x < kMostTeams * kMostStages) {
    mbarrier_init(shared.rings[threadIdx.x / kMostStages].full[threadIdx.x % kMostStages], 1);
    mbarrier_init(shared.rings[threadIdx.x / kMostStages].empty[threadIdx.x % kMostStages], kTeamConsumers);
  } else if (threadIdx.x == 32) {
    mbarrier_init(shared.awake, 1);
    mbarrier_init(shared.staged, p.consumers());
    mbarrier_init(shared.summed, p.consumers());
  } else if (threadIdx.x == 64) {
    prefetch_tensormap(p.w.map);
  }
}

// Multiplies the strips by the rows of x from `first_row`, in `kFragments` of 8 tokens. `Strips` has a `count`, and
// gives each `Strip` by its index. With `kWaits` it awaits the previous kernel, and otherwise the caller has.
template <int kFragments, bool kWaits = true, class Strips>
__device__ inline void multiply(const Problem& p, Shared& shared, const Strips& strips, int first_row) {
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= p.consumers() + p.teams.value) return await_previous_kernel();
  if (warp >= p.consumers())
    return Producer<Strips>(p, shared, strips, warp - p.consumers()).template load_all<kWaits>();
  TokenStager stager(p, shared, first_row);
  const auto wait = [&] {
    if constexpr (kWaits) {
      const int column = (32 * blockIdx.x + threadIdx.x) * (kLineBytes / 2);
      if (p.norm.weight && warp == 0 && 2 * column < p.x.bytes.width) prefetch_l2(p.norm.weight + column);
      await_previous_kernel();
      if (threadIdx.x == 32) mbarrier_arrive(shared.awake);
    }
  };
  // Many tokens need all the registers for their loads.
  if constexpr (kFragments > 1) {
    wait();
    stager.stage<8>();
  }
  Consumer<kFragments, Strips> consumer(p, shared, strips, warp);
  if constexpr (kFragments == 1) {
    wait();
    stager.stage<4>();
  }
  consumer.multiply_all();
  arrive_as_warp(shared.summed);
}

// Blocks past those that the work needs repeat the first ones, and write nothing. plan.py says why.
__device__ inline bool is_filler(const Problem& p) { return blockIdx.x >= p.needed_blocks; }

// An epilogue finds its places from it anew, so that they hold no registers through the products.
__device__ inline int block_index(const Problem& p) {
  int block = blockIdx.x;
  forget(block);
  return block < p.needed_blocks ? block : block - p.needed_blocks;
}

// A warp's place in the epilogue, where the consumers come last.
__device__ inline int epilogue_rank(const Problem& p) { return p.warps - 1 - threadIdx.x / 32; }

// Calls `visit(token, pair)` in whole warps, so the pair may lie past the tile's last.
template <class Visit>
__device__ inline void for_each_output(const Problem& p, Visit visit) {
#pragma unroll 1
  for (int run = epilogue_rank(p); run < p.tokens * p.segments.value && !is_filler(p); run += p.warps) {
    const auto [token, segment] = p.segments.divide(run);
    visit(token, 32 * segment + threadIdx.x % 32);
  }
  cp_async_wait_all();  // A producer's copies of scales must not outlive it.
}

// The result for a token and a pair, with all that it needs but the sums.
class PendingPair {
 public:
  // `pair` counts through the block's strips.
  template <class Strips>
  __device__ PendingPair(const Problem& p, Shared& shared, const Strips& strips, int token, unsigned pair) {
    const unsigned index = min(pair / kStripPairs, strips.count - 1);
    const Strip strip = strips[index];
    const int own = strip.first_pair + pair % kStripPairs, matrix = max(strip.matrix, 0);
    const int rows[] = {min(p.row(own, false), p.features - 1), min(p.row(own, true), p.features - 1)};
    // Every load is asked for before the first is used.
    const float of_rows[] = {p.w.row_scale(matrix, rows[0]), p.w.row_scale(matrix, rows[1])};
    const float global[] = {p.w.global_scale.at(matrix, rows[0]), p.w.global_scale.at(matrix, rows[1])};
    p.bias.gather(biases_, matrix, rows);

    const int share = share_of(p, strips.count), start = index * p.steps.value;
    const auto team_of = [&](int step) { return (step >= share) + (step >= 2 * share) + (step >= 3 * share); };
    teams_ = team_of(start + p.steps.value - 1) - team_of(start) + 1;
    parts_ =
        &p.sums(shared, index, team_of(start) * kTeamConsumers)[token][pair % kStripPairs] - p.sums(shared, 0, 0)[0];
    forget(teams_);
    forget(parts_);
#pragma unroll
    for (int i = 0; i < 2; ++i) scales_[i] = of_rows[i] * global[i] * kMissingFactor;
  }

  // Waits for the sums, and adds them in a fixed order. `factor` multiplies the product, and not the bias.
  __device__ float2 get(const Problem& p, Shared& shared, float factor = 1) const {
    const float2 scales{scales_[0] * factor, scales_[1] * factor};
    const float2* parts = p.sums(shared, 0, 0)[0] + parts_;
    float2 sum{};
    await_phase(shared.summed);
#pragma unroll 1
    for (int team = 0; team < teams_; ++team) {
#pragma unroll
      for (int i = 0; i < kTeamConsumers; ++i, parts += p.tokens * kStripPairs)
        sum = {sum.x + parts->x, sum.y + parts->y};
    }
    return {fmaf(sum.x, scales.x, biases_[0]), fmaf(sum.y, scales.y, biases_[1])};
  }

 private:
  float scales_[2], biases_[2];
  int parts_, teams_;
};

}  // namespace neve::gemm::streamed

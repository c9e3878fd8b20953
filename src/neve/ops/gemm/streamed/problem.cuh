// The arguments and the shared memory of a streamed product. stream.cuh explains the design.
#pragma once

#include <neve/ptx/registers.cuh>

#include "../operands.cuh"

namespace neve::gemm::streamed {

// A team is a producer warp and its consumers.
constexpr int kTeamConsumers = 4, kMostTeams = 4;
// plan.py counts on these to decide which blocks share an SM.
constexpr int registers(int fragments) { return fragments == 1 ? 48 : 72; }
constexpr int kMostTokens = 16, kMostStages = 4, kLargestCluster = 8;

// A strip is 8 pairs of the weight's rows, and a chunk is one line of L2 from each of those rows. Of each half of a
// chunk, a lane multiplies one run of both rows of a pair. A step has a chunk for each consumer of a team, as memory is
// read a tenth faster in runs of 512 bytes than of 128.
constexpr int kStripPairs = 8, kRunBytes = 16, kChunkBytes = kLineBytes, kStepBytes = kTeamConsumers * kChunkBytes;
constexpr int kChunkColumns = kChunkBytes * 8 / kWeightBits, kStepColumns = kTeamConsumers * kChunkColumns;
constexpr int kRunVectors = 16 / kWeightBits;  // So many vectors of x, of 8 columns each, meet a run.
constexpr int kChunkWords = kChunkColumns / (kScaleSpan ? kScaleSpan : kChunkColumns);  // The scales of each row.
constexpr int kPaddingVectors = 4;  // After each staged row, so that two neighbouring tokens are in different banks.

// Two boxes of TMA, of 8 rows each.
struct Stage {
  char rows[2][kTeamConsumers][kStripPairs][kChunkBytes];
};

struct StageScales {
  uint32_t words[kTeamConsumers * kChunkWords][kStripPairs][2];
};

using StripSums = float2[kStripPairs];  // Of one warp, for one token.

struct Strip {
  int matrix;  // One that is negative is not read, and gives sums that mean nothing.
  int first_pair;
  int x_row = 0;  // The staged row that is its first token.
};

struct Norm {
  bool applies = false;
  const X* weight = nullptr;
  float eps, weight_offset, inverse_width;
  Rows<X, 1> out{};  // If it has data, it takes the normalised rows.

  Norm() = default;
  Norm(bool applies, Tensor x, Tensor weight, double eps, double weight_offset, Tensor normalized)
      : applies(applies), weight(weight.data<const X>()), eps(eps), weight_offset(weight_offset),
        inverse_width(1.f / size_from_end(x, 0)), out(normalized ? Rows<X, 1>(normalized) : Rows<X, 1>{}) {}

  // fusion.py never folds a norm of float16.
  __device__ bool is_folded() const { return std::is_same_v<X, bfloat16> && applies; }
};

// What follows it has a size that depends on the call; see `Problem`.
struct alignas(1024) Shared {
  struct {
    uint64_t full[kMostStages], empty[kMostStages];
  } rings[kMostTeams];
  uint64_t awake, staged, summed, heads_summed;
  float squares[2 * kMostTeams * kTeamConsumers];  // Of x, for each half of a warp.

  // These are the epilogues' own.
  float head_squares[kMostTokens][kLargestCluster];
  int experts[kMostTokens];
};

// `Streamed.arguments` in plan.py chooses these.
struct Plan {
  int64_t products, tiles, blocks, teams, warps, stages, steps_ahead, least_shared_bytes;
};

struct Problem : Operands {
  Norm norm;
  int tokens;  // Those that meet each strip.
  int staged_rows, log_row_threads;
  int features, pairs;
  int tiles, least_strips, larger_tiles;  // The first tiles have one strip more.
  int needed_blocks, blocks, warps, stages, steps_ahead;
  Divisor teams;
  Divisor gap;  // Pairs are so many rows apart. Their upper rows are the first half of each run of twice as many.
  Divisor steps, segments;  // Those of a strip, and the runs of 32 pairs in a tile.
  bool evicts_weights;

  // The teams' stages follow `Shared`. These count bytes from the start of shared memory.
  int scales_offset, staged_offset, sums_offset, shared_bytes;

  // A block has its strips of so many `matrices`, and stages a row of x for each of those or for each token.
  Problem(const Operands& operands, Tensor w, const Norm& norm, int tokens, int matrices, int gap, Plan plan)
      : Operands(operands), norm(norm), tokens(tokens), staged_rows(tokens * matrices),
        log_row_threads(floor_log2(32 * kTeamConsumers * plan.teams / staged_rows)), features(size_from_end(w, 1)),
        pairs(ceil_div(features, 2)), tiles(plan.tiles), least_strips(ceil_div(pairs, kStripPairs) / tiles),
        larger_tiles(ceil_div(pairs, kStripPairs) % tiles), needed_blocks(plan.products * tiles), blocks(plan.blocks),
        warps(plan.warps), stages(plan.stages), steps_ahead(plan.steps_ahead), teams(plan.teams), gap(gap),
        steps(ceil_div(this->w.bytes.width, kStepBytes)), segments(ceil_div(tile_strips() * kStripPairs, 32)),
        evicts_weights(this->w.fills_lines(kChunkBytes)) {
    const Rows<const char, 2>& bytes = this->w.bytes;
    require(bytes.width % kChunkBytes == 0 && (gap == 1 || gap % kStripPairs == 0), "w cannot be streamed");
    const int64_t sizes[] = {kChunkBytes / 2, features, bytes.width / kChunkBytes, size_from_end(w, 2)};
    const int64_t strides[] = {bytes.strides[1] / 2, kChunkBytes / 2, bytes.strides[0] / 2};
    this->w.map = slab_map(bytes.data, sizes, strides, kStripPairs, kSlabColumns, kTeamConsumers);

    scales_offset = sizeof(Shared) + teams.value * stages * sizeof(Stage);
    staged_offset = scales_offset + kWidens * teams.value * stages * sizeof(StageScales);
    sums_offset = staged_offset + staged_rows * staged_stride() * sizeof(uint4);
    const int sums = (matrices * tile_strips() + teams.value - 1) * kTeamConsumers * tokens * sizeof(StripSums);
    shared_bytes = std::max<int>(sums_offset + sums, plan.least_shared_bytes);
    expect_at_least("the shared memory", tier::kSharedBytes, shared_bytes);
  }

  int tile_strips() const { return least_strips + (larger_tiles > 0); }
  __host__ __device__ int consumers() const { return teams.value * kTeamConsumers; }

  __host__ __device__ int vectors() const { return steps.value * (kStepColumns / 8); }
  __host__ __device__ int staged_stride() const { return vectors() + kPaddingVectors; }

  __device__ Stage* ring(Shared& shared, int team) const { return at<Stage>(shared, sizeof(Shared)) + team * stages; }
  __device__ StageScales* scales(Shared& shared, int team) const {
    return at<StageScales>(shared, scales_offset) + team * stages;
  }
  __device__ uint4* staged(Shared& shared, int row) const {
    return at<uint4>(shared, staged_offset) + row * staged_stride();
  }

  // Where a consumer leaves its sums for a strip. Teams take the strips in order, so no two of these meet.
  __device__ StripSums* sums(Shared& shared, int strip, int consumer) const {
    return at<StripSums>(shared, sums_offset) + (strip * kTeamConsumers + consumer) * tokens;
  }

  // The lower row of the last pair lies past the end if the number of rows is odd.
  __device__ int row(int pair, bool lower) const { return pair + (gap.divide(pair).quotient + lower) * gap.value; }

 private:
  template <class T>
  __device__ static T* at(Shared& shared, int offset) {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(&shared) + offset);
  }
};

__device__ inline Shared& shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  // The address passes through a shuffle, or it would be found anew for each use from a slow special register.
  return *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
}

// For a launcher's weight, whose other arguments have these names in every GEMM.
inline Operands operands_of(Tensor x, const Operand& w, Tensor bias, Tensor out) {
  const Tensor none(nullptr);
  return {Operand(x, none, none, 1, 0, false), w, FloatTable(bias, 0), Output(out), true};
}

template <auto kKernel, class... More>
void launch(const Launcher& launcher, const Problem& p, int cluster, const More&... more) {
  launcher.launch_within<kKernel, tier::kSharedBytes>(p.blocks, cluster, 32 * p.warps, p.shared_bytes, p, more...);
}

inline void list_facts(Facts& facts) {
  facts.add_line({{"team_consumers", kTeamConsumers},
                  {"strip_pairs", kStripPairs},
                  {"chunk_bytes", kChunkBytes},
                  {"step_columns", kStepColumns},
                  {"fixed_bytes", sizeof(Shared)},
                  {"stage_bytes", sizeof(Stage) + kWidens * sizeof(StageScales)},
                  {"padding_bytes", kPaddingVectors * sizeof(uint4)},
                  {"sums_bytes", sizeof(StripSums)}});
}

}  // namespace neve::gemm::streamed

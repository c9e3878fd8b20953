// The columns of each row's k largest scores, in rising order, by radix selection (radix_select.cuh).
//
// Passes    One pass over a row counts its scores' leading digits. A second moves all that may be chosen into shared
//           memory, where the choice is finished. If they are too many for that, further digits are counted first.
// Few rows  A long row is cut into parts, each of which chooses k. A second launch chooses among those.
// Roofline  Memory, for two readings of the scores; the second often finds them in L2.
#include <neve/index_output.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>

#include "radix_select.cuh"
#include "seen.cuh"

namespace neve::indexer {

using Score = DTYPE;
constexpr int kMostHeld = kTileKeys;
// A second launch costs as much as a block takes for so many scores.
constexpr int kLongestWholeRow = 24576;

struct Problem {
  Rows<const Score, 1> scores;
  SeenKeys seen;
  IndexOutput out;
  Score* finalists;  // The k scores that each part of a row has chosen, and their columns.
  int* finalist_columns;
  int k, most_parts;
};

// Rises with the score, from 0 for -inf. The two zeros are equal, and NaN is the largest.
__device__ inline uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.f);
  return (bits ^ (static_cast<int32_t>(bits) >> 31 | 0x80000000)) - 0x007FFFFF;
}

struct Scores {
  const Score* row;
  Range range;

  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
    const int misalignment = reinterpret_cast<uintptr_t>(row + range.first) % 16 / sizeof(Score);
#pragma unroll 1
    for (int tile = range.first - misalignment; tile < range.end; tile += kTileKeys) {
      const int first = tile + threadIdx.x * kOwnKeys;
      OwnKeys keys;
      if (first >= range.first && first + kOwnKeys <= range.end) {
        const auto scores = load<kOwnKeys>(row + first);
#pragma unroll
        for (int i = 0; i < kOwnKeys; ++i) keys[i] = key_of(scores[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kOwnKeys; ++i) keys[i] = range.holds(first + i) ? key_of(row[first + i]) : 0;
      }
      visit(keys, first);
    }
  }
};

// Keys in shared memory. A word of padding after each thread's own spreads the threads over the banks.
struct Held {
  uint32_t keys[kThreads][kOwnKeys + 1];
  int columns[kMostHeld];
};

struct HeldKeys {
  const Held& held;
  int count;

  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
    const int first = threadIdx.x * kOwnKeys;
    OwnKeys keys;
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) keys[i] = first + i < count ? held.keys[threadIdx.x][i] : 0;
    visit(keys, first);
  }
};

struct Shared {
  SelectScratch scratch;
  Held held;
};

// Calls `take(place, column)` for each chosen score, and returns how many they are.
template <class Take>
__device__ inline int choose(Scores scores, int k, Shared& shared, Take take) {
  Cut cut = scores.range.end - scores.range.first <= k ? cut_nothing() : Cut{1, ~0u, k, INT32_MAX};
#pragma unroll 1
  while (!cut.is_settled() && cut.inside > kMostHeld - (k - cut.wanted)) cut = narrow(scores, cut, shared.scratch);
  if (cut.is_settled()) {
    return compact(scores, cut, shared.scratch, [&](int place, uint32_t, int column) { take(place, column); });
  }
  const Cut all_inside{cut.low, cut.high, cut.inside, cut.inside};
  const HeldKeys held{shared.held,
                      compact(scores, all_inside, shared.scratch, [&](int place, uint32_t key, int column) {
                        shared.held.keys[place / kOwnKeys][place % kOwnKeys] = key;
                        shared.held.columns[place] = column;
                      })};
#pragma unroll 1
  while (!cut.is_settled()) cut = narrow(held, cut, shared.scratch);
  return compact(held, cut, shared.scratch, [&](int place, uint32_t, int i) { take(place, shared.held.columns[i]); });
}

__global__ void __launch_bounds__(kThreads, 2) choose_kernel(const __grid_constant__ Problem p, bool among_finalists) {
  extern __shared__ Shared shared_memory[];
  const int row = among_finalists ? blockIdx.x : blockIdx.x / p.most_parts;
  const int part = among_finalists ? 0 : blockIdx.x % p.most_parts;
  admit_next_kernel();
  await_previous_kernel();
  const Range seen = p.seen.of(row, p.scores.width, p.scores.width);
  const int count = seen.end - seen.first;
  // The parts are then as long as the row of their finalists.
  const int parts = count <= kLongestWholeRow ? 1 : clamp(static_cast<int>(sqrtf(count / p.k)), 1, p.most_parts);
  if (among_finalists ? parts == 1 : part >= parts) return;

  const int64_t first_finalist = (int64_t{row} * p.most_parts + part) * p.k;
  const int length = ceil_div(count, parts), first = seen.first + part * length;
  const Scores scores = among_finalists ? Scores{p.finalists + first_finalist, {0, parts * p.k}}
                                        : Scores{p.scores.row(row), {first, min(first + length, seen.end)}};
  const auto write = [&](int place, int column) {
    if (among_finalists) return p.out.set(row, place, column < 0 ? -1 : p.finalist_columns[first_finalist + column]);
    if (parts == 1) return p.out.set(row, place, column);
    p.finalists[first_finalist + place] = column < 0 ? Score(-kInfinity) : scores.row[column];
    p.finalist_columns[first_finalist + place] = column;
  };
  // The choice is staged, so that its loads and stores are all in flight together.
  const bool stages = p.k <= kBins;
  int* staged = shared_memory[0].scratch.counts;
  const int chosen = choose(scores, p.k, shared_memory[0], [&](int place, int column) {
    if (stages) staged[place] = column;
    else p.out.set(row, place, column);
  });
#pragma unroll 4
  for (int place = (stages ? 0 : chosen) + threadIdx.x; place < p.k; place += kThreads) {
    write(place, place < chosen ? staged[place] : -1);
  }
}

// `finalists` and their columns are [rows, parts, k]. They must not be given for a k over 4,096.
void top_k_indices(Tensor scores, Tensor starts, Tensor lens, Tensor out, Tensor finalists, Tensor finalist_columns) {
  const Problem p{Rows<const Score, 1>(scores),
                  {Indices(starts), Indices(lens)},
                  IndexOutput(out),
                  finalists.data<Score>(),
                  finalist_columns.data<int>(),
                  static_cast<int>(out.size(1)),
                  finalists ? static_cast<int>(finalists.size(1)) : 1};
  require(!finalists || p.k <= kBins, "a fault in neve: rows are cut into parts for too large a k");
  const Launcher launcher(out);
  launcher.launch<choose_kernel, sizeof(Shared)>(out.size(0) * p.most_parts, kThreads, p, false);
  if (finalists) launcher.launch<choose_kernel, sizeof(Shared)>(out.size(0), kThreads, p, true);
}

}  // namespace neve::indexer

NEVE_EXPORT(top_k_indices, neve::indexer::top_k_indices)

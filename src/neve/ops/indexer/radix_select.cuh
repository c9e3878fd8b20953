// A block's exact choice of the k largest of some keys, in their own order. Of equal keys the earliest are taken.
//
// A source has `for_each_tile(visit)`, which every thread leaves to call `visit(keys, first_index)` equally often, with
// adjacent keys, and with later keys in later threads and calls. A key of 0 is never chosen.
#pragma once

#include <neve/numeric.cuh>
#include <neve/reduce.cuh>
#include <neve/tier.cuh>

namespace neve::indexer {

constexpr int kWarps = 16, kThreads = kWarps * 32, kOwnKeys = tier::kSmallShared ? 8 : 16;
constexpr int kTileKeys = kThreads * kOwnKeys;
constexpr int kDigitBits = 12, kBins = 1 << kDigitBits;

using OwnKeys = Vector<uint32_t, kOwnKeys>;

// Every key above [low, high] is chosen, and `wanted` of the `inside` keys within it.
struct Cut {
  uint32_t low, high;
  int wanted, inside;

  __device__ bool is_settled() const { return low == high || wanted >= inside; }
};

// Takes every key but those of 0.
__device__ inline Cut cut_nothing() { return {1, 0, 0, 0}; }

struct SelectScratch {
  alignas(16) int counts[kBins];
  int of_warps[2][kWarps];
  Cut cut;
};

// Counts the keys within the cut by their next digit, and moves the cut into the bin that holds the last one wanted.
template <class Source>
__device__ inline Cut narrow(const Source& source, Cut cut, SelectScratch& scratch) {
  constexpr int kOwnBins = kBins / kThreads;
  const int shift = max(32 - __clz(cut.high - cut.low) - kDigitBits, 0),
            first_bin = kBins - (threadIdx.x + 1) * kOwnBins;
  store(scratch.counts + first_bin, Vector<int, kOwnBins>{});
  __syncthreads();
  source.for_each_tile([&](const OwnKeys& keys, int) {
#pragma unroll
    for (uint32_t key : keys.values) {
      if (key - cut.low <= cut.high - cut.low) atomicAdd(&scratch.counts[(key - cut.low) >> shift], 1);
    }
  });
  __syncthreads();

  const auto counts = load<kOwnBins>(scratch.counts + first_bin);
  int own = 0;
#pragma unroll
  for (int count : counts.values) own += count;
  auto [above, total] = block_scan(own, scratch.of_warps[0], Sum());
  if (threadIdx.x == 0 && total < cut.wanted) scratch.cut = cut_nothing();
#pragma unroll
  for (int i = kOwnBins - 1; i >= 0; above += counts[i--]) {
    if (above >= cut.wanted || above + counts[i] < cut.wanted) continue;
    const uint32_t low = cut.low + (static_cast<uint32_t>(first_bin + i) << shift);
    scratch.cut = {low, low + min((1u << shift) - 1, cut.high - low), cut.wanted - above, counts[i]};
  }
  __syncthreads();
  return scratch.cut;
}

// Calls `take(place, key, index)` for each chosen key, with places that rise with the index. Returns how many they are.
template <class Source, class Take>
__device__ inline int compact(const Source& source, Cut cut, SelectScratch& scratch, Take take) {
  int above = 0, inside = 0, tile = 0;
  source.for_each_tile([&](const OwnKeys& keys, int first_index) {
    // The two counts share a word, as a tile has fewer than 2^16 keys.
    int own = 0;
#pragma unroll
    for (uint32_t key : keys.values) own += key > cut.high ? 1 : key >= cut.low ? 1 << 16 : 0;
    const auto [before, total] = block_scan(own, scratch.of_warps[++tile % 2], Sum());
    if (own) {
      int place = above + (before & 0xFFFF) + min(inside + (before >> 16), cut.wanted);
      int still_wanted = cut.wanted - inside - (before >> 16);
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        if (keys[i] > cut.high || (keys[i] >= cut.low && still_wanted-- > 0)) take(place++, keys[i], first_index + i);
      }
    }
    above += total & 0xFFFF;
    inside += total >> 16;
  });
  __syncthreads();
  return above + min(inside, cut.wanted);
}

}  // namespace neve::indexer

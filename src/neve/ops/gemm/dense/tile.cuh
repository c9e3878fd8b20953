// The tiles of `linear`, and their shared memory.
#pragma once

#include <neve/store_buffer.cuh>

#include "../operands.cuh"

namespace neve::gemm {

template <class Base>
struct DenseTile : Base {
  // The padding keeps a warp's writes in different banks.
  using Sums = float[Base::kSwapped && tier::kClusters ? Base::kTokens : 1][Base::kFeatures + 4];
  using WarpStoreBuffer = StoreBuffer<Base::kFeatures>;
  using StoreBuffers = std::conditional_t<Base::kSwapped, char, WarpStoreBuffer[Base::kConsumerWarps]>;

  // The largest tiles would gain too little from a wider split-K to be worth compiling it.
  static constexpr int kMostSplits = !Base::kSwapped || !tier::kClusters ? 1
                                     : Base::kTokens > 128               ? 2
                                     : Base::kParts > 1                  ? 4
                                                                         : 8;
  static constexpr int kStages = Base::stages_beside(sizeof(StoreBuffers) + sizeof(typename Base::Factors) + 80);

  struct Shared {
    union {
      typename Base::Stage stages[kStages];
      alignas(16) Sums sums;
    };
    StoreBuffers store_buffers;
    typename Base::Factors factors;
    // The epilogue learns its place from the producer, or that would hold registers through the mainloop.
    Work finished_work;
    int finished_piece;
    typename Base::StageScales scales[kStages][Base::kScaleLaps];
    RingBarriers<kStages> stage_barriers;
    RingBarriers<1> factor_barriers;
  };
};

// Small stages are made deeper. That spreads the cost of their barriers, and memory is read faster in longer runs.
constexpr int depth_of(int features, int tokens) {
  if (tier::kSmallShared && kWeightBits == 16) return kBlock / 2;
  if (kWidens)
    return kWeightBits == 4 && tokens <= (!tier::kLargeShared ? 16
                                          : !tier::kWgmma     ? 32
                                          : features > 128    ? 48
                                                              : 32)
               ? 2 * kBlock
               : kBlock;
  return features * kWeightBits <= 512 ? 2 * kBlock : kBlock;
}

// mma.sync needs registers for its operands too.
constexpr bool fits_twice(int features, int tokens) {
  return tier::kLargeShared && (tier::kWgmma ? features <= 128 && tokens <= 64 : features <= 64 && tokens <= 16);
}

template <int kFeatures, int kTokens>
using Swapped = DenseTile<
    Tile<false, true, kFeatures, kTokens, depth_of(kFeatures, kTokens), fits_twice(kFeatures, kTokens) ? 2 : 1>>;

template <int kFeatures>
using Unswapped = DenseTile<Tile<false, false, kFeatures, 128, kBlock, 1>>;

}  // namespace neve::gemm

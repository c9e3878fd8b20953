// The tiles of `linear`, and their shared memory.
#pragma once

#include <neve/store_buffer.cuh>

#include "../tile.cuh"

namespace neve::gemm {

template <class Base>
struct DenseTile : Base {
  // The padding keeps a warp's writes in different banks.
  using Sums = float[Base::kSwapped ? Base::kTokens : 1][Base::kFeatures + 4];
  using WarpStoreBuffer = StoreBuffer<Base::kFeatures>;
  using StoreBuffers = std::conditional_t<Base::kSwapped, char, WarpStoreBuffer[Base::kConsumerWarps]>;

  // The largest tiles would gain too little from a wider split-K to be worth compiling it.
  static constexpr int kMostSplits = !Base::kSwapped ? 1 : Base::kTokens > 128 ? 2 : 8;
  static constexpr int kStages = Base::stages_beside(Base::kSwapped ? 16 : sizeof(StoreBuffers));

  struct Shared {
    union {
      typename Base::Stage stages[kStages];
      alignas(16) Sums sums;
    };
    StoreBuffers store_buffers;
    typename Base::Factors factors;
    typename Base::StageScales scales[kStages];
    RingBarriers<kStages> stage_barriers;
    RingBarriers<1> factor_barriers;
  };
};

// Small stages are made deeper, which spreads the cost of their barriers, where the registers allow.
constexpr int depth_of(int features, int tokens) {
  return features * kWeightBits <= 512 && (tokens == 16 || !kWidens) && kScaleSpan != 32 ? 2 * kBlock : kBlock;
}

template <int kFeatures, int kTokens>
using Swapped = DenseTile<Tile<TileKind::kSwapped, kFeatures, kTokens, depth_of(kFeatures, kTokens),
                               tier::kLargeShared && kFeatures <= 128 && kTokens <= 64 ? 2 : 1>>;

template <int kFeatures>
using Unswapped = DenseTile<Tile<TileKind::kUnswapped, kFeatures, 128, kBlock, 1>>;

}  // namespace neve::gemm

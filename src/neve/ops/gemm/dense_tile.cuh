// The tiles of `linear`, and their shared memory.
#pragma once

#include <neve/outbox.cuh>

#include "tile.cuh"

namespace neve::gemm {

template <class Base>
struct DenseTile : Base {
  // The padding keeps a warp's writes in different banks.
  using Sums = float[Base::kSwapped ? Base::kTokens : 1][Base::kFeatures + 4];
  using WarpOutbox = Outbox<Base::kFeatures>;
  using Outboxes = std::conditional_t<Base::kSwapped, char, WarpOutbox[Base::kConsumerWarps]>;

  // The largest tiles would gain too little from more to be worth compiling them.
  static constexpr int kMostSplits = !Base::kSwapped ? 1 : Base::kTokens > 128 ? 2 : 8;
  static constexpr int kStages = Base::stages_beside(Base::kSwapped ? 16 : sizeof(Outboxes));

  struct Shared {
    union {
      typename Base::Stage stages[kStages];
      alignas(16) Sums sums;
    };
    Outboxes outboxes;
    typename Base::Terms terms;
    typename Base::StageScales scales[kStages];
    RingBarriers<kStages> stage_barriers;
    RingBarriers<1> terms_barriers;
  };
};

// Small stages are made deeper, which spreads the cost of their barriers, where the registers allow.
constexpr int depth_of(int features, int tokens) {
  return features * kWeightBits <= 512 && (tokens == 16 || !kWidens) && kScaleSpan != 32 ? 2 * kBlock : kBlock;
}

template <int kFeatures, int kTokens>
using Swapped = DenseTile<Tile<Stance::kSwapped, kFeatures, kTokens, depth_of(kFeatures, kTokens),
                               NEVE_HOPPER && kFeatures <= 128 && kTokens <= 64 ? 2 : 1>>;

template <int kFeatures>
using Upright = DenseTile<Tile<Stance::kUpright, kFeatures, 128, kBlock, 1>>;

}  // namespace neve::gemm

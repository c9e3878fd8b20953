// The tiles of `grouped_linear`, and their shared memory.
#pragma once

#include "operands.cuh"

namespace neve::gemm {

constexpr int kChunkTokens = 16;  // The result leaves in chunks of so many.
constexpr int kWorksAhead = 4;

// A stage is one slab of x deep, unless scales cover more.
template <int kTileFeatures, int kTileTokens>
struct GroupedTile : Tile<Stance::kGrouped, kTileFeatures, kTileTokens, kScaleSpan || kXBits == 8 ? kBlock : kBlock / 2,
                          NEVE_HOPPER && kTileFeatures == 128 ? 2 : 1> {
  using Base = typename GroupedTile::Tile;

  // For each group of four warps and each part. The padding keeps a warp's writes in different banks.
  using Chunks = float[Base::kPartRows / kGroupRows][2][kChunkTokens][kGroupRows + 4];

  struct Extras {
    alignas(16) Chunks chunks;
    int destinations[kTileTokens];  // Each token's row of the result.
    Work works[kWorksAhead];
    RingBarriers<kWorksAhead> work_barriers;
  };

  static constexpr int kStages = Base::stages_beside(sizeof(Extras));

  struct Shared {
    typename Base::Stage stages[kStages];
    Extras extras;
    typename Base::Terms terms;
    typename Base::StageScales scales[kStages];
    RingBarriers<kStages> stage_barriers;
    RingBarriers<1> terms_barriers;
  };
};

// As many as the registers hold. A little over 128 lets a pair take a group of about 256 in one turn.
constexpr int kMostTokens = kPromotes && kScaleSpan ? 96 : kXBits == 16 && !kWidens ? 144 : 128;

}  // namespace neve::gemm

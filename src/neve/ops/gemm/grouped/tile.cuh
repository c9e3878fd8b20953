// The tiles of `grouped_linear`, and their shared memory.
#pragma once

#include "../operands.cuh"

namespace neve::gemm {

constexpr int kWorksAhead = 4;

// Memory is read fastest in long runs of a row: groups of 4 rows take 5% less time with 512 bytes than with 128
// (H100). Such stages leave room for only one block on an SM.
constexpr int grouped_depth(int tokens) {
  if (tier::kLargeShared && tokens == 16 && !kWidens) return 2 * kBlock;
  return kScaleSpan || kXBits == 8 ? kBlock : kBlock / 2;
}

constexpr int grouped_residents(int features, int tokens) {
  return tier::kLargeShared && features == 128 && (tokens > 16 || kWeightBits < 16) ? 2 : 1;
}

template <int kTileFeatures, int kTileTokens>
struct GroupedTile : Tile<TileKind::kGrouped, kTileFeatures, kTileTokens, grouped_depth(kTileTokens),
                          grouped_residents(kTileFeatures, kTileTokens)> {
  using Base = typename GroupedTile::Tile;

  // The result leaves in rounds of so many tokens. The padding keeps a warp's writes in different banks.
  static constexpr int kRoundTokens = kTileTokens == 144 ? 48 : std::min(kTileTokens, 64);

  struct Extras {
    alignas(16) uint16_t store_buffers[Base::kPartRows / kGroupRows][kRoundTokens][kGroupRows + 8];
    int destinations[kTileTokens];  // Each token's row of the result.
    Work works[kWorksAhead];
    RingBarriers<kWorksAhead> work_barriers;
  };

  static constexpr int kStages = Base::stages_beside(sizeof(Extras));

  struct Shared {
    typename Base::Stage stages[kStages];
    Extras extras;
    typename Base::Factors factors;
    typename Base::StageScales scales[kStages];
    RingBarriers<kStages> stage_barriers;
    RingBarriers<1> factor_barriers;
  };
};

// The most tokens whose sums the registers hold. A little over 128 lets a pair of blocks take about 256 in one turn.
constexpr int most_tokens() {
  if (kXBits == 16) return kWeightBits == 16 ? 144 : kWeightBits == 8 ? 96 : 128;
  if (kWeightsAre<int8>) return kScaleSpan ? 80 : 128;
  return kScaleSpan ? 96 : 112;
}

}  // namespace neve::gemm

// The tiles of `grouped_linear`, and their shared memory.
#pragma once

#include "../operands.cuh"

namespace neve::gemm {

constexpr int kWorksAhead = 4, kFactorsAhead = 2;

// Memory is read fastest in long runs of a row: groups of 4 rows take 5% less time with 512 bytes than with 128
// (H100), and runs of 64 bytes cost 3 to 10% more again (H200).
constexpr int grouped_depth(int tokens) {
  if (tier::kLargeShared && kWeightBits == 16 && tokens == 16) return kBlock;
  if (tier::kLargeShared && tokens <= (kWeightBits == 4 ? 48 : kWidens ? 8 : 16)) return 2 * kBlock;
  return kScaleSpan || kXBits == 8 ? kBlock : kBlock / 2;
}

// A tile's features are two halves, each some adjacent rows of the weight, so that a gate and its `up` meet in a block.
template <bool kSwapAb, int kTileFeatures, int kTileTokens, int kTileDepth = grouped_depth(kTileTokens),
          int kResidentBlocks = tier::kWgmma && kTileFeatures <= 128 ? 2 : 1>
struct GroupedTile : Tile<true, kSwapAb, kTileFeatures, kTileTokens, kTileDepth, kResidentBlocks> {
  using Base = typename GroupedTile::Tile;
  using WeightTile = std::conditional_t<kSwapAb, typename Base::RowTile, typename Base::ColumnTile>;
  using TokenTile = std::conditional_t<kSwapAb, typename Base::ColumnTile, typename Base::RowTile>;
  static constexpr int kHalf = kTileFeatures / 2;

  // A swapped tile's result leaves in rounds of so many tokens. The padding keeps a warp's writes in different banks.
  static constexpr int kRoundTokens = kTileTokens % 48 == 0 ? 48 : std::min(kTileTokens, 64);
  using SwappedBuffers = std::conditional_t<Base::kParts == 1, float[kTileTokens][kTileFeatures + 4],
                                            uint16_t[Base::kPartRows / kGroupRows][kRoundTokens][kGroupRows + 8]>;
  using StoreBuffers =
      std::conditional_t<kSwapAb, SwappedBuffers, SwizzledTile<16, kSlabColumns>[Base::kConsumerWarps]>;

  struct Factors : Base::Factors {
    int destinations[kTileTokens];  // Each token's row of the result.
    Work work;                      // The consumers' own copy would hold registers through the mainloop.
  };

  struct Extras {
    Factors factors[kFactorsAhead];
    Work works[kWorksAhead];
    RingBarriers<kFactorsAhead> factor_barriers;
    RingBarriers<kWorksAhead> work_barriers;
  };

  static constexpr int kStages = Base::stages_beside(sizeof(StoreBuffers) + sizeof(Extras));

  struct Shared {
    typename Base::Stage stages[kStages];
    StoreBuffers store_buffers;
    Extras extras;
    typename Base::StageScales scales[kStages][Base::kScaleLaps];
    RingBarriers<kStages> stage_barriers;
  };

  // These pick an operand's member of a stage, or of its scales.
  template <class Both>
  __device__ static auto& of_weights(Both& both) {
    if constexpr (kSwapAb) return both.rows;
    else return both.columns;
  }

  template <class Both>
  __device__ static auto& of_tokens(Both& both) {
    if constexpr (kSwapAb) return both.columns;
    else return both.rows;
  }
};

// The most tokens whose sums the registers hold. A little over 128 lets two tiles take about 256.
constexpr int most_tokens() {
  if (kXBits == 16) return kWeightBits == 16 ? 144 : kWeightBits == 8 ? 96 : 128;
  if (kWidens) return 144;
  if (kWeightsAre<int8>) return kScaleSpan ? 80 : 128;
  return kScaleSpan ? 96 : 112;
}

}  // namespace neve::gemm

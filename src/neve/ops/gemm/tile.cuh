// A block's share of the result, its warps and its shared memory.
#pragma once

#include <algorithm>
#include <neve/pipeline.cuh>
#include <neve/swizzled_tile.cuh>

#include "formats.cuh"

namespace neve::gemm {

constexpr int kGroupRows = 64;  // Of a product, for four warps.

// The tensor cores multiply `kRows` of one operand by `kColumns` of the other, in one or two parts, and a stage holds
// `kDepth` of K. Registers and shared memory are cut so that an SM holds `kResident` blocks.
template <bool kSwappedTile, int kTileFeatures, int kTileTokens, int kTileDepth, int kResidentBlocks>
struct Tile {
  static constexpr bool kSwapped = kSwappedTile;
  static constexpr int kFeatures = kTileFeatures, kTokens = kTileTokens, kDepth = kTileDepth;
  static constexpr int kResident = kResidentBlocks;

  static constexpr int kRows = kSwapped ? kFeatures : kTokens, kColumns = kSwapped ? kTokens : kFeatures;
  static constexpr int kPartRows = std::min(kRows, 2 * kGroupRows), kPartColumns = std::min(kColumns, 128);
  static constexpr int kParts = kRows * kColumns / (kPartRows * kPartColumns);
  static constexpr int kRowStep = kSwapped ? kPartRows : 0, kColumnStep = kSwapped ? 0 : kPartColumns;
  using RowType = std::conditional_t<kSwapped, W, X>;
  using ColumnType = std::conditional_t<kSwapped, X, W>;
  using Totals = Total[kParts][kPartColumns / 8][4];

  // Only a whole warpgroup can hand its registers over.
  static constexpr bool kMovesRegisters = NEVE_HOPPER && kResident == 1 && kPartRows > kGroupRows;
  static constexpr int kConsumerWarps = kPartRows / 16, kProducerWarps = NEVE_HOPPER && !kMovesRegisters ? 2 : 4;
  static constexpr int kThreads = 32 * (kConsumerWarps + kProducerWarps);

  // Swizzled tiles count in 16-bit columns.
  using RowTile = SwizzledTile<kRows, kDepth * (kSwapped ? kWeightBits : kXBits) / 16>;
  using ColumnTile = SwizzledTile<kColumns, kDepth * kXBits / 16>;
  struct Stage {
    RowTile rows;
    ColumnTile columns;
  };

  static constexpr int kScaleWords = kDepth / (kScaleSpan ? kScaleSpan : kDepth);
  static constexpr int kColumnsPerScale = kSwapped ? 1 : kPartColumns;
  struct alignas(16) StageScales {
    uint32_t rows[kScaleWords][kScaleSpan ? kRows : 2];
    uint32_t columns[kScaleWords][kScaleSpan && kPromotes ? kColumns / kColumnsPerScale : 1];
  };

  // What is applied once, to the finished sums.
  struct alignas(16) Terms {
    float token_scales[kTokens], feature_scales[kFeatures], biases[kFeatures];
  };

  // The padding of these two keeps a warp's writes in different banks.
  using Sums = float[kSwapped ? kTokens : 1][kFeatures + 4];
  using Outbox = uint16_t[kSwapped ? 1 : kTokens][kSwapped ? 8 : kColumns + 8];

  static constexpr int kBudget = NEVE_HOPPER ? (228 << 10) / kResident - 1024 : 99 << 10;
  static constexpr int kStages = std::min<int>(
      (kBudget - sizeof(Terms) - sizeof(Outbox) - 16) / (sizeof(Stage) + sizeof(StageScales) + 16), 16);

  struct Shared {
    union {
      Stage stages[kStages];
      alignas(16) Sums sums;
    };
    alignas(16) Outbox outbox;
    Terms terms;
    StageScales scales[kStages];
    RingBarriers<kStages> stage_barriers;
    RingBarriers<1> terms_barriers;
    static_assert(kParts <= 2 && kDepth % kBlock == 0 && kStages >= 2);
    static_assert(kSwapped || (NEVE_HOPPER && kXBits == 8));
  };
};

// Small stages are made deeper, which spreads the cost of their barriers, where the registers allow.
constexpr int depth_of(int features, int tokens) {
  return features * kWeightBits <= 512 && (tokens == 16 || !kWidens) && kScaleSpan != 32 ? 2 * kBlock : kBlock;
}

// Features are the rows.
template <int kFeatures, int kTokens>
using Swapped = Tile<true, kFeatures, kTokens, depth_of(kFeatures, kTokens),
                     NEVE_HOPPER && kFeatures <= 128 && kTokens <= 64 ? 2 : 1>;

// Tokens are the rows.
template <int kFeatures>
using Upright = Tile<false, kFeatures, 128, kBlock, 1>;

}  // namespace neve::gemm

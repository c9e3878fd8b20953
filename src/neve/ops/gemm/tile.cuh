// A GEMM's tile: the part of the result that a block makes, the block's warps and its shared memory.
#pragma once

#include <neve/facts.h>
#include <algorithm>
#include <neve/pipeline.cuh>
#include <neve/reduce.cuh>
#include <neve/swizzled_tile.cuh>
#include <neve/tier.cuh>
#include <numeric>

#include "formats.cuh"

namespace neve::gemm {

constexpr int kGroupRows = 64;  // The rows of the A operand that a warpgroup multiplies.
constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;  // These apply in tiers that move registers.

constexpr int kSteps = 4;  // A slab is multiplied in so many steps, of 16 of its columns each.
using RegisterRows = uint32_t[kSteps][4];

// The tensor cores multiply `kRows` of one operand by `kColumns` of the other, in one or two parts, and a stage holds
// `kDepth` of K. Registers and shared memory are cut so that an SM holds `kResident` blocks. dense/linear.cu explains
// why A and B may be swapped.
template <bool kInGroups, bool kSwapAb, int kTileFeatures, int kTileTokens, int kTileDepth, int kResidentBlocks>
struct Tile {
  static constexpr bool kGrouped = kInGroups, kSwapped = kSwapAb;
  static constexpr int kFeatures = kTileFeatures, kTokens = kTileTokens, kDepth = kTileDepth;
  static constexpr int kResident = kResidentBlocks;

  static constexpr int kRows = kSwapped ? kFeatures : kTokens, kColumns = kSwapped ? kTokens : kFeatures;
  static constexpr int kPartRows = kSwapped && kRows > (kGrouped ? 1 : 2) * kGroupRows ? kRows / 2 : kRows;
  // A part's sums and all the totals must fit the registers.
  static constexpr int kPartColumns = kSwapped || kColumns <= 192 ? kColumns : kColumns / 2;
  static constexpr int kParts = kRows * kColumns / (kPartRows * kPartColumns);
  static constexpr int kRowStep = kSwapped ? kPartRows : 0, kColumnStep = kSwapped ? 0 : kPartColumns;
  using RowType = std::conditional_t<!kSwapped, X, std::conditional_t<kWidens, WidenedW, W>>;
  using ColumnType = std::conditional_t<kSwapped, X, W>;
  using Totals = Total[kParts][kPartColumns / 8][4];

  // Only a whole warpgroup can hand its registers over.
  static constexpr bool kMovesRegisters = tier::kMovesRegisters && kResident == 1 && kPartRows > kGroupRows;
  static constexpr int kConsumerWarps = kPartRows / 16;
  static constexpr int kProducerWarps = tier::kTma && !kMovesRegisters && !kGrouped ? 2 : 4;
  static constexpr int kThreads = 32 * (kConsumerWarps + kProducerWarps);

  // Swizzled tiles count in 16-bit columns.
  using RowTile = SwizzledTile<kRows, kDepth*(kSwapped ? kWeightBits : kXBits) / 16>;
  using ColumnTile = SwizzledTile<kColumns, kDepth * kXBits / 16>;
  struct Stage {
    RowTile rows;
    ColumnTile columns;
  };

  static constexpr int kWeightRunBytes = kDepth * kWeightBits / 8;
  static constexpr int kScaleWords = kDepth / (kScaleSpan ? kScaleSpan : kDepth);
  static constexpr int kColumnsPerScale = kSwapped ? 1 : std::gcd(kColumns, kBlock);
  struct alignas(16) StageScales {
    uint32_t rows[kScaleWords][kScaleSpan ? kRows : 2];
    uint32_t columns[kScaleWords][kScaleSpan && kPromotes ? kColumns / kColumnsPerScale : 1];
  };

  // A release does not wait for the reading of a stage's scales, which only promotion uses after it. There the ring's
  // even and odd laps have scales of their own.
  static constexpr int kScaleLaps = kScaleSpan && kPromotes ? 2 : 1;

  // What the epilogue applies to the finished sums.
  struct alignas(16) Factors {
    float token_scales[kTokens], feature_scales[kFeatures], biases[kFeatures];
  };

  static constexpr int kBudget =
      (tier::kSharedBytes + 1024) / kResident - 1024;  // The driver keeps 1 KB for each block.

  static constexpr int bytes_of(int rows, int columns) {
    return rows * (sizeof(RowTile) / kRows) + columns * (sizeof(ColumnTile) / kColumns);
  }

  // The number of stages that fit beside so many other bytes.
  static constexpr int stages_beside(int bytes) {
    return std::min<int>((kBudget - bytes) / (sizeof(Stage) + kScaleLaps * sizeof(StageScales) + 16), 16);
  }
};

// The scales of the stage at which a warp is.
template <class Tile>
__device__ inline auto& scales_at(typename Tile::Shared& shared, const Ring<Tile::kStages>& stages) {
  return shared.scales[stages.stage()][Tile::kScaleLaps > 1 && stages.in_odd_lap()];
}

template <class Tile>
__device__ inline typename Tile::Shared& shared_memory() {
  static_assert(sizeof(typename Tile::Shared) <= Tile::kBudget && Tile::kStages >= 2, "two stages must fit");
  extern __shared__ __align__(1024) char memory[];
  // The address passes through a shuffle, or it would be found anew for each stage from a slow special register.
  return *static_cast<typename Tile::Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
}

// Where shared memory is small, the largest tiles have no room for two stages.
template <class Visit>
auto if_it_fits(Visit& visit) {
  return [&]<class Tile>(Tile tile) {
    if constexpr (Tile::kStages >= 2 || !tier::kSmallShared) visit(tile);
  };
}

template <class Tile>
void list_tile(Facts& facts, int most_splits) {
  facts.add_line({{"features", Tile::kFeatures},
                  {"tokens", Tile::kTokens},
                  {"swap_ab", Tile::kSwapped},
                  {"resident", Tile::kResident},
                  {"stages", Tile::kStages},
                  {"depth", Tile::kDepth},
                  {"most_splits", most_splits}});
}

[[noreturn]] inline void fail_for_tile(const char* problem, int features, int tokens) {
  fail("RuntimeError", "a fault in neve: the tile of %d features and %d tokens %s", features, tokens, problem);
}

}  // namespace neve::gemm

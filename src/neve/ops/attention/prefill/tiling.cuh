// The widths and tile sizes of one variant of the prefill kernel.
#pragma once

#include <neve/attention/softmax.cuh>
#include <neve/integer.cuh>
#include <neve/swizzled_tile.cuh>
#include <neve/tier.cuh>

#ifndef FEW_HEADS
#define FEW_HEADS 0
#endif

namespace neve::prefill {

using Element = DTYPE;
constexpr int kQkDim = QK_DIM, kValueDim = V_DIM;
// Whether rows are widened or rotated after they have landed.
constexpr bool kConverts = CONVERTS;
// Whether a soft cap, ALiBi, the caller's mask or `indices` may be given. An item's code barely fits the instruction
// cache, and each jump over unused code costs 70 cycles, so the usual calls have a variant without them.
constexpr bool kExtras = EXTRAS != 0;
// With EXTRAS of 2 there is also a block mask, and an item takes only the steps that are listed for it.
constexpr bool kSkips = EXTRAS == 2;
// Whether the tiles hold e4m3 codes, which are multiplied as they are.
constexpr bool k8Bit = PRODUCTS_IN_8_BITS;
using Operand = std::conditional_t<k8Bit, float8_e4m3fn, Element>;

// In MLA the last slab of a query, and of a key, comes from a tensor of its own.
constexpr bool kLatent = kValueDim >= 256 && kQkDim == kValueDim + kSlabColumns;
constexpr bool kValuesInKeys = kLatent && tier::kWgmma;
// Then the first warpgroup makes the weights for the second, unless there are so few heads that one does all.
constexpr bool kFewHeads = FEW_HEADS, kHandsOver = kValuesInKeys && !kFewHeads;
// In 16 bits each warpgroup's half of the values then has a ring: the first that of the keys, and the second, with the
// last slab, that of the values. So a product starts when half of a step has landed, and frees each half by itself.
constexpr bool kHalvesLatents = kValuesInKeys && !k8Bit;
constexpr int kSecondHalf = kHalvesLatents ? kValueDim / 2 : 0;

struct Tiling {
  int rows, keys;  // The query rows and the keys that a step multiplies.
  int key_stages, value_stages;
  int column_parts;  // So many warps share a row, where one cannot hold its output.
  bool queries_in_registers;
};

[[maybe_unused]] constexpr int kRoom = tier::kLargeShared ? 2 : 1;

// Converters get equal shares of a step, and their registers are the consumers' loss.
constexpr Tiling kTiling =
#if FEW_HEADS
    Tiling{16, 64, 3, 2, 4, false};
#elif PRODUCTS_IN_8_BITS
    kLatent         ? Tiling{64, 64, 2, 2, 2, false}
    : kQkDim == 128 ? Tiling{128, 128, 4, 3, 1, true}
                    : Tiling{128, 64, 4, 3, 1, false};
#elif NEVE_WGMMA && EXTRAS == 2
    // A step must not straddle the usual blocks of 128.
    kQkDim <= 128 ? Tiling{128, 128, kQkDim == 64 ? 4 : 2, kQkDim == 64 ? 4 : 3, 1, true}
                  : Tiling{128, 64, 2, 2, 1, false};
#elif NEVE_WGMMA && CONVERTS
    kLatent            ? Tiling{64, kValueDim == 256 ? 128 : 64, 2, 2, 2, false}
    : kQkDim == 64     ? Tiling{128, 128, 4, 4, 1, true}
    : kQkDim == 128    ? Tiling{128, 128, 3, 3, 1, false}
    : kValueDim == 128 ? Tiling{128, 128, 2, 2, 1, false}
    : kQkDim <= 256    ? Tiling{128, 64, 3, kQkDim == 192 ? 3 : 2, 1, false}
                       : Tiling{64, 32, 2, 2, 2, false};
#elif NEVE_WGMMA
    kLatent            ? Tiling{64, kValueDim == 256 ? 128 : 64, 2, 2, 2, false}
    : kQkDim == 64     ? Tiling{192, 96, 4, 4, 1, true}
    : kQkDim <= 96     ? Tiling{192, 80, 3, 3, 1, false}
    : kQkDim <= 128    ? Tiling{128, 128, 2, 3, 1, true}
    : kValueDim == 128 ? Tiling{128, 128, 2, 2, 1, false}
    : kQkDim <= 256    ? Tiling{128, kQkDim == 192 ? 96 : 80, 2, 2, 1, false}
                       : Tiling{64, 32, 2, 2, 2, false};
#elif NEVE_SHARED_BYTES <= 64 << 10
    kQkDim == 64       ? Tiling{128, 64, 2, 2, 1, false}
    : kQkDim <= 128    ? Tiling{64, 32, 2, 2, 1, false}
    : kValueDim == 128 ? Tiling{64, 32, 2, 1, 1, false}
    : kQkDim <= 256    ? Tiling{64, 16, 2, kQkDim == 192 ? 2 : 1, 1, false}
                       : Tiling{16, 16, 1, 1, 2, false};
#else
    kQkDim == 64 && !kExtras && !kConverts ? Tiling{128, 128, 2 * kRoom, 2 * kRoom, 1, false}
    : kQkDim == 64                         ? Tiling{128, 64, 4 * kRoom, 4 * kRoom, 1, false}
    : kQkDim <= 128                        ? Tiling{128, 64, 2 * kRoom, 2 * kRoom, 1, false}
    : kValueDim == 128                     ? Tiling{128, 32 * kRoom, 2, 2, 1, false}
    : kQkDim <= 256                        ? Tiling{64, 64, kRoom, kRoom, 1, false}
                                           : Tiling{32, 16 * kRoom, 2, kLatent ? 1 : 2, 2, false};
#endif

constexpr int kRows = kTiling.rows, kKeys = kTiling.keys;
constexpr int kWarpRows = 16, kRowWarps = kRows / kWarpRows, kWarpColumns = kValueDim / kTiling.column_parts;
constexpr int kConsumers = kRowWarps * kTiling.column_parts, kProducers = 4;
// On Hopper a warpgroup of its own converts, as the producers need most of a step to find and request its rows.
constexpr int kConverters = tier::kWgmma && (kConverts || k8Bit) ? kProducers : 0;
constexpr int kProducerRegisters = (kQkDim == 512 && !kConverts) || (kQkDim == 256 && kSkips) ? 72 : 56;
constexpr int kConverterRegisters = !kConverters ? 0 : kLatent && kConverts ? 48 : 40;
// What those leave to the consumers' warpgroups together. At the start all threads have the same multiple of 8.
constexpr int kAllWarpgroups = (kConsumers + kProducers + kConverters) / 4;
constexpr int kConsumersRegisters =
    512 / kAllWarpgroups / 8 * 8 * kAllWarpgroups - kProducerRegisters - kConverterRegisters;
// A producer warp loads so many adjacent keys of a step, unless the step ends first.
constexpr int kProducerKeys = kKeys > 64 ? 32 : kKeys / kProducers;
// Under a window an item's keys start on a multiple of this, whatever the page size.
constexpr int kWindowAlignment = 16;
static_assert(kKeys % 16 == 0 && kKeys <= 32 * kProducers,
              "a step has whole fragments, and a producer's lane for each key");

// A block takes a longer run of steps in segments, whose sums it adds with rounding. In 8 bits it so adds each step's.
constexpr int kSegmentSteps = k8Bit ? INT32_MAX : kMostChainedTerms<Element> / kKeys;

// Rows of `kWidth` operands, in whole slabs.
template <int kTileRows, int kWidth>
using OperandTile = SwizzledTile<kTileRows, ceil_div<int>(kWidth * sizeof(Operand), 128) * kSlabColumns>;

using QueryTile = OperandTile<kRows, kQkDim>;
using KeyTile = OperandTile<kKeys, kHalvesLatents ? kSecondHalf : kQkDim>;
using ValueTile = OperandTile<kKeys, kHalvesLatents ? kQkDim - kSecondHalf : kValueDim>;

using Scores = float[kKeys / 8][4];
using Weights = uint32_t[kKeys / 16][4];
using Output = float[kWarpColumns / 8][4];

}  // namespace neve::prefill

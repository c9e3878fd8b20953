// The features of the tier that a module is compiled for. The table of tiers is in build/tiers.py.
#pragma once

namespace neve::tier {

// The most shared memory that a block may have, on every GPU of the tier.
constexpr int kSharedBytes = NEVE_SHARED_BYTES;
// Whether that is nearly all of an SM's 228 KB, as on the data centre's GPUs from 9.0.
constexpr bool kLargeShared = kSharedBytes >= 227 << 10;

constexpr bool kTma = NEVE_TMA;
constexpr bool kClusters = NEVE_CLUSTERS;
// Whether producer warps can hand their registers to consumer warps (setmaxnreg).
constexpr bool kMovesRegisters = NEVE_MOVES_REGISTERS;
// Whether the tensor cores take wgmma. Otherwise the kernels use mma.sync.
constexpr bool kWgmma = NEVE_WGMMA;

}  // namespace neve::tier

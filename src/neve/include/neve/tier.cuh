// The features of the tier that a module is compiled for. The table of tiers is in build/tiers.py.
#pragma once

namespace neve::tier {

// The most shared memory that a block may have, on every GPU of the tier.
constexpr int kSharedBytes = NEVE_SHARED_BYTES;
// Whether that is nearly all of an SM's 228 KB, as on the data centre's GPUs from 9.0.
constexpr bool kLargeShared = kSharedBytes >= 227 << 10;
// Whether it is only Turing's 64 KB.
constexpr bool kSmallShared = kSharedBytes <= 64 << 10;

constexpr bool kTma = NEVE_TMA;
constexpr bool kClusters = NEVE_CLUSTERS;
// Whether one TMA copy can fill several blocks of a cluster, at full speed.
constexpr bool kMulticast = NEVE_MULTICAST;
// Whether producer warps can hand their registers to consumer warps (setmaxnreg).
constexpr bool kMovesRegisters = NEVE_MOVES_REGISTERS;
// Whether the tensor cores take wgmma. Otherwise the kernels use mma.sync.
constexpr bool kWgmma = NEVE_WGMMA;

// So many blocks, or as many as an SM's threads allow. That limit varies within the portable tier.
constexpr int blocks_on_an_sm(int wanted, int threads) {
  constexpr int kSmThreads = NEVE_ARCH < 80                                            ? 1024
                             : NEVE_ARCH == 80 || (NEVE_ARCH >= 90 && NEVE_ARCH < 110) ? 2048
                                                                                       : 1536;
  return wanted * threads <= kSmThreads ? wanted : kSmThreads / threads;
}

}  // namespace neve::tier

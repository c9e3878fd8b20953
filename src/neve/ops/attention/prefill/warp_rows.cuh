// The rows of a tile that one producer warp fills, and how it gathers them with cp.async.
#pragma once

#include "problem.cuh"

namespace neve::prefill {

constexpr int kKeyLanes = 32 / kProducerKeys;

__device__ inline int keys_of_warp(int warp) {
  return kKeys == kProducers * kProducerKeys ? kProducerKeys : clamp(kKeys - warp * kProducerKeys, 0, kProducerKeys);
}

// FP8 rows that will be widened land in every second slab, and in the last, so that a lane can widen its row in place.
template <int kSlabs>
struct NarrowSlabs {
  static constexpr int kCount = ceil_div(kSlabs, 2);
  __device__ static constexpr int landing(int slab) { return 2 * slab + 1 < kSlabs ? 2 * slab + 1 : kSlabs - 1; }
};

// Lane i knows where the warp's i-th row starts, and bit i says whether that row is present.
template <class T>
struct RowSources {
  const T* own;
  uint32_t present;
};

// With `kWithTail`, the last slab comes from elsewhere. The tile holds
// the rows' columns from `kFromColumn`.
template <class Tile, bool kWithTail = false, int kFromColumn = 0>
struct WarpRows {
  static constexpr bool kHasTail = kWithTail;
  static constexpr int kFirstColumn = kFromColumn;

  Tile& tile;
  int first, count;
  uint32_t lane;

  // The keys of a step that are the warp's. The lane is read anew, or all that follows from it would hold registers.
  __device__ static WarpRows of_step(Tile& tile, int warp) {
    return {tile, warp * kProducerKeys, keys_of_warp(warp),
            (kConverts || k8Bit || kLatent ? fresh_thread_index() : threadIdx.x) % 32};
  }

  static constexpr int kBodySlabs = Tile::kSlabs - kHasTail;
  using Narrow = NarrowSlabs<kBodySlabs>;
  // A warp has a multiple of so many rows.
  static constexpr int kBatchRows =
      std::min({16, kProducerKeys, std::is_same_v<Tile, QueryTile> ? kRows / kProducers : kProducerKeys});

  __device__ int own_row(int i) const { return 4 * i + lane / 8; }
  __device__ int own_column(int slab) const { return slab * kSlabColumns + lane % 8 * 8; }
  // In the conversions, the lanes that hold one key take turns at its runs of 128 codes.
  __device__ int own_key() const { return lane % kProducerKeys; }
  __device__ int own_run(int turn) const { return turn * kKeyLanes + lane / kProducerKeys; }

  // Eight lanes share a row of a slab. Calls `visit(row, source, is_present)` for each of the lane's rows. It reads the
  // sources of `kBatch` rows before it visits any, as shared memory is slow under the products.
  template <int kBatch, class T, class Visit>
  __device__ void for_own_rows(RowSources<T> sources, Visit visit) const {
#pragma unroll 1
    for (int batch = 0; batch < count; batch += 4 * kBatch) {
      uint64_t starts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        starts[i] = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(sources.own), batch + own_row(i));
      }
      const uint32_t present = sources.present >> (batch + own_row(0));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        visit(first + batch + own_row(i), reinterpret_cast<const T*>(starts[i]), present >> 4 * i & 1);
      }
    }
  }

  // Copies `kSlabs` runs of eight chunks of each row, from `kFirstByte`, to the slabs `slab_of(run)`. Short chunks land
  // at the start of their 16 bytes. An absent row gives zeros, as does what lies past its `bytes`.
  template <int kChunkBytes, int kCopyBytes, int kFirstByte, int kSlabs, class SlabOf>
  __device__ void copy(RowSources<char> sources, int bytes, SlabOf slab_of) const {
    const auto copy_rows = [&]<bool kFull>() {
      for_own_rows<kFull ? kBatchRows / 4 : 1>(sources, [&](int row, const char* start, bool is_present) {
        const uint32_t own_byte = kFirstByte + lane % 8 * kChunkBytes, to = tile.address(row, own_column(0));
        const char* from = start + own_byte;
        forget(from);
#pragma unroll
        for (int i = 0; i < kSlabs * kChunkBytes; i += kCopyBytes) {
          const int run = i / kChunkBytes, part = i % kChunkBytes, byte = 8 * kChunkBytes * run + part;
          const bool wanted = is_present && ((kFull && run + 1 < kSlabs) || own_byte + byte < bytes);
          cp_async<kCopyBytes>(to + slab_of(run) * Tile::kSlabBytes + part, from + byte, wanted);
        }
      });
    };
    // A copy waits 13 cycles for a condition of its own, so rows that reach the last slab have one for all the others.
    if (kCopyBytes == 16 && (kSlabs == 1 || bytes >= kFirstByte + 128 * (kSlabs - 1)))
      copy_rows.template operator()<true>();
    else copy_rows.template operator()<false>();
  }

  template <int kChunkBytes>
  __device__ void gather(RowSources<char> sources, int bytes) const {
    copy<kChunkBytes, kChunkBytes, kFirstColumn / 8 * kChunkBytes, kBodySlabs>(sources, bytes, [](int i) { return i; });
  }

  template <int kCopyBytes>
  __device__ void gather_narrow(RowSources<char> sources, int bytes) const {
    copy<16, kCopyBytes, kFirstColumn, Narrow::kCount>(sources, bytes, [](int i) { return Narrow::landing(i); });
  }

  __device__ void gather_tail(RowSources<char> sources, int bytes) const {
    if constexpr (kHasTail) copy<16, 16, 0, 1>(sources, bytes, [](int) { return kBodySlabs; });
  }
};

using QueryRows = WarpRows<QueryTile, kLatent>;
using KeyRows = WarpRows<KeyTile, kLatent && !kHalvesLatents>;
using ValueRows = WarpRows<ValueTile, kHalvesLatents, kSecondHalf>;

}  // namespace neve::prefill

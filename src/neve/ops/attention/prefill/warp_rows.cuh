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

// Lane i knows where the i-th row comes from. With `kHasTail`, the last slab comes from elsewhere.
template <class Tile, bool kHasTail = false>
struct WarpRows {
  Tile& tile;
  int first, count;
  uint32_t lane;

  // The keys of a step that are the warp's. The lane is read anew, or all that follows from it would hold registers.
  __device__ static WarpRows of_step(Tile& tile, int warp) {
    return {tile, warp * kProducerKeys, keys_of_warp(warp),
            (kConverts || k8Bit ? fresh_thread_index() : threadIdx.x) % 32};
  }

  static constexpr int kBodySlabs = Tile::kSlabs - kHasTail;
  using Narrow = NarrowSlabs<kBodySlabs>;
  // A lane reads for so many of its rows before it writes for any, as shared memory is slow under the products.
  static constexpr int kBatch = kProducerKeys < 16 || Tile::kSlabs > 4 ? 1 : Tile::kSlabs > 2 ? 2 : 4;

  __device__ int own_row(int i) const { return 4 * i + lane / 8; }
  __device__ int own_column(int slab) const { return slab * kSlabColumns + lane % 8 * 8; }
  // In the conversions, the lanes that hold one key take turns at its runs of 128 codes.
  __device__ int own_key() const { return lane % kProducerKeys; }
  __device__ int own_run(int turn) const { return turn * kKeyLanes + lane / kProducerKeys; }

  // Eight lanes share a row of a slab. Calls `visit(row, source, slab)` for each chunk of the lane's.
  template <int kSlabs, class Source, class Visit>
  __device__ void for_own_chunks(const Source* own_source, Visit visit) const {
#pragma unroll 1
    for (int batch = 0; batch < count; batch += 4 * kBatch) {
      uint64_t sources[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        sources[i] = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_source), batch + own_row(i));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          visit(first + batch + own_row(i), reinterpret_cast<const Source*>(sources[i]), slab);
        }
      }
    }
  }

  // A null source gives zeros, as does what lies past its `bytes`. Short copies land at the start of their chunk.
  template <int kChunkBytes, int kFirstSlab = 0, int kSlabs = kBodySlabs>
  __device__ void gather(const void* own_source, int bytes) const {
    for_own_chunks<kSlabs>(static_cast<const char*>(own_source), [&](int row, const char* source, int slab) {
      const uint32_t byte = own_column(slab) / 8 * kChunkBytes;
      cp_async<kChunkBytes>(tile.address(row, own_column(kFirstSlab + slab)), source + byte, source && byte < bytes);
    });
  }

  template <int kCopyBytes>
  __device__ void gather_narrow(const char* own_source, int bytes) const {
    for_own_chunks<Narrow::kCount>(own_source, [&](int row, const char* source, int slab) {
#pragma unroll
      for (int part = 0; part < 16; part += kCopyBytes) {
        const uint32_t byte = own_column(slab) * 2 + part, to = tile.address(row, own_column(Narrow::landing(slab)));
        cp_async<kCopyBytes>(to + part, source + byte, source && byte < bytes);
      }
    });
  }

  __device__ void gather_tail(const void* own_source, int bytes) const {
    if constexpr (kHasTail) gather<16, kBodySlabs, 1>(own_source, bytes);
  }
};

using QueryRows = WarpRows<QueryTile, kLatent>;
using KeyRows = WarpRows<KeyTile, kLatent>;
using ValueRows = WarpRows<ValueTile>;

}  // namespace neve::prefill

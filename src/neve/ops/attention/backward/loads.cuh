// Brings rows to shared memory. A row that is not the request's, or a key that none of its queries sees, may hold
// anything, and 0 x NaN is NaN. So a tile with such a row is gathered, with zeros in its place; others come by TMA.
#pragma once

#include "schedule.cuh"

namespace neve::backward {

// A tile's rows in the tensors of the keys or of the queries. Without `kWithValues`, V or dO is not needed.
template <bool kOfKeys, int kRows, bool kWithValues = true>
struct TileRows {
  const Problem& p;
  const Operands<Source>& sources;
  const Request& r;
  int first, head;

  static constexpr int kBytes = kRows * (kQkDim + kWithValues * kValueDim) * 2;

  __device__ int first_token() const { return (kOfKeys ? r.first_page : r.first_token) + first; }
  __device__ bool is_past_end(int row) const { return first + row >= (kOfKeys ? r.keys : r.queries); }
  __device__ bool is_present(int row) const {
    if (is_past_end(row)) return false;
    return !kOfKeys || (first + row >= r.first_key(p, 0) && !(kExtras && p.mask.hides_from_all(r, first + row)));
  }

  // The copies are shared among `warps` warps, of which this is `warp`.
  __device__ void gather(Tiles<kRows>& tiles, int warp, int warps) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int row = 4 * warp + lane / 8; row < kRows; row += 4 * warps) {
      const bool present = is_present(row);
      const auto copy = [&](auto& tile, const Rows<const Element, 3>& rows) {
        const Element* from = rows.row(r.index, first_token() + row, head);
#pragma unroll
        for (int slab = 0; slab < tile.kSlabs; ++slab) {
          const int column = slab * kSlabColumns + lane % 8 * 8;
          cp_async<16>(tile.address(row, column), from + column, present && column < rows.width);
        }
      };
      copy(tiles.qk, sources.qk.rows);
      if (kWithValues) copy(tiles.value, sources.value.rows);
    }
  }

  __device__ void gather_stats(StepStats<kRows>& stats, int thread, int threads) const {
#pragma unroll 1
    for (int row = thread; row < kRows; row += threads) {
      const RowStats& from = p.stats[(p.first_token(r) + first + row) * p.q_heads.value + head];
      cp_async<4>(shared_address(stats.lse) + 4 * stats.place(row), &from.lse, is_present(row));
      cp_async<4>(shared_address(stats.delta) + 4 * stats.place(row), &from.delta, is_present(row));
#if EXTRAS
      cp_async<4>(shared_address(stats.log_sum) + 4 * stats.place(row), &from.log_sum, is_present(row));
#endif
    }
  }

  // One warp calls it. Returns the bytes that the barrier is still to get.
  __device__ int load(Tiles<kRows>& tiles, uint64_t& barrier) const {
    const bool dense = p.layout == Layout::kDense;  // TMA gives zeros past the tensor's end.
    bool whole = true;
#pragma unroll 1
    for (int row = threadIdx.x % 32; row < kRows; row += 32) whole &= is_present(row) || (dense && is_past_end(row));
    if (!__all_sync(kAllLanes, whole)) {
      gather(tiles, 0, 1);
      cp_async_wait_all();
      fence_proxy_async();
      return 0;
    }
    const auto copy = [&](auto& tile, const CUtensorMap& map) {
#pragma unroll
      for (int column = 0; column < tile.kSlabs * kSlabColumns; column += kSlabColumns) {
        const int4 at{column, first_token(), head, dense ? r.index : 0};
        cp_async_bulk_tensor(tile.address(0, column), map, at, barrier, createpolicy(false));
      }
    };
    if (elect_sync()) {
      copy(tiles.qk, sources.qk.map);
      if (kWithValues) copy(tiles.value, sources.value.map);
    }
    return kBytes;
  }
};

template <class Pass>
__device__ inline auto resident_rows(const Problem& p, const Share<Pass>& share, const Item& item) {
  using Resident = TileRows<Pass::kHoldsKeys, kResidentRows, Pass::kOfScores>;
  return Resident{p, p.resident, share.request, item.first_resident, share.resident_head(p)};
}

template <class Pass>
__device__ inline auto streamed_rows(const Problem& p, const Share<Pass>& share, Step step) {
  return TileRows<!Pass::kHoldsKeys, Pass::kRows>{p, p.streamed, share.request, step.row, step.head};
}

}  // namespace neve::backward

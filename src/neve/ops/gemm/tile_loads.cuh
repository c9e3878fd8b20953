// Brings a stage's rows of an operand into shared memory: by TMA on Hopper, and by cp.async elsewhere.
#pragma once

#include <neve/ptx/tma.cuh>

#include "operands.cuh"

namespace neve::gemm {

// Rows that TMA fetches for each stage of a work, in a box for each slab. `kBits` is the size of an element.
template <class Slabs, int kBits>
class Boxes {
 public:
  // By a whole warp. Without the shuffles the compiler would find the rows again between a stage's release and its
  // refill, which with three stages costs 3% (H100, 4096 x 7168 x 16384). `phase` is a box's last coordinate.
  __device__ Boxes(const Operand& operand, int matrix, int row, int phase = 0)
      : map_(operand.map), row_(uniform(row)), matrix_(uniform(operand.batched ? matrix : 0)), phase_(phase) {}

  __device__ void prefetch(int k, CachePolicy policy) const {
#pragma unroll
    for (int slab = 0; slab < Slabs::kSlabs; ++slab) cp_async_bulk_prefetch_tensor(map_, corner(k, slab), policy);
  }

  // To that address in the first slab. `blocks` are the cluster's that get the rows, if not only this one.
  __device__ void request(uint32_t to, int k, uint64_t& barrier, int blocks, CachePolicy policy) const {
#pragma unroll
    for (int slab = 0; slab < Slabs::kSlabs; ++slab, to += Slabs::kSlabBytes) {
      if (blocks) cp_async_bulk_tensor_multicast(to, map_, corner(k, slab), barrier, blocks, policy);
      else cp_async_bulk_tensor(to, map_, corner(k, slab), barrier, policy);
    }
  }

 private:
  __device__ ::int4 corner(uint32_t k, int slab) const {
    return {static_cast<int>(k / 16 * kBits) + slab * Slabs::kWidth, row_, matrix_, phase_};
  }

  const CUtensorMap& map_;
  const int row_, matrix_, phase_;
};

// By a warpgroup, into the tile's `kCount` rows from `first`. What lies past the operand's end becomes zeros.
template <int kCount, int kRows, int kColumns>
__device__ inline void copy_rows(SwizzledTile<kRows, kColumns>& tile, int first, const Rows<const char, 2>& bytes,
                                 Span span, int k, int bits) {
  constexpr int kChunks = kColumns / 8, kRowsAtOnce = 128 / kChunks;
  const int thread = threadIdx.x % 128, chunk = thread % kChunks, byte = k / 8 * bits + chunk * 16;
  const char* from = bytes.row(span.matrix, span.first + thread / kChunks) + byte;
#pragma unroll 4
  for (int row = thread / kChunks; row < kCount; row += kRowsAtOnce) {
    const bool wanted = row < span.count && byte < bytes.width;
    cp_async<16>(tile.address(first + row, chunk * 8), wanted ? from : bytes.data, wanted);
    from += kRowsAtOnce * bytes.strides[1];
  }
}

}  // namespace neve::gemm

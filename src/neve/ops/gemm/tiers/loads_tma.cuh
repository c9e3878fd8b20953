// Brings a stage's rows of an operand into shared memory by TMA.
#pragma once

#include <neve/ptx/tma.cuh>

#include "../operands.cuh"

namespace neve::gemm {

// A box takes every `step`th row, from the one that its last coordinate names.
inline void describe_to_tma(Operand& operand, Tensor data, int box_rows, int slab_columns, int step = 1) {
  const Rows<const char, 2>& bytes = operand.bytes;
  const int64_t row = bytes.strides[1] / 2;
  operand.map = slab_map(bytes.data, {bytes.width / 2, size_from_end(data, 1) / step, size_from_end(data, 2), step},
                         {step * row, bytes.strides[0] / 2, row}, box_rows, slab_columns);
}

// The rows that TMA fetches for each stage of a work tile, in one box for each slab. `kBits` is an element's size.
template <class Slabs, int kBits>
class Boxes {
 public:
  // A whole warp must call this. Without the shuffles the compiler would find the rows again between a stage's release
  // and its refill, which with three stages costs 3% (H100, 4096 x 7168 x 16384). `phase` is a box's last coordinate.
  __device__ Boxes(const Operand& operand, int matrix, int row, int phase = 0)
      : map_(operand.map), row_(uniform(row)), matrix_(uniform(operand.batched ? matrix : 0)), phase_(phase) {}

  __device__ void prefetch(int k, CachePolicy policy) const {
#pragma unroll
    for (int slab = 0; slab < Slabs::kSlabs; ++slab) cp_async_bulk_prefetch_tensor(map_, corner(k, slab), policy);
  }

  // `to` is an address in the first slab. `blocks` is the multicast's mask of ranks, or 0 for this block alone.
  __device__ void request(uint32_t to, int k, uint64_t& barrier, int blocks, CachePolicy policy) const {
#pragma unroll
    for (int slab = 0; slab < Slabs::kSlabs; ++slab, to += Slabs::kSlabBytes) {
      if (tier::kMulticast && blocks)
        cp_async_bulk_tensor_multicast(to, map_, corner(k, slab), barrier, blocks, policy);
      else cp_async_bulk_tensor(to, map_, corner(k, slab), barrier, policy);
    }
  }

 private:
  __device__::int4 corner(uint32_t k, int slab) const {
    return {static_cast<int>(k / 16 * kBits) + slab * Slabs::kWidth, row_, matrix_, phase_};
  }

  const CUtensorMap& map_;
  const int row_, matrix_, phase_;
};

}  // namespace neve::gemm

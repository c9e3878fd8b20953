// An epilogue's staging buffer: a warp's 16 finished rows, which TMA stores to global memory while the warp goes on.
#pragma once

#include <neve/numeric.cuh>
#include <neve/ptx/tma.cuh>
#include <neve/swizzled_tile.cuh>

namespace neve {

// A box holds all the rows, as a copy for each would hold the block up for 2,000 cycles.
template <int kColumns>
struct StoreBuffer {
  using Slab = SwizzledTile<16, kColumns % kSlabColumns ? kSlabColumns / 2 : kSlabColumns>;
  static constexpr int kSlabs = kColumns / Slab::kWidth;

  Slab slabs[kSlabs];

  // Fills the buffer from a tensor-core accumulator. Each lane's two rows are multiplied by the factors.
  template <class T>
  __device__ void fill(const float (&fragments)[kColumns / 8][4], float2 factors = {1, 1}) {
    const int lane = threadIdx.x % 32;
    await_sent();
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* two = &fragments[column / 8 + i / 2][i % 2 * 2];
        const float factor = i % 2 ? factors.y : factors.x;
        packed[i] = pack<T>(two[0] * factor, two[1] * factor);
      }
      stmatrix(slabs[column / Slab::kWidth].address(lane % 16, column % Slab::kWidth + lane / 16 * 8), packed);
    }
  }

  // What lies outside the tensor is left out.
  __device__ void send(const CUtensorMap& map, int4 at) const {
    fence_proxy_async();
    __syncwarp();
    if (!elect_sync()) return;
#pragma unroll
    for (int i = 0; i < kSlabs; ++i, at.x += Slab::kWidth) cp_async_bulk_tensor(map, at, slabs[i].address(0, 0));
    cp_async_bulk_commit_group();
  }

  // Must also come before the warp exits.
  __device__ static void await_sent() {
    cp_async_bulk_wait_read();
    __syncwarp();
  }
};

}  // namespace neve

// Finds a block's keys in the paged cache, and brings them to L2 or to shared memory.
#pragma once

#include <neve/ptx/memory.cuh>
#include <neve/ptx/registers.cuh>

#include "problem.cuh"

namespace neve::clustered {

// The block's keys.
struct Share {
  int first_page, first, end;

  __device__ Share(const Problem& p, int index) {
    const Lengths lengths = read_lengths(p, index);
    const int oldest = Request{index, index, 1, lengths.keys}.first_key(p, 0);
    const int size = ceil_div<unsigned>(lengths.keys - oldest, kBlocks * kWarpKeys) * kWarpKeys;
    first_page = lengths.first_page;
    first = oldest + blockIdx.x % kBlocks * size;
    end = min(first + size, lengths.keys);
  }

  bool operator==(const Share&) const = default;
};

// Eight lanes copy four adjacent keys of a step, a line at a time.
struct OwnKeys {
  static constexpr int kCount = 4;
  int first, pages[kCount];

  __device__ OwnKeys(const Problem& p, int index, const Share& share, int step_key)
      : first(step_key + threadIdx.x / 8 * kCount) {
    p.page_table.gather(
        pages, index, [&](int i) { return share.first_page + p.page_size.divide(first + i).quotient; },
        [&](int i) { return first + i < share.end; });
  }

  __device__ bool has(const Problem& p, int i) const { return static_cast<uint32_t>(pages[i]) < p.pages; }

  // Bit i says whether key i of the warp's exists.
  __device__ uint32_t of_warp(const Problem& p) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits |= has(p, i) << i;
    return redux_or(bits << threadIdx.x % 32 / 8 * kCount);
  }

  bool operator==(const OwnKeys&) const = default;
};

// The vectors are swizzled by the key, for ldmatrix.
__device__ inline uint32_t tile_address(Shared& shared, int tile, unsigned key, unsigned vector) {
  return shared_address(&shared.tiles[tile][key][vector ^ key % 8]);
}

// Where a lane's part of its keys, or of their values, lies in the cache.
class Sources {
 public:
  __device__ Sources(const Problem& p, const Cache& cache, const OwnKeys& keys, int head) {
#pragma unroll
    for (int i = 0; i < OwnKeys::kCount; ++i) {
      const T* row = cache.row(keys.pages[i], p.page_size.divide(keys.first + i).remainder, head);
      starts_[i] = reinterpret_cast<const char*>(row + threadIdx.x % 8 * 8);
      forget(starts_[i]);
      widths_[i] = keys.has(p, i) ? cache.width - threadIdx.x % 8 * 8 : 0;
    }
  }

  __device__ void prefetch() const {
    for_each_line([](int, int, const char* from, bool exists) {
      if (exists && threadIdx.x % 8 == 0) prefetch_l2(from);
    });
  }

  // What is absent becomes zeros.
  __device__ void request(Shared& shared, int tile) const {
    for_each_line([&](int i, int line, const char* from, bool exists) {
      const uint32_t to = tile_address(shared, tile, threadIdx.x / 8 * OwnKeys::kCount + i, threadIdx.x % 8);
      cp_async<16>(to + line * kLineBytes, from, exists);
    });
    cp_async_commit_group();
  }

 private:
  template <class Visit>
  __device__ void for_each_line(Visit visit) const {
#pragma unroll
    for (int i = 0; i < OwnKeys::kCount; ++i) {
#pragma unroll
      for (int line = 0; line < kHeadDim / 64; ++line)
        visit(i, line, starts_[i] + line * kLineBytes, 64 * line < widths_[i]);
    }
  }

  const char* starts_[OwnKeys::kCount];
  int widths_[OwnKeys::kCount];
};

}  // namespace neve::clustered

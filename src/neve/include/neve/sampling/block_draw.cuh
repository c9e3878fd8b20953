// A block draws an id by the inverse of a distribution function, in the order of the ids.
#pragma once

#include <neve/integer.cuh>
#include <neve/reduce.cuh>
#include <neve/sampling/mass.cuh>

namespace neve::speculative {

using sampling::Mass;
constexpr int kWarps = 16, kThreads = 32 * kWarps;

// `weight(id)` is from 0 to 1.
template <class Weight>
class BlockDraw {
 public:
  __device__ BlockDraw(int width, Weight weight) : weight_(weight), end_(width) { total_ = weigh_parts(); }

  __device__ Mass total() const { return total_; }

  // This may be called only once, and only if the total is not 0.
  __device__ int draw(uint64_t fraction) {
    Mass target = sampling::share_of(total_, fraction);
    while (true) {
      const int size = part_size();
      for (const Mass* part = parts(); *part <= target; ++part) {
        target -= *part;
        begin_ += size;
      }
      if (size == 1) return begin_;
      end_ = min(end_, begin_ + size);
      weigh_parts();
    }
  }

 private:
  __device__ static Mass* parts() {
    __shared__ Mass of_warp[kWarps];
    return of_warp;
  }

  __device__ int part_size() const { return ceil_div(end_ - begin_, kWarps); }

  __device__ Mass weigh_parts() const {
    const int first = begin_ + threadIdx.x / 32 * part_size(), end = min(first + part_size(), end_);
    Mass mass = 0;
#pragma unroll 8
    for (int id = first + threadIdx.x % 32; id < end; id += 32) mass += sampling::mass_of(weight_(id));
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) mass += __shfl_xor_sync(kAllLanes, mass, distance);
    __syncthreads();
    if (threadIdx.x % 32 == 0) parts()[threadIdx.x / 32] = mass;
    __syncthreads();
    mass = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) mass += parts()[warp];
    return mass;
  }

  Weight weight_;
  int begin_ = 0, end_;
  Mass total_;
};

}  // namespace neve::speculative

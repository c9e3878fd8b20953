// Reductions and scans, in a fixed order.
#pragma once

#include <neve/ptx/warp.cuh>
#include <type_traits>

namespace neve {

// Marks a value that all lanes hold already. The compiler then keeps it, and what follows from it, in the
// warp's uniform registers.
template <class T>
__device__ inline T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Over the four lanes that hold one row of a tensor-core fragment.
template <class T, class Op>
__device__ inline T quad_reduce(T value, Op op) {
  value = op(value, __shfl_xor_sync(kAllLanes, value, 1));
  return op(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// Over each run of `lanes` lanes, a power of two; over the warp if that is more.
template <class Op>
__device__ inline float lanes_reduce(float value, int lanes, Op op) {
#pragma unroll
  for (int distance = 1; distance < 32 && distance < lanes; distance *= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// A maximum for floats that are neither negative nor NaN, which can be compared as integers.
struct LargestMagnitude : Max {};

template <class Op>
__device__ inline float warp_reduce(float value, Op op) {
  if constexpr (std::is_same_v<Op, LargestMagnitude>) return __uint_as_float(redux_max(__float_as_uint(value)));
  else return lanes_reduce(value, 32, op);
}

// A block calls it at most once with each `Op`, of which zero must be an identity.
template <class Op>
__device__ inline float block_reduce(float value, int warps, Op op) {
  __shared__ float of_warp[32];
  const int lane = threadIdx.x % 32;
  value = warp_reduce(value, op);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce(lane < warps ? of_warp[lane] : 0, op);
}

// Each lane's value, combined with those of the lanes below it.
template <class T, class Op>
__device__ inline T warp_scan(T value, Op op) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value = op(lower, value);
  }
  return value;
}

template <class T>
struct Scanned {
  T before, total;
};

// Over a block of `kWarps` warps. Zero must be an identity of `op`, and `scratch` not in use.
template <class T, int kWarps, class Op>
__device__ inline Scanned<T> block_scan(T value, T (&scratch)[kWarps], Op op) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  value = warp_scan(value, op);
  if (lane == 31) scratch[warp] = value;
  const T lower = __shfl_up_sync(kAllLanes, value, 1);
  __syncthreads();
  Scanned<T> result{lane ? lower : T(0), T(0)};
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    if (other < warp) result.before = op(scratch[other], result.before);
    result.total = op(result.total, scratch[other]);
  }
  return result;
}

}  // namespace neve

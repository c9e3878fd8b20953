// Reductions of 32-bit integers over a whole warp. Turing has no redux, and takes five shuffles.
#pragma once

namespace neve {

constexpr unsigned kAllLanes = 0xFFFFFFFF;

#if __CUDA_ARCH__ >= 800
#define NEVE_DEFINE_REDUX(NAME, INSTRUCTION, COMBINED) \
  template <class T>                                   \
  __device__ inline T NAME(T value) {                  \
    return INSTRUCTION(kAllLanes, value);              \
  }
#else
#define NEVE_DEFINE_REDUX(NAME, INSTRUCTION, COMBINED)             \
  template <class T>                                               \
  __device__ inline T NAME(T value) {                              \
    for (int distance = 1; distance < 32; distance *= 2) {         \
      const T other = __shfl_xor_sync(kAllLanes, value, distance); \
      value = COMBINED;                                            \
    }                                                              \
    return value;                                                  \
  }
#endif

NEVE_DEFINE_REDUX(redux_max, __reduce_max_sync, max(value, other))
NEVE_DEFINE_REDUX(redux_min, __reduce_min_sync, min(value, other))
NEVE_DEFINE_REDUX(redux_add, __reduce_add_sync, value + other)
NEVE_DEFINE_REDUX(redux_or, __reduce_or_sync, value | other)

}  // namespace neve

// Programmatic dependent launch (PDL). Before 9.0 kernels never overlap, and these do nothing.
#pragma once

namespace neve {

// Returns once the previous kernel on the stream has ended and its writes are visible.
// What it wrote must not be read through `const __restrict__` or `__ldg`, which may move above this.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Drops from L1 what the block read while the previous kernel might still have been writing it.
__device__ inline void fence_acquire_gpu() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

// Lets the next kernel's blocks be placed early. They still wait for this one to end.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace neve

// Launches a kernel on a tensor's device and on the framework's current stream there.
#pragma once

#include <cuda_runtime.h>
#include <neve/ffi.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <neve/tier.cuh>

namespace neve {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // This clears the error, or the framework would report it against its own next call.
  fail("RuntimeError", "CUDA: %s", cudaGetErrorString(status));
}

// A function of the driver, found through the runtime so that no module links the driver's library.
template <class Function>
Function* driver_function(const char* name) {
  void* function;
  cudaDriverEntryPointQueryResult found;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found));
  if (found != cudaDriverEntryPointSuccess) fail("RuntimeError", "the driver has no %s", name);
  return reinterpret_cast<Function*>(function);
}

// A new thread has a current device but no context, until some call of the runtime needs one.
inline bool thread_has_context() {
  static const auto get_current = driver_function<int(void**)>("cuCtxGetCurrent");
  void* context = nullptr;
  return get_current(&context) == 0 && context;
}

// Makes the tensor's device and its context current for as long as it lives. Calls of the driver need that context,
// so make the launcher first.
class Launcher {
 public:
  explicit Launcher(Tensor tensor) : device_(tensor.device()) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_ || !thread_has_context()) check(cudaSetDevice(device_));
  }
  Launcher(const Launcher&) = delete;
  ~Launcher() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

  // Whether a launch is recorded in a CUDA graph instead of being run.
  bool is_capturing() const {
    cudaStreamCaptureStatus status;
    check(cudaStreamIsCapturing(stream(), &status));
    return status != cudaStreamCaptureStatusNone;
  }

  // From 9.0 this is a programmatic dependent launch (PDL): the kernel may start before its predecessor ends, so it
  // must call `await_previous_kernel` before it touches global memory.
  template <auto kKernel, int kSharedBytes = 0, class... Args>
  void launch(int64_t blocks, int threads, const Args&... args) const {
    launch_clusters<kKernel, kSharedBytes>(blocks, 1, threads, args...);
  }

  // Each run of `cluster` blocks shares its memory. More than one needs 9.0.
  template <auto kKernel, int kSharedBytes, class... Args>
  void launch_clusters(int64_t blocks, unsigned cluster, int threads, const Args&... args) const {
    if constexpr (kSharedBytes > 48 << 10) set<kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes>();
    start<kKernel, kSharedBytes>(blocks, cluster, threads, kSharedBytes, args...);
  }

  // For a kernel that takes only the shared memory that a call needs. It has the SM keep all the rest for other
  // kernels and not for L1, as that split cannot change while a block runs.
  template <auto kKernel, int kMostBytes, class... Args>
  void launch_within(int64_t blocks, unsigned cluster, int threads, int shared_bytes, const Args&... args) const {
    set<kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostBytes>();
    set<kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared>();
    start<kKernel, kMostBytes>(blocks, cluster, threads, shared_bytes, args...);
  }

 private:
  template <auto kKernel, cudaFuncAttribute kAttribute, int kValue>
  void set() const {
    static thread_local int set_on = -1;
    if (set_on != device_) check(cudaFuncSetAttribute(kKernel, kAttribute, kValue));
    set_on = device_;
  }

  template <auto kKernel, int kMostBytes, class... Args>
  void start(int64_t blocks, unsigned cluster, int threads, size_t shared_bytes, const Args&... args) const {
    static_assert(kMostBytes <= tier::kSharedBytes, "some GPU of the tier has too little shared memory");
    require(blocks <= INT32_MAX, "the call needs more than 2^31 blocks");
    cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                        {cudaLaunchAttributeClusterDimension}};
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].val.clusterDim = {cluster, 1, 1};
    const unsigned used = NEVE_ARCH < 90 ? 0 : cluster == 1 ? 1 : 2;
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), shared_bytes, stream(), attributes, used};
    check(cudaLaunchKernelEx(&config, kKernel, args...));
  }

  cudaStream_t stream() const { return static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device_)); }

  int device_, previous_;
};

}  // namespace neve

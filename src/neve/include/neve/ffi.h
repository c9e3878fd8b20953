// Exports a host function through tvm-ffi's C ABI, without its slow-to-compile C++ headers.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <cstdio>
#include <utility>

namespace neve {

// Raised in Python as the built-in exception that `kind` names.
struct Error {
  const char* kind;
  char message[256];
};

template <class... Args>
[[noreturn]] void fail(const char* kind, const char* format, Args... args) {
  Error error{kind, {}};
  // Without the spare argument, -Wformat-security, which Nix makes an error, would refuse a plain message.
  std::snprintf(error.message, sizeof error.message, format, args..., 0);
  throw error;
}

inline void require(bool condition, const char* message) {
  if (!condition) fail("ValueError", "%s", message);
}

// A borrowed tensor. An optional one is absent when it is None or, as JAX has no None, empty.
class Tensor {
 public:
  explicit Tensor(const DLTensor* view) : view_(view) {}

  explicit operator bool() const { return view_ && elements() > 0; }
  int rank() const { return view_->ndim; }
  int device() const { return view_->device.device_id; }
  DLDataType dtype() const { return view_->dtype; }
  int64_t size(int axis) const { return view_->shape[axis]; }

  int64_t elements() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank(); ++axis) count *= size(axis);
    return count;
  }

  // The stride is in elements. It is 0 on an axis of size 1, where frameworks report anything.
  int64_t stride(int axis) const {
    if (size(axis) == 1) return 0;
    if (view_->strides) return view_->strides[axis];
    int64_t dense = 1;
    for (int inner = axis + 1; inner < rank(); ++inner) dense *= size(inner);
    return dense;
  }

  // The address is null if the tensor is absent, whatever the framework gave.
  template <class T = void>
  T* data() const {
    if (!*this) return nullptr;
    return reinterpret_cast<T*>(static_cast<char*>(view_->data) + view_->byte_offset);
  }

  // Whether every row starts, and ends, on a multiple of `bytes`.
  bool rows_aligned(int bytes) const {
    const int width = dtype().bits / 8;
    uint64_t offsets = reinterpret_cast<uintptr_t>(data()) | size(rank() - 1) * width;
    for (int axis = 0; axis < rank() - 1; ++axis) offsets |= stride(axis) * width;
    return offsets % bytes == 0;
  }

 private:
  const DLTensor* view_;
};

namespace detail {

template <class T>
T unpack(const TVMFFIAny& value, int position) {
  const int type = value.type_index;
  if constexpr (std::is_same_v<T, Tensor>) {
    if (type == kTVMFFINone) return Tensor(nullptr);
    if (type == kTVMFFIDLTensorPtr) return Tensor(static_cast<const DLTensor*>(value.v_ptr));
    if (type == kTVMFFITensor) return Tensor(reinterpret_cast<const DLTensor*>(value.v_obj + 1));
    fail("TypeError", "argument %d must be a tensor", position);
  } else {
    static_assert(std::is_same_v<T, int64_t> || std::is_same_v<T, double> || std::is_same_v<T, bool>,
                  "an exported function takes Tensor, int64_t, double and bool");
    if (type == kTVMFFIInt || type == kTVMFFIBool) return static_cast<T>(value.v_int64);
    if (std::is_same_v<T, double> && type == kTVMFFIFloat) return static_cast<T>(value.v_float64);
    fail("TypeError", "argument %d must be %s", position, std::is_same_v<T, double> ? "a number" : "an integer");
  }
}

template <class... Args, size_t... kPositions>
void apply(void (*function)(Args...), const TVMFFIAny* values, std::index_sequence<kPositions...>) {
  function(unpack<Args>(values[kPositions], kPositions)...);
}

// Turns an `Error` into tvm-ffi's status and pending exception.
template <class Action>
int report_errors(Action action) {
  try {
    return action();
  } catch (const Error& error) {
    TVMFFIErrorSetRaisedFromCStr(error.kind, error.message);
    return -1;
  }
}

template <class... Args>
int call(void (*function)(Args...), const TVMFFIAny* values, int count) {
  return report_errors([&] {
    if (count != sizeof...(Args)) fail("TypeError", "expected %zu arguments, got %d", sizeof...(Args), count);
    apply(function, values, std::index_sequence_for<Args...>());
    return 0;
  });
}

}  // namespace detail
}  // namespace neve

// Makes `function` callable as `module.name`. Its arguments go inputs, outputs, scalars: the order JAX needs.
#define NEVE_EXPORT(name, function)                                                                               \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny*) { \
    return ::neve::detail::call(function, values, count);                                                         \
  }

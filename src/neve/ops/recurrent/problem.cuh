// The arguments of the recurrence, and its gates. recurrence.cu explains the design.
#pragma once

#include <neve/activation.cuh>
#include <neve/ptx/memory.cuh>

#include "numbers.cuh"
#include "requests.cuh"

namespace neve::recurrent {

using T = DTYPE;
constexpr bool kCorrects = CORRECTS, kChannelDecays = CHANNEL_DECAYS;
constexpr int kKeyDim = KEY_DIM;  // Narrower keys are padded with zeros.

// One head's state. Either stride, in elements, is 1.
struct State {
  char* data;
  int64_t key_stride, value_stride;
  bool is_wide;  // Whether it is in float32, and not in T.

  __host__ __device__ bool has_adjacent_keys() const { return key_stride == 1; }

  template <class Element>
  __device__ Element* at(int key, int value) const {
    return reinterpret_cast<Element*>(data) + key * key_stride + value * value_stride;
  }

  // Prefetches the values from `first` to `end` of so many keys into L2. A warp calls it.
  __device__ void prefetch(int keys, int first, int end, int lane) const {
    const int line = kLineBytes / (is_wide ? 4 : sizeof(T));
    const int lines = ceil_div(has_adjacent_keys() ? keys : end - first, line);
#pragma unroll 1
    for (int i = lane; i < lines * (has_adjacent_keys() ? end - first : keys); i += 32) {
      const int row = i / lines, along = i % lines * line;
      const int key = has_adjacent_keys() ? along : row, value = first + (has_adjacent_keys() ? row : along);
      prefetch_l2(is_wide ? static_cast<const void*>(at<float>(key, value)) : at<T>(key, value));
    }
  }
};

struct States {
  State first;
  int64_t slot_bytes, head_bytes;

  States() = default;
  States(Tensor tensor, bool keys_last)
      : first{tensor.data<char>(), tensor.stride(2 + keys_last), tensor.stride(3 - keys_last),
              tensor.dtype().bits == 32},
        slot_bytes(tensor.stride(0) * tensor.dtype().bits / 8), head_bytes(tensor.stride(1) * tensor.dtype().bits / 8) {
  }

  __device__ State at(int slot, int head) const {
    return {first.data + slot * slot_bytes + head * head_bytes, first.key_stride, first.value_stride, first.is_wide};
  }
};

__device__ inline float exponential(float x) { return sizeof(T) == 4 ? expf(x) : ex2(x * kLog2E); }

// It keeps its relative precision where the result is tiny, as a decay near 1 needs.
__device__ inline float softplus(float x) {
  if constexpr (sizeof(T) == 4) return max_nan(x, 0) + log1pf(expf(-fabsf(x)));
  const float small = ex2(-fabsf(x) * kLog2E);
  const float series = small * fmaf(small, fmaf(small, 1.f / 3, -0.5f), 1), log = __log2f(1 + small) * kLn2;
  return max_nan(x, 0) + (small < 0x1p-5f ? series : log);
}

struct Gate {
  float log_decay, beta;
};

// Without `a_log`, g is the log of the decay and beta is final. A scan has no beta, and its g is the time step.
struct Gates {
  Numbers g, beta, a_log, dt_bias;
  Numbers skip;  // For a scan, what each head adds of v to its result.
  float dt_min, dt_max;
  bool exponentiated;  // Whether a scan's `a_log` holds -exp(a_log) already.

  // With a decay for each channel, it holds only what belongs to the head.
  struct Loaded {
    Bits g, beta, a_log, dt_bias, skip;
  };

  __device__ void load_token(Loaded& loaded, bool wanted, int token, int head) const {
    loaded.g = g.load(wanted && !kChannelDecays, token, head);
    loaded.beta = beta.load(wanted && kCorrects, token, head);
  }

  __device__ Loaded load(bool wanted, int token, int head) const {
    Loaded loaded{{}, {}, a_log.load(true, head), dt_bias.load(!kChannelDecays, head), skip.load(!kCorrects, head)};
    load_token(loaded, wanted, token, head);
    return loaded;
  }

  __device__ float rate(const Loaded& loaded) const {
    const float given = a_log.value(loaded.a_log);
    return !kCorrects && exponentiated ? given : -exponential(given);
  }
  __device__ float log_decay(float given, float bias, float rate) const {
    const float of_raw = rate * softplus(given + bias);
    return a_log ? of_raw : given;
  }

  __device__ Gate operator()(const Loaded& loaded) const {
    const float given = g.value(loaded.g), bias = dt_bias.value(loaded.dt_bias), b = beta.value(loaded.beta);
    if constexpr (kCorrects)
      return {log_decay(given, bias, rate(loaded)), a_log ? times_sigmoid<T>(1, -kLog2E * b) : b};
    const float step = min_nan(max_nan(softplus(given + bias), dt_min), dt_max);
    return {rate(loaded) * step, step};
  }
};

// The states after each `interval` tokens of a request, which is a whole number of chunks.
struct Snapshots {
  Indices slots;
  int columns;
  Divisor interval;

  // The slot for the state after so many of a request's tokens, or a negative one.
  __device__ int slot_after(int request, int tokens, int pool) const {
    if (!slots) return -1;
    const auto [count, past] = interval.divide(tokens);
    const int slot = past == 0 && count <= columns ? slots.at(request, count - 1) : -1;
    return slot < pool ? slot : -1;
  }
};

struct Problem {
  Rows<const T, 2> q, k, v;
  Rows<T, 2> out;
  Gates gates;
  Requests requests;
  Snapshots snapshots;
  States states;
  Divisor heads, group;  // The heads of v, and so many of them to each head of k.
  float scale;
  bool normalizes;
  int longest_by_tokens;  // Longer requests go by chunks.

  __device__ int key_head(int head) const { return group.divide(head).quotient; }
  __device__ float inverse_norm(float squares) const { return kCorrects && normalizes ? rsqrtf(squares + 1e-6f) : 1; }
};

}  // namespace neve::recurrent

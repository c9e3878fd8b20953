// The convolution's arguments, and a thread's share of it: a few adjacent channels.
#pragma once

#include <neve/activation.cuh>
#include <neve/ptx/memory.cuh>
#include <neve/rows/access.cuh>

#include "numbers.cuh"
#include "requests.cuh"

namespace neve::recurrent::conv {

using T = DTYPE;
constexpr int kTaps = 4;

enum class Layout {
  kAny,
  kAligned,  // The rows of x and out are in whole runs of a thread's channels.
  kDense     // Besides, the weights are dense, and the states hold three inputs and are aligned.
};

inline bool is_dense(Tensor weight) {
  return weight.size(1) == kTaps && weight.stride(1) == 1 && weight.stride(0) == kTaps &&
         reinterpret_cast<uintptr_t>(weight.data()) % 16 == 0;
}

struct Problem {
  Rows<const T, 1> x;
  Rows<T, 1> out;
  Numbers weight, bias;
  Requests requests;
  T* states;
  int64_t slot_stride, input_stride, channel_stride;
  int taps, state_inputs;
  bool silu;
  bool has_dense_weights;   // Four of T for each channel, in aligned rows.
  bool has_aligned_states;  // Channels last, in whole runs.

  Problem(Tensor x, Tensor out, Tensor weight, Tensor bias, const Requests& requests, Tensor states, bool silu)
      : x(x), out(out), weight(weight), bias(bias), requests(requests), states(states.data<T>()),
        slot_stride(states.stride(0)), input_stride(states.stride(1)), channel_stride(states.stride(2)),
        taps(weight.size(1)), state_inputs(states.size(1)), silu(silu),
        has_dense_weights(is_dense(weight) && weight.dtype().code == x.dtype().code &&
                          weight.dtype().bits == x.dtype().bits),
        has_aligned_states(channel_stride == 1 && states.rows_aligned(4 * sizeof(T))) {}
};

template <Layout kLayout, int kHeld = 4>
class Channels {
 public:
  static constexpr bool kAligned = kLayout != Layout::kAny, kDense = kLayout == Layout::kDense;
  using Inputs = Words<kHeld * sizeof(T)>;
  using Values = Vector<float, kHeld>;

  __device__ Channels(const Problem& p, int first) : p_(p), first_(first), count_(p.x.width - first) {}

  __device__ Inputs load(int token, bool wanted) const {
    return load_run<kHeld, kAligned>(p_.x.row(token) + first_, wanted ? count_ : 0);
  }

  // Fewer taps are the last of four.
  template <class Weight = T>
  __device__ void load_weights() {
    Bits biases[kHeld] = {};
    if (p_.bias) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) biases[i] = p_.bias.load(i < count_, first_ + i);
    }
    if (kDense || (kAligned && p_.has_dense_weights)) {
      const Weight* dense = reinterpret_cast<const Weight*>(p_.weight.data) + int64_t{first_} * kTaps;
      weights_ = to_floats<Weight>(load_run<kHeld * kTaps, true>(dense, count_));
    } else {
      Bits bits[kHeld * kTaps];
#pragma unroll
      for (int i = 0; i < kHeld * kTaps; ++i) {
        const int tap = i % kTaps - kTaps + p_.taps;
        bits[i] = p_.weight.load(tap >= 0 && i / kTaps < count_, first_ + i / kTaps, tap);
      }
#pragma unroll
      for (int i = 0; i < kHeld * kTaps; ++i) weights_[i] = p_.weight.value(bits[i]);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) biases_[i] = p_.bias.value(biases[i]);
  }

  // `inputs` end with the token's own.
  __device__ Inputs convolved(const Inputs* inputs) const {
    Values sums = biases_;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const Values values = to_floats<T>(inputs[tap]);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        // A weight of zero would still pass on a NaN.
        if (kDense || tap + p_.taps >= kTaps) sums[i] = fmaf(weights_[i * kTaps + tap], values[i], sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kHeld && p_.silu; ++i) sums[i] = times_sigmoid<T>(sums[i], -kLog2E * sums[i]);
    return from_floats<T>(sums);
  }

  __device__ void convolve(int token, const Inputs* inputs, bool is_padding) const {
    const Inputs result = convolved(inputs);
    store_run<kAligned>(p_.out.row(token) + first_, is_padding ? Inputs{} : result, count_);
  }

  // A state's inputs are counted back from its last, which is 1. One that it lacks is zeros.
  __device__ Inputs load_state(int slot, int back) const {
    if (slot < 0 || back > p_.state_inputs) return {};
    if (kAligned && p_.has_aligned_states) return load_run<kHeld, true>(state_at(slot, back), count_);
    Vector<T, kHeld> inputs{};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i < count_) inputs[i] = state_at(slot, back)[i * p_.channel_stride];
    }
    return bit_cast<Inputs>(inputs);
  }

  __device__ void store_state(int slot, int back, const Inputs& inputs) const {
    if (back > p_.state_inputs) return;
    if (kAligned && p_.has_aligned_states) return store_run<true>(state_at(slot, back), inputs, count_);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i < count_) state_at(slot, back)[i * p_.channel_stride] = bit_cast<Vector<T, kHeld>>(inputs)[i];
    }
  }

  // All three inputs of a dense state. If each channel's are adjacent, they move as they lie and are sorted here.
  template <bool kChannelsLast>
  __device__ void load_dense_state(int slot, Inputs* inputs) const {
    Vector<T, kHeld> runs[kTaps - 1];
#pragma unroll
    for (int run = 0; run < kTaps - 1; ++run) {
      const Inputs bits =
          load_run<kHeld, true>(dense_run<kChannelsLast>(slot, run), slot < 0 || count_ <= 0 ? 0 : kHeld);
      runs[run] = bit_cast<Vector<T, kHeld>>(bits);
    }
#pragma unroll
    for (int input = 0; input < kTaps - 1; ++input) {
      Vector<T, kHeld> sorted;
#pragma unroll
      for (int i = 0, at = input; i < kHeld; ++i, at += kTaps - 1) sorted[i] = runs[at / kHeld][at % kHeld];
      inputs[input] = bit_cast<Inputs>(kChannelsLast ? runs[input] : sorted);
    }
  }

  template <bool kChannelsLast>
  __device__ void store_dense_state(int slot, const Inputs* inputs) const {
#pragma unroll
    for (int run = 0; run < kTaps - 1 && count_ > 0; ++run) {
      Vector<T, kHeld> mixed;
#pragma unroll
      for (int i = 0, at = run * kHeld; i < kHeld; ++i, ++at)
        mixed[i] = bit_cast<Vector<T, kHeld>>(inputs[at % (kTaps - 1)])[at / (kTaps - 1)];
      store_run<true>(dense_run<kChannelsLast>(slot, run), kChannelsLast ? inputs[run] : bit_cast<Inputs>(mixed));
    }
  }

  __device__ void prefetch_dense(int slot) const {
    if (count_ <= 0 || slot < 0) return;
    prefetch_l2(p_.weight.address(first_));
#pragma unroll
    for (int input = 1; input < kTaps; ++input) prefetch_l2(state_at(slot, input));
  }

 private:
  template <bool kChannelsLast>
  __device__ T* dense_run(int slot, int run) const {
    T* const state = p_.states + slot * p_.slot_stride;
    return kChannelsLast ? state + run * p_.input_stride + first_ : state + int64_t{first_} * (kTaps - 1) + run * kHeld;
  }
  __device__ T* state_at(int slot, int back) const {
    return p_.states + slot * p_.slot_stride + (p_.state_inputs - back) * p_.input_stride + first_ * p_.channel_stride;
  }

  const Problem& p_;
  int first_, count_;
  Vector<float, kHeld * kTaps> weights_;
  Values biases_;
};

}  // namespace neve::recurrent::conv

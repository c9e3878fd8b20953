// The recurrence token by token, in float32: decoding, drafts and other short requests. It also zeroes the results of
// padding.
//
// Roofline  Memory: a state is read once, and written once for each token whose state is kept.
// Blocks    One holds 32 values of every key of a head's state in registers. A thread has patches of 4 keys by 4
// values,
//           which move in vectors whichever of the two is contiguous.
// Warps     Each stages one of the next four tokens, normalised and gated. All then take those tokens in order.
#pragma once

#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/rows/access.cuh>

#include "problem.cuh"

namespace neve::recurrent::by_tokens {

constexpr int kWarps = 4, kValues = 32, kKeyLanes = 16, kSide = 4, kPatches = kKeyDim / (kKeyLanes * kSide);

struct Token {
  alignas(16) float q[kKeyDim], k[kKeyDim], v[kValues], decays[kChannelDecays ? kKeyDim : 1];
  float beta, skip;
  int slot;  // It takes the state after this token, unless it is -1.
};

__device__ inline int own_key(int patch) { return (patch * kKeyLanes + threadIdx.x % kKeyLanes) * kSide; }
__device__ inline int own_value() { return threadIdx.x / kKeyLanes * kSide; }

struct Place {
  int head, first_value;
};

// A warp calls it.
__device__ inline void stage(const Problem& p, const Request& request, Place place, int token, Token& staged) {
  constexpr int kHeld = kKeyDim / 32;
  const int lane = threadIdx.x % 32, key_head = p.key_head(place.head), value = place.first_value + lane;
  T q[kHeld] = {}, k[kHeld] = {}, v{};
  uint32_t g[kHeld], biases[kHeld];
#pragma unroll
  for (int i = 0, key = lane; i < kHeld; ++i, key += 32) {
    if (key < p.k.width) q[i] = p.q.row(token, key_head)[key];
    if (key < p.k.width) k[i] = p.k.row(token, key_head)[key];
    g[i] = p.gates.g.load(kChannelDecays && key < p.k.width, token, place.head, key);
    biases[i] = p.gates.dt_bias.load(kChannelDecays && key < p.k.width, place.head, key);
  }
  if (value < p.v.width) v = p.v.row(token, place.head)[value];
  const Gates::Loaded loaded = p.gates.load(true, token, place.head);
  const uint32_t skip = p.skip.load(!kCorrects, place.head);
  staged.slot = p.requests.kept_slot(request.index, token - p.requests.first_kept(request));

  float2 squares{};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) squares = {fmaf(q[i], q[i], squares.x), fmaf(k[i], k[i], squares.y)};
  const float q_factor = p.scale * p.inverse_norm(warp_reduce(squares.x, Sum()));
  const float k_factor = p.inverse_norm(warp_reduce(squares.y, Sum()));
#pragma unroll
  for (int i = 0, key = lane; i < kHeld; ++i, key += 32) {
    staged.q[key] = float(q[i]) * q_factor;
    staged.k[key] = float(k[i]) * k_factor;
    if constexpr (kChannelDecays) {
      const float bias = p.gates.dt_bias.value(biases[i]);
      staged.decays[key] = expf(p.gates.log_decay(p.gates.g.value(g[i]), bias, p.gates.rate(loaded)));
    }
  }
  const Gate gate = p.gates(loaded);
  if constexpr (!kChannelDecays) staged.decays[0] = expf(gate.log_decay);
  staged.v[lane] = v;
  staged.beta = gate.beta;
  staged.skip = p.skip.value(skip);
}

// A thread's part of a state.
class Patches {
 public:
  __device__ Patches(const Problem& p, Place place)
      : p_(p), head_(place.head), value_(place.first_value + own_value()) {}

  // The loads stay in flight until `convert`.
  __device__ void request(int slot) {
    const State state = p_.states.at(slot, head_);
    for_each_vector(state, [&](int patch, int line, auto* at) {
      const auto words = load_run<kSide, true>(at);
      memcpy(&loaded_[patch][line], &words, sizeof words);
    });
  }

  __device__ void convert() {
    const State& layout = p_.states.first;
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      Vector<float, kSide> lines[kSide];
#pragma unroll
      for (int line = 0; line < kSide; ++line) {
        const Words<16>& words = loaded_[patch][line];
        if (sizeof(T) == 4 || layout.is_wide) lines[line] = to_floats<float>(words);
        else if constexpr (sizeof(T) == 2) lines[line] = to_floats<T>(Words<8>{words.words[0], words.words[1]});
      }
#pragma unroll
      for (int i = 0; i < kSide * kSide; ++i) {
        const int key = i / kSide, value = i % kSide;
        state_[patch][key][value] = layout.has_adjacent_keys() ? lines[value][key] : lines[key][value];
      }
    }
  }

  __device__ void take(const Token& token, T* out) {
    const Vector<float, kSide> v = load<kSide>(token.v + own_value());
    Vector<float, kSide> added{}, read{};
    for_each_element([&](float& element, int key, int value) {
      element *= token.decays[kChannelDecays ? key : 0];
      if constexpr (kCorrects) added[value] = fmaf(token.k[key], element, added[value]);
    });
#pragma unroll
    for (int value = 0; value < kSide; ++value)
      added[value] = token.beta * (v[value] - (kCorrects ? lanes_reduce(added[value], kKeyLanes, Sum()) : 0));
    for_each_element([&](float& element, int key, int value) {
      element = fmaf(token.k[key], added[value], element);
      read[value] = fmaf(token.q[key], element, read[value]);
    });
    if (token.slot >= 0) write(token.slot);
#pragma unroll
    for (int value = 0; value < kSide; ++value) {
      const float sum = lanes_reduce(read[value], kKeyLanes, Sum());
      if (threadIdx.x % kKeyLanes == value && value_ < p_.v.width)
        out[value_ + value] = kCorrects ? sum : fmaf(token.skip, v[value], sum);
    }
  }

 private:
  template <class Visit>
  __device__ void for_each_element(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPatches * kSide * kSide; ++i) {
      const int patch = i / (kSide * kSide), key = i / kSide % kSide;
      visit(state_[patch][key][i % kSide], own_key(patch) + key, i % kSide);
    }
  }

  // A patch's lines run along whichever side is contiguous.
  template <class Visit>
  __device__ void for_each_vector(const State& state, Visit visit) const {
    const int64_t stride = state.has_adjacent_keys() ? state.value_stride : state.key_stride;
    const auto as = [&]<class Element>(Element) {
#pragma unroll
      for (int patch = 0; patch < kPatches; ++patch) {
        if (own_key(patch) >= p_.k.width || value_ >= p_.v.width) continue;
#pragma unroll
        for (int line = 0; line < kSide; ++line)
          visit(patch, line, state.at<Element>(own_key(patch), value_) + line * stride);
      }
    };
    if (sizeof(T) == 4 || state.is_wide) as(float());
    else as(T());
  }

  __device__ void write(int slot) const {
    const State state = p_.states.at(slot, head_);
    for_each_vector(state, [&]<class Element>(int patch, int line, Element* at) {
      Vector<float, kSide> values;
#pragma unroll
      for (int i = 0; i < kSide; ++i)
        values[i] = state.has_adjacent_keys() ? state_[patch][i][line] : state_[patch][line][i];
      store_run<true>(at, from_floats<Element>(values));
    });
  }

  const Problem& p_;
  int head_, value_;
  Words<16> loaded_[kPatches][kSide] = {};
  float state_[kPatches][kSide][kSide];
};

__device__ inline void zero_rows(const Problem& p, Place place, int first, int end) {
  const int value = place.first_value + threadIdx.x % 32;
#pragma unroll 1
  for (int token = first + threadIdx.x / 32; token < end && value < p.v.width; token += kWarps)
    p.out.row(token, place.head)[value] = 0.f;
}

// The blocks after the last request's zero the rows that no request owns.
__global__ void __launch_bounds__(32 * kWarps, kKeyDim == 128 ? 5 : 3)
    tokens_kernel(const __grid_constant__ Problem p, const Divisor strips, bool prefetches) {
  __shared__ Token staged[kWarps];
  const auto [item, strip] = strips.divide(blockIdx.x);
  const auto [index, head] = p.heads.divide(item);
  const Place place{head, strip * kValues};
  admit_next_kernel();
  // The previous kernel may still change the slot, which would only waste the prefetch.
  if (const int slot = prefetches && index < p.requests.count ? p.requests.initial_slot(index) : -1; slot >= 0) {
    const int end = min(place.first_value + kValues, p.v.width);
    p.states.at(slot, head).prefetch(p.k.width, place.first_value, end, threadIdx.x, 32 * kWarps);
  }
  await_previous_kernel();
  if (prefetches) fence_acquire_gpu();

  if (index == p.requests.count) {
    zero_rows(p, place, 0, p.requests.offset(0));
    return zero_rows(p, place, p.requests.start_of(index), p.requests.tokens);
  }
  const Request request = p.requests[index];
  if (request.initial_slot < 0) return zero_rows(p, place, request.first, request.end);
  if (request.length() == 0 || request.length() > p.longest_by_tokens) return;

  Patches patches(p, place);
  if (!request.is_fresh) patches.request(request.initial_slot);
  const auto stage_from = [&](int first) {
    const int warp = threadIdx.x / 32;
    if (first + warp < request.end) stage(p, request, place, first + warp, staged[warp]);
    __syncthreads();
  };
  stage_from(request.first);
  patches.convert();
#pragma unroll 1
  for (int token = request.first, turn = 0; token < request.end; ++token, ++turn) {
    if (turn == kWarps) {
      __syncthreads();
      stage_from(token);
      turn = 0;
    }
    patches.take(staged[turn], p.out.row(token, head));
  }
}

inline void launch(const Launcher& launcher, const Problem& p, int sm_count) {
  const Divisor strips(ceil_div(p.v.width, kValues));
  const int64_t blocks = (int64_t{p.requests.count} + bool(p.requests.offsets)) * p.heads.value * strips.value;
  // Only blocks that start while the previous kernel runs gain by it, and L2 drops prefetches past about 5 MB.
  const bool prefetches = NEVE_ARCH >= 90 && blocks <= 3 * sm_count;
  launcher.launch<tokens_kernel>(blocks, 32 * kWarps, p, strips, prefetches);
}

}  // namespace neve::recurrent::by_tokens

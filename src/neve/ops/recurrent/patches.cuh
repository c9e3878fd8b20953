// A warp's share of the recurrence token by token, in float32.
//
// Each warp holds 8 values of every key of a head's state in registers, and needs no other warp. A lane has patches of
// 4 keys by 4 values, which move in vectors whichever of the two is contiguous.
#pragma once

#include <neve/rows/access.cuh>

#include "problem.cuh"

namespace neve::recurrent::by_tokens {

constexpr int kThreads = 128, kKeyLanes = 16, kSide = 4, kPatches = kKeyDim / (kKeyLanes * kSide);
constexpr int kBlockValues = kThreads / kKeyLanes * kSide;
using Four = Vector<float, kSide>;
using Run = Words<kSide * sizeof(T)>;

struct Place {
  int head, key_head, value;

  __device__ Place(const Problem& p, int head, int strip)
      : head(head), key_head(p.key_head(head)), value(strip * kBlockValues + threadIdx.x / kKeyLanes * kSide) {}

  __device__ static int key(int patch) { return (patch * kKeyLanes + threadIdx.x % kKeyLanes) * kSide; }
};

// A lane's part of a token, whose loads stay in flight until it is used.
struct Token {
  Run q[kPatches], k[kPatches], v;
  Words<kSide * sizeof(float)> g[kPatches];
  Gates::Loaded gates;
  int slot;  // It takes the state after this token, unless it is out of range.

  // The pointers are to the head's q and k, and to the lane's own values.
  __device__ void load_rows(const Problem& p, Place place, const T* q_row, const T* k_row, const T* values) {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const int key = Place::key(patch), count = p.k.width - key;
      k[patch] = load_run<kSide, true>(k_row + key, count);
      q[patch] = load_run<kSide, true>(q_row + key, count);
    }
    v = load_run<kSide, true>(values, p.v.width - place.value);
  }

  __device__ void load_gates(const Problem& p, const Request& request, Place place, int token) {
#pragma unroll
    for (int patch = 0; patch < kPatches && kChannelDecays; ++patch)
      g[patch] = p.gates.g.load_four(Place::key(patch) < p.k.width, token, place.head, Place::key(patch));
    gates = p.gates.load(true, token, place.head);
    slot = p.requests.kept_slot(request.index, token - p.requests.first_kept(request));
  }

  __device__ void load(const Problem& p, const Request& request, Place place, int token) {
    const T* const values = p.v.row(token, place.head) + place.value;
    load_rows(p, place, p.q.row(token, place.key_head), p.k.row(token, place.key_head), values);
    load_gates(p, request, place, token);
  }
};

// The GPU's exp is biased in its last places, which would add up over the many tokens that a decay near 1 remembers.
__device__ inline float decay_of(float x) {
  const float series = fmaf(x, fmaf(x, fmaf(x, fmaf(x, fmaf(x, 1.f / 120, 1.f / 24), 1.f / 6), 0.5f), 1), 1);
  return fabsf(x) < 0.125f ? series : exponential(x);
}

// Gives lane i the sum of `values[i / 4 % 4]` over its 16 lanes.
__device__ inline float sum_each(const Four& values) {
  const bool is_high = threadIdx.x & 8, is_odd = threadIdx.x & 4;
  const auto trade = [](bool keeps_second, float first, float second, int distance) {
    return (keeps_second ? second : first) + __shfl_xor_sync(kAllLanes, keeps_second ? first : second, distance);
  };
  const float even = trade(is_high, values[0], values[2], 8), odd = trade(is_high, values[1], values[3], 8);
  return quad_reduce(trade(is_odd, even, odd, 4), Sum());
}

// A lane's part of a state, which the pool holds as `Element`.
template <class Element, bool kAdjacentKeys>
class Patches {
  using Line = Words<kSide * sizeof(Element)>;
  using LineBits = std::conditional_t<sizeof(Element) == 4, uint4, uint2>;

 public:
  __device__ Patches(const Problem& p, Place place)
      : p_(p), place_(place), first_(p.states.at(0, place.head).template at<Element>(Place::key(0), place.value)) {}

  __device__ void prefetch(int slot) const {
    for_each_line(slot, [](int, int, const Element* at) { prefetch_l2(at); });
  }

  // A state is not needed again until the next step, so it streams past what L2 holds.
  __device__ void read(int slot) {
    Line lines[kPatches][kSide] = {};
    for_each_line(slot, [&](int patch, int line, const Element* at) {
      lines[patch][line] = bit_cast<Line>(__ldcs(reinterpret_cast<const LineBits*>(at)));
    });
#pragma unroll
    for (int i = 0; i < kPatches * kSide; ++i)
      lines_[i / kSide][i % kSide] = to_floats<Element>(lines[i / kSide][i % kSide]);
  }

  __device__ void write(int slot) const {
    for_each_line(slot, [&](int patch, int line, Element* at) {
      __stcs(reinterpret_cast<LineBits*>(at), bit_cast<LineBits>(from_floats<Element>(lines_[patch][line])));
    });
  }

  __device__ void take(const Token& token, T* out) {
    const Gate gate = p_.gates(token.gates);
    const Four v = to_floats<T>(token.v);
    Four k[kPatches], q[kPatches], decays[kPatches], added{}, read{};
    float2 squares{};
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      k[patch] = to_floats<T>(token.k[patch]);
      q[patch] = to_floats<T>(token.q[patch]);
      decays[patch] = find_decays(token, gate, patch);
#pragma unroll
      for (int i = 0; i < kSide; ++i)
        squares = {fmaf(k[patch][i], k[patch][i], squares.x), fmaf(q[patch][i], q[patch][i], squares.y)};
    }
    const float k_factor = p_.inverse_norm(lanes_reduce(squares.x, kKeyLanes, Sum()));
    const float q_factor = p_.inverse_norm(lanes_reduce(squares.y, kKeyLanes, Sum())) * p_.scale;

    for_each_element([&](float& element, int patch, int key, int value) {
      element *= decays[patch][key];
      added[value] = fmaf(k[patch][key], element, added[value]);
    });
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      const float missing = kCorrects ? fmaf(-k_factor, lanes_reduce(added[i], kKeyLanes, Sum()), v[i]) : v[i];
      added[i] = gate.beta * k_factor * missing;
    }
    for_each_element([&](float& element, int patch, int key, int value) {
      element = fmaf(k[patch][key], added[value], element);
      read[value] = fmaf(q[patch][key], element, read[value]);
    });
    write(token.slot);

    const int own = threadIdx.x / 4 % kSide;
    float result = sum_each(read) * q_factor;
    if constexpr (!kCorrects)
      result = fmaf(p_.gates.skip.value(token.gates.skip), own < 2 ? own ? v[1] : v[0] : own > 2 ? v[3] : v[2], result);
    if (threadIdx.x % 4 == 0 && place_.value < p_.v.width) out[place_.value + own] = result;
  }

 private:
  // The warp's two halves have the same keys, so each finds half of a patch's decays.
  __device__ Four find_decays(const Token& token, Gate gate, int patch) const {
    if (const float decay = decay_of(gate.log_decay); !kChannelDecays) return {decay, decay, decay, decay};
    const Gates& gates = p_.gates;
    const Four g = gates.g.template four_values<T>(token.g[patch]);
    const bool is_upper = threadIdx.x & kKeyLanes;
    Four decays;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int key = Place::key(patch) + 2 * is_upper + i;
      const float bias = gates.dt_bias.value(gates.dt_bias.load(key < p_.k.width, place_.head, key));
      const float own = decay_of(gates.log_decay(is_upper ? g[2 + i] : g[i], bias, gates.rate(token.gates)));
      const float other = __shfl_xor_sync(kAllLanes, own, kKeyLanes);
      decays[i] = is_upper ? other : own;
      decays[2 + i] = is_upper ? own : other;
    }
    return decays;
  }

  template <class Visit>
  __device__ void for_each_element(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPatches * kSide * kSide; ++i) {
      const int patch = i / (kSide * kSide), key = i / kSide % kSide, value = i % kSide;
      visit(kAdjacentKeys ? lines_[patch][value][key] : lines_[patch][key][value], patch, key, value);
    }
  }

  template <class Visit>
  __device__ void for_each_line(int slot, Visit visit) const {
    const int64_t stride = kAdjacentKeys ? p_.states.first.value_stride : p_.states.first.key_stride;
    Element* const first = reinterpret_cast<Element*>(reinterpret_cast<char*>(first_) + slot * p_.states.slot_bytes);
#pragma unroll
    for (int i = 0; i < kPatches * kSide; ++i) {
      const int patch = i / kSide, line = i % kSide, keys = patch * kKeyLanes * kSide;
      if (slot >= 0 && Place::key(patch) < p_.k.width && place_.value < p_.v.width)
        visit(patch, line, kAdjacentKeys ? first + line * stride + keys : first + (keys + line) * stride);
    }
  }

  const Problem& p_;
  Place place_;
  Element* first_;
  Four lines_[kPatches][kSide];
};

__device__ inline void zero_rows(const Problem& p, Place place, int first, int end) {
#pragma unroll 1
  for (int token = first + threadIdx.x % kKeyLanes; token < end && place.value < p.v.width; token += kKeyLanes)
    store_run<true>(p.out.row(token, place.head) + place.value, Run{});
}

// Only blocks that start while the previous kernel runs gain by it, and L2 drops prefetches past about 5 MB.
inline bool prefetch_pays(int64_t blocks, int sm_count) { return NEVE_ARCH >= 90 && blocks <= 3 * sm_count; }

// Calls `with(Element(), adjacent keys)` for the pool's dtype and layout.
template <class With>
void dispatch_on(const State& state, With with) {
  const auto as = [&](auto element) {
    state.has_adjacent_keys() ? with(element, std::true_type()) : with(element, std::false_type());
  };
  state.is_wide ? as(float()) : as(T());
}

}  // namespace neve::recurrent::by_tokens

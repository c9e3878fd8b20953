// A causal depthwise convolution of at most four taps, whose state is each request's last inputs.
//
// Roofline  Memory: x is read once, but for three rows that neighbouring tiles share in L2, and the result is written.
// Blocks    The first ones each take some channels of a request's first three tokens, which need its state. They alone
//           touch that state, so it is read before it is written. The others take tiles of all later tokens, wherever
//           requests begin and end. A thread has four channels.
// Decoding  It is bound by latency and by instructions, so the engines' layouts have a short kernel with wider runs.
#include <neve/activation.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/rows/access.cuh>

#include "numbers.cuh"
#include "requests.cuh"

namespace neve::recurrent::conv {

using T = DTYPE;
constexpr int kThreads = 128, kTaps = 4, kTileTokens = 32 / sizeof(T);

enum class Layout {
  kAny,
  kAligned,  // The rows of x and out are in whole runs of a thread's channels.
  kDense     // Besides, the weights are dense, and the states hold three inputs and are aligned.
};

struct Problem {
  Rows<const T, 1> x;
  Rows<T, 1> out;
  Numbers weight, bias;
  Requests requests;
  T* states;
  int64_t slot_stride, input_stride, channel_stride;
  int taps, state_inputs;
  Divisor strips;
  bool silu;
  bool has_dense_weights;   // Four of T for each channel, in aligned rows.
  bool has_aligned_states;  // Channels last, in whole runs.
};

template <Layout kLayout>
class Channels {
 public:
  static constexpr bool kAligned = kLayout != Layout::kAny, kDense = kLayout == Layout::kDense;
  static constexpr int kHeld = kDense ? 16 / sizeof(T) : 4;
  using Inputs = Words<kHeld * sizeof(T)>;
  using Values = Vector<float, kHeld>;

  __device__ Channels(const Problem& p, int strip)
      : p_(p), first_((strip * kThreads + threadIdx.x) * kHeld), count_(p.x.width - first_) {}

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

  // `inputs` end with the token's own. Padding gets zeros.
  __device__ void convolve(int token, const Inputs* inputs, bool is_padding) const {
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
    store_run<kAligned>(p_.out.row(token) + first_, is_padding ? Inputs{} : from_floats<T>(sums), count_);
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

template <Layout kLayout>
__device__ inline void begin_request(const Problem& p, Channels<kLayout>& channels, int index) {
  using Inputs = Channels<kLayout>::Inputs;
  const Request request = p.requests[index];
  const bool is_padding = request.initial_slot < 0;
  // The state's four inputs, and then the request's first three.
  Inputs inputs[2 * kTaps - 1];
#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) inputs[kTaps + i] = channels.load(request.first + i, i < request.length());
#pragma unroll
  for (int i = 0; i < kTaps; ++i)
    inputs[i] = channels.load_state(request.is_fresh ? -1 : request.initial_slot, kTaps - i);
  channels.load_weights();

  const int first_kept = p.requests.first_kept(request);
  const auto keep = [&](int token, const Inputs* last) {
    const int slot = is_padding ? -1 : p.requests.kept_slot(index, token - first_kept);
#pragma unroll
    for (int i = 0; i < kTaps && slot >= 0; ++i) channels.store_state(slot, kTaps - i, last[i]);
  };
#pragma unroll 1
  for (int token = request.first; token < min(request.end, request.first + kTaps - 1); ++token) {
#pragma unroll
    for (int i = 0; i < 2 * kTaps - 2; ++i) inputs[i] = inputs[i + 1];
    channels.convolve(token, inputs, is_padding);
    keep(token, inputs);
  }
#pragma unroll 1
  for (int token = max(first_kept, request.first + kTaps - 1); token < request.end; ++token) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) inputs[i] = channels.load(token - kTaps + 1 + i, true);
    keep(token, inputs);
  }
}

template <Layout kLayout>
__device__ inline void continue_requests(const Problem& p, Channels<kLayout>& channels, int first) {
  const Requests& requests = p.requests;
  typename Channels<kLayout>::Inputs inputs[kTileTokens + kTaps - 1];
#pragma unroll
  for (int i = 0, token = first - kTaps + 1; i < kTileTokens + kTaps - 1; ++i, ++token)
    inputs[i] = channels.load(token, token >= 0 && token < requests.tokens);

  // Lane i finds the request of input i, by the index of the offset that ends it.
  const int own = first - kTaps + 1 + min(int(threadIdx.x % 32), kTileTokens + kTaps - 2);
  int past = requests.first_past(first - kTaps + 1);
  while (past <= requests.count && requests.offset(past) <= own) ++past;
  const bool is_owned = past > 0 && past <= requests.count;
  const bool is_later = __shfl_up_sync(kAllLanes, past, kTaps - 1) == past;
  const uint32_t written = __ballot_sync(kAllLanes, own < requests.tokens && (is_later || !is_owned)) >> kTaps - 1;
  const uint32_t padding = __ballot_sync(kAllLanes, !is_owned || requests.initial_slot(past - 1) < 0) >> kTaps - 1;

  channels.load_weights();
#pragma unroll
  for (int i = 0; i < kTileTokens; ++i) {
    if (written >> i & 1) channels.convolve(first + i, inputs + i, padding >> i & 1);
  }
}

template <Layout kLayout>
__global__ void __launch_bounds__(kThreads, kLayout == Layout::kAligned && sizeof(T) == 2 ? 5 : 3)
    conv_kernel(const __grid_constant__ Problem p) {
  const auto [index, strip] = p.strips.divide(blockIdx.x);
  Channels<kLayout> channels(p, strip);
  admit_next_kernel();
  await_previous_kernel();
  if (index < p.requests.count) begin_request(p, channels, index);
  else continue_requests(p, channels, (index - p.requests.count) * kTileTokens);
}

template <class Weight, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads, sizeof(Weight) > sizeof(T) ? 6 : 8)
    decode_kernel(const __grid_constant__ Problem p) {
  const auto [index, strip] = p.strips.divide(blockIdx.x);
  Channels<Layout::kDense> channels(p, strip);
  admit_next_kernel();
  await_previous_kernel();
  const Request request = p.requests.of_one_token(index);
  const bool is_padding = request.initial_slot < 0;
  const int kept = p.requests.kept_slot(index, 0);
  Channels<Layout::kDense>::Inputs inputs[kTaps];
  inputs[kTaps - 1] = channels.load(index, true);
  channels.load_weights<Weight>();
  channels.load_dense_state<kChannelsLast>(request.is_fresh ? -1 : request.initial_slot, inputs);
  channels.convolve(index, inputs, is_padding);
  if (!is_padding && kept >= 0) channels.store_dense_state<kChannelsLast>(kept, inputs + 1);
}

void causal_conv(Tensor x, Tensor weight, Tensor bias, Tensor q_offsets, Tensor slots, Tensor initial_slots,
                 Tensor fresh, Tensor states_before, Tensor states, Tensor out, bool silu) {
  const Numbers weights(weight);
  const bool has_dense_weights = weight.size(1) == kTaps && weight.stride(1) == 1 && weight.stride(0) == kTaps &&
                                 reinterpret_cast<uintptr_t>(weights.data) % 16 == 0;
  const bool has_weights_of_t = weight.dtype().code == x.dtype().code && weight.dtype().bits == x.dtype().bits;
  const auto rows_aligned = [&](int bytes) { return x.rows_aligned(bytes) && out.rows_aligned(bytes); };
  const auto channels_last = [&](int bytes) { return states.stride(2) == 1 && states.rows_aligned(bytes); };
  const bool has_adjacent_inputs =
      states.stride(1) == 1 && states.stride(2) == kTaps - 1 &&
      (reinterpret_cast<uintptr_t>(states.data<T>()) | states.stride(0) * sizeof(T)) % 16 == 0;
  const bool decodes_densely = !q_offsets && has_dense_weights && (has_weights_of_t || weights.is_wide) &&
                               rows_aligned(16) && states.size(1) == kTaps - 1 &&
                               (channels_last(16) || has_adjacent_inputs);
  const int held = decodes_densely ? Channels<Layout::kDense>::kHeld : Channels<Layout::kAny>::kHeld;
  const Problem p{Rows<const T, 1>(x),
                  Rows<T, 1>(out),
                  weights,
                  Numbers(bias),
                  Requests(q_offsets, slots, initial_slots, fresh, x.size(0), states.size(0)),
                  states.data<T>(),
                  states.stride(0),
                  states.stride(1),
                  states.stride(2),
                  int(weight.size(1)),
                  int(states.size(1)),
                  Divisor(ceil_div<int64_t>(x.size(1), kThreads * held)),
                  silu,
                  has_dense_weights && has_weights_of_t,
                  channels_last(held * sizeof(T))};
  const int64_t tiles = q_offsets ? ceil_div(p.requests.tokens, kTileTokens) : 0;
  const int64_t blocks = (p.requests.count + tiles) * p.strips.value;
  const Launcher launcher(out);
  const auto decode = [&]<class Weight>(Weight) {
    if (p.has_aligned_states) launcher.launch<decode_kernel<Weight, true>>(blocks, kThreads, p);
    else launcher.launch<decode_kernel<Weight, false>>(blocks, kThreads, p);
  };
  if (decodes_densely) has_weights_of_t ? decode(T()) : decode(float());
  else if (rows_aligned(held * sizeof(T))) launcher.launch<conv_kernel<Layout::kAligned>>(blocks, kThreads, p);
  else launcher.launch<conv_kernel<Layout::kAny>>(blocks, kThreads, p);
}

}  // namespace neve::recurrent::conv

NEVE_EXPORT(causal_conv, neve::recurrent::conv::causal_conv)

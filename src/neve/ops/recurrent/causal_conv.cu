// A causal depthwise convolution of at most four taps, whose state is each request's last inputs.
//
// Roofline  Memory: x is read once, but for three rows that neighbouring tiles share in L2, and the result is written.
// Blocks    The first ones each take some channels of a request's first three tokens, which need its state. They alone
//           touch that state, so it is read before it is written. The others take tiles of all later tokens, wherever
//           requests begin and end. A thread has four channels.
// Decoding  It is bound by latency and by instructions, so the engines' layouts have a short kernel with wider runs.
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>

#include "conv_channels.cuh"

namespace neve::recurrent::conv {

constexpr int kThreads = 128, kTileTokens = 32 / sizeof(T), kDecodedChannels = 16 / sizeof(T);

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
    conv_kernel(const __grid_constant__ Problem p, const Divisor strips) {
  const auto [index, strip] = strips.divide(blockIdx.x);
  Channels<kLayout> channels(p, (strip * kThreads + threadIdx.x) * 4);
  admit_next_kernel();
  await_previous_kernel();
  if (index < p.requests.count) begin_request(p, channels, index);
  else continue_requests(p, channels, (index - p.requests.count) * kTileTokens);
}

template <class Weight, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads, sizeof(Weight) > sizeof(T) ? 6 : 8)
    decode_kernel(const __grid_constant__ Problem p, const Divisor strips) {
  const auto [index, strip] = strips.divide(blockIdx.x);
  Channels<Layout::kDense, kDecodedChannels> channels(p, (strip * kThreads + threadIdx.x) * kDecodedChannels);
  admit_next_kernel();
  await_previous_kernel();
  const Request request = p.requests.of_one_token(index);
  const bool is_padding = request.initial_slot < 0;
  const int kept = p.requests.kept_slot(index, 0);
  decltype(channels)::Inputs inputs[kTaps];
  inputs[kTaps - 1] = channels.load(index, true);
  channels.load_weights<Weight>();
  channels.load_dense_state<kChannelsLast>(request.is_fresh ? -1 : request.initial_slot, inputs);
  channels.convolve(index, inputs, is_padding);
  if (!is_padding && kept >= 0) channels.store_dense_state<kChannelsLast>(kept, inputs + 1);
}

void causal_conv(Tensor x, Tensor weight, Tensor bias, Tensor q_offsets, Tensor slots, Tensor initial_slots,
                 Tensor fresh, Tensor states_before, Tensor states, Tensor out, bool silu) {
  const Requests requests(q_offsets, slots, initial_slots, fresh, x.size(0), states.size(0));
  const Problem p(x, out, weight, bias, requests, states, silu);
  const auto rows_aligned = [&](int bytes) { return x.rows_aligned(bytes) && out.rows_aligned(bytes); };
  const bool has_channels_last = p.channel_stride == 1 && states.rows_aligned(16);
  const bool has_inputs_last = p.input_stride == 1 && p.channel_stride == kTaps - 1 &&
                               (reinterpret_cast<uintptr_t>(p.states) | p.slot_stride * sizeof(T)) % 16 == 0;
  const bool decodes_densely = !q_offsets && (p.has_dense_weights || (p.weight.is_wide && is_dense(weight))) &&
                               rows_aligned(16) && p.state_inputs == kTaps - 1 &&
                               (has_channels_last || has_inputs_last);
  const Divisor strips(ceil_div<int64_t>(x.size(1), kThreads * (decodes_densely ? kDecodedChannels : 4)));
  const int64_t tiles = q_offsets ? ceil_div(requests.tokens, kTileTokens) : 0;
  const int64_t blocks = (requests.count + tiles) * strips.value;
  const Launcher launcher(out);
  const auto decode = [&]<class Weight>(Weight) {
    if (has_channels_last) launcher.launch<decode_kernel<Weight, true>>(blocks, kThreads, p, strips);
    else launcher.launch<decode_kernel<Weight, false>>(blocks, kThreads, p, strips);
  };
  if (decodes_densely) p.has_dense_weights ? decode(T()) : decode(float());
  else if (rows_aligned(4 * sizeof(T))) launcher.launch<conv_kernel<Layout::kAligned>>(blocks, kThreads, p, strips);
  else launcher.launch<conv_kernel<Layout::kAny>>(blocks, kThreads, p, strips);
}

}  // namespace neve::recurrent::conv

NEVE_EXPORT(causal_conv, neve::recurrent::conv::causal_conv)

// A decoding step of the gated delta rule with its convolution, in one launch.
//
// Blocks    Each is one of by_tokens.cuh's, with 32 values of a head. Its first three warps first convolve its q, its
//           k and those values into shared memory.
// Clusters  The blocks of one key head all read the same inputs of q and k from the convolution's state. So they are a
//           cluster, whose first block writes that state once all have read it.
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>

#include "conv_channels.cuh"
#include "patches.cuh"

namespace neve::recurrent::by_tokens {

using Channels = conv::Channels<conv::Layout::kDense, kSide>;
static_assert(kKeyDim == 32 * kSide, "a warp convolves a head's q or k");
enum Warp { kOfQ, kOfK, kOfV };

// The thread's first channel, or the end of the row if it has none.
__device__ inline int first_channel(const Problem& p, const conv::Problem& c, Place place, int strip) {
  const int warp = threadIdx.x / 32, along = threadIdx.x % 32 * kSide, value = strip * kBlockValues + along;
  const int keys = (c.x.width - p.heads.value * p.v.width) / 2;
  if (warp < kOfV && along < p.k.width) return warp * keys + place.key_head * p.k.width + along;
  if (warp == kOfV && along < kBlockValues && value < p.v.width) return 2 * keys + place.head * p.v.width + value;
  return c.x.width;
}

template <class Element, bool kAdjacentKeys, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads, 5)
    conv_decode_kernel(const __grid_constant__ Problem p, const __grid_constant__ conv::Problem c, const Divisor strips,
                       bool prefetches) {
  alignas(16) __shared__ Run convolved[kThreads];
  const auto [item, strip] = strips.divide(blockIdx.x);
  const auto [index, head] = p.heads.divide(item);
  const Place place(p, head, strip);
  Patches<Element, kAdjacentKeys> patches(p, place);
  Channels channels(c, first_channel(p, c, place, strip));
  admit_next_kernel();
  // The previous kernel may still change the slot, which would only waste the prefetch.
  if (prefetches) {
    const int slot = p.requests.initial_slot(index);
    channels.prefetch_dense(slot);
    patches.prefetch(slot);
  }
  await_previous_kernel();
  if (prefetches) fence_acquire_gpu();

  const Request request = p.requests.of_one_token(index);
  const int slot = request.is_fresh ? -1 : request.initial_slot;
  // The state takes longest to arrive, so nothing may come before its loads.
  patches.read(slot);
  Run inputs[conv::kTaps];
  channels.load_dense_state<kChannelsLast>(slot, inputs);
  inputs[conv::kTaps - 1] = channels.load(index, true);
  Token token;
  token.load_gates(p, request, place, index);
  channels.load_weights();
  if (request.initial_slot < 0) return zero_rows(p, place, index, index + 1);
  convolved[threadIdx.x] = channels.convolved(inputs);
  __syncthreads();
  __cluster_barrier_arrive_relaxed();

  const auto row_of = [&](Warp warp) { return reinterpret_cast<const T*>(convolved + 32 * warp); };
  token.load_rows(p, place, row_of(kOfQ), row_of(kOfK), row_of(kOfV) + place.value % kBlockValues);
  patches.take(token, p.out.row(index, head));

  __cluster_barrier_wait();
  const bool is_first = strip == 0 && head == place.key_head * p.group.value;
  if (token.slot >= 0 && (threadIdx.x / 32 == kOfV || is_first))
    channels.store_dense_state<kChannelsLast>(token.slot, inputs + 1);
}

// k and v are views of qkv, which give their shapes.
void conv_delta_rule(Tensor qkv, Tensor k, Tensor v, Tensor conv_weight, Tensor conv_bias, Tensor g, Tensor beta,
                     Tensor a_log, Tensor dt_bias, Tensor slots, Tensor initial_slots, Tensor fresh,
                     Tensor conv_states_before, Tensor states_before, Tensor conv_states, Tensor states, Tensor out,
                     double scale, bool normalize, int64_t sm_count) {
  const Tensor none(nullptr);
  const Problem p{.q = Rows<const T, 2>(k),
                  .k = Rows<const T, 2>(k),
                  .v = Rows<const T, 2>(v),
                  .out = Rows<T, 2>(out),
                  .gates = {Numbers(g), Numbers(beta), Numbers(a_log), Numbers(dt_bias), Numbers(none)},
                  .requests = Requests(none, slots, initial_slots, fresh, v.size(0), states.size(0)),
                  .snapshots = {Indices(none), 0, Divisor(1)},
                  .states = States(states, false),
                  .heads = Divisor(v.size(1)),
                  .group = Divisor(v.size(1) / k.size(1)),
                  .scale = float(scale),
                  .normalizes = normalize};
  const conv::Problem c(qkv, qkv, conv_weight, conv_bias, p.requests, conv_states, true);
  const Divisor strips(ceil_div(p.v.width, kBlockValues));
  const int64_t blocks = int64_t{p.requests.count} * p.heads.value * strips.value;
  const unsigned cluster = p.group.value * strips.value;
  const Launcher launcher(out);
  dispatch_on(p.states.first, [&]<class Element, bool kAdjacentKeys>(Element, std::bool_constant<kAdjacentKeys>) {
    const auto with = [&]<bool kChannelsLast>(std::bool_constant<kChannelsLast>) {
      constexpr auto kKernel = conv_decode_kernel<Element, kAdjacentKeys, kChannelsLast>;
      if (cluster > 8) check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
      launcher.launch_clusters<kKernel, 0>(blocks, cluster, kThreads, p, c, strips, prefetch_pays(blocks, sm_count));
    };
    c.channel_stride == 1 ? with(std::true_type()) : with(std::false_type());
  });
}

}  // namespace neve::recurrent::by_tokens

NEVE_EXPORT(conv_delta_rule, neve::recurrent::by_tokens::conv_delta_rule)

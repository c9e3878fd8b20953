// The recurrence token by token, in float32: decoding, drafts and other short requests. It also zeroes the results of
// padding.
//
// Roofline  Memory: a state is read once, and written once for each token whose state is kept.
#pragma once

#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>

#include "patches.cuh"

namespace neve::recurrent::by_tokens {

enum class Start {
  kAfterPrevious,
  kWithPrefetch,
  // The previous kernel goes by chunks, has seen the inputs, and touches other requests. Only the last block
  // waits for it, so that it has ended when this kernel has.
  kBesideChunks
};

// The most that leave a lane the registers that it needs.
template <class Element, bool kPacked>
constexpr int blocks_on_an_sm() {
  if (kKeyDim > 128) return kPacked ? 2 : 3;
  return kChannelDecays || kPacked || sizeof(T) == 4 || sizeof(Element) == 2 ? 5 : 6;
}

// With `kPacked` there are offsets, and the blocks after the last request's zero the rows that no request owns.
template <class Element, bool kAdjacentKeys, bool kPacked>
__global__ void __launch_bounds__(kThreads, blocks_on_an_sm<Element, kPacked>())
    tokens_kernel(const __grid_constant__ Problem p, const Divisor strips, Start start) {
  const auto [item, strip] = strips.divide(blockIdx.x);
  const auto [index, head] = p.heads.divide(item);
  const Place place(p, head, strip);
  Patches<Element, kAdjacentKeys> patches(p, place);
  admit_next_kernel();
  // The previous kernel may still change the slot, which would only waste the prefetch.
  if (start == Start::kWithPrefetch && index < p.requests.count) patches.prefetch(p.requests.initial_slot(index));
  if (!kPacked || start != Start::kBesideChunks || blockIdx.x + 1 == gridDim.x) await_previous_kernel();
  if (start != Start::kAfterPrevious) fence_acquire_gpu();

  if (kPacked && index == p.requests.count) {
    zero_rows(p, place, 0, p.requests.offset(0));
    return zero_rows(p, place, p.requests.start_of(index), p.requests.tokens);
  }
  const Request request = kPacked ? p.requests[index] : p.requests.of_one_token(index);
  if (request.length() == 0) return;
  Token token;
  token.load(p, request, place, request.first);
  if (request.initial_slot < 0) return zero_rows(p, place, request.first, request.end);
  if (kPacked && request.length() > p.longest_by_tokens) return;

  patches.read(request.is_fresh ? -1 : request.initial_slot);
#pragma unroll 1
  for (int at = request.first;; token.load(p, request, place, at)) {
    patches.take(token, p.out.row(at, head));
    if (!kPacked) return;
    if (const int slot = p.snapshots.slot_after(index, ++at - request.first, p.requests.pool); slot >= 0)
      patches.write(slot);
    if (at == request.end) return;
  }
}

inline void launch(const Launcher& launcher, const Problem& p, int sm_count, bool follows_chunks) {
  const Divisor strips(ceil_div(p.v.width, kBlockValues));
  const int64_t blocks = (int64_t{p.requests.count} + bool(p.requests.offsets)) * p.heads.value * strips.value;
  const Start alone = prefetch_pays(blocks, sm_count) ? Start::kWithPrefetch : Start::kAfterPrevious;
  const Start start = follows_chunks ? Start::kBesideChunks : alone;
  dispatch_on(p.states.first, [&]<class Element, bool kAdjacentKeys>(Element, std::bool_constant<kAdjacentKeys>) {
    if (p.requests.offsets)
      launcher.launch<tokens_kernel<Element, kAdjacentKeys, true>>(blocks, kThreads, p, strips, start);
    else launcher.launch<tokens_kernel<Element, kAdjacentKeys, false>>(blocks, kThreads, p, strips, start);
  });
}

}  // namespace neve::recurrent::by_tokens

// The gated delta rule, with a decay for each head or each channel, and Mamba-2's scan. For each token and head:
//
//   S = exp(g) S;   S += k^T beta (v - k S);   out = q S
//
// The scan is the same without the correction k S: its C, B and x are q, k and v, and its time step is beta.
// Short requests go token by token (by_tokens.cuh). Longer ones go by chunks on the tensor cores (chunked/). There,
// with G the running sum of g in the chunk, and D[i][j] = exp(G[i] - G[j]) beta[j]:
//
//   L = K K^T * D below the diagonal          P = Q K^T * D up to the diagonal
//   T = (I + L)^-1          P' = P T          f = exp(G[last] - G) beta
//   R = V - exp(G) K S          out = exp(G) Q S + P' R          S = exp(G[last]) S + K^T (f T R)
//
// Roofline   Memory, for many requests: a chunk of 32 tokens takes 1,800 cycles to move and 1,500 to multiply. One
//            request is bound by the latency of the last line, whose three products depend on each other.
// Warps      The first two lines need no state, so producer warps load, score and solve up to eight chunks ahead.
//            Consumer warps hold the state in float32 registers, and do the last line.
// Precision  q and k are multiplied as they are given, and normalised in float32 factors. Where keys repeat, the terms
//            of the update cancel, so T and f T R each enter their product as a rounded part and the rest.
// Few heads  A long request is cut into parts. Each is summarised by running it from zeros and from the identity, the
//            summaries are joined (join.cuh), and then all parts run at once from their true states.
#include <neve/facts.h>

#include "by_tokens.cuh"
#if CHUNKED
#include "chunked/kernel.cuh"
#endif

namespace neve::recurrent {

// With `plan`, requests of more than `longest_by_tokens` go by chunks. With `summaries`, one is cut if it is
// `least_gain` times as long as an SM's share.
void recurrence(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor a_log, Tensor dt_bias, Tensor skip,
                Tensor q_offsets, Tensor slots, Tensor initial_slots, Tensor fresh, Tensor snapshot_slots,
                Tensor states_before, Tensor states, Tensor out, Tensor plan, Tensor summaries, double scale,
                bool normalize, double dt_min, double dt_max, bool exponentiated, int64_t snapshot_interval,
                int64_t longest_by_tokens, int64_t least_gain, int64_t sm_count) {
  const Problem p{
      Rows<const T, 2>(q),
      Rows<const T, 2>(k),
      Rows<const T, 2>(v),
      Rows<T, 2>(out),
      {Numbers(g), Numbers(beta), Numbers(a_log), Numbers(dt_bias), Numbers(skip), float(dt_min), float(dt_max),
       exponentiated},
      Requests(q_offsets, slots, initial_slots, fresh, v.size(0), states.size(0)),
      {Indices(snapshot_slots), snapshot_slots ? int(snapshot_slots.size(1)) : 0, Divisor(snapshot_interval)},
      States(states, !kCorrects),
      Divisor(v.size(1)),
      Divisor(v.size(1) / k.size(1)),
      float(scale),
      normalize,
      plan ? int(longest_by_tokens) : INT32_MAX};
  const Launcher launcher(out);
#if CHUNKED
  if (plan) {
    const int most_parts = summaries ? summaries.size(0) : 0;
    expect_at_least("the plan's row", plan.size(1) * sizeof(int), sizeof(chunked::Segment));
    const chunked::Work work{plan.data<chunked::Plan>(), summaries ? States(summaries, true) : States(), most_parts,
                             int(least_gain), int(sm_count)};
    chunked::launch(launcher, p, work, plan.size(0) - 1);
  }
#endif
  by_tokens::launch(launcher, p, sm_count, bool(plan));
}

}  // namespace neve::recurrent

NEVE_EXPORT(recurrence, neve::recurrent::recurrence)

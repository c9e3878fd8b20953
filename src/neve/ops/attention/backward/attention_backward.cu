// The gradients of dense and ragged attention, with P recomputed from the LSE:
//   P = exp(logits - LSE)   dP = dO V^T   dS = P (dP - delta)   dV = P^T dO   dK = scale dS^T Q   dQ = scale dS K
//
// Passes    A block keeps a tile of resident rows in shared memory and their gradients in registers, and streams the
//           other side's rows past it. Holding keys gives dK and dV, summed over a KV head's group; holding queries
//           gives dQ by the same code. No two blocks then write one value, so the bits never change.
//           With `query_sums`, the keys' pass adds to dQ as well: five products, not seven, in no fixed order.
//           Heads over 128 wide take a pass for dQ, and most also one each for dK and dV.
// Layouts   Those of the forward kernel. The gradients are contiguous.
// Roofline  With dQ, a step of 128 keys and 64 queries at width 128 keeps the tensor cores busy for 2,560 cycles,
//           and shared memory for about 2,750: three of the products have both operands there and are 64 wide.
//           The additions to dQ go through the same pipe, which is busy for 84% of the time.
#include <neve/facts.h>
#include <neve/launch.cuh>
#include <neve/tensor_map.cuh>

#include "head_sums.cuh"
#include "prepare.cuh"
#if NEVE_WGMMA
#include "consumer_wgmma.cuh"
#else
#include "consumer_mma.cuh"
#endif

namespace neve::backward {

constexpr bool kMayAddToQueries = tier::kWgmma && kNarrow;

inline Source describe(Tensor tensor, int box_rows) {
  Source source{{}, Rows<const Element, 3>(tensor)};
  const int rank = tensor.rank();
  const auto [batch_stride, row_stride, head_stride] = source.rows.strides;
  if (tier::kWgmma) {
    const int64_t batch = rank == 4 ? tensor.size(0) : 1;
    source.map = slab_map(tensor.data(), {source.rows.width, tensor.size(rank - 3), tensor.size(rank - 2), batch},
                          {row_stride, head_stride, batch_stride}, box_rows);
  }
  return source;
}

struct Side {
  Operands<Tensor> inputs, gradients;
};

template <int kGradients>
void launch_pass(const Launcher& launcher, Problem p, const Side& queries, const Side& keys) {
  using ThisPass = Pass<kGradients>;
  const Side &resident = ThisPass::kHoldsKeys ? keys : queries, &streamed = ThisPass::kHoldsKeys ? queries : keys;
  p.resident = {describe(resident.inputs.qk, kResidentRows), describe(resident.inputs.value, kResidentRows)};
  p.streamed = {describe(streamed.inputs.qk, ThisPass::kRows), describe(streamed.inputs.value, ThisPass::kRows)};
  p.gradients = {Rows<Element, 3>(resident.gradients.qk), Rows<Element, 3>(resident.gradients.value)};
  const int rank = resident.gradients.qk.rank();
  p.block_heads = resident.gradients.qk.size(rank - 2);
  const int64_t blocks = blocks_for(resident.gradients.qk.size(rank - 3), p.paired);
  const int64_t of_head = p.layout == Layout::kDense ? blocks * p.requests : blocks + p.requests;
  launcher.launch<pass_kernel<ThisPass>, sizeof(Shared<ThisPass>)>(of_head * p.block_heads, kThreads, p);
}

inline void launch_passes(const Launcher& launcher, Problem p, const Side& queries, const Side& keys) {
#if NEVE_WGMMA && QK_DIM <= 128
  if (p.query_sums) {
    launch_pass<kDq | kDk | kDv>(launcher, p, queries, keys);
    p.gradients.qk = Rows<Element, 3>(queries.gradients.qk);
    const int64_t parts = p.q_heads.value * (kQkDim / kSlabColumns);
    return launcher.launch<round_query_sums>(parts * ceil_div(p.all_tokens, kRoundingThreads / 4), kRoundingThreads, p);
  }
#endif
  launch_pass<kSumsKeysAndValues ? kDk | kDv : kDk>(launcher, p, queries, keys);
  if constexpr (!kSumsKeysAndValues) launch_pass<kDv>(launcher, p, queries, keys);
  launch_pass<kDq>(launcher, p, queries, keys);
}

// q is not empty. `dk_parts` and `dv_parts` are given if several blocks share a KV head, and have a head for each.
// `softmax_stats` are the forward kernel's, and are given under an additive mask.
void attention_backward(Tensor q, Tensor k, Tensor v, Tensor kv_lens, Tensor q_offsets, Tensor kv_offsets, Tensor mask,
                        Tensor alibi_slopes, Tensor out, Tensor lse, Tensor d_out, Tensor d_lse, Tensor softmax_stats,
                        Tensor dq, Tensor dk, Tensor dv, Tensor dk_parts, Tensor dv_parts, Tensor stats, Tensor placed,
                        Tensor query_sums, Tensor segment_sums, double scale, double softcap, int64_t window_left,
                        int64_t window_right, bool paired, int64_t sm_count) {
  const Tensor none(nullptr);
  Problem p{Batch({q, k, none, kv_lens, q_offsets, kv_offsets, none, none, none, lse, scale, softcap, 1, 1, window_left,
                   window_right, false})};
  p.mask = Mask(mask, none);
  p.alibi_slopes = FloatTable(alibi_slopes, 0);
  p.stats = stats.data<RowStats>();
  p.placed = placed.data<PlacedRequest>();
  p.query_sums = query_sums.data<float>();
  p.segment_sums = segment_sums.data<float>();
  p.all_tokens = lse.elements() / p.q_heads.value;
  p.paired = paired;
  p.logit_scale = scale;
  const bool ragged = p.layout == Layout::kRagged;
  if (ragged) expect_at_least("the size of placed", placed.elements(), (p.requests + 1) * sizeof(PlacedRequest));
  expect_at_least("the size of stats", stats.elements() * sizeof(float), lse.elements() * sizeof(RowStats));
  if (query_sums && !kMayAddToQueries) fail("RuntimeError", "a fault in neve: head dim %d takes no query_sums", kQkDim);

  const Side queries{{q, d_out}, {dq, dq}}, keys{{k, v}, {dk_parts ? dk_parts : dk, dv_parts ? dv_parts : dv}};
  Preparation given{Rows<const Element, 3>(out), Rows<const Element, 3>(d_out), d_lse.data<float>(),
                    softmax_stats.data<Mass>()};
  if (query_sums || ragged || !k) given.zeroed[0] = Zeroed(query_sums ? query_sums : dq);
  if (ragged) {
    given.zeroed[1] = Zeroed(keys.gradients.qk);
    given.zeroed[2] = Zeroed(keys.gradients.value);
  }
  const Launcher launcher(q);
  const int64_t row_blocks = ceil_div<int64_t>(lse.elements(), kPrepareThreads / kRowLanes);
  launcher.launch<prepare_kernel>(std::clamp(row_blocks, sm_count, int64_t{1} << 20), kPrepareThreads, p, given);
  if (k) launch_passes(launcher, p, queries, keys);
  if (!dk_parts) return;
  for (const HeadSums& sums : {HeadSums(dk_parts, dk), HeadSums(dv_parts, dv)}) {
    launcher.launch<sum_heads>(ceil_div<int64_t>(sums.vectors, kSummingThreads), kSummingThreads, sums);
  }
}

void list_facts(Facts& facts) {
  facts.add_line({{"tile_rows", kResidentRows},
                  {"most_chained_rows", kMostChainedTerms<Element>},
                  {"row_stats_words", sizeof(RowStats) / 4},
                  {"placed_request_bytes", sizeof(PlacedRequest)},
                  {"tokens_together", kTokensTogether},
                  {"adds_to_queries", kMayAddToQueries}});
}

}  // namespace neve::backward

NEVE_EXPORT(attention_backward, neve::backward::attention_backward)
NEVE_EXPORT_FACTS(neve::backward::list_facts)

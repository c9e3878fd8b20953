// Attention for many queries: out = softmax(cap(scale q K^T) + bias + mask) V, over dense, ragged (varlen) or paged
// keys.
//
// Layouts   q and out are [requests, tokens, heads, width], or packed without the first axis; batch.cuh has the keys'.
//           A row is a token and a head of a GQA group, so the group's heads read their keys once.
// Roofline  A step of 128 rows and 128 keys at width 128 keeps an SM's tensor cores busy for 2,048 cycles, and its
//           exponentials take 1,024 on other units. The aim is that the tensor cores never wait: not for the
//           softmax, not for a load, and not between items. With few rows, memory bounds it instead.
// Schedule  A persistent grid. A small kernel in front orders the items from the lengths (work_list.cuh),
//           and cuts long ones into pieces, which the grid merges at its end (merge.cuh).
// Warps     Four producers fill separate rings of keys and of values (producer.cuh). Consumers hold 16 rows
//           each, and multiply with wgmma (consumer_wgmma.cuh) or mma.sync (consumer_mma.cuh).
// Formats   The tiles are in 16 bits. With CONVERTS, FP8 and FP4 are widened in place, or RoPE applied (converter.cuh).
// Sparse    With `indices` an item is one token's heads, and its keys are gathered from that token's list.
//           With a block mask an item takes only the steps that a kernel in front has listed (step_list.cuh).
// Options   EXTRAS admits the rare ones. Each is a branch, in the producers or outside a plain step (logits.cuh).
#define PRODUCTS_IN_8_BITS 0

#if NEVE_WGMMA && V_DIM >= 256 && QK_DIM > V_DIM
#include "consumer_latent.cuh"
#elif NEVE_WGMMA
#include "consumer_wgmma.cuh"
#else
#include "consumer_mma.cuh"
#endif

#include "kernel.cuh"
#if EXTRAS == 2
#include "step_list.cuh"
#endif

namespace neve::prefill {

// `softmax_stats` takes each row's maximum and sum apart, which the backward pass needs under an additive mask.
void prefill_attention(Tensor q, Tensor k, Tensor v, Tensor page_table, Tensor kv_lens, Tensor q_offsets,
                       Tensor page_offsets, Tensor indices, Tensor sinks, Tensor k_scales, Tensor v_scales, Tensor mask,
                       Tensor mask_offsets, Tensor alibi_slopes, Tensor q_tail, Tensor k_tail, Tensor k_block_scales,
                       Tensor v_block_scales, Tensor block_mask, Tensor out, Tensor lse, Tensor work_list,
                       Tensor partials, Tensor softmax_stats, Tensor step_lists, double scale, double softcap,
                       double k_scale, double v_scale, int64_t window_left, int64_t window_right, bool batch_invariant,
                       double rope_theta, double rope_scale, int64_t fewest_queries, int64_t fewest_keys,
                       int64_t block_size, int64_t blocks) {
  const Launcher launcher(out);
  Problem p{Batch({q, k, page_table, kv_lens, q_offsets, page_offsets, sinks, k_scales, v_scales, lse, scale, softcap,
                   k_scale, v_scale, window_left, window_right, batch_invariant})};
  require(kExtras || !(softcap || alibi_slopes || mask || indices), "this variant of the kernel has no extras");
  p.mask = Mask(mask, mask_offsets);
  p.alibi_slopes = FloatTable(alibi_slopes, 0);
  p.masses = softmax_stats.data<Mass>();
  p.fewest_queries = fewest_queries;
  p.fewest_keys = fewest_keys;
  p.rotates = rope_theta != 0;
  p.rope_theta = rope_theta;
  p.rope_scale = rope_scale;
  describe_operands(p, {q, q_tail, k, k_tail, v, indices, out});
  if (p.format == Format::kNvfp4) {
    p.k.block_scales = Rows<const float8_e4m3fn, 3>(k_block_scales);
    p.v.block_scales = Rows<const float8_e4m3fn, 3>(v_block_scales);
  }
#if EXTRAS == 2
  list_steps(launcher, p, block_mask, block_size, step_lists);
#endif
  launch_attention(launcher, p, work_list, partials, blocks);
}

}  // namespace neve::prefill

NEVE_EXPORT(prefill_attention, neve::prefill::prefill_attention)
NEVE_EXPORT_FACTS(neve::prefill::list_facts)

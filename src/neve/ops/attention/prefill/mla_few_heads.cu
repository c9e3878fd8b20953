// MLA on Hopper where a token has at most 16 heads and shares its keys with no other: decoding and sparse attention
// under tensor parallelism. Layouts, schedule and loads are those of prefill_attention.cu.
//
// Roofline  wgmma has 64 rows, so 16 heads would keep the tensor cores busy for 2,200 cycles a step, as 64 do. With the
//           keys as those rows, a step is bound by reading them: twice from shared memory, and once from L2 or memory.
// Warps     One warpgroup of consumers (consumer_few_heads.cuh).
#define FEW_HEADS 1
#define PRODUCTS_IN_8_BITS 0
#define QK_DIM 576
#define V_DIM 512
#define EXTRAS 1

#include "consumer_few_heads.cuh"
#include "kernel.cuh"

namespace neve::prefill {

void mla_few_heads(Tensor q, Tensor k, Tensor v, Tensor page_table, Tensor kv_lens, Tensor q_offsets,
                   Tensor page_offsets, Tensor indices, Tensor sinks, Tensor k_scales, Tensor v_scales, Tensor mask,
                   Tensor mask_offsets, Tensor alibi_slopes, Tensor q_tail, Tensor k_tail, Tensor out, Tensor lse,
                   Tensor work_list, Tensor partials, double scale, double softcap, double k_scale, double v_scale,
                   int64_t window_left, int64_t window_right, bool batch_invariant, int64_t blocks) {
  Problem p{Batch({q, k, page_table, kv_lens, q_offsets, page_offsets, sinks, k_scales, v_scales, lse, scale, softcap,
                   k_scale, v_scale, window_left, window_right, batch_invariant})};
  p.mask = Mask(mask, mask_offsets);
  p.alibi_slopes = FloatTable(alibi_slopes, 0);
  p.fewest_queries = 1;
  p.fewest_keys = INT32_MAX;
  describe_operands(p, {q, q_tail, k, k_tail, v, indices, out});
  launch_attention(Launcher(out), p, work_list, partials, blocks);
}

}  // namespace neve::prefill

NEVE_EXPORT(mla_few_heads, neve::prefill::mla_few_heads)
NEVE_EXPORT_FACTS(neve::prefill::list_facts)

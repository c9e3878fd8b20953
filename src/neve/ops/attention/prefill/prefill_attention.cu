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
// Warps     Four producers fill separate rings of keys and of values (loads.cuh). Consumers hold 16 rows
//           each, and multiply with wgmma (consumer_wgmma.cuh) or mma.sync (consumer_mma.cuh).
// Options   All are run-time branches, in the producers or outside a plain step (logits.cuh).
#include <neve/facts.h>
#include <neve/launch.cuh>
#include <neve/tensor_map.cuh>
#include <numeric>

#include "loads.cuh"
#include "merge.cuh"
#include "prefetch.cuh"
#include "work_list.cuh"
#if NEVE_WGMMA && QK_DIM == 576
#include "consumer_latent.cuh"
#elif NEVE_WGMMA
#include "consumer_wgmma.cuh"
#else
#include "consumer_mma.cuh"
#endif

namespace neve::prefill {

constexpr int kThreads = (kConsumers + kProducers) * 32;

__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(shared_memory))));
  const uint32_t warp = uniform(threadIdx.x / 32);
  shared.query_barriers.init(kProducers, kValuesInKeys ? kRowWarps : kConsumers);
  shared.key_barriers.init(kProducers, kConsumers);
  if (kValuesInKeys) shared.value_barriers.init(kRowWarps, kRowWarps);
  else shared.value_barriers.init(kProducers, kConsumers);
  shared.item_barriers.init(1, kConsumers + kProducers);
  if (threadIdx.x == 0) shared.last_slot = kNoSlot;
  if constexpr (tier::kTma) {
    if (threadIdx.x == 0 && p.box_rows) {
      prefetch_tensormap(p.k.map);
      prefetch_tensormap((kLatent ? p.k_tail : p.v).map);
    }
    fence_proxy_async();
  }
  if constexpr (kValuesInKeys) prefetch_first_steps(p);
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();
  if constexpr (kValuesInKeys) fence_acquire_gpu();

  if (warp < kConsumers) {
    consume(p, shared, WarpTile{warp});
    merge_pieces(p, shared.last_slot, warp);
    if (p.q_offsets && p.fewest_queries == 1) zero_unowned_rows(p, p.out.inner(), p.work_list->owned, kConsumers);
  } else {
    setmaxnreg_dec<kProducerRegisters>();
    produce(p, shared, warp - kConsumers);
  }
}

inline Format format_of(Tensor cache) {
  if (cache.dtype().bits == 16) return Format::kPlain;
  if (cache.dtype().code == kDLFloat8_e4m3fn) return Format::kE4m3;
  return cache.dtype().code == kDLFloat8_e5m2 ? Format::kE5m2 : Format::kNvfp4;
}

// The most rows that one box can hold: it must stay within a page, and within a producer's keys.
inline int box_rows_of(const Problem& p, Tensor k) {
  if (!tier::kTma || !k || p.format != Format::kPlain || p.rotates) return 0;
  int rows = std::gcd(kProducerKeys, kKeys);
  if (p.layout == Layout::kPaged) rows = std::gcd(rows, p.page_size.value);
  if (p.layout == Layout::kPaged && p.window_left < kMaxKeys) rows = std::gcd(rows, kWindowAlignment);
  return rows >= 8 ? rows : 0;
}

inline Cache describe_cache(const Problem& p, Tensor tensor, Tensor block_scales) {
  Cache cache{{}, Rows<const char, 3>(tensor)};
  const auto [page_stride, row_stride, head_stride] = cache.rows.strides;
  if (p.box_rows) {
    cache.map = slab_map(tensor.data(), {cache.rows.width, tensor.size(tensor.rank() - 3), p.kv_heads, p.pages},
                         {row_stride, head_stride, page_stride}, p.box_rows);
  }
  for (int64_t& stride : cache.rows.strides) stride *= tensor.dtype().bits / 8;
  if (p.format == Format::kNvfp4) {
    cache.rows.width *= 2;
    cache.block_scales = Rows<const float8_e4m3fn, 3>(block_scales);
  }
  const int chunk_bytes = p.format == Format::kNvfp4 ? 4 : tensor.dtype().bits;
  require(!tensor || tensor.rows_aligned(chunk_bytes),
          "keys and values: every row must start on a multiple of 8 elements");
  return cache;
}

// A warp's rows are one box if they are whole groups of heads, or a part of one group.
inline void describe_output(Problem& p) {
  const int heads = std::min(p.group.value, kWarpRows), requests = p.layout == Layout::kDense ? p.requests : 1;
  p.rows_fill_boxes = std::max(p.group.value, kWarpRows) % heads == 0;
  if (!p.rows_fill_boxes) return;
  const auto [request_stride, token_stride, head_stride] = p.out.strides;
  p.out_map = slab_map(p.out.data, {p.out.width, p.q_heads.value, p.tokens, requests},
                       {head_stride, token_stride, request_stride}, heads, kSlabColumns, kWarpRows / heads);
}

// `softmax_stats` takes each row's maximum and sum apart, which the backward pass needs under an additive mask.
void prefill_attention(Tensor q, Tensor k, Tensor v, Tensor page_table, Tensor kv_lens, Tensor q_offsets,
                       Tensor page_offsets, Tensor sinks, Tensor k_scales, Tensor v_scales, Tensor mask,
                       Tensor mask_offsets, Tensor alibi_slopes, Tensor q_tail, Tensor k_tail, Tensor k_block_scales,
                       Tensor v_block_scales, Tensor out, Tensor lse, Tensor work_list, Tensor partials,
                       Tensor softmax_stats, double scale, double softcap, double k_scale, double v_scale,
                       int64_t window_left, int64_t window_right, bool batch_invariant, double rope_theta,
                       double rope_scale, int64_t fewest_queries, int64_t blocks) {
  const Launcher launcher(q);
  Problem p{Batch({q, k, page_table, kv_lens, q_offsets, page_offsets, sinks, k_scales, v_scales, lse, scale, softcap,
                   k_scale, v_scale, window_left, window_right, batch_invariant})};
  p.q = Rows<const Element, 3>(q);
  p.mask = Mask(mask, mask_offsets);
  p.alibi_slopes = PerHead(alibi_slopes, 0);
  p.out = Rows<Element, 3>(out);
  if (kHasStoreBuffer && out) describe_output(p);
  p.masses = softmax_stats ? softmax_stats.data<Mass>() : nullptr;
  p.work_list = work_list.data<WorkList>();
  p.slots = partials.data<Slot>();
  p.slot_count = partials.elements() / sizeof(Slot);
  p.blocks = blocks;
  p.log_bands_per_request = log_bands_of(p);
  p.bands = p.requests << p.log_bands_per_request;
  p.fewest_queries = fewest_queries;
  p.format = format_of(k);
  p.rotates = rope_theta != 0;
  p.rope_theta = rope_theta;
  p.rope_scale = rope_scale;
  p.box_rows = box_rows_of(p, k);
  p.k = describe_cache(p, k, k_block_scales);
  p.v = describe_cache(p, v, v_block_scales);
  if (kLatent) {
    p.q_tail = Rows<const Element, 3>(q_tail);
    p.k_tail = describe_cache(p, k_tail, Tensor(nullptr));
  }
  expect_at_least("the size of the work list", work_list.elements(), sizeof(WorkList) + p.bands * sizeof(Band));

  launcher.launch<work_list_kernel>(1, kListThreads, p);
  launcher.launch<attention_kernel, sizeof(Shared)>(blocks, kThreads, p);
}

void list_facts(Facts& facts) {
  facts.add_line({{"list_bytes", sizeof(WorkList)},
                  {"band_bytes", sizeof(Band)},
                  {"most_bands_of_few_requests", kMostBands},
                  {"slot_bytes", sizeof(Slot)}});
}

}  // namespace neve::prefill

NEVE_EXPORT(prefill_attention, neve::prefill::prefill_attention)
NEVE_EXPORT_FACTS(neve::prefill::list_facts)

// Dense attention without a causal mask, with Q K^T in INT8 and P V in e4m3, on Hopper. The recipe follows
// SageAttention 2 (Zhang et al., 2024), with a balance of columns between queries and keys as in SmoothQuant.
//
// Layouts   q, k, v and out are [requests, tokens, heads, width], at most 128 wide.
// Roofline  A step of 128 queries and 128 keys keeps the tensor cores busy for 1,060 cycles, and its exponentials take
//           1,024. Rounding is bound by memory: it reads each input once, and writes half as much.
// Kernels   smoothing.cuh samples each head, rounding.cuh writes tiles of codes, producer.cuh loads them, and
//           kernel.cuh attends to them.
#include <neve/facts.h>
#include <neve/launch.cuh>
#include <utility>

#include "kernel.cuh"
#include "rounding.cuh"

namespace neve::dense_8_bit {

// No tensor is empty, and `block_size` is a multiple of a tile.
void dense_attention_8_bit(Tensor q, Tensor k, Tensor v, Tensor block_mask, Tensor out, Tensor lse, Tensor scratch,
                           double scale, int64_t block_size, int64_t sm_count) {
  Problem p{Rows<const Element, 3>(q), Rows<const Element, 3>(k), Rows<const Element, 3>(v),
            Rows<Element, 3>(out),     lse.data<float>(),         BlockMask(block_mask, block_size)};
  p.requests = q.size(0);
  p.queries = q.size(1);
  p.keys = k.size(1);
  p.heads = Divisor(q.size(2));
  p.kv_heads = Divisor(k.size(2));
  p.group = Divisor(q.size(2) / k.size(2));
  p.query_tiles = Divisor(ceil_div(p.queries, kTile));
  p.key_tiles = Divisor(ceil_div(p.keys, kTile));
  p.logit_scale = scale * kLog2E;

  const int64_t query_tiles = p.all_query_tiles(), key_tiles = p.all_key_tiles();
  const int64_t all_kv_heads = p.requests * p.kv_heads.value;
  char* unused = scratch.data<char>();
  const auto take = [&]<class T>(T*& part, int64_t bytes) {
    part = reinterpret_cast<T*>(std::exchange(unused, unused + bytes));
  };
  take(p.q_codes, query_tiles * sizeof(Codes));
  take(p.k_codes, key_tiles * sizeof(Codes));
  take(p.v_codes, key_tiles * sizeof(TransposedCodes));
  take(p.q_scales, query_tiles * sizeof(QueryScales));
  take(p.smoothing, all_kv_heads * sizeof(Smoothing));
  take(p.key_scales, key_tiles * sizeof(KeyScales));
  // Under a block mask the items differ in length, and small ones even out the end.
  const bool cuts = !block_mask && query_tiles > sm_count && query_tiles % sm_count;
  const int cut_items = cuts ? sm_count + query_tiles % sm_count : 0, cut_steps = cut_items * p.key_tiles.value;
  Schedule& schedule = p.schedule;
  schedule.whole_items = query_tiles - cut_items;
  schedule.shares = cuts ? sm_count : 0;
  schedule.share_steps = cut_steps / sm_count;
  schedule.longer_shares = cut_steps % sm_count;
  take(schedule.handovers, schedule.shares * sizeof(Handover));
  take(schedule.handed_over, schedule.shares * sizeof(int));
  take(schedule.next_ticket, sizeof(int));
  expect_at_least("the size of the scratch", scratch.elements(), unused - scratch.data<char>());

  const Launcher launcher(out);
  launcher.launch<smoothing_kernel>(all_kv_heads, kSmoothingThreads, p);
  launcher.launch<rounding_kernel>(query_tiles + 2 * key_tiles, kRoundingThreads, p);
  launcher.launch<attention_kernel, sizeof(Shared)>(std::min(query_tiles, sm_count), kThreads, p);
}

void list_facts(Facts& facts) {
  facts.add_line({{"query_tile_bytes", sizeof(Codes) + sizeof(QueryScales)},
                  {"key_tile_bytes", sizeof(Codes) + sizeof(TransposedCodes) + sizeof(KeyScales)},
                  {"kv_head_bytes", sizeof(Smoothing)},
                  {"sm_bytes", sizeof(Handover) + 2 * sizeof(int)}});
}

}  // namespace neve::dense_8_bit

NEVE_EXPORT(dense_attention_8_bit, neve::dense_8_bit::dense_attention_8_bit)
NEVE_EXPORT_FACTS(neve::dense_8_bit::list_facts)

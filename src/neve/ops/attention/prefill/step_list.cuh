// Under a block mask, lists for each tile of rows the steps in which some row sees some key. The others are skipped.
#pragma once

#include "schedule.cuh"

namespace neve::prefill {

constexpr int kStepListThreads = 128;

// A warp for each tile of each KV head of each request, and a lane for each step.
__global__ void __launch_bounds__(kStepListThreads, 1) list_steps_kernel(const __grid_constant__ Problem p) {
  const int list = blockIdx.x * (kStepListThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row_tile = list % p.skipping.row_tiles, all_heads = list / p.skipping.row_tiles;
  const int kv_head = all_heads % p.kv_heads;
  const Request r{all_heads / p.kv_heads, 0, p.tokens, p.table_keys, 0};
  const BlockMask& mask = p.skipping.mask;
  admit_next_kernel();
  await_previous_kernel();
  if (r.index >= p.requests) return;

  const int first_query = p.group.divide(row_tile * kRows).quotient;
  const int last_query = p.group.divide(min((row_tile + 1) * kRows, r.queries * p.group.value) - 1).quotient;
  const int end_key = r.end_key(p, last_query);
  int* entries = p.skipping.list(p, r.index, kv_head, row_tile);
  int count = 0;
  for (int first = r.first_key(p, first_query) / kKeys * kKeys; first < end_key; first += 32 * kKeys) {
    const int key = first + lane * kKeys,
              end_block = key < end_key ? mask.block_of(min(key + kKeys, r.keys) - 1) + 1 : 0;
    bool shows_some = false, shows_all = true;
    for (int head = kv_head * p.group.value; head < (kv_head + 1) * p.group.value; ++head) {
      for (int query_block = mask.block_of(first_query); query_block <= mask.block_of(last_query); ++query_block) {
        for (int key_block = mask.block_of(key); key_block < end_block; ++key_block) {
          const bool shown = mask.shows(r.index, head, query_block, key_block);
          shows_some |= shown;
          shows_all &= shown;
        }
      }
    }
    const uint32_t listed = __ballot_sync(kAllLanes, shows_some);
    if (shows_some) entries[1 + count + __popc(listed & ((1u << lane) - 1))] = ListedStep::of(key, !shows_all).bits;
    count += __popc(listed);
  }
  if (lane > 0) return;
  // Even no keys take a step, after which the zeros are written.
  if (count == 0) entries[1] = ListedStep::of(ceil_div(r.keys, kKeys) * kKeys, false).bits;
  entries[0] = max(count, 1);
}

inline void list_steps(const Launcher& launcher, Problem& p, Tensor block_mask, int64_t block_size, Tensor lists) {
  p.skipping = {BlockMask(block_mask, block_size), lists.data<int>(), ceil_div(p.tokens * p.group.value, kRows),
                ceil_div(p.table_keys, kKeys) + 2};
  const int64_t count = int64_t{p.requests} * p.kv_heads * p.skipping.row_tiles;
  expect_at_least("the size of the lists of steps", lists.elements(), count * p.skipping.list_words);
  launcher.launch<list_steps_kernel>(ceil_div<int64_t>(count, kStepListThreads / 32), kStepListThreads, p);
}

}  // namespace neve::prefill

// Attention over a paged 16-bit cache for very few requests of one query each, in one short kernel. It is part
// of the module of decode/, so that no batch needs a compile of its own.
//
// Roofline  Latency: a request of 1,024 keys is read in 1.3 us, and decode/ spends seven more on balancing the batch
//           and on merging in a second kernel.
// Blocks    A request's KV head has a cluster, whose blocks share out its keys. Block h finishes head h of the group.
// Steps     Keys are the tensor cores' rows, and the group's heads their columns. Of a step, each warp scores 16 keys,
//           and then weighs 16 columns of all the values. So warps merge nothing.
// Overlap   The first keys are looked up and prefetched while the previous kernel runs. Their loads start as it ends,
//           and are repeated if it has changed the length or the pages.
#pragma once

#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>

#include "step.cuh"

namespace neve::clustered {

// It is a template so that only the variants that launch it compile it.
template <class>
__global__ void __maxnreg__(kRegisters) attention_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const auto [index, head] = p.clusters.divide(blockIdx.x / kBlocks);
  if (threadIdx.x == 0) {
    mbarrier_init(shared.barrier, 1);
    mbarrier_arrive_expect_tx(shared.barrier, sizeof(shared.outputs) + sizeof(shared.masses));
    fence_mbarrier_init();
  }
  Share share(p, index);
  OwnKeys keys(p, index, share, share.first);
  Sources k_sources(p, p.k_cache, keys, head), v_sources(p, p.v_cache, keys, head);
  k_sources.prefetch();
  v_sources.prefetch();
  cluster_sync();

  Attention attention(p, shared);
  await_previous_kernel();
  admit_next_kernel();
  fence_acquire_gpu();
  attention.request_queries(index, head);
#pragma unroll 1
  for (;;) {
    k_sources.request(shared, 0);
    const OwnKeys keys_now(p, index, share, share.first);
    v_sources.request(shared, 1);
    const Share share_now(p, index);
    if (__all_sync(kAllLanes, share_now == share && keys_now == keys)) break;
    cp_async_wait_all();
    share = share_now;
    keys = OwnKeys(p, index, share, share.first);
    k_sources = Sources(p, p.k_cache, keys, head);
    v_sources = Sources(p, p.v_cache, keys, head);
  }

  const float scale = p.scale * p.k_scale[head];
  const auto later = [](int tile, int by) { return (tile + by) % kTiles; };
#pragma unroll 1
  for (int next = share.first + kStepKeys, tile = 0;; next += kStepKeys, tile = later(tile, 2)) {
    const uint32_t present = keys.of_warp(p);
    if (next < share.end) keys = OwnKeys(p, index, share, next);
    float logits[4];
    cp_async_wait_group<1>();
    __syncthreads();
    if (next < share.end) Sources(p, p.k_cache, keys, head).request(shared, later(tile, 2));
    else cp_async_commit_group();
    attention.score(logits, tile, present, scale);
    __syncthreads();
    if (next < share.end) Sources(p, p.v_cache, keys, head).request(shared, tile);
    else cp_async_commit_group();
    attention.weigh(logits);
    cp_async_wait_group<2>();
    __syncthreads();
    attention.add_values(later(tile, 1));
    if (next >= share.end) break;
  }
  attention.send();
  if (blockIdx.x % kBlocks < p.group.value && threadIdx.x < kHeadDim)
    finish_head(p, shared, index, head * p.group.value + blockIdx.x % kBlocks);
}

template <class Cached>
void launch(const Batch& batch, Tensor q, Tensor k_cache, Tensor v_cache, Tensor out) {
  if constexpr (tier::kClusters && tier::kLargeShared && std::is_same_v<Cached, T> && kHeadDim <= 128) {
    require(!batch.q_offsets && batch.group.value <= kBlocks, "a cluster takes one query of at most 8 heads");
    require(q.rows_aligned(16), "q: every row must start on a multiple of 8 elements");
    const Problem p{batch,          Rows<const T, 2>(q), Cache(k_cache),
                    Cache(v_cache), Rows<T, 2>(out),     Divisor(batch.kv_heads)};
    Launcher(q).launch_within<attention_kernel<Cached>, sizeof(Shared)>(p.requests * p.kv_heads * kBlocks, kBlocks,
                                                                        32 * kWarps, sizeof(Shared), p);
  } else {
    fail("RuntimeError", "this variant has no cluster kernel");
  }
}

}  // namespace neve::clustered

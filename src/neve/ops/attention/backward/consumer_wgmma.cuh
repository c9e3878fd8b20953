// A pass on Hopper. Each stage has a producer warp of its own, as has the resident tile, so a gather holds up no other.
// Two warpgroups consume, and one's exponentials run under the other's products.
#pragma once

#include <neve/ptx/grid.cuh>
#include <neve/ptx/registers.cuh>

#include "loads.cuh"
#include "query_sums.cuh"
#include "scores.cuh"

namespace neve::backward {

constexpr int kProducers = 4, kThreads = (kConsumers + kProducers) * 32;

template <class Pass>
struct Shared {
  struct Nothing {};
  using Exchange = std::conditional_t<Pass::kAddsToQueries, QueryExchange<Pass::kRows>, Nothing>;
  static constexpr int kFree = (226 << 10) - sizeof(Tiles<kResidentRows>) - sizeof(Exchange);
  static constexpr int kStages =
      std::min<int>(kFree / (sizeof(Tiles<Pass::kRows>) + sizeof(StepStats<Pass::kRows>)), kProducers - 1);

  Tiles<kResidentRows> resident;
  Tiles<Pass::kRows> streamed[kStages];
  Exchange exchange;
  alignas(16) StepStats<Pass::kRows> stats[kStages];
  RingBarriers<1> resident_barriers;
  RingBarriers<kStages> streamed_barriers;
  RingBarriers<2> exchange_barriers;
};

template <class Pass>
__device__ inline void produce(const Problem& p, const Share<Pass>& share, Shared<Pass>& shared, int producer) {
  Ring resident(shared.resident_barriers);
  Ring ring(shared.streamed_barriers);
#pragma unroll 1
  for (int number = 0; number < share.items(p); ++number) {
    const Item item = share.item(p, number);
    if (producer == kProducers - 1) {
      if (item.steps == 0) continue;
      resident.await_empty();
      resident.commit_bytes(resident_rows(p, share, item).load(shared.resident, resident.full_barrier()));
      continue;
    }
    Step step = item.first;
#pragma unroll 1
    for (int left = item.steps; left > 0; --left, item.advance(p, step)) {
      if (ring.stage() != producer) {
        ring.advance();
        continue;
      }
      const auto rows = streamed_rows(p, share, step);
      ring.await_empty();
      const int bytes = rows.load(shared.streamed[producer], ring.full_barrier());
      if constexpr (Pass::kHoldsKeys) {
        rows.gather_stats(shared.stats[producer], threadIdx.x % 32, 32);
        cp_async_mbarrier_arrive(ring.full_barrier());
      }
      ring.commit_bytes(bytes);
    }
  }
  cp_async_wait_all();
}

// scores = resident streamed^T, as one batch.
template <int kFragments, int kRows, int kColumns>
__device__ inline void start_scores(float (&scores)[kFragments][4],
                                    const SwizzledTile<kResidentRows, kColumns>& resident, int warp,
                                    const SwizzledTile<kRows, kColumns>& streamed) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    wgmma<Element>(scores, resident.rows_from(warp / 4 * 64, column), streamed.rows_from(0, column), column > 0);
  }
  wgmma_commit();
}

template <int kFragments, int kSteps, class Tile>
__device__ inline void start_sums(float (&sums)[kFragments][4], const uint32_t (&left)[kSteps][4], const Tile& tile) {
#pragma unroll
  for (int k = 0; k < kSteps; ++k) wgmma<Element>(sums, left[k], tile.columns_from(16 * k, 0), true);
}

template <class Pass>
__device__ inline void consume(const Problem& p, const Share<Pass>& share, Shared<Pass>& shared, int warp) {
  Ring resident(shared.resident_barriers);
  Ring ring(shared.streamed_barriers);
  auto query_sums = [&] {
    if constexpr (Pass::kAddsToQueries) return QuerySums(shared.exchange, shared.exchange_barriers, warp);
    else return nullptr;
  }();

#pragma unroll 1
  for (int number = 0; number < share.items(p); ++number) {
    const Item item = share.item(p, number);
    const WarpScores rules(p, share, item.first_resident + 16 * warp);
    Sums<Pass> sums;
    float of_queries[8][4];
    Step step = item.first, previous;
    if (item.steps > 0) resident.await_full();
    pin(sums.qk);
    pin(sums.value);

#pragma unroll 1
    for (int done = 0; done < item.steps; ++done, previous = step, item.advance(p, step)) {
      // The stage is always 0. Were that known, all the descriptors would be computed once, and spilled.
      const Tiles<kResidentRows>& resident_tiles = (&shared.resident)[resident.stage()];
      const Tiles<Pass::kRows>& streamed = shared.streamed[ring.stage()];
      typename Pass::Scores scores, slopes;
      typename Pass::Packed weights, packed_slopes;
      ring.await_full();
      wgmma_fence();
      start_scores(scores, resident_tiles.qk, warp, streamed.qk);
      if constexpr (Pass::kOfScores) start_scores(slopes, resident_tiles.value, warp, streamed.value);
      rules.differentiate(
          step, shared.stats[ring.stage()], scores, slopes, packed_slopes,
          [&] { wgmma_wait<Pass::kOfScores>(), pin(scores); }, [&] { pin(scores), wgmma_wait<0>(), pin(slopes); });
      if constexpr (Pass::kOfValues) {
        pack_weights<Element>(weights, scores);
        pin(weights);
      }
      if constexpr (Pass::kOfScores) pin(packed_slopes);

      if constexpr (Pass::kAddsToQueries) {
        query_sums.share(packed_slopes);
        query_sums.start(of_queries, resident_tiles.qk, done > 0);
      } else {
        wgmma_fence();
      }
      if constexpr (Pass::kOfValues) start_sums(sums.value, weights, streamed.value);
      if constexpr (Pass::kOfScores) start_sums(sums.qk, packed_slopes, streamed.qk);
      wgmma_commit();
      if constexpr (Pass::kAddsToQueries) {
        wgmma_wait<1>();
        pin(of_queries);
        if (done > 0) query_sums.finish(p, share.request, previous, of_queries);
      }
      wgmma_wait<0>();
      if constexpr (Pass::kOfValues) {
        pin(sums.value);
        pin(weights);
      }
      if constexpr (Pass::kOfScores) {
        pin(sums.qk);
        pin(packed_slopes);
      }
      ring.release();
      share.end_step(p, item.first_resident + 16 * warp, done, item.steps, sums);
      pin(sums.qk);
      pin(sums.value);
    }

    if (item.steps > 0) {
      if constexpr (Pass::kAddsToQueries) {
        query_sums.start(of_queries, shared.resident.qk, true);
        wgmma_wait<0>();
        pin(of_queries);
      }
      resident.release();
      if constexpr (Pass::kAddsToQueries) query_sums.finish(p, share.request, previous, of_queries);
    }
    share.write(p, item.first_resident + 16 * warp, sums);
  }
}

template <class Pass>
__global__ void __launch_bounds__(kThreads, 1) pass_kernel(const __grid_constant__ Problem p) {
  static_assert(Shared<Pass>::kStages >= 2, "loads can overlap the products only with two stages");
  extern __shared__ __align__(1024) char shared_memory[];
  auto& shared = *static_cast<Shared<Pass>*>(__cvta_shared_to_generic(uniform(shared_address(shared_memory))));
  const int warp = uniform(threadIdx.x / 32);
  shared.resident_barriers.init(1, kConsumers);
  shared.streamed_barriers.init(1, kConsumers);
  shared.exchange_barriers.init(kConsumers, kConsumers);
  fence_proxy_async();
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();

  const Share<Pass> share(p);
  if (warp < kConsumers) {
    setmaxnreg_inc<240>();
    consume(p, share, shared, warp);
  } else {
    setmaxnreg_dec<24>();
    produce(p, share, shared, warp - kConsumers);
  }
}

}  // namespace neve::backward

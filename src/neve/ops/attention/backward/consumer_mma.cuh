// A pass in the portable tier, on mma.sync. The sums leave no registers for producer warps, so all warps load
// the next step and then work on this one.
#pragma once

#include <neve/attention/tile_products.cuh>
#include <neve/ptx/grid.cuh>

#include "loads.cuh"
#include "scores.cuh"

namespace neve::backward {

constexpr int kThreads = kConsumers * 32;

template <class Pass>
struct Shared {
  Tiles<kResidentRows> resident;
  Tiles<Pass::kRows> streamed[2];
  StepStats<Pass::kRows> stats[2];
};

template <int kFragments, int kRows, int kColumns>
__device__ inline void add_scores(float (&scores)[kFragments][4], const SwizzledTile<kResidentRows, kColumns>& resident,
                                  int warp, const SwizzledTile<kRows, kColumns>& streamed) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    uint32_t fragment[4];
    load_fragment(fragment, resident, 16 * warp, column);
    add_by_rows<Element>(scores, fragment, streamed, column);
  }
}

template <class Pass>
__global__ void __launch_bounds__(kThreads, 1) pass_kernel(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& shared = *reinterpret_cast<Shared<Pass>*>(shared_memory);
  const int warp = threadIdx.x / 32;
  admit_next_kernel();
  await_previous_kernel();

  const Share<Pass> share(p);
  const auto gather = [&](Step step, int stage) {
    const auto rows = streamed_rows(p, share, step);
    rows.gather(shared.streamed[stage], warp, kConsumers);
    if constexpr (Pass::kHoldsKeys) rows.gather_stats(shared.stats[stage], threadIdx.x, kThreads);
  };
#pragma unroll 1
  for (int number = 0; number < share.items(p); ++number) {
    const Item item = share.item(p, number);
    const WarpScores rules(p, share, item.first_resident + 16 * warp);
    Sums<Pass> sums;
    Step next = item.first;
    __syncthreads();
    if (item.steps > 0) {
      resident_rows(p, share, item).gather(shared.resident, warp, kConsumers);
      gather(next, 0);
    }

#pragma unroll 1
    for (int done = 0; done < item.steps; ++done) {
      const Step step = next;
      item.advance(p, next);
      cp_async_wait_all();
      __syncthreads();
      if (done + 1 < item.steps) gather(next, (done + 1) % 2);

      const Tiles<Pass::kRows>& streamed = shared.streamed[done % 2];
      typename Pass::Scores scores = {}, slopes = {};
      typename Pass::Packed packed;
      rules.differentiate(
          step, shared.stats[done % 2], scores, slopes, packed,
          [&] { add_scores(scores, shared.resident.qk, warp, streamed.qk); },
          [&] { add_scores(slopes, shared.resident.value, warp, streamed.value); });
      if constexpr (Pass::kOfScores) add_by_columns<Element>(sums.qk, packed, streamed.qk, 0);
      if constexpr (Pass::kOfValues) {
        pack_weights<Element>(packed, scores);
        add_by_columns<Element>(sums.value, packed, streamed.value, 0);
      }
      share.end_step(p, item.first_resident + 16 * warp, done, item.steps, sums);
    }
    share.write(p, item.first_resident + 16 * warp, sums);
  }
}

}  // namespace neve::backward

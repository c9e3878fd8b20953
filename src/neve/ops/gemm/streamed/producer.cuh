// Brings a team's weights into L2, and from there into its stages.
#pragma once

#include <neve/ptx/grid.cuh>

#include "team.cuh"

namespace neve::gemm::streamed {

template <class Strips>
class Producer {
 public:
  __device__ Producer(const Problem& p, Shared& shared, const Strips& strips, int team)
      : p_(p), shared_(shared), strips_(strips), team_(p, team, strips.count) {}

  // With `kWaits` it awaits the previous kernel, and otherwise the caller has.
  template <bool kWaits>
  __device__ void load_all() {
    const CachePolicy policy = createpolicy(p_.evicts_weights);
    if constexpr (kWaits) {
      prefetch_until_awake();
      await_previous_kernel();
    }
#pragma unroll 1
    for (int step = 0; step < team_.count; ++step, team_.advance(p_.stages)) {
      const Place place(p_, strips_, team_.first + step);
      await_phase(team_.empty(shared_), team_.empty_parity());
      if (elect_sync()) {
        Stage& stage = p_.ring(shared_, team_.index)[team_.stage()];
#pragma unroll
        for (int box = 0; box < 2; ++box)
          cp_async_bulk_tensor(shared_address(stage.rows[box]), p_.w.map, place.box(p_, box), team_.full(shared_),
                               policy);
      }
      if (has_scale_words(p_)) {
        StageScales& scales = p_.scales(shared_, team_.index)[team_.stage()];
        for_each_word(place, [&](int index, const uint32_t* word, bool exists) {
          cp_async<4>(shared_address(&scales.words[index][0][0] + threadIdx.x % 16), word, exists);
        });
        cp_async_mbarrier_arrive(team_.full(shared_));
        __syncwarp();
      }
      if (threadIdx.x % 32 == 0) mbarrier_arrive_expect_tx(team_.full(shared_), sizeof(Stage));
      if (team_.index == 0 && step + kLastSteps >= team_.count) admit_next_kernel();
    }
  }

 private:
  // With so many steps left, a block admits the next kernel. Its start would slow an earlier one's loads of x.
  static constexpr int kLastSteps = 4;
  // What a step of every SM takes an H100's memory, and the nanoseconds for which a producer sleeps meanwhile.
  static constexpr int kStepCycles = 680, kLongestSleep = 500;

  struct Place {
    Strip strip;
    int step;

    __device__ Place(const Problem& p, const Strips& strips, int of_block) {
      const auto [index, within] = p.steps.divide(of_block);
      strip = strips[index];
      step = within;
    }

    // Adjacent pairs fill the first box and then the second. Any others have a row in each.
    __device__ auto box(const Problem& p, int index) const {
      const int row = p.row(strip.first_pair, false) + index * max(p.gap.value, kStripPairs);
      return ::int4{0, row, step * kTeamConsumers, strip.matrix};
    }
  };

  // It keeps the pace of memory. An H100 drops prefetches once about 5 MB are on their way, and every other load then
  // takes over a microsecond.
  __device__ void prefetch_until_awake() const {
    const int cycles = kStepCycles * p_.teams.value;
#pragma unroll 1
    for (int step = 0, due = clock(); step < min(team_.count, p_.steps_ahead);) {
      if (int(clock()) - due >= 0) {
        prefetch(step++);
        due += cycles;
      } else if (__any_sync(kAllLanes, mbarrier_try_wait_for(shared_.awake, 0, kLongestSleep))) {
        return;
      }
    }
  }

  __device__ void prefetch(int step) const {
    const Place place(p_, strips_, team_.first + step);
    if (elect_sync()) {
#pragma unroll
      for (int box = 0; box < 2; ++box)
        cp_async_bulk_prefetch_tensor(p_.w.map, place.box(p_, box), createpolicy(p_.evicts_weights));
    }
    if (!has_scale_words(p_)) return;
    for_each_word(place, [](int, const uint32_t* word, bool exists) {
      if (exists) prefetch_l2(word);
    });
  }

  // Two lanes take turns at the words of a row's scales.
  template <class Visit>
  __device__ void for_each_word(const Place& place, Visit visit) const {
    const int lane = threadIdx.x % 32;
    const int row = min(p_.row(place.strip.first_pair + lane % 16 / 2, lane % 2), p_.features - 1);
    const uint32_t* words = p_.w.block_scales.row(max(place.strip.matrix, 0), row);
#pragma unroll 4
    for (int i = 0; i < kTeamConsumers * kChunkWords; i += 2) {
      const int index = i + lane / 16, column = place.step * kStepColumns + index * (kChunkColumns / kChunkWords);
      visit(index, words + p_.w.block_scales.offset(column), 2 * column < p_.x.bytes.width);
    }
  }

  const Problem& p_;
  Shared& shared_;
  const Strips& strips_;
  Team team_;
};

}  // namespace neve::gemm::streamed

// A warp that holds 16 values of every key of a state, and takes them through the chunks.
//
// Everything here is transposed, so that values are rows. Each product's left operand is then the last one's result,
// and stays in registers.
#pragma once

#include <neve/ptx/registers.cuh>
#include <neve/ptx/transposes.cuh>

#include "plan.cuh"
#include "products.cuh"

namespace neve::recurrent::chunked {

using ByToken = float[kChunk / 8][4];
using TokenOperand = uint32_t[kChunk / 16][4];

// Visits each pair of neighbouring columns of some sums, with its register in a left operand and its first column.
template <int kFragments, class Visit>
__device__ inline void for_each_pair(float (&sums)[kFragments][4], Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i)
    visit(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1], i / 4, i % 4, i / 2 * 8 + own_column());
}

__device__ inline float2 pair_at(const float* values) { return *reinterpret_cast<const float2*>(values); }

template <bool kOutputs>
class Consumer {
 public:
  __device__ Consumer(const Problem& p, const Work& work, const Item<kOutputs>& item)
      : p_(p), work_(work), item_(item) {}

  __device__ void run(Shared& shared, Ring<kStages>& ring) {
    start();
    const float skip = p_.skip.value(p_.skip.load(!kCorrects && kOutputs, item_.head));
    float decay = 1;
#pragma unroll 1
    for (int chunk = 0; chunk < item_.chunks; ++chunk) {
      ring.await_full();
      if constexpr (!kCorrects && !kOutputs) decay *= shared.factors[ring.stage()].decays[0];
      take(shared.stages[ring.stage()], shared.factors[ring.stage()], chunk, skip);
      ring.release();
      if (kOutputs && chunk >= item_.whole_chunks - 1 && item_.is_last()) {
        const int slot = p_.requests.kept_slot(item_.request, chunk - item_.whole_chunks + 1);
        if (slot >= 0) move<true>(p_.states.at(slot, item_.head), p_.k.width, p_.v.width);
      }
    }
    if constexpr (!kOutputs) {
      move<true>(summary(), kKeyDim, p_.v.width + kCorrects * kKeyDim);
      if (!kCorrects && first_value() + threadIdx.x == 0) *summary().template at<float>(0, p_.v.width) = decay;
    }
  }

 private:
  __device__ int first_value() const { return item_.first_value + threadIdx.x / 32 * 16; }
  __device__ State summary() const { return work_.summaries.at(item_.index, item_.head); }

  // A summary starts from zeros, and its transition matrix from the identity.
  __device__ void start() {
    for_each_pair(state_, [&](float& low, float& high, int, int word, int key) {
      const int diagonal = first_value() + word % 2 * 8 + own_row() - p_.v.width;
      low = !kOutputs && kCorrects && diagonal == key;
      high = !kOutputs && kCorrects && diagonal == key + 1;
    });
    if (!kOutputs || (item_.parts == 1 && item_.initial_slot < 0)) return;
    move<false>(item_.parts > 1 ? summary() : p_.states.at(item_.initial_slot, item_.head), p_.k.width, p_.v.width);
  }

  template <bool kWrites>
  __device__ void move(const State& state, int keys, int values) {
    const auto as = [&]<class Element, bool kAdjacent>() {
      const int value = first_value() + own_row();
      Element* const first = state.at<Element>(own_column(), value);
      const int64_t stride = kAdjacent ? 1 : state.key_stride;
      for_each_pair(state_, [&](float& low, float& high, int, int word, int key) {
        if (key >= keys || value + word % 2 * 8 >= values) return;
        Element* const at = first + (key - own_column()) * stride + word % 2 * 8 * state.value_stride;
        Vector<Element, 2> pair{Element(low), Element(high)};
        if constexpr (kWrites && kAdjacent) {
          store(at, pair);
        } else if constexpr (kWrites) {
          at[0] = pair[0];
          at[stride] = pair[1];
        } else {
          pair = kAdjacent ? load<2>(at) : Vector<Element, 2>{at[0], at[stride]};
          low = pair[0];
          high = pair[1];
        }
      });
    };
    const bool is_wide = !kOutputs || state.is_wide, is_adjacent = !kOutputs || state.has_adjacent_keys();
    if (is_wide) is_adjacent ? as.template operator()<float, true>() : as.template operator()<float, false>();
    else is_adjacent ? as.template operator()<T, true>() : as.template operator()<T, false>();
  }

  // Where this lane points ldmatrix and stmatrix, for 16 tokens of the warp's values.
  __device__ static uint32_t values_address(Stage& stage, int step) {
    const int lane = threadIdx.x % 32;
    return stage.v.address(lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 16 + lane / 8 % 2 * 8) + step * 16 * kLineBytes;
  }

  __device__ void take(Stage& stage, const Factors& factors, int chunk, float skip) {
    uint32_t rounded[kKeyDim / 16][4];
    ByToken recalled, result, written;
    TokenOperand values, high, low;
    for_each_pair(state_, [&](float a, float b, int step, int word, int) { rounded[step][word] = pack<T>(a, b); });
    if constexpr (kCorrects) as_batch([&] { start_by_rows(recalled, rounded, stage.k, 0, false); }, rounded);
    if constexpr (kOutputs) as_batch([&] { start_by_rows(result, rounded, stage.q, 0, false); });
#pragma unroll
    for (int step = 0; step < kChunk / 16; ++step) ldmatrix_trans(values[step], values_address(stage, step));
    for_each_pair(state_, [&](float& a, float& b, int, int, int key) {
      const float2 decays =
          kChannelDecays ? pair_at(factors.decays + key) : float2{factors.decays[0], factors.decays[0]};
      a *= decays.x;
      b *= decays.y;
    });

    if constexpr (kCorrects) {
      await_batch<kOutputs>(recalled);
      for_each_pair(recalled, [&](float a, float b, int step, int word, int token) {
        const float2 given = unpack<T>(values[step][word]), factor = pair_at(factors.keys + token);
        values[step][word] = pack<T>(fmaf(-a, factor.x, given.x), fmaf(-b, factor.y, given.y));
      });
      const auto multiply_by_w = [&] {
        start_by_rows(written, values, stage.matrices, kWrites, false);
        start_by_rows(written, values, stage.matrices, kWritesRest, true);
      };
      as_batch(multiply_by_w, values);
    }
    if constexpr (kOutputs) {
      await_batch<kCorrects>(result);
      for_each_pair(result, [&](float& a, float& b, int step, int word, int token) {
        const float2 given = unpack<T>(values[step][word]), factor = pair_at(factors.queries + token);
        a = kCorrects ? a * factor.x : fmaf(a, factor.x, skip * given.x);
        b = kCorrects ? b * factor.y : fmaf(b, factor.y, skip * given.y);
      });
    }
    if constexpr (kCorrects) await_batch<0>(written);
    for_each_pair(written, [&](float& a, float& b, int step, int word, int token) {
      if constexpr (kCorrects) return split(a, b, high[step][word], low[step][word]);
      const float2 given = unpack<T>(values[step][word]), factor = pair_at(factors.keys + token);
      high[step][word] = pack<T>(given.x * factor.x, given.y * factor.y);
    });
    if constexpr (kOutputs) as_batch([&] { start_by_rows(result, values, stage.matrices, kReads, true); }, result);
    const auto update = [&] {
      start_by_columns(state_, high, stage.written_keys());
      if constexpr (kCorrects) start_by_columns(state_, low, stage.written_keys());
    };
    if constexpr (kCorrects) as_batch(update, state_, high, low);
    else as_batch(update, state_, high);
    if constexpr (kOutputs) {
      await_batch<1>(result);
      write_result(stage, result, chunk);
    }
    await_batch<0>(state_);
  }

  // It is transposed in the place of the warp's own values. Two lanes then write a token.
  __device__ void write_result(Stage& stage, ByToken& result, int chunk) const {
    TokenOperand rounded;
    for_each_pair(result, [&](float a, float b, int step, int word, int) { rounded[step][word] = pack<T>(a, b); });
#pragma unroll
    for (int step = 0; step < kChunk / 16; ++step) stmatrix_trans(values_address(stage, step), rounded[step]);
    __syncwarp();
    const int own = threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8,
              column = threadIdx.x / 32 * 16 + threadIdx.x % 16 / 8 * 8;
    T* const to = p_.out.row(item_.first_token(chunk) + own, item_.head) + item_.first_value + column;
#pragma unroll
    for (int token = 0; token < kChunk; token += 16) {
      if (own + token < item_.tokens(chunk) && item_.first_value + column < p_.v.width)
        st_global(to + token * p_.out.strides[0], stage.v.template at<uint4>(own + token, column));
    }
  }

  const Problem& p_;
  const Work& work_;
  const Item<kOutputs>& item_;
  float state_[kKeyDim / 8][4];
};

template <bool kOutputs>
__device__ inline void consume(const Problem& p, const Work& work, Shared& shared) {
  Ring<kStages> ring(shared.barriers);
#pragma unroll 1
  for (int index = blockIdx.x; index < Item<kOutputs>::count(p, *work.plan); index += gridDim.x) {
    const Item<kOutputs> item(p, *work.plan, index);
    if (item.chunks > 0) Consumer<kOutputs>(p, work, item).run(shared, ring);
  }
}

}  // namespace neve::recurrent::chunked

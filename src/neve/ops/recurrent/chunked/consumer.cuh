// A warp that holds 16 values of every key of a state, and takes them through the chunks.
//
// Everything here is transposed, so that values are rows. Each product's left operand is then the last one's result,
// and stays in registers.
#pragma once

#include <neve/ptx/registers.cuh>
#include <neve/ptx/transposes.cuh>

#include "items.cuh"
#include "products.cuh"

namespace neve::recurrent::chunked {

using ByToken = float[kChunk / 8][4];
using TokenOperand = uint32_t[kChunk / 16][4];

// A lane's two of so many eight numbers, one for each column.
__device__ inline float2 own_pair(const float* numbers, int eight) {
  return reinterpret_cast<const float2*>(numbers)[4 * eight + threadIdx.x % 4];
}

// A factor for each token, which is loaded before the sums that it multiplies are awaited.
struct TokenFactors {
  float2 pairs[kChunk / 8];

  __device__ explicit TokenFactors(const float* factors) {
#pragma unroll
    for (int eight = 0; eight < kChunk / 8; ++eight) pairs[eight] = own_pair(factors, eight);
  }
  __device__ explicit TokenFactors(Matrices& matrices) {
#pragma unroll
    for (int eight = 0; eight < kChunk / 8; ++eight) pairs[eight] = own_pair(written_factors(matrices, eight), 0);
  }
  __device__ float2 operator()(int step, int word) const { return pairs[2 * step + word / 2]; }
};

template <bool kOutputs>
class Consumer {
 public:
  __device__ Consumer(const Problem& p, const Work& work, const Item& item) : p_(p), work_(work), item_(item) {}

  __device__ void run(Shared& shared, Ring<kStages>& ring, int chunks) {
    start();
    const float skip = p_.gates.skip.value(p_.gates.skip.load(!kCorrects && kOutputs, item_.head));
    const int first_kept = uniform(item_.is_last() ? item_.whole_chunks - 1 : chunks);
    float decay = 1;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks;) {
      // The inner loop is a long request's critical path, so it stops only where a state may be wanted.
      const bool has_snapshots = kOutputs && p_.snapshots.slots;
      const int last = has_snapshots ? chunk : kOutputs ? clamp(first_kept, chunk, chunks - 1) : chunks - 1;
      const int snapshot = has_snapshots ? snapshot_after(last) : -1;
#pragma unroll 1
      do {
        ring.await_full();
        if constexpr (!kCorrects && !kOutputs) decay *= shared.factors[ring.stage()].decays[0];
        take(shared.stages[ring.stage()], shared.factors[ring.stage()], skip);
        ring.release();
      } while (chunk++ < last);
      if (!kOutputs || (last < first_kept && snapshot < 0)) continue;
      const int kept = p_.requests.kept_slot(item_.request, last - first_kept);
#pragma unroll 1
      for (int i = 0, slot = kept; i < 2; ++i, slot = snapshot) {
        if (slot >= 0) move<true>(p_.states.at(slot, item_.head), p_.k.width, p_.v.width);
      }
    }
    if constexpr (!kOutputs) {
      move<true>(summary(), kKeyDim, p_.v.width + kCorrects * kKeyDim);
      if (!kCorrects && item_.first_value + threadIdx.x == 0) *summary().template at<float>(0, p_.v.width) = decay;
    }
  }

 private:
  // A lane has this value, and that 8 further on.
  __device__ int first_value(unsigned thread) const { return item_.first_value + thread / 32 * 16 + thread % 32 / 4; }
  __device__ State summary() const { return work_.summaries.at(item_.index, item_.head); }

  __device__ int snapshot_after(int chunk) const {
    const int tokens = item_.first_token(chunk) + item_.tokens(chunk) - item_.request_first;
    return p_.snapshots.slot_after(item_.request, tokens, p_.requests.pool);
  }

  // A summary starts from zeros, and its transition matrix from the identity.
  __device__ void start() {
    const unsigned thread = fresh_thread_index();
    for_each_pair(state_, [&](float& low, float& high, int step, int word) {
      const int key = 16 * step + word / 2 * 8 + thread % 4 * 2;
      const int diagonal = first_value(thread) + word % 2 * 8 - p_.v.width;
      low = !kOutputs && kCorrects && diagonal == key;
      high = !kOutputs && kCorrects && diagonal == key + 1;
    });
    if (!kOutputs || (item_.parts == 1 && item_.initial_slot < 0)) return;
    move<false>(item_.parts > 1 ? summary() : p_.states.at(item_.initial_slot, item_.head), p_.k.width, p_.v.width);
  }

  template <bool kStores>
  __device__ void move(const State& state, int keys, int values) {
    const auto as = [&]<class Element, bool kAdjacent>() {
      const unsigned thread = fresh_thread_index();
      const int64_t stride = kAdjacent ? 1 : state.key_stride;
#pragma unroll
      for (int half = 0, value = first_value(thread); half < 2 && value < values; ++half, value += 8) {
        const char* next = reinterpret_cast<char*>(state.at<Element>(thread % 4 * 2, value));
#pragma unroll
        for (int eight = 0; eight < kKeyDim / 8; ++eight, next += 8 * stride * sizeof(Element)) {
          if constexpr (!kAdjacent) forget(next);
          if (8 * eight >= keys) continue;
          Element* const at = reinterpret_cast<Element*>(const_cast<char*>(next));
          float &low = state_[eight][2 * half], &high = state_[eight][2 * half + 1];
          Vector<Element, 2> pair{Element(low), Element(high)};
          if constexpr (kStores && kAdjacent) {
            store(at, pair);
          } else if constexpr (kStores) {
            at[0] = pair[0];
            at[stride] = pair[1];
          } else {
            pair = kAdjacent ? load<2>(at) : Vector<Element, 2>{at[0], at[stride]};
            low = pair[0];
            high = pair[1];
          }
        }
      }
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

  // A warp stalls until its wgmma has read its registers. So each batch is followed by work that does not need it,
  // which the compiler spreads between the batch's instructions.
  __device__ void take(Stage& stage, const Factors& factors, float skip) {
    uint32_t rounded[kKeyDim / 16][4];
    ByToken recalled, result, written;
    TokenOperand values, high, low;
    for_each_pair(state_, [&](float a, float b, int step, int word) { rounded[step][word] = pack<T>(a, b); });
    const auto ask = [&] { start_by_rows(result, rounded, stage.q(), 0, 16, false); };
    if constexpr (kCorrects) as_batch([&] { start_by_rows(recalled, rounded, stage.k, 0, 16, false); }, rounded);
    else if constexpr (kOutputs) as_batch(ask, rounded);
#pragma unroll
    for (int step = 0; step < kChunk / 16; ++step) ldmatrix_trans(values[step], values_address(stage, step));
    const TokenFactors of_keys(factors.keys);
    decay(factors);
    if constexpr (tier::kWgmma) {
      pin(state_);
      scheduling_barrier();
    }

    if constexpr (kCorrects) {
      await_batch<0>(recalled);
      if constexpr (kOutputs) as_batch(ask);
      for_each_pair(recalled, [&](float a, float b, int step, int word) {
        const float2 given = unpack<T>(values[step][word]), factor = of_keys(step, word);
        values[step][word] = pack<T>(fmaf(-a, factor.x, given.x), fmaf(-b, factor.y, given.y));
      });
      const auto multiply_by_inverse = [&] {
        start_by_rows(written, values, stage.matrices, kLower, 32, false);
        start_by_rows(written, values, stage.matrices, kLower + kRest, 32, true);
      };
      as_batch(multiply_by_inverse, values);
    } else {
      for_each_pair(written, [&](float, float, int step, int word) {
        const float2 given = unpack<T>(values[step][word]), factor = of_keys(step, word);
        high[step][word] = pack<T>(given.x * factor.x, given.y * factor.y);
      });
      as_batch([&] { start_by_columns(state_, high, stage.k); }, state_, high);
    }

    const TokenFactors of_written(stage.matrices);
    if constexpr (kOutputs) {
      const TokenFactors of_queries(factors.queries);
      await_batch<1>(result);
      for_each_pair(result, [&](float& a, float& b, int step, int word) {
        const float2 given = unpack<T>(values[step][word]), factor = of_queries(step, word);
        a = kCorrects ? a * factor.x : fmaf(a, factor.x, skip * given.x);
        b = kCorrects ? b * factor.y : fmaf(b, factor.y, skip * given.y);
      });
      as_batch([&] { start_by_rows(result, values, stage.matrices, kScores, 32, true); }, result);
    }
    if constexpr (kCorrects) {
      await_batch<kOutputs>(written);
      for_each_pair(written, [&](float& a, float& b, int step, int word) {
        a *= of_written(step, word).x;
        b *= of_written(step, word).y;
        high[step][word] = pack<T>(a, b);
      });
      as_batch([&] { start_by_columns(state_, high, stage.written_keys()); }, state_, high);
      for_each_pair(written,
                    [&](float a, float b, int step, int word) { low[step][word] = rest_of(a, b, high[step][word]); });
      as_batch([&] { start_by_columns(state_, low, stage.written_keys()); }, low);
    }
    if constexpr (kOutputs) {
      await_batch<2 * kCorrects>(result);
      for_each_pair(result, [&](float a, float b, int step, int word) { values[step][word] = pack<T>(a, b); });
#pragma unroll
      for (int step = 0; step < kChunk / 16; ++step) stmatrix_trans(values_address(stage, step), values[step]);
    }
    await_batch<0>(state_);
  }

  __device__ void decay(const Factors& factors) {
    for_each_pair(state_, [&](float& a, float& b, int step, int word) {
      const float2 decays =
          kChannelDecays ? own_pair(factors.decays, 2 * step + word / 2) : float2{factors.decays[0], factors.decays[0]};
      a *= decays.x;
      b *= decays.y;
    });
  }

  const Problem& p_;
  const Work& work_;
  const Item& item_;
  float state_[kKeyDim / 8][4];
};

template <bool kOutputs>
__device__ inline void consume(const Problem& p, const Work& work, Shared& shared) {
  Ring<kStages> ring(shared.barriers);
  for_each_item(shared, [&](const Item& item, int chunks, ItemRing) {
    if (chunks > 0) Consumer<kOutputs>(p, work, item).run(shared, ring, chunks);
  });
}

}  // namespace neve::recurrent::chunked

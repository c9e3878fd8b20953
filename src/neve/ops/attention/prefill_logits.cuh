// From a warp's scores to its logits: the cap, the biases and the masks. A plain step branches past all of them.
#pragma once

#include "prefill_problem.cuh"

namespace neve::prefill {

// Calls `visit(score, key)` for the lane's scores of a row.
template <class Visit>
__device__ inline void for_own_scores(Scores& scores, int row, int step_key, Visit visit) {
#pragma unroll
  for (int i = 0; i < kKeys / 4; ++i) visit(scores[i / 2][2 * row + i % 2], step_key + first_own_key() + own_key(i));
}

// Leaves tanh(score x factor). The short form is off by up to 2^-22 even near 0, which only a large cap would show.
__device__ inline void cap_scores(const Problem& p, Scores& scores, float factor) {
  const auto apply = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = function(scores[i / 4][i % 4]);
  };
  if (p.softcap > 128) apply([&](float score) { return tanhf(score * factor); });
  else apply([&](float score) { return fmaf(rcp(1 + ex2(score * (2 * kLog2E * factor))), -2, 1); });
}

// Leaves logits in base 2.
__device__ inline void bias_scores(const Problem& p, const Item& item, WarpTile tile, int step_key, Scores& scores,
                                   float factor) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto [query, head] = item.place(p, tile.own_row(row));
    const float slope = -kLog2E * p.alibi_slopes.at(item.request.index, head);
    const int position = item.request.position(query);
    for_own_scores(scores, row, step_key, [&](float& score, int key) { score = fmaf(slope, abs(position - key), score * factor); });
    if (!p.mask.is_added()) continue;
    const Mask::Row entries = p.mask.dense_row(item.request, query, head);
    const auto add = [&]<class T>(T) {
      for_own_scores(scores, row, step_key, [&](float& score, int key) { score = fmaf(p.mask.added<T>(entries, key), kLog2E, score); });
    };
    if (p.mask.kind == Mask::kAdded32) add(float());
    else add(Element());
  }
}

__device__ inline void mask_scores(const Problem& p, const Item& item, WarpTile tile, int step_key,
                                   const Presence& presence, Scores& scores) {
  constexpr int kWords = ceil_div(kKeys, 32);
  const Request& r = item.request;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto [query, head] = item.place(p, tile.own_row(row));
    const int first = r.first_key(p, query) - step_key, end = r.end_key(p, query) - step_key;
    uint32_t visible[kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      visible[word] = presence.bits(32 * word) & range_bits(first - 32 * word, end - 32 * word);
    }
    if (p.mask.has_bits()) [[unlikely]] {
      const Mask::Row entries = p.mask.row(r, query, head);
#pragma unroll 1
      for (int turn = 0; turn < kWords; ++turn) {
        const uint32_t shown = p.mask.shown_bits(entries, step_key + 32 * turn);
#pragma unroll
        for (int word = 0; word < kWords; ++word) visible[word] &= word == turn ? shown : ~0u;
      }
    }
#pragma unroll
    for (int word = 0; word < kWords; ++word) hide_logits(scores, 4 * word, row, visible[word]);
  }
}

// What a consumer keeps of its item from step to step, all of it the same in every lane.
class StepRules {
 public:
  __device__ StepRules(const Problem& p, const Item& item)
      : key_(uniform(item.first_key)),
        first_plain_key_(uniform(item.first_plain_key)),
        end_plain_key_(uniform(item.end_plain_key)),
        factor_(uniform(item.factor)),
        reshapes_(p.softcap != 0 || p.alibi_slopes.data || p.mask.is_added() || !(factor_ > 0)) {}

  __device__ bool is_plain(const Presence& presence) const { return !reshapes_ & shows_all(presence); }

  // For a plain step. If it succeeds, it moves on to the next.
  __device__ bool try_weigh(const Scores& scores, OnlineSoftmax& softmax, Weights& weights) {
    if (!softmax.try_weigh<Element>(scores, factor_, weights)) return false;
    key_ += kKeys;
    return true;
  }

  // Turns any step's scores into weights, and moves on to the next step.
  __device__ Decay weigh(const Problem& p, const Item& item, WarpTile tile, const Presence& presence, Scores& scores,
                         OnlineSoftmax& softmax, Weights& weights) {
    float remaining = factor_;
    if (reshapes_) [[unlikely]] {
      if (p.softcap != 0) cap_scores(p, scores, factor_), remaining = p.softcap * kLog2E;
      if (p.alibi_slopes.data || p.mask.is_added() || !(remaining > 0)) {
        bias_scores(p, item, tile, key_, scores, remaining);
        remaining = 1;
      }
    }
    if (!shows_all(presence)) mask_scores(p, item, tile, key_, presence, scores);
    key_ += kKeys;
    const Decay decay = softmax.weigh(scores, remaining);
    pack_weights<Element>(weights, scores);
    return decay;
  }

 private:
  __device__ bool shows_all(const Presence& presence) const {
    return __all_sync(kAllLanes, presence.all() & key_ >= first_plain_key_ & key_ < end_plain_key_);
  }

  int key_, first_plain_key_, end_plain_key_;
  float factor_;
  bool reshapes_;
};

}  // namespace neve::prefill

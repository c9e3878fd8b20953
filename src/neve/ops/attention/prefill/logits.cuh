// From a warp's scores to its logits: the cap, the biases and the masks. A plain step branches past all of them.
#pragma once

#include "problem.cuh"

namespace neve::prefill {

// Calls `visit(score, key)` for the lane's scores of a row.
template <class Visit>
__device__ inline void for_own_scores(Scores& scores, int row, int step_key, Visit visit) {
#pragma unroll
  for (int i = 0; i < kKeys / 4; ++i) visit(scores[i / 2][2 * row + i % 2], step_key + first_own_key() + own_key(i));
}

// Leaves logits in base 2.
__device__ inline void bias_scores(const Problem& p, const Item& item, WarpTile tile, int step_key, Scores& scores,
                                   float factor) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto [query, head] = item.place(p, tile.own_row(row));
    const float slope = -kLog2E * p.alibi_slopes.at(item.request.index, head);
    const int position = item.request.position(query);
    for_own_scores(scores, row, step_key,
                   [&](float& score, int key) { score = fmaf(slope, abs(position - key), score * factor); });
    if (!p.mask.is_added()) continue;
    const Mask::Row entries = p.mask.dense_row(item.request, query, head);
    const auto add = [&]<class T>(T) {
      for_own_scores(scores, row, step_key,
                     [&](float& score, int key) { score = fmaf(p.mask.added<T>(entries, key), kLog2E, score); });
    };
    if (p.mask.kind == Mask::kAdded32) add(float());
    else add(Element());
  }
}

template <int kFragments>
__device__ inline void mask_scores(const Problem& p, const Item& item, WarpTile tile, int step_key,
                                   const Presence& presence, float (&scores)[kFragments][4]) {
  constexpr int kWords = ceil_div(kFragments, 4);
  const Request& r = item.request;
  const Item::Place places[2] = {item.place(p, tile.own_row(0)), item.place(p, tile.own_row(1))};
  uint32_t visible[2][kWords];
#pragma unroll
  for (int i = 0; i < 2 * kWords; ++i) {
    const int row = i % 2, word = i / 2, key = step_key + 32 * word, query = places[row].query;
    visible[row][word] = presence.bits(32 * word) & range_bits(r.first_key(p, query) - key, r.end_key(p, query) - key);
  }
  if (kSkips && presence.step.is_cut()) [[unlikely]] {
    const BlockMask& mask = p.skipping.mask;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      const auto [query, head] = places[i % 2];
      const int key = min(step_key + 32 * (i / 2), r.keys - 1);
      if (!mask.shows(r.index, head, mask.block_of(query), mask.block_of(key))) visible[i % 2][i / 2] = 0;
    }
  }
  // A step with such a mask is never cut.
  if (kFragments == kKeys / 8 && p.has_mask_bits()) [[unlikely]] {
    const auto entries = [&](int row) { return p.mask.row(r, places[row].query, places[row].head); };
    const Mask::Row rows[2] = {entries(0), entries(1)};
#pragma unroll 1
    for (int turn = 0; turn < kWords; ++turn) {
      const int key = step_key + 32 * turn;
      const uint32_t shown[2] = {p.mask.shown_bits(rows[0], key), p.mask.shown_bits(rows[1], key)};
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) visible[i % 2][i / 2] &= i / 2 == turn ? shown[i % 2] : ~0u;
    }
  }
  hide_logits(scores, 0, visible[0]);
  hide_logits(scores, 1, visible[1]);
}

// What a consumer keeps of its item from step to step, all of it the same in every lane.
class StepRules {
 public:
  __device__ StepRules(const Problem& p, const Item& item)
      : key_(uniform(item.top_key)), first_plain_key_(uniform(item.first_plain_key)),
        end_plain_key_(uniform(item.end_plain_key)), factor_(p.is_capped() ? p.softcap * kLog2E : uniform(item.factor)),
        reshapes_(p.is_biased() || !(factor_ > 0)) {}

  // It must come before all else that is done to a step's scores.
  __device__ static void cap(const Problem& p, const Item& item, Scores& scores) {
    if (!kLatent && p.is_capped()) [[unlikely]]
      cap_scores(scores, item.factor);
  }

  __device__ bool is_plain(const Presence& presence) const { return !reshapes_ & shows_all(presence); }

  // Tries to weigh a plain step under the present maxima. If it succeeds, it moves on to the next step.
  __device__ bool try_weigh(const Scores& scores, Softmax& softmax, Weights& weights) {
    if (!softmax.try_weigh(scores, factor_, weights)) return false;
    key_ -= kKeys;
    return true;
  }

  // Turns any step's scores into weights, and moves on to the next step.
  __device__ Decay weigh(const Problem& p, const Item& item, WarpTile tile, const Presence& presence, Scores& scores,
                         Softmax& softmax, Weights& weights) {
    // A plain step comes here after `try_weigh` has failed. Under a bias the maxima may rise at every step.
    constexpr bool kMayTry = tier::kWgmma && kQkDim < 512;  // The widest heads have no registers for it.
    const bool worth_a_try = kMayTry && !is_plain(presence) && !p.is_biased() && softmax.has_maxima();
    const float factor = reshape(p, item, tile, presence, scores);
    if (__all_sync(kAllLanes, worth_a_try) && softmax.try_weigh(scores, factor, weights)) return {};
    const Decay decay = softmax.weigh(scores, factor);
    pack_weights<Element>(weights, scores);
    return decay;
  }

  // Biases and masks the scores, and moves on to the next step. Times the result they are logits.
  __device__ float reshape(const Problem& p, const Item& item, WarpTile tile, const Presence& presence,
                           Scores& scores) {
    float remaining = factor_;
    if (reshapes_) [[unlikely]] {
      if constexpr (kExtras) bias_scores(p, item, tile, key_of(presence), scores, factor_);
      else Decay{true, {factor_, factor_}}.apply(scores);
      remaining = 1;
    }
    if (!shows_all(presence)) mask_scores(p, item, tile, key_of(presence), presence, scores);
    key_ -= kKeys;
    return remaining;
  }

  // `reshape` for scores that need nothing more.
  __device__ float pass_step() {
    key_ -= kKeys;
    return factor_;
  }

  // How many of the first step's keys must be multiplied for the tile's rows up to `last_row`; perhaps more than all.
  __device__ int live_keys(const Problem& p, const Item& item, int last_row) const {
    if (kSkips || reshapes_ || p.is_capped() || p.has_mask_bits()) return kKeys;
    return uniform(item.request.end_key(p, item.place(p, last_row).query)) - key_;
  }

  // `weigh` for a first step that is cut to those keys. It leaves the other weights as they are.
  template <int kFragments>
  __device__ void weigh_cut(const Problem& p, const Item& item, WarpTile tile, const Presence& presence,
                            float (&scores)[kFragments][4], Softmax& softmax, Weights& weights) {
    mask_scores(p, item, tile, key_of(presence), presence, scores);
    softmax.weigh(scores, pass_step());
    pack_weights<Element>(reinterpret_cast<uint32_t (&)[kFragments / 2][4]>(weights), scores);
  }

 private:
  __device__ int key_of(const Presence& presence) const { return kSkips ? presence.step.key() : key_; }

  __device__ bool shows_all(const Presence& presence) const {
    const int key = key_of(presence);
    const bool is_whole = presence.all() & !presence.step.is_cut();
    return __all_sync(kAllLanes, is_whole & key >= first_plain_key_ & key < end_plain_key_);
  }

  int key_, first_plain_key_, end_plain_key_;
  float factor_;
  bool reshapes_;
};

}  // namespace neve::prefill

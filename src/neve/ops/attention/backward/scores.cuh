// From a warp's S and dP to its P and dS. A fragment's rows are resident rows, and its columns streamed ones.
#pragma once

#include "schedule.cuh"

namespace neve::backward {

template <class Pass>
class WarpScores {
  using Scores = typename Pass::Scores;
  using Stats = StepStats<Pass::kRows>;
  static constexpr int kOwnScores = Pass::kRows / 2;

 public:
  __device__ WarpScores(const Problem& p, const Share<Pass>& share, int first_resident)
      : p_(p), share_(share), first_resident_(first_resident) {
    const int last_own = first_resident + 15;
    plain_ = {share.met_by(p, last_own).first,
              last_own < share.resident_rows() ? share.met_by(p, first_resident).end : 0};
    if constexpr (!Pass::kHoldsKeys) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int token = p.first_token(share.request) + min(resident_row(row), share.resident_rows() - 1);
        own_stats_[row] = p.stats[token * p.q_heads.value + share.head];
      }
    }
  }

  // Leaves P in `scores`, and dS in `packed`. The two functions return once `scores` holds S, and `slopes` dP.
  template <class AwaitScores, class AwaitSlopes>
  __device__ void differentiate(Step step, const Stats& stats, Scores& scores, Scores& slopes,
                                typename Pass::Packed& packed, AwaitScores await_scores,
                                AwaitSlopes await_slopes) const {
    const auto center_slopes = [&](const Statistic& delta) {
      if constexpr (Pass::kOfScores) {
        await_slopes();
        delta.apply(slopes, [](float slope, float delta) { return slope - delta; });
      }
    };
#if EXTRAS
    await_scores();
    center_slopes(read(stats.delta, &RowStats::delta));
    make_logits(step, scores, slopes);
    read(stats.lse, &RowStats::lse).apply(scores, [](float logit, float lse) { return logit - lse; });
    // Beside a huge bias a logit may round differently here than in the forward pass, so weights are capped at 1.
    const auto weight = [](float exponent, float log_sum) { return ex2(min_nan(exponent - log_sum, 0)); };
    read(stats.log_sum, &RowStats::log_sum).apply(scores, weight);
#else
    // Each statistic is read before its product is awaited, which is 2 to 4% faster on an H100.
    const Statistic lse = read(stats.lse, &RowStats::lse);
    const float factor = p_.scale * kLog2E;
    await_scores();
    lse.apply(scores, [&](float score, float lse) { return ex2(fmaf(score, factor, -lse)); });
    const Statistic delta = read(stats.delta, &RowStats::delta);
#endif
    // The branch also keeps ptxas from moving the wait for dP above the exponentials.
    if (step.row < plain_.first || step.row + Pass::kRows > plain_.end) [[unlikely]]
      hide(step, scores);
#if !EXTRAS
    center_slopes(delta);
#endif
    if constexpr (Pass::kOfScores) {
#pragma unroll
      for (int i = 0; i < kOwnScores; ++i) slopes[i / 4][i % 4] *= scores[i / 4][i % 4];
      pack_weights<Element>(packed, slopes);
    }
  }

 private:
  // A number for each of the lane's queries, which are its columns or its two rows.
  struct Statistic {
    Vector<float, 4> runs[Pass::kHoldsKeys ? Pass::kRows / 16 : 1];

    template <class Function>
    __device__ void apply(Scores& values, Function function) const {
#pragma unroll
      for (int i = 0; i < kOwnScores; ++i) {
        const float of_query = Pass::kHoldsKeys ? runs[i / 8][i / 4 % 2 * 2 + i % 2] : runs[0][i % 4 / 2];
        values[i / 4][i % 4] = function(values[i / 4][i % 4], of_query);
      }
    }
  };

  __device__ Statistic read(const Vector<float, 4>* of_step, float RowStats::* of_row) const {
    Statistic found;
    if constexpr (Pass::kHoldsKeys) {
#pragma unroll
      for (int run = 0; run < Pass::kRows / 16; ++run) found.runs[run] = of_step[4 * run + threadIdx.x % 4];
    } else {
      found.runs[0] = {own_stats_[0].*of_row, own_stats_[1].*of_row};
    }
    return found;
  }

  __device__ int resident_row(int row) const { return first_resident_ + row * 8 + threadIdx.x % 32 / 4; }

  __device__ void hide(Step step, Scores& weights) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Range met = resident_row(row) < share_.resident_rows() ? share_.met_by(p_, resident_row(row)) : Range{};
      uint32_t visible[ceil_div(Pass::kRows, 32)];
#pragma unroll
      for (int word = 0; word < ceil_div(Pass::kRows, 32); ++word) {
        visible[word] = range_bits(met.first - step.row - 32 * word, met.end - step.row - 32 * word);
      }
      hide_logits(weights, row, visible, 0);
    }
  }

  // Leaves logits in base 2, and multiplies `slopes` by the cap's derivative.
  __device__ void make_logits(Step step, Scores& scores, Scores& slopes) const {
    if (p_.softcap != 0) {
      cap_scores(scores, p_.scale);
#pragma unroll
      for (int i = 0; i < kOwnScores * Pass::kOfScores; ++i) {
        slopes[i / 4][i % 4] *= fmaf(scores[i / 4][i % 4], -scores[i / 4][i % 4], 1);
      }
    }
    const float factor = (p_.softcap != 0 ? p_.softcap : p_.scale) * kLog2E;
#pragma unroll
    for (int i = 0; i < kOwnScores; ++i) scores[i / 4][i % 4] *= factor;

    const Request& r = share_.request;
    const int head = Pass::kHoldsKeys ? step.head : share_.head;
    const auto add = [&](auto bias) {
#pragma unroll
      for (int i = 0; i < kOwnScores; ++i) {
        const int row = resident_row(i % 4 / 2), column = step.row + first_own_key() + i / 4 * 8 + i % 2;
        const int query = Pass::kHoldsKeys ? column : row, key = Pass::kHoldsKeys ? row : column;
        scores[i / 4][i % 4] = fmaf(bias(query, key), kLog2E, scores[i / 4][i % 4]);
      }
    };
    if (p_.alibi_slopes.data) {
      const float slope = -p_.alibi_slopes.at(r.index, head);
      add([&](int query, int key) { return slope * abs(r.position(query) - key); });
    }
    const auto add_mask = [&]<class T>(T) {
      add([&](int query, int key) {
        return p_.mask.added<T>(p_.mask.dense_row(r, min(query, r.queries - 1), head), key);
      });
    };
    if (p_.mask.kind == Mask::kAdded32) add_mask(float());
    else if (p_.mask.kind == Mask::kAdded16) add_mask(Element());
    else if (p_.mask.kind != Mask::kNone) add_mask(bool());
  }

  const Problem& p_;
  const Share<Pass>& share_;
  int first_resident_;
  Range plain_;  // The streamed rows that all the warp's resident rows meet.
  RowStats own_stats_[2];
};

}  // namespace neve::backward

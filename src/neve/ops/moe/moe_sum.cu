// A token's experts' results, weighted and added in the order of its choices, and then its addends: a source for
// neve/rows/loop.cuh.
#include <neve/expert_addends.cuh>
#include <neve/rows/loop.cuh>

#include "choices.cuh"

namespace neve::moe {

using namespace rows;
using Element = DTYPE;

// With a map most results are elsewhere, and are not read. Without one the loads need not wait for the ids.
template <bool kAwaitsIds>
struct Source {
  static constexpr bool kNormalizes = false;
  Rows<const Element, 2> results;
  FloatTable weights;
  Choices choices;
  ExpertAddends<Element> addends;
  int per_token;

  template <class Share>
  __device__ void read(const Share& share, typename Share::Values& sums, bool) const {
    constexpr int kAtOnce = 8;
    const int token = share.place.row;
#pragma unroll
    for (Run& sum : sums) sum = {};
    for (int first = 0; first < per_token; first += kAtOnce) {
      Words<kRun * sizeof(Element)> runs[kAtOnce][kHeld];
      float factors[kAtOnce];
      bool counts[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const bool exists = first + j < per_token;
        counts[j] = exists && choices.at(token, first + j) >= 0;
        factors[j] = exists ? weights.at(token, first + j) : 0;
#pragma unroll
        for (int i = 0; i < kHeld; ++i)
          runs[j][i] = share.load_if(kAwaitsIds ? counts[j] : exists, results.row(token, first + j), i);
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
#pragma unroll
        for (int i = 0; i < kHeld && counts[j]; ++i) {
          const auto add = [&](float sum, float value) { return fmaf(value, factors[j], sum); };
          combine(sums[i], to_floats<Element>(runs[j][i]), add);
        }
      }
    }
    if (addends.shared.data) add(share, sums, addends.shared.row(token), addends.factor_of_shared(token));
    if (addends.residual.data) add(share, sums, addends.residual.row(token), 1);
  }

  template <class Share>
  __device__ static void add(const Share& share, typename Share::Values& sums, const Element* row, float factor) {
    typename Share::Values values;
    share.load_all(row, values);
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      combine(sums[i], values[i], [&](float sum, float value) { return fmaf(value, factor, sum); });
  }
};

// `results` is [tokens, choices, width].
void moe_sum(Tensor results, Tensor weights, Tensor ids, Tensor expert_map, Tensor shared, Tensor shared_gate,
             Tensor residual, Tensor out, int64_t experts) {
  const auto launch = [&]<bool kAwaitsIds>() {
    const Source<kAwaitsIds> source{Rows<const Element, 2>(results), FloatTable(weights, 0),
                                    Choices(ids, expert_map, experts),
                                    ExpertAddends<Element>(shared, shared_gate, residual), int(ids.size(1))};
    launch_rows<true>(Launcher(out), Shape(out, out.size(1)), source, PlainOutput<Element>(out),
                      in_whole_runs({results, shared, residual}));
  };
  if (expert_map) launch.operator()<true>();
  else launch.operator()<false>();
}

}  // namespace neve::moe

NEVE_EXPORT(moe_sum, neve::moe::moe_sum)

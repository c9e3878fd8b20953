// A token's experts' results, weighted and added in the order of its choices: a source for neve/rows/loop.cuh.
#include <neve/rows/loop.cuh>

#include "choices.cuh"

namespace neve::moe {

using namespace rows;
using Element = DTYPE;

struct Source {
  static constexpr bool kNormalizes = false;
  Rows<const Element, 2> results;
  PerHead weights;
  Choices choices;
  int per_token;

  template <class Share>
  __device__ void read(const Share& share, typename Share::Values& sums, bool) const {
    constexpr int kAtOnce = 4;
    const int token = share.place.row;
#pragma unroll
    for (Run& sum : sums) sum = {};
    for (int first = 0; first < per_token; first += kAtOnce) {
      Words<kRun * sizeof(Element)> runs[kAtOnce][kHeld];
      float factors[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const bool counts = first + j < per_token && choices.at(token, first + j) >= 0;
        factors[j] = counts ? weights.at(token, first + j) : 0;
#pragma unroll
        for (int i = 0; i < kHeld; ++i) runs[j][i] = share.load_if(counts, results.row(token, first + j), i);
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          const auto add = [&](float sum, float value) { return fmaf(value, factors[j], sum); };
          combine(sums[i], to_floats<Element>(runs[j][i]), add);
        }
      }
    }
  }
};

// `results` is [tokens, choices, width].
void moe_sum(Tensor results, Tensor weights, Tensor ids, Tensor expert_map, Tensor out, int64_t experts) {
  const Source source{Rows<const Element, 2>(results), PerHead(weights, 0), Choices(ids, expert_map, experts),
                      int(ids.size(1))};
  launch_rows<true>(Launcher(out), Shape(out, out.size(1)), source, PlainOutput<Element>(out),
                    in_whole_runs({results}));
}

}  // namespace neve::moe

NEVE_EXPORT(moe_sum, neve::moe::moe_sum)

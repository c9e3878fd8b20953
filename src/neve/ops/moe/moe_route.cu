// Chooses each token's experts. A warp takes a token and holds its logits; each choice is two warp-wide reductions.
// Latency bounds it.
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/reduce.cuh>

#include "choices.cuh"

namespace neve::moe {

constexpr int kWarps = 4;

// The order is that of SCORES in moe_route.py.
enum class Score { kSoftmax, kSigmoid, kSqrtSoftplus };

struct Routing {
  FloatTable logits, bias, shared_gate;
  Indices given;  // The experts, if they are chosen already.
  Rows<float, 1> weights;
  Rows<int, 1> ids;
  int tokens, experts, top_k, groups, top_groups;
  Divisor group_size;
  Score score;
  bool renormalizes;
  float scale;
};

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Keys have the order of their floats, with NaN as -infinity. 0 is below them all.
__device__ inline uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(fmaxf(value, -kInfinity) + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ inline float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// Takes the largest key out, the first if several are equal. A lane has the experts lane + 32 i.
template <int kHeld>
__device__ inline int take_best(uint32_t (&keys)[kHeld], uint32_t& best) {
  uint32_t lane_best = 0;
  int expert = 0;
#pragma unroll
  for (int i = kHeld - 1; i >= 0; --i) {
    if (keys[i] >= lane_best) {
      lane_best = keys[i];
      expert = threadIdx.x % 32 + 32 * i;
    }
  }
  best = redux_max(lane_best);
  expert = redux_min(lane_best == best ? expert : kMostExperts);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) keys[i] = threadIdx.x % 32 + 32 * i == expert ? 0 : keys[i];
  return expert;
}

// A group counts by its best expert, or with a bias by its best two.
template <int kHeld>
__device__ inline void keep_best_groups(const Routing& p, uint32_t (&keys)[kHeld]) {
  const int lane = threadIdx.x % 32;
  const auto group_of = [&](int i) { return p.group_size.divide(lane + 32 * i).quotient; };
  uint32_t of_group[1] = {}, best, second;
  for (int group = 0; group < p.groups; ++group) {
    uint32_t members[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) members[i] = group_of(i) == group ? keys[i] : 0;
    take_best(members, best);
    if (p.bias.data && p.group_size.value > 1) {
      take_best(members, second);
      best = key_of(value_of(best) + value_of(second));
    }
    if (lane == group) of_group[0] = best;
  }
  uint32_t kept = 0;
  for (int i = 0; i < p.top_groups; ++i) kept |= 1u << take_best(of_group, best);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) keys[i] = keys[i] && kept >> group_of(i) & 1 ? keys[i] : 0;
}

template <int kHeld>
__global__ void __launch_bounds__(32 * kWarps) route_kernel(const __grid_constant__ Routing p) {
  const int lane = threadIdx.x % 32, token = blockIdx.x * kWarps + threadIdx.x / 32;
  int own[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) own[i] = min(lane + 32 * i, p.experts - 1);
  admit_next_kernel();
  await_previous_kernel();
  if (token >= p.tokens) return;

  float logits[kHeld], biases[kHeld], largest = -kInfinity, total = 0;
  p.logits.gather(logits, token, own);
  p.bias.gather(biases, 0, own);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (lane + 32 * i >= p.experts) logits[i] = -kInfinity;
    largest = fmaxf(largest, logits[i]);
  }
  if (p.score == Score::kSoftmax) {
    largest = warp_reduce(largest, Max());
#pragma unroll
    for (int i = 0; i < kHeld; ++i) total += expf(logits[i] - largest);
    total = warp_reduce(total, Sum());
  }
  const auto score = [&](float logit) {
    if (p.score == Score::kSqrtSoftplus) return sqrtf(max_nan(logit, 0) + log1pf(expf(-fabsf(logit))));
    return p.score == Score::kSigmoid ? sigmoid(logit) : expf(logit - largest) / total;
  };

  // Without a bias the logits have the scores' order, and tell apart more of them.
  uint32_t keys[kHeld], best;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int expert = lane + 32 * i;
    keys[i] = expert >= p.experts ? 0 : key_of(p.bias.data ? score(logits[i]) + biases[i] : logits[i]);
  }
  if (p.top_groups < p.groups) keep_best_groups(p, keys);

  int chosen = p.given && lane < p.top_k ? p.given.at(token, lane) : -1;
  for (int choice = 0; choice < p.top_k && !p.given; ++choice) {
    const int expert = take_best(keys, best);
    if (lane == choice) chosen = expert;
  }
  if (chosen < 0 || chosen >= p.experts) chosen = -1;
  float weight = chosen >= 0 ? score(p.logits.at(token, chosen)) : 0;
  if (p.renormalizes) weight /= warp_reduce(weight, Sum()) + 1e-20f;
  if (lane >= p.ids.width) return;
  const int shared = lane - p.top_k;
  p.weights.row(token)[lane] = shared < 0           ? weight * p.scale
                               : p.shared_gate.data ? sigmoid(p.shared_gate.at(token, shared))
                                                    : 1;
  p.ids.row(token)[lane] = shared < 0 ? chosen : p.experts + shared;
}

// The columns of `ids` from `top_k` on are the shared experts'.
void moe_route(Tensor logits, Tensor bias, Tensor chosen, Tensor shared_gate, Tensor weights, Tensor ids, int64_t top_k,
               int64_t score, bool renormalize, int64_t groups, int64_t top_groups, double scale) {
  if (!ids) return;
  const int tokens = logits.size(0), experts = logits.size(1), blocks = ceil_div(tokens, kWarps);
  const Routing p{.logits = FloatTable(logits, 0),
                  .bias = FloatTable(bias, 0),
                  .shared_gate = FloatTable(shared_gate, 0),
                  .given = Indices(chosen),
                  .weights = Rows<float, 1>(weights),
                  .ids = Rows<int, 1>(ids),
                  .tokens = tokens,
                  .experts = experts,
                  .top_k = int(top_k),
                  .groups = int(groups),
                  .top_groups = int(top_groups),
                  .group_size = Divisor(experts / groups),
                  .score = static_cast<Score>(score),
                  .renormalizes = renormalize,
                  .scale = float(scale)};
  const Launcher launcher(ids);
  // Its SM keeps its shared memory free, for a block of the experts' kernel that starts meanwhile.
  const auto launch = [&]<int kHeld>() {
    launcher.launch_within<route_kernel<kHeld>, 0>(blocks, 1, 32 * kWarps, 0, p);
  };
  if (experts <= 128) launch.operator()<4>();
  else if (experts <= 384) launch.operator()<12>();
  else launch.operator()<kMostExperts / 32>();
}

}  // namespace neve::moe

NEVE_EXPORT(moe_route, neve::moe::moe_route)

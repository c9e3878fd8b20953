// Rotary embeddings in place, and with APPENDS all that a layer does before attention: the norm of each head of q
// and k, the rotation, and the write of k and v to the cache.
//
// Layouts   q, k and v are [batch, tokens, heads, width]; cos and sin are [positions, pairs] or [batch, tokens, pairs].
// Roofline  Memory: q and k are read and written once. For a decoding step, the launch.
// Teams     Up to 32 lanes take two heads of one tensor, which share their angles. A lane takes a unit at a time: two
//           runs, which hold the partners of its pairs, or columns that do not turn.
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/rows/angles.cuh>
#include <neve/rows/cache_write.cuh>

namespace neve::rope {

using namespace rows;
using Element = DTYPE;
constexpr int kThreads = 128, kHeads = 2;
constexpr int kElementsAhead = 1 << 20;  // This distance of prefetching was the fastest on an H200.

// One of q, k and v.
struct Part {
  Rows<Element, 3> x{};
  int heads = 0, teams = 0;
  int pairs;  // None for v.
  Operand<const Element> weight;
  CacheWriter<Element> cache;

  Part(Tensor tensor, int pairs, Tensor weight, Tensor cache_tensor, FloatTable scale)
      : pairs(pairs), weight(weight), cache(cache_tensor, scale) {
    if (tensor) {
      x = Rows<Element, 3>(tensor);
      heads = tensor.size(tensor.rank() - 2);
      teams = ceil_div(heads, kHeads);
    }
  }
};

struct Problem {
  Part parts[3];
  Angles<Element> angles;
  Indices slots;
  Divisor tokens, teams_per_token;
  int teams, log_team;
  int tokens_ahead;
  float eps, weight_offset;
  bool interleaved;
};

// A lane's columns of two heads.
template <int kCount>
struct Columns {
  int columns[2];
  Words<kCount * sizeof(Element)> runs[kHeads][2];

  __device__ Columns(const Problem& p, const Part& part, int unit) {
    const bool split = unit * kCount < part.pairs && !p.interleaved;
    columns[0] = unit * kCount << !split;
    columns[1] = columns[0] + (split ? part.pairs : kCount);
  }

  __device__ void load(Element* const (&rows)[kHeads], const int (&widths)[kHeads]) {
#pragma unroll
    for (int i = 0; i < 2 * kHeads; ++i)
      runs[i / 2][i % 2] = load_run<kCount, true>(rows[i / 2] + columns[i % 2], widths[i / 2] - columns[i % 2]);
  }
};

template <int kCount>
__device__ inline void rotate(Vector<float, kCount> (&values)[2], Vector<float, kCount> cos, Vector<float, kCount> sin,
                              bool interleaved) {
  if (interleaved) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; i += 2)
      turn(values[i / kCount][i % kCount], values[(i + 1) / kCount][(i + 1) % kCount], cos[i / 2], sin[i / 2]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) turn(values[0][i], values[1][i], cos[i], sin[i]);
  }
}

// Left to itself, ptxas spills a register of the widest kernel that appends to fit a fifth block on an SM.
template <int kCount, bool kHasAxes>
__global__ void __launch_bounds__(kThreads, APPENDS&& kCount == 8 && !kHasAxes ? 4 : 0)
    rope_kernel(const __grid_constant__ Problem p) {
  const int team_size = 1 << p.log_team, lane = threadIdx.x & (team_size - 1);
  const uint32_t team = blockIdx.x * (kThreads >> p.log_team) + (threadIdx.x >> p.log_team);
  auto [flat_token, own_team] = p.teams_per_token.divide(min(team, p.teams - 1));
  const auto [batch, token] = p.tokens.divide(flat_token);
  int which = 0;
#pragma unroll
  for (int i = 0; i < 1 + APPENDS; ++i) {
    if (which == i && own_team >= p.parts[i].teams) {
      own_team -= p.parts[i].teams;
      ++which;
    }
  }
  const Part& part = p.parts[which];
  const int width = APPENDS ? part.x.width : 2 * part.pairs, units = ceil_div(width, 2 * kCount);
  Element* rows[kHeads];
  int widths[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    rows[h] = part.x.row(batch, token, own_team * kHeads + h);
    widths[h] = team < p.teams && own_team * kHeads + h < part.heads ? width : 0;
  }
  admit_next_kernel();
  await_previous_kernel();

  const int64_t position = kHasAxes ? 0 : p.angles.position(batch, token);
  const int64_t slot = APPENDS && part.cache.capacity ? p.slots.exact(0, token) : -1;
  if (token + p.tokens_ahead < p.tokens.value) {
    const int column = lane * (kLineBytes / sizeof(Element));
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (column < widths[h]) prefetch_l2(rows[h] + p.tokens_ahead * part.x.strides[1] + column);
    }
  }
  float factors[kHeads] = {};
  if (APPENDS && (p.parts[0].weight.data || p.parts[1].weight.data)) {
#pragma unroll 1
    for (int index = lane; index < units; index += team_size) {
      Columns<kCount> unit(p, part, index);
      unit.load(rows, widths);
#pragma unroll
      for (int i = 0; i < 2 * kHeads; ++i) {
        for (const float value : to_floats<Element>(unit.runs[i / 2][i % 2]).values)
          factors[i / 2] = fmaf(value, value, factors[i / 2]);
      }
    }
#pragma unroll
    for (float& factor : factors)
      factor = inverse_rms<Element>(lanes_reduce(factor, team_size, Sum()), __frcp_rn(width), p.eps);
  }

#pragma unroll 1
  for (int index = lane; index < units; index += team_size) {
    Columns<kCount> unit(p, part, index);
    unit.load(rows, widths);
    const bool normalizes = APPENDS && part.weight.data;
    const bool turns = index * kCount < part.pairs && (kHasAxes || p.angles.has(position));
    Angles<Element>::OfPairs<kCount> angles;
    if (turns) {
      angles = kHasAxes ? p.angles.on_axes<kCount>(batch, token, index * kCount)
                        : p.angles.at<kCount>(batch, position, index * kCount);
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      Vector<float, kCount> values[2] = {to_floats<Element>(unit.runs[h][0]), to_floats<Element>(unit.runs[h][1])};
      if (normalizes) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const auto weights = load_floats<Element, kCount, true>(part.weight.data, unit.columns[i], part.weight.wide,
                                                                  width - unit.columns[i]);
          combine(values[i], weights,
                  [&](float value, float weight) { return __fmul_rn(value * (weight + p.weight_offset), factors[h]); });
        }
      }
      if (turns) rotate(values, angles.cos, angles.sin, p.interleaved);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (unit.columns[i] >= widths[h]) continue;
        const auto rounded = from_floats<Element>(values[i]);
        if (turns || normalizes) store_run<true>(rows[h] + unit.columns[i], rounded);
        if (APPENDS && part.cache.has(slot))
          part.cache.write(part.cache.place(slot, own_team * kHeads + h, unit.columns[i]), rounded);
      }
    }
  }
}

// A tensor that is updated in place is passed as an input and as an output, which XLA requires.
void rope(Tensor cos, Tensor sin, Tensor positions, Tensor axes, Tensor v, Tensor slots, Tensor q_weight,
          Tensor k_weight, Tensor k_scales, Tensor v_scales, Tensor q_before, Tensor k_before, Tensor k_cache_before,
          Tensor v_cache_before, Tensor q, Tensor k, Tensor k_cache, Tensor v_cache, bool interleaved, double eps,
          double weight_offset, double k_scale, double v_scale) {
  if (!q && !k) return;
  const Tensor none(nullptr);
  const int pairs = cos.size(cos.rank() - 1);
  Problem p{
      {Part(q, pairs, q_weight, none, FloatTable()), Part(k, pairs, k_weight, k_cache, FloatTable(k_scales, k_scale)),
       Part(v, 0, none, v_cache, FloatTable(v_scales, v_scale))},
      Angles<Element>(cos, sin, positions, axes),
      Indices(slots)};
  p.tokens = Divisor(q.size(q.rank() - 3));
  p.teams_per_token = Divisor(p.parts[0].teams + p.parts[1].teams + p.parts[2].teams);
  p.teams = (q.rank() == 4 ? q.size(0) : 1) * p.tokens.value * p.teams_per_token.value;
  p.eps = eps;
  p.weight_offset = weight_offset;
  p.interleaved = interleaved;

  const auto fits = [&](int count) {
    const std::initializer_list<Tensor> all = {q, k, v, cos, sin, q_weight, k_weight, k_cache, v_cache};
    return std::all_of(all.begin(), all.end(),
                       [&](Tensor x) { return !x || x.rows_aligned(count * x.dtype().bits / 8); });
  };
  const auto launch = [&]<int kCount, bool kHasAxes = false>() {
    const int width = APPENDS ? q.size(q.rank() - 1) : 2 * pairs;
    p.log_team = floor_log2(std::min(std::bit_ceil<uint32_t>(ceil_div(width, 2 * kCount)), 32u));
    p.tokens_ahead = ceil_div<int64_t>(kElementsAhead, int64_t{p.teams_per_token.value} * kHeads * width);
    Launcher(q).launch<rope_kernel<kCount, kHasAxes>>(ceil_div<int64_t>(p.teams, kThreads >> p.log_team), kThreads, p);
  };
  if (axes && fits(8)) launch.template operator()<8, true>();
  else if (axes) launch.template operator()<1, true>();
  else if (fits(8)) launch.template operator()<8>();
  else if (fits(4)) launch.template operator()<4>();
  else launch.template operator()<1>();
}

}  // namespace neve::rope

NEVE_EXPORT(rope, neve::rope::rope)

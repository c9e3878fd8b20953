// Rotary embeddings in place, and with APPENDS all that a layer does before attention: the norm of each head of q
// and k, the rotation, and the write of k and v to the cache.
//
// Layouts   q, k and v are [batch, tokens, heads, width]; cos and sin are [positions, pairs] or [batch, tokens, pairs].
// Roofline  Memory: q and k are read and written once. For a decoding step, the launch.
// Teams     Up to 32 lanes take two heads of one tensor, which share their angles. A lane takes a unit at a time: two
//           runs, which hold the partners of its pairs, or columns that do not turn.
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/rows/codes.cuh>

namespace neve::rope {

using namespace rows;
using Element = DTYPE;
constexpr int kThreads = 128, kHeads = 2;
constexpr int kElementsAhead = 1 << 20;  // This distance of prefetching was the fastest on an H200.

enum class Format { kPlain, kE4m3, kE5m2 };

// One of q, k and v.
struct Part {
  Rows<Element, 3> x{};
  int heads = 0, teams = 0;
  int pairs;  // None for v.
  Operand<const Element> weight;
  Rows<uint8_t, 3> cache{};  // Its strides are in elements.
  PerHead cache_scale;

  Part(Tensor tensor, int pairs, Tensor weight, Tensor cache_tensor, PerHead scale)
      : pairs(pairs), weight(weight), cache_scale(scale) {
    if (tensor) {
      x = Rows<Element, 3>(tensor);
      heads = tensor.size(tensor.rank() - 2);
      teams = ceil_div(heads, kHeads);
    }
    if (cache_tensor) cache = Rows<uint8_t, 3>(cache_tensor);
  }
};

struct Problem {
  Part parts[3];
  Operand<const Element> cos, sin;
  Indices positions, slots;
  int64_t table_rows, capacity;
  Divisor tokens, teams_per_token, page_size;
  int teams, log_team;
  int tokens_ahead;
  float eps;
  bool interleaved;
  Format format;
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
  const auto turn = [&](float& a, float& b, int pair) {
    const float turned = fmaf(a, cos[pair], -(b * sin[pair]));
    b = fmaf(b, cos[pair], a * sin[pair]);
    a = turned;
  };
  if (interleaved) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; i += 2)
      turn(values[i / kCount][i % kCount], values[(i + 1) / kCount][(i + 1) % kCount], i / 2);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) turn(values[0][i], values[1][i], i);
  }
}

// Gives the bits that append_kv does.
template <int kCount>
__device__ inline void append(const Problem& p, const Part& part, int64_t slot, int head, int column,
                              Vector<float, kCount> values) {
  const float scale = part.cache_scale[head];
  if (scale != 1) {
#pragma unroll
    for (float& value : values.values) value /= scale;
  }
  const auto [page, row] = p.page_size.divide(slot);
  const int64_t offset = part.cache.row(page, row, head) - part.cache.data + column;
  if (p.format == Format::kPlain)
    store_run<true>(reinterpret_cast<Element*>(part.cache.data) + offset, from_floats<Element>(values));
  else if (p.format == Format::kE4m3) store_run<true>(part.cache.data + offset, encode_fp8<float8_e4m3fn>(values));
  else store_run<true>(part.cache.data + offset, encode_fp8<float8_e5m2>(values));
}

template <int kCount>
__global__ void __launch_bounds__(kThreads) rope_kernel(const __grid_constant__ Problem p) {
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

  const int64_t position = p.positions ? p.positions.exact(batch, token) : token;
  const int64_t slot = APPENDS && part.cache.data ? p.slots.exact(0, token) : -1;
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
    const bool turns = index * kCount < part.pairs && (!p.positions || (position >= 0 && position < p.table_rows));
    const Place angle{static_cast<int>(position), !p.positions, {0, 0, batch}};
    Vector<float, kCount> cos, sin;
    if (turns) {
      const auto load = [&](bool wide) {
        cos = load_floats<Element, kCount, true>(p.cos.data, p.cos.strides(angle) + index * kCount, wide);
        sin = load_floats<Element, kCount, true>(p.sin.data, p.sin.strides(angle) + index * kCount, wide);
      };
      if (p.cos.wide) load(true);
      else load(false);
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      Vector<float, kCount> values[2] = {to_floats<Element>(unit.runs[h][0]), to_floats<Element>(unit.runs[h][1])};
      if (normalizes) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const auto weights = load_floats<Element, kCount, true>(part.weight.data, unit.columns[i], part.weight.wide,
                                                                  width - unit.columns[i]);
          combine(values[i], weights, [&](float value, float weight) { return __fmul_rn(value * weight, factors[h]); });
        }
      }
      if (turns) rotate(values, cos, sin, p.interleaved);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (unit.columns[i] >= widths[h]) continue;
        const auto rounded = from_floats<Element>(values[i]);
        if (turns || normalizes) store_run<true>(rows[h] + unit.columns[i], rounded);
        if (APPENDS && slot >= 0 && slot < p.capacity)
          append(p, part, slot, own_team * kHeads + h, unit.columns[i], to_floats<Element>(rounded));
      }
    }
  }
}

// A tensor that is updated in place is passed as an input and as an output, which XLA requires.
void rope(Tensor cos, Tensor sin, Tensor positions, Tensor v, Tensor slots, Tensor q_weight, Tensor k_weight,
          Tensor k_scales, Tensor v_scales, Tensor q_before, Tensor k_before, Tensor k_cache_before,
          Tensor v_cache_before, Tensor q, Tensor k, Tensor k_cache, Tensor v_cache, bool interleaved, double eps,
          double k_scale, double v_scale) {
  if (!q && !k) return;
  const Tensor none(nullptr);
  const int pairs = cos.size(cos.rank() - 1);
  Problem p{{Part(q, pairs, q_weight, none, PerHead()), Part(k, pairs, k_weight, k_cache, PerHead(k_scales, k_scale)),
             Part(v, 0, none, v_cache, PerHead(v_scales, v_scale))},
            Operand<const Element>(cos),
            Operand<const Element>(sin),
            Indices(positions),
            Indices(slots),
            cos.size(0)};
  p.tokens = Divisor(q.size(q.rank() - 3));
  p.teams_per_token = Divisor(p.parts[0].teams + p.parts[1].teams + p.parts[2].teams);
  p.teams = (q.rank() == 4 ? q.size(0) : 1) * p.tokens.value * p.teams_per_token.value;
  p.eps = eps;
  p.interleaved = interleaved;
  if (k_cache) {
    p.page_size = Divisor(k_cache.size(1));
    p.capacity = k_cache.size(0) * k_cache.size(1);
    p.format = k_cache.dtype().bits > 8                   ? Format::kPlain
               : k_cache.dtype().code == kDLFloat8_e4m3fn ? Format::kE4m3
                                                          : Format::kE5m2;
  }

  const auto fits = [&](int count) {
    const std::initializer_list<Tensor> all = {q, k, v, cos, sin, q_weight, k_weight, k_cache, v_cache};
    return std::all_of(all.begin(), all.end(),
                       [&](Tensor x) { return !x || x.rows_aligned(count * x.dtype().bits / 8); });
  };
  const auto launch = [&]<int kCount>() {
    const int width = APPENDS ? q.size(q.rank() - 1) : 2 * pairs;
    p.log_team = floor_log2(std::min(std::bit_ceil<uint32_t>(ceil_div(width, 2 * kCount)), 32u));
    p.tokens_ahead = ceil_div<int64_t>(kElementsAhead, int64_t{p.teams_per_token.value} * kHeads * width);
    Launcher(q).launch<rope_kernel<kCount>>(ceil_div<int64_t>(p.teams, kThreads >> p.log_team), kThreads, p);
  };
  if (fits(8)) launch.template operator()<8>();
  else if (fits(4)) launch.template operator()<4>();
  else launch.template operator()<1>();
}

}  // namespace neve::rope

NEVE_EXPORT(rope, neve::rope::rope)

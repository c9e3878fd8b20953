// A row of logits, or with PROBS of probabilities, and the order of its tokens: by value, then by the lower id.
// Every filter keeps the tokens down to some place in that order.
#pragma once

#include <cfloat>
#include <neve/integer.cuh>
#include <neve/rows/access.cuh>
#include <neve/sampling/mass.cuh>
#include <neve/view.cuh>

namespace neve::sampling {

using Element = DTYPE;
constexpr int kRun = 4;
using Run = Vector<float, kRun>;
// Tokens below this are masked.
constexpr float kLowest = PROBS ? FLT_MIN : -FLT_MAX;

// A logit of +inf, which is what a float16 overflow leaves, counts as the largest finite one.
__device__ inline float saturated(float value) { return PROBS ? value : min_nan(value, FLT_MAX); }

// The earlier token has the larger key.
using Key = uint64_t;

// Below the keys of all tokens that have this value, and above those of any lower one.
__device__ inline Key floor_of(float value) {
  const int bits = __float_as_int(value + 0.f);  // Adding 0 makes -0 tie with 0.
  return Key{bits ^ (bits >> 31 | 0x80000000u)} << 32;
}

__device__ inline float value_of(Key key) {
  const int bits = key >> 32;
  return __uint_as_float(bits ^ (~bits >> 31 | 0x80000000u));
}

struct Row {
  const Element* data;
  int width;
  int id_shift;  // Ids take a key's highest free bits, so that a search among ties wastes no rounds.
  bool aligned;
  const uint32_t* allowed;  // If there is a grammar, a bit for each token. Those without it are masked.

  __device__ Key key(float value, int id) const { return floor_of(value) | ~(static_cast<uint32_t>(id) << id_shift); }
  __device__ int id(Key key) const { return ~static_cast<uint32_t>(key) >> id_shift; }
  __device__ float operator[](int id) const {
    return allowed && !(allowed[id / 32] >> id % 32 & 1) ? -kInfinity : saturated(static_cast<float>(data[id]));
  }

  // Tokens past the end are masked.
  template <int kCount>
  __device__ void load(const int (&columns)[kCount], Run (&runs)[kCount]) const {
    load_unsaturated(columns, runs);
#pragma unroll
    for (int i = 0; i < kCount * kRun; ++i) runs[i / kRun][i % kRun] = saturated(runs[i / kRun][i % kRun]);
  }

  template <int kCount>
  __device__ void load_unsaturated(const int (&columns)[kCount], Run (&runs)[kCount]) const {
    if (aligned) {
      Words<kRun * sizeof(Element)> words[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) words[i] = load_run<kRun, true>(data + columns[i], width - columns[i]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        runs[i] = to_floats<Element>(words[i]);
        if (columns[i] >= width) runs[i] = {{-kInfinity, -kInfinity, -kInfinity, -kInfinity}};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount * kRun; ++i) {
        const int id = columns[i / kRun] + i % kRun;
        runs[i / kRun][i % kRun] = id < width ? static_cast<float>(data[id]) : -kInfinity;
      }
    }
    if (!allowed) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const unsigned column = min(columns[i], width - 1), bits = allowed[column / 32] >> column % 32;
#pragma unroll
      for (int j = 0; j < kRun; ++j) runs[i][j] = bits >> j & 1 ? runs[i][j] : -kInfinity;
    }
  }
};

// [requests, vocabulary], or [requests, nodes, vocabulary].
struct Logits {
  Row first;
  int64_t request_stride, node_stride;
  int64_t allowed_request_stride = 0, allowed_node_stride = 0;
  int requests;
  Divisor nodes;

  Logits(Tensor tensor, Tensor allowed)
      : request_stride(tensor.stride(0)), node_stride(tensor.rank() == 3 ? tensor.stride(1) : 0),
        requests(tensor.size(0)), nodes(tensor.rank() == 3 ? tensor.size(1) : 1) {
    const int width = tensor.size(tensor.rank() - 1);
    first = {tensor.data<const Element>(), width, __builtin_clz(width), tensor.rows_aligned(kRun * sizeof(Element))};
    if (!allowed) return;
    first.allowed = allowed.data<const uint32_t>();
    allowed_request_stride = allowed.stride(0);
    allowed_node_stride = allowed.rank() == 3 ? allowed.stride(1) : 0;
  }

  __device__ Row row(int request, int node) const {
    Row row = first;
    row.data += request * request_stride + node * node_stride;
    row.allowed += request * allowed_request_stride + node * allowed_node_stride;
    return row;
  }
};

// Weighs tokens against one whose value is `top`.
struct Scale {
  float top, factor;

  // `sharpness` is log2(e) over the temperature.
  __device__ static Scale from(float top, float sharpness) { return {top, PROBS ? 1 / top : sharpness}; }

  __device__ float weight(float value) const {
    if (PROBS) return value < kLowest ? 0 : value * factor;
    return ex2((value - top) * factor);
  }

  __device__ Key floor_at(float weight) const {
    return floor_of(fmaxf(PROBS ? weight * top : top + log2f(weight) / factor, kLowest));
  }
};

// What the filters left of a row, and the token drawn from that.
struct alignas(16) Choice {
  Key floor;
  Scale scale;
  float inverse_weight;  // NaN in a row that has no distribution.
  int token;

  __device__ bool is_valid() const { return inverse_weight > 0; }
  __device__ float probability(const Row& row, float value, int id) const {
    return row.key(value, id) >= floor ? scale.weight(value) * inverse_weight : 0;
  }
};

}  // namespace neve::sampling

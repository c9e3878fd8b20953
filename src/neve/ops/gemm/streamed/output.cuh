// Writes a streamed product's pairs, as they are or through an activation.
#pragma once

#include <neve/activation.cuh>

#include "problem.cuh"

namespace neve::gemm::streamed {

// For a pair of adjacent rows of the weight.
__device__ inline void write_pair(const Problem& p, int row, int pair, float2 values) {
  p.out.store_one(p.out.at(0, row, 2 * pair), values.x);
  if (2 * pair + 1 < p.features) p.out.store_one(p.out.at(0, row, 2 * pair + 1), values.y);
}

// What may follow a product. A `kind` below 0 is no activation, and a `limit` of 0 none.
struct Activator {
  bool applies, gated;
  Activation kind;
  float limit;

  Activator(int64_t kind, bool gated, double limit)
      : applies(kind >= 0), gated(applies && gated), kind(static_cast<Activation>(kind)),
        limit(limit == 0 ? kInfinity : limit) {}

  int gap(Tensor w, bool interleaved) const { return gated && !interleaved ? size_from_end(w, 1) / 2 : 1; }

  // Writes a pair's two values to a row of the result, or the one that they make.
  __device__ void write(const Problem& p, int row, int pair, float2 values) const {
    if (gated) limit_pair(kind, limit, values.x, values.y);
    if (applies) {
      with_activation<float>(kind, [&](auto function) {
        values = gated ? float2{function(values.x) * values.y} : float2{function(values.x), function(values.y)};
      });
    }
    if (gated) p.out.store_one(p.out.at(0, row, pair), values.x);
    else write_pair(p, row, pair, values);
  }
};

}  // namespace neve::gemm::streamed

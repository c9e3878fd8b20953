// Writes a streamed product's pairs: as they are, through an activation, or added to what is there.
#pragma once

#include <neve/activation.cuh>

#include "problem.cuh"

namespace neve::gemm::streamed {

// A pair's place in the result. It is found before the sums are there.
class Destination {
 public:
  // With `gated` the pair has one column, and otherwise two.
  __device__ Destination(const Problem& p, int row, int pair, bool gated = false)
      : out_(p.out), to_(p.out.at(0, row, gated ? pair : 2 * pair)), has_second_(!gated && 2 * pair + 1 < p.features) {
    forget(to_);
  }

  __device__ void write(float2 values) const {
    out_.store_one(const_cast<char*>(to_), values.x);
    if (has_second_) out_.store_one(const_cast<char*>(to_) + out_.element_bytes, values.y);
  }

  __device__ float2 read() const {
    const auto at = [&](const auto* typed) { return float2{float(typed[0]), float(typed[has_second_])}; };
    if (out_.element_bytes == 4) return at(reinterpret_cast<const float*>(to_));
    return out_.half ? at(reinterpret_cast<const float16*>(to_)) : at(reinterpret_cast<const bfloat16*>(to_));
  }

 private:
  const Output& out_;
  const char* to_;
  const bool has_second_;
};

// What may follow a product. A `kind` below 0 is no activation, and a `limit` of 0 none.
struct Activator {
  bool applies, gated;
  Activation kind;
  float limit;

  Activator(int64_t kind, bool gated, double limit)
      : applies(kind >= 0), gated(applies && gated), kind(static_cast<Activation>(kind)),
        limit(limit == 0 ? kInfinity : limit) {}

  int gap(Tensor w, bool interleaved) const { return gated && !interleaved ? size_from_end(w, 1) / 2 : 1; }

  // A gated pair's one result comes first.
  __device__ float2 operator()(float2 values) const {
    if (gated) limit_pair(kind, limit, values.x, values.y);
    if (applies) {
      with_activation<float>(kind, [&](auto function) {
        values = gated ? float2{function(values.x) * values.y} : float2{function(values.x), function(values.y)};
      });
    }
    return values;
  }
};

}  // namespace neve::gemm::streamed

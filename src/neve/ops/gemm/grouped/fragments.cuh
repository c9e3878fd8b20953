// What the grouped GEMM's epilogues do to the scaled sums.
#pragma once

#include "schedule.cuh"

namespace neve::gemm {

// Each gate becomes its activation times its `up`.
template <int kFragments>
__device__ inline void apply_gates(const GroupedProblem& p, float (&gates)[kFragments][4],
                                   float (&ups)[kFragments][4]) {
  const auto for_each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) visit(gates[i / 4][i % 4], ups[i / 4][i % 4]);
  };
  if (p.limit < kInfinity || p.activation == Activation::kGptOss)
    for_each([&](float& gate, float& up) { limit_pair(p.activation, p.limit, gate, up); });
  with_activation<bfloat16>(
      p.activation, [&](auto function) { for_each([&](float& gate, float up) { gate = function(gate) * up; }); });
}

// Rounds fragments to the result's 16-bit type, two by two as stmatrix takes them.
template <int kFragments>
__device__ inline void round_fragments(const Output& out, const float (&values)[kFragments][4],
                                       uint32_t (&pairs)[kFragments / 2][4]) {
  const auto round_to = [&]<class T>(T) {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i)
      pairs[i / 4][i % 4] = pack<T>(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
  };
  if (out.half) round_to(float16());
  else round_to(bfloat16());
}

}  // namespace neve::gemm

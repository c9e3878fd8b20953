// What a layer adds to the sum of its routed experts: a shared expert's result, under its gate, and the residual.
#pragma once

#include <neve/activation.cuh>
#include <neve/view.cuh>

namespace neve {

template <class T>
struct ExpertAddends {
  Rows<const T, 1> shared{}, residual{};
  FloatTable gate;

  // `gate` is [tokens].
  ExpertAddends(Tensor shared, Tensor gate, Tensor residual) : gate(gate, 0) {
    if (shared) this->shared = Rows<const T, 1>(shared);
    if (residual) this->residual = Rows<const T, 1>(residual);
  }

  __device__ float factor_of_shared(int token) const {
    return gate.data ? times_sigmoid<T>(1, -kLog2E * gate[token]) : 1;
  }
};

}  // namespace neve

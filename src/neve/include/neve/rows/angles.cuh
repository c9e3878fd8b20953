// The angles of rotary embeddings: from a table by position, perhaps on several axes (M-RoPE), or for each token.
#pragma once

#include <neve/rows/grid.cuh>

namespace neve::rows {

__device__ inline void turn(float& a, float& b, float cos, float sin) {
  const float turned = fmaf(a, cos, -(b * sin));
  b = fmaf(b, cos, a * sin);
  a = turned;
}

// The tables are in `T` or in float32.
template <class T>
struct Angles {
  template <int kCount>
  struct OfPairs {
    Vector<float, kCount> cos, sin;
  };

  Operand<const T> cos, sin;
  Indices positions, axes;
  int64_t table_rows, axis_bytes = 0;
  int pairs, axis_count = 1;

  // With `axes`, which names each pair's, `positions` has one more dimension in front.
  Angles(Tensor cos, Tensor sin, Tensor positions, Tensor axes)
      : cos(cos), sin(sin), positions(positions), axes(axes), table_rows(cos.size(0)), pairs(cos.size(cos.rank() - 1)) {
    if (!axes) return;
    const int bytes = positions.dtype().bits / 8;
    axis_count = positions.size(0);
    axis_bytes = positions.stride(0) * bytes;
    this->positions.row_bytes = positions.rank() == 3 ? positions.stride(1) * bytes : 0;
  }

  __device__ int64_t position(int batch, int token, int axis = 0) const {
    Indices of_axis = positions;
    of_axis.data += axis * axis_bytes;
    return positions ? of_axis.exact(batch, token) : token;
  }

  __device__ bool has(int64_t position) const { return !positions || (position >= 0 && position < table_rows); }

  template <int kCount>
  __device__ OfPairs<kCount> at(int batch, int position, int first_pair) const {
    const Place place{position, !positions, {0, 0, batch}};
    const auto load = [&](bool wide) {
      return OfPairs<kCount>{load_floats<T, kCount, true>(cos.data, cos.strides(place) + first_pair, wide),
                             load_floats<T, kCount, true>(sin.data, sin.strides(place) + first_pair, wide)};
    };
    return cos.wide ? load(true) : load(false);
  }

  // Each pair takes its own axis's. One whose axis or position is out of range takes the angle 0.
  template <int kCount>
  __device__ OfPairs<kCount> on_axes(int batch, int token, int first_pair) const {
    OfPairs<kCount> angles;
    int own_axes[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      own_axes[i] = axes ? axes[first_pair + i] : 0;
      angles.cos[i] = 1;
      angles.sin[i] = 0;
    }
    for (int axis = 0; axis < axis_count; ++axis) {
      const int64_t own = position(batch, token, axis);
      if (!has(own)) continue;
      const OfPairs<kCount> of_axis = at<kCount>(batch, own, first_pair);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (own_axes[i] != axis) continue;
        angles.cos[i] = of_axis.cos[i];
        angles.sin[i] = of_axis.sin[i];
      }
    }
    return angles;
  }
};

}  // namespace neve::rows

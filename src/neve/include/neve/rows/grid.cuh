// Deals a tensor's rows out to threads. A team of threads takes a row, or a segment of one, in runs of 8 columns.
// The shape of a team depends on the width alone, so a row's sums have the same bits in any batch.
#pragma once

#include <algorithm>
#include <bit>
#include <neve/integer.cuh>
#include <neve/ptx/registers.cuh>
#include <neve/reduce.cuh>
#include <neve/rows/access.cuh>
#include <neve/view.cuh>

namespace neve::rows {

constexpr int kRun = 8;
constexpr int kAxes = 4;  // Before the last one.

using Run = Vector<float, kRun>;

// A quantiser takes two adjacent runs at once, as finding a scale costs as much as using it on one.
constexpr int kUnit = 2 * kRun;
using Unit = Run[2];

template <int kCount, class Op>
__device__ inline void combine(Vector<float, kCount>& values, const Vector<float, kCount>& others, Op op) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = op(values[i], others[i]);
}

// Never fused with a sum, so that every variant rounds alike.
struct Product {
  __device__ float operator()(float a, float b) const { return __fmul_rn(a, b); }
};

template <int kRuns>
__device__ inline void multiply(Run (&runs)[kRuns], float factor) {
#pragma unroll
  for (int i = 0; i < kRuns * kRun; ++i) runs[i / kRun][i % kRun] = __fmul_rn(runs[i / kRun][i % kRun], factor);
}

template <int kRuns>
__device__ inline float sum_of_squares(const Run (&runs)[kRuns]) {
  float sums[2] = {0, 0};
#pragma unroll
  for (int i = 0; i < kRuns * kRun; ++i) {
    const float value = runs[i / kRun][i % kRun];
    sums[i % 2] = fmaf(value, value, sums[i % 2]);
  }
  return sums[0] + sums[1];
}

// Drops the first value, and returns it. A rolled loop can so go through a run that is in registers.
__device__ inline float push(Run& run, float last) {
  const float first = run[0];
  run = {{run[1], run[2], run[3], run[4], run[5], run[6], run[7], last}};
  return first;
}

// 0 for a row of zeros, even without an epsilon.
template <class T>
__device__ inline float inverse_rms(float squares, float inverse_width, float eps) {
  const float mean = fmaf(squares, inverse_width, eps);
  return mean == 0 ? 0 : sizeof(T) == 4 ? __frsqrt_rn(mean) : rsqrtf(mean);
}

// A row, by its index on each axis.
struct Place {
  int row;  // The index on the last of the axes.
  bool nested = false;
  int outer[kAxes - 1] = {};
};

// The strides of a tensor's rows, in elements. Axes that it lacks, or has with size 1, are broadcast.
struct Strides {
  int64_t of_axis[kAxes] = {};

  Strides() = default;
  // The last `inner` axes lie within a row.
  explicit Strides(Tensor tensor, int inner = 1) {
    for (int axis = 0; tensor && axis < tensor.rank() - inner; ++axis) {
      of_axis[kAxes + inner - tensor.rank() + axis] = tensor.stride(axis);
    }
  }

  __device__ int64_t operator()(Place place) const {
    int64_t offset = static_cast<uint32_t>(place.row) * of_axis[kAxes - 1];
    if (place.nested) {
#pragma unroll
      for (int axis = 0; axis < kAxes - 1; ++axis) offset += static_cast<uint32_t>(place.outer[axis]) * of_axis[axis];
    }
    return offset;
  }
};

// An optional tensor that broadcasts against the rows.
template <class T>
struct Operand {
  T* data;
  Strides strides;
  bool wide;  // Whether it is in float32, whatever the rows' type.

  explicit Operand(Tensor tensor, int inner = 1)
      : data(tensor.data<T>()), strides(tensor, inner), wide(tensor && tensor.dtype().bits == 32) {}

  __device__ T* row(Place place) const { return data + strides(place); }
  __device__ float* float_row(Place place) const { return reinterpret_cast<float*>(data) + strides(place); }
  __device__ const void* address(Place place, int64_t column) const {
    return reinterpret_cast<const char*>(data) + (strides(place) + column) * (wide ? 4 : sizeof(T));
  }

  // Prefetches a row into L2. The row must be in whole runs.
  __device__ void prefetch(Place place, int width) const {
    if (data) cp_async_bulk_prefetch_l2(row(place), width * sizeof(T), createpolicy(false));
  }
};

inline bool in_whole_runs(std::initializer_list<Tensor> tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [](Tensor x) { return !x || x.rows_aligned(16); });
}

struct Shape {
  Divisor sizes[kAxes];
  int rows = 1, width;
  // How far to prefetch, if at all: about as many as the GPU works on at once.
  int elements_ahead = 1 << 21;

  Shape(Tensor like, int64_t width) : width(width) {
    for (int axis = 0; axis < kAxes; ++axis) {
      const int like_axis = axis + like.rank() - 1 - kAxes, size = like_axis < 0 ? 1 : like.size(like_axis);
      sizes[axis] = Divisor(std::max(size, 1));
      rows *= size;
    }
  }

  __host__ __device__ int runs() const { return ceil_div(width, kRun); }
  __host__ __device__ int matrix_rows() const { return sizes[kAxes - 1].value; }

  __device__ Place place(int row) const {
    Place place{row, rows != matrix_rows()};
    if (!place.nested) return place;
    const auto in_matrix = sizes[kAxes - 1].divide(row);
    place.row = in_matrix.remainder;
    place.outer[kAxes - 2] = in_matrix.quotient;
#pragma unroll
    for (int axis = kAxes - 2; axis > 0; --axis) {
      const auto [outer, inner] = sizes[axis].divide(place.outer[axis]);
      place.outer[axis] = inner;
      place.outer[axis - 1] = outer;
    }
    return place;
  }
};

struct Grid : Shape {
  int team;  // A power of two up to 32, or whole warps, which are then a block.
  int log_small_team;
  Divisor segments;  // A row is cut into so many segments, each with a team of its own.
  int rows_ahead;
  int passes;  // A team that must take a whole row and cannot hold it needs so many passes.

  // A thread holds `held` runs.
  Grid(Shape shape, int held, bool whole_rows = false, int largest_team = 256, int fewest_lanes = 1) : Shape(shape) {
    const int threads = ceil_div(runs(), held), parts = ceil_div(threads, largest_team);
    team = ceil_div(threads, 32 * parts) * 32;
    if (threads < 32) team = std::max<int>(std::bit_ceil<uint32_t>(threads), fewest_lanes);
    rows_ahead = team > 32 && elements_ahead ? ceil_div(elements_ahead, width) : rows;
    log_small_team = floor_log2(team);
    segments = Divisor(whole_rows ? 1 : parts);
    passes = whole_rows ? parts : 1;
  }

  __host__ __device__ int block_threads() const { return team > 32 ? team : 128; }
  int64_t blocks() const { return ceil_div<int64_t>(int64_t{rows} * segments.value * team, block_threads()); }

  // Over a team, which it also synchronises. `block_reduce` has the conditions.
  template <class Op>
  __device__ float reduce(float value, Op op) const {
    if (team > 32) return block_reduce(value, team / 32, op);
    __syncwarp();
    return lanes_reduce(value, team, op);
  }
};

// The runs that a thread holds at one time. With `kAligned`, every tensor is in whole, aligned runs.
// They lie a team apart, so that a warp moves whole lines; or with `kAdjacent` the `Unit`s that they make up do.
template <int kHeldRuns, bool kAlignedRuns, bool kAdjacent = false>
struct Share {
  static constexpr int kHeld = kHeldRuns;
  static constexpr bool kAligned = kAlignedRuns;
  static constexpr int kLaneColumns = kAdjacent ? kUnit : kRun;  // The distance between two lanes' first columns.
  using Values = Run[kHeld];

  Place place;
  int first_column, step, span;
  int width;  // 0 past the last row.

  __device__ explicit Share(const Grid& grid) : step(grid.team * kLaneColumns), span(kHeld * grid.team * kRun) {
    const bool small = grid.team <= 32;
    const auto [block_row, segment] = grid.segments.divide(blockIdx.x);
    const uint32_t row =
        small ? (blockIdx.x << (7 - grid.log_small_team)) + (threadIdx.x >> grid.log_small_team) : block_row;
    place = grid.place(row < grid.rows ? row : 0);
    first_column = (small ? threadIdx.x & (grid.team - 1) : threadIdx.x) * kLaneColumns + segment * span;
    width = row < grid.rows ? grid.width : 0;
  }

  __device__ Share in_pass(int pass) const {
    Share share = *this;
    share.first_column += pass * span;
    forget(share.place.row);
#pragma unroll
    for (int& index : share.place.outer) forget(index);
    return share;
  }

  __device__ int column(int i) const { return first_column + (kAdjacent ? i / 2 * step + i % 2 * kRun : i * step); }
  // The columns from the run's first to the row's end.
  __device__ int count(int i) const { return width - column(i); }

  template <class T>
  __device__ auto load(const T* row, int i) const {
    return load_run<kRun, kAligned>(row + column(i), count(i));
  }

  template <class T>
  __device__ auto load_if(bool wanted, const T* row, int i) const {
    return load_run<kRun, kAligned>(row + column(i), wanted ? count(i) : 0);
  }

  template <class T>
  __device__ void prefetch(const Operand<const T>& operand) const {
    // A row that many share is in L1, and prefetches of it would queue at one place in L2.
    if (operand.strides.of_axis[kAxes - 1] == 0) return;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (count(i) > 0) prefetch_l2(operand.address(place, column(i)));
    }
  }

  template <class T>
  __device__ void load_all(const T* row, Values& values) const {
    Words<kRun * sizeof(T)> runs[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) runs[i] = load(row, i);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) values[i] = to_floats<T>(runs[i]);
  }

  template <class T, class Op>
  __device__ void combine(Values& values, const Operand<const T>& operand, Op op) const {
    const auto with = [&](const auto* row) {
      Values others;
      load_all(row + operand.strides(place), others);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) rows::combine(values[i], others[i], op);
    };
    if (sizeof(T) == 2 && operand.wide) with(reinterpret_cast<const float*>(operand.data));
    else with(operand.data);
  }

  // Adds a row to the values, and if it `stores` writes the sums back.
  template <class T>
  __device__ void accumulate(T* sums, Values& values, bool stores) const {
    Values added;
    load_all(sums, added);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      rows::combine(values[i], added[i], Sum());
      if (stores) store(sums, i, values[i]);
    }
  }

  template <class T>
  __device__ void store(T* row, int i, const Run& run) const {
    store_run<kAligned>(row + column(i), from_floats<T>(run), count(i));
  }
};

}  // namespace neve::rows

// Rounds a tile of queries or keys to INT8, or of values to e4m3, with a block for each.
#pragma once

#include <neve/ptx/memory.cuh>

#include "smoothing.cuh"

namespace neve::dense_8_bit {

constexpr int kRoundingThreads = 256, kOwnRows = kTile * kRowLanes / kRoundingThreads;

using Run = Vector<float, 8>;

// Rows are gone through twice. Were their floats kept in between, too few blocks would fit an SM.
template <int kRows>
__device__ inline void forget_floats(Loaded (&rows)[kRows]) {
  pin(reinterpret_cast<uint32_t (&)[kRows][4]>(rows));
}

// As an integer, under which NaN is larger than all else.
__device__ inline uint32_t magnitude_of(const Run& run) {
  float largest = 0;
#pragma unroll
  for (const float value : run.values) largest = max_nan(largest, fabsf(value));
  return __float_as_uint(largest) & 0x7FFFFFFF;
}

__device__ inline uint32_t largest_in_block(uint32_t magnitude) {
  __shared__ uint32_t of_warp[kRoundingThreads / 32];
  magnitude = redux_max(magnitude);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = magnitude;
  __syncthreads();
  return redux_max(of_warp[threadIdx.x % (kRoundingThreads / 32)]);
}

// It is NaN for values that are not finite, and so are the results of the rows that see them.
__device__ inline float scale_for(uint32_t magnitude, float largest_code) {
  return magnitude < 0x7F800000 ? fmaxf(__uint_as_float(magnitude), 0x1p-100f) / largest_code : NAN;
}

__device__ inline uint2 as_int8(const Run& run, float inverse_scale) {
  // The sum's last byte is the rounded product, which spares the slow unit that converts.
  const auto code = [&](int i) { return __float_as_uint(fmaf(run[i], inverse_scale, 0x1.8p23f)); };
  const auto four = [&](int i) {
    return __byte_perm(__byte_perm(code(i), code(i + 1), 0x40), __byte_perm(code(i + 2), code(i + 3), 0x40), 0x5410);
  };
  return {four(0), four(4)};
}

__device__ inline const Smoothing& smoothing_of(const Problem& p, int request, int kv_head) {
  return p.smoothing[request * p.kv_heads.value + kv_head];
}

// The rows past the last repeat it.
__device__ inline void load_own_rows(Loaded (&rows)[kOwnRows], const Rows<const Element, 3>& all, const Place& place,
                                     int first, int tokens, int column) {
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    rows[i] = load_columns(all, place.request, min(place.first + first + i, tokens - 1), place.head, column);
  }
}

// Each row has a scale of its own.
__device__ inline void round_queries(const Problem& p, int tile) {
  const Place place(tile, p.query_tiles, p.heads);
  const int column = threadIdx.x % kRowLanes * 8, first_row = threadIdx.x / kRowLanes * kOwnRows;
  Loaded rows[kOwnRows];
  load_own_rows(rows, p.q, place, first_row, p.queries, column);
  const Smoothing& smoothing = smoothing_of(p, place.request, p.group.divide(place.head).quotient);
  const Run mean = load<8>(smoothing.mean + column), balance = load<8>(smoothing.balance + column);
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    Run run = to_floats<Element>(rows[i]);
    float offset = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      offset = fmaf(run[j], mean[j], offset);
      run[j] *= balance[j];
    }
    if (p.lse) offset = lanes_reduce(offset, kRowLanes, Sum());
    const float largest = lanes_reduce(__uint_as_float(magnitude_of(run)), kRowLanes, max_nan);
    const float scale = scale_for(__float_as_uint(largest), 127);
    // The factor must not be negative, as the largest product has to be the largest logit.
    st_global(p.q_codes + tile * sizeof(Codes) + Codes::offset(first_row + i, column / 2),
              as_int8(run, copysignf(1 / scale, p.logit_scale)));
    if (column == 0) p.q_scales[tile].of_row[first_row + i] = {scale * fabsf(p.logit_scale), offset * p.logit_scale};
  }
}

// The rows past the last key repeat it, so that they raise no maximum. Their values and their ones are zeros.
__device__ inline void round_keys(const Problem& p, int tile) {
  const Place place(tile, p.key_tiles, p.kv_heads);
  const int column = threadIdx.x % kRowLanes * 8, first_key = threadIdx.x / kRowLanes * kOwnRows;
  Loaded rows[kOwnRows];
  load_own_rows(rows, p.k, place, first_key, p.keys, column);
  const Smoothing& smoothing = smoothing_of(p, place.request, place.head);
  const Run mean = load<8>(smoothing.mean + column);
  Run inverse = load<8>(smoothing.balance + column);
#pragma unroll
  for (float& value : inverse.values) value = 1 / value;
  const auto smoothed = [&](int i) {
    Run run = to_floats<Element>(rows[i]);
#pragma unroll
    for (int j = 0; j < 8; ++j) run[j] = (run[j] - mean[j]) * inverse[j];
    return run;
  };
  uint32_t magnitude = 0;
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) magnitude = max(magnitude, magnitude_of(smoothed(i)));
  const float scale = scale_for(largest_in_block(magnitude), 127), inverse_scale = 1 / scale;
  forget_floats(rows);
  if (threadIdx.x == 0) p.key_scales[tile].k = scale;
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    // This order gives each lane the weights of four adjacent keys, as `round_weights` packs them.
    const int key = first_key + i, row = key / 16 * 16 + key % 4 / 2 * 8 + key % 16 / 4 * 2 + key % 2;
    st_global(p.k_codes + tile * sizeof(Codes) + Codes::offset(row, column / 2), as_int8(smoothed(i), inverse_scale));
  }
}

// A thread transposes 8 keys by 8 columns. A warp reads whole lines of 4 rows, and writes whole sectors of 8.
__device__ inline void round_values(const Problem& p, int tile) {
  const Place place(tile, p.key_tiles, p.kv_heads);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int column = (warp % 2 * 8 + lane % 8) * 8, first_key = (warp / 2 * 4 + lane / 8) * 8;
  const int present = p.keys - place.first - first_key;
  Loaded rows[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    rows[i] = load_columns(p.v, place.request, place.first + first_key + i, place.head, i < present ? column : kWidth);
  }
  uint32_t magnitude = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) magnitude = max(magnitude, magnitude_of(to_floats<Element>(rows[i])));
  const float scale = scale_for(largest_in_block(magnitude), 448), inverse_scale = 1 / scale;
  forget_floats(rows);
  if (threadIdx.x == 0) p.key_scales[tile].v = scale;
  const auto write_row = [&](int row, auto value_of_key) {
    const auto four = [&](int i) {
      return __nv_fp8x4_e4m3(float4{value_of_key(i), value_of_key(i + 1), value_of_key(i + 2), value_of_key(i + 3)})
          .__x;
    };
    st_global(p.v_codes + tile * sizeof(TransposedCodes) + TransposedCodes::offset(row, first_key / 2),
              uint2{four(0), four(4)});
  };
#pragma unroll
  for (int j = 0; j < 8; ++j)
    write_row(column + j, [&](int i) { return to_floats<Element>(rows[i])[j] * inverse_scale; });
  if (warp % 2 == 0) write_row(kWidth + lane % 8, [&](int i) { return i < present ? 1.f : 0.f; });
}

// What attention reads first is written last, and so is still in L2.
__global__ void __launch_bounds__(kRoundingThreads, 3) rounding_kernel(const __grid_constant__ Problem p) {
  const int of_head = p.group.value * p.query_tiles.value + 2 * p.key_tiles.value, block = gridDim.x - 1 - blockIdx.x;
  const int kv_head = block / of_head, tile = block % of_head, key_tiles = p.key_tiles.value;
  admit_next_kernel();
  await_previous_kernel();
  if (tile < key_tiles) round_keys(p, kv_head * key_tiles + tile);
  else if (tile < 2 * key_tiles) round_values(p, kv_head * key_tiles + tile - key_tiles);
  else round_queries(p, kv_head * (of_head - 2 * key_tiles) + tile - 2 * key_tiles);
}

}  // namespace neve::dense_8_bit

// Dequantises W4A16 and W8A16 weights to fragments of x's type, in registers. With g = lane / 4 and q = lane % 4,
// a thread needs columns 8 j + 2 q + {0, 1} of the rows g and g + 8.
#pragma once

#include <neve/ptx/bits.cuh>

#include "product.cuh"

namespace neve::gemm {

// Templates throughout, as the variants of 8-bit x have no such type.
template <class T>
using Pair = std::conditional_t<std::is_same_v<T, float16>, __half2, __nv_bfloat162>;

template <class T>
__device__ inline uint32_t times(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2_rn(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b)));
}

// Returns the scale, within this word of scales, of the 16 columns from `column`.
__device__ inline float scale_in(uint32_t word, int column) {
  if constexpr (kWeightsAre<nvfp4>) {
    const uint2 halves = widen_fp8<float8_e4m3fn>(word);
    const float2 two = unpack<float16>(column % 64 < 32 ? halves.x : halves.y);
    return column % 32 ? two.y : two.x;
  } else if constexpr (kWeightsAre<mxfp4, mxfp8>) {
    return __uint_as_float(__byte_perm(word, 0, 0x4440 + column % 128 / 32) << 23);  // 2^-127 counts as 0.
  } else {
    return __uint_as_float(word);
  }
}

// Picks this thread's eight of 32 codes in their natural order, and orders them as ops/quant/pack_weight.py does.
__device__ inline uint32_t packed_word(uint4 codes, int q) {
  const uint32_t selector = 0x40 + 0x11 * q;
  const uint32_t bytes =
      __byte_perm(__byte_perm(codes.x, codes.y, selector), __byte_perm(codes.z, codes.w, selector), 0x5410);
  const uint32_t swapped = (bytes >> 12 ^ bytes) & 0xF0F0;
  return bytes ^ swapped ^ swapped << 12;
}

// Pair j of a packed word.
template <class T>
__device__ inline uint32_t widen_nibbles(uint32_t codes, int j, uint32_t scale_word, int column, bool packed) {
  constexpr bool kHalf = std::is_same_v<T, float16>;
  const int shift = j % 2 * 8 + j / 2 * 4;
  uint32_t values;
  if constexpr (kWeightsAre<int4>) {
    // The power of two at which the type's last place is 1.
    constexpr uint32_t kBias = kHalf ? 0x64006400 : 0x43004300;
    const uint32_t zero = (scale_word & (packed ? 15 : 0)) * 0x10001 + (packed ? kBias : kBias + 0x80008);
    const uint32_t biased = lop3_and_or(codes >> shift, 0x000F000F, kBias);
    values = bit_cast<uint32_t>(__hsub2(bit_cast<Pair<T>>(biased), bit_cast<Pair<T>>(zero)));
  } else if constexpr (kHalf) {
    // The code is placed in the type's lowest exponents, where the subnormal code is subnormal too.
    const uint32_t magnitudes = shift <= 9 ? codes << (9 - shift) : codes >> (shift - 9);
    const uint32_t signs = codes << (12 - shift) & 0x80008000;
    values = times<T>(lop3_and_or(magnitudes, 0x0E000E00, signs), pack<T>(0x1p14f, 0x1p14f));
  } else {
    // Likewise. One multiplication copies the code to where its magnitude belongs, and to where its sign does.
    const uint32_t copies = (codes >> (shift & 8) & 0x000F000F << (shift & 4)) * (0x1040 >> (shift & 4));
    values = times<T>(copies & 0x81C081C0, pack<T>(0x1p126f, 0x1p126f));
  }
  // Two scales are rounded at once, and the multiplication picks its half for nothing.
  const int other = kWeightsAre<nvfp4> ? 16 : 32;
  const float first = scale_in(scale_word, column & ~other), second = scale_in(scale_word, column | other);
  const auto two = bit_cast<Pair<T>>(pack<T>(first, second));
  return times<T>(values, bit_cast<uint32_t>(column & other ? Pair<T>(two.y, two.y) : Pair<T>(two.x, two.x)));
}

template <class T>
__device__ inline uint32_t widen_bytes(uint32_t two, float scale) {
  float2 values;
  if constexpr (kWeightsAre<int8>) {
    const auto value = [&](int i) { return __uint_as_float(__byte_perm(two ^ 0x8080, 0x4B00, 0x5440 + i)); };
    values = {value(0) - (0x1p23f + 128), value(1) - (0x1p23f + 128)};
  } else {
    values = unpack<float16>(widen_fp8<std::conditional_t<kWeightsAre<mxfp8>, float8_e4m3fn, W>>(two).x);
  }
  return pack<T>(values.x * scale, values.y * scale);
}

// A thread's share of a stage's weights, in two rows. `row` is the first of the warp's 16.
template <class Tile>
class NarrowRows {
 public:
  // 4-bit codes and all scales are read at once, so that their latency is paid once.
  __device__ void read(typename Tile::RowTile& tile, const typename Tile::StageScales& scales, int row, bool packed) {
    const int lane = threadIdx.x % 32;
    tile_ = &tile;
    row_ = row + lane / 4;
    packed_ = packed;
#pragma unroll
    for (int i = 0; i < 2 * Tile::kScaleWords; ++i) scales_[i / 2][i % 2] = scales.rows[i / 2][row_ + i % 2 * 8];
    if constexpr (kWeightBits == 4) {
      if (packed) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          ldmatrix(words_[slab], tile.address(row + lane % 16, slab * 16 + lane / 16 * 8));
      } else {
#pragma unroll
        for (int i = 0; i < 4 * kSlabs; ++i)
          words_[i / 4][i % 4] = packed_word(tile.template at<uint4>(row_ + i % 2 * 8, i / 2 * 8), lane % 4);
      }
    }
  }

  // Dequantises the weights that are multiplied with one slab of x.
  __device__ void widen(RegisterRows& rows, int slab) const {
    using T = typename Tile::ColumnType;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = slab * kSlabColumns + step * 16;
        const uint32_t word = scales_[column * Tile::kScaleWords / Tile::kDepth][i % 2];
        if constexpr (kWeightBits == 4) {
          const uint32_t codes = words_[slab][step / 2 * 2 + i % 2];
          rows[step][i] = widen_nibbles<T>(codes, step % 2 * 2 + i / 2, word, column, packed_);
        } else {
          const int pair = column / 2 + i / 2 * 4 + threadIdx.x % 4;
          rows[step][i] = widen_bytes<T>(tile_->template at<uint16_t>(row_ + i % 2 * 8, pair), scale_in(word, column));
        }
      }
    }
  }

 private:
  static constexpr int kSlabs = Tile::ColumnTile::kSlabs;

  typename Tile::RowTile* tile_;
  int row_;
  bool packed_;
  uint32_t scales_[Tile::kScaleWords][2];
  uint32_t words_[kSlabs][4];  // The codes of the upper and the lower row, and then theirs for the next 32 columns.
};

}  // namespace neve::gemm

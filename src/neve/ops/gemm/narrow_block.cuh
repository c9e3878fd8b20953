// A thread's share of 16 rows by 128 columns of narrow weights, from a stage to the tensor cores' fragments.
//
// With g = lane / 4 and q = lane % 4 it has the rows g and g + 8. Of each run of 32 columns it needs 8 j + 2 q + {0, 1}
// in 16 bits, and 16 j + 4 q + {0, 1, 2, 3} in FP8.
#pragma once

#include <neve/ptx/registers.cuh>

#include "product.cuh"
#include "widen.cuh"
#include "widen_to_fp8.cuh"

namespace neve::gemm {

// Where a thread's weights lie in any stage: its upper row, the offset of its first codes, and which of their bytes FP8
// needs.
struct NarrowPlace {
  int row, offset, selector;
};

// Puts a warp's 4-bit codes from their natural order into that of ops/quant/pack_weight.py, where they lie.
template <class Tile>
__device__ inline void pack_in_place(typename Tile::Stage& stage, int first_row) {
  constexpr int kRuns = Tile::kDepth / 32;
  const unsigned thread = fresh_thread_index();
#pragma unroll 1
  for (unsigned i = 0; i < kRuns * Tile::kParts; i += 2) {
    const int row = first_row + i / kRuns * Tile::kRowStep + thread % 16;
    uint4& run = stage.rows.template at<uint4>(row, (i % kRuns + thread / 16 % 2) * 8);
    const auto word = [natural = run](int q) {
      const uint32_t selector = 0x40 + 0x11 * q;
      const uint32_t bytes = prmt(prmt(natural.x, natural.y, selector), prmt(natural.z, natural.w, selector), 0x5410);
      const uint32_t swapped = (bytes >> 12 ^ bytes) & 0xF0F0;
      return bytes ^ swapped ^ swapped << 12;
    };
    run = {word(0), word(1), word(2), word(3)};
  }
  __syncwarp();
}

template <class Tile>
class NarrowBlock {
 public:
  __device__ static NarrowPlace place_of(int warp) {
    const int lane = threadIdx.x % 32, row = 16 * warp + lane / 4;
    NarrowPlace place{row, int(Codes::offset(row, kWeightBits == 8 ? lane % 4 : lane % 2 * 4)),
                      lane & 2 ? 0x7531 : 0x6420};
    if (kWeightBits == 4 && kXBits == 16) place.offset = Codes::offset(16 * warp + lane % 16, lane / 16 * 8);
    // This keeps the compiler from working them out again in each stage, between the products.
    forget(place.row);
    forget(place.offset);
    forget(place.selector);
    return place;
  }

  // `block` counts the stage's blocks of K.
  __device__ void read(const typename Tile::Stage& stage, const typename Tile::StageScales& scales, NarrowPlace place,
                       int part, int block, bool packed) {
    part_ = stage.rows.bytes + Codes::offset(part * Tile::kRowStep, 0);
    offset_ = place.offset;
    first_ = block * kBlock * kWeightBits / 16;
    packed_ = packed;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i)
      scales_[i / 2][i % 2] = scales.rows[block * kWords + i / 2][part * Tile::kRowStep + place.row + i % 2 * 8];
    if constexpr (kWeightBits == 4 && kXBits == 16) {
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) ldmatrix(codes_[slab], shared_address(at<char>(0, slab * 16)));
    } else if constexpr (kWeightBits == 4) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint2 half_run = *at<uint2>(i % 2, i / 2 * 8);
        codes_[i / 4][i % 4] = prmt(half_run.x, half_run.y, place.selector);
      }
    }
  }

  // Dequantises a slab to x's type. A step has 16 columns.
  __device__ void widen(RegisterRows& rows, int first_step) const {
    using T = typename Tile::ColumnType;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int step = first_step + i / 4, lower = i % 2, column = step * 16 + i % 4 / 2 * 8, j = column % 32 / 8;
      const uint32_t codes = codes_[step / 4][(step & 2) + lower], (&words)[2] = scales_[column * kWords / kBlock];
      uint32_t& values = rows[i / 4][i % 4];
      if constexpr (kWeightsAre<int4>) values = widen_int4<T>(codes, j, words, lower, packed_);
      else if constexpr (kWeightsAre<symmetric_int4>)
        values = widen_symmetric_int4<T>(codes, j, words[lower], column % 64 / 32);
      else if constexpr (kWeightsAre<nvfp4>) values = widen_nvfp4<T>(codes, j, words[lower], column % 64 / 16);
      else if constexpr (kWeightsAre<mxfp4>) values = widen_mxfp4<T>(codes, j, words[lower], column / 32);
      else values = widen_bytes<T>(*at<uint16_t>(lower, column / 2), words[lower], column / 32);
    }
  }

  // Returns what the two rows' sums must be multiplied by.
  __device__ Vector<float, 2> widen_to_fp8(RegisterRows& rows) const {
    const ToFp8 of_rows[2] = {{scales_[0][0], packed_}, {scales_[0][1], packed_}};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint2 two = of_rows[i % 2].widen(codes_[i / 4][i % 4], i / 2);
      rows[i / 2][i % 2] = two.x;
      rows[i / 2][i % 2 + 2] = two.y;
    }
    return {of_rows[0].scale, of_rows[1].scale};
  }

 private:
  using Codes = typename Tile::RowTile;
  static constexpr int kWords = kBlock / std::max(kScaleSpan, 1);

  // The thread's codes, so many of the tile's 16-bit columns further on. The swizzle is an exclusive or.
  template <class T>
  __device__ const T* at(int lower, int column) const {
    const uint32_t along = Codes::offset(0, first_ + column);
    return reinterpret_cast<const T*>(part_ + Codes::offset(8 * lower, 0) + (along & ~127) + (offset_ ^ along % 128));
  }

  const char* part_;
  int offset_, first_;
  bool packed_;
  uint32_t scales_[kWords][2];
  uint32_t codes_[2][4];  // The upper and the lower row's word of each run, in turn.
};

}  // namespace neve::gemm

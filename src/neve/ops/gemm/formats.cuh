// The variant: what the operands hold, and so how they meet.
#pragma once

#include <neve/numeric.cuh>

namespace neve::gemm {

using int8 = int8_t;
// Weights that only this kernel knows. Their scales come in words of 32 bits, each for `kScaleSpan` columns.
struct int4 {};            // A float32, with the zero point in its low four bits if the weights are packed.
struct symmetric_int4 {};  // Two of bfloat16.
struct mxfp4 {};           // Four of e8m0.
struct mxfp8 {};
struct nvfp4 {};  // Four of e4m3.

using X = X_TYPE;
using W = W_TYPE;

template <class... Formats>
constexpr bool kWeightsAre = (std::is_same_v<W, Formats> || ...);

constexpr int kXBits = 8 * sizeof(X), kWeightBits = kWeightsAre<int4, symmetric_int4, mxfp4, nvfp4> ? 4 : 8 * sizeof(W);

// The columns under one word of scales; 0 if all scales are for whole rows.
constexpr int kScaleSpan = SCALE_SPAN;

// Weights are brought to x's width in registers: scaled to its type if that has 16 bits, and else to FP8 (W4A8).
constexpr bool kWidens = kWeightBits < kXBits;
// MXFP4's scales go into the exponents of FP8, and e5m2 has the most room for them.
using WidenedW = std::conditional_t<kXBits == 16, X, std::conditional_t<kWeightsAre<int4>, float8_e4m3fn, float8_e5m2>>;

// Widening is cheapest if it may leave the weights too small by a power of two. The epilogue multiplies by this.
constexpr float kMissingFactor = kWeightsAre<nvfp4>                                                 ? 0x1p7f
                                 : kWeightsAre<int4, symmetric_int4> && std::is_same_v<X, bfloat16> ? 0x1p6f
                                                                                                    : 1;

// The tensor cores sum a block of K, and that is scaled and added to a float32 total.
constexpr bool kPromotes = kXBits == 8 && (kScaleSpan > 0 || !kWeightsAre<int8>);
constexpr int kBlock = 128;

using Partial = std::conditional_t<std::is_same_v<X, int8>, int, float>;
using Total = std::conditional_t<kPromotes, float, Partial>;

}  // namespace neve::gemm

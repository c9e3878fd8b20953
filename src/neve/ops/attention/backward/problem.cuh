// The backward kernel's passes, their tile sizes and their arguments.
#pragma once

#include <neve/attention/fragment_rows.cuh>
#include <neve/attention/mask.cuh>
#include <neve/ptx/tma.cuh>
#include <neve/swizzled_tile.cuh>
#include <neve/tier.cuh>

namespace neve::backward {

using namespace attention;

using Element = DTYPE;
constexpr int kQkDim = QK_DIM, kValueDim = V_DIM;
constexpr bool kExtras = EXTRAS;  // A soft cap, ALiBi or the caller's mask.

// A warp holds 16 of a tile's resident rows.
constexpr int kResidentRows = tier::kSmallShared                    ? (kQkDim == 64    ? 128
                                                                       : kQkDim <= 128 ? 64
                                                                       : kQkDim <= 192 ? 32
                                                                                       : 16)
                              : tier::kLargeShared || kQkDim <= 128 ? 128
                                                                    : 64;
constexpr int kConsumers = kResidentRows / 16;
// Whether a warp has the registers for dK and dV at once, and whether then for a part of dQ too.
constexpr bool kNarrow = kQkDim <= 128;
constexpr bool kSumsKeysAndValues = kNarrow || (tier::kWgmma && kValueDim <= 128 && !kExtras);

enum Gradient { kDq = 1, kDk = 2, kDv = 4 };
constexpr int kTokensTogether = 8;  // In the layout of `query_sums`.

template <int kGradients>
struct Pass {
  static constexpr bool kHoldsKeys = kGradients != kDq;
  static constexpr bool kOfScores = kGradients != kDv;  // It needs dS.
  static constexpr bool kOfValues = kGradients & kDv;
  static constexpr bool kAddsToQueries = kHoldsKeys && kGradients & kDq;

  // The streamed rows of a step.
  static constexpr int kRows = tier::kWgmma         ? (kQkDim == 64                         ? 128
                                                       : kNarrow && !kHoldsKeys             ? 96
                                                       : !kNarrow && kOfScores && kOfValues ? 48
                                                       : kQkDim <= 192                      ? 64
                                                                                            : 48)
                               : tier::kSmallShared ? (kQkDim == 64 ? 32 : 16)
                                                    : (kQkDim == 64    ? 64
                                                       : kQkDim <= 192 ? 32
                                                                       : 16);

  // The sums of a longer run of steps go to global memory in segments, which are added with rounding.
  static constexpr int kSegmentSteps = kMostChainedTerms<Element> / kRows;

  using Scores = float[kRows / 8][4];
  using Packed = uint32_t[kRows / 16][4];
};

// Q and dO, or K and V.
template <class Qk, class Value = Qk>
struct Operands {
  Qk qk;
  Value value;
};

template <int kRows>
using Tiles = Operands<SwizzledTile<kRows, kQkDim>, SwizzledTile<kRows, kValueDim>>;

struct Source {
  CUtensorMap map;
  Rows<const Element, 3> rows;
};

// A query row's LSE in base 2, which is +inf if it has no weights, and its delta = dO . O - dLSE.
// Beside a huge bias an LSE rounds the logarithm of the sum away. Under an additive mask `lse` is therefore the row's
// maximum, and `log_sum` the rest.
struct alignas(8) RowStats {
  float lse, delta;
#if EXTRAS
  float log_sum, padding;
#endif
};

// A step's, in an order that gives a lane those of its four columns in 16 with one load.
template <int kRows>
struct StepStats {
  Vector<float, 4> lse[kRows / 4], delta[kRows / 4];
#if EXTRAS
  Vector<float, 4> log_sum[kRows / 4];
#endif

  __device__ static int place(int row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }
};

// A ragged request, and for each head the blocks of the requests before it: of queries, and of keys.
struct PlacedRequest {
  Request request;
  int earlier_blocks[2];
  bool shares_keys;  // Whether another request has the same keys, and would overwrite their gradients.
};

struct Problem : Batch {
  Operands<Source> resident, streamed;
  Operands<Rows<Element, 3>> gradients;  // Where the resident rows' gradients go.
  Mask mask;
  FloatTable alibi_slopes;
  RowStats* stats;
  PlacedRequest* placed;  // One more than the requests.
  float* query_sums;
  float* segment_sums;  // A row for each of `gradients`, unless no item can have more than one segment.

  int all_tokens;
  int block_heads;  // The heads of `gradients`. A KV head may have several, each for a part of its GQA group.
  bool paired;
  float logit_scale;

  __device__ int first_token(const Request& r) const {
    return layout == Layout::kDense ? r.index * tokens : r.first_token;
  }
};

// A warp's resident rows of dQ or dK, and of dV.
template <class Pass>
struct Sums {
  float qk[Pass::kOfScores ? kQkDim / 8 : 1][4] = {}, value[Pass::kOfValues ? kValueDim / 8 : 1][4] = {};
};

}  // namespace neve::backward

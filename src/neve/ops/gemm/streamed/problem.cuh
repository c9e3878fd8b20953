// The arguments and the shared memory of a streamed product. stream.cuh explains the design.
#pragma once

#include "../operands.cuh"

namespace neve::gemm::streamed {

// With so few registers, a block fits on an SM beside one of decoding's attention.
constexpr int kWarps = 8, kThreads = 32 * kWarps, kRegisters = 80;
constexpr int kMostTokens = 16, kMostStrips = 32;
constexpr int kPaddingVectors = 4;  // After each staged row, so that two neighbouring tokens are in different banks.

// A strip is 8 pairs of the weight's rows, and a chunk is one line of L2 from each of those rows. Of each half of a
// chunk, a lane multiplies one run of both rows of a pair.
constexpr int kStripPairs = 8, kRunBytes = 16, kChunkBytes = kLineBytes, kHalfChunkBytes = kChunkBytes / 2;
constexpr int kChunkColumns = kChunkBytes * 8 / kWeightBits;
constexpr int kRunVectors = 16 / kWeightBits;  // So many vectors of x, of 8 columns each, meet a run.
constexpr int kChunkWords = kChunkColumns / (kScaleSpan ? kScaleSpan : kChunkColumns);  // The scales of each row.
constexpr int kStages = tier::kLargeShared ? 3 : 2;  // The chunks that a warp has in flight.

// Index 0 is for the pairs' upper rows, and 1 for their lower ones.
struct Chunk {
  uint4 runs[2][kStripPairs][kChunkBytes / kRunBytes];
  uint32_t scales[kWidens ? kChunkWords : 1][kWidens ? kStripPairs : 2][2];

  // Odd pairs have their halves exchanged, so that two neighbours are in different banks.
  __device__ static unsigned place_of(unsigned pair, unsigned run) { return run ^ pair % 2 * 4; }
};

struct Strip {
  int matrix;  // One that is negative is not read, and gives sums that mean nothing.
  int first_pair, pairs;
  int x_row = 0;  // The staged row that is its first token.
};

struct Norm {
  bool applies = false;
  const X* weight = nullptr;
  float eps, weight_offset, inverse_width;
  Rows<X, 1> out{};  // If it has data, it takes the normalised rows.

  Norm() = default;
  Norm(bool applies, Tensor x, Tensor weight, double eps, double weight_offset, Tensor normalized)
      : applies(applies), weight(weight.data<const X>()), eps(eps), weight_offset(weight_offset),
        inverse_width(1.f / size_from_end(x, 0)), out(normalized ? Rows<X, 1>(normalized) : Rows<X, 1>{}) {}
};

// What follows it has a size that depends on the call; see `Problem`.
struct alignas(16) Shared {
  Chunk stages[kWarps][kStages];
  float2 scales[kMostStrips * kStripPairs], biases[kMostStrips * kStripPairs];
  int2 warps[kMostStrips];  // The first and the last that multiply each strip.
  float squares[kMostTokens][kWarps];

  // These are the epilogues' own, which load all that they need before the products end.
  float2 of_pairs[kMostStrips * kStripPairs];
  int of_rows[kMostStrips];
  float factors[kMostStrips];
};

using StripSums = float2[kStripPairs];  // For one token.

struct Problem : Operands {
  Norm norm;
  int tokens;  // Those that meet each strip.
  int staged_rows;
  int features, pairs;
  Divisor gap;  // Pairs are so many rows apart. Their upper rows are the first half of each run of twice as many.
  Divisor block_pairs, chunks;
  int chunks_ahead;
  bool evicts_weights;

  // The rows of x follow `Shared`, and then the norm's weight. These count bytes from the start of shared memory.
  int sums_offset, outputs_offset, shared_bytes;

  // A block has its strips of so many `matrices`, and stages a row of x for each of those or for each token.
  Problem(const Operands& operands, Tensor w, const Norm& norm, int tokens, int matrices, int gap, int block_pairs,
          int chunks_ahead)
      : Operands(operands), norm(norm), tokens(tokens), staged_rows(tokens * matrices), features(size_from_end(w, 1)),
        pairs(ceil_div(features, 2)), gap(gap), block_pairs(block_pairs),
        chunks(ceil_div(this->w.bytes.width, kChunkBytes)), chunks_ahead(chunks_ahead),
        evicts_weights(this->w.fills_lines(kChunkBytes)) {
    const int strips = matrices * block_strips();
    sums_offset = sizeof(Shared) + (staged_rows + (norm.weight != nullptr)) * staged_stride() * sizeof(uint4);
    outputs_offset = sums_offset + (strips + kWarps - 1) * tokens * sizeof(StripSums);
    shared_bytes = outputs_offset + strips * tokens * sizeof(StripSums);
    expect_at_least("the room for strips", kMostStrips, strips);
    expect_at_least("the shared memory", tier::kSharedBytes, shared_bytes);
  }

  int blocks() const { return ceil_div(pairs, block_pairs.value); }
  int block_strips() const { return ceil_div(block_pairs.value, kStripPairs); }

  __host__ __device__ int vectors() const { return chunks.value * (kChunkColumns / 8); }
  __host__ __device__ int staged_stride() const { return vectors() + kPaddingVectors; }
  __device__ uint4* staged(Shared& shared, int row) const {
    return reinterpret_cast<uint4*>(&shared + 1) + row * staged_stride();
  }

  // Where a warp leaves its sums for a strip. Warps take the strips in order, so no two of these meet.
  __device__ StripSums* sums(Shared& shared, int strip, int warp) const {
    return reinterpret_cast<StripSums*>(reinterpret_cast<char*>(&shared) + sums_offset) + (strip + warp) * tokens;
  }

  // The epilogue's own, for each token and pair.
  __device__ float2* of_outputs(Shared& shared) const {
    return reinterpret_cast<float2*>(reinterpret_cast<char*>(&shared) + outputs_offset);
  }

  // The lower row of the last pair lies past the end if the number of rows is odd.
  __device__ int row(int pair, bool lower) const { return pair + (gap.divide(pair).quotient + lower) * gap.value; }
};

__device__ inline Shared& shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// For a launcher's weight, whose other arguments have these names in every GEMM.
inline Operands operands_of(Tensor x, const Operand& w, Tensor bias, Tensor out) {
  const Tensor none(nullptr);
  return {Operand(x, none, none, 1, 0, false), w, PerHead(bias, 0), Output(out), true};
}

template <auto kKernel, class... More>
void launch(Tensor on, const Problem& p, int blocks, int cluster, const More&... more) {
  Launcher(on).launch_within<kKernel, tier::kSharedBytes>(blocks, cluster, kThreads, p.shared_bytes, p, more...);
}

inline void list_facts(Facts& facts) {
  facts.add_line({{"warps", kWarps},
                  {"most_strips", kMostStrips},
                  {"strip_pairs", kStripPairs},
                  {"chunk_columns", kChunkColumns},
                  {"chunk_bytes", sizeof(Chunk::runs)},
                  {"fixed_bytes", sizeof(Shared)},
                  {"padding_bytes", kPaddingVectors * sizeof(uint4)},
                  {"sums_bytes", sizeof(StripSums)}});
}

}  // namespace neve::gemm::streamed

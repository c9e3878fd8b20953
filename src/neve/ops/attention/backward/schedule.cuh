// Which tiles a block owns, and the order in which it meets the other side's rows.
//
// Under a causal mask a block owns tile t and then the t-th from the end, so all blocks of a request have equal work.
// They walk the first tile's rows downwards and the second's upwards, which keeps them all at the same rows at the
// same time: each row comes from memory once or twice, and from L2 for the other blocks.
#pragma once

#include <neve/ptx/registers.cuh>

#include "problem.cuh"

namespace neve::backward {

__host__ __device__ inline int blocks_for(int rows, bool paired) { return ceil_div(rows, kResidentRows << paired); }

struct Range {
  int first, end;
};

// The streamed rows from `row`, of one head.
struct Step {
  int row, head;
};

// A resident tile and its steps.
struct Item {
  int first_resident, steps;
  Step first;
  int stride, end_row, end_head;

  // Under a window, neighbouring blocks meet the same rows a few steps apart only if the heads change last.
  __device__ void advance(const Problem& p, Step& step) const {
    if (p.paired) {
      if (++step.head == end_head) step = {step.row + stride, first.head};
    } else if ((step.row += stride) == end_row) {
      step = {first.row, step.head + 1};
    }
  }
};

template <class Pass>
struct Share {
  Request request;
  int head, slot;

  __device__ explicit Share(const Problem& p) {
    int block = blockIdx.x;
    if (p.layout == Layout::kDense) {
      request = {0, 0, p.tokens, p.table_keys, 0};
      const int blocks = blocks_for(resident_rows(), p.paired) * p.block_heads;
      request.index = block / blocks;
      block %= blocks;
    } else {
      const auto earlier = [&](int index) { return p.placed[index].earlier_blocks[Pass::kHoldsKeys]; };
      int low = 0;
      for (int high = p.requests; low < high;) {
        const int middle = (low + high + 1) / 2;
        if (earlier(middle) <= block / p.block_heads) low = middle;
        else high = middle - 1;
      }
      const Request found = p.placed[low].request;
      request = {uniform(low), uniform(found.first_token), uniform(found.queries), uniform(found.keys),
                 uniform(found.first_page)};
      block -= uniform(earlier(low)) * p.block_heads;
    }
    const int slots = max(blocks_for(resident_rows(), p.paired), 1);
    head = uniform(block / slots);
    slot = uniform(block % slots);
  }

  __device__ int resident_rows() const { return Pass::kHoldsKeys ? request.keys : request.queries; }
  __device__ int resident_head(const Problem& p) const {
    return Pass::kHoldsKeys ? head / (p.block_heads / p.kv_heads) : head;
  }
  __device__ int tiles() const { return ceil_div(resident_rows(), kResidentRows); }
  // None in a block past the last request's.
  __device__ int items(const Problem& p) const { return min(p.paired ? tiles() - 2 * slot : tiles(), 1 + p.paired); }

  // The streamed rows that a resident row meets.
  __device__ Range met_by(const Problem& p, int resident_row) const {
    if (!Pass::kHoldsKeys) return {request.first_key(p, resident_row), request.end_key(p, resident_row)};
    const int query = resident_row - request.position(0);
    return {clamp(query - p.window_right, 0, request.queries), clamp(query + p.window_left + 1, 0, request.queries)};
  }

  __device__ Item item(const Problem& p, int number) const {
    const int first_resident = (number ? tiles() - 1 - slot : slot) * kResidentRows;
    const int first = met_by(p, first_resident).first,
              end = met_by(p, min(first_resident + kResidentRows, resident_rows()) - 1).end;
    const int runs = ceil_div(max(end - first, 0), Pass::kRows);
    // The parts of a group may differ by a head. The larger come first.
    const auto first_head_of = [&](uint32_t part) {
      return uniform<int>(ceil_div<uint32_t>(part * p.q_heads.value, p.block_heads));
    };
    const int first_head = Pass::kHoldsKeys ? first_head_of(head) : p.group.divide(head).quotient;
    const int heads = Pass::kHoldsKeys ? first_head_of(head + 1) - first_head : 1;
    const bool downwards = Pass::kHoldsKeys && p.paired && number == 0;
    const int row = downwards ? first + (runs - 1) * Pass::kRows : first;
    const int stride = downwards ? -Pass::kRows : Pass::kRows;
    return {first_resident, runs * heads, {row, first_head}, stride, row + runs * stride, first_head + heads};
  }

  // It follows each of an item's steps, for the warp's 16 rows from `first`. The last leaves the sums of all segments.
  __device__ void end_step(const Problem& p, int first, int done, int steps, Sums<Pass>& sums) const {
    if (steps <= Pass::kSegmentSteps) [[likely]]
      return;
    const bool is_last = done + 1 == steps, has_earlier = done >= Pass::kSegmentSteps;
    if (!is_last && (done + 1u) % Pass::kSegmentSteps) return;
    constexpr int kWidth = Pass::kOfScores * kQkDim + Pass::kOfValues * kValueDim;
    const int lane = fresh_thread_index() % 32, start = Pass::kHoldsKeys ? request.first_page : request.first_token;
    const int64_t first_token = p.layout == Layout::kDense ? int64_t{request.index} * resident_rows() : start;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first + i * 8 + lane / 4;
      const bool exists = row < resident_rows();
      auto* own =
          reinterpret_cast<float2*>(p.segment_sums + ((first_token + row) * p.block_heads + head) * kWidth) + lane % 4;
      const auto add_earlier = [&](auto& fragments) {
#pragma unroll
        for (float (&four)[4] : fragments) {
          const float2 earlier = exists && has_earlier ? *own : float2{};
          const float2 total{four[2 * i] + earlier.x, four[2 * i + 1] + earlier.y};
          if (exists) *own = total;
          four[2 * i] = is_last ? total.x : 0;
          four[2 * i + 1] = is_last ? total.y : 0;
          own += 4;
        }
      };
      if constexpr (Pass::kOfScores) add_earlier(sums.qk);
      if constexpr (Pass::kOfValues) add_earlier(sums.value);
    }
  }

  // Writes the warp's 16 rows from `first`. Nothing adds up the gradients of keys that requests share, so they are NaN.
  __device__ void write(const Problem& p, int first, const Sums<Pass>& sums) const {
    const bool spoiled = Pass::kHoldsKeys && p.layout == Layout::kRagged && p.placed[request.index].shares_keys;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first + i * 8 + threadIdx.x % 32 / 4;
      const int token = (Pass::kHoldsKeys ? request.first_page : request.first_token) + row;
      const auto store = [&](const Rows<Element, 3>& to, const auto& fragments, float factor) {
        const int columns = row < resident_rows() ? to.width : 0;
        store_fragment_row(to.row(request.index, token, head), columns, fragments, i, spoiled ? NAN : factor);
      };
      if constexpr (Pass::kOfScores) store(p.gradients.qk, sums.qk, p.logit_scale);
      if constexpr (Pass::kOfValues) store(p.gradients.value, sums.value, 1);
    }
  }
};

}  // namespace neve::backward

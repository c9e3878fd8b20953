// Changes logits in place by a soft cap, a sparse bias and the penalties for tokens that a request has had.
//
// A block takes a segment of one row's vocabulary. It counts that segment's tokens in shared memory, so no table of
// counts outlives a call, and lists those that it meets. Without a cap only their logits change. Each is rounded once.
//
// Roofline  L2: each block reads all of its row's tokens. With a cap, memory: the logits are read and written.
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/view.cuh>

namespace neve::penalties {

using Element = DTYPE;
constexpr int kThreads = 512, kSegment = 4096, kInFlight = 4;
constexpr uint32_t kInPrompt = 1u << 31, kHasBias = 1u << 30;

struct Shared {
  alignas(16) uint32_t counts[kSegment];  // How often the output has each token, with `kInPrompt` and `kHasBias`.
  alignas(16) int biases[kSegment];       // The last column of `bias_tokens` that names each token.
  uint16_t marked[kSegment];              // The places whose count is not 0, in any order.
  int marks;
};

struct Problem {
  Rows<Element, 1> logits;
  Indices tokens, lens, prompt_lens, bias_tokens;
  int most_tokens, bias_count;
  FloatTable repetition, frequency, presence, bias;
  float softcap;
  Divisor segments;
};

__global__ void __launch_bounds__(kThreads, tier::blocks_on_an_sm(4, kThreads))
    penalize_kernel(const __grid_constant__ Problem p) {
  __shared__ Shared shared;
  const auto [request, segment] = p.segments.divide(blockIdx.x);
  const unsigned first = segment * kSegment, width = min(p.logits.width - first, kSegment);
#pragma unroll
  for (int place = 4 * threadIdx.x; place < kSegment; place += 4 * kThreads) {
    store<4>(shared.counts + place, {});
    if (p.bias_count) store<4>(shared.biases + place, {});
  }
  if (threadIdx.x == 0) shared.marks = 0;
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();

  // The first tokens are asked for before the length is known.
  int tokens[kInFlight];
  const auto load_tokens = [&](int from, int end) {
    const auto column = [&](int i) { return from + i * kThreads; };
    p.tokens.gather(tokens, request, column, [&](int i) { return column(i) < end; });
  };
  load_tokens(threadIdx.x, p.most_tokens);
  const int given = p.lens[request], prompt = p.prompt_lens ? p.prompt_lens[request] : 0;
  const float repetition = p.repetition[request], frequency = p.frequency[request], presence = p.presence[request];
  const int length = repetition != 1 || frequency != 0 || presence != 0 ? clamp(given, 0, p.most_tokens) : 0;

  const auto mark = [&](unsigned place, uint32_t count_before) {
    if (count_before == 0) shared.marked[atomicAdd(&shared.marks, 1)] = place;
  };
#pragma unroll 1
  for (int from = threadIdx.x; from < length; load_tokens(from += kInFlight * kThreads, length)) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int column = from + i * kThreads;
      const unsigned place = tokens[i] - first;
      if (place >= width || column >= length) continue;
      mark(place, column < prompt ? atomicOr(&shared.counts[place], kInPrompt) : atomicAdd(&shared.counts[place], 1));
    }
  }
#pragma unroll 1
  for (int column = threadIdx.x; column < p.bias_count; column += kThreads) {
    const unsigned place = p.bias_tokens.at(request, column) - first;
    if (place >= width) continue;
    atomicMax(&shared.biases[place], column);
    mark(place, atomicOr(&shared.counts[place], kHasBias));
  }
  __syncthreads();

  Element* const row = p.logits.row(request) + first;
  const auto change = [&](unsigned place, float value) {
    const uint32_t seen = shared.counts[place] & ~kHasBias, count = seen & ~kInPrompt;
    if (shared.counts[place] & kHasBias) value += p.bias.at(request, shared.biases[place]);
    if (seen && repetition > 0) value = value > 0 ? value / repetition : value * repetition;
    row[place] = count ? value - fmaf(frequency, count, presence) : value;
  };
  if (!p.softcap) {
#pragma unroll 1
    for (int i = threadIdx.x; i < shared.marks; i += kThreads) change(shared.marked[i], row[shared.marked[i]]);
    return;
  }
#pragma unroll 1
  for (unsigned from = threadIdx.x; from < width; from += kInFlight * kThreads) {
    float logits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) logits[i] = from + i * kThreads < width ? float(row[from + i * kThreads]) : 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (from + i * kThreads >= width) break;
      change(from + i * kThreads, logits[i] == -kInfinity ? logits[i] : p.softcap * tanhf(logits[i] / p.softcap));
    }
  }
}

// A `softcap` of 0 is none.
void penalize(Tensor tokens, Tensor lens, Tensor prompt_lens, Tensor repetition, Tensor frequency, Tensor presence,
              Tensor bias_tokens, Tensor bias, Tensor logits_before, Tensor logits, double repetition_constant,
              double frequency_constant, double presence_constant, double softcap) {
  if (!logits) return;
  const Problem p{Rows<Element, 1>(logits),
                  Indices(tokens),
                  Indices(lens),
                  Indices(prompt_lens),
                  Indices(bias_tokens),
                  int(tokens.size(1)),
                  int(bias_tokens ? bias_tokens.size(1) : 0),
                  FloatTable(repetition, repetition_constant),
                  FloatTable(frequency, frequency_constant),
                  FloatTable(presence, presence_constant),
                  FloatTable(bias, 0),
                  float(softcap),
                  Divisor(ceil_div<int64_t>(logits.size(1), kSegment))};
  Launcher(logits).launch<penalize_kernel>(logits.size(0) * p.segments.value, kThreads, p);
}

}  // namespace neve::penalties

NEVE_EXPORT(penalize, neve::penalties::penalize)

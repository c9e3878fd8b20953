// Changes logits in place by a soft cap, a sparse bias and the penalties for tokens that a request has had.
//
// A block takes a segment of one row's vocabulary. It counts that segment's tokens in shared memory, so no table of
// counts outlives a call, and then changes only the logits that need it. Each is rounded once.
//
// Roofline  L2: each block reads all of its row's tokens. With a cap, memory: the logits are read and written.
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/view.cuh>

namespace neve::penalties {

using Element = DTYPE;
constexpr int kThreads = 512, kHeld = 16, kSegment = kThreads * kHeld;
constexpr uint32_t kInPrompt = 1u << 31;

struct Shared {
  uint32_t counts[kSegment];  // How often the output has each token, and `kInPrompt`.
  int biases[kSegment];       // The last column of `bias_tokens` that names each token, or -1.
};

struct Problem {
  Rows<Element, 1> logits;
  Indices tokens, lens, prompt_lens, bias_tokens;
  int most_tokens, bias_count;
  PerHead repetition, frequency, presence, bias;
  float softcap;
  Divisor segments;
};

__global__ void __launch_bounds__(kThreads, 2) penalize_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const auto [request, segment] = p.segments.divide(blockIdx.x);
  const unsigned first = segment * kSegment, width = min(p.logits.width - first, kSegment);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    shared.counts[i * kThreads + threadIdx.x] = 0;
    shared.biases[i * kThreads + threadIdx.x] = -1;
  }
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();

  const float repetition = p.repetition[request], frequency = p.frequency[request], presence = p.presence[request];
  const bool has_penalties = repetition != 1 || frequency != 0 || presence != 0;
  const int length = has_penalties ? clamp(p.lens[request], 0, p.most_tokens) : 0;
  const int prompt = p.prompt_lens ? p.prompt_lens[request] : 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < length; i += kThreads) {
    const unsigned place = p.tokens.at(request, i) - first;
    if (place >= width) continue;
    if (i < prompt) atomicOr(&shared.counts[place], kInPrompt);
    else atomicAdd(&shared.counts[place], 1);
  }
  for (int i = threadIdx.x; i < p.bias_count; i += kThreads) {
    if (const unsigned place = p.bias_tokens.at(request, i) - first; place < width) atomicMax(&shared.biases[place], i);
  }
  __syncthreads();

  // All loads are asked for before the first is used.
  Element* const row = p.logits.row(request) + first;
  const auto changes = [&](unsigned place) {
    return shared.counts[place] || shared.biases[place] >= 0 || (p.softcap && place < width);
  };
  Element logits[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (changes(i * kThreads + threadIdx.x)) logits[i] = row[i * kThreads + threadIdx.x];
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const unsigned place = i * kThreads + threadIdx.x, count = shared.counts[place] & ~kInPrompt;
    if (!changes(place)) continue;
    float value = logits[i];
    if (p.softcap && value != -kInfinity) value = p.softcap * tanhf(value / p.softcap);
    if (shared.biases[place] >= 0) value += p.bias.at(request, shared.biases[place]);
    if (shared.counts[place] && repetition > 0) value = value > 0 ? value / repetition : value * repetition;
    if (count) value -= fmaf(frequency, count, presence);
    row[place] = value;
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
                  PerHead(repetition, repetition_constant),
                  PerHead(frequency, frequency_constant),
                  PerHead(presence, presence_constant),
                  PerHead(bias, 0),
                  float(softcap),
                  Divisor(ceil_div<int64_t>(logits.size(1), kSegment))};
  Launcher(logits).launch<penalize_kernel, sizeof(Shared)>(logits.size(0) * p.segments.value, kThreads, p);
}

}  // namespace neve::penalties

NEVE_EXPORT(penalize, neve::penalties::penalize)

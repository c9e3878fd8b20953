// The likeliest tokens of each row and their log-probabilities, and those of some tokens that the caller names.
//
// Kernels   As in sample.cu, every SM summarises chunks of the rows. A block for each row then finds the cut below its
//           n-th token (search.cuh), collects the tokens above that, and ranks them against each other.
// Roofline  Memory: one read of the logits.
#include <neve/index_output.cuh>

#include "proposals.cuh"

namespace neve::sampling {

struct Problem {
  Summaries summaries;
  Indices tokens;
  int wanted, named;  // How many of the likeliest tokens, and how many `tokens`, each row has.
  IndexOutput ids;
  float *logprobs, *token_logprobs;
};

__global__ void __launch_bounds__(kThreads, 1) top_kernel(const __grid_constant__ Problem p) {
  __shared__ Proposals masses;
  __shared__ Key likeliest[kThreads];
  __shared__ int found;
  const int64_t request = blockIdx.x;
  const int chunks = p.summaries.chunks.value;
  const Summary* summaries = p.summaries.data + request * chunks;
  const Row row = p.summaries.logits.row(request, 0);
  search.histogram.clear_own();
  admit_next_kernel();
  await_previous_kernel();

  const auto [top, lowest_top] = survey(summaries, chunks);
  const bool is_valid = top >= kLowest && top <= FLT_MAX;
  if (threadIdx.x == 0) {
    search.start(row, Scale::from(top, kLog2E), summaries, chunks, lowest_top);
    search.total = found = 0;
  }
  const float log_total = is_valid ? logf(weight_of(masses.add_up(Scale::from(top, kLog2E), summaries, chunks))) : NAN;
  const auto logprob = [&](float value) { return value - top - log_total; };
  for (int i = threadIdx.x; i < p.named; i += kThreads) {
    const int id = p.tokens.at(request, i);
    p.token_logprobs[request * p.named + i] = logprob(id >= 0 && id < row.width ? row[id] : -kInfinity);
  }
  __syncthreads();

  if (is_valid && p.wanted > 0) {
    const Key floor = find_cut(floor_of(kLowest), {0, static_cast<uint32_t>(p.wanted)}).range.low;
    visit_tokens(search.from(floor), [&](Key key, float) { likeliest[atomicAdd(&found, 1)] = key; });
    __syncthreads();
  }
  if (threadIdx.x >= p.wanted) return;
  // Places that no token takes come last.
  const bool exists = threadIdx.x < found;
  const Key key = exists ? likeliest[threadIdx.x] : 0;
  int rank = exists ? 0 : threadIdx.x;
  for (int other = 0; other < found && exists; ++other) rank += likeliest[other] > key;
  p.ids.set(request, rank, exists ? row.id(key) : -1);
  p.logprobs[request * p.wanted + rank] = logprob(exists ? value_of(key) : -kInfinity);
}

// The results are contiguous, and `summaries` is scratch.
void top_logprobs(Tensor logits, Tensor tokens, Tensor logprobs, Tensor ids, Tensor token_logprobs, Tensor summaries) {
  if (!ids && !tokens) return;
  const Tensor none(nullptr);
  const Problem p{Summaries(Logits(logits, none), FloatTable(none, 1), summaries),
                  Indices(tokens),
                  int(ids.size(1)),
                  int(tokens ? tokens.size(1) : 0),
                  IndexOutput(ids),
                  logprobs.data<float>(),
                  token_logprobs.data<float>()};
  expect_at_least("the number of threads", kThreads, p.wanted);
  const Launcher launcher(logits);
  summarize(launcher, p.summaries);
  launcher.launch<top_kernel>(logits.size(0), kThreads, p);
}

}  // namespace neve::sampling

NEVE_EXPORT(top_logprobs, neve::sampling::top_logprobs)

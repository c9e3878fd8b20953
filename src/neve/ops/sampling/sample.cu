// From logits to tokens, or to the distribution that the filters leave.
//
// Kernels   1. Every SM summarises chunks of the rows (summaries.cuh). For top-k that is the only pass over them.
//           2. A block for each row finds the filters' cuts (search.cuh) and draws. With a small k, it draws from the
//              tokens that it holds. Otherwise it tries proposals first (proposals.cuh), as the summaries or one pass
//              over the chunks above a proposal say whether top-p keeps it, where finding the cut takes two or three.
//           3. If a whole distribution is wanted, every SM writes it (distribution.cuh).
// Roofline  Memory: one read of the logits. For a few rows, the latency of the second kernel's dozen barriers.
#include <neve/facts.h>
#include <neve/index_output.cuh>
#include <neve/launch.cuh>

#include "distribution.cuh"
#include "proposals.cuh"

namespace neve::sampling {

enum class Order { kTopKFirst, kMinPFirst, kJoint };

struct Problem {
  Summaries summaries;
  Indices rows;  // For each result, the row of the logits that it is drawn from.
  Indices top_k;
  int top_k_constant;
  FloatTable top_p, min_p;
  Order order;
  Random random;
  bool draws, describes;
  bool keeps_ties;  // Whether a filter also keeps the tokens that tie with its last.
  IndexOutput ids;
  float* logprobs;
  int64_t logprob_stride;
  Choice* choices;

  __device__ ulonglong2 bits(int use) const {
    const auto [request, node] = summaries.logits.nodes.divide(blockIdx.x);
    return random.bits(request, node, use);
  }

  __device__ void write(const Choice& choice, float logprob) const {
    if (threadIdx.x != 0) return;
    if (ids) ids.set(blockIdx.x, choice.token);
    if (logprobs) logprobs[blockIdx.x * logprob_stride] = logprob;
    if (choices) choices[blockIdx.x] = choice;
  }
};

struct Filter {
  int k;
  float p, min_p;
  bool has_k, has_p, has_min_p, proposes;

  __device__ Filter(const Problem& problem, int request, bool greedy)
      : k(greedy          ? 1
          : problem.top_k ? problem.top_k[request]
                          : problem.top_k_constant),
        p(problem.top_p[request]), min_p(problem.min_p[request]) {
    has_k = 0 < k && k < problem.summaries.logits.first.width;
    has_p = p < 1 && !greedy;
    has_min_p = min_p > 0 && !greedy;
    proposes = problem.draws && !(has_k && k <= kMostHeld);
  }

  // Top-p keeps a token that has less than this before it.
  __device__ Mass limit(float whole) const {
    return has_p ? max(Mass{__float2ull_ru(fmaxf(p, 0) * whole)}, Mass{1}) : kAnyMass;
  }
};

__global__ void __launch_bounds__(kThreads, 1) choose_kernel(const __grid_constant__ Problem p) {
  __shared__ Proposals proposals;
  const Logits& logits = p.summaries.logits;
  const auto [request, node] = logits.nodes.divide(blockIdx.x);
  const int chunks = p.summaries.chunks.value;
  search.histogram.clear_own();
  admit_next_kernel();
  await_previous_kernel();

  const int source = p.rows ? p.rows[request] : request;
  const Choice invalid{.inverse_weight = NAN};
  if (source < 0 || source >= logits.requests) return p.write(invalid, NAN);
  const Filter filter(p, request, p.summaries.temperatures.is_greedy(source));
  const Summary* summaries = p.summaries.data + int64_t{source * logits.nodes.value + node} * chunks;
  const float sharpness = p.summaries.temperatures.sharpness(source);
  const auto [top, lowest_top] = survey(summaries, chunks);
  if (top < kLowest || top > FLT_MAX) return p.write(invalid, NAN);
  if (threadIdx.x == 0)
    search.start(logits.row(source, node), Scale::from(top, sharpness), summaries, chunks, lowest_top);
  const bool needs_total = filter.proposes || !filter.has_k || p.order == Order::kJoint;
  Mass mass = needs_total ? proposals.add_up(Scale::from(top, sharpness), summaries, chunks) : 0;
  if (threadIdx.x == 0) search.total = mass;
  __syncthreads();
  if (filter.proposes) proposals.make(p.bits(threadIdx.x / 32));

  const Key min_p_floor = filter.has_min_p ? search.scale.floor_at(fminf(filter.min_p, 1)) : floor_of(kLowest);
  Key floor = p.order == Order::kMinPFirst ? min_p_floor : floor_of(kLowest);
  const auto cut_at = [&](Tally goal) {
    const Cut cut = find_cut(floor, goal);
    floor = cut.range.low;
    mass = cut.mass;
    if (p.keeps_ties && cut.reached) {
      floor = floor_of(value_of(token_in(cut.range)));
      mass = mass_from(floor);
    }
  };
  if (filter.has_k) cut_at({0, static_cast<uint32_t>(filter.k)});
  else if (filter.has_p && filter.has_min_p && p.order == Order::kMinPFirst) mass = mass_from(floor);
  const Mass limit = filter.limit(p.order == Order::kJoint ? search.total : mass);
  floor = max(floor, min_p_floor);

  Key token = filter.proposes ? proposals.first_kept(floor, limit, p.keeps_ties) : kNoToken;
  if (token == kNoToken || p.describes) {
    if (filter.has_p) cut_at(limit);
    else if (filter.has_min_p) mass = mass_from(floor);
  }
  if (token == kNoToken && p.draws) token = token_in(find_cut(floor, share_of(mass, p.bits(kDirectDraw).x) + 1).range);
  const Choice choice{floor, search.scale, 1 / weight_of(mass), search.row.id(token)};
  p.write(choice, logf(choice.scale.weight(value_of(token)) * choice.inverse_weight));
}

// `summaries` is scratch. So is `choices`, unless drafts are then verified; `stream` is 1 for those.
void sample(Tensor logits, Tensor allowed, Tensor rows, Tensor temperature, Tensor top_k, Tensor top_p, Tensor min_p,
            Tensor seed, Tensor position, Tensor key, Tensor ids, Tensor logprobs, Tensor distribution,
            Tensor summaries, Tensor choices, double temperature_constant, int64_t top_k_constant,
            double top_p_constant, double min_p_constant, int64_t order, int64_t position_constant, bool keeps_ties,
            int64_t stream, bool describes, bool masks) {
  if (!ids && !choices) return;
  const Logits all(logits, allowed);
  const Problem p{
      .summaries = Summaries(all, FloatTable(temperature, temperature_constant), summaries),
      .rows = Indices(rows),
      .top_k = Indices(top_k),
      .top_k_constant = static_cast<int>(top_k_constant),
      .top_p = FloatTable(top_p, top_p_constant),
      .min_p = FloatTable(min_p, min_p_constant),
      .order = static_cast<Order>(order),
      .random = {Indices(seed), Indices(position), position_constant, Indices(key), static_cast<uint32_t>(stream)},
      .draws = !distribution,
      .describes = describes,
      .keeps_ties = keeps_ties,
      .ids = IndexOutput(ids),
      .logprobs = logprobs.data<float>(),
      .logprob_stride = logprobs ? logprobs.stride(0) : 0,
      .choices = choices.data<Choice>(),
  };
  const Launcher launcher(logits);
  summarize(launcher, p.summaries);
  launcher.launch<choose_kernel>(ids ? ids.size(0) : all.requests * all.nodes.value, kThreads, p);
  if (distribution && masks) write_distribution<Element>(launcher, all, p.choices, distribution, true);
  else if (distribution) write_distribution<float>(launcher, all, p.choices, distribution, false);
}

void list_facts(Facts& facts) { facts.add_line({{"choice_words", sizeof(Choice) / 4}}); }

}  // namespace neve::sampling

NEVE_EXPORT(sample, neve::sampling::sample)
NEVE_EXPORT_FACTS(neve::sampling::list_facts)

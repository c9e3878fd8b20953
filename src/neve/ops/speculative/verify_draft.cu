// Walks a tree of drafted tokens, given what ops/sampling/sample.cu made of the target's logits at each node.
//
// Without the draft's probabilities, a child is accepted if it is the token drawn at its parent.
// With them (q, against the target's p), children are tried in turn, each with probability r(token) / q(token). At
// first r is p, and after each rejection what is left of it: max(r - q, 0), normalised. That is always a multiple of
// max(p - a q, 0), where a is the sum of those terms' totals so far.
//
// A block takes a request, and all its threads take the same path. Only a rejection reads whole rows.
#include <neve/index_output.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/sampling/block_draw.cuh>
#include <neve/sampling/random.cuh>
#include <neve/sampling/row.cuh>

namespace neve::speculative {

using namespace sampling;

struct Problem {
  Logits logits;
  const Choice* choices;
  Indices draft_tokens, parents;
  int first_drafted;  // The node of draft_tokens' first column.
  Rows<const float, 2> draft_probs;
  Random random;
  Rows<const float, 1> coins;  // If given, these replace the random numbers of each node but the root.
  IndexOutput tokens, num_accepted, accepted_nodes;
};

// What is left of the target's distribution at a node.
struct Residual {
  Row row;
  Choice choice;
  const float* draft_probs;
  float spent = 0;

  __device__ Residual(const Problem& p, int request, int node)
      : row(p.logits.row(request, node)), choice(p.choices[request * p.logits.nodes.value + node]),
        draft_probs(p.draft_probs.row(request, node)) {}

  __device__ float drafted(int id) const { return __saturatef(draft_probs[id]); }
  __device__ float operator()(int id) const {
    return fmaxf(choice.probability(row, row[id], id) - spent * drafted(id), 0);
  }
};

__global__ void __launch_bounds__(kThreads, 2) verify_kernel(const __grid_constant__ Problem p) {
  const int request = blockIdx.x, nodes = p.logits.nodes.value, width = p.logits.first.width;
  admit_next_kernel();
  await_previous_kernel();

  int node = 0, accepted = 0;
  const auto emit = [&](int token) {
    if (threadIdx.x == 0) {
      p.tokens.set(request, accepted, token);
      p.accepted_nodes.set(request, accepted, node);
    }
  };
  Residual left(p, request, 0);
  for (int child = 1; child < nodes && left.choice.is_valid(); ++child) {
    if ((p.parents ? p.parents.at(request, child) : child - 1) != node) continue;
    const int token = p.draft_tokens.at(request, child - p.first_drafted);
    if (token < 0 || token >= width) continue;
    if (p.draft_probs.data) {
      const float total = left.spent ? weight_of(BlockDraw(width, left).total()) : 1;
      const float coin =
          p.coins.data ? p.coins.row(request)[child - 1] : (p.random.bits(request, child, kCoin).x >> 40) * 0x1p-24f;
      if (!(fmaxf(coin, 0) * left.drafted(token) * total < left(token))) {
        left.spent += total;
        continue;
      }
    } else if (token != left.choice.token) {
      continue;
    }
    emit(token);
    ++accepted;
    node = child;
    left = Residual(p, request, child);
  }

  int last = left.choice.token;
  if (left.spent) {
    BlockDraw residual(width, left);
    if (residual.total()) last = residual.draw(p.random.bits(request, node, kResidualDraw).x);
  }
  emit(last);
  if (threadIdx.x == 0) p.num_accepted.set(request, accepted);
  for (int i = accepted + 1 + threadIdx.x; i < nodes; i += blockDim.x) {
    p.tokens.set(request, i, -1);
    p.accepted_nodes.set(request, i, -1);
  }
}

void verify_draft(Tensor logits, Tensor allowed, Tensor choices, Tensor draft_tokens, Tensor parents,
                  Tensor draft_probs, Tensor coins, Tensor seed, Tensor position, Tensor key, Tensor tokens,
                  Tensor num_accepted, Tensor accepted_nodes, int64_t position_constant, int64_t stream) {
  if (!logits) return;
  const Problem p{
      .logits = Logits(logits, allowed),
      .choices = choices.data<const Choice>(),
      .draft_tokens = Indices(draft_tokens),
      .parents = Indices(parents),
      .first_drafted = static_cast<int>(logits.size(1) - draft_tokens.size(1)),
      .draft_probs = draft_probs ? Rows<const float, 2>(draft_probs) : Rows<const float, 2>{},
      .random = {Indices(seed), Indices(position), position_constant, Indices(key), static_cast<uint32_t>(stream)},
      .coins = coins ? Rows<const float, 1>(coins) : Rows<const float, 1>{},
      .tokens = IndexOutput(tokens),
      .num_accepted = IndexOutput(num_accepted),
      .accepted_nodes = IndexOutput(accepted_nodes),
  };
  Launcher(logits).launch<verify_kernel>(logits.size(0), draft_probs ? kThreads : 32, p);
}

}  // namespace neve::speculative

NEVE_EXPORT(verify_draft, neve::speculative::verify_draft)

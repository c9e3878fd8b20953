// Verifies EAGLE's tree in SGLang's buffers: against the target's greedy tokens, or by its probabilities and given
// coins. A block takes a request. One thread walks the tree, and all draw the last token.
#include <neve/index_output.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/sampling/block_draw.cuh>

namespace neve::speculative {

struct Walk {
  int node;
  float unused_coin;  // The last coin, stretched over what the rejected children left of its range.
};

struct Problem {
  Indices candidates, flat_ids, first_child, next_sibling, target_tokens;
  Rows<const float, 2> target_probs;
  Rows<const float, 1> coins;
  FloatTable last_coins;
  Rows<float, 2> rejected_probs;
  IndexOutput predicts, path, num_accepted;
  int nodes, longest_path, predict_count;
  float single_threshold, sum_threshold;

  __device__ void predict(int request, int node, int token) const {
    if (const int at = flat_ids.at(request, node); at >= 0 && at < predict_count) predicts.set(at, token);
  }

  __device__ Walk walk(int request) const {
    int node = 0, accepted = 0, child = first_child.at(request, 0);
    float rejected = 0;
    path.set(request, 0, flat_ids.at(request, 0));
    // A sound tree has no node twice.
    for (int step = 1; step < nodes && child >= 0 && child < nodes && accepted + 1 < longest_path; ++step) {
      const int token = candidates.at(request, child);
      bool accepts = target_tokens && token == target_tokens.at(request, node);
      if (!target_tokens && token >= 0 && token < target_probs.width) {
        const float probability = target_probs.row(request, node)[token];
        rejected += probability;
        accepts = probability > 0 &&
                  (coins.row(request)[node] <= rejected / sum_threshold || probability >= single_threshold);
        if (!accepts) rejected_probs.row(request, node)[token] = probability;
      }
      if (accepts) {
        predict(request, node, token);
        node = child;
        rejected = 0;
        path.set(request, ++accepted, flat_ids.at(request, node));
      }
      child = (accepts ? first_child : next_sibling).at(request, child);
    }
    num_accepted.set(request, accepted);
    const float used = rejected / sum_threshold;
    return {node, target_tokens ? 0 : (coins.row(request)[node] - used) / (1 - used)};
  }
};

__global__ void __launch_bounds__(kThreads) verify_kernel(const __grid_constant__ Problem p) {
  __shared__ Walk walk;
  const int request = blockIdx.x;
  admit_next_kernel();
  await_previous_kernel();
  if (threadIdx.x == 0) walk = p.walk(request);
  if (p.target_tokens) return p.predict(request, walk.node, p.target_tokens.at(request, walk.node));
  __syncthreads();

  const float *target = p.target_probs.row(request, walk.node), *rejected = p.rejected_probs.row(request, walk.node);
  BlockDraw residual(p.target_probs.width, [&](int id) { return __saturatef(target[id] - rejected[id]); });
  const float coin = __saturatef(p.last_coins.data ? p.last_coins[request] : walk.unused_coin);
  const int token = residual.total() ? residual.draw(__float2ull_rz(coin * 0x1p64f)) : 0;
  if (threadIdx.x == 0) p.predict(request, walk.node, token);
}

void eagle_verify(Tensor candidates, Tensor flat_ids, Tensor first_child, Tensor next_sibling, Tensor target_tokens,
                  Tensor target_probs, Tensor coins, Tensor last_coins, Tensor predicts_before, Tensor path_before,
                  Tensor rejected_probs_before, Tensor predicts, Tensor path, Tensor rejected_probs,
                  Tensor num_accepted, double single_threshold, double sum_threshold) {
  if (!candidates) return;
  const Problem p{
      .candidates = Indices(candidates),
      .flat_ids = Indices(flat_ids),
      .first_child = Indices(first_child),
      .next_sibling = Indices(next_sibling),
      .target_tokens = Indices(target_tokens),
      .target_probs = target_probs ? Rows<const float, 2>(target_probs) : Rows<const float, 2>{},
      .coins = target_probs ? Rows<const float, 1>(coins) : Rows<const float, 1>{},
      .last_coins = FloatTable(last_coins, 0),
      .rejected_probs = target_probs ? Rows<float, 2>(rejected_probs) : Rows<float, 2>{},
      .predicts = IndexOutput(predicts),
      .path = IndexOutput(path),
      .num_accepted = IndexOutput(num_accepted),
      .nodes = static_cast<int>(candidates.size(1)),
      .longest_path = static_cast<int>(path.size(1)),
      .predict_count = static_cast<int>(predicts.size(0)),
      .single_threshold = static_cast<float>(single_threshold),
      .sum_threshold = static_cast<float>(sum_threshold),
  };
  Launcher(candidates).launch<verify_kernel>(candidates.size(0), target_probs ? kThreads : 1, p);
}

}  // namespace neve::speculative

NEVE_EXPORT(eagle_verify, neve::speculative::eagle_verify)

// A layer of experts for a few tokens, in two launches, where each choice reads its expert's weights for itself.
// stream.cuh has the design.
//
// Up    Each choice has some blocks, which multiply its token and apply the activation.
// Down  Each token has some blocks. A block multiplies the same rows of all the token's experts, so it can add their
//       results itself, and the addends too. Its experts are known early, so it prefetches while the first kernel runs.
#include <neve/expert_addends.cuh>

#include "output.cuh"
#include "stream.cuh"

namespace neve::gemm::streamed {

struct Routing {
  Indices ids;
  FloatTable weights;
  int experts;
  Divisor top_k, blocks;  // The latter are those of a choice, or of a token.

  // -1 for an id that is out of range.
  __device__ int expert(int token, int choice) const {
    const int id = ids.at(token, choice);
    return id >= 0 && id < experts ? id : -1;
  }
};

// What a block of the up projection multiplies.
struct Choice {
  int slot, tile, token;

  __device__ Choice(const Problem& p, const Routing& routing) {
    const auto [product, within] = routing.blocks.divide(block_index(p));
    slot = product;
    tile = within;
    token = routing.top_k.divide(slot).quotient;
  }

  __device__ int expert(const Routing& routing) const {
    return routing.expert(token, slot - token * routing.top_k.value);
  }
};

__global__ void __maxnreg__(registers(1))
    up_kernel(const __grid_constant__ Problem p, const __grid_constant__ Routing routing, const Activator activator) {
  Shared& shared = shared_memory();
  init_barriers(p, shared);
  __syncthreads();
  const Choice own(p, routing);
  await_previous_kernel();
  // Consumers need not know the expert, so they ask for x at once.
  const bool is_consumer = threadIdx.x / 32 < p.consumers();
  multiply<1, false>(p, shared, TileStrips(p, own.tile, is_consumer ? 0 : own.expert(routing)), own.token);

  for_each_output(p, [&](int, int pair) {
    const Choice own(p, routing);
    const TileStrips strips(p, own.tile, own.expert(routing));
    const Destination destination(p, own.slot, strips.first_pair + pair, activator.gated);
    const float2 values = activator(PendingPair(p, shared, strips, 0, pair).get(p, shared));
    if (pair < strips.pairs(p)) destination.write(values);
  });
}

// The same strips of each of a token's experts. Those of one choice follow each other.
struct ChosenStrips {
  const TileStrips& of_choice;
  const Shared& shared;
  const Divisor& strips_per_choice;
  int count;

  __device__ Strip operator[](int index) const {
    const auto [choice, within] = strips_per_choice.divide(index);
    // The last block may have fewer strips than the others. It repeats its last.
    Strip strip = of_choice[min(within, of_choice.count - 1)];
    strip.matrix = shared.experts[choice];
    strip.x_row = choice;
    return strip;
  }
};

__global__ void __maxnreg__(registers(1))
    down_kernel(const __grid_constant__ Problem p, const __grid_constant__ Routing routing,
                const __grid_constant__ Divisor strips_per_choice, const ExpertAddends<X> addends) {
  constexpr int kPairLanes = 8, kWarpPairs = 32 / kPairLanes;
  Shared& shared = shared_memory();
  const auto [token, block] = routing.blocks.divide(block_index(p));
  const int top_k = routing.top_k.value;
  // The first kernel admits this one only after its own wait, so the choices and the addends are final.
  fence_acquire_gpu();
  if (threadIdx.x < top_k) shared.experts[threadIdx.x] = routing.expert(token, threadIdx.x);
  init_barriers(p, shared);
  __syncthreads();
  const TileStrips own(p, block);
  const ChosenStrips strips{own, shared, strips_per_choice, top_k * strips_per_choice.value};
  multiply<1>(p, shared, strips, token * top_k);

#pragma unroll 1
  for (int first = epilogue_rank(p) * kWarpPairs; first < own.pairs(p) && !is_filler(p);
       first += p.warps * kWarpPairs) {
    const int pair = min(first + int(threadIdx.x) % 32 / kPairLanes, own.pairs(p) - 1);
    const int upper = 2 * (own.first_pair + pair), lower = min(upper + 1, p.features - 1);
    const auto of = [&](const Rows<const X, 1>& rows) {
      return rows.data ? float2{float(rows.row(token)[upper]), float(rows.row(token)[lower])} : float2{};
    };
    const float2 of_shared = of(addends.shared), residual = of(addends.residual);
    const float factor = addends.factor_of_shared(token);
    const Destination destination(p, token, own.first_pair + pair);
    float2 sum{};
#pragma unroll 1
    for (int choice = threadIdx.x % kPairLanes; choice < top_k; choice += kPairLanes) {
      if (shared.experts[choice] < 0) continue;
      const float weight = routing.weights.at(token, choice);
      const float2 values =
          PendingPair(p, shared, strips, 0, choice * strips_per_choice.value * kStripPairs + pair).get(p, shared);
      sum = {fmaf(values.x, weight, sum.x), fmaf(values.y, weight, sum.y)};
    }
    sum = {lanes_reduce(sum.x, kPairLanes, Sum()) + fmaf(of_shared.x, factor, residual.x),
           lanes_reduce(sum.y, kPairLanes, Sum()) + fmaf(of_shared.y, factor, residual.y)};
    if (threadIdx.x % kPairLanes == 0 && first + threadIdx.x % 32 / kPairLanes == pair) destination.write(sum);
  }
  cp_async_wait_all();
}

// It is the down projection if it has `weights`. That must follow the up projection directly.
void streamed_experts(Tensor x, Tensor w, Tensor w_scale, Tensor w_global_scale, Tensor bias, Tensor ids,
                      Tensor weights, Tensor shared, Tensor shared_gate, Tensor residual, Tensor out,
                      int64_t w_block_rows, int64_t w_block_columns, bool swizzled, int64_t activation, bool gated,
                      bool interleaved, double limit, int64_t products, int64_t tiles, int64_t blocks, int64_t teams,
                      int64_t warps, int64_t stages, int64_t steps_ahead, int64_t least_shared_bytes) {
  const Operand weight(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled);
  const Activator activator(activation, gated, limit);
  const int top_k = ids.size(1);
  const Launcher launcher(out);
  const Problem p(operands_of(x, weight, bias, out), w, Norm(), 1, weights ? top_k : 1, activator.gap(w, interleaved),
                  {products, tiles, blocks, teams, warps, stages, steps_ahead, least_shared_bytes});
  const Routing routing{Indices(ids), FloatTable(weights, 0), int(w.size(0)), Divisor(top_k), Divisor(p.tiles)};
  if (!weights) return launch<up_kernel>(launcher, p, 1, routing, activator);
  launch<down_kernel>(launcher, p, 1, routing, Divisor(p.tile_strips()),
                      ExpertAddends<X>(shared, shared_gate, residual));
}

}  // namespace neve::gemm::streamed

NEVE_EXPORT(streamed_experts, neve::gemm::streamed::streamed_experts)
NEVE_EXPORT_FACTS(neve::gemm::streamed::list_facts)

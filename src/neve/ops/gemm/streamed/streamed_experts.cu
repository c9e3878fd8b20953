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
  PerHead weights;
  int experts;
  Divisor top_k, blocks;  // The latter are those of a choice, or of a token.

  // -1 for an id that is out of range.
  __device__ int expert(int token, int choice) const {
    const int id = ids.at(token, choice);
    return id >= 0 && id < experts ? id : -1;
  }
};

__global__ void __maxnreg__(kRegisters)
    up_kernel(const __grid_constant__ Problem p, const __grid_constant__ Routing routing, const Activator activator) {
  Shared& shared = shared_memory();
  const auto [slot, block] = routing.blocks.divide(blockIdx.x);
  const auto [token, choice] = routing.top_k.divide(slot);
  await_previous_kernel();
  const BlockStrips strips(p, block, routing.expert(token, choice));
  if (strips.matrix < 0) return;

  Stream<1, BlockStrips> stream(p, shared, strips);
  stream.multiply(token, [] {});
  strips.for_each_output(
      p, [&](int, int, int pair) { activator.write(p, slot, strips.first_pair + pair, stream.result(0, pair)); });
}

// The same strips of each of a token's experts. Those of one choice follow each other.
struct ChosenStrips {
  const BlockStrips& of_choice;
  const Shared& shared;
  const Divisor& strips_per_choice;
  int count;

  __device__ Strip operator[](int index) const {
    const auto [choice, within] = strips_per_choice.divide(index);
    // The last block may have fewer strips than the others. It repeats its last.
    Strip strip = of_choice[min(within, of_choice.count - 1)];
    strip.matrix = shared.of_rows[choice];
    strip.x_row = choice;
    return strip;
  }
};

__global__ void __maxnreg__(kRegisters)
    down_kernel(const __grid_constant__ Problem p, const __grid_constant__ Routing routing,
                const __grid_constant__ Divisor strips_per_choice, const ExpertAddends<X> addends) {
  constexpr int kPairLanes = 8;
  Shared& shared = shared_memory();
  const auto [token, block] = routing.blocks.divide(blockIdx.x);
  const int top_k = routing.top_k.value;
  // The first kernel admits this one only after its own wait, so the choices and the addends are final.
  fence_acquire_gpu();
  if (threadIdx.x < top_k) {
    shared.of_rows[threadIdx.x] = routing.expert(token, threadIdx.x);
    shared.factors[threadIdx.x] = routing.weights.at(token, threadIdx.x);
  }
  __syncthreads();
  const BlockStrips own(p, block);
  const ChosenStrips strips{own, shared, strips_per_choice, top_k * strips_per_choice.value};
  Stream<1, ChosenStrips> stream(p, shared, strips);
  if (const int pair = threadIdx.x; pair < own.pairs) {
    const int upper = 2 * (own.first_pair + pair), lower = min(upper + 1, p.features - 1);
    const auto of = [&](const Rows<const X, 1>& rows) {
      return rows.data ? float2{float(rows.row(token)[upper]), float(rows.row(token)[lower])} : float2{};
    };
    const float2 of_shared = of(addends.shared), residual = of(addends.residual);
    const float factor = addends.factor_of_shared(token);
    shared.of_pairs[pair] = {fmaf(of_shared.x, factor, residual.x), fmaf(of_shared.y, factor, residual.y)};
  }
  await_previous_kernel();

  stream.multiply(token * top_k, [] {});
#pragma unroll 1
  for (int first = 0; first < own.pairs; first += kThreads / kPairLanes) {
    const int pair = first + threadIdx.x / kPairLanes;
    float2 sum{};
#pragma unroll 1
    for (int choice = threadIdx.x % kPairLanes; choice < top_k && pair < own.pairs; choice += kPairLanes) {
      if (shared.of_rows[choice] < 0) continue;
      const float2 values = stream.result(0, choice * strips_per_choice.value * kStripPairs + pair);
      sum = {fmaf(values.x, shared.factors[choice], sum.x), fmaf(values.y, shared.factors[choice], sum.y)};
    }
    sum = {lanes_reduce(sum.x, kPairLanes, Sum()), lanes_reduce(sum.y, kPairLanes, Sum())};
    if (threadIdx.x % kPairLanes == 0 && pair < own.pairs)
      write_pair(p, token, own.first_pair + pair, {sum.x + shared.of_pairs[pair].x, sum.y + shared.of_pairs[pair].y});
  }
}

// It is the down projection if it has `weights`. That must follow the up projection directly.
void streamed_experts(Tensor x, Tensor w, Tensor w_scale, Tensor w_global_scale, Tensor bias, Tensor ids,
                      Tensor weights, Tensor shared, Tensor shared_gate, Tensor residual, Tensor out,
                      int64_t w_block_rows, int64_t w_block_columns, bool swizzled, int64_t activation, bool gated,
                      bool interleaved, double limit, int64_t block_pairs, int64_t chunks_ahead) {
  const Operand weight(w, w_scale, w_global_scale, w_block_rows, w_block_columns, swizzled);
  const Activator activator(activation, gated, limit);
  const int top_k = ids.size(1);
  const Problem p(operands_of(x, weight, bias, out), w, Norm(), 1, weights ? top_k : 1, activator.gap(w, interleaved),
                  block_pairs, chunks_ahead);
  const Routing routing{Indices(ids), PerHead(weights, 0), int(w.size(0)), Divisor(top_k), Divisor(p.blocks())};
  const int blocks = out.size(0) * p.blocks();
  if (!weights) return launch<up_kernel>(out, p, blocks, 1, routing, activator);
  launch<down_kernel>(out, p, blocks, 1, routing, Divisor(p.block_strips()),
                      ExpertAddends<X>(shared, shared_gate, residual));
}

}  // namespace neve::gemm::streamed

NEVE_EXPORT(streamed_experts, neve::gemm::streamed::streamed_experts)
NEVE_EXPORT_FACTS(neve::gemm::streamed::list_facts)

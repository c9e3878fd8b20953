// out = the sum of x over the ranks, in float32 and in the ranks' order; or with a residual, the RMSNorm of that plus
// the residual, as `add_rms_norm_` gives it. rounds.cuh has the protocol.
//
// A block takes `chunk` adjacent runs of 16 bytes; for the norm, whole rows.
// One shot   Every rank sends its whole chunk to every rank, and each sums: one round, and N - 1 copies on the wire.
// Two shots  Each rank sums a slice and then sends that to all: two rounds, and less than two copies.
// Both round the same sums once, so they give the same bits.
#include <neve/reduce.cuh>
#include <neve/rows/grid.cuh>

#include "rounds.cuh"

namespace neve::comm {

using Run = Vector<uint32_t, 4>;
constexpr uint32_t kNaNs = ~0u;

struct Reduction {
  const Run *x, *weight;
  Run *residual, *out;
  int runs, chunk, slice, row_runs;
  bool two_shots, wide_weight;
  float eps;
};

template <class T>
__device__ inline auto widen(Run run) {
  return to_floats<T>(bit_cast<Words<16>>(run));
}
template <class T, int kCount>
__device__ inline Run narrow(const Vector<float, kCount>& values) {
  return bit_cast<Run>(from_floats<T>(values));
}

// Sums one run from each rank. The runs lie `stride` apart.
template <class T>
__device__ inline Run sum_runs(const Run* first, int stride, int ranks) {
  Run runs[kMaxRanks];
#pragma unroll
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if (rank < ranks) runs[rank] = first[rank * stride];
  }
  auto sum = widen<T>(runs[0]);
#pragma unroll
  for (int rank = 1; rank < kMaxRanks; ++rank) {
    if (rank < ranks) rows::combine(sum, widen<T>(runs[rank]), Sum());
  }
  return narrow<T>(sum);
}

// `reduced(i)` is the row's i-th run. The sum with the residual is formed twice, so that a row needs no registers.
template <class T, class Reduced>
__device__ inline void add_and_normalize(const Reduction& r, int first, Reduced reduced) {
  constexpr int kCount = 16 / sizeof(T);
  const auto added = [&](int i) {
    auto values = widen<T>(reduced(i));
    rows::combine(values, widen<T>(r.residual[first + i]), Sum());
    return values;
  };
  float squares = 0;
  for (int i = threadIdx.x; i < r.row_runs; i += kThreads) {
    for (const float value : added(i).values) squares = fmaf(value, value, squares);
  }
  __syncthreads();  // The row before has left the reduction's scratch.
  squares = block_reduce(squares, kThreads / 32, Sum());
  const float factor = rows::inverse_rms<T>(squares, 1.f / (r.row_runs * kCount), r.eps);
  for (int i = threadIdx.x; i < r.row_runs; i += kThreads) {
    auto values = added(i);
    r.residual[first + i] = narrow<T>(values);
    rows::combine(values, load_floats<T, kCount, true>(r.weight, i * kCount, r.wide_weight),
                  [&](float value, float weight) { return value * weight * factor; });
    r.out[first + i] = narrow<T>(values);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    all_reduce_kernel(const __grid_constant__ Team team, const __grid_constant__ Reduction r) {
  Rounds rounds(team);
  const int first = blockIdx.x * r.chunk, count = min(r.chunk, r.runs - first);
  const int slots = blockIdx.x * team.size * r.slice, own_slot = slots + team.rank * r.slice;
  const auto start_of = [&](int rank) { return r.two_shots ? rank * r.slice : 0; };
  const auto sum = [&](const Run* inbox, int i) { return sum_runs<T>(inbox + slots + i, r.slice, team.size); };

  for (int i = threadIdx.x; i < r.slice && rounds.is_sound(); i += kThreads) {
    Run runs[kMaxRanks];
    const auto for_peers = [&](auto visit) {
#pragma unroll
      for (int turn = 0; turn < kMaxRanks; ++turn) {
        if (turn < team.size && start_of(team.peer(turn)) + i < count) visit(runs[turn], team.peer(turn));
      }
    };
    for_peers([&](Run& run, int peer) { run = r.x[first + start_of(peer) + i]; });
    for_peers([&](Run& run, int peer) { rounds.store_buffer<Run>(peer)[own_slot + i] = run; });
  }
  rounds.meet();
  if (r.two_shots) {
    for (int i = threadIdx.x; i < min(r.slice, count - start_of(team.rank)) && rounds.is_sound(); i += kThreads) {
      const Run run = sum(rounds.received<Run>(), i);
      for (int turn = 0; turn < team.size; ++turn) rounds.store_buffer<Run>(team.peer(turn))[own_slot + i] = run;
    }
    rounds.meet();
  }
  admit_next_kernel();

  const Run* inbox = rounds.received<Run>();
  const auto reduced = [&](int i) { return r.two_shots ? inbox[slots + i] : sum(inbox, i); };
  if (r.residual && rounds.is_sound()) {
    for (int row = 0; row < count; row += r.row_runs) {
      add_and_normalize<T>(r, first + row, [&](int i) { return reduced(row + i); });
    }
  } else {
    for (int i = threadIdx.x; i < count; i += kThreads) {
      r.out[first + i] = rounds.is_sound() ? reduced(i) : Run{kNaNs, kNaNs, kNaNs, kNaNs};
    }
  }
}

// The tensors are contiguous, aligned and in whole runs. out may be x. One module has every type, so that no rank
// compiles while its peers wait.
void all_reduce(Tensor x, Tensor weight, Tensor residual, Tensor out, Tensor state, Tensor addresses, Tensor failures,
                int64_t rank, int64_t inbox_bytes, int64_t digest, double timeout, int64_t chunk, int64_t slice,
                double eps) {
  const Launcher launcher(x);
  const Team team(launcher, state, addresses, failures, rank, inbox_bytes, digest, timeout);
  const int per_run = 128 / x.dtype().bits;
  Reduction r{x.data<Run>(), weight.data<Run>(), residual.data<Run>(), out.data<Run>()};
  r.runs = x.elements() / per_run;
  r.chunk = chunk;
  r.slice = slice;
  r.two_shots = slice < chunk;
  if (residual) {
    r.row_runs = weight.elements() / per_run;
    r.wide_weight = weight.dtype().bits == 32;
    r.eps = eps;
  }
  const int blocks = ceil_div(r.runs, r.chunk);
  require(blocks <= kMaxBlocks && blocks * team.size * slice * 16 <= inbox_bytes, "the message does not fit");

  if (per_run == 4) launcher.launch<all_reduce_kernel<float>>(blocks, kThreads, team, r);
  else if (x.dtype().code == kDLBfloat) launcher.launch<all_reduce_kernel<bfloat16>>(blocks, kThreads, team, r);
  else launcher.launch<all_reduce_kernel<float16>>(blocks, kThreads, team, r);
}

}  // namespace neve::comm

NEVE_EXPORT(all_reduce, neve::comm::all_reduce)

// All-to-all and all-gather, in one round (rounds.cuh): each rank sends every rank a piece of x, and puts the pieces
// that it gets into out.
//
// A piece is a part of one dimension, so on either side it is equal runs at one stride. It travels packed, in a slot
// for each sender. Block b takes the b-th `chunk` bytes of every piece.
#include "rounds.cuh"

namespace neve::comm {

// A piece is measured in units of the widest type that all of a rank's runs allow.
struct Piece {
  int64_t start, stride;
  Divisor run;
  int count;

  __device__ int64_t place(int i) const {
    const auto [row, column] = run.divide(i);
    return start + row * stride + column;
  }
};

struct Exchange {
  Piece sent[kMaxRanks], received[kMaxRanks];
  int chunk, slot;
};

// Several loads are in flight for each thread, or 64 blocks could not fill the links.
template <class Read, class Write>
__device__ inline void copy_own_part(int chunk, int count, Read read, Write write) {
  constexpr int kAtOnce = 8;
  const int end = min(count, (blockIdx.x + 1) * chunk);
  for (int first = blockIdx.x * chunk + threadIdx.x; first < end; first += kAtOnce * kThreads) {
    decltype(read(0)) held[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < end) held[i] = read(first + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < end) write(first + i * kThreads, held[i]);
    }
  }
}

template <class Unit>
__global__ void __launch_bounds__(kThreads, 2)
    exchange_kernel(const __grid_constant__ Team team, const __grid_constant__ Exchange e, const Unit* x, Unit* out) {
  Rounds rounds(team);
  for (int turn = 0; turn < team.size && rounds.is_sound(); ++turn) {
    const int peer = team.peer(turn);
    const Piece& piece = e.sent[peer];
    Unit* slot = rounds.store_buffer<Unit>(peer) + team.rank * e.slot;
    copy_own_part(
        e.chunk, piece.count, [&](int i) { return x[piece.place(i)]; }, [&](int i, Unit unit) { slot[i] = unit; });
  }
  rounds.meet();
  admit_next_kernel();
  Unit nans;  // These bits are NaN in every floating type.
  memset(&nans, 0xFF, sizeof nans);
  for (int peer = 0; peer < team.size; ++peer) {
    const Piece& piece = e.received[peer];
    const Unit* slot = rounds.received<Unit>() + peer * e.slot;
    copy_own_part(
        e.chunk, piece.count, [&](int i) { return rounds.is_sound() ? slot[i] : nans; },
        [&](int i, Unit unit) { out[piece.place(i)] = unit; });
  }
}

struct PieceBytes {
  int64_t start, stride, run, count;
};

// `pieces` is on the host: a PieceBytes for each that is sent, then for each that is received.
void exchange(Tensor x, Tensor out, Tensor pieces, Tensor state, Tensor addresses, Tensor failures, int64_t rank,
              int64_t inbox_bytes, int64_t digest, double timeout, int64_t chunk, int64_t blocks) {
  const Launcher launcher(state);
  const Team team(launcher, state, addresses, failures, rank, inbox_bytes, digest, timeout);
  require(blocks <= kMaxBlocks && team.size * blocks * chunk <= inbox_bytes, "the message does not fit");
  uint64_t offsets = reinterpret_cast<uintptr_t>(x.data()) | reinterpret_cast<uintptr_t>(out.data());
  for (int i = 0; i < pieces.elements(); ++i) offsets |= pieces.data<int64_t>()[i];

  const auto launch = [&]<class Unit>(Unit) {
    constexpr int kBytes = sizeof(Unit);
    Exchange e;
    e.chunk = chunk / kBytes;
    e.slot = blocks * e.chunk;
    for (int i = 0; i < 2 * team.size; ++i) {
      const auto [start, stride, run, count] = pieces.data<PieceBytes>()[i];
      Piece& piece = (i < team.size ? e.sent : e.received)[i % team.size];
      piece.start = start / kBytes;
      piece.stride = stride / kBytes;
      piece.count = count / kBytes;
      piece.run = Divisor(count ? run / kBytes : 1);
    }
    launcher.launch<exchange_kernel<Unit>>(blocks, kThreads, team, e, x.data<const Unit>(), out.data<Unit>());
  };
  if (offsets % 16 == 0) launch(uint4());
  else if (offsets % 2 == 0) launch(uint16_t());
  else launch(uint8_t());
}

}  // namespace neve::comm

NEVE_EXPORT(exchange, neve::comm::exchange)

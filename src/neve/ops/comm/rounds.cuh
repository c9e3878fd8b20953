// How ranks pass data. Each has a window that all can write and only it reads: flags, and two inboxes.
//
// In a round, block b of every rank writes into its peers' inboxes, raises a flag at each, and awaits the flag of
// each peer's block b. It then reads only what those blocks wrote. All ranks launch the same grid.
//
// Data before flag   The block's writes come before a barrier, and that before the flags' st.release.sys. The
//                    receiver's ld.acquire.sys comes before a barrier, and that before its block's reads. Release and
//                    acquire are cumulative, so this orders the writes before the reads, on any GPU.
// Reuse              Rounds alternate between the inboxes, and between two sets of flags. So a write of round n must
//                    follow the peer's reads of round n - 2, by whichever block.
//                    If n is a call's first round: this rank's previous call has ended, so each of its blocks has seen
//                    the peer's flag n - 1. Either that was a second round, which each of the peer's blocks flags after
//                    its reads of the first; or a first, which the peer flags after its earlier calls have ended.
//                    If n is a second round: this block has seen the peer's flag of the first, to the same effect.
// Flags              A flag holds its round's number, so none is ever reset, and a digest of the call, which shows
//                    ranks that disagree. The count is on the device, so a graph can be replayed.
// Failure            A block that gives up tells the host, and stops all later blocks and calls of this rank before
//                    they write to a peer. A late peer thus finds whole data or no flag. In a CUDA graph no host code
//                    runs that could raise the failure before the results are used, so there the kernel asserts.
#pragma once

#include <cassert>
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/ptx/system.cuh>

namespace neve::comm {

constexpr int kMaxRanks = 8, kMaxBlocks = 64, kThreads = 256, kDigestBits = 24;
// Far from what memory commonly holds, as a window need not start as zeros.
constexpr uint64_t kFirstRound = 0x6E65766500;

struct Flags {
  uint64_t of_round[2][kMaxBlocks][kMaxRanks];
};

// A rank's own, zeros at first.
struct State {
  uint64_t rounds[kMaxBlocks];  // All the same between calls. Each block has its own, so that none waits to read it.
  uint64_t failed;
};

enum Failure { kTimeout = 1, kMismatch = 2 };

struct Team {
  char* windows[kMaxRanks];
  int rank, size;
  int64_t inbox_bytes;
  State* state;
  volatile int* failures;  // This lies in the host's memory, and has an entry for each rank.
  uint64_t digest, patience;
  bool in_graph;

  // `addresses` and `failures` are on the host.
  Team(const Launcher& launcher, Tensor state, Tensor addresses, Tensor failures, int64_t rank, int64_t inbox_bytes,
       int64_t digest, double timeout)
      : rank(rank), size(addresses.size(0)), inbox_bytes(inbox_bytes), state(state.data<State>()),
        failures(failures.data<int>()), digest(digest % (1 << kDigestBits)), patience(fmin(timeout * 1e9, 1e18)),
        in_graph(launcher.is_capturing()) {
    require(size <= kMaxRanks && state.elements() * 8 >= sizeof(State), "too many ranks, or too little state");
    for (int peer = 0; peer < size; ++peer) windows[peer] = addresses.data<char*>()[peer];
  }

  // Ranks start with different peers, which spreads their traffic over the links.
  __device__ int peer(int turn) const { return rank + turn - (rank + turn >= size ? size : 0); }
};

// Every thread of the block makes each call. A kernel admits the next only after its last round: kernels that queued
// up behind a waiting one would take the SMs that a collective on another stream needs.
class Rounds {
 public:
  __device__ explicit Rounds(const Team& team) : team_(team) {
    await_previous_kernel();
    round_ = kFirstRound + team.state->rounds[blockIdx.x];
    sound_ = !__syncthreads_or(has_failed());
  }

  __device__ ~Rounds() {
    const bool is_idle = blockIdx.x == 0 && threadIdx.x >= gridDim.x && threadIdx.x < kMaxBlocks;
    if (threadIdx.x == blockIdx.x || is_idle) team_.state->rounds[threadIdx.x] = round_ - kFirstRound;
    if (!sound_ && team_.in_graph && threadIdx.x == 0) {
      __assert_fail("a peer missed a collective or made another call; Communicator.check() names it", "neve", 0,
                    "a CUDA graph");
    }
  }

  // Unless it is, nothing may be sent, and nothing has arrived.
  __device__ bool is_sound() const { return sound_; }

  template <class T>
  __device__ T* store_buffer(int peer) const {
    return reinterpret_cast<T*>(inbox(peer, round_));
  }
  // What the last `meet` brought.
  template <class T>
  __device__ const T* received() const {
    return reinterpret_cast<T*>(inbox(team_.rank, round_ - 1));
  }

  __device__ void meet() {
    __syncthreads();
    sound_ = __syncthreads_and(sound_ && (threadIdx.x >= team_.size || meet(threadIdx.x)));
    ++round_;
  }

 private:
  __device__ char* inbox(int rank, uint64_t round) const {
    return team_.windows[rank] + sizeof(Flags) + round % 2 * team_.inbox_bytes;
  }
  __device__ uint64_t& flag(int receiver, int sender) const {
    return reinterpret_cast<Flags*>(team_.windows[receiver])->of_round[round_ % 2][blockIdx.x][sender];
  }
  __device__ bool has_failed() const { return *static_cast<volatile uint64_t*>(&team_.state->failed); }

  __device__ bool meet(int peer) const {
    const uint64_t wanted = round_ << kDigestBits | team_.digest, start = globaltimer();
    st_release_sys(flag(peer, team_.rank), wanted);
    Failure failure = kTimeout;
    for (bool is_late = false; !is_late && failure == kTimeout;) {
      is_late = globaltimer() - start > team_.patience;  // Before the look, as the GPU may run another process between.
      const uint64_t seen = ld_acquire_sys(flag(team_.rank, peer));
      if (seen == wanted) return true;
      if ((seen ^ wanted) >> kDigestBits == 0) failure = kMismatch;
    }
    if (team_.failures[peer] != kMismatch) team_.failures[peer] = failure;
    __threadfence_system();  // The host must have the peer's rank before any block can assert.
    team_.state->failed = true;
    return false;
  }

  const Team& team_;
  uint64_t round_;
  bool sound_;
};

}  // namespace neve::comm

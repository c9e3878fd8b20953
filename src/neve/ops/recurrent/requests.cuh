// A batch of requests as the recurrent kernels see it: whose tokens are where, and which slots hold their states.
#pragma once

#include <neve/integer.cuh>
#include <neve/reduce.cuh>
#include <neve/view.cuh>

namespace neve::recurrent {

struct Request {
  int index, first, end;
  int initial_slot;  // -1 marks padding.
  bool is_fresh;

  __device__ int length() const { return end - first; }
};

// A request starts at the largest offset up to its own, so requests never overlap, whatever the offsets are.
struct Requests {
  Indices offsets, slots, initial_slots;
  const bool* fresh;
  int64_t fresh_stride;
  int count, tokens, pool, kept;

  Requests(Tensor q_offsets, Tensor slots, Tensor initial_slots, Tensor fresh, int64_t tokens, int64_t pool)
      : offsets(q_offsets), slots(by_request(slots)), initial_slots(by_request(initial_slots ? initial_slots : slots)),
        fresh(fresh.data<const bool>()), fresh_stride(fresh ? fresh.stride(0) : 0), count(slots.size(0)),
        tokens(tokens), pool(pool), kept(slots.rank() == 2 ? slots.size(1) : 1) {}

  __device__ int offset(int index) const { return offsets ? clamp(offsets[index], 0, tokens) : index; }

  // A whole warp calls it.
  __device__ int start_of(int index) const {
    if (!offsets) return index;
    int start = 0;
#pragma unroll 4
    for (int i = threadIdx.x % 32; i <= index; i += 32) start = max(start, offset(i));
    return redux_max(start);
  }

  // The first index whose offset is past the token, or `count` + 1. A whole warp calls it.
  __device__ int first_past(int token) const {
    int first = count + 1;
#pragma unroll 4
    for (int i = threadIdx.x % 32; i <= count; i += 32) first = min(first, offset(i) > token ? i : first);
    return redux_min(first);
  }

  __device__ int initial_slot(int index) const { return in_pool(initial_slots.at(index, 0)); }

  // The loads come before `find_start`, so that its own are in flight beside them.
  template <class FindStart>
  __device__ Request read(int index, FindStart find_start) const {
    const int slot = initial_slot(index), end = offset(index + 1);
    const bool from_zeros = is_fresh(index);
    const int first = find_start();
    return {index, first, max(first, end), slot, from_zeros};
  }

  // A whole warp calls it.
  __device__ Request operator[](int index) const {
    return read(index, [&] { return start_of(index); });
  }

  // Where there are no offsets.
  __device__ Request of_one_token(int index) const {
    return {index, index, index + 1, initial_slot(index), is_fresh(index)};
  }

  // The first token whose state is kept.
  __device__ int first_kept(const Request& request) const { return max(request.first, request.end - kept); }
  __device__ int kept_slot(int index, int column) const { return column < 0 ? -1 : in_pool(slots.at(index, column)); }

 private:
  __device__ bool is_fresh(int index) const { return fresh && fresh[index * fresh_stride]; }
  __device__ int in_pool(int slot) const { return static_cast<uint32_t>(slot) < pool ? slot : -1; }

  static Indices by_request(Tensor tensor) {
    Indices indices(tensor);
    if (tensor.rank() == 1) indices.row_bytes = indices.column_bytes;
    return indices;
  }
};

}  // namespace neve::recurrent

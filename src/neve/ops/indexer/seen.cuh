// The keys that each query sees, where the caller lists them.
#pragma once

#include <neve/integer.cuh>
#include <neve/view.cuh>

namespace neve::indexer {

struct Range {
  int first, end;

  __device__ bool holds(int key) const { return key >= first && key < end; }
};

struct SeenKeys {
  Indices starts, lens;

  // Of so many keys. Without `lens` they end at `usual_end`.
  __device__ Range of(int query, int keys, int usual_end) const {
    const int end = clamp(lens ? lens[query] : usual_end, 0, keys);
    return {starts ? clamp(starts[query], 0, end) : 0, end};
  }
};

}  // namespace neve::indexer

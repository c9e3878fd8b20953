// A bool [requests, heads, blocks of queries, blocks of keys], of which the first two axes may be broadcast.
#pragma once

#include <neve/integer.cuh>
#include <neve/view.cuh>

namespace neve::attention {

struct BlockMask {
  const bool* data = nullptr;
  int64_t strides[4] = {};
  Divisor size;  // Of a block's sides, in tokens.

  BlockMask() = default;
  BlockMask(Tensor mask, int64_t block_size) : data(mask.data<const bool>()), size(static_cast<int>(block_size)) {
    for (int axis = 0; mask && axis < 4; ++axis) strides[axis] = mask.size(axis) == 1 ? 0 : mask.stride(axis);
  }

  __device__ int block_of(int token) const { return size.divide(token).quotient; }
  __device__ bool shows(int request, int head, int query_block, int key_block) const {
    return data[request * strides[0] + head * strides[1] + query_block * strides[2] + key_block * strides[3]];
  }
};

}  // namespace neve::attention

// Makes the warpgroups of a block start their products in turn, so that each one's softmax runs under the others'.
#pragma once

#include <neve/ptx/barrier.cuh>

namespace neve::attention {

template <int kWarpgroups>
class Turns {
 public:
  __device__ explicit Turns(int warpgroup) : own_(1 + warpgroup), next_(1 + (warpgroup + 1) % kWarpgroups) {
    if (warpgroup == kWarpgroups - 1) pass();
  }
  __device__ void await() const { bar_sync<256>(own_); }
  __device__ void pass() const { bar_arrive<256>(next_); }

 private:
  int own_, next_;
};

}  // namespace neve::attention

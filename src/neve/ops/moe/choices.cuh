// The experts that tokens have chosen.
#pragma once

#include <neve/view.cuh>

namespace neve::moe {

constexpr int kMostExperts = 1024;

struct Choices {
  Indices ids, map;
  int experts, mapped;  // The latter is -1 without a map.
  int lowest_id = 0;

  Choices(Tensor ids, Tensor map, int64_t experts)
      : ids(ids), map(map), experts(experts), mapped(map ? map.size(0) : -1) {}

  // -1 for one that is not here.
  __device__ int at(int token, int choice) const {
    int id = ids.at(token, choice) - static_cast<unsigned>(lowest_id);
    if (mapped >= 0) id = id >= 0 && id < mapped ? map[id] : -1;
    return id >= 0 && id < experts ? id : -1;
  }
};

}  // namespace neve::moe

// Random bits from Philox4x32-10 (Salmon et al., 2011), as ops/sampling/random.py makes them.
#pragma once

#include <neve/view.cuh>

namespace neve::sampling {

constexpr int kProposals = 16;
// What a row's bits are for. The proposals take the numbers before these.
enum Use { kDirectDraw = kProposals, kCoin, kResidualDraw };

struct Random {
  Indices seeds, positions;
  int64_t position_constant;  // Without `positions`, all requests have this one.
  Indices key;  // Without seeds, all requests share this key, and their indices stand for their positions.
  uint32_t stream;

  // Two fractions of 2^64.
  __device__ ulonglong2 bits(int request, int node, int use) const {
    const uint64_t seed = seeds ? seeds.exact(0, request) : key ? key.exact(0, 0) : 0;
    const uint64_t position = !seeds ? request : positions ? positions.exact(0, request) : position_constant;
    uint32_t key_low = seed, key_high = seed >> 32;
    uint32_t a = position, b = position >> 32, c = node, d = stream << 16 | use;
#pragma unroll
    for (int round = 0; round < 10; ++round) {
      const uint64_t first = uint64_t{0xD2511F53} * a, second = uint64_t{0xCD9E8D57} * c;
      a = second >> 32 ^ b ^ key_low;
      b = second;
      c = first >> 32 ^ d ^ key_high;
      d = first;
      key_low += 0x9E3779B9;
      key_high += 0xBB67AE85;
    }
    return {uint64_t{a} << 32 | b, uint64_t{c} << 32 | d};
  }
};

}  // namespace neve::sampling

// Packs bools into bits, each segment from a byte of its own. A thread makes a few bytes; memory bounds it.
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/rows/access.cuh>
#include <neve/view.cuh>

namespace neve::bits {

constexpr int kThreads = 256, kHeld = 4;

struct Problem {
  const uint8_t* x;
  uint8_t* out;
  int64_t count, bytes;
  Indices offsets, out_offsets;
  int segments;
  bool big_endian;

  // The first bool of an output byte, and how many of its segment are left from there.
  __device__ longlong2 source(int64_t byte) const {
    if (!offsets) return {8 * byte, count - 8 * byte};
    const auto clamped = [](const Indices& indices, int i, int64_t most) {
      return min(max(indices.exact(0, i), int64_t{0}), most);
    };
    int segment = 0;
    for (int left = segments; left > 1; left -= left / 2) {
      if (clamped(out_offsets, segment + left / 2, bytes) <= byte) segment += left / 2;
    }
    const int64_t first_byte = clamped(out_offsets, segment, bytes);
    if (segments == 0 || byte < first_byte || byte >= clamped(out_offsets, segment + 1, bytes)) return {0, 0};
    const int64_t first = clamped(offsets, segment, count) + 8 * (byte - first_byte);
    return {first, clamped(offsets, segment + 1, count) - first};
  }
};

__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Problem p) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kHeld + threadIdx.x;
  admit_next_kernel();
  await_previous_kernel();
  Words<8> bools[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const auto [from, left] = p.source(first + i * kThreads);
    bools[i] = load_run<8, false>(p.x + from, clamp(left, 0, 8));
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    // The product gathers the four bytes' low bits in its top byte.
    const auto gather = [&](int word) { return (__vcmpne4(bools[i].words[word], 0) & 0x01010101) * 0x01020408 >> 24; };
    const uint32_t little = gather(0) | gather(1) << 4;
    if (first + i * kThreads < p.bytes) p.out[first + i * kThreads] = p.big_endian ? __brev(little) >> 24 : little;
  }
}

void packbits(Tensor x, Tensor offsets, Tensor out_offsets, Tensor out, bool big_endian) {
  if (!out) return;
  const Problem p{x.data<const uint8_t>(),
                  out.data<uint8_t>(),
                  x.size(0),
                  out.size(0),
                  Indices(offsets),
                  Indices(out_offsets),
                  offsets ? static_cast<int>(offsets.size(0) - 1) : 0,
                  big_endian};
  Launcher(out).launch<pack_kernel>(ceil_div<int64_t>(p.bytes, kThreads * kHeld), kThreads, p);
}

}  // namespace neve::bits

NEVE_EXPORT(packbits, neve::bits::packbits)

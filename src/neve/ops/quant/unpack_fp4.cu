// Puts a packed weight's 4-bit codes back into their natural order, for cuBLASLt. Memory bounds it.
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/rows/grid.cuh>

namespace neve::fp4 {

using namespace rows;
constexpr int kHeld = 4;
// Here a column is two bytes, and so a run is the 32 codes that pack_weight.py reorders.
using Column = uint16_t;

__global__ void unpack_kernel(const __grid_constant__ Grid grid, Operand<const uint8_t> x, Operand<uint8_t> out) {
  const Share<kHeld, true> share(grid);
  admit_next_kernel();
  await_previous_kernel();
  Words<16> runs[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) runs[i] = share.load(reinterpret_cast<const Column*>(x.row(share.place)), i);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    uint32_t (&words)[4] = runs[i].words;
#pragma unroll
    for (uint32_t& word : words) {
      const uint32_t swapped = (word >> 12 ^ word) & 0xF0F0;
      word ^= swapped ^ swapped << 12;
    }
    // Byte j of word q is now byte q of word j.
    Words<16> natural;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t selector = 0x40 + 0x11 * j;
      natural.words[j] = prmt(prmt(words[0], words[1], selector), prmt(words[2], words[3], selector), 0x5410);
    }
    store_run<true>(reinterpret_cast<Column*>(out.row(share.place)) + share.column(i), natural, share.count(i));
  }
}

// The rows of both are in whole, aligned runs.
void unpack_fp4(Tensor x, Tensor out) {
  const Grid grid(Shape(x, x.size(x.rank() - 1) / sizeof(Column)), kHeld);
  Launcher(x).launch<unpack_kernel>(grid.blocks(), grid.block_threads(), grid, Operand<const uint8_t>(x),
                                    Operand<uint8_t>(out));
}

}  // namespace neve::fp4

NEVE_EXPORT(unpack_fp4, neve::fp4::unpack_fp4)

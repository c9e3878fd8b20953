// Packs FP8 codes into FP6, or the reverse. Memory bounds it.
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/rows/codes.cuh>

namespace neve::fp6 {

using namespace rows;
constexpr int kHeld = 4;

template <bool kPacks, bool kAligned>
__global__ void repack_kernel(const __grid_constant__ Grid grid, Operand<const uint8_t> x, Operand<uint8_t> out) {
  const Share<kHeld, kAligned> share(grid);
  admit_next_kernel();
  await_previous_kernel();
  Words<8> codes[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    codes[i] =
        load_codes<kAligned>(kPacks ? Code::kE4m3 : Code::kFp6, x.row(share.place), share.column(i), share.count(i));
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (share.count(i) <= 0) continue;
    if constexpr (kPacks) store_run<kAligned>(out.row(share.place) + share.column(i) / 8 * 6, pack_fp6(codes[i]));
    else store_run<kAligned>(out.row(share.place) + share.column(i), codes[i]);
  }
}

template <bool kPacks>
void launch(Tensor x, Tensor out) {
  const Tensor wide = kPacks ? x : out, narrow = kPacks ? out : x;
  const Grid grid(Shape(wide, wide.size(wide.rank() - 1)), kHeld);
  const Operand<const uint8_t> from(x);
  const Operand<uint8_t> to(out);
  const Launcher launcher(x);
  if (is_aligned(Code::kE4m3, wide, kRun) && is_aligned(Code::kFp6, narrow, kRun)) {
    launcher.launch<repack_kernel<kPacks, true>>(grid.blocks(), grid.block_threads(), grid, from, to);
  } else {
    launcher.launch<repack_kernel<kPacks, false>>(grid.blocks(), grid.block_threads(), grid, from, to);
  }
}

void repack_fp6(Tensor x, Tensor out, bool packs) {
  if (!x) return;
  if (packs) launch<true>(x, out);
  else launch<false>(x, out);
}

}  // namespace neve::fp6

NEVE_EXPORT(repack_fp6, neve::fp6::repack_fp6)

// out = residual + x gate, as a source for the row loop (neve/rows/loop.cuh).
#include <neve/rows/loop.cuh>

namespace neve::gated_sum {

using namespace rows;
using Element = DTYPE;
using Input = Operand<const Element>;

struct Source {
  static constexpr bool kNormalizes = false;
  Input x, residual, gate;

  template <class Share>
  __device__ void read(const Share& share, typename Share::Values& values, bool) const {
    typename Share::Values added;
    share.load_all(x.row(share.place), values);
    // Unaligned rows leave no registers to have the residual on its way meanwhile.
    if constexpr (Share::kAligned) share.load_all(residual.row(share.place), added);
    if (gate.data) share.combine(values, gate, Product());
    if constexpr (!Share::kAligned) share.load_all(residual.row(share.place), added);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) combine(values[i], added[i], Sum());
  }
};

void gated_sum(Tensor x, Tensor residual, Tensor gate, Tensor out) {
  const Source source{Input(x), Input(residual), Input(gate)};
  launch_rows<sizeof(Element) == 4>(Launcher(x), Shape(x, x.size(x.rank() - 1)), source, PlainOutput<Element>(out),
                                    in_whole_runs({x, residual, gate}));
}

}  // namespace neve::gated_sum

NEVE_EXPORT(gated_sum, neve::gated_sum::gated_sum)

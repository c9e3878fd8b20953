// out = x / (1 + |x|), for vectors.
#include <softsign.h>

#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/numeric.cuh>
#include <neve/ptx/grid.cuh>

using Element = neve::DTYPE;
constexpr int kThreads = 256;

__global__ void softsign_kernel(const Element* x, Element* out, int64_t size) {
  neve::await_previous_kernel();
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < size) out[i] = softsign(x[i]);
}

void launch_softsign(neve::Tensor x, neve::Tensor out) {
  for (const neve::Tensor& tensor : {x, out}) {
    neve::require(tensor.rank() == 1 && tensor.size(0) == x.size(0) && (tensor.size(0) < 2 || tensor.stride(0) == 1) &&
                      tensor.dtype().bits == 8 * sizeof(Element),
                  "x and out must be contiguous vectors of one size, in the variant's dtype");
  }
  if (x.size(0) == 0) return;
  const int64_t blocks = neve::ceil_div<int64_t>(x.size(0), kThreads);
  neve::Launcher(x).launch<softsign_kernel>(blocks, kThreads, x.data<const Element>(), out.data<Element>(), x.size(0));
}

NEVE_EXPORT(softsign, launch_softsign)

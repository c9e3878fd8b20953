// The positions and the attention mask of a tree of drafted tokens. A warp takes a node; the launch bounds it.
#include <neve/index_output.cuh>
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>

namespace neve::speculative {

constexpr int kWarps = 4;

struct Problem {
  Indices parents, kv_lens;
  IndexOutput positions;
  Rows<bool, 1> mask;
  Divisor nodes;
  int count;
};

__global__ void __launch_bounds__(32 * kWarps) tree_kernel(const __grid_constant__ Problem p) {
  const int index = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto [request, draft] = p.nodes.divide(index);
  admit_next_kernel();
  await_previous_kernel();
  if (index >= p.count) return;

  bool* sees = p.mask.row(index);
  for (int node = lane; node < p.nodes.value; node += 32) sees[node] = node == draft;
  __syncwarp();
  if (lane != 0) return;
  int depth = 0;
  for (int node = draft, parent; (parent = p.parents.at(request, node)) >= 0 && parent < node; node = parent) {
    sees[parent] = true;
    ++depth;
  }
  p.positions.set(index, max(p.kv_lens[request], p.nodes.value) - p.nodes.value + depth);
}

void build_draft_tree(Tensor parents, Tensor kv_lens, Tensor positions, Tensor mask) {
  if (!mask) return;
  const Problem p{Indices(parents),    Indices(kv_lens),      IndexOutput(positions),
                  Rows<bool, 1>(mask), Divisor(mask.size(1)), static_cast<int>(mask.size(0))};
  Launcher(mask).launch<tree_kernel>(ceil_div(p.count, kWarps), 32 * kWarps, p);
}

}  // namespace neve::speculative

NEVE_EXPORT(build_draft_tree, neve::speculative::build_draft_tree)

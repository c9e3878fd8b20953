// EAGLE's tree in SGLang's buffers, from the draft model's choices. A block takes a request, and a thread a node.
#include <neve/index_output.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/reduce.cuh>

namespace neve::speculative {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kMostNodes = 1024;

struct Problem {
  Indices parent_list, selected, seq_lens;
  bool* mask;
  int64_t mask_size;
  IndexOutput positions, flat_ids, first_child, next_sibling;
  int nodes, groups, top_k;

  __device__ int64_t length(int request) const { return max(seq_lens[request], 0); }

  // Among the nodes before it; -1 if it has none.
  __device__ int parent(int request, int node) const {
    const int candidate = node ? selected.at(request, node - 1) : -1, group = candidate / top_k;
    if (candidate < 0) return -1;
    if (group == 0) return 0;
    for (int other = 1; other < node && group < groups; ++other) {
      if (selected.at(request, other - 1) == parent_list.at(request, group)) return other;
    }
    return -1;
  }
};

__global__ void __launch_bounds__(kThreads) tree_kernel(const __grid_constant__ Problem p) {
  __shared__ int parents[kMostNodes];
  __shared__ int64_t of_warp[kWarps];
  const int request = blockIdx.x;
  admit_next_kernel();
  await_previous_kernel();

  for (int node = threadIdx.x; node < p.nodes; node += kThreads) parents[node] = p.parent(request, node);
  int64_t earlier_columns = 0;
  for (int other = threadIdx.x; other < request; other += kThreads) earlier_columns += p.length(other) + p.nodes;
  const int64_t first_bit = block_scan(earlier_columns, of_warp, Sum()).total * p.nodes, length = p.length(request);

  for (int node = threadIdx.x; node < p.nodes; node += kThreads) {
    const int64_t row = first_bit + node * (length + p.nodes) + length;
    int depth = -1, child = -1, sibling = -1;
    for (int other = p.nodes - 1, ancestor = node; other >= 0; --other) {
      if (row + other < p.mask_size) p.mask[row + other] = other == ancestor;
      if (other == ancestor) {
        ancestor = parents[other];
        ++depth;
      }
      if (parents[other] == node) child = other;
      if (other > node && parents[node] >= 0 && parents[other] == parents[node]) sibling = other;
    }
    p.positions.set(request * p.nodes + node, length + depth);
    p.flat_ids.set(request, node, request * p.nodes + node);
    p.first_child.set(request, node, child);
    p.next_sibling.set(request, node, sibling);
  }
}

void eagle_tree(Tensor parent_list, Tensor selected, Tensor seq_lens, Tensor mask_before, Tensor mask, Tensor positions,
                Tensor flat_ids, Tensor first_child, Tensor next_sibling, int64_t top_k) {
  if (!positions) return;
  const Problem p{
      .parent_list = Indices(parent_list),
      .selected = Indices(selected),
      .seq_lens = Indices(seq_lens),
      .mask = mask.data<bool>(),
      .mask_size = mask.size(0),
      .positions = IndexOutput(positions),
      .flat_ids = IndexOutput(flat_ids),
      .first_child = IndexOutput(first_child),
      .next_sibling = IndexOutput(next_sibling),
      .nodes = static_cast<int>(flat_ids.size(1)),
      .groups = static_cast<int>(parent_list.size(1)),
      .top_k = static_cast<int>(top_k),
  };
  Launcher(positions).launch<tree_kernel>(flat_ids.size(0), kThreads, p);
}

}  // namespace neve::speculative

NEVE_EXPORT(eagle_tree, neve::speculative::eagle_tree)

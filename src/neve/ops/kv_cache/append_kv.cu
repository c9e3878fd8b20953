// Writes new keys and values into a paged cache: cache[slot / page size, slot % page size] = x / scale.
// One thread moves 8 values; a block takes part of one token. Memory bounds it, or for a decode step the launch.
#include <neve/integer.cuh>
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/view.cuh>

namespace neve::append {

using Source = DTYPE;
using Cached = CACHE_DTYPE;
constexpr int kThreads = 128;

struct Side {
  Rows<const Source, 2> source;
  Rows<Cached, 3> cache;
  FloatTable scale;
  Divisor vectors_per_head;

  Side(Tensor source, Tensor cache, FloatTable scale)
      : source(source), cache(cache), scale(scale), vectors_per_head(source.size(2) / 8) {
    require(cache.rows_aligned(8 * sizeof(Cached)),
            "k_cache and v_cache: every row must start on a multiple of 8 elements");
  }
};

struct Problem {
  Side k, v;
  Indices slots;
  int64_t capacity;
  int heads, page_size;
  Divisor blocks_per_token;
};

__global__ void __launch_bounds__(kThreads) append_kernel(const __grid_constant__ Problem p) {
  const auto [token, block] = p.blocks_per_token.divide(blockIdx.x);
  const int vector = block * kThreads + threadIdx.x, k_vectors = p.heads * p.k.vectors_per_head.value;
  const Side& side = vector < k_vectors ? p.k : p.v;
  const auto [head, vector_in_head] = side.vectors_per_head.divide(vector < k_vectors ? vector : vector - k_vectors);
  admit_next_kernel();
  await_previous_kernel();
  if (head >= p.heads) return;

  const int64_t slot = p.slots.exact(0, token);
  Vector<float, 8> values = load<8>(side.source.row(token, head) + vector_in_head * 8).to<float>();
  const float scale = side.scale[head];
  if (slot < 0 || slot >= p.capacity) return;
  if (scale != 1) {
#pragma unroll
    for (float& value : values.values) value /= scale;
  }
  store(side.cache.row(slot / p.page_size, slot % p.page_size, head) + vector_in_head * 8, values.to<Cached>());
}

// The caches come twice, as inputs and as outputs, which is how JAX passes a buffer that is updated.
void append_kv(Tensor k, Tensor v, Tensor slots, Tensor k_scales, Tensor v_scales, Tensor k_cache_before,
               Tensor v_cache_before, Tensor k_cache, Tensor v_cache, double k_scale, double v_scale) {
  const int heads = k.size(1), page_size = k_cache.size(1);
  const Problem p{Side(k, k_cache, FloatTable(k_scales, k_scale)),
                  Side(v, v_cache, FloatTable(v_scales, v_scale)),
                  Indices(slots),
                  k_cache.size(0) * page_size,
                  heads,
                  page_size,
                  Divisor(ceil_div<int64_t>(heads * (k.size(2) + v.size(2)) / 8, kThreads))};
  Launcher(k).launch<append_kernel>(k.size(0) * p.blocks_per_token.value, kThreads, p);
}

}  // namespace neve::append

NEVE_EXPORT(append_kv, neve::append::append_kv)

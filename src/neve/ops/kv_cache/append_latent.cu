// Writes new latents into a packed FP8 cache: a row is e4m3 codes, a float32 scale for each 128 of them, and then the
// RoPE part as it is. A thread moves 8 values, and a block takes one token. The launch bounds it, or else memory.
#include <neve/launch.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/reduce.cuh>
#include <neve/view.cuh>

namespace neve::append_packed {

using Source = DTYPE;
constexpr int kLatentWidth = 512, kScaledRun = 128, kLatentThreads = kLatentWidth / 8, kThreads = kLatentThreads + 32;

struct Problem {
  Rows<const Source, 1> latent, rope;
  Rows<char, 2> cache;
  Indices slots;
  int64_t capacity;
  int page_size;
};

__global__ void __launch_bounds__(kThreads) append_kernel(const __grid_constant__ Problem p) {
  const bool has_latent = threadIdx.x < kLatentThreads;
  const int column = threadIdx.x % kLatentThreads * 8;
  const Rows<const Source, 1>& source = has_latent ? p.latent : p.rope;
  admit_next_kernel();
  await_previous_kernel();
  if (column >= source.width) return;
  const int64_t slot = p.slots.exact(0, blockIdx.x);
  const Vector<Source, 8> given = load<8>(source.row(blockIdx.x) + column);
  if (slot < 0 || slot >= p.capacity) return;
  char* row = p.cache.row(slot / p.page_size, slot % p.page_size);
  float* scales = reinterpret_cast<float*>(row + kLatentWidth);
  if (!has_latent) return store(reinterpret_cast<Source*>(scales + kLatentWidth / kScaledRun) + column, given);

  Vector<float, 8> values = given.to<float>();
  float largest = 0;
#pragma unroll
  for (float value : values.values) largest = max_nan(largest, fabsf(value));
  const float scale = max_nan(lanes_reduce(largest, kScaledRun / 8, max_nan) / 448, 0x1p-126f);
#pragma unroll
  for (float& value : values.values) value /= scale;
  store(reinterpret_cast<float8_e4m3fn*>(row) + column, values.to<float8_e4m3fn>());
  if (column % kScaledRun == 0) scales[column / kScaledRun] = scale;
}

void append_latent(Tensor latent, Tensor rope, Tensor slots, Tensor cache_before, Tensor cache) {
  const Problem p{Rows<const Source, 1>(latent), rope ? Rows<const Source, 1>(rope) : Rows<const Source, 1>{},
                  Rows<char, 2>(cache),          Indices(slots),
                  cache.size(0) * cache.size(1), static_cast<int>(cache.size(1))};
  Launcher(latent).launch<append_kernel>(latent.size(0), kThreads, p);
}

}  // namespace neve::append_packed

NEVE_EXPORT(append_latent, neve::append_packed::append_latent)

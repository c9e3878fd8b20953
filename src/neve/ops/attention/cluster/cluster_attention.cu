// Attention over a paged 16-bit cache for very few requests of one query each, in one short kernel.
//
// Roofline  Latency: a request of 1,024 keys is read in 1.3 us, and decode/ spends seven more on balancing the batch
//           and on merging in a second kernel.
// Blocks    A request's KV head has a cluster, whose blocks share out its keys. Block h finishes head h of the group.
// Steps     Keys are the tensor cores' rows, and the group's heads their columns. Of a step, each warp scores 16 keys,
//           and then weighs 16 columns of all the values. So warps merge nothing.
// Overlap   The first keys are looked up and prefetched while the previous kernel runs. Their loads start as it ends,
//           and are repeated if it has changed the length or the pages.

#include <neve/attention/batch.cuh>
#include <neve/launch.cuh>
#include <neve/pipeline.cuh>
#include <neve/ptx/grid.cuh>
#include <neve/ptx/registers.cuh>
#include <neve/ptx/remote.cuh>

namespace neve::clustered {

using namespace attention;
using T = DTYPE;

constexpr int kHeadDim = HEAD_DIM, kBlocks = 8, kWarps = 8, kWarpKeys = 16, kStepKeys = kWarps * kWarpKeys;
constexpr int kRowVectors = kHeadDim / 8, kTiles = 3;
// So that a block fits on an SM beside a streamed product's.
constexpr int kRegisters = 112;
// Weights move to the top of float16's range, or a key that leads by 17 nats would round all others to zero.
constexpr float kLift = std::is_same_v<T, float16> ? 0x1p13f : 1;

using Cache = Rows<const T, 3>;

struct Problem : Batch {
  Rows<const T, 2> q;
  Cache k_cache, v_cache;
  Rows<T, 2> out;
  Divisor clusters;  // Those of a request.
};

struct Shared {
  uint4 tiles[kTiles][kStepKeys][kRowVectors];  // A step's keys, its values, the next step's keys and so on.
  uint4 queries[kBlocks][kRowVectors];
  uint32_t weights[kStepKeys][kBlocks / 2];
  float2 maxima[kWarps][kBlocks / 2];
  // What each block sends of this one's head. Columns c and c + 8 of each 16 are neighbours.
  float2 outputs[kBlocks][kHeadDim / 2], masses[kBlocks][kWarps];
  uint64_t barrier;
};

// The block's keys.
struct Share {
  int first_page, first, end;

  __device__ Share(const Problem& p, int index) {
    const Lengths lengths = read_lengths(p, index);
    const int oldest = Request{index, index, 1, lengths.keys}.first_key(p, 0);
    const int size = ceil_div<unsigned>(lengths.keys - oldest, kBlocks * kWarpKeys) * kWarpKeys;
    first_page = lengths.first_page;
    first = oldest + blockIdx.x % kBlocks * size;
    end = min(first + size, lengths.keys);
  }

  bool operator==(const Share&) const = default;
};

// Eight lanes copy four adjacent keys of a step, a line at a time.
struct OwnKeys {
  static constexpr int kCount = 4;
  int first, pages[kCount];

  __device__ OwnKeys(const Problem& p, int index, const Share& share, int step_key)
      : first(step_key + threadIdx.x / 8 * kCount) {
    // The loads come first and need no branch, so that all are in flight at once.
    const auto load_as = [&]<class Index>(Index) {
      const char* row = p.page_table.data + index * p.page_table.row_bytes;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint32_t column = share.first_page + p.page_size.divide(first + i).quotient;
        const Index* entry = reinterpret_cast<const Index*>(row + column * p.page_table.column_bytes);
        pages[i] = cvt_sat_s32(int64_t{first + i < share.end ? *entry : -1});
      }
    };
    if (p.page_table.wide) load_as(int64_t());
    else load_as(int32_t());
  }

  __device__ bool has(const Problem& p, int i) const { return static_cast<uint32_t>(pages[i]) < p.pages; }

  // Bit i says whether key i of the warp's exists.
  __device__ uint32_t of_warp(const Problem& p) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits |= has(p, i) << i;
    return __reduce_or_sync(kAllLanes, bits << threadIdx.x % 32 / 8 * kCount);
  }

  bool operator==(const OwnKeys&) const = default;
};

// The vectors are swizzled by the key, for ldmatrix.
__device__ inline uint32_t tile_address(Shared& shared, int tile, unsigned key, unsigned vector) {
  return shared_address(&shared.tiles[tile][key][vector ^ key % 8]);
}

// Where a lane's part of its keys, or of their values, lies in the cache.
class Sources {
 public:
  __device__ Sources(const Problem& p, const Cache& cache, const OwnKeys& keys, int head) {
#pragma unroll
    for (int i = 0; i < OwnKeys::kCount; ++i) {
      const T* row = cache.row(keys.pages[i], p.page_size.divide(keys.first + i).remainder, head);
      starts_[i] = reinterpret_cast<const char*>(row + threadIdx.x % 8 * 8);
      forget(starts_[i]);
      widths_[i] = keys.has(p, i) ? cache.width - threadIdx.x % 8 * 8 : 0;
    }
  }

  __device__ void prefetch() const {
    for_each_line([](int, int, const char* from, bool exists) {
      if (exists && threadIdx.x % 8 == 0) prefetch_l2(from);
    });
  }

  // What is absent becomes zeros.
  __device__ void request(Shared& shared, int tile) const {
    for_each_line([&](int i, int line, const char* from, bool exists) {
      const uint32_t to = tile_address(shared, tile, threadIdx.x / 8 * OwnKeys::kCount + i, threadIdx.x % 8);
      cp_async<16>(to + line * kLineBytes, from, exists);
    });
    cp_async_commit_group();
  }

 private:
  template <class Visit>
  __device__ void for_each_line(Visit visit) const {
#pragma unroll
    for (int i = 0; i < OwnKeys::kCount; ++i) {
#pragma unroll
      for (int line = 0; line < kHeadDim / 64; ++line)
        visit(i, line, starts_[i] + line * kLineBytes, 64 * line < widths_[i]);
    }
  }

  const char* starts_[OwnKeys::kCount];
  int widths_[OwnKeys::kCount];
};

class Attention {
 public:
  __device__ Attention(const Problem& p, Shared& shared) : p_(p), shared_(shared) {}

  // A row past the group's last repeats it.
  __device__ void request_queries(int index, int head) const {
    const unsigned row = threadIdx.x / kRowVectors, vector = threadIdx.x % kRowVectors;
    const T* from = p_.q.row(index, head * p_.group.value + min(row, p_.group.value - 1)) + 8 * vector;
    if (row < kBlocks) cp_async<16>(shared_address(&shared_.queries[row][vector ^ row]), from, 8 * vector < p_.q.width);
  }

  // Leaves the warp's maxima in shared memory.
  __device__ void score(float (&logits)[4], int tile, uint32_t present, float scale) const {
    const unsigned lane = threadIdx.x % 32;
    float sums[2][4] = {};
#pragma unroll
    for (int vector = 0; vector < kRowVectors; vector += 4) {
      uint32_t queries[4], keys[2][4];
      ldmatrix(queries, shared_address(&shared_.queries[lane % 8][(vector + lane / 8) ^ lane % 8]));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ldmatrix(keys[i],
                 tile_address(shared_, tile, threadIdx.x / 32 * kWarpKeys + lane % 16, vector + 2 * i + lane / 16));
        mma_m16n8k16<T>(sums[i], keys[i], queries[2 * i], queries[2 * i + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] = (sums[0][i] + sums[1][i]) * scale;
    if (p_.softcap != 0) [[unlikely]] {
#pragma unroll
      for (float& logit : logits) logit = p_.softcap * tanhf(logit);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      logits[i] = present >> lane / 4 + i / 2 * 8 & 1 ? __fmul_rn(logits[i], kLog2E) : -kInfinity;
    const float2 maxima = over_quads({fmaxf(logits[0], logits[2]), fmaxf(logits[1], logits[3])}, Max());
    if (threadIdx.x % 32 < 4) shared_.maxima[threadIdx.x / 32][threadIdx.x % 4] = maxima;
  }

  // Leaves the weights in shared memory. All warps follow the same maxima.
  __device__ void weigh(const float (&logits)[4]) {
    const float2 of_step = over_quads(shared_.maxima[threadIdx.x % 32 / 4][threadIdx.x % 4], Max());
    float weights[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float decay = masses_[i].merge({i ? of_step.y : of_step.x, 0}).x;
#pragma unroll
      for (int e = i; e < 4; e += 2) {
        weights[e] = ex2(logits[e] - softmax_origin(masses_[i].maximum));
        masses_[i].sum += weights[e];
        output_[e] *= decay;
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      shared_.weights[threadIdx.x / 32 * kWarpKeys + threadIdx.x % 32 / 4 + 8 * i][threadIdx.x % 4] =
          pack<T>(weights[2 * i] * kLift, weights[2 * i + 1] * kLift);
    }
  }

  __device__ void add_values(int tile) {
    if (!has_columns()) return;
    const unsigned lane = threadIdx.x % 32;
    const uint32_t first = tile_address(shared_, tile, lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 2 + lane / 8 % 2);
    float other_sums[4] = {};
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 32) {
      uint32_t weights[4], values[2][4];
      ldmatrix_trans(weights, shared_address(shared_.weights[key + lane]));
#pragma unroll
      for (int i = 0; i < 2; ++i) ldmatrix_trans(values[i], first + (key + 16 * i) * sizeof(shared_.tiles[0][0]));
      mma_m16n8k16<T>(output_, values[0], weights[0], weights[1]);
      mma_m16n8k16<T>(other_sums, values[1], weights[2], weights[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) output_[i] += other_sums[i];
  }

  __device__ void send() const {
    const unsigned block = blockIdx.x % kBlocks, warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4;
    const float2 sums = over_quads({masses_[0].sum, masses_[1].sum}, Sum());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int in_group = threadIdx.x % 4 * 2 + i;
      if (in_group >= p_.group.value) break;
      if (has_columns())
        st_async(in_group, &shared_.outputs[block][8 * warp + quad], {output_[i], output_[i + 2]}, shared_.barrier);
      if (quad == 0)
        st_async(in_group, &shared_.masses[block][warp], {masses_[i].maximum, i ? sums.y : sums.x}, shared_.barrier);
    }
  }

 private:
  __device__ static bool has_columns() { return kHeadDim == 16 * kWarps || threadIdx.x / 32 < kHeadDim / 16; }

  // Over the lanes that have the same two heads.
  template <class Op>
  __device__ static float2 over_quads(float2 two, Op op) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
      two = {op(two.x, __shfl_xor_sync(kAllLanes, two.x, distance)),
             op(two.y, __shfl_xor_sync(kAllLanes, two.y, distance))};
    }
    return two;
  }

  const Problem& p_;
  Shared& shared_;
  Mass masses_[2];  // The sums are of the lane's keys alone.
  float output_[4] = {};
};

// A thread takes a column.
__device__ inline void finish_head(const Problem& p, Shared& shared, int index, int head) {
  const int lane = threadIdx.x % 32, column = threadIdx.x / 16 * 16 + lane % 16 / 2 + lane % 2 * 8;
  const Finish finish(p, head);
  T* const to = p.out.row(index, head) + column;
  spin_until([&] { return mbarrier_try_wait(shared.barrier, 0); });

  const Vector<float, 4> two = load<4>(&shared.masses[lane / 4][lane % 4 * 2].x);
  Mass mass{warp_reduce(two[0], Max())};
  const float weight = ex2(two[0] - softmax_origin(mass.maximum));
  mass.sum = warp_reduce((two[1] + two[3]) * weight, Sum());
  float output = 0;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
    output = fmaf((&shared.outputs[block][0].x)[threadIdx.x], __shfl_sync(kAllLanes, weight, 4 * block), output);
  output *= finish.apply(mass) * (1 / kLift);
  if (column < p.out.width) *to = T(output);
  if (p.lse && threadIdx.x == 0) p.lse[index * p.q_heads.value + head] = mass.lse();
}

__global__ void __maxnreg__(kRegisters) attention_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const auto [index, head] = p.clusters.divide(blockIdx.x / kBlocks);
  if (threadIdx.x == 0) {
    mbarrier_init(shared.barrier, 1);
    mbarrier_arrive_expect_tx(shared.barrier, sizeof(shared.outputs) + sizeof(shared.masses));
    fence_mbarrier_init();
  }
  Share share(p, index);
  OwnKeys keys(p, index, share, share.first);
  Sources k_sources(p, p.k_cache, keys, head), v_sources(p, p.v_cache, keys, head);
  k_sources.prefetch();
  v_sources.prefetch();
  cluster_sync();

  Attention attention(p, shared);
  await_previous_kernel();
  admit_next_kernel();
  fence_acquire_gpu();
  attention.request_queries(index, head);
#pragma unroll 1
  for (;;) {
    k_sources.request(shared, 0);
    const OwnKeys keys_now(p, index, share, share.first);
    v_sources.request(shared, 1);
    const Share share_now(p, index);
    if (__all_sync(kAllLanes, share_now == share && keys_now == keys)) break;
    cp_async_wait_all();
    share = share_now;
    keys = OwnKeys(p, index, share, share.first);
    k_sources = Sources(p, p.k_cache, keys, head);
    v_sources = Sources(p, p.v_cache, keys, head);
  }

  const float scale = p.scale * p.k_scale[head];
  const auto later = [](int tile, int by) { return (tile + by) % kTiles; };
#pragma unroll 1
  for (int next = share.first + kStepKeys, tile = 0;; next += kStepKeys, tile = later(tile, 2)) {
    const uint32_t present = keys.of_warp(p);
    if (next < share.end) keys = OwnKeys(p, index, share, next);
    float logits[4];
    cp_async_wait_group<1>();
    __syncthreads();
    if (next < share.end) Sources(p, p.k_cache, keys, head).request(shared, later(tile, 2));
    else cp_async_commit_group();
    attention.score(logits, tile, present, scale);
    __syncthreads();
    if (next < share.end) Sources(p, p.v_cache, keys, head).request(shared, tile);
    else cp_async_commit_group();
    attention.weigh(logits);
    cp_async_wait_group<2>();
    __syncthreads();
    attention.add_values(later(tile, 1));
    if (next >= share.end) break;
  }
  attention.send();
  if (blockIdx.x % kBlocks < p.group.value && threadIdx.x < kHeadDim)
    finish_head(p, shared, index, head * p.group.value + blockIdx.x % kBlocks);
}

void cluster_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor q_offsets,
                       Tensor page_offsets, Tensor sinks, Tensor k_scales, Tensor v_scales, Tensor out, Tensor lse,
                       double scale, double softcap, double k_scale, double v_scale, int64_t window_left,
                       int64_t window_right, bool batch_invariant) {
  require(q.rows_aligned(16) && k_cache.rows_aligned(16) && v_cache.rows_aligned(16),
          "q, k_cache and v_cache: every row must start on a multiple of 8 elements");
  const Problem p{Batch({q, k_cache, page_table, kv_lens, q_offsets, page_offsets, sinks, k_scales, v_scales, lse,
                         scale, softcap, k_scale, v_scale, window_left, window_right, batch_invariant}),
                  Rows<const T, 2>(q),
                  Cache(k_cache),
                  Cache(v_cache),
                  Rows<T, 2>(out),
                  Divisor(k_cache.size(2))};
  require(!q_offsets && p.group.value <= kBlocks, "a cluster takes one query of at most 8 heads");
  Launcher(q).launch_within<attention_kernel, sizeof(Shared)>(p.requests * p.kv_heads * kBlocks, kBlocks, 32 * kWarps,
                                                              sizeof(Shared), p);
}

}  // namespace neve::clustered

NEVE_EXPORT(cluster_attention, neve::clustered::cluster_attention)

// Convolution on Hopper's tensor cores, as an implicit matrix product in one pass.
//
// A block keeps to TILE_CHANNELS channels and walks over tiles of TILE_PIXELS pixels, of which each
// warpgroup takes 64. The depth goes by in chunks. Threads gather a chunk's inputs into registers
// one chunk ahead, and split them into TF32 parts there. The filters were split when they were
// prepared, and bulk copies stream them through a ring in shared memory. The warpgroups take turns
// to multiply, so that the others gather meanwhile.
//
// The tensor core truncates as it adds, so after each chunk its sums are added into ordinary f32
// registers. A tile's sums then pass through shared memory, which lines them up for the stores.
// With few tiles, the blocks of a cluster each take a slice of the depth, and add up one another's
// sums there in a fixed order.

#include "gather.cuh"
#include "output.cuh"
#include "ring.cuh"

constexpr int THREADS = WARPGROUPS * WARPGROUP;
constexpr int TILE_PIXELS = WARPGROUPS * WGMMA_ROWS;
constexpr int SUMS = TILE_CHANNELS / 2;
constexpr int SLABS = CHUNK_SLABS;
constexpr int STEPS = SLAB / WGMMA_TF32_DEPTH;
// Four more than a row of sums, which spreads a warp's stores over all banks.
constexpr int PITCH = WGMMA_ROWS + 4;

using Inputs = Gatherer<THREADS, SLABS, TABLE_TAPS / (SLABS * SLAB)>;
using Filters = FilterRing<THREADS / WARP, TILE_CHANNELS, SLABS, STAGES>;

// Each warpgroup has a named barrier of its own, and one at which it waits for its turn.
constexpr int FIRST_OWN_BARRIER = 1;
constexpr int FIRST_TURN_BARRIER = FIRST_OWN_BARRIER + WARPGROUPS;

__device__ __forceinline__ void sync_warpgroup(int warpgroup) {
  named_barrier_sync(FIRST_OWN_BARRIER + warpgroup, WARPGROUP);
}

__device__ __forceinline__ void take_turn(int warpgroup) {
  named_barrier_sync(FIRST_TURN_BARRIER + warpgroup, 2 * WARPGROUP);
}

__device__ __forceinline__ void pass_turn(int warpgroup) {
  named_barrier_arrive(FIRST_TURN_BARRIER + (warpgroup + 1) % WARPGROUPS, 2 * WARPGROUP);
}

// One chunk of inputs, split.
struct Parts {
  Fragment hi[SLABS];
  Fragment lo[SLABS];

  __device__ __forceinline__ explicit Parts(const Fragment (&values)[SLABS]) {
#pragma unroll
    for (int i = 0; i < SLABS * STEPS; ++i) {
      const int slab = i / STEPS, step = i % STEPS;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        split_tf32(values[slab][step][j], hi[slab][step][j], lo[slab][step][j]);
      }
      pin_registers(hi[slab][step]);
      pin_registers(lo[slab][step]);
    }
  }
};

// Starts the product of one chunk.
__device__ __forceinline__ void multiply(float (&product)[SUMS], const Parts& parts,
                                         const Filters& filters, u32 stage) {
  wgmma_begin(product);
  // The small products go first, while there is no large sum to truncate them against.
#pragma unroll
  for (int i = 0; i < SLABS * STEPS; ++i) {
    const int slab = i / STEPS, step = i % STEPS;
    wgmma_tf32(product, parts.lo[slab][step], filters.descriptor(stage, slab, step), i > 0);
    wgmma_tf32(product, parts.hi[slab][step], filters.descriptor(stage, slab, STEPS + step), true);
  }
#pragma unroll
  for (int i = 0; i < SLABS * STEPS; ++i) {
    const int slab = i / STEPS, step = i % STEPS;
    wgmma_tf32(product, parts.hi[slab][step], filters.descriptor(stage, slab, step), true);
  }
  wgmma_commit();
}

// Stores a warpgroup's sums as [channel][pixel], and returns whether this thread's are all finite.
__device__ __forceinline__ bool stage_sums(float* staged, const float (&sums)[SUMS]) {
  float any[4] = {};
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    staged[accumulator_column(i) * PITCH + accumulator_row(i)] = sums[i];
    any[i % 4] += sums[i];
  }
  return isfinite(any[0] + any[1] + any[2] + any[3]);
}

// Splitting turns an infinity into NaN. So this thread's sums that are not finite are computed
// again in plain f32, from the original filters.
__device__ __forceinline__ void repair(float* staged, const float* input, const float* filters,
                                       int first_pixel, const Tile& tile, const Problem& problem) {
#pragma unroll 1
  for (int i = 0; i < SUMS; ++i) {
    const int channel = accumulator_column(i), pixel = accumulator_row(i);
    float& result = staged[channel * PITCH + pixel];
    if (channel >= tile.channels || isfinite(result)) continue;
    const Window window = window_of(first_pixel + pixel, tile.group, problem);
    const float* filter = filters + static_cast<i64>(tile.first_filter + channel) * problem.depth;
    float sum = 0.0f;
#pragma unroll 1
    for (int k = tile.first_depth; k < tile.first_depth + tile.depth && !isnan(sum); ++k) {
      sum = fmaf(sample(input, window, tap_of(k, problem), problem), filter[k], sum);
    }
    result = sum;
  }
}

// The same shared location in block `rank` of the cluster, as an ordinary pointer.
__device__ __forceinline__ const float4* in_peer(const float4* local, u32 rank) {
  const float4* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(rank));
  return remote;
}

// Replaces channels `begin` to `end` of this warpgroup's sums by their total over the cluster.
__device__ __forceinline__ void add_slices(float* staged, int begin, int end, int slices) {
  constexpr int ACROSS = WGMMA_ROWS / 4;
  constexpr int MOST_SLICES = 8;
  const int thread = threadIdx.x % WARPGROUP;
#pragma unroll 1
  for (int channel = begin + thread / ACROSS; channel < end; channel += WARPGROUP / ACROSS) {
    float4* mine = reinterpret_cast<float4*>(staged + channel * PITCH) + thread % ACROSS;
    float4 parts[MOST_SLICES] = {};
#pragma unroll
    for (int rank = 0; rank < MOST_SLICES; ++rank) {
      if (rank < slices) parts[rank] = *in_peer(mine, rank);
    }
    float4 total = {};
#pragma unroll
    for (const float4 part : parts) {
      total = make_float4(total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w);
    }
    *mine = total;
  }
}

// A cluster is the slices of one tile, and tiling.pixel_tiles clusters share out the pixels.
// Dynamic shared memory holds each warpgroup's sums, the ring, and SWIZZLE_ALIGNMENT bytes more.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    conv_tensor(const float* input, const float* plain_filters, const u8* packed,
                const float2* affine, const float* residual, float* output, u32 relu,
                const Problem problem, const Tiling tiling) {
  extern __shared__ __align__(16) float all_sums[][TILE_CHANNELS * PITCH];
  __shared__ Filters::Barriers barriers;
  __shared__ Inputs::Table table;
  __shared__ float2 lines[TILE_CHANNELS];
  barriers.init();

  const Tile tile = this_tile<TILE_PIXELS, TILE_CHANNELS>(problem, tiling);
  const int pixel_step = tiling.pixel_tiles.value * TILE_PIXELS;
  const int pixels_left = problem.pixels - tile.first_pixel;
  const u32 tiles = tiling.pixel_tiles.divide((pixels_left - 1) / TILE_PIXELS) + 1;
  Inputs inputs(input, table, tile, pixel_step, problem);
  Filters filters(barriers, all_sums + WARPGROUPS, packed, inputs.chunks, tiles, tile, problem);
  inputs.look_up();
  wait_for_previous_kernel();
  allow_next_kernel();

  Fragment values[SLABS];
  inputs.read(values);
  // One stage stays free, which lets the warpgroups drift a chunk apart.
#pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) filters.fetch();
  if (threadIdx.x < tile.channels) lines[threadIdx.x] = affine[tile.first_filter + threadIdx.x];
  inputs.look_up();
  __syncthreads();

  const int warpgroup = warp_uniform(threadIdx.x / WARPGROUP);
  if (warpgroup == WARPGROUPS - 1) pass_turn(warpgroup);
#pragma unroll 1
  for (u32 t = 0; t < tiles; ++t) {
    float sums[SUMS] = {};
    u32 next_stage = filters.acquire();
#pragma unroll 1
    for (u32 left = inputs.chunks; left > 0; --left) {
      const Parts parts(values);
      inputs.read(values);
      const u32 stage = next_stage;
      float product[SUMS];
      take_turn(warpgroup);
      multiply(product, parts, filters, stage);
      if (warpgroup < WARPGROUPS - 1 || left > 1 || t + 1 < tiles) pass_turn(warpgroup);
      filters.fetch();
      if (left > 1) next_stage = filters.acquire();
      wgmma_wait<0>(product);
      filters.release(stage);
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] += product[i];
      inputs.look_up();
    }

    float* staged = all_sums[warpgroup];
    const int first_pixel = tile.first_pixel + t * pixel_step + warpgroup * WGMMA_ROWS;
    sync_warpgroup(warpgroup);
    if (!stage_sums(staged, sums)) repair(staged, input, plain_filters, first_pixel, tile, problem);
    const int slices = tiling.slices.value;
    const int begin = tiling.slices.divide(tile.channels * tile.slice);
    const int end = tiling.slices.divide(tile.channels * (tile.slice + 1));
    if (slices > 1) {
      cluster_sync();
      add_slices(staged, begin, end, slices);
      cluster_arrive_relaxed();
    }
    sync_warpgroup(warpgroup);
    const Staged<WGMMA_ROWS, PITCH, WARPGROUP> done{staged, lines, first_pixel, tile.first_filter};
    done.write(begin, end, {output, residual, relu != 0}, problem);
    // A block must keep its sums until its peers have read them.
    if (slices > 1) cluster_wait();
  }
}

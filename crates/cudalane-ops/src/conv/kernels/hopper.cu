// Convolution as an implicit GEMM on wgmma, in one pass.
//
// A persistent block keeps to TILE_CHANNELS channels and walks over tiles of TILE_PIXELS pixels, of
// which each warpgroup takes 64. Threads gather their inputs into registers one stage ahead, and
// split them into TF32 parts there. The filters were split when they were prepared, and TMA streams
// them through a ring in shared memory. The warpgroups take turns to multiply (ping-pong), so that
// the others gather meanwhile.
//
// The tensor cores truncate as they add, so each stage's products are added into ordinary f32
// registers. A tile's sums then pass through shared memory to the epilogue. With split-K, the
// splits are the blocks of a cluster, which add up one another's sums there in a fixed order.

#include "gather.cuh"
#include "ring.cuh"
#include "staged.cuh"
#include "wgmma_tf32.cuh"

constexpr int THREADS = WARPGROUPS * WARPGROUP;
constexpr int TILE_PIXELS = WARPGROUPS * WGMMA_ROWS;
constexpr int SUMS = TILE_CHANNELS / 2;
constexpr int K_BLOCKS = STAGE_K_BLOCKS;
constexpr int MOST_SPLITS = 8;

using Inputs = Gatherer<THREADS, 1, K_BLOCKS, TABLE_TAPS, true>;
using Filters = FilterRing<THREADS / WARP, TILE_CHANNELS, K_BLOCKS, STAGES>;
using Done = Staged<WGMMA_ROWS, TILE_CHANNELS, WARPGROUP>;
constexpr int PITCH = Done::PITCH;

// The dynamic shared memory. The ring starts at the first multiple of SWIZZLE_ALIGNMENT in its
// room.
struct Shared {
  float sums[WARPGROUPS][TILE_CHANNELS * PITCH];
  u8 ring[STAGES * Filters::STAGE_BYTES + SWIZZLE_ALIGNMENT];
};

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

// Starts the product of one stage.
__device__ __forceinline__ void multiply(float (&product)[SUMS], const Parts<K_BLOCKS>& parts,
                                         const Filters& filters, u32 stage) {
  wgmma_begin(product);
  // The small products go first, while there is no large sum to truncate them against.
#pragma unroll
  for (int i = 0; i < K_BLOCKS * STEPS; ++i) {
    const int block = i / STEPS, step = i % STEPS;
    wgmma_tf32(product, parts.lo[block][step], filters.descriptor(stage, block, step), i > 0);
    wgmma_tf32(product, parts.hi[block][step], filters.descriptor(stage, block, STEPS + step),
               true);
  }
#pragma unroll
  for (int i = 0; i < K_BLOCKS * STEPS; ++i) {
    const int block = i / STEPS, step = i % STEPS;
    wgmma_tf32(product, parts.hi[block][step], filters.descriptor(stage, block, step), true);
  }
  wgmma_commit();
}

// The same shared location in block `rank` of the cluster, as an ordinary pointer.
__device__ __forceinline__ const float4* in_peer(const float4* local, u32 rank) {
  const float4* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(rank));
  return remote;
}

// Replaces channels `begin` to `end` of this warpgroup's sums by their total over the cluster.
__device__ __forceinline__ void add_splits(float* staged, int begin, int end, int splits) {
  constexpr int ACROSS = WGMMA_ROWS / 4;
  const int thread = threadIdx.x % WARPGROUP;
#pragma unroll 1
  for (int channel = begin + thread / ACROSS; channel < end; channel += WARPGROUP / ACROSS) {
    float4* mine = reinterpret_cast<float4*>(staged + channel * PITCH) + thread % ACROSS;
    float4 parts[MOST_SPLITS] = {};
#pragma unroll
    for (int rank = 0; rank < MOST_SPLITS; ++rank) {
      if (rank < splits) parts[rank] = *in_peer(mine, rank);
    }
    float4 total = {};
#pragma unroll
    for (const float4 part : parts) {
      total = make_float4(total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w);
    }
    *mine = total;
  }
}

// A cluster is the splits of one tile, and tiling.pixel_tiles clusters share out the pixels.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    conv_hopper(const float* input, const float* plain_filters, const u8* packed,
                const float2* affine, const float* residual, float* output, u32 relu,
                const Geometry geometry, const Tiling tiling) {
  extern __shared__ __align__(16) Shared memory[];
  Shared& shared = memory[0];
  __shared__ Filters::Barriers barriers;
  __shared__ Inputs::Table table;
  __shared__ float2 affines[TILE_CHANNELS];
  barriers.init();

  const Tile tile = this_tile<TILE_PIXELS, TILE_CHANNELS>(geometry, tiling);
  const int pixel_step = tiling.pixel_tiles.value * TILE_PIXELS;
  const int pixels_left = geometry.pixels - tile.first_pixel;
  const u32 tiles = tiling.pixel_tiles.divide((pixels_left - 1) / TILE_PIXELS) + 1;
  Inputs inputs(input, table, tile, geometry, pixel_step);
  Filters filters(barriers, shared.ring, packed, inputs.stages, tiles, tile, geometry);
  inputs.look_up();
  wait_for_previous_kernel();
  allow_next_kernel();

  Inputs::Values values;
  inputs.read(values);
  // One stage stays free, which lets the warpgroups drift a stage apart.
#pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) filters.fetch();
  if (threadIdx.x < tile.channels) affines[threadIdx.x] = affine[tile.first_filter + threadIdx.x];
  inputs.look_up();
  __syncthreads();

  const int warpgroup = warp_uniform(threadIdx.x / WARPGROUP);
  if (warpgroup == WARPGROUPS - 1) pass_turn(warpgroup);
#pragma unroll 1
  for (u32 t = 0; t < tiles; ++t) {
    float sums[SUMS] = {};
    u32 next_stage = filters.acquire();
#pragma unroll 1
    for (u32 left = inputs.stages; left > 0; --left) {
      Parts<K_BLOCKS> parts(values);
      parts.pin();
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

    float* staged = shared.sums[warpgroup];
    const int first_pixel = tile.first_pixel + t * pixel_step + warpgroup * WGMMA_ROWS;
    sync_warpgroup(warpgroup);
    const int fragment = threadIdx.x % WARPGROUP / WARP * FRAGMENT_PIXELS;
    if (!stage_sums<PITCH>(staged + fragment, sums)) {
      repair<PITCH, SUMS>(staged + fragment, input, plain_filters, first_pixel + fragment, tile,
                          geometry);
    }
    const int splits = tiling.splits.value;
    const int begin = tiling.splits.divide(tile.channels * tile.split);
    const int end = tiling.splits.divide(tile.channels * (tile.split + 1));
    if (splits > 1) {
      cluster_sync();
      add_splits(staged, begin, end, splits);
      cluster_arrive_relaxed();
    }
    sync_warpgroup(warpgroup);
    const Done done{staged, affines, first_pixel, tile.first_filter};
    done.write(begin, end, Epilogue<f32>{output, residual, relu != 0}, geometry);
    // A block must keep its sums until its peers have read them.
    if (splits > 1) cluster_wait();
  }
}

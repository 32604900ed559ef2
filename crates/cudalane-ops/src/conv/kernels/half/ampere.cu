// 16-bit convolution as an implicit GEMM on mma.sync, for sm_80 and later.
//
// A block computes TILE_PIXELS x TILE_CHANNELS, and each warp 32 of the pixels for all of the
// channels. The filters pass through shared memory a k-block at a time, and the input a patch at a
// time (patches.cuh). Both are double-buffered, and ldmatrix reads both operands.

#include "loader.cuh"
#include "mma_half.cuh"
#include "writer.cuh"

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int FRAGMENTS = 2;
constexpr int TILE_PIXELS = WARPS * FRAGMENTS * MMA_M;
constexpr int STAGE_BYTES = TILE_CHANNELS * ROW_BYTES;

struct Fixed {
  Taps taps;
  float2 affine[TILE_CHANNELS];
};

using Sums = float[FRAGMENTS][TILE_CHANNELS / 2];

// Copies the first `bytes` of a stage. The rows past them reach only sums that are dropped.
__device__ __forceinline__ void copy_filters(u32 stage, const u8* from, int bytes) {
  const int own = threadIdx.x * PIECE_BYTES;
#pragma unroll
  for (int at = 0; at < STAGE_BYTES; at += THREADS * PIECE_BYTES) {
    if (at < bytes) copy_vector_async(stage + at + own, from + at + own);
  }
}

// Adds the products of a k-block. `windows` are this lane's, and `zeros` lies beyond them all.
template <typename T>
__device__ __forceinline__ void multiply(Sums& sums, u32 stage, const u32 (&windows)[FRAGMENTS],
                                         uint4 taps, u32 zeros, const Patches& patches) {
  const u32 distances[STEPS] = {taps.x, taps.y, taps.z, taps.w};
  const u32 lane = threadIdx.x % WARP, row = lane / 16 * MMA_N + lane % 8;
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    u32 a[FRAGMENTS][4];
#pragma unroll
    for (int m = 0; m < FRAGMENTS; ++m)
      load_matrices(a[m], min(patches.swizzled(windows[m] + distances[step]), zeros));
    const u32 own = stage + row * ROW_BYTES + piece_offset(row, 2 * step + lane / 8 % 2);
#pragma unroll
    for (int n = 0; n < TILE_CHANNELS / MMA_N; n += 2) {
      u32 b[4];
      load_matrices(b, own + n * MMA_N * ROW_BYTES);
#pragma unroll
      for (int i = 0; i < 2 * FRAGMENTS; ++i) {
        const int m = i / 2, j = i % 2;
        auto& four = reinterpret_cast<float (&)[4]>(sums[m][4 * (n + j)]);
        mma_half<T>(four, a[m], b[2 * j], b[2 * j + 1]);
      }
    }
  }
}

// With split-K, `affine` is null. The dynamic shared memory has the filters' stages, then the
// patches, and last a piece of zeros.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    conv_half(const Bits* input, const u8* packed, const float2* affine, const Bits* residual,
              void* output, u32 relu, u32 is_f16, const Geometry geometry, const Tiling tiling,
              const Patches patches) {
  extern __shared__ __align__(ROW_BYTES) u8 memory[];
  __shared__ Fixed fixed;
  const Tile tile = this_tile<TILE_PIXELS, TILE_CHANNELS>(geometry, tiling);
  const int warp = warp_uniform(threadIdx.x / WARP), first = tile.first_pixel;
  const u32 stages = shared_address(memory), buffers = stages + patches.stages * STAGE_BYTES;
  const u32 zeros = buffers + patches.buffers * patches.bytes;
  if (threadIdx.x == 0) *reinterpret_cast<uint4*>(memory + (zeros - stages)) = {};
  fixed.taps.fill<TILE_PIXELS>(patches, geometry);
  u32 windows[FRAGMENTS];
#pragma unroll
  for (int m = 0; m < FRAGMENTS; ++m) {
    const int own_pixel = (warp * FRAGMENTS + m) * MMA_M + pixel_of_row(threadIdx.x % MMA_M);
    windows[m] = buffers + patches.window(first, own_pixel, geometry);
  }
  PatchLoader<TILE_PIXELS> loader(input, tile, patches, geometry);
  loader.join(warp, WARPS);
  loader.start_tile(first);
  const Packing& packing = patches.packing;
  const u8* filters =
      packed + packing.offset(tile.group, tile.first_k * patches.pass_blocks, tile.first_channel);
  const int bytes = min(packing.rows - tile.first_channel, TILE_CHANNELS) * ROW_BYTES;
  const int passes = patches.passes_of(tile, tiling), k_blocks = passes * patches.pass_blocks;
  wait_for_previous_kernel();
  allow_next_kernel();
  if (threadIdx.x < tile.channels) {
    fixed.affine[threadIdx.x] = affine_of(affine, tile.first_filter + threadIdx.x);
  }

  // Each turn starts the next k-block's copies, and the next pass's with a pass's first k-block.
  Sums sums = {};
  int pass = -1, in_pass = 0;
#pragma unroll 1
  for (int k_block = -1; k_block < k_blocks; ++k_block) {
    wait_for_async_copies();
    __syncthreads();
    if (k_block + 1 < k_blocks) {
      copy_filters(stages + (k_block + 1) % 2 * STAGE_BYTES, filters, bytes);
      filters += packing.offset(0, 1, 0);
    }
    if (in_pass == 0 && pass + 1 < passes) {
      loader.load(tile.first_k + pass + 1, buffers + (pass + 1) % 2 * patches.bytes);
    }
    if (k_block >= 0) {
      const u32 stage = stages + k_block % 2 * STAGE_BYTES, patch = pass % 2 * patches.bytes;
      const u32 own[FRAGMENTS] = {windows[0] + patch, windows[1] + patch};
      if (is_f16) {
        multiply<f16>(sums, stage, own, fixed.taps.of(in_pass), zeros, patches);
      } else {
        multiply<bf16>(sums, stage, own, fixed.taps.of(in_pass), zeros, patches);
      }
    }
    if (k_block < 0 || ++in_pass == patches.pass_blocks) {
      in_pass = 0;
      ++pass;
    }
  }

  const Results results{output, residual, fixed.affine, relu != 0, !affine, is_f16 != 0};
  // The second fragment moves into the first's registers, so that there is one copy of this code.
#pragma unroll 1
  for (int m = 0; m < FRAGMENTS; ++m) {
    Writer<TILE_CHANNELS>::write(results, sums[0], first + (warp * FRAGMENTS + m) * MMA_M, tile,
                                 patches, geometry);
#pragma unroll
    for (int i = 0; i < TILE_CHANNELS / 2; ++i) sums[0][i] = sums[1][i];
  }
}

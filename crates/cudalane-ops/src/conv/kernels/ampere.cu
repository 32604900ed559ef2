// Convolution as an implicit GEMM on mma.sync, for sm_80 and later.
//
// A block computes TILE_PIXELS x TILE_CHANNELS, and each warp 32 of the pixels for all of the
// channels. So no two warps share an input: threads gather their inputs into registers one k-block
// ahead, and split them into TF32 parts there. The filters were split when they were prepared, and
// cp.async streams them through a ring in shared memory.
//
// The tensor cores truncate as they add, so each k-block's products are added into ordinary f32
// registers. At the end the sums take the place of the ring, from where each warp stores its own.
// With split-K they are stored as they are, and reduce.cu adds them up.

#include "cp_async.cuh"
#include "gather.cuh"
#include "mma.cuh"
#include "staged.cuh"

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int FRAGMENTS = 2;
constexpr int WARP_PIXELS = FRAGMENTS * FRAGMENT_PIXELS;
constexpr int TILE_PIXELS = WARPS * WARP_PIXELS;
constexpr int SUMS = TILE_CHANNELS / 2;
// Each holds one k-block.
constexpr int STAGES = 3;
constexpr int TABLE_TAPS = 1152;
constexpr int STAGE_BYTES = TILE_CHANNELS * ROW_BYTES;

using Inputs = Gatherer<THREADS, FRAGMENTS, 1, TABLE_TAPS, false>;
using Done = Staged<WARP_PIXELS, TILE_CHANNELS, WARP>;

struct Shared {
  union {
    struct {
      u8 ring[STAGES * STAGE_BYTES];
      Inputs::Table table;
    } loop;
    float sums[WARPS][TILE_CHANNELS * Done::PITCH];
  };
  float2 affine[TILE_CHANNELS];
};

// Copies a tile's packed filters into the ring. Rows past the group's last are filled with zeros.
struct FilterCopier {
  // This thread's first piece of the next k-block, and the bytes from there to the last row's end.
  const u8* source;
  int bytes;
  i64 k_block_stride;

  __device__ __forceinline__ FilterCopier(const u8* packed, const Tile& tile,
                                          const Geometry& geometry) {
    const Packing packing(geometry.outputs, geometry.k);
    const int own = threadIdx.x * PIECE_BYTES;
    source = packed + packing.offset(tile.group, tile.first_k / K_BLOCK, tile.first_channel) + own;
    bytes = min(packing.rows - tile.first_channel, TILE_CHANNELS) * ROW_BYTES - own;
    k_block_stride = packing.offset(0, 1, 0);
  }

  // Makes one group of copies, which is empty unless the next stage `exists`.
  __device__ __forceinline__ void fetch(u32 stage, bool exists) {
    constexpr int SWEEP = THREADS * PIECE_BYTES;
    const u32 own = threadIdx.x * PIECE_BYTES;
#pragma unroll
    for (int at = 0; at < STAGE_BYTES; at += SWEEP) {
      if (exists && (at + SWEEP <= STAGE_BYTES || at + own < STAGE_BYTES)) {
        copy_vector_async(stage + at + own, source + at, at < bytes ? PIECE_BYTES : 0);
      }
    }
    source += k_block_stride;
    commit_async_copies();
  }
};

__device__ __forceinline__ void multiply_step(float (&product)[4], const float (&a)[4],
                                              const u32 (&b)[2 * STEPS], int step) {
  const u32 bits[4] = {__float_as_uint(a[0]), __float_as_uint(a[1]), __float_as_uint(a[2]),
                       __float_as_uint(a[3])};
  mma_tf32(product, bits, b[2 * step], b[2 * step + 1]);
}

// The row and piece that this lane gives to ldmatrix, for the high parts of the first channels.
__device__ __forceinline__ u32 lane_offset() {
  const u32 row = threadIdx.x % 8;
  return row * ROW_BYTES + piece_offset(row, threadIdx.x % WARP / 8);
}

// Adds the products of a stage, for MMA_N channels at a time. `high` is its shared address plus
// lane_offset().
__device__ __forceinline__ void multiply(float (&sums)[FRAGMENTS][SUMS],
                                         const Parts<FRAGMENTS>& parts, u32 high) {
  const u32 low = high ^ ROW_BYTES / 2;
#pragma unroll
  for (int n = 0; n < TILE_CHANNELS / MMA_N; ++n) {
    u32 hi[2 * STEPS], lo[2 * STEPS];
    load_matrices(hi, high + n * MMA_N * ROW_BYTES);
    load_matrices(lo, low + n * MMA_N * ROW_BYTES);
#pragma unroll
    for (int m = 0; m < FRAGMENTS; ++m) {
      float product[4] = {};
      // The small products go first, while there is no large sum to truncate them against.
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        multiply_step(product, parts.lo[m][step], hi, step);
        multiply_step(product, parts.hi[m][step], lo, step);
      }
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        multiply_step(product, parts.hi[m][step], hi, step);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[m][4 * n + i] += product[i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    conv_ampere(const float* input, const float* plain_filters, const u8* packed,
                const float2* affine, const float* residual, float* output, u32 relu,
                const Geometry geometry, const Tiling tiling) {
  extern __shared__ __align__(ROW_BYTES) Shared memory[];
  Shared& shared = memory[0];
  const Tile tile = this_tile<TILE_PIXELS, TILE_CHANNELS>(geometry, tiling);
  Inputs inputs(input, shared.loop.table, tile, geometry);
  FilterCopier filters(packed, tile, geometry);
  const u32 ring = shared_address(shared.loop.ring);
  inputs.look_up();
  wait_for_previous_kernel();
  allow_next_kernel();

  Inputs::Values values;
  inputs.read(values);
#pragma unroll 1
  for (u32 i = 0; i < STAGES - 1; ++i) filters.fetch(ring + i * STAGE_BYTES, i < inputs.stages);
  if (threadIdx.x < tile.channels) {
    shared.affine[threadIdx.x] = affine_of(affine, tile.first_filter + threadIdx.x);
  }

  // The shuffle changes nothing, but stops the compiler from working this out again for each load.
  const u32 own = __shfl_sync(ALL_LANES, ring + lane_offset(), threadIdx.x % WARP);
  float sums[FRAGMENTS][SUMS] = {};
  u32 reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
  for (u32 left = inputs.stages; left > 0; --left) {
    Parts<FRAGMENTS> parts(values);
    parts.pin();
    if (left > 1) {
      inputs.look_up();
      inputs.read(values);
    }
    wait_for_async_groups<STAGES - 2>();
    __syncthreads();
    filters.fetch(ring + writing, left >= STAGES);
    multiply(sums, parts, own + reading);
    writing = reading;
    reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
  }
  __syncthreads();

  const int warp = threadIdx.x / WARP;
  const int first_pixel = tile.first_pixel + warp * WARP_PIXELS;
  float* staged = shared.sums[warp];
  bool finite = true;
#pragma unroll
  for (int m = 0; m < FRAGMENTS; ++m) {
    finite &= stage_sums<Done::PITCH>(staged + m * FRAGMENT_PIXELS, sums[m]);
  }
#pragma unroll 1
  for (int at = 0; !finite && at < WARP_PIXELS; at += FRAGMENT_PIXELS) {
    repair<Done::PITCH, SUMS>(staged + at, input, plain_filters, first_pixel + at, tile, geometry);
  }
  __syncwarp();
  output += tile.split * geometry.pixels * geometry.all_outputs();
  const Done done{staged, shared.affine, first_pixel, tile.first_filter};
  done.write(0, tile.channels, Epilogue<f32>{output, residual, relu != 0}, geometry);
}

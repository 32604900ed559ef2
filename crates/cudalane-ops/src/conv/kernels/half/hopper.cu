// 16-bit convolution as an implicit GEMM on wgmma, in one pass.
//
// A persistent block keeps to TILE_CHANNELS channels and walks over tiles of TILE_PIXELS pixels.
// Its warps have three roles, joined by two rings in shared memory:
//
//   the last warp      streams the packed filters by TMA, or loads them once if they all fit
//   the loader warps   fill a patch (patches.cuh) for each chunk of channels, by TMA where they can
//   the warpgroups     each take 64 pixels: ldmatrix reads each tap's operand from the patch into
//                      registers, wgmma multiplies it, and the sums go straight to the output
//
// So an input crosses from the L2 cache about once a tile, rather than once a tap.

#include "loader.cuh"
#include "octets.cuh"
#include "tensor_map.cuh"
#include "tma.cuh"
#include "wgmma_half.cuh"
#include "writer.cuh"

constexpr int THREADS = (WARPGROUPS + LOADER_GROUPS) * WARPGROUP;
constexpr int MULTIPLYING_WARPS = WARPGROUPS * WARPGROUP / WARP;
constexpr int LOADER_WARPS = LOADER_GROUPS * WARPGROUP / WARP - 1;
constexpr int TILE_PIXELS = WARPGROUPS * WGMMA_ROWS;
constexpr int STAGE_BYTES = TILE_CHANNELS * ROW_BYTES;
// The products in a batch: a whole k-block's, if two such leave a thread 64 registers to spare.
constexpr int BATCH = 65536 / THREADS >= TILE_CHANNELS / 2 + 2 * 4 * STEPS + 64 ? STEPS : STEPS / 2;
constexpr int MOST_STAGES = 24;
constexpr int MOST_BUFFERS = 8;
static_assert(TILE_CHANNELS <= MULTIPLYING_WARPS * WARP, "each copies one scale and shift");
static_assert(ROW_BYTES == SWIZZLE_ROW_BYTES, "wgmma reads the packed rows as they are");

struct Fixed {
  Taps taps;
  float2 affine[TILE_CHANNELS];
  Mbarrier filters_full[MOST_STAGES];
  Mbarrier filters_empty[MOST_STAGES];
  Mbarrier patch_full[MOST_BUFFERS];
  Mbarrier patch_empty[MOST_BUFFERS];
#if !CHANNELS_LAST
  Octets::Memory octets[WARPGROUPS];
#endif
};

// RingPosition, for a ring whose length the host chose.
struct Position {
  u32 slot = 0;
  u32 parity = 0;

  __device__ __forceinline__ void advance(u32 length, bool flips = true) {
    if (++slot == length) {
      slot = 0;
      parity ^= flips;
    }
  }
};

// One block's work. The dynamic shared memory has the filters' ring from its first multiple of
// SWIZZLE_ALIGNMENT, then the patches, and last a piece of zeros.
struct Block {
  Fixed& fixed;
  const Tile& tile;
  const Patches& patches;
  const Geometry& geometry;
  u32 ring;
  int pixel_step;
  int passes;

  __device__ __forceinline__ u32 patch(u32 slot) const {
    return ring + patches.stages * STAGE_BYTES + slot * patches.bytes;
  }
  __device__ __forceinline__ u32 zeros() const { return patch(patches.buffers); }
  __device__ __forceinline__ int k_blocks() const { return passes * patches.pass_blocks; }
  __device__ __forceinline__ bool filters_stay() const { return k_blocks() <= patches.stages; }

  // A tile that overhangs the channels leaves stale rows, which reach only sums that are dropped.
  __device__ __forceinline__ u32 filter_bytes() const {
    return min(patches.packing.rows - tile.first_channel, TILE_CHANNELS) * ROW_BYTES;
  }

  __device__ __forceinline__ const u8* filters(const u8* packed, int k_block) const {
    k_block += tile.first_k * patches.pass_blocks;
    return packed + patches.packing.offset(tile.group, k_block, tile.first_channel);
  }

  // The blocks that read the same filters share out bringing them into the L2 cache.
  __device__ __forceinline__ void prefetch_filters(const u8* packed) const {
    const int walkers = pixel_step / TILE_PIXELS;
    const int k_block = int(tile.first_pixel) / TILE_PIXELS + threadIdx.x % WARP * walkers;
    if (k_block < k_blocks()) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(filters(packed, k_block)),
                   "r"(filter_bytes()));
    }
  }

  // For one thread.
  __device__ __forceinline__ void stream_filters(const u8* packed) const {
    Position at;
#pragma unroll 1
    for (int first = tile.first_pixel; first < patches.pixels; first += pixel_step) {
#pragma unroll 1
      for (int k_block = 0; k_block < k_blocks(); ++k_block, at.advance(patches.stages)) {
        fixed.filters_empty[at.slot].wait(at.parity ^ 1);
        Mbarrier& full = fixed.filters_full[at.slot];
        full.arrive_expecting(filter_bytes());
        copy_bulk(ring + at.slot * STAGE_BYTES, filters(packed, k_block), filter_bytes(), full);
      }
      if (filters_stay()) return;
    }
  }

  // For one warp, whose lanes share out a patch's lines. The map's axes are a group's channels, the
  // groups, x, y and the images. A gathered patch is one line, in a map whose x is all the pixels.
  __device__ __forceinline__ void stream_patches(const TensorMap& map) const {
    const int lane = threadIdx.x % WARP;
    Position at;
#pragma unroll 1
    for (int first = tile.first_pixel; first < patches.pixels; first += pixel_step) {
      const int first_line = patches.line_of(first, geometry);
      const int lines = patches.gathered ? 1 : patches.lines_of(first, TILE_PIXELS, geometry);
      const u32 rows = patches.gathered ? TILE_PIXELS : lines * patches.columns.value;
#pragma unroll 1
      for (int pass = 0; pass < passes; ++pass, at.advance(patches.buffers)) {
        fixed.patch_empty[at.slot].wait(at.parity ^ 1);
        Mbarrier& full = fixed.patch_full[at.slot];
        if (lane == 0) full.arrive_expecting(rows * ROW_BYTES);
        __syncwarp();
        const int channel = (tile.first_k + pass) * BLOCK_PIECES * PIECE;
#pragma unroll 1
        for (int line = lane; line < lines; line += WARP) {
          Pixel corner{0, 0, first};
          if (!patches.gathered) {
            corner = patches.start_of(first_line + line, geometry);
          }
          load_tile(patch(at.slot) + line * patches.line_pitch, map,
                    {channel, tile.group, corner.x, corner.y, corner.image}, full);
        }
        __syncwarp();
      }
    }
  }

  // The multiplying warps have nothing to do before the first patch, so they help to load that one.
  __device__ __forceinline__ void load_patches(const Bits* input, int warp) const {
    PatchLoader<TILE_PIXELS> loader(input, tile, patches, geometry);
    loader.join(warp, MULTIPLYING_WARPS + LOADER_WARPS);
    Position at;
#pragma unroll 1
    for (int first = tile.first_pixel; first < patches.pixels; first += pixel_step) {
      loader.start_tile(first);
#pragma unroll 1
      for (int pass = 0; pass < passes; ++pass, at.advance(patches.buffers)) {
        fixed.patch_empty[at.slot].wait(at.parity ^ 1);
        loader.load(tile.first_k + pass, patch(at.slot));
        if (warp < MULTIPLYING_WARPS) return;
        if (loader.warps > LOADER_WARPS) loader.join(warp - MULTIPLYING_WARPS, LOADER_WARPS);
        Mbarrier& full = fixed.patch_full[at.slot];
        if (loader.is_asynchronous()) {
          asm volatile(
              "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&full))
              : "memory");
        } else {
          full.arrive();
        }
      }
    }
  }

  // One arrival for a whole warp.
  __device__ __forceinline__ static void release(Mbarrier& empty) {
    if (elect_one()) empty.arrive();
  }

  // Adds up a tile, in whose patches this lane reads at `window`. One batch's operands are read
  // while the batch before it is multiplied.
  template <typename T>
  __device__ __forceinline__ void multiply(float (&sums)[TILE_CHANNELS / 2], u32 window,
                                           Position& filters, Position& inputs) const {
    // The shuffles change nothing, but stop the compiler from working these out in each turn.
    const bool streams = warp_uniform(!filters_stay());
    const u32 stages = warp_uniform(streams ? patches.stages : k_blocks());
    const u32 last = warp_uniform(zeros()), first_stage = warp_uniform(tile_descriptor(ring));
    int used = -1, in_pass = 0;
    u32 own = 0;
    uint4 taps = fixed.taps.of(0);
    const auto batch = [&](u32(&a)[BATCH][4], int first) {
      const bool starts = first == 0, ends = first + BATCH == STEPS;
      if (starts && in_pass == 0) {
        own = patch(inputs.slot) + window;
        fixed.patch_full[inputs.slot].wait(inputs.parity);
      }
      const u32 distances[STEPS] = {taps.x, taps.y, taps.z, taps.w};
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        load_matrices(a[i], min(patches.swizzled(own + distances[first + i]), last));
      }
      if (ends) {
        if (++in_pass == patches.pass_blocks) in_pass = 0;
        taps = fixed.taps.of(in_pass);
      }
      const u32 stage = first_stage + filters.slot * tile_descriptor(STAGE_BYTES);
      if (starts) fixed.filters_full[filters.slot].wait(filters.parity);
      wgmma_begin(sums);
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        wgmma_half<T>(sums, a[i], stage + descriptor_step(first + i), true);
      wgmma_commit();
      if (ends && in_pass == 0) {
        // Every lane has read the patch, and racecheck does not let one answer for the others.
        fixed.patch_empty[inputs.slot].arrive();
        inputs.advance(patches.buffers);
      }
      wgmma_wait<1>(sums);
      if (starts && streams && used >= 0) release(fixed.filters_empty[used]);
      if (ends) {
        used = filters.slot;
        filters.advance(stages, streams);
      }
    };
#pragma unroll 1
    for (int left = k_blocks();;) {
      u32 even[BATCH][4], odd[BATCH][4];
      batch(even, 0);
      if (BATCH == STEPS && --left == 0) break;
      batch(odd, STEPS - BATCH);
      if (--left == 0) break;
    }
    wgmma_wait<0>(sums);
    if (streams) release(fixed.filters_empty[used]);
  }

  __device__ __forceinline__ void make_tiles(const Results& results, int warp) const {
    Position filters, inputs;
#pragma unroll 1
    for (int first = tile.first_pixel; first < patches.pixels; first += pixel_step) {
      const int own_pixel = warp * MMA_M + pixel_of_row(threadIdx.x % MMA_M);
      const u32 window = patches.window(first, own_pixel, geometry);
      float sums[TILE_CHANNELS / 2] = {};
      if (results.is_f16) {
        multiply<f16>(sums, window, filters, inputs);
      } else {
        multiply<bf16>(sums, window, filters, inputs);
      }
      const int first_own = first + warp * MMA_M;
#if CHANNELS_LAST
      const NoOctets octets{};
#else
      const int group = warp * WARP / WARPGROUP;
      const Octets octets(fixed.octets[group], results, first + group * WGMMA_ROWS, tile, patches,
                          geometry);
#endif
      Writer<TILE_CHANNELS>::write(results, sums, first_own, tile, patches, geometry, octets);
    }
  }
};

// tiling.pixel_tiles blocks share out the pixels. With split-K, `affine` is null.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    conv_half(const Bits* input, const u8* packed, const float2* affine, const Bits* residual,
              void* output, u32 relu, u32 is_f16, const Geometry geometry, const Tiling tiling,
              const Patches patches, const __grid_constant__ TensorMap map) {
  extern __shared__ __align__(PIECE_BYTES) u8 memory[];
  __shared__ Fixed fixed;
  const Tile tile = this_tile<TILE_PIXELS, TILE_CHANNELS>(geometry, tiling);
  const u32 ring = ceil_div<u32>(shared_address(memory), SWIZZLE_ALIGNMENT) * SWIZZLE_ALIGNMENT;
  const int pixel_step = tiling.pixel_tiles.value * TILE_PIXELS;
  const Block block{
      fixed, tile, patches, geometry, ring, pixel_step, patches.passes_of(tile, tiling)};
  const int warp = warp_uniform(threadIdx.x / WARP);
  constexpr int LAST_WARP = THREADS / WARP - 1;
  const bool by_tma = CHANNELS_LAST && patches.by_tma;
  if (by_tma && threadIdx.x == 0) map.prefetch();

  if (warp == LAST_WARP) {
    const int lane = threadIdx.x % WARP;
    block.prefetch_filters(packed);
    if (lane < MOST_STAGES) {
      fixed.filters_full[lane].init(1);
      fixed.filters_empty[lane].init(MULTIPLYING_WARPS);
    }
    if (lane < MOST_BUFFERS) {
      fixed.patch_full[lane].init(by_tma ? 1 : LOADER_WARPS * WARP);
      fixed.patch_empty[lane].init(MULTIPLYING_WARPS * WARP);
    }
    publish_mbarriers();
    if (lane == 0)
      *reinterpret_cast<uint4*>(memory + (block.zeros() - shared_address(memory))) = {};
  }
  fixed.taps.fill<TILE_PIXELS>(patches, geometry);
  __syncthreads();
  wait_for_previous_kernel();
  allow_next_kernel();

  if (warp == LAST_WARP) {
    if (threadIdx.x % WARP == 0) block.stream_filters(packed);
    return;
  }
  if (affine && threadIdx.x < tile.channels) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(
                     shared_address(fixed.affine + threadIdx.x)),
                 "l"(affine + tile.first_filter + threadIdx.x)
                 : "memory");
  }
  if (!by_tma) {
    block.load_patches(input, warp);
  } else if (warp == MULTIPLYING_WARPS) {
    block.stream_patches(map);
  }
  wait_for_async_copies();
  if (warp >= MULTIPLYING_WARPS) return;
  named_barrier_sync(1, MULTIPLYING_WARPS * WARP);
  block.make_tiles({output, residual, fixed.affine, relu != 0, !affine, is_f16 != 0}, warp);
}

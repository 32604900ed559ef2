// Stores a warpgroup's NCHW outputs in vectors of eight pixels, by way of shared memory.
//
// From its registers, a warp could store only 32 bytes of a channel at once. Together the four
// warps have a whole cache line of it.
#pragma once

#include "barrier.cuh"
#include "wgmma.cuh"
#include "writer.cuh"

class Octets {
  static constexpr int ACROSS = WGMMA_ROWS / PIECE;
  static constexpr int DOWN = WARPGROUP / ACROSS;
  // Each warpgroup has a named barrier from this one on.
  static constexpr int FIRST_BARRIER = 2;

 public:
  // A set of channels. Those of one thread are swizzled alike.
  using Memory = uint4[CHANNEL_SET][ACROSS];

  // `first_pixel` is the warpgroup's.
  __device__ __forceinline__ Octets(Memory& memory, const Results& results, int first_pixel,
                                    const Tile& tile, const Patches& patches,
                                    const Geometry& geometry)
      : is_usable(pixel_runs(patches, geometry) % PIECE == 0 &&
                  is_aligned(results.output, PIECE_BYTES)),
        memory(memory),
        stride(geometry.output_plane.value / PIECE) {
    // As in Writer, this keeps what follows from it out of the main loop's registers.
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    const int index = first_pixel + thread % ACROSS * PIECE, own = thread % WARPGROUP / ACROSS;
    const Pixel pixel = patches.pixel(index);
    channels = index < patches.pixels && pixel.x < geometry.x.output ? tile.channels - own : 0;
    const i64 plane = i64{pixel.image} * geometry.all_outputs() + tile.first_filter + own;
    to = static_cast<uint4*>(results.output) + plane * stride +
         u32(pixel.y * geometry.x.output + pixel.x) / PIECE;
  }

  const bool is_usable;

  // For the whole warpgroup. `words` are a pair of pixels in each of this thread's channels.
  __device__ __forceinline__ void store(int set, const u32 (&words)[PIECE]) const {
    const u32 barrier = FIRST_BARRIER + thread / WARPGROUP, own = thread % WARPGROUP;
    named_barrier_sync(barrier, WARPGROUP);
#pragma unroll
    for (int c = 0; c < PIECE; ++c) {
      reinterpret_cast<u32*>(memory[own % 4 * PIECE + c])[own / 4 ^ own % 4 * 8] = words[c];
    }
    named_barrier_sync(barrier, WARPGROUP);
#pragma unroll
    for (int first = 0; first < CHANNEL_SET; first += DOWN) {
      const u32 row = first + own / ACROSS;
      const uint4 octet = memory[row][own % ACROSS ^ row / PIECE * 2];
      const int channel = set * CHANNEL_SET + first;
      if (channel < channels) to[u64{stride} * u32(channel)] = octet;
    }
  }

 private:
  Memory& memory;
  const u32 stride;
  u32 thread;
  // From this thread's first channel on.
  int channels;
  uint4* to;
};

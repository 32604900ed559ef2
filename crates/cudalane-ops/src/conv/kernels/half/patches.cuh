// Where a tile's inputs lie in shared memory. patches.rs works out the sizes, and has the twin.
//
// A patch holds one chunk of channels, as a row of pieces for each position of the input. Each lane
// gives ldmatrix the address of its own pixel's window, plus the distance to a tap. So one patch
// serves all of the filter's taps, at any stride and dilation, and the padding is zeros in it.
//
// To keep patches compact, each image is cut into strips of output columns. The pixels run through
// one strip after another, and a patch is a run of their input lines. A line keeps its columns in
// order of their remainder by the stride. Rows of 128 bytes have TMA's swizzle, and shorter ones
// lie an odd number of pieces apart. So the eight pixels of a matrix fall into different banks.
//
// Where taps share too little, a patch is instead gathered for each k-block (im2col). It has a row
// for each of that k-block's taps and each pixel, and there is one strip an image.
//
// Either way, a "pass" is the k-blocks that one patch serves.
#pragma once

#include "filters.cuh"
#include "tiling.cuh"

// The most pieces in a pass.
constexpr int TABLE_PIECES = 1024;

// A position in the output or the input. A strip may overhang the last column.
struct Pixel {
  int image;
  int y;
  int x;
};

struct Patches {
  Divisor strip_width;
  Divisor strip_height;
  Divisor strips;
  // The input's columns and lines that a strip sees, with the padding.
  Divisor columns;
  Divisor lines;
  Divisor x_stride;
  Divisor chunk_passes;
  Packing packing;
  // Of all strips.
  int pixels;
  int passes;
  int pass_blocks;
  u32 gathered;
  // Whether TMA loads the patches, and the bits of an address that the swizzle changes.
  u32 by_tma;
  u32 swizzle;
  // In bytes: the distances between rows, between remainders, between lines and between patches.
  u32 row_pitch;
  u32 phase_pitch;
  u32 line_pitch;
  u32 bytes;
  // The patches, and the k-blocks of filters, that shared memory has room for.
  u32 buffers;
  u32 stages;

  // Where the piece at this plain shared address really lies.
  __device__ __forceinline__ u32 swizzled(u32 address) const {
    return address ^ (address / BLOCK_PIECES & swizzle);
  }

  // A tile that overhangs the last pixel repeats it.
  __device__ __forceinline__ int clamped(int pixel) const { return min(pixel, pixels - 1); }

  __device__ __forceinline__ Pixel pixel(int index) const {
    const int x = strip_width.take(index), y = strip_height.take(index);
    const int strip = strips.take(index);
    return {index, y, strip * static_cast<int>(strip_width.value) + x};
  }

  // The top line of a pixel's window, among the lines of all strips.
  __device__ __forceinline__ int line_of(int pixel, const Geometry& geometry) const {
    int strip = strip_width.divide(pixel);
    const int y = strip_height.take(strip);
    return strip * static_cast<int>(lines.value) + y * geometry.y.stride;
  }

  // The lines under the tile of `count` pixels that starts at `first`.
  __device__ __forceinline__ int lines_of(int first, int count, const Geometry& geometry) const {
    const int span = (geometry.y.filter - 1) * geometry.y.dilation + 1;
    return line_of(clamped(first + count - 1), geometry) - line_of(first, geometry) + span;
  }

  // The place in the input, which may lie in the padding, where a line starts.
  __device__ __forceinline__ Pixel start_of(int line, const Geometry& geometry) const {
    const int y = lines.take(line), strip = strips.take(line);
    const int x = strip * static_cast<int>(strip_width.value) * geometry.x.stride;
    return {line, y - geometry.y.padding, x - geometry.x.padding};
  }

  __device__ __forceinline__ u32 column_offset(int column) const {
    const int phase = x_stride.take(column);
    return phase * phase_pitch + column * row_pitch;
  }

  // Where a patch has the window of pixel `index` of the tile that starts at `first`.
  __device__ __forceinline__ u32 window(int first, int index, const Geometry& geometry) const {
    if (gathered) return index * row_pitch;
    int pixel = clamped(first + index);
    const int line = line_of(pixel, geometry) - line_of(first, geometry);
    return line * line_pitch + strip_width.take(pixel) * row_pitch;
  }

  // A split of k is `tile.first_k` onwards, in passes.
  __device__ __forceinline__ int passes_of(const Tile& tile, const Tiling& tiling) const {
    return min(passes - tile.first_k, static_cast<int>(tiling.k_per_split));
  }
};

// Of a fragment's 16 pixels, the one in `row` of its products. In NCHW a thread's rows g and g + 8
// are neighbours, in an order that keeps each matrix's rows in different banks.
__device__ __forceinline__ int pixel_of_row(int row) {
  return CHANNELS_LAST ? row : row % 8 * 2 + (row / 8 ^ row % 8 / 4);
}

// The distance from a window to each piece of a pass. A lane takes the even or the odd pieces of a
// k-block. A piece past the last tap lies beyond all shared memory, and stands for zeros.
struct Taps {
  uint4 distances[TABLE_PIECES / STEPS];

  // Follow with a block barrier.
  template <int PIXELS>
  __device__ __forceinline__ void fill(const Patches& patches, const Geometry& geometry) {
#pragma unroll 1
    for (int i = threadIdx.x; i < patches.pass_blocks * BLOCK_PIECES; i += blockDim.x) {
      int tap = i >> patches.packing.piece_bits;
      u32 distance = (i & patches.packing.pieces() - 1) * PIECE_BYTES;
      if (patches.gathered) {
        distance += tap * PIXELS * patches.row_pitch;
      } else if (tap < patches.packing.taps) {
        const int column = geometry.filter_width.take(tap);
        distance += tap * geometry.y.dilation * patches.line_pitch +
                    patches.column_offset(column * geometry.x.dilation);
      } else {
        distance = 1 << 30;
      }
      (&distances[i / BLOCK_PIECES * 2 + i % 2].x)[i % BLOCK_PIECES / 2] = distance;
    }
  }

  // The distances of this lane's piece in each step of a k-block.
  __device__ __forceinline__ uint4 of(int k_block) const {
    return distances[2 * k_block + threadIdx.x % WARP / 16];
  }
};

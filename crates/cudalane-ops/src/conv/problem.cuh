// The description of a convolution that every kernel receives. problem.rs has its twin.
//
// Each group is a matrix product. Its rows are the "pixels": all output positions of all images.
// Its columns are the output channels, and its "depth" runs over (input channel, filter row, filter
// column), in the order of an OIHW filter.
#pragma once

#include "base.cuh"

// Divides by a number that the host chose, with one multiplication.
struct Divisor {
  u64 value;
  u64 multiplier;
  u64 shift;

  // For n below 2^63.
  __device__ __forceinline__ i64 divide(i64 n) const {
    return (__umul64hi(n, multiplier) + n) >> static_cast<u32>(shift);
  }

  // For n and value below 2^31.
  __device__ __forceinline__ int divide(int n) const {
    const u32 rounded_up = static_cast<u32>(multiplier >> 32) + 1;
    return (__umulhi(n, rounded_up) + n) >> static_cast<u32>(shift);
  }

  // Returns the remainder, and leaves the quotient in `n`.
  template <typename Index>
  __device__ __forceinline__ Index take(Index& n) const {
    const Index whole = n;
    n = divide(whole);
    return whole - n * static_cast<Index>(value);
  }
};

// All of these, and input + 2 · padding, are at most 2^30.
struct Axis {
  int input;
  int output;
  int filter;
  int stride;
  int padding;
  int dilation;

  __device__ __forceinline__ bool holds(int at) const {
    return static_cast<u32>(at) < static_cast<u32>(input);
  }
};

// `inputs`, `outputs` and `depth` are those of one group.
struct Problem {
  Axis y;
  Axis x;
  int groups;
  int inputs;
  int outputs;
  int depth;
  i64 pixels;
  i64 input_plane;
  Divisor output_plane;
  Divisor output_width;
  Divisor filter_height;
  Divisor filter_width;
  Divisor y_dilation;
  Divisor x_dilation;
};

// A pixel's view of the input: its top left corner, which may lie in the padding, and the offset of
// that corner in the group's first channel.
struct Window {
  int y;
  int x;
  i64 offset;
};

// `Index` is wide enough for the number of pixels.
template <typename Index>
__device__ __forceinline__ Window window_at(Index image, Index position, int group,
                                            const Problem& problem) {
  const int column = problem.output_width.take(position);
  const int y = static_cast<int>(position) * problem.y.stride - problem.y.padding;
  const int x = column * problem.x.stride - problem.x.padding;
  const i64 channel = (static_cast<i64>(image) * problem.groups + group) * problem.inputs;
  return {y, x, channel * problem.input_plane + static_cast<i64>(y) * problem.x.input + x};
}

// A tile that overhangs the last pixel repeats it.
template <typename Index>
__device__ __forceinline__ Window window_of(Index pixel, int group, const Problem& problem) {
  Index image = min(pixel, static_cast<Index>(problem.pixels - 1));
  const Index position = problem.output_plane.take(image);
  return window_at(image, position, group, problem);
}

// One step of the depth: its place in the filter, and its distance from a window's offset.
struct alignas(16) Tap {
  int row;
  int column;
  i64 offset;
};

__device__ __forceinline__ Tap tap_of(int depth, const Problem& problem) {
  const int column = problem.filter_width.take(depth);
  const int row = problem.filter_height.take(depth);
  const i64 down = static_cast<i64>(row * problem.y.dilation) * problem.x.input;
  return {row, column, depth * problem.input_plane + down + column * problem.x.dilation};
}

// The input under `tap`, or the padding's zero.
__device__ __forceinline__ float sample(const float* input, const Window& window, const Tap& tap,
                                        const Problem& problem) {
  const bool inside = problem.y.holds(window.y + tap.row * problem.y.dilation) &
                      problem.x.holds(window.x + tap.column * problem.x.dilation);
  return inside ? input[window.offset + tap.offset] : 0.0f;
}

// How an implicit product is cut among blocks. Each slice takes `slice_depth` of the depth.
struct Tiling {
  Divisor slices;
  Divisor channel_tiles;
  Divisor pixel_tiles;
  i64 slice_depth;
};

// One block's part. Neighbouring blocks share their pixels, and so their input in the L2 cache.
struct Tile {
  int slice;
  int group;
  // Within the group, and among the channels of all groups.
  int first_channel;
  int first_filter;
  int channels;
  int first_depth;
  int depth;
  i64 first_pixel;
};

template <int PIXELS, int CHANNELS>
__device__ __forceinline__ Tile this_tile(const Problem& problem, const Tiling& tiling) {
  Tile tile;
  int index = blockIdx.x;
  tile.slice = tiling.slices.take(index);
  tile.first_channel = tiling.channel_tiles.take(index) * CHANNELS;
  tile.first_pixel = static_cast<i64>(tiling.pixel_tiles.take(index)) * PIXELS;
  tile.group = index;
  tile.first_filter = tile.group * problem.outputs + tile.first_channel;
  tile.channels = min(problem.outputs - tile.first_channel, CHANNELS);
  const int slice_depth = tiling.slice_depth;
  tile.first_depth = tile.slice * slice_depth;
  tile.depth = min(problem.depth - tile.first_depth, slice_depth);
  return tile;
}

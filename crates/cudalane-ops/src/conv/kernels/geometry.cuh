// The description of a convolution that every kernel receives. geometry.rs has its twins.
//
// Each group is an implicit GEMM. Its m runs over the "pixels", which are the output positions of
// all images, its n over the output channels, and its k over the weights of a filter.
//
// A unit serves one layout, which CHANNELS_LAST selects:
//
//   images   the digits of k, slowest first                   filters in memory
//   NCHW     channel, row, column                             [output channel][k]
//   NHWC     channel / block, row, column, channel % block    [k][output channel]
//
// A block of channels is contiguous, and stays in the L1 cache while the filter passes over it.
#pragma once

#include "divisor.cuh"
#include "element.cuh"

// `padding` is that before the image. All of these, and the padded side, are at most 2^30.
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

// `inputs`, `outputs` and `k` are those of one group.
struct Geometry {
  Axis y;
  Axis x;
  int groups;
  int inputs;
  int outputs;
  int k;
  i64 pixels;
  i64 input_plane;
  Divisor output_plane;
  Divisor output_width;
  Divisor filter_height;
  Divisor filter_width;
  Divisor y_dilation;
  Divisor x_dilation;
  Divisor channel_block;

  __device__ __forceinline__ int all_outputs() const { return groups * outputs; }

  // The distances between the input's channels, and between its columns.
  __device__ __forceinline__ i64 channel_stride() const { return CHANNELS_LAST ? 1 : input_plane; }
  __device__ __forceinline__ u32 column_stride() const {
    return CHANNELS_LAST ? groups * inputs : 1;
  }

  // The distances between filters, and between the weights of one.
  __device__ __forceinline__ i64 filter_stride() const { return CHANNELS_LAST ? 1 : k; }
  __device__ __forceinline__ i64 weight_stride() const { return CHANNELS_LAST ? all_outputs() : 1; }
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
                                            const Geometry& geometry) {
  const int column = geometry.output_width.take(position);
  const int y = static_cast<int>(position) * geometry.y.stride - geometry.y.padding;
  const int x = column * geometry.x.stride - geometry.x.padding;
  const i64 corner = static_cast<i64>(y) * geometry.x.input + x;
  if constexpr (CHANNELS_LAST) {
    const i64 pixel = image * geometry.input_plane + corner;
    return {y, x, pixel * geometry.column_stride() + group * geometry.inputs};
  } else {
    const i64 channel = (static_cast<i64>(image) * geometry.groups + group) * geometry.inputs;
    return {y, x, channel * geometry.input_plane + corner};
  }
}

// A tile that overhangs the last pixel repeats it.
template <typename Index>
__device__ __forceinline__ Window window_of(Index pixel, int group, const Geometry& geometry) {
  Index image = min(pixel, static_cast<Index>(geometry.pixels - 1));
  const Index position = geometry.output_plane.take(image);
  return window_at(image, position, group, geometry);
}

// One k: its place in the filter, and its distance from a window's offset.
struct Tap {
  int row;
  int column;
  i64 offset;
};

__device__ __forceinline__ Tap tap_of(int k, const Geometry& geometry) {
  const int within = CHANNELS_LAST ? geometry.channel_block.take(k) : 0;
  const int column = geometry.filter_width.take(k);
  const int row = geometry.filter_height.take(k);
  const int channel =
      CHANNELS_LAST ? k * static_cast<int>(geometry.channel_block.value) + within : k;
  const i64 down = static_cast<i64>(row * geometry.y.dilation) * geometry.x.input;
  const i64 place = down + column * geometry.x.dilation;
  return {row, column, channel * geometry.channel_stride() + place * geometry.column_stride()};
}

// The input under `tap`, or the padding's zero.
template <typename T>
__device__ __forceinline__ float sample(const T* input, const Window& window, const Tap& tap,
                                        const Geometry& geometry) {
  const bool inside = geometry.y.holds(window.y + tap.row * geometry.y.dilation) &
                      geometry.x.holds(window.x + tap.column * geometry.x.dilation);
  return inside ? widen(input[window.offset + tap.offset]) : 0.0f;
}

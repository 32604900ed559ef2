// The copies around the products of a convolution's backward pass. maps.rs has their formulas.

#include "divisor.cuh"
#include "element.cuh"

using T = ELEMENT;

constexpr int BATCH = 4;

__device__ __forceinline__ i64 this_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ __forceinline__ i64 all_threads() { return i64(gridDim.x) * blockDim.x; }

struct Permutation {
  Divisor sizes[4];
  i64 strides[4];
  i64 start, len, count;
};

// A thread takes BATCH elements, so that it has several loads in flight.
template <typename From, typename To>
__device__ __forceinline__ void permute(const From* from, To* to, const Permutation& map) {
  for (i64 first = this_thread(); first < map.count; first += BATCH * all_threads()) {
    i64 offsets[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      i64 rest = first + b * all_threads();
      offsets[b] = rest < map.count ? map.start : map.len;
      if (rest >= map.count) continue;
#pragma unroll
      for (int axis = 3; axis > 0; --axis) {
        offsets[b] += map.sizes[axis].take(rest) * map.strides[axis];
      }
      offsets[b] += rest * map.strides[0];
    }
    double sums[BATCH] = {};
#pragma unroll 8
    for (i64 part = 0; part < map.len; part += map.count) {
      From terms[BATCH] = {};
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        if (part + offsets[b] < map.len) terms[b] = from[part + offsets[b]];
      }
#pragma unroll
      for (int b = 0; b < BATCH; ++b) sums[b] += widen(terms[b]);
    }
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      if (offsets[b] < map.len) to[first + b * all_threads()] = narrow<To>(sums[b]);
    }
  }
}

extern "C" __global__ void conv_permute(const T* from, T* to, const Permutation map) {
  permute(from, to, map);
}

extern "C" __global__ void conv_permute_to_f32(const T* from, float* to, const Permutation map) {
  permute(from, to, map);
}

extern "C" __global__ void conv_permute_from_f32(const float* from, T* to, const Permutation map) {
  permute(from, to, map);
}

// How the filter moves along one side. Every size, and the padded side, is at most 2^30.
struct Sweep {
  Divisor input, output, stride, dilation;
  int filter, padding;
};

struct Unfolding {
  Sweep y, x;
  // Of all groups, and of one.
  Divisor channels, inputs;
  // A thread of conv_im2col takes channels that lie `quarter` apart.
  Divisor quarter, pixels;
  // The distances in the images, between images, channels and positions.
  i64 image, channel, position;
  // The distances in the columns.
  i64 column_image, column_position, column_group, column_input, column_tap;
  i64 count;

  __device__ __forceinline__ i64 column_of(int channel) const {
    const int input = inputs.take(channel);
    return channel * column_group + input * column_input;
  }
};

extern "C" __global__ void conv_im2col(const T* images, T* columns, const Unfolding map) {
  const int height = map.y.input.value, width = map.x.input.value;
  for (i64 i = this_thread(); i < map.pixels.value * map.quarter.value; i += all_threads()) {
    // Neighbouring threads write neighbouring elements.
    i64 rest = i;
    const bool is_by_pixel = map.column_position == 1;
    const i64 fast = is_by_pixel ? map.pixels.take(rest) : map.quarter.take(rest);
    const int first = is_by_pixel ? rest : fast;
    i64 image = is_by_pixel ? fast : rest;
    const int across = map.x.output.take(image), down = map.y.output.take(image);
    const i64 position = down * map.x.output.value + across;

    const T* from[BATCH];
    T* to[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      const int channel = first + b * int(map.quarter.value);
      from[b] = images + image * map.image + channel * map.channel;
      to[b] = columns + image * map.column_image + position * map.column_position +
              map.column_of(channel);
    }
    const int count = map.quarter.divide(int(map.channels.value) - first - 1) + 1;
    const int top = down * int(map.y.stride.value) - map.y.padding;
    const int left = across * int(map.x.stride.value) - map.x.padding;
    i64 tap = 0;
#pragma unroll 1
    for (int r = 0; r < map.y.filter; ++r) {
#pragma unroll 1
      for (int s = 0; s < map.x.filter; ++s, tap += map.column_tap) {
        const int y = top + r * int(map.y.dilation.value), x = left + s * int(map.x.dilation.value);
        const bool is_inside = u32(y) < height && u32(x) < width;
        const i64 place = (i64(y) * width + x) * map.position;
        T values[BATCH] = {};
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
          if (b < count && is_inside) values[b] = from[b][place];
        }
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
          if (b < count) to[b][tap] = values[b];
        }
      }
    }
  }
}

// The outputs whose windows span one position of a side.
struct Windows {
  int padded, first, last;

  __device__ __forceinline__ Windows(const Sweep& side, int at) : padded(at + side.padding) {
    const int before = padded - (side.filter - 1) * int(side.dilation.value);
    first = before > 0 ? side.stride.divide(before - 1) + 1 : 0;
    last = min(side.stride.divide(padded), int(side.output.value) - 1);
  }

  // The tap of window `output` that lies on the position, or -1.
  __device__ __forceinline__ int tap(const Sweep& side, int output) const {
    int distance = padded - min(output, last) * int(side.stride.value);
    return side.dilation.take(distance) == 0 && output <= last ? distance : -1;
  }
};

extern "C" __global__ void conv_col2im(const T* columns, T* images, const Unfolding map) {
  for (i64 i = this_thread(); i < map.count; i += all_threads()) {
    i64 image = i;
    const bool is_nhwc = map.channel == 1;
    int channel = is_nhwc ? map.channels.take(image) : 0;
    const Windows across(map.x, map.x.input.take(image)), down(map.y, map.y.input.take(image));
    if (!is_nhwc) channel = map.channels.take(image);
    const T* start = columns + image * map.column_image + map.column_of(channel);
    float sum = 0.0f;
#pragma unroll 1
    for (int x = across.first; x <= across.last; x += BATCH) {
      int taps[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; ++b) taps[b] = across.tap(map.x, x + b);
#pragma unroll 2
      for (int y = down.first; y <= down.last; ++y) {
        const int r = down.tap(map.y, y);
        const T* row = start + (y * i64(map.x.output.value) + x) * map.column_position +
                       r * map.x.filter * map.column_tap;
        float terms[BATCH] = {};
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
          if ((r | taps[b]) >= 0) {
            terms[b] = widen(row[b * map.column_position + taps[b] * map.column_tap]);
          }
        }
        sum += (terms[0] + terms[1]) + (terms[2] + terms[3]);
      }
    }
    images[i] = narrow<T>(sum);
  }
}

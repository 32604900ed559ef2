// Direct convolution, for depthwise layers and other groups with too few channels to fill a tile.
//
// A thread computes a strip of STRIP_LENGTH evenly spaced positions of one image, for
// STRIP_CHANNELS channels of one group. Neighbouring threads take neighbouring positions, so loads
// coalesce and overlap in the L1 cache.
//
// With SLIDING, a strip runs down one column, in rows that lie `dilation` apart, and the filter's
// rows are taken `stride` apart. Then the next filter row needs the same inputs moved up by one, so
// they slide through registers, and each filter row costs one load. Without it, a strip is spread
// over the whole plane and loads every input, which suits planes of few rows. A strip of one
// position is for small outputs, whose time is latency: it loads a burst of taps at once.
//
// The grid's rows may cut the depth into slices, which combine.cu adds up. `affine` is then null.

#include "output.cuh"

constexpr int THREADS = 128;
constexpr int LENGTH = STRIP_LENGTH;
constexpr int CHANNELS = STRIP_CHANNELS;
// Rounding error grows with the length of a sum, so a new one starts after this much depth.
constexpr int RUN = 256;
constexpr int BURST = 8;
// Room for this many blocks leaves the registers that keep a thread's loads in flight together.
constexpr int FEWEST_BLOCKS = CHANNELS == 1 ? (SLIDING ? 9 : 5) : (LENGTH == 4 ? 3 : 4);

// The digits of a thread's index. A strip's positions lie `spacing` apart, and so that many strips
// interleave to make a band.
struct Strips {
  Divisor spacing;
  Divisor bands;
  Divisor channel_sets;
  Divisor groups;
  i64 count;
  // With SLIDING, a whole number of input channels.
  i64 slice_depth;
};

struct Strip {
  i64 image;
  int group;
  i64 position;
  i64 spacing;
  // The slice of the depth.
  int begin;
  int end;
  const float* filters[CHANNELS];

  // A strip that overhangs the plane repeats its last position.
  __device__ __forceinline__ Window window(int i, const Problem& problem) const {
    const i64 last = problem.output_plane.value - 1;
    return window_at(image, min(position + i * spacing, last), group, problem);
  }
};

struct Sums {
  float at[CHANNELS][LENGTH] = {};

  __device__ __forceinline__ void add_tap(const float (&inputs)[LENGTH], const Strip& strip,
                                          int depth) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
      const float weight = strip.filters[c][depth];
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) at[c][i] = fmaf(inputs[i], weight, at[c][i]);
    }
  }

  __device__ __forceinline__ void add(const Sums& other) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) at[c][i] += other.at[c][i];
    }
  }
};

// One column of the input. Rows wrap around as unsigned numbers, so a strip that overhangs the
// output may read any row of the image, but nothing else.
struct Column {
  const float* top;
  u32 height;
  u32 width;

  __device__ __forceinline__ float operator[](u32 row) const {
    return row < height ? top[static_cast<u64>(row) * width] : 0.0f;
  }
};

// Adds the filter column whose top is at `depth`. `y` is the first row of the first window.
__device__ __forceinline__ void slide_down(Sums& sums, const Column& column, u32 y,
                                           const Strip& strip, int depth, const Problem& problem) {
  const Axis& axis = problem.y;
  const u32 step = static_cast<u32>(axis.stride) * axis.dilation;
#pragma unroll 1
  for (int phase = 0; phase < min(axis.stride, axis.filter); ++phase) {
    float inputs[LENGTH];
    u32 row = y + phase * axis.dilation;
#pragma unroll
    for (int i = 1; i < LENGTH; ++i, row += step) inputs[i] = column[row];
#pragma unroll 1
    for (int tap = phase; tap < axis.filter; tap += axis.stride, row += step) {
#pragma unroll
      for (int i = 1; i < LENGTH; ++i) inputs[i - 1] = inputs[i];
      inputs[LENGTH - 1] = column[row];
      sums.add_tap(inputs, strip, depth + tap * problem.x.filter);
    }
  }
}

__device__ __forceinline__ Sums sliding_sums(const float* input, const Strip& strip,
                                             const Problem& problem) {
  const Window window = strip.window(0, problem);
  const float* top = input + window.offset - static_cast<i64>(window.y) * problem.x.input;
  top += tap_of(strip.begin, problem).offset;
  Sums totals;
  // The first depth of the current input channel, and the column within its filter.
  int depth = strip.begin, across = 0;
#pragma unroll 1
  while (depth < strip.end) {
    Sums sums;
#pragma unroll 1
    for (int run = 0; run < RUN && depth < strip.end; run += problem.y.filter) {
      const int x = across * problem.x.dilation;
      const u32 height = problem.x.holds(window.x + x) ? problem.y.input : 0;
      const Column column{top + x, height, static_cast<u32>(problem.x.input)};
      slide_down(sums, column, window.y, strip, depth + across, problem);
      if (++across == problem.x.filter) {
        across = 0;
        depth += problem.y.filter * problem.x.filter;
        top += problem.input_plane;
      }
    }
    totals.add(sums);
  }
  return totals;
}

__device__ __forceinline__ Sums spread_sums(const float* input, const Strip& strip,
                                            const Problem& problem) {
  Window windows[LENGTH];
#pragma unroll
  for (int i = 0; i < LENGTH; ++i) windows[i] = strip.window(i, problem);
  Sums totals;
#pragma unroll 1
  for (int first = strip.begin; first < strip.end; first += RUN) {
    Sums sums;
    const int end = min(first + RUN, strip.end);
    // Each turn finishes a row of the filter.
#pragma unroll 1
    for (int depth = first; depth < end;) {
      Tap tap = tap_of(depth, problem);
      const int row_end = min(depth - tap.column + problem.x.filter, end);
#pragma unroll 2
      for (; depth < row_end; ++depth, ++tap.column, tap.offset += problem.x.dilation) {
        float inputs[LENGTH];
#pragma unroll
        for (int i = 0; i < LENGTH; ++i) inputs[i] = sample(input, windows[i], tap, problem);
        sums.add_tap(inputs, strip, depth);
      }
    }
    totals.add(sums);
  }
  return totals;
}

__device__ __forceinline__ Sums burst_sums(const float* input, const Strip& strip,
                                           const Problem& problem) {
  const Window window = strip.window(0, problem);
  Sums totals;
#pragma unroll 1
  for (int first = strip.begin; first < strip.end; first += RUN) {
    Sums sums;
    const int end = min(first + RUN, strip.end);
#pragma unroll 1
    for (int depth = first; depth < end; depth += BURST) {
      float inputs[BURST], weights[BURST][CHANNELS];
#pragma unroll
      for (int i = 0; i < BURST; ++i) {
        // A burst that overhangs the depth reads the last tap again, and drops it.
        const int at = min(depth + i, end - 1);
        inputs[i] = sample(input, window, tap_of(at, problem), problem);
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) weights[i][c] = strip.filters[c][at];
      }
#pragma unroll
      for (int i = 0; i < BURST; ++i) {
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
          if (depth + i < end) sums.at[c][0] = fmaf(inputs[i], weights[i][c], sums.at[c][0]);
        }
      }
    }
    totals.add(sums);
  }
  return totals;
}

extern "C" __global__ void __launch_bounds__(THREADS, FEWEST_BLOCKS)
    conv_direct(const float* input, const float* filters, const float2* affine,
                const float* residual, float* values, u32 relu, const Problem problem,
                const Strips strips) {
  wait_for_previous_kernel();
  allow_next_kernel();
  i64 index = static_cast<i64>(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= strips.count) return;
  Strip strip;
  strip.spacing = strips.spacing.value;
  strip.position = strips.spacing.take(index);
  strip.position += strips.bands.take(index) * LENGTH * strip.spacing;
  const int first_channel = static_cast<int>(strips.channel_sets.take(index)) * CHANNELS;
  const int channels = min(problem.outputs - first_channel, CHANNELS);
  const i64 first_plane = index * problem.outputs + first_channel;
  strip.group = strips.groups.take(index);
  strip.image = index;
  const int slice_depth = strips.slice_depth;
  strip.begin = blockIdx.y * slice_depth;
  strip.end = strip.begin + min(problem.depth - strip.begin, slice_depth);
  const int first_filter = strip.group * problem.outputs + first_channel;
  float2 lines[CHANNELS];
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    const int filter = first_filter + min(c, channels - 1);
    strip.filters[c] = filters + static_cast<i64>(filter) * problem.depth;
    lines[c] = affine ? affine[filter] : make_float2(1.0f, 0.0f);
  }

  const Sums sums = SLIDING       ? sliding_sums(input, strip, problem)
                    : LENGTH == 1 ? burst_sums(input, strip, problem)
                                  : spread_sums(input, strip, problem);

  values += blockIdx.y * problem.pixels * problem.groups * problem.outputs;
  const Output output{values, residual, relu != 0};
  const i64 plane = problem.output_plane.value;
  const int length = strips.spacing.divide(plane - strip.position + strip.spacing - 1);
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    if (c >= channels) break;
    const i64 offset = (first_plane + c) * plane + strip.position;
    float added[LENGTH] = {};
    if (residual) {
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) {
        if (i < length) added[i] = residual[offset + i * strip.spacing];
      }
    }
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) {
      const float value = output.finish(sums.at[c][i], lines[c], added[i]);
      if (i < length) values[offset + i * strip.spacing] = value;
    }
  }
}

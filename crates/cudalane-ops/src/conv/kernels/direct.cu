// Direct convolution, for depthwise layers and other groups with too few channels to fill a tile.
//
// A thread computes a strip of STRIP_LENGTH evenly spaced positions of one image, for
// STRIP_CHANNELS channels of one group. Neighbouring threads take neighbouring positions in NCHW
// and neighbouring channels in NHWC, so loads coalesce and overlap in the L1 cache.
//
// With SLIDING, a strip runs down one column, in rows that lie `dilation` apart, and the filter's
// rows are taken `stride` apart. Then the next filter row needs the same inputs moved up by one, so
// they slide through registers, and each filter row costs one load. Without it, a strip is spread
// over the whole plane and loads every input, which suits planes of few rows. A strip of one
// position is for small outputs, whose time is latency: it loads a burst of taps at once.
//
// In NHWC with many input channels for few outputs, STRIP_LANES neighbouring threads share a
// sliding strip instead. They take its input channels in turn, and add up their sums at the end.
//
// The grid's rows are the splits of split-K, which reduce.cu adds up.

#include "epilogue.cuh"
#include "geometry.cuh"

constexpr int THREADS = 128;
constexpr int LENGTH = STRIP_LENGTH;
constexpr int CHANNELS = STRIP_CHANNELS;
// Rounding error grows with the length of a sum, so a new one starts after this many taps.
constexpr int RUN = 256;
constexpr int BURST = 8;
// The filter rows that a sliding strip loads at once.
constexpr int SLIDE = CHANNELS == 1 ? 3 : 1;
constexpr int LANES = STRIP_LANES;
// Room for this many blocks leaves the registers that keep a thread's loads in flight together.
constexpr int FEWEST_BLOCKS = CHANNELS == 1 ? (SLIDING ? 8 : 5) : (LENGTH == 4 ? 3 : 4);
static_assert(SLIDING || LENGTH == 1 || !CHANNELS_LAST, "a spread strip takes k in NCHW order");
static_assert(LANES == 1 || (LANES == WARP && SLIDING), "only a warp shares a sliding strip");

// The digits of a strip's index. A strip's positions lie `spacing` apart, and so that many strips
// interleave to make a band. In NHWC, `inner_sets` sets of channels come before all of that.
struct Strips {
  Divisor inner_sets;
  Divisor spacing;
  Divisor bands;
  Divisor channel_sets;
  Divisor groups;
  i64 count;
  // With SLIDING, a whole number of input channels.
  i64 k_per_split;
};

struct Strip {
  i64 image;
  int group;
  i64 position;
  i64 spacing;
  // The split of k.
  int begin;
  int end;
  const float* filters[CHANNELS];

  // A strip that overhangs the plane repeats its last position.
  __device__ __forceinline__ Window window(int i, const Geometry& geometry) const {
    const i64 last = geometry.output_plane.value - 1;
    return window_at(image, min(position + i * spacing, last), group, geometry);
  }

  __device__ __forceinline__ void load_weights(float (&weights)[CHANNELS], int k,
                                               const Geometry& geometry) const {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) weights[c] = filters[c][k * geometry.weight_stride()];
  }
};

struct Sums {
  float at[CHANNELS][LENGTH] = {};

  // `inputs` has one for each position.
  __device__ __forceinline__ void add_tap(const float* inputs, const float (&weights)[CHANNELS]) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) at[c][i] = fmaf(inputs[i], weights[c], at[c][i]);
    }
  }

  __device__ __forceinline__ void add(const Sums& other) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) at[c][i] += other.at[c][i];
    }
  }

  __device__ __forceinline__ void add_lanes() {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) at[c][i] = warp_sum(at[c][i]);
    }
  }
};

// A place in one column of the input. `height` is zero if the column lies in the padding. The host
// keeps the rows of a strip that overhangs the output below 2^31.
struct Cursor {
  const Element* at;
  u32 row;
  u32 height;

  // Reads the input or the padding's zero, and moves down. From plain C++ the compiler would work
  // out each address afresh.
  __device__ __forceinline__ float next(u32 rows, u64 row_stride) {
    u32 bits = 0;
    asm volatile(
        "{\n"
        ".reg .pred inside;\n"
        "setp.lt.u32 inside, %2, %3;\n"
        "@inside ld.global.b%5 %0, [%1];\n"
        "add.u64 %1, %1, %4;\n"
        "}"
        : "+r"(bits), "+l"(at)
        : "r"(row), "r"(height), "l"(rows * row_stride * sizeof(Element)),
          "n"(8 * int(sizeof(Element))));
    row += rows;
    return widen(reinterpret_cast<const Element&>(bits));
  }
};

// Adds the filter column whose top is at `k`, and lies on `top` in the strip's first window.
__device__ __forceinline__ void slide_down(Sums& sums, Cursor top, const Strip& strip, int k,
                                           const Geometry& geometry) {
  const u64 row_stride = u64{geometry.column_stride()} * static_cast<u32>(geometry.x.input);
  const Axis& axis = geometry.y;
  const int k_per_row = geometry.x.filter * (CHANNELS_LAST ? geometry.channel_block.value : 1);
  const u32 step = static_cast<u32>(axis.stride) * axis.dilation;
#pragma unroll 1
  for (int phase = 0; phase < min(axis.stride, axis.filter); ++phase) {
    float inputs[LENGTH - 1 + SLIDE];
    Cursor cursor = top;
    top.row += axis.dilation;
    top.at += axis.dilation * row_stride;
#pragma unroll
    for (int i = 0; i < LENGTH - 1; ++i) inputs[i] = cursor.next(step, row_stride);
    const u32 filter = axis.filter;
#pragma unroll 1
    for (u32 tap = phase;;) {
      float weights[SLIDE][CHANNELS];
      bool exists[SLIDE];
#pragma unroll
      for (int j = 0; j < SLIDE; ++j, tap += axis.stride) {
        exists[j] = j == 0 || tap < filter;
        inputs[LENGTH - 1 + j] = cursor.next(step, row_stride);
        strip.load_weights(weights[j], k + min(tap, filter - 1) * k_per_row, geometry);
      }
#pragma unroll
      for (int j = 0; j < SLIDE; ++j) {
        if (exists[j]) sums.add_tap(inputs + j, weights[j]);
      }
      if (tap >= filter) break;
#pragma unroll
      for (int i = 0; i < LENGTH - 1; ++i) inputs[i] = inputs[i + SLIDE];
    }
  }
}

// The k of a column's top tap.
__device__ __forceinline__ int k_of(int channel, int column, const Geometry& geometry) {
  const int block = CHANNELS_LAST ? geometry.channel_block.value : 1;
  const int within = CHANNELS_LAST ? geometry.channel_block.take(channel) : 0;
  return (channel * (geometry.y.filter * geometry.x.filter) + column) * block + within;
}

__device__ __forceinline__ Sums sliding_sums(const Element* input, const Strip& strip,
                                             const Geometry& geometry) {
  const auto channel_at = [&](int k) {
    return geometry.filter_height.divide(geometry.filter_width.divide(k));
  };
  const int end = channel_at(strip.end);
  int channel = channel_at(strip.begin) + threadIdx.x % LANES, across = 0;
  const Window window = strip.window(0, geometry);
  const Element* corner = input + window.offset + channel * geometry.channel_stride();
  Sums totals;
#pragma unroll 1
  while (channel < end) {
    Sums sums;
#pragma unroll 1
    for (int run = 0; run < RUN && channel < end; run += geometry.y.filter) {
      const int x = across * geometry.x.dilation;
      const u32 height = geometry.x.holds(window.x + x) ? geometry.y.input : 0;
      const Cursor top{corner + i64{x} * geometry.column_stride(), static_cast<u32>(window.y),
                       height};
      slide_down(sums, top, strip, k_of(channel, across, geometry), geometry);
      if (++across == geometry.x.filter) {
        across = 0;
        channel += LANES;
        corner += LANES * geometry.channel_stride();
      }
    }
    totals.add(sums);
  }
  return totals;
}

__device__ __forceinline__ Sums spread_sums(const Element* input, const Strip& strip,
                                            const Geometry& geometry) {
  Window windows[LENGTH];
#pragma unroll
  for (int i = 0; i < LENGTH; ++i) windows[i] = strip.window(i, geometry);
  Sums totals;
#pragma unroll 1
  for (int first = strip.begin; first < strip.end; first += RUN) {
    Sums sums;
    const int end = min(first + RUN, strip.end);
    // Each turn finishes a row of the filter.
#pragma unroll 1
    for (int k = first; k < end;) {
      Tap tap = tap_of(k, geometry);
      const int row_end = min(k - tap.column + geometry.x.filter, end);
#pragma unroll 2
      for (; k < row_end; ++k, ++tap.column, tap.offset += geometry.x.dilation) {
        float inputs[LENGTH], weights[CHANNELS];
#pragma unroll
        for (int i = 0; i < LENGTH; ++i) inputs[i] = sample(input, windows[i], tap, geometry);
        strip.load_weights(weights, k, geometry);
        sums.add_tap(inputs, weights);
      }
    }
    totals.add(sums);
  }
  return totals;
}

__device__ __forceinline__ Sums burst_sums(const Element* input, const Strip& strip,
                                           const Geometry& geometry) {
  const Window window = strip.window(0, geometry);
  Sums totals;
#pragma unroll 1
  for (int first = strip.begin; first < strip.end; first += RUN) {
    Sums sums;
    const int end = min(first + RUN, strip.end);
#pragma unroll 1
    for (int k = first; k < end; k += BURST) {
      float inputs[BURST], weights[BURST][CHANNELS];
#pragma unroll
      for (int i = 0; i < BURST; ++i) {
        // A burst that overhangs the split reads the last tap again, and drops it.
        const int at = min(k + i, end - 1);
        inputs[i] = sample(input, window, tap_of(at, geometry), geometry);
        strip.load_weights(weights[i], at, geometry);
      }
#pragma unroll
      for (int i = 0; i < BURST; ++i) {
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
          if (k + i < end) sums.at[c][0] = fmaf(inputs[i], weights[i][c], sums.at[c][0]);
        }
      }
    }
    totals.add(sums);
  }
  return totals;
}

// Finishes and stores the sums of the strip's first `channels` channels.
template <typename T>
__device__ __forceinline__ void write(const Sums& sums, const Epilogue<T>& epilogue,
                                      const float2 (&affines)[CHANNELS], int first_filter,
                                      int channels, const Strip& strip, const Strips& strips,
                                      const Geometry& geometry) {
  const i64 plane = geometry.output_plane.value;
  const i64 channel_stride = CHANNELS_LAST ? 1 : plane;
  const i64 pixel_stride = CHANNELS_LAST ? geometry.all_outputs() : 1;
  const i64 origin = strip.image * geometry.all_outputs() * plane + strip.position * pixel_stride;
  const i64 step = strip.spacing * pixel_stride;
  const int length = strips.spacing.divide(plane - strip.position + strip.spacing - 1);
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    if (c >= channels) break;
    const i64 offset = origin + (first_filter + c) * channel_stride;
    T added[LENGTH] = {};
    if (epilogue.residual) {
      const T* from = epilogue.residual + offset;
#pragma unroll
      for (int i = 0; i < LENGTH; ++i, from += step) {
        if (i < length) added[i] = *from;
      }
    }
    T* to = epilogue.output + offset;
#pragma unroll
    for (int i = 0; i < LENGTH; ++i, to += step) {
      const T value = epilogue.finish(sums.at[c][i], affines[c], added[i]);
      if (i < length) *to = value;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, FEWEST_BLOCKS)
    conv_direct(const Element* input, const float* filters, const float2* affine,
                const Element* residual, Element* output, u32 relu, const Geometry geometry,
                const Strips strips) {
  wait_for_previous_kernel();
  allow_next_kernel();
  i64 index = static_cast<i64>(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  if (index >= strips.count) return;
  Strip strip;
  strip.spacing = strips.spacing.value;
  const i64 inner = CHANNELS_LAST ? strips.inner_sets.take(index) : 0;
  strip.position = strips.spacing.take(index);
  strip.position += strips.bands.take(index) * LENGTH * strip.spacing;
  if (CHANNELS_LAST) index = index * strips.inner_sets.value + inner;
  const int first_channel = static_cast<int>(strips.channel_sets.take(index)) * CHANNELS;
  const int channels = min(geometry.outputs - first_channel, CHANNELS);
  strip.group = strips.groups.take(index);
  strip.image = index;
  const int k_per_split = strips.k_per_split;
  strip.begin = blockIdx.y * k_per_split;
  strip.end = strip.begin + min(geometry.k - strip.begin, k_per_split);
  const int first_filter = strip.group * geometry.outputs + first_channel;
  float2 affines[CHANNELS];
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    const int filter = first_filter + min(c, channels - 1);
    strip.filters[c] = filters + filter * geometry.filter_stride();
    affines[c] = affine_of(affine, filter);
  }

  Sums sums = SLIDING       ? sliding_sums(input, strip, geometry)
              : LENGTH == 1 ? burst_sums(input, strip, geometry)
                            : spread_sums(input, strip, geometry);
  if constexpr (LANES > 1) {
    sums.add_lanes();
    if (threadIdx.x % LANES > 0) return;
  }

  const i64 split = blockIdx.y * geometry.pixels * geometry.all_outputs();
  if (stores_elements(affine)) {
    const Epilogue<Element> epilogue{output + split, residual, relu != 0};
    write(sums, epilogue, affines, first_filter, channels, strip, strips, geometry);
  } else {
    write(sums, partial_sums(output, split), affines, first_filter, channels, strip, strips,
          geometry);
  }
}

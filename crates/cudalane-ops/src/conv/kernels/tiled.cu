// Portable convolution in f32 multiply-adds, as an implicit GEMM.
//
// A block computes TILE_PIXELS x TILE_CHANNELS, and each thread two quads of pixels for
// THREAD_CHANNELS channels. Inputs and filters pass through registers into two shared buffers, a
// k-block at a time, so that the next one's loads are in flight while this one is multiplied.
// Rounding error grows with the length of a sum, so each RUN of k starts a new one.
//
// With split-K, each split writes an array of plain sums, and reduce.cu adds them up.

#include "staged.cuh"
#include "tiling.cuh"

constexpr int THREADS = 256;
constexpr int TILE_PIXELS = 128;
constexpr int QUAD = 4;
constexpr int THREAD_QUADS = 2;
constexpr int THREADS_ACROSS = TILE_PIXELS / (THREAD_QUADS * QUAD);
constexpr int THREAD_CHANNELS = TILE_CHANNELS * THREADS_ACROSS / THREADS;
constexpr int K_BLOCK = 16;
constexpr i64 INPUT_BYTES = sizeof(Element);
constexpr int RUN = THREADS;
// How many inputs and weights a thread moves in a k-block.
constexpr int INPUTS = K_BLOCK * TILE_PIXELS / THREADS;
constexpr int WEIGHTS = K_BLOCK * TILE_CHANNELS / THREADS;

using Done = Staged<TILE_PIXELS, TILE_CHANNELS, THREADS>;

// A window's corner, or a tap's distance from it: in rows, in columns, and in bytes of the input.
struct alignas(16) Place {
  u32 y;
  u32 x;
  i64 bytes;

  __device__ static Place of(const Window& window) {
    return {static_cast<u32>(window.y), static_cast<u32>(window.x), window.offset * INPUT_BYTES};
  }

  // A tap that does not exist lies below every image.
  __device__ static Place of(const Tap& tap, bool exists, const Geometry& geometry) {
    const u32 down = tap.row * geometry.y.dilation, across = tap.column * geometry.x.dilation;
    return {exists ? down : 1u << 31, across, tap.offset * INPUT_BYTES};
  }
};

// The extra columns spread the transposing stores over the banks.
struct Buffer {
  Floats<QUAD> inputs[K_BLOCK][TILE_PIXELS / QUAD + CHANNELS_LAST];
  Floats<THREAD_CHANNELS> weights[K_BLOCK][TILE_CHANNELS / THREAD_CHANNELS + !CHANNELS_LAST];
};

union Memory {
  struct {
    Buffer buffers[2];
    Place taps[RUN];
    Place windows[TILE_PIXELS];
  } run;
  Floats<QUAD> sums[TILE_CHANNELS][Done::PITCH / QUAD];
};

using Sums = Floats<QUAD>[THREAD_CHANNELS][THREAD_QUADS];

// Moves one k-block from global memory, through registers, to shared memory. Neighbouring threads
// read neighbouring elements. So in NCHW a thread keeps to one pixel of the input and one k of the
// filters, and in NHWC to one k of the input and one filter.
struct Loader {
  const Element* input;
  const float* filters;
  Place own_window;
  const Place* windows;
  int channels;
  Element inputs[INPUTS];
  float weights[WEIGHTS];

  __device__ static int input_pixel(int i) {
    return CHANNELS_LAST ? threadIdx.x / K_BLOCK * INPUTS + i : threadIdx.x % TILE_PIXELS;
  }
  __device__ static int input_k(int i) {
    return CHANNELS_LAST ? threadIdx.x % K_BLOCK : threadIdx.x / TILE_PIXELS * INPUTS + i;
  }

  // How far apart a thread's weights lie.
  static constexpr int CHANNEL_GAP = CHANNELS_LAST ? 0 : THREADS / K_BLOCK;
  static constexpr int K_GAP = CHANNELS_LAST ? THREADS / TILE_CHANNELS : 0;

  __device__ static int weight_channel(int i) {
    return (CHANNELS_LAST ? threadIdx.x % TILE_CHANNELS : threadIdx.x / K_BLOCK) + i * CHANNEL_GAP;
  }
  __device__ static int weight_k(int i) {
    return (CHANNELS_LAST ? threadIdx.x / TILE_CHANNELS : threadIdx.x % K_BLOCK) + i * K_GAP;
  }

  // Follow with a block barrier.
  __device__ Loader(const Element* input, const float* all_filters, Place* windows,
                    const Tile& tile, const Geometry& geometry)
      : input(input), windows(windows), channels(tile.channels) {
    own_window = Place::of(
        window_of<i64>(tile.first_pixel + threadIdx.x % TILE_PIXELS, tile.group, geometry));
    if (CHANNELS_LAST && threadIdx.x < TILE_PIXELS) windows[threadIdx.x] = own_window;
    filters = all_filters + (tile.first_filter + weight_channel(0)) * geometry.filter_stride() +
              (tile.first_k + weight_k(0)) * geometry.weight_stride();
  }

  // Reads the next k-block, which has these `taps`, with weights of zero from `left` on.
  __device__ __forceinline__ void load(const Place* taps, int left, const Geometry& geometry) {
#pragma unroll
    for (int i = 0; i < INPUTS; ++i) {
      const Place tap = taps[input_k(i)];
      const Place window = CHANNELS_LAST ? windows[input_pixel(i)] : own_window;
      const bool inside = geometry.y.holds(window.y + tap.y) & geometry.x.holds(window.x + tap.x);
      const u8* from = reinterpret_cast<const u8*>(input) + window.bytes + tap.bytes;
      inputs[i] = inside ? *reinterpret_cast<const Element*>(from) : Element{};
    }
    const i64 gap = CHANNEL_GAP * geometry.filter_stride() + K_GAP * geometry.weight_stride();
#pragma unroll
    for (int i = 0; i < WEIGHTS; ++i) {
      weights[i] = weight_channel(i) < channels && weight_k(i) < left ? filters[i * gap] : 0.0f;
    }
    filters += K_BLOCK * geometry.weight_stride();
  }

  __device__ __forceinline__ void store(Buffer& buffer) const {
#pragma unroll
    for (int i = 0; i < INPUTS; ++i) {
      const u32 pixel = input_pixel(0), ahead = CHANNELS_LAST ? i : 0;
      buffer.inputs[input_k(i)][pixel / QUAD + ahead / QUAD].at[pixel % QUAD + ahead % QUAD] =
          widen(inputs[i]);
    }
#pragma unroll
    for (int i = 0; i < WEIGHTS; ++i) {
      const u32 channel = weight_channel(i);
      auto& row = buffer.weights[weight_k(i)];
      row[channel / THREAD_CHANNELS].at[channel % THREAD_CHANNELS] = weights[i];
    }
  }
};

__device__ __forceinline__ int thread_quad(int q) {
  return threadIdx.x % THREADS_ACROSS + q * THREADS_ACROSS;
}

__device__ __forceinline__ void multiply(Sums& sums, const Buffer& buffer) {
#pragma unroll
  for (int k = 0; k < K_BLOCK; ++k) {
    const Floats<THREAD_CHANNELS> weights = buffer.weights[k][threadIdx.x / THREADS_ACROSS];
#pragma unroll
    for (int q = 0; q < THREAD_QUADS; ++q) {
      const Floats<QUAD> inputs = buffer.inputs[k][thread_quad(q)];
#pragma unroll
      for (int c = 0; c < THREAD_CHANNELS; ++c) {
#pragma unroll
        for (int p = 0; p < QUAD; ++p) {
          sums[c][q].at[p] = fmaf(inputs.at[p], weights.at[c], sums[c][q].at[p]);
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    conv_tiled(const Element* input, const float* filters, const float2* affine,
               const Element* residual, Element* output, u32 relu, const Geometry geometry,
               const Tiling tiling) {
  __shared__ Memory memory;
  const Tile tile = this_tile<TILE_PIXELS, TILE_CHANNELS>(geometry, tiling);
  Loader loader(input, filters, memory.run.windows, tile, geometry);
  wait_for_previous_kernel();
  allow_next_kernel();
  __shared__ float2 affines[TILE_CHANNELS];
  if (threadIdx.x < tile.channels) {
    affines[threadIdx.x] = affine_of(affine, tile.first_filter + threadIdx.x);
  }

  Sums totals = {};
#pragma unroll 1
  for (int done = 0; done < tile.k; done += RUN) {
    const int length = min(tile.k - done, RUN);
    const Tap tap = tap_of(tile.first_k + done + threadIdx.x, geometry);
    memory.run.taps[threadIdx.x] = Place::of(tap, threadIdx.x < length, geometry);
    __syncthreads();
    Sums sums = {};
#pragma unroll 1
    for (int next = 0; next < length + K_BLOCK; next += K_BLOCK) {
      const int side = next / K_BLOCK % 2;
      if (next < length) loader.load(memory.run.taps + next, length - next, geometry);
      if (next > 0) multiply(sums, memory.run.buffers[side ^ 1]);
      if (next < length) loader.store(memory.run.buffers[side]);
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < THREAD_CHANNELS * THREAD_QUADS; ++i) {
      const int c = i / THREAD_QUADS, q = i % THREAD_QUADS;
#pragma unroll
      for (int p = 0; p < QUAD; ++p) totals[c][q].at[p] += sums[c][q].at[p];
    }
  }

#pragma unroll
  for (int i = 0; i < THREAD_CHANNELS * THREAD_QUADS; ++i) {
    const int c = i / THREAD_QUADS, q = i % THREAD_QUADS;
    memory.sums[threadIdx.x / THREADS_ACROSS * THREAD_CHANNELS + c][thread_quad(q)] = totals[c][q];
  }
  __syncthreads();
  const i64 split = tile.split * geometry.pixels * geometry.all_outputs();
  const Done staged{memory.sums[0][0].at, affines, tile.first_pixel, tile.first_filter};
  if (stores_elements(affine)) {
    staged.write(0, tile.channels, Epilogue<Element>{output + split, residual, relu != 0},
                 geometry);
  } else {
    staged.write(0, tile.channels, partial_sums(output, split), geometry);
  }
}

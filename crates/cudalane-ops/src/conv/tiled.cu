// Portable convolution in f32 multiply-adds, as an implicit matrix product.
//
// A block computes TILE_PIXELS x TILE_CHANNELS, and each thread two quads of pixels for
// THREAD_CHANNELS channels. Inputs and filters pass through registers into two shared buffers, STEP
// of the depth at a time, so that the next step's loads are in flight while this step multiplies.
// Rounding error grows with the length of a sum, so each RUN of the depth starts a new one.
//
// With few tiles, the depth is cut into slices. Each slice then writes an array of plain sums, and
// conv_combine adds them up.

#include "output.cuh"

constexpr int THREADS = 256;
constexpr int TILE_PIXELS = 128;
constexpr int QUAD = 4;
constexpr int THREAD_QUADS = 2;
constexpr int THREADS_ACROSS = TILE_PIXELS / (THREAD_QUADS * QUAD);
constexpr int THREAD_CHANNELS = TILE_CHANNELS * THREADS_ACROSS / THREADS;
constexpr int STEP = 16;
constexpr int RUN = THREADS;
// How many inputs and weights a thread moves in a step.
constexpr int INPUTS = STEP * TILE_PIXELS / THREADS;
constexpr int WEIGHTS = STEP * TILE_CHANNELS / THREADS;

struct Buffer {
  Floats<QUAD> inputs[STEP][TILE_PIXELS / QUAD];
  // The extra column spreads the transposing stores over the banks.
  Floats<THREAD_CHANNELS> weights[STEP][TILE_CHANNELS / THREAD_CHANNELS + 1];
};

union Memory {
  struct {
    Buffer buffers[2];
    Tap taps[RUN];
  } run;
  Floats<QUAD> sums[TILE_CHANNELS][TILE_PIXELS / QUAD];
};

using Sums = Floats<QUAD>[THREAD_CHANNELS][THREAD_QUADS];

// Moves one step from global memory, through registers, to shared memory. A thread keeps to one
// pixel of the input and to one depth of the filters.
struct Loader {
  const float* input;
  const float* filters;
  Window window;
  int channels_left;
  float inputs[INPUTS];
  float weights[WEIGHTS];

  __device__ static int input_depth(int i) { return threadIdx.x / TILE_PIXELS * INPUTS + i; }
  __device__ static int channel(int i) { return threadIdx.x / STEP + i * (THREADS / STEP); }

  __device__ Loader(const float* input, const float* all_filters, const Tile& tile,
                    const Problem& problem)
      : input(input), channels_left(tile.channels - channel(0)) {
    window = window_of<i64>(tile.first_pixel + threadIdx.x % TILE_PIXELS, tile.group, problem);
    const i64 filter = tile.first_filter + channel(0);
    filters = all_filters + filter * problem.depth + tile.first_depth + threadIdx.x % STEP;
  }

  // Reads the next step, which has these `taps`, with zeros from depth `left` on.
  __device__ __forceinline__ void load(const Tap* taps, int left, const Problem& problem) {
#pragma unroll
    for (int i = 0; i < INPUTS; ++i) {
      const Tap tap = taps[input_depth(i)];
      inputs[i] = sample(input, window, tap, problem);
    }
#pragma unroll
    for (int i = 0; i < WEIGHTS; ++i) {
      const int below = i * (THREADS / STEP);
      const bool inside = below < channels_left && static_cast<int>(threadIdx.x % STEP) < left;
      weights[i] = inside ? filters[static_cast<i64>(below) * problem.depth] : 0.0f;
    }
    filters += STEP;
  }

  __device__ __forceinline__ void store(Buffer& buffer, int left) const {
    const int pixel = threadIdx.x % TILE_PIXELS;
#pragma unroll
    for (int i = 0; i < INPUTS; ++i) {
      buffer.inputs[input_depth(i)][pixel / QUAD].at[pixel % QUAD] =
          input_depth(i) < left ? inputs[i] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < WEIGHTS; ++i) {
      auto& row = buffer.weights[threadIdx.x % STEP];
      row[channel(i) / THREAD_CHANNELS].at[channel(i) % THREAD_CHANNELS] = weights[i];
    }
  }
};

__device__ __forceinline__ int thread_quad(int q) {
  return threadIdx.x % THREADS_ACROSS + q * THREADS_ACROSS;
}

__device__ __forceinline__ void multiply(Sums& sums, const Buffer& buffer) {
#pragma unroll
  for (int k = 0; k < STEP; ++k) {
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

// `affine` is null for slices.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    conv_tiled(const float* input, const float* filters, const float2* affine,
               const float* residual, float* output, u32 relu, const Problem problem,
               const Tiling tiling) {
  __shared__ Memory memory;
  const Tile tile = this_tile<TILE_PIXELS, TILE_CHANNELS>(problem, tiling);
  Loader loader(input, filters, tile, problem);
  wait_for_previous_kernel();
  allow_next_kernel();
  __shared__ float2 lines[TILE_CHANNELS];
  if (threadIdx.x < tile.channels) {
    lines[threadIdx.x] = affine ? affine[tile.first_filter + threadIdx.x] : make_float2(1.0f, 0.0f);
  }

  Sums totals = {};
#pragma unroll 1
  for (int done = 0; done < tile.depth; done += RUN) {
    const int length = min(tile.depth - done, RUN);
    // A step that overhangs the depth reads the last tap again, and drops it.
    const int depth = tile.first_depth + done + min(static_cast<int>(threadIdx.x), length - 1);
    memory.run.taps[threadIdx.x] = tap_of(depth, problem);
    __syncthreads();
    Sums sums = {};
#pragma unroll 1
    for (int next = 0; next < length + STEP; next += STEP) {
      const int side = next / STEP % 2;
      if (next < length) loader.load(memory.run.taps + next, length - next, problem);
      if (next > 0) multiply(sums, memory.run.buffers[side ^ 1]);
      if (next < length) loader.store(memory.run.buffers[side], length - next);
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
  float* slice = output + tile.slice * problem.pixels * problem.groups * problem.outputs;
  const Staged<TILE_PIXELS, TILE_PIXELS, THREADS> staged{memory.sums[0][0].at, lines,
                                                         tile.first_pixel, tile.first_filter};
  staged.write(0, tile.channels, {slice, residual, relu != 0}, problem);
}

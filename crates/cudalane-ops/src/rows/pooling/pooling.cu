// Max and average pooling of [images, height, width, channels]. NCHW has one channel an image.
//
// blockDim.x lanes of a warp share one chunk of the output. Each takes squares of SIDE x SIDE taps
// of its window, so that a small window is one batch of loads by one thread.

#include "chunk.cuh"
#include "divisor.cuh"
#include "summary.cuh"
#include "team.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;

constexpr int SIDE = 3;

struct Axis {
  u32 input, output, window, stride, padding;

  // The part of window `index` that lies within the input, as its start and its length.
  __device__ __forceinline__ uint2 clip(u32 index) const {
    const u32 start = max(index * stride, padding) - padding;
    return make_uint2(start, min(index * stride + window - padding, input) - start);
  }
};

// Channels and outputs are in chunks.
struct Problem {
  u64 outputs;
  // Of the output.
  Divisor channels, columns, lines;
  Axis y, x;
  // How many of a window's lanes lie side by side. It is a power of two.
  u32 across;
  u32 counts_padding;
};

struct Maximum {
  float value;

  static __device__ __forceinline__ Maximum none() { return {-infinity()}; }

  __device__ __forceinline__ Maximum with(Maximum other) const {
    return {larger(value, other.value)};
  }
};

extern "C" __global__ void __launch_bounds__(256)
    pool(const Piece* input, Piece* out, const Problem problem) {
  allow_next_kernel();
  const Team team{};
  const u64 item = min(team.row, problem.outputs - 1);
  const u64 channels = problem.channels.value, pitch = problem.x.input * channels;
  i64 image = item;
  const u64 channel = problem.channels.take(image);
  const uint2 xs = problem.x.clip(problem.columns.take(image));
  const uint2 ys = problem.y.clip(problem.lines.take(image));
  input += (image * problem.y.input + ys.x) * pitch + xs.x * channels + channel;
  const u32 shift = __ffs(problem.across) - 1;

  wait_for_previous_kernel();
  SUMMARY summaries[WIDTH];
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) summaries[i] = SUMMARY::none();
#pragma unroll 1
  for (u32 y = (team.rank >> shift) * SIDE; y < ys.y; y += (team.size >> shift) * SIDE) {
#pragma unroll 1
    for (u32 x = (team.rank & (problem.across - 1)) * SIDE; x < xs.y; x += problem.across * SIDE) {
      const Piece* corner = input + y * pitch + x * channels;
      Piece taps[SIDE * SIDE];
#pragma unroll
      for (int tap = 0; tap < SIDE * SIDE; ++tap) {
        const int down = tap / SIDE, along = tap % SIDE;
        taps[tap] = Piece::filled(SUMMARY::none().value);
        if (y + down < ys.y && x + along < xs.y) {
          taps[tap] = corner[down * pitch + along * channels];
        }
      }
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        SUMMARY square{taps[0][i]};
#pragma unroll
        for (int tap = 1; tap < SIDE * SIDE; ++tap) square = square.with({taps[tap][i]});
        summaries[i] = summaries[i].with(square);
      }
    }
  }

  if (team.size > 1) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) summaries[i] = merge_lanes(summaries[i], team.size);
  }
  if (team.rank != 0 || team.row != item) return;
  const float count = problem.counts_padding ? float(problem.y.window) * float(problem.x.window)
                                             : float(ys.y) * float(xs.y);
  const float divisor = IS_SAME<SUMMARY, Sum> ? count : 1.0f;
  out[item] = Piece::of([&](int i) { return summaries[i].value / divisor; });
}

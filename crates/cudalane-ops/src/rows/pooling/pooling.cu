// Max and average pooling of [images, height, width, channels]. NCHW has one channel an image.
//
// blockDim.x lanes of a warp share one item. Each takes squares of SIDE x SIDE taps
// of its window, so that a small window is one batch of loads by one thread.

#include "chunk.cuh"
#include "divisor.cuh"
#include "summary.cuh"
#include "team.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;

constexpr int SIDE = 3, TAPS = SIDE * SIDE;
// A single element does not repay the arithmetic of its window, so several images share that.
constexpr int IMAGES = WIDTH == 1 ? 4 : 1;

struct Axis {
  u32 input, output, window, stride, padding;

  // The part of window `index` that lies within the input, as its start and its length.
  __device__ __forceinline__ uint2 clip(u32 index) const {
    const u32 start = max(index * stride, padding) - padding;
    return make_uint2(start, min(index * stride + window - padding, input) - start);
  }
};

struct Problem {
  // An item is one chunk of the output, in each of a group of IMAGES images.
  u64 items, images;
  // Of the output. Channels are in chunks.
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

extern "C" __global__ void __launch_bounds__(256, 3)
    pool(const Piece* input, Piece* out, const Problem problem) {
  allow_next_kernel();
  const Team team{};
  const u64 channels = problem.channels.value, pitch = problem.x.input * channels;
  i64 group = min(team.row, problem.items - 1);
  const u64 channel = problem.channels.take(group);
  const u32 column = problem.columns.take(group), line = problem.lines.take(group);
  const uint2 xs = problem.x.clip(column), ys = problem.y.clip(line);
  const u64 first = group * IMAGES;
  const u32 images = min(problem.images - first, u64(IMAGES)), shift = __ffs(problem.across) - 1;
  input += (first * problem.y.input + ys.x) * pitch + xs.x * channels + channel;

  wait_for_previous_kernel();
  SUMMARY summaries[IMAGES * WIDTH];
#pragma unroll
  for (int i = 0; i < IMAGES * WIDTH; ++i) summaries[i] = SUMMARY::none();
#pragma unroll 1
  for (u32 y = (team.rank >> shift) * SIDE; y < ys.y; y += (team.size >> shift) * SIDE) {
#pragma unroll 1
    for (u32 x = (team.rank & (problem.across - 1)) * SIDE; x < xs.y; x += problem.across * SIDE) {
      Piece taps[IMAGES][TAPS];
#pragma unroll
      for (int image = 0; image < IMAGES; ++image) {
        // Past the last image, that one serves again.
        const u64 top = u64(min(u32(image), images - 1)) * problem.y.input + y;
        const Piece* corner = input + top * pitch + x * channels;
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) {
          const int down = tap / SIDE, along = tap % SIDE;
          taps[image][tap] = Piece::filled(SUMMARY::none().value);
          if (y + down < ys.y && x + along < xs.y) {
            taps[image][tap] = corner[down * pitch + along * channels];
          }
        }
      }
#pragma unroll
      for (int i = 0; i < IMAGES * WIDTH; ++i) {
        const Piece* own = taps[i / WIDTH];
        SUMMARY square{own[0][i % WIDTH]};
#pragma unroll
        for (int tap = 1; tap < TAPS; ++tap) square = square.with({own[tap][i % WIDTH]});
        summaries[i] = summaries[i].with(square);
      }
    }
  }

  if (team.size > 1) {
#pragma unroll
    for (int i = 0; i < IMAGES * WIDTH; ++i) summaries[i] = merge_lanes(summaries[i], team.size);
  }
  if (team.rank != 0 || team.row >= problem.items) return;
  const float count = problem.counts_padding ? float(problem.y.window) * float(problem.x.window)
                                             : float(ys.y) * float(xs.y);
  const float divisor = IS_SAME<SUMMARY, Sum> ? count : 1.0f;
  const u64 out_pitch = problem.x.output * channels;
  out += (first * problem.y.output + line) * out_pitch + column * channels + channel;
#pragma unroll
  for (int image = 0; image < IMAGES; ++image, out += problem.y.output * out_pitch) {
    if (image >= images) break;
    *out = Piece::of([&](int i) { return summaries[image * WIDTH + i].value / divisor; });
  }
}

// From sums to outputs: the fused bias, batch norm, residual and ReLU.
#pragma once

#include "problem.cuh"

// `residual` may be null.
struct Output {
  float* values;
  const float* residual;
  bool relu;

  // `line` is the channel's scale and shift. ReLU keeps a NaN.
  __device__ __forceinline__ float finish(float sum, float2 line, float added) const {
    const float value = fmaf(sum, line.x, line.y) + added;
    return relu && value < 0.0f ? 0.0f : value;
  }
};

template <int WIDTH>
struct alignas(WIDTH * sizeof(float)) Floats {
  float at[WIDTH];
};

// Sums in shared memory, as [channel][pixel] with rows PITCH apart, that THREADS consecutive
// threads finish and store. `affine` has the scale and shift of the tile's channels.
template <int PIXELS, int PITCH, int THREADS>
struct Staged {
  const float* sums;
  const float2* affine;
  i64 first_pixel;
  // Among the channels of all groups.
  int first_channel;

  __device__ __forceinline__ void write(int begin, int end, const Output& output,
                                        const Problem& problem) const {
    if (problem.output_plane.value % 4 == 0 && is_aligned(output.values, sizeof(float4)) &&
        is_aligned(output.residual, sizeof(float4))) {
      write_vectors<4>(begin, end, output, problem);
    } else {
      write_vectors<1>(begin, end, output, problem);
    }
  }

  // Each thread keeps to WIDTH neighbouring pixels, and takes a few channels at a time so that
  // their loads are in flight together.
  template <int WIDTH>
  __device__ __forceinline__ void write_vectors(int begin, int end, const Output& output,
                                                const Problem& problem) const {
    constexpr int ACROSS = PIXELS / WIDTH;
    constexpr int DOWN = THREADS / ACROSS;
    constexpr int BATCH = WIDTH == 1 ? 8 : 4;
    using Vector = Floats<WIDTH>;

    const int pixel = threadIdx.x % ACROSS * WIDTH;
    i64 image = first_pixel + pixel;
    if (image >= problem.pixels) return;
    const i64 position = problem.output_plane.take(image);
    const i64 plane = problem.output_plane.value;
    int channel = begin + threadIdx.x % THREADS / ACROSS;
    i64 offset = (image * (problem.groups * problem.outputs) + first_channel + channel) * plane;
    offset += position;

#pragma unroll 1
    for (; channel < end; channel += BATCH * DOWN, offset += BATCH * DOWN * plane) {
      Vector added[BATCH] = {}, values[BATCH];
      float2 lines[BATCH];
      if (output.residual) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const float* from = output.residual + offset + i * DOWN * plane;
          if (channel + i * DOWN < end) added[i] = *reinterpret_cast<const Vector*>(from);
        }
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int row = min(channel + i * DOWN, end - 1);
        values[i] = *reinterpret_cast<const Vector*>(sums + row * PITCH + pixel);
        lines[i] = affine[row];
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) {
          values[i].at[j] = output.finish(values[i].at[j], lines[i], added[i].at[j]);
        }
        float* to = output.values + offset + i * DOWN * plane;
        if (channel + i * DOWN < end) *reinterpret_cast<Vector*>(to) = values[i];
      }
    }
  }
};

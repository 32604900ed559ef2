// Finishes and stores a tile's sums from shared memory, which lines them up for either layout.
#pragma once

#include "epilogue.cuh"
#include "geometry.cuh"

template <typename T, int WIDTH>
struct alignas(WIDTH * sizeof(T)) Vector {
  T at[WIDTH];
};

template <int WIDTH>
using Floats = Vector<float, WIDTH>;

// Sums as [channel][pixel], that THREADS consecutive threads store. `affine` has the scale and
// shift of the tile's channels.
template <int PIXELS, int CHANNELS, int THREADS>
struct Staged {
  // Four more than a row of sums, which spreads a column of them over all banks.
  static constexpr int PITCH = PIXELS + 4;

  const float* sums;
  const float2* affine;
  i64 first_pixel;
  // Among the channels of all groups.
  int first_channel;

  // Stores the tile's channels from `begin` to `end`.
  template <typename T>
  __device__ __forceinline__ void write(int begin, int end, const Epilogue<T>& epilogue,
                                        const Geometry& geometry) const {
    if constexpr (CHANNELS_LAST) {
      write_across_channels(begin, end, epilogue, geometry);
    } else if (geometry.output_plane.value % 4 == 0 && is_aligned(epilogue.output, 4 * sizeof(T)) &&
               is_aligned(epilogue.residual, 4 * sizeof(T))) {
      write_across_pixels<4>(begin, end, epilogue, geometry);
    } else {
      write_across_pixels<1>(begin, end, epilogue, geometry);
    }
  }

  // Each thread keeps to WIDTH neighbouring pixels, and takes a few channels at a time so that
  // their loads are in flight together.
  template <int WIDTH, typename T>
  __device__ __forceinline__ void write_across_pixels(int begin, int end,
                                                      const Epilogue<T>& epilogue,
                                                      const Geometry& geometry) const {
    constexpr int ACROSS = PIXELS / WIDTH;
    constexpr int DOWN = THREADS / ACROSS;
    constexpr int BATCH = WIDTH == 1 ? 8 : 4;
    using Outputs = Vector<T, WIDTH>;

    const int pixel = threadIdx.x % ACROSS * WIDTH;
    i64 image = first_pixel + pixel;
    if (image >= geometry.pixels) return;
    const i64 position = geometry.output_plane.take(image);
    const i64 plane = geometry.output_plane.value;
    int channel = begin + threadIdx.x % THREADS / ACROSS;
    i64 offset = (image * geometry.all_outputs() + first_channel + channel) * plane + position;

#pragma unroll 1
    for (; channel < end; channel += BATCH * DOWN, offset += BATCH * DOWN * plane) {
      Outputs added[BATCH] = {};
      Floats<WIDTH> values[BATCH];
      float2 affines[BATCH];
      if (epilogue.residual) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const T* from = epilogue.residual + offset + i * DOWN * plane;
          if (channel + i * DOWN < end) added[i] = *reinterpret_cast<const Outputs*>(from);
        }
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int row = min(channel + i * DOWN, end - 1);
        values[i] = *reinterpret_cast<const Floats<WIDTH>*>(sums + row * PITCH + pixel);
        affines[i] = affine[row];
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        Outputs finished;
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) {
          finished.at[j] = epilogue.finish(values[i].at[j], affines[i], added[i].at[j]);
        }
        T* to = epilogue.output + offset + i * DOWN * plane;
        if (channel + i * DOWN < end) *reinterpret_cast<Outputs*>(to) = finished;
      }
    }
  }

  // Neighbouring threads take neighbouring channels, each for a run of pixels.
  template <typename T>
  __device__ __forceinline__ void write_across_channels(int begin, int end,
                                                        const Epilogue<T>& epilogue,
                                                        const Geometry& geometry) const {
    constexpr int ACROSS = CHANNELS < WARP ? CHANNELS : WARP;
    constexpr int RUN = PIXELS * ACROSS / THREADS;
    constexpr int BATCH = RUN < 16 ? RUN : 16;

    const int first = threadIdx.x % THREADS / ACROSS * RUN;
    const int length = min(geometry.pixels - first_pixel - first, static_cast<i64>(RUN));
    const u32 stride = geometry.all_outputs();
    const i64 origin = (first_pixel + first) * stride + first_channel;
#pragma unroll 1
    for (int done = 0; done < length; done += BATCH) {
#pragma unroll 1
      for (int channel = begin + threadIdx.x % ACROSS; channel < end; channel += ACROSS) {
        const i64 offset = origin + static_cast<u64>(done) * stride + channel;
        T added[BATCH] = {};
        if (epilogue.residual) {
          const T* from = epilogue.residual + offset;
#pragma unroll
          for (int i = 0; i < BATCH; ++i, from += stride) {
            if (done + i < length) added[i] = *from;
          }
        }
        const float2 own = affine[channel];
        const auto* row = reinterpret_cast<const Floats<4>*>(sums + channel * PITCH + first + done);
        Floats<4> values[BATCH / 4];
#pragma unroll
        for (int i = 0; i < BATCH / 4; ++i) values[i] = row[i];
        T* to = epilogue.output + offset;
#pragma unroll
        for (int i = 0; i < BATCH; ++i, to += stride) {
          const T value = epilogue.finish(values[i / 4].at[i % 4], own, added[i]);
          if (done + i < length) *to = value;
        }
      }
    }
  }
};

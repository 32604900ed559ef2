// Finishes a warp's sums for 16 pixels, and stores them straight from its registers.
//
// A thread has two pixels, and of each set of channels eight neighbours. So NHWC stores vectors of
// channels, and NCHW stores pairs of pixels, where the sizes and the alignment allow.
#pragma once

#include "epilogue.cuh"
#include "patches.cuh"

// What a kernel does with its sums. Little code depends on the 16-bit type, so one compilation
// serves both.
struct Results {
  // With split-K, this is the workspace of f32 sums.
  void* output;
  const Bits* residual;
  // In shared memory, for the tile's channels.
  const float2* affine;
  bool relu;
  bool is_split;
  bool is_f16;
};

// NCHW's pixels lie side by side in the output in aligned runs of any power of two that divides
// this.
__device__ __forceinline__ u32 pixel_runs(const Patches& patches, const Geometry& geometry) {
  return patches.strips.value == 1 ? geometry.output_plane.value
                                   : geometry.x.output | patches.strip_width.value;
}

// In place of octets.cuh's way to store.
struct NoOctets {
  static constexpr bool is_usable = false;
  __device__ void store(int, const u32 (&)[PIECE]) const {}
};

template <int CHANNELS>
class Writer {
  static constexpr int SETS = CHANNELS / CHANNEL_SET;
  using Sums = float[CHANNELS / 2];

  const Results& results;
  const Sums& sums;
  const Geometry& geometry;
  int lane;
  // From this thread's first channel on: the scales and shifts, and for each of its pixels the
  // channels that exist and their place in the output.
  const float2* affine;
  int channels[2];
  i64 offsets[2];

 public:
  template <typename Octets = NoOctets>
  __device__ __forceinline__ static void write(const Results& results, const Sums& sums,
                                               int first_pixel, const Tile& tile,
                                               const Patches& patches, const Geometry& geometry,
                                               const Octets& octets = {}) {
    const Writer writer(results, sums, first_pixel, tile, patches, geometry);
    constexpr u32 BYTES = CHANNELS_LAST ? PIECE_BYTES : sizeof(u32);
    const u32 runs = pixel_runs(patches, geometry);
    const bool has_vectors = (CHANNELS_LAST ? geometry.outputs % PIECE == 0 : runs % 2 == 0) &&
                             is_aligned(results.output, BYTES) &&
                             is_aligned(results.residual, BYTES);
    if (results.is_split || !has_vectors) {
      writer.write_singly(tile.split * geometry.pixels * geometry.all_outputs());
    } else if (results.is_f16) {
      writer.write_vectors<f16>(octets);
    } else {
      writer.write_vectors<bf16>(octets);
    }
  }

 private:
  __device__ __forceinline__ Writer(const Results& results, const Sums& sums, int first_pixel,
                                    const Tile& tile, const Patches& patches,
                                    const Geometry& geometry)
      : results(results), sums(sums), geometry(geometry) {
    // Otherwise the compiler would hold all that follows from the lane through the main loop.
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    const int own = lane % 4 * PIECE, channel = tile.first_filter + own;
    const int plane = geometry.output_plane.value;
    affine = results.affine + own;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int index = first_pixel + pixel_of_row(u32(lane) / 4 + 8 * h);
      const Pixel pixel = patches.pixel(index);
      const int position = pixel.y * geometry.x.output + pixel.x;
      channels[h] = index < patches.pixels && pixel.x < geometry.x.output ? tile.channels - own : 0;
      offsets[h] = CHANNELS_LAST
                       ? (i64{pixel.image} * plane + position) * geometry.all_outputs() + channel
                       : (i64{pixel.image} * geometry.all_outputs() + channel) * plane + position;
    }
  }

  // The sum of this thread's pixel `h` and channel `c` of a set.
  __device__ __forceinline__ float sum_of(int set, int h, int c) const {
    return sums[16 * set + c / 2 * 4 + 2 * h + c % 2];
  }

  // A set's words of output, as [pixel][pair of channels] in NHWC and [channel] in NCHW.
  using Words = u32[PIECE];

  // The bytes of an NCHW word are in the order of the pixels, and those of its sums may not be.
  __device__ __forceinline__ u32 reordered(u32 word) const {
    return CHANNELS_LAST ? word : __byte_perm(word, 0, is_swapped() ? 0x1032 : 0x3210);
  }
  __device__ __forceinline__ bool is_swapped() const { return pixel_of_row(u32(lane) / 4) % 2; }

  template <bool STORES, typename Vector>
  __device__ __forceinline__ static void move(Vector& vector, Vector* place) {
    if constexpr (STORES) *place = vector;
    if constexpr (!STORES) vector = *place;
  }

  // Loads or stores those of a set's `words` that exist in `array`.
  template <bool STORES>
  __device__ __forceinline__ void transfer(const void* array, int set, Words& words) const {
    Bits* elements = static_cast<Bits*>(const_cast<void*>(array));
    const int first = set * CHANNEL_SET;
    if constexpr (CHANNELS_LAST) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        auto* place = reinterpret_cast<uint4*>(elements + offsets[h] + first);
        if (first < channels[h]) move<STORES>(reinterpret_cast<uint4&>(words[4 * h]), place);
      }
    } else {
      const u32 stride = geometry.output_plane.value / 2;
      u32* place = reinterpret_cast<u32*>(elements + offsets[0] - is_swapped());
#pragma unroll
      for (int c = 0; c < PIECE; ++c) {
        if (first + c < channels[0]) move<STORES>(words[c], place + u64{stride} * u32(first + c));
      }
    }
  }

  template <typename T, typename Octets>
  __device__ __forceinline__ void write_vectors(const Octets& octets) const {
    const u32 least = results.relu ? 0 : IS_SAME<T, f16> ? 0xfc00fc00 : 0xff80ff80;
    // Each set's residual is loaded before the one before it is stored.
    alignas(uint4) Words added = {};
    if (results.residual) transfer<false>(results.residual, 0, added);
#pragma unroll
    for (int set = 0; set < SETS; ++set) {
      float2 values[PIECE];
#pragma unroll
      for (int c = 0; c < PIECE; c += 2) {
        const float4 two = *reinterpret_cast<const float4*>(affine + set * CHANNEL_SET + c);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const float even = fmaf(sum_of(set, h, c), two.x, two.y);
          const float odd = fmaf(sum_of(set, h, c + 1), two.z, two.w);
          if (CHANNELS_LAST) values[4 * h + c / 2] = make_float2(even, odd);
          if (!CHANNELS_LAST) (&values[c].x)[h] = even, (&values[c + 1].x)[h] = odd;
        }
      }
      if (results.residual) {
#pragma unroll
        for (int i = 0; i < PIECE; ++i) {
          const float2 wide = widen_pair<T>(reordered(added[i]));
          values[i] = make_float2(values[i].x + wide.x, values[i].y + wide.y);
        }
        if (set + 1 < SETS) transfer<false>(results.residual, set + 1, added);
      }
      alignas(uint4) Words words;
#pragma unroll
      for (int i = 0; i < PIECE; ++i) {
        words[i] = reordered(narrow_pair<T>(values[i].x, values[i].y));
        // ReLU, or the larger of it and minus infinity. Either keeps a NaN.
        if (IS_SAME<T, f16>) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(words[i]) : "r"(least));
        if (IS_SAME<T, bf16>) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(words[i]) : "r"(least));
      }
      if (octets.is_usable) {
        octets.store(set, words);
      } else {
        transfer<true>(results.output, set, words);
      }
    }
  }

  template <typename T>
  __device__ __forceinline__ void finish_singly(const float (&values)[PIECE], int first, int count,
                                                i64 offset, u64 stride) const {
    const Epilogue<T> epilogue{static_cast<T*>(results.output),
                               reinterpret_cast<const T*>(results.residual), results.relu};
    T added[PIECE] = {};
    if (epilogue.residual) {
#pragma unroll
      for (int c = 0; c < PIECE; ++c) {
        if (c < count) added[c] = epilogue.residual[offset + c * stride];
      }
    }
#pragma unroll
    for (int c = 0; c < PIECE; ++c) {
      const T value = epilogue.finish(values[c], affine[first + c], added[c]);
      if (c < count) epilogue.output[offset + c * stride] = value;
    }
  }

  // A turn picks its sums by comparison, so that this path is one short loop.
  __device__ __forceinline__ void write_singly(i64 split) const {
    const u64 stride = CHANNELS_LAST ? 1 : u32(geometry.output_plane.value);
#pragma unroll 1
    for (int turn = 0; turn < 2 * SETS; ++turn) {
      const int first = turn / 2 * CHANNEL_SET,
                count = (turn % 2 ? channels[1] : channels[0]) - first;
      if (count <= 0) continue;
      float values[PIECE] = {};
#pragma unroll
      for (int i = 0; i < 2 * SETS * PIECE; ++i) {
        const int at = i / PIECE, c = i % PIECE;
        if (at == turn) values[c] = sum_of(at / 2, at % 2, c);
      }
      const i64 offset = (turn % 2 ? offsets[1] : offsets[0]) + first * stride;
      if (!results.is_split) {
        if (results.is_f16) finish_singly<f16>(values, first, count, offset, stride);
        if (!results.is_f16) finish_singly<bf16>(values, first, count, offset, stride);
        continue;
      }
      float* to = static_cast<float*>(results.output) + split + offset;
      if (CHANNELS_LAST && geometry.outputs % PIECE == 0) {
        reinterpret_cast<float4*>(to)[0] = make_float4(values[0], values[1], values[2], values[3]);
        reinterpret_cast<float4*>(to)[1] = make_float4(values[4], values[5], values[6], values[7]);
        continue;
      }
#pragma unroll
      for (int c = 0; c < PIECE; ++c) {
        if (c < count) to[c * stride] = values[c];
      }
    }
  }
};

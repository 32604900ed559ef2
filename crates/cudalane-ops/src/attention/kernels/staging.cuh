// How the mma.sync kernel brings rows of Q, K and V through registers into shared memory, scaled by
// channel and split into f16 parts.
//
// Each warp takes some channels of every row, so it finds their largest magnitudes without a
// barrier, and a thread meets the same channels in all three arrays.
//
// The build defines CHANNELS.
#pragma once

#include "channels.cuh"
#include "problem.cuh"
#include "split_f16.cuh"

constexpr int WARPS = 4;
// Adjacent lanes that take four adjacent channels each, and how many such fours a thread has.
constexpr int WARP_QUADS = CHANNELS / 4 / WARPS;
constexpr int RUN_LANES = WARP_QUADS % 8 == 0 ? 8 : WARP_QUADS % 4 == 0 ? 4 : 2;
constexpr int QUADS = WARP_QUADS / RUN_LANES;
constexpr int STEP_ROWS = WARP / RUN_LANES;
static_assert(QUADS * RUN_LANES * WARPS * 4 == CHANNELS, "the warps share the channels evenly");

// The padding puts any eight consecutive rows in different banks.
struct __align__(16) SplitRow {
  uint2 hi[CHANNELS / 4];
  uint2 lo[CHANNELS / 4];
  float4 padding;
};

// Which four channels are a thread's `quad`-th.
__device__ __forceinline__ u32 staged_quad(int quad) {
  return threadIdx.x / WARP * WARP_QUADS + quad * RUN_LANES + threadIdx.x % RUN_LANES;
}

// A thread's row at `step`. Those of half a warp are spread over eight, so that its stores have no
// bank conflicts.
__device__ __forceinline__ u32 staged_row(int step) {
  const auto spread = [](u32 i) {
    constexpr u32 TOGETHER = STEP_ROWS / 2;
    return i / 8 * 8 + i % TOGETHER * (8 / TOGETHER) + i % 8 / TOGETHER;
  };
  return spread(step * STEP_ROWS) + spread(threadIdx.x % WARP / RUN_LANES);
}

// A thread's share of ROWS rows.
template <int ROWS>
struct Staged {
  static constexpr int STEPS = ROWS / STEP_ROWS;
  static_assert(ROWS % STEP_ROWS == 0 && ROWS % 8 == 0, "the steps cover the rows");
  float4 values[QUADS][STEPS];

  // Starts to load the first `count` rows of `dimension` channels, of which the thread's are at
  // `row_at(step)`. The others are zero.
  template <typename RowAt>
  __device__ __forceinline__ void fetch(const Problem& problem, u32 dimension, int count,
                                        RowAt row_at) {
    const auto load = [&](bool aligned, bool whole) {
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const float* row = row_at(step) + staged_quad(0) * 4;
        const bool exists = static_cast<int>(staged_row(step)) < count;
        const u32 left = dimension - min(staged_quad(0) * 4, dimension);
#pragma unroll
        for (int quad = 0; quad < QUADS; ++quad) {
          const u32 length = whole ? CHANNELS : exists ? left : 0;
          values[quad][step] = load_channels(row, quad * RUN_LANES * 4, length, aligned);
        }
      }
    };
    if (!problem.aligned) {
      load(false, false);
    } else if (count >= ROWS && dimension == CHANNELS) {
      load(true, true);
    } else {
      load(true, false);
    }
  }

  // The same for the keys from `first_key` up to `end` of `array`, which is K or V. If it is not
  // paged, they start at `first`.
  __device__ __forceinline__ void fetch(const Problem& problem, const Head& head,
                                        const float* array, const Strides& strides, u32 dimension,
                                        const float* first, u32 first_key, u32 end) {
    const float* rows[STEPS];
    if (problem.block_table) {
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        rows[step] = array + head.paged_key(problem, strides, first_key + staged_row(step));
      }
    } else {
      const float* row = first + staged_row(0) * strides.position;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        if (step > 0) row += (staged_row(step) - staged_row(step - 1)) * strides.position;
        // Otherwise the compiler keeps an offset for every step.
        asm("" : "+l"(row));
        rows[step] = row;
      }
    }
    fetch(problem, dimension, end - first_key, [&](int step) { return rows[step]; });
  }

  // The leading 16 bits of the largest magnitude_bits() in each of four channels, over all rows.
  // It passes over NaN.
  __device__ __forceinline__ uint4 largest(int quad) const {
    float4 most = {};
#pragma unroll
    for (const float4& x : values[quad]) {
      most = {fmaxf(most.x, fabsf(x.x)), fmaxf(most.y, fabsf(x.y)), fmaxf(most.z, fabsf(x.z)),
              fmaxf(most.w, fabsf(x.w))};
    }
    u32 pairs[] = {__byte_perm(__float_as_uint(most.x), __float_as_uint(most.y), 0x7632),
                   __byte_perm(__float_as_uint(most.z), __float_as_uint(most.w), 0x7632)};
#pragma unroll
    for (int distance = RUN_LANES; distance < WARP; distance *= 2) {
#pragma unroll
      for (u32& pair : pairs) {
        const u32 other = __shfl_xor_sync(ALL_LANES, pair, distance);
        asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
      }
    }
    return {pairs[0] << 16, pairs[0] & 0xffff0000u, pairs[1] << 16, pairs[1] & 0xffff0000u};
  }

  __device__ __forceinline__ void store(SplitRow (&rows)[ROWS], int quad, float4 scale) const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const float4 x = values[quad][step];
      uint2 hi, lo;
      split_f16(x.x * scale.x, x.y * scale.y, hi.x, lo.x);
      split_f16(x.z * scale.z, x.w * scale.w, hi.y, lo.y);
      rows[staged_row(step)].hi[staged_quad(quad)] = hi;
      rows[staged_row(step)].lo[staged_quad(quad)] = lo;
    }
  }
};

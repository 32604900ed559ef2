// How one warp of tensor.cu turns its scaled sums, a patch of 16 x (2 · COUNT), into elements of C.
//
// A sum is trusted if neither of its lines is wide, or if it is so large that f16's limited range
// cannot have cost it more than the error bound allows (docs/gemm.md). The warp recomputes a few
// untrusted sums from the f32 operands. With more it rejects the patch and leaves that part of C
// untouched, for tiled.cu to compute.
#pragma once

#include "packed.cuh"
#include "split_f16.cuh"

// 2^16, plus room for the error of the sum that is compared with it.
constexpr float TRUSTED_SUM = 0x1.2p16f;
constexpr int MOST_RECOMPUTED = 8;
// Factors in this range can be multiplied together.
constexpr float LEAST_PLAIN_FACTOR = 0x1p-63f;
constexpr float GREATEST_PLAIN_FACTOR = 0x1p63f;

// One batch's matrices, and the corner of a warp's patch in them.
struct Patch {
  const float* a;
  const float* b;
  float* c;
  const float* a_factors;
  const float* b_factors;
  i64 row;
  i64 column;
};

// The f32 dot product of two lines, by a whole warp.
__device__ __forceinline__ float dot_lines(const float* a, i64 a_stride, const float* b,
                                           i64 b_stride, int depth) {
  float sum = 0.0f;
#pragma unroll 16
  for (int d = threadIdx.x % WARP; d < depth; d += WARP) {
    sum = fmaf(__ldg(a + d * a_stride), __ldg(b + d * b_stride), sum);
  }
  return warp_sum(sum);
}

// Replaces each sum whose bit is set in `untrusted`.
template <int COUNT, int WORDS>
__device__ __forceinline__ void recompute(float (&sums)[COUNT], const u32 (&untrusted)[WORDS],
                                          const Patch& patch, const Problem& problem) {
  const int lane = threadIdx.x % WARP;
#pragma unroll
  for (int word = 0; word < WORDS; ++word) {
    u32 left = untrusted[word];
    while (const u32 lanes = __ballot_sync(ALL_LANES, left != 0)) {
      const int owner = __ffs(lanes) - 1;
      const int own = word * 32 + __ffs(left) - 1;
      const i64 row = patch.row + __shfl_sync(ALL_LANES, accumulator_row(own) % PATCH_ROWS, owner);
      const i64 column = patch.column + __shfl_sync(ALL_LANES, accumulator_column(own), owner);
      const float sum = dot_lines(patch.a + row * problem.a.line_stride, problem.a.depth_stride,
                                  patch.b + column * problem.b.line_stride, problem.b.depth_stride,
                                  problem.depth);
      if (lane == owner) {
        left &= left - 1;
#pragma unroll
        for (int i = word * 32; i < word * 32 + 32 && i < COUNT; ++i) {
          sums[i] = i == own ? sum : sums[i];
        }
      }
    }
  }
}

// Undoes the scaling of `sums` and makes them all accurate, or returns false. `rows` and `columns`
// count what lies inside C, from this thread's first sum on.
template <int COUNT>
__device__ __forceinline__ bool unscale(float (&sums)[COUNT], const Patch& patch,
                                        const Problem& problem, int rows, int columns) {
  const float* a_factors = patch.a_factors + patch.row + accumulator_row(0) % PATCH_ROWS;
  const float* b_factors = patch.b_factors + patch.column + accumulator_column(0);
  const float of_row[2] = {rows > 0 ? a_factors[0] : 1.0f, rows > 8 ? a_factors[8] : 1.0f};
  float of_column[COUNT / 2];
  float least = fminf(of_row[0], of_row[1]), greatest = fmaxf(of_row[0], of_row[1]);
#pragma unroll
  for (int j = 0; j < COUNT / 4; ++j) {
    const float2 pair =
        j * 8 < columns ? *reinterpret_cast<const float2*>(b_factors + j * 8) : make_float2(1, 1);
    of_column[2 * j] = pair.x;
    of_column[2 * j + 1] = pair.y;
    least = fminf(least, fminf(pair.x, pair.y));
    greatest = fmaxf(greatest, fmaxf(pair.x, pair.y));
  }

  // A wide line's factor is negative, so it fails this test too.
  if (__all_sync(ALL_LANES, least >= LEAST_PLAIN_FACTOR && greatest <= GREATEST_PLAIN_FACTOR)) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] *= of_row[i / 2 % 2] * of_column[i / 4 * 2 + i % 2];
    return true;
  }

  u32 untrusted[ceil_div(COUNT, 32)] = {};
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const float p = of_row[i / 2 % 2], q = of_column[i / 4 * 2 + i % 2];
    const bool inside = i / 2 % 2 * 8 < rows && i / 4 * 8 + i % 2 < columns;
    // An infinity or NaN in a line makes its sums NaN, which compare as too small.
    const bool trusted = fminf(p, q) > 0.0f || fabsf(sums[i]) >= TRUSTED_SUM;
    untrusted[i / 32] |= u32{inside && !trusted} << (i % 32);
    sums[i] = undo_scales(sums[i], fabsf(p), fabsf(q));
  }
  int count = 0;
#pragma unroll
  for (const u32 word : untrusted) count += __popc(word);
  if (__reduce_add_sync(ALL_LANES, count) > MOST_RECOMPUTED) return false;
  recompute(sums, untrusted, patch, problem);
  return true;
}

// Writes the patch to C, whose column stride is 1, or rejects it and returns false.
template <int COUNT>
__device__ __forceinline__ bool finish_patch(float (&sums)[COUNT], const Patch& patch,
                                             const Problem& problem) {
  const i64 row = patch.row + accumulator_row(0) % PATCH_ROWS;
  const i64 column = patch.column + accumulator_column(0);
  const int rows = min(problem.a.lines - row, i64{PATCH_ROWS});
  const int columns = min(problem.b.lines - column, i64{2 * COUNT});
  if (!unscale(sums, patch, problem, rows, columns)) return false;

  const float alpha = problem.alpha, beta = problem.beta;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half * 8 >= rows) break;
    float* c = patch.c + (row + half * 8) * problem.c_row_stride + column;
    float out[COUNT / 2];
#pragma unroll
    for (int j = 0; j < COUNT / 2; ++j) out[j] = sums[j / 2 * 4 + half * 2 + j % 2];
    // All loads come before the first store, so that they are in flight together.
    if (beta != 0.0f) {
#pragma unroll
      for (int j = 0; j < COUNT / 2; ++j) {
        const int offset = j / 2 * 8 + j % 2;
        out[j] = fmaf(alpha, out[j], beta * (offset < columns ? c[offset] : 0.0f));
      }
    } else {
#pragma unroll
      for (int j = 0; j < COUNT / 2; ++j) out[j] *= alpha;
    }
    if (is_aligned(c, sizeof(float2)) && columns % 2 == 0) {
#pragma unroll
      for (int j = 0; j < COUNT / 4; ++j) {
        if (j * 8 < columns) {
          *reinterpret_cast<float2*>(c + j * 8) = make_float2(out[2 * j], out[2 * j + 1]);
        }
      }
    } else {
#pragma unroll
      for (int j = 0; j < COUNT / 2; ++j) {
        const int offset = j / 2 * 8 + j % 2;
        if (offset < columns) c[offset] = out[j];
      }
    }
  }
  return true;
}

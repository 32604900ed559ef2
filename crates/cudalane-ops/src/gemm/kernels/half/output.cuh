// The tiles of the 16-bit tensor-core kernels, and the epilogue that serves any C.
//
// A tile has two sides of SIDE columns. They are neighbours in B, or in a gated product the gate
// and the value of the same columns of C. Sums stay as the tensor cores leave them: with
// g = lane / 4 and t = lane % 4, a lane's sum i is in row g + i / 2 % 2 · 8 of its warp's 16, and
// in column 2t + i / 4 · 8 + i % 2.
#pragma once

#include "epilogue.cuh"

constexpr int SIDE = TILE_COLUMNS / 2;
constexpr int PATCH_ROWS = 16;
constexpr int PATCH_COLUMNS = 32;
constexpr int PATCH_SUMS = PATCH_ROWS * PATCH_COLUMNS / WARP;

// How C is written: by elements, by aligned pairs of them, or by TMA.
enum Stores : u32 { SINGLES, PAIRS, TILES };

// The first batch, row and column of a tile in C.
struct Corner {
  int batch, row, column;
};

struct Tiling {
  // In the whole product and in one matrix. A `pair` of tiles counts as one.
  u32 count, down, across;
  // 2 if two blocks, one above the other, share their loads of B. Otherwise 1.
  u32 pair;
  // The blocks of a cluster that share the k of one tile.
  u32 sharers;
  // The rows in one of TMA's loads.
  u32 a_box, b_box;
  Stores stores;
  // Whether no earlier kernel can be writing B.
  u32 b_is_constant;

  __device__ Corner corner(const Problem& problem, u32 index, u32 place_in_pair) const {
    constexpr u32 BAND_ROWS = 16;
    const u32 per_batch = down * across;
    const TilePosition tile =
        banded_tile(pair == 1 ? BAND_ROWS : BAND_ROWS / 2, index % per_batch, down, across);
    return {int(index / per_batch), int((tile.row * pair + place_in_pair) * TILE_ROWS),
            int(tile.column) * (problem.gated ? SIDE : TILE_COLUMNS)};
  }
};

// The row of B that is `place` rows into the tile at `corner`.
__device__ __forceinline__ int b_row(const Problem& problem, const Corner& corner, int place) {
  return corner.column + place + (problem.gated && place >= SIDE ? int(problem.b.rows) - SIDE : 0);
}

// 2^x, to two units in the last place.
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The tensor cores are idle during the epilogue, so these two take a quarter of the instructions
// of silu() and gelu(). They keep to the documented error.
__device__ __forceinline__ float quick_silu(float x) {
  float logistic;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(logistic) : "f"(1.0f + quick_exp2(x * -1.44269504f)));
  return x * logistic;
}

__device__ __forceinline__ float quick_gelu(float x) {
  // A fit of log2 Φ(-|x|), which gives Φ to within 3.1e-7. From 14 on, that underflows.
  constexpr float TERMS[] = {-9.82301799e-7f, 4.37354392e-5f,  -7.96014850e-4f, 8.05530697e-3f,
                             -5.32504767e-2f, -4.58952993e-1f, -1.15113246f,    -1.0f};
  const float magnitude = fminf(fabsf(x), 14.0f);
  float logarithm = TERMS[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) logarithm = fmaf(logarithm, magnitude, TERMS[i]);
  const float tail = quick_exp2(logarithm);
  return x * (x > 0.0f ? 1.0f - tail : tail);
}

template <int COUNT>
__device__ __forceinline__ void activate_all(float (&x)[COUNT], Activation activation) {
  if (activation == RELU) {
#pragma unroll
    for (float& value : x) value = relu(value);
  } else if (activation == SILU) {
#pragma unroll
    for (float& value : x) value = quick_silu(value);
  } else if (activation == GELU) {
#pragma unroll
    for (float& value : x) value = quick_gelu(value);
  }
}

using PatchSums = float[PATCH_SUMS];

// A lane's part of 16 rows by 32 columns of C.
struct Patch {
  // Of its first sum.
  i64 offset;
  int column;
  // How many of each lie inside C from there on.
  int rows, columns;
  i64 to_lower;

  __device__ Patch(const Problem& problem, const Corner& corner) {
    const int row = corner.row + threadIdx.x % WARP / 4;
    column = corner.column + threadIdx.x % 4 * 2;
    offset = corner.batch * problem.c_batch_stride + row * problem.c_row_stride + column;
    rows = int(problem.a.rows) - row;
    columns = int(problem.b.rows) - column;
    to_lower = 8 * problem.c_row_stride;
  }

  __device__ static constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
  __device__ bool has(int i) const { return i / 2 % 2 * 8 < rows && column_of(i) < columns; }

  template <typename T>
  __device__ T* at(T* matrix, int i) const {
    return matrix + offset + i / 2 % 2 * to_lower + column_of(i);
  }

  // x = alpha · x + bias, where `bias` may be null, and its element `first` is that of column 0.
  __device__ __forceinline__ void scale(PatchSums& x, float alpha, const Element* bias,
                                        i64 first) const {
#pragma unroll
    for (int i = 0; i < PATCH_SUMS; ++i) {
      const bool wanted = bias != nullptr && column_of(i) < columns;
      x[i] = fmaf(alpha, x[i], widen(wanted ? bias[first + column + column_of(i)] : Element{}));
    }
  }

  // x += factor · matrix.
  template <typename T>
  __device__ __forceinline__ void add(PatchSums& x, float factor, const T* matrix) const {
    T terms[PATCH_SUMS];
#pragma unroll
    for (int i = 0; i < PATCH_SUMS; ++i) terms[i] = has(i) ? *at(matrix, i) : T{};
#pragma unroll
    for (int i = 0; i < PATCH_SUMS; ++i) x[i] = fmaf(factor, widen(terms[i]), x[i]);
  }

  template <typename T>
  __device__ __forceinline__ void store(const PatchSums& x, T* matrix, Stores stores) const {
    if (stores == SINGLES) {
#pragma unroll
      for (int i = 0; i < PATCH_SUMS; ++i) {
        if (has(i)) *at(matrix, i) = narrow<T>(x[i]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < PATCH_SUMS; i += 2) {
      if constexpr (IS_SAME<T, f32>) {
        if (has(i)) *reinterpret_cast<float2*>(at(matrix, i)) = {x[i], x[i + 1]};
      } else {
        if (has(i)) *reinterpret_cast<u32*>(at(matrix, i)) = narrow_pair<T>(x[i], x[i + 1]);
      }
    }
  }
};

// Finishes the patch at `corner` from its sums `x`, and in a gated product those of its `value`.
__device__ __forceinline__ void write_patch(PatchSums& x, PatchSums& value, const Corner& corner,
                                            const Output& output, const Problem& problem,
                                            Stores stores) {
  const Patch patch(problem, corner);
  if (output.is_fused(problem) || problem.gated || problem.beta != 0.0f) {
    patch.scale(x, problem.alpha, output.bias, 0);
    PatchSums added = {};
    if (problem.beta != 0.0f && problem.c_is_f32) patch.add(added, problem.beta, output.c);
    if (problem.beta != 0.0f && !problem.c_is_f32)
      patch.add(added, problem.beta, output.narrow_c());
    if (output.residual != nullptr) patch.add(added, 1.0f, output.residual);
    if (!problem.gated) {
#pragma unroll
      for (int i = 0; i < PATCH_SUMS; ++i) x[i] += added[i];
    }
    activate_all(x, problem.activation);
    if (problem.gated) {
      patch.scale(value, problem.alpha, output.bias, problem.b.rows);
#pragma unroll
      for (int i = 0; i < PATCH_SUMS; ++i) x[i] = fmaf(x[i], value[i], added[i]);
    }
  } else {
#pragma unroll
    for (float& sum : x) sum *= problem.alpha;
  }
  if (problem.c_is_f32) {
    patch.store(x, output.c, stores);
  } else {
    patch.store(x, output.narrow_c(), stores);
  }
}

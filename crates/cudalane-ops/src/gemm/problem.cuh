// The description of a product that every SGEMM kernel receives. problem.rs has its twin.
//
// A "line" is a row of op(A) or a column of op(B), and "depth" runs along it. Seen so, the two
// operands are alike and a transpose is only a pair of strides.
#pragma once

#include "base.cuh"

// Strides are in elements. At least one of line_stride and depth_stride is 1.
struct Operand {
  i64 lines;
  i64 line_stride;
  i64 depth_stride;
  i64 batch_stride;
};

struct Problem {
  Operand a;
  Operand b;
  i64 depth;
  i64 batches;
  i64 c_row_stride;
  i64 c_batch_stride;
  float alpha;
  float beta;
};

// How the depth is shared among a grid's rows. Row y starts at y · depth, and writes its result
// y · stride elements on.
struct Slices {
  i64 depth;
  i64 stride;
};

// The tensor-core kernel hands work back in patches of this many rows by its tile's width.
constexpr int PATCH_ROWS = 16;

// What the tensor-core kernel left undone: this header, and then a flag for each patch.
struct Verdicts {
  u32 any_rejected;
  u32 patch_width;

  __device__ u8* rejected() { return reinterpret_cast<u8*>(this + 1); }
};

// The number of the patch that holds an element of C, counting [batch][row][column].
__device__ __forceinline__ i64 patch_index(const Problem& problem, i64 batch, i64 row, u32 column,
                                           u32 width) {
  const i64 down = batch * ceil_div<i64>(problem.a.lines, PATCH_ROWS) + row / PATCH_ROWS;
  return down * ceil_div<u32>(problem.b.lines, width) + column / width;
}

// alpha · sum + beta · *c, where a zero beta never reads.
__device__ __forceinline__ float blend(const float* c, float sum, float alpha, float beta) {
  return beta == 0.0f ? alpha * sum : fmaf(alpha, sum, beta * *c);
}

struct TilePosition {
  i64 row;
  i64 column;
};

// The `index`-th of rows x columns tiles, going down bands of `BAND` rows so that the tiles in
// flight together share their operands in the L2 cache.
template <u32 BAND>
__device__ __forceinline__ TilePosition banded_tile(u32 index, u32 rows, u32 columns) {
  const u32 band = index / columns / BAND;
  const u32 within = index - band * BAND * columns;
  const u32 height = min(rows - band * BAND, BAND);
  return {band * BAND + within % height, within / height};
}

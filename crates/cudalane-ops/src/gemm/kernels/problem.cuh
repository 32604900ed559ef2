// The description of a product that every GEMM kernel receives. problem.rs has its twin.
//
// B is seen as its transpose, n x k. Both operands then have rows that run along k, and the way
// that either is stored is only a pair of strides.
#pragma once

#include "activation.cuh"
#include "element.cuh"

// The type of A, B, the bias and the residual.
#ifdef ELEMENT
using Element = ELEMENT;
#else
using Element = f32;
#endif
constexpr bool IS_HALF = sizeof(Element) == 2;

// Strides are in elements. At least one of row_stride and k_stride is 1.
struct Operand {
  i64 rows;
  i64 row_stride;
  i64 k_stride;
  i64 batch_stride;
};

struct Problem {
  Operand a;
  Operand b;
  i64 k;
  i64 batches;
  i64 c_row_stride;
  i64 c_batch_stride;
  float alpha;
  float beta;
  Activation activation;
  // Whether A and B have changed places, so that the product is the transpose of C. Only
  // tf32x3_hopper.cu and outer.cu are given such a problem.
  u32 swapped;
  // Whether B has 2 · b.rows rows: the gate's, and then the value's. Only the kernels in half/ and
  // gate.cu are given such a problem.
  u32 gated;
  // Otherwise C has the type of the inputs.
  u32 c_is_f32;
};

// Row y of the grid starts at k = y · k_per_split, and writes its result y · stride elements on.
struct SplitK {
  i64 k_per_split;
  i64 stride;

  __device__ i64 begin() const { return blockIdx.y * k_per_split; }
  __device__ i64 length(const Problem& problem) const {
    return min(k_per_split, problem.k - begin());
  }
};

struct TilePosition {
  i64 row;
  i64 column;
};

// The `index`-th of rows x columns tiles, going down bands of `band_rows` so that the tiles in
// flight together share their operands in the L2 cache.
__device__ __forceinline__ TilePosition banded_tile(u32 band_rows, u32 index, u32 rows,
                                                    u32 columns) {
  const u32 band = index / columns / band_rows;
  const u32 within = index - band * band_rows * columns;
  const u32 height = min(rows - band * band_rows, band_rows);
  return {band * band_rows + within % height, within / height};
}

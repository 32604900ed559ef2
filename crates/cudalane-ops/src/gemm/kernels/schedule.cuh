// The tiles of C that one block of a tensor-core kernel computes.
#pragma once

#include "fallback.cuh"
#include "patch.cuh"

// Each stage of a pipeline holds this much of k.
constexpr int K_BLOCK = 32;
constexpr int K_BLOCK_BYTES = K_BLOCK * sizeof(float);

// Blocks are persistent, and take tiles of ROWS x COLUMNS in turn. Given `flags`, they pass over
// each tile in which no patch was rejected.
template <int ROWS, int COLUMNS>
struct Schedule {
  static constexpr int BAND_ROWS = 16;

  const Problem& problem;
  const TileFlags* flags;
  u32 index = blockIdx.x;

  __device__ explicit Schedule(const Problem& problem, const TileFlags* flags = nullptr)
      : problem(problem), flags(flags) {
    skip_finished();
  }

  __device__ u32 down() const { return ceil_div<u32>(problem.a.rows, ROWS); }
  __device__ u32 across() const { return ceil_div<u32>(problem.b.rows, COLUMNS); }
  __device__ bool more() const { return index < down() * across() * u32(problem.batches); }

  __device__ void advance() {
    index += gridDim.x;
    skip_finished();
  }

  __device__ Corner tile() const {
    const u32 per_batch = down() * across();
    const TilePosition position = banded_tile(BAND_ROWS, index % per_batch, down(), across());
    return {index / per_batch, u32(position.row) * ROWS, u32(position.column) * COLUMNS};
  }

 private:
  __device__ void skip_finished() {
    if (flags == nullptr) return;
#pragma unroll 1
    for (; more(); index += gridDim.x) {
      const uint4 all = flags[index].all;
      if (all.x | all.y | all.z | all.w) return;
    }
  }
};

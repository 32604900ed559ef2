// hopper.cu's request that tiled.cu compute some rows again.
#pragma once

#include "problem.cuh"

// The first word, zero at the start, says whether there are any. Then each head has a word for
// every ROWS rows.
struct Redo {
  static constexpr u32 ROWS = 64;
  u32* words;

  __device__ __forceinline__ u32& any() const { return words[0]; }

  __device__ __forceinline__ u32& at(const Problem& problem, u64 head, u32 row) const {
    return words[1 + head * ceil_div(problem.rows, ROWS) + row / ROWS];
  }
};

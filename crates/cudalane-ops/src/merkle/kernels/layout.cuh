// How matrices and trees lie in memory.
#pragma once

#include "base.cuh"

constexpr int DIGEST = 8;
// One launch takes this many matrices.
constexpr int MOST_MATRICES = 16;

struct Strided {
  const u32* data;
  u64 columns, row_stride, column_stride;
};

// A tree's layers follow each other, leaves first. This is the number of digests stored for a layer
// of `nodes`: a zero digest follows an odd number, except the root.
__device__ __forceinline__ u64 padded(u64 nodes) { return nodes == 1 ? 1 : nodes + nodes % 2; }

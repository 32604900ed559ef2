// The chunks of a thread, in kernels whose threads share nothing.
//
// A block covers blockDim.y rows, and BATCH * blockDim.x chunks of each. team.rs makes the grid.
#pragma once

#include "base.cuh"

struct Tiling {
  u64 rows, chunks;
  // How many blocks lie side by side along a row.
  u64 across;
};

struct Tile {
  u64 row, first;
  // From `first` to the end of the row or of the tile.
  u32 left;

  __device__ __forceinline__ explicit Tile(const Tiling& tiling) {
    const u32 across = tiling.across, span = BATCH * blockDim.x;
    row = u64(blockIdx.x / across) * blockDim.y + threadIdx.y;
    first = u64(blockIdx.x % across) * span + threadIdx.x;
    left = row < tiling.rows && first < tiling.chunks ? min(tiling.chunks - first, u64(span)) : 0;
  }

  // This thread's first chunk of a matrix.
  template <typename T>
  __device__ __forceinline__ T* start(T* matrix, u64 stride) const {
    return matrix + row * stride + first;
  }

  template <typename T>
  __device__ __forceinline__ void load(const T* start, T (&batch)[BATCH]) const {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      batch[i] = T{};
      if (i * blockDim.x < left) batch[i] = start[i * blockDim.x];
    }
  }

  // Stores chunk(i) for each i of the batch that lies within the matrix.
  template <typename T, typename F>
  __device__ __forceinline__ void store(T* start, F chunk) const {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i * blockDim.x < left) start[i * blockDim.x] = chunk(i);
    }
  }
};

// Filters as the tensor cores read them: [group][slab][output channel] rows of 128 bytes.
//
// A row holds SLAB depths: their high parts, then their low parts, swizzled. Channels are padded
// with zeros to a multiple of PACKED_CHANNELS, and the depth to a multiple of PACKED_DEPTH.
#pragma once

#include "split_tf32.cuh"
#include "wgmma_tf32.cuh"

constexpr int SLAB = SWIZZLE_ROW_BYTES / sizeof(float) / 2;
constexpr int PACKED_CHANNELS = 8;
constexpr int PACKED_DEPTH = 2 * SLAB;

struct Packing {
  int slabs;
  int rows;

  __device__ Packing(int outputs, int depth)
      : slabs(ceil_div(depth, PACKED_DEPTH) * (PACKED_DEPTH / SLAB)),
        rows(ceil_div(outputs, PACKED_CHANNELS) * PACKED_CHANNELS) {}

  // In bytes.
  __device__ i64 offset(i64 group, int slab, int row) const {
    return ((group * slabs + slab) * rows + row) * SWIZZLE_ROW_BYTES;
  }
};

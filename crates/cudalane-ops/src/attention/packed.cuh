// K and V as the tensor-core kernel reads them.
//
// Each channel of each head is scaled by the power of two that brings its largest magnitude to
// [2^14, 2^15), and split into f16 parts. A head is a run of tiles, K's and V's by turns, of
// TILE_KEYS keys each. A tile is its high slabs and then its low slabs, and a slab is 64 channels
// of every key in wgmma's swizzled layout. So one linear copy puts a tile in shared memory.
// Channels and keys past the end are zero.
//
// The build defines SLABS and TILE_KEYS.
#pragma once

#include "problem.cuh"
#include "split_f16.cuh"
#include "wgmma.cuh"

constexpr u32 SLAB_CHANNELS = SWIZZLE_ROW_BYTES / 2;
constexpr u32 CHANNELS = SLABS * SLAB_CHANNELS;
constexpr u32 SLAB_BYTES = TILE_KEYS * SWIZZLE_ROW_BYTES;
constexpr u32 PART_BYTES = SLABS * SLAB_BYTES;
constexpr u32 TILE_BYTES = 2 * PART_BYTES;

enum Operand : u32 { KEYS, VALUES, OPERANDS };

// The largest magnitude_bits() in each channel of one head.
struct __align__(16) ChannelRanges {
  u32 largest[OPERANDS][CHANNELS];
};

// The offset in bytes of a head's first tile.
__device__ __forceinline__ u64 packed_head(const Problem& problem, u64 head) {
  return head * ceil_div<u32>(problem.keys, TILE_KEYS) * (OPERANDS * TILE_BYTES);
}

// The offset in bytes of an element within the slabs of one part, which have ROWS rows.
template <u32 ROWS>
__device__ __forceinline__ u32 slab_offset(u32 row, u32 channel) {
  return (channel / SLAB_CHANNELS * ROWS + row) * SWIZZLE_ROW_BYTES +
         swizzled_offset(row, channel % SLAB_CHANNELS / 8) + channel % 8 * 2;
}

// K and V as hopper.cu reads them.
//
// Each channel of each head is scaled by the power of two that brings its largest magnitude to
// [2^14, 2^15), and split into f16 parts. A head is a run of tiles, K's and V's by turns, of
// TILE_KEYS keys each. A tile is its high subtiles and then its low subtiles, and a subtile is 64
// channels of every key in wgmma's swizzled layout. So one linear copy puts a tile in shared
// memory. Channels past the end are zero, and so are the keys that no query sees. Tiles that have
// only such keys are not written.
//
// The build defines SUBTILES and TILE_KEYS.
#pragma once

#include "problem.cuh"
#include "split_f16.cuh"
#include "wgmma.cuh"

constexpr u32 SUBTILE_CHANNELS = SWIZZLE_ROW_BYTES / 2;
constexpr u32 CHANNELS = SUBTILES * SUBTILE_CHANNELS;
constexpr u32 SUBTILE_BYTES = TILE_KEYS * SWIZZLE_ROW_BYTES;
constexpr u32 PART_BYTES = SUBTILES * SUBTILE_BYTES;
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

// The offset in bytes of an element within the subtiles of one part, which have ROWS rows.
template <u32 ROWS>
__device__ __forceinline__ u32 subtile_offset(u32 row, u32 channel) {
  return (channel / SUBTILE_CHANNELS * ROWS + row) * SWIZZLE_ROW_BYTES +
         swizzled_offset(row, channel % SUBTILE_CHANNELS / 8) + channel % 8 * 2;
}

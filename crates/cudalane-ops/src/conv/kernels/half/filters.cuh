// 16-bit filters as the tensor cores read them: [group][k-block][output channel] rows of 128 bytes.
//
// k runs over chunks of input channels, then over the filter's taps, and last over the chunk. A
// chunk is 1, 2, 4 or 8 pieces of eight channels, and is padded with zeros to whole k-blocks. A row
// holds a k-block's eight pieces in TMA's 128-byte swizzle, which suits ldmatrix too.
//
// The rows are padded to whole sets of 32, and shuffled within a set so that a thread's sums are
// those of eight neighbouring channels.
#pragma once

#include "base.cuh"

using Bits = unsigned short;

constexpr int ROW_BYTES = 128;
constexpr int PIECE_BYTES = 16;
constexpr int PIECE = PIECE_BYTES / sizeof(Bits);
constexpr int BLOCK_PIECES = ROW_BYTES / PIECE_BYTES;
// A product takes two pieces of k.
constexpr int STEPS = BLOCK_PIECES / 2;
constexpr int CHANNEL_SET = 32;

// filters.rs has its twin. `inputs`, `rows` and `k_blocks` are those of one group.
struct Packing {
  int inputs;
  int taps;
  int rows;
  int k_blocks;
  int chunk_blocks;
  // A chunk has 2^piece_bits pieces.
  int piece_bits;

  __device__ __forceinline__ int pieces() const { return 1 << piece_bits; }

  // In bytes.
  __device__ __forceinline__ i64 offset(i64 group, int k_block, int row) const {
    return ((group * k_blocks + k_block) * rows + row) * ROW_BYTES;
  }
};

__device__ __forceinline__ int channel_of_row(int row) {
  return row / CHANNEL_SET * CHANNEL_SET + row % 8 / 2 * 8 + row % CHANNEL_SET / 8 * 2 + row % 2;
}

// Where `piece` of `row` lies within that row, in bytes.
__device__ __forceinline__ u32 piece_offset(u32 row, u32 piece) {
  return (piece ^ row % 8) * PIECE_BYTES;
}

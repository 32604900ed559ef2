// The epilogue of hopper.cu for an aligned 16-bit C, in which TMA moves every matrix.
//
// A warp finishes its 16 rows of a tile in registers, and rounds them a piece at a time into
// buffers of its own, from where TMA stores them. One matrix may be added last: the old C or the
// residual. It arrives in the same buffers while the tile is multiplied.
#pragma once

#include "output.cuh"
#include "tensor_map.cuh"
#include "wgmma_half.cuh"

constexpr int SUMS = TILE_COLUMNS / 2;
constexpr int PIECE_COLUMNS = SIDE % SWIZZLE_ROW == 0 ? SWIZZLE_ROW : SWIZZLE_ROW / 2;
constexpr int PIECES = TILE_COLUMNS / PIECE_COLUMNS;
constexpr int PIECE_ROW_BYTES = PIECE_COLUMNS * sizeof(Element);
constexpr int PIECE_BYTES = PATCH_ROWS * PIECE_ROW_BYTES;
constexpr int BUFFERS = TILE_COLUMNS > 128 ? PIECES / 2 : PIECES;

using Sums = float[SUMS];

// sums = alpha · sums + bias, and then the activation and the gate.
__device__ __forceinline__ void finish_sums(Sums& sums, const Element* bias, const Problem& problem,
                                            const Corner& tile) {
  if (bias != nullptr) {
    const int rows = int(problem.b.rows) << problem.gated, own = threadIdx.x % 4 * 2;
    u32 pairs[SUMS / 4];
#pragma unroll
    for (int i = 0; i < SUMS / 4; ++i) {
      const int row = b_row(problem, tile, i * MMA_N) + own;
      pairs[i] = row < rows ? *reinterpret_cast<const u32*>(bias + row) : 0;
    }
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      const float2 pair = widen_pair<Element>(pairs[i / 4]);
      sums[i] = fmaf(problem.alpha, sums[i], i % 2 ? pair.y : pair.x);
    }
  } else if (problem.alpha != 1.0f) {
#pragma unroll
    for (float& sum : sums) sum *= problem.alpha;
  }
  if (problem.activation != IDENTITY) {
    // The sums rotate through one copy of the activations. Half a turn swaps a gate and its value.
    constexpr int COUNT = SUMS > 64 ? SUMS / 4 : SUMS / 2;
#pragma unroll 1
    for (int done = 0; done < SUMS >> problem.gated; done += COUNT) {
      float first[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) first[i] = sums[i];
      activate_all(first, problem.activation);
#pragma unroll
      for (int i = 0; i < SUMS; ++i)
        sums[i] = i + COUNT < SUMS ? sums[i + COUNT] : first[i % COUNT];
    }
  }
  if (problem.gated) {
#pragma unroll
    for (int i = 0; i < SUMS / 2; ++i) sums[i] *= sums[SUMS / 2 + i];
  }
}

// One warp's buffers. Its first lane makes the copies.
struct TileWriter {
  const TensorMap &c, &addend;
  u32 buffers;
  Mbarrier& arrived;
  int pieces;
  // Of the addend, and zero if there is none.
  float factor;
  u32 parity = 0;

  // Before the product, requests the addend of the 16 rows at `corner`.
  __device__ __forceinline__ void start(const Corner& corner) {
    if (factor == 0.0f) return;
    request(corner, 0);
    const int piece = BUFFERS + threadIdx.x % WARP;
    if (BUFFERS < PIECES && piece < pieces) {
      prefetch_tile(addend, {corner.column + piece * PIECE_COLUMNS, corner.row, corner.batch});
    }
    __syncwarp();
  }

  __device__ __forceinline__ void write(Sums& sums, const Corner& corner) {
    const u32 lane = threadIdx.x % WARP;
    const u32 unswizzled = lane % PATCH_ROWS * PIECE_ROW_BYTES + lane / PATCH_ROWS * 16;
    const u32 own = unswizzled ^ unswizzled / 128 % (PIECE_ROW_BYTES / 16) * 16;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      if (piece == pieces) break;
      const u32 buffer = buffers + piece % BUFFERS * PIECE_BYTES;
      float* const x = sums + piece * PIECE_COLUMNS / 2;
      u32 words[PIECE_COLUMNS / 16][4];
      if (factor != 0.0f) {
        if (piece == BUFFERS) request(corner, piece);
        if (piece % BUFFERS == 0) arrived.wait(parity++ % 2);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < PIECE_COLUMNS / 16; ++i)
          load_matrices(words[i], buffer + (own ^ i * 32));
#pragma unroll
        for (int i = 0; i < PIECE_COLUMNS / 4; ++i) {
          const float2 pair = widen_pair<Element>(words[i / 4][i % 4]);
          x[2 * i] = fmaf(factor, pair.x, x[2 * i]);
          x[2 * i + 1] = fmaf(factor, pair.y, x[2 * i + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < PIECE_COLUMNS / 4; ++i) {
        words[i / 4][i % 4] = narrow_pair<Element>(x[2 * i], x[2 * i + 1]);
      }
      // Only the lane that stored has anything to wait for.
      if (piece == 0) wait_for_tile_stores<0>();
      if (piece >= BUFFERS) wait_for_tile_stores<BUFFERS - 1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < PIECE_COLUMNS / 16; ++i)
        store_matrices(buffer + (own ^ i * 32), words[i]);
      publish_to_tma();
      __syncwarp();
      if (lane == 0) {
        store_tile(buffer, c, {corner.column + piece * PIECE_COLUMNS, corner.row, corner.batch});
        commit_tile_stores();
      }
    }
  }

 private:
  // Fills the buffers with the addend, from piece `first` on.
  __device__ __forceinline__ void request(const Corner& corner, int first) {
    if (threadIdx.x % WARP != 0) return;
    const int count = min(pieces - first, BUFFERS);
    wait_for_tile_stores<0>();
    arrived.arrive_expecting(count * PIECE_BYTES);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int column = corner.column + (first + i) * PIECE_COLUMNS;
      load_tile(buffers + i * PIECE_BYTES, addend, {column, corner.row, corner.batch}, arrived);
    }
  }
};

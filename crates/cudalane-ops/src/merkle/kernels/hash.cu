// Hashes the rows of matrices, and the layers of a Merkle tree above them. A thread has one state.
#include "layout.cuh"
#include "permutation.cuh"
#include "words.cuh"

constexpr int THREADS = 128;
constexpr int RATE = WIDTH - DIGEST;

// kernels/rows.rs declares the same struct and documents its fields.
struct Rows {
  Strided matrices[MOST_MATRICES];
  u64 height;
  u32 count, filled, resumes, pauses;
};

// Each thread runs the sponge over one row of each matrix. A permutation takes so long that other
// warps hide the loads in any layout. `paused` holds the states between launches, word by word.
extern "C" __global__ void __launch_bounds__(THREADS)
    merkle_rows(const __grid_constant__ Rows rows, u32* paused, u32* digests,
                const __grid_constant__ Schedule schedule) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const u64 row = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (row >= rows.height) return;
  State x;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) x[i] = rows.resumes ? paused[i * rows.height + row] : 0;

  u64 column = 0;
  for (u32 index = 0, filled = rows.filled;; filled = 0) {
    while (filled < RATE && index < rows.count) {
      const Strided& matrix = rows.matrices[index];
      const u32 taken = min(matrix.columns - column, u64(RATE - filled));
      const u32* from =
          matrix.data + row * matrix.row_stride + (column - filled) * matrix.column_stride;
#pragma unroll
      for (u32 i = 0; i < RATE; ++i, from += matrix.column_stride) {
        if (i - filled < taken) x[i] = *from;
      }
      filled += taken, column += taken;
      if (column == matrix.columns) ++index, column = 0;
    }
    if (filled == 0 || (filled < RATE && rows.pauses)) break;
    permute(x, schedule);
  }

  if (rows.pauses) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) paused[i * rows.height + row] = x[i];
  } else {
    store_words<DIGEST>(digests + row * DIGEST, x, is_aligned(digests, 16));
  }
}

// Computes `count` layers above the one at `layer`, which has `nodes` digests. A block halves its
// part of each layer, so `count` is at most log2(THREADS) + 1.
//
// If bit i of `joins` is set, the i-th new layer takes in a digest of rows at each node. Those
// digests follow each other in `joining`.
extern "C" __global__ void __launch_bounds__(THREADS)
    merkle_layers(u32* layer, u64 nodes, u32 count, u32 joins, const u32* joining,
                  const __grid_constant__ Schedule schedule) {
  allow_next_kernel();
  wait_for_previous_kernel();
#pragma unroll 1
  for (u32 level = 0; level < count; ++level) {
    // The children are this block's own writes.
    if (level > 0) __syncthreads();
    const u32* children = layer;
    layer += padded(nodes) * DIGEST;
    nodes = ceil_div<u64>(nodes, 2);
    const u32 share = THREADS >> level, steps = 1 + (joins >> level & 1);
    const u64 node = u64(blockIdx.x) * share + threadIdx.x;
    if (threadIdx.x < share && node < nodes) {
      State x;
      load_words<DIGEST>(x, children + 2 * node * DIGEST);
#pragma unroll 1
      for (u32 step = 0; step < steps; ++step) {
        const u32* right = step == 0 ? children + (2 * node + 1) * DIGEST : joining + node * DIGEST;
        load_words<DIGEST>(x + DIGEST, right);
#pragma unroll
        for (int i = 2 * DIGEST; i < WIDTH; ++i) x[i] = 0;
        permute(x, schedule);
      }
      store_words<DIGEST>(layer + node * DIGEST, x);
      if (node + 1 == nodes && nodes < padded(nodes)) {
        const u32 zeros[DIGEST] = {};
        store_words<DIGEST>(layer + nodes * DIGEST, zeros);
      }
    }
    if (steps == 2) joining += nodes * DIGEST;
  }
}

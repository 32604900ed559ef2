// Portable GEMM in f32 multiply-adds.
//
// A block computes a tile of TILE_ROWS x TILE_COLUMNS, and each thread THREAD_ROWS x THREAD_COLUMNS
// of a tile, in squares of 4 x 4 spread evenly over it. The operands pass through registers into
// two shared buffers, TILE_K at a time, so that the next k-block's loads are in flight while this
// one multiplies. A warp's squares lie side by side and form panes. Results leave a pane at a time
// through shared memory, so that stores are coalesced whatever the alignment of C.
//
// With split-K, each split writes a matrix of its own, and reduce.cu adds them up.

#include "epilogue.cuh"
#include "tiled_input.cuh"

constexpr int THREADS_DOWN = TILE_ROWS / THREAD_ROWS;
constexpr int THREADS_ACROSS = TILE_COLUMNS / THREAD_COLUMNS;
constexpr int THREADS = THREADS_DOWN * THREADS_ACROSS;
// At most 8 lanes lie side by side, so each of a warp's shared loads touches at most 128 bytes.
constexpr int LANES_ACROSS = THREADS_ACROSS < 8 ? THREADS_ACROSS : 8;
constexpr int PANE_COLUMNS = LANES_ACROSS * QUAD;
constexpr int PANE_ROWS = WARP / LANES_ACROSS * QUAD;
constexpr int PANES_ACROSS = THREAD_COLUMNS / QUAD;
constexpr int PANES = THREAD_ROWS / QUAD * PANES_ACROSS;
constexpr int BAND_ROWS = 16;
// Rounding error grows with the length of a running sum, so longer ones go through C in runs. That
// would round a 16-bit C twice, so there the host keeps each split to one run.
constexpr int LONGEST_HALF_RUN = 1 << 17;
constexpr int LONGEST_RUN = IS_HALF ? LONGEST_HALF_RUN : 4608;

using LoaderA = Loader<TILE_ROWS, TILE_K, THREADS>;
using LoaderB = Loader<TILE_COLUMNS, TILE_K, THREADS>;
using Sums = float[THREAD_ROWS][THREAD_COLUMNS];

struct alignas(16) Buffer {
  float a[LoaderA::FLOATS];
  float b[LoaderB::FLOATS];
};

union Shared {
  Buffer buffers[2];
  float panes[THREADS / WARP][PANE_ROWS * PANE_COLUMNS];
};

// The corner, within the tile, of this warp's pane `pane`.
__device__ __forceinline__ int pane_row(int pane) {
  const int warp_row = threadIdx.x / WARP / (THREADS_ACROSS / LANES_ACROSS);
  return warp_row * PANE_ROWS + pane / PANES_ACROSS * THREADS_DOWN * QUAD;
}

__device__ __forceinline__ int pane_column(int pane) {
  const int warp_column = threadIdx.x / WARP % (THREADS_ACROSS / LANES_ACROSS);
  return warp_column * PANE_COLUMNS + pane % PANES_ACROSS * THREADS_ACROSS * QUAD;
}

// The corner, within a pane, of this thread's square.
__device__ __forceinline__ int square_row() { return threadIdx.x % WARP / LANES_ACROSS * QUAD; }
__device__ __forceinline__ int square_column() { return threadIdx.x % LANES_ACROSS * QUAD; }

// This thread's rows and columns at one k.
struct Fragment {
  alignas(16) float a[THREAD_ROWS];
  alignas(16) float b[THREAD_COLUMNS];

  __device__ __forceinline__ void read(const float* own_a, const float* own_b, u32 k) {
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i += QUAD) {
      *reinterpret_cast<float4*>(a + i) =
          *reinterpret_cast<const float4*>(own_a + LoaderA::offset(k) + i * THREADS_DOWN);
    }
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS; j += QUAD) {
      *reinterpret_cast<float4*>(b + j) =
          *reinterpret_cast<const float4*>(own_b + LoaderB::offset(k) + j * THREADS_ACROSS);
    }
  }

  // Columns are walked up and down, so each multiply-add shares an operand with the one before.
  __device__ __forceinline__ void multiply(Sums& sums) const {
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS; ++j) {
#pragma unroll
      for (int step = 0; step < THREAD_ROWS; ++step) {
        const int i = j % 2 ? THREAD_ROWS - 1 - step : step;
        sums[i][j] = fmaf(a[i], b[j], sums[i][j]);
      }
    }
  }
};

__device__ __forceinline__ void multiply_run(Sums& sums, Buffer* buffers, LoaderA a, LoaderB b,
                                             int length) {
  // Stores the k-block that is in registers, and starts to load the one after it. Loads that end an
  // iteration cannot be sunk towards their uses by the compiler.
  const auto rotate = [&](int buffer, int left) {
    a.store(buffers[0].a + buffer);
    b.store(buffers[0].b + buffer);
    if (left > 0) {
      a.load(left);
      b.load(left);
    }
    __syncthreads();
  };
  a.load(length);
  b.load(length);
  __syncthreads();
  rotate(0, length - TILE_K);

  const float* own_a = buffers[0].a + pane_row(0) + square_row();
  const float* own_b = buffers[0].b + pane_column(0) + square_column();
  Fragment fragments[2];
  fragments[0].read(own_a, own_b, 0);
  int buffer = 0;
#pragma unroll 1
  for (; length > TILE_K; length -= TILE_K) {
#pragma unroll
    for (int k = 0; k < TILE_K; ++k) {
      if (k == TILE_K - 1) {
        buffer ^= sizeof(Buffer) / sizeof(float);
        rotate(buffer, length - 2 * TILE_K);
      }
      fragments[(k + 1) % 2].read(own_a + buffer, own_b + buffer, (k + 1) % TILE_K);
      fragments[k % 2].multiply(sums);
    }
  }
  // The last k-block stops at the first pair of k that is all padding.
#pragma unroll 1
  for (u32 k = 0; k < length; k += 2) {
    fragments[1].read(own_a + buffer, own_b + buffer, k + 1);
    fragments[0].multiply(sums);
    fragments[0].read(own_a + buffer, own_b + buffer, (k + 2) % TILE_K);
    fragments[1].multiply(sums);
  }
  __syncthreads();
}

// Puts this thread's square of pane `pane` into `staged`, with no run-time index into `sums`.
__device__ __forceinline__ void stage_pane(const Sums& sums, int pane, float* staged) {
  // Vector stores would tie the sums to aligned registers, whose banks clash in the main loop.
  volatile float* square = staged + square_row() * PANE_COLUMNS + square_column();
#pragma unroll
  for (int candidate = 0; candidate < PANES; ++candidate) {
    if (candidate != pane) continue;
#pragma unroll
    for (int i = 0; i < QUAD; ++i) {
      const float* quad =
          &sums[candidate / PANES_ACROSS * QUAD + i][candidate % PANES_ACROSS * QUAD];
#pragma unroll
      for (int j = 0; j < QUAD; ++j) square[i * PANE_COLUMNS + j] = quad[j];
    }
  }
}

// Adds a staged pane to beta · C from element `offset` on, where `rows` x `columns` are left.
__device__ __forceinline__ void write_pane(const float* staged, const Output& output, i64 offset,
                                           i64 column, int rows, int columns,
                                           const Problem& problem, float beta, bool fused) {
  constexpr int ROWS_AT_ONCE = WARP / PANE_COLUMNS;
  constexpr int COUNT = PANE_ROWS / ROWS_AT_ONCE;
  const int lane = threadIdx.x % WARP;
  const int own_rows = lane % PANE_COLUMNS < columns ? rows - lane / PANE_COLUMNS : 0;
  const i64 step = ROWS_AT_ONCE * problem.c_row_stride;
  offset += lane / PANE_COLUMNS * problem.c_row_stride + lane % PANE_COLUMNS;
  if (fused || IS_HALF) {
#pragma unroll 1
    for (int i = 0; i < COUNT && i * ROWS_AT_ONCE < own_rows; ++i) {
      output.write(problem, offset + i * step, column + lane % PANE_COLUMNS,
                   staged[i * WARP + lane], beta);
    }
    return;
  }
  float* c = output.c + offset;
  // All loads come before the first store, so that they are in flight together.
  float old[COUNT] = {};
  if (beta != 0.0f) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i * ROWS_AT_ONCE < own_rows) old[i] = c[i * step];
    }
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const float value = fmaf(problem.alpha, staged[i * WARP + lane], beta * old[i]);
    if (i * ROWS_AT_ONCE < own_rows) c[i * step] = value;
  }
}

// The grid has a column of blocks for each tile.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_tiled(const Element* a, const Element* b, float* c, const Element* bias,
               const Element* residual, const Problem problem, const SplitK split) {
  __shared__ Shared shared;

  const u32 down = ceil_div<u64>(problem.a.rows, TILE_ROWS);
  const u32 across = ceil_div<u64>(problem.b.rows, TILE_COLUMNS);
  const i64 begin = split.begin(), end = begin + split.length(problem);
  const i64 batch = blockIdx.x / (down * across);
  const TilePosition tile = banded_tile(BAND_ROWS, blockIdx.x % (down * across), down, across);
  const i64 row = tile.row * TILE_ROWS, column = tile.column * TILE_COLUMNS;
  const int rows = min(problem.a.rows - row, i64{TILE_ROWS});
  const int columns = min(problem.b.rows - column, i64{TILE_COLUMNS});
  // Lane p decides whether its warp writes pane p.
  const int lane = threadIdx.x % WARP;
  const u32 panes = __ballot_sync(
      ALL_LANES, lane < PANES && pane_row(lane) < rows && pane_column(lane) < columns);

  wait_for_previous_kernel();
  allow_next_kernel();
  for (i64 run = begin; run < end; run += LONGEST_RUN) {
    Sums sums = {};
    multiply_run(sums, shared.buffers,
                 LoaderA(a + batch * problem.a.batch_stride, problem.a, row, run),
                 LoaderB(b + batch * problem.b.batch_stride, problem.b, column, run),
                 min(end - run, i64{LONGEST_RUN}));

    const Output output{c + blockIdx.y * split.stride, bias, residual};
    const bool fused = output.is_fused(problem) && run + LONGEST_RUN >= end;
    const i64 corner = batch * problem.c_batch_stride + row * problem.c_row_stride + column;
    float* staged = shared.panes[threadIdx.x / WARP];
#pragma unroll 1
    for (u32 left = panes; left != 0; left &= left - 1) {
      const int pane = __ffs(left) - 1;
      stage_pane(sums, pane, staged);
      __syncwarp();
      write_pane(staged, output, corner + pane_row(pane) * problem.c_row_stride + pane_column(pane),
                 column + pane_column(pane), rows - pane_row(pane), columns - pane_column(pane),
                 problem, run == begin ? problem.beta : 1.0f, fused);
      __syncwarp();
    }
  }
}

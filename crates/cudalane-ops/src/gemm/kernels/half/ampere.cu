// GEMM in bf16 or f16 with mma.sync, from operands that are aligned to 16 bytes.
//
// A block of four warps computes a tile of TILE_ROWS x TILE_COLUMNS. All threads stream k-blocks
// into a ring of STAGES with cp.async, as they are stored, and ldmatrix transposes what is
// MN-major. The layouts are decided at run time, so one loop serves all four. A warp has a run of
// 32 columns from each side of the tile, PATCHES patches tall. The grid's rows are split-K.

#include "cp_async.cuh"
#include "mma_half.cuh"
#include "output.cuh"

constexpr int K_BLOCK = 32;
constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int WARPS_ACROSS = SIDE / PATCH_COLUMNS;
constexpr int PATCHES = TILE_ROWS / PATCH_ROWS / (WARPS / WARPS_ACROSS);
// A fragment is 16 rows of an operand by 16 of k.
constexpr int B_FRAGMENTS = 2 * PATCH_COLUMNS / 16;
constexpr int CHUNK_BYTES = 16;
constexpr int VECTOR = VECTOR_LENGTH<Element>;
constexpr int A_BYTES = TILE_ROWS * K_BLOCK * sizeof(Element);
constexpr int STAGE_BYTES = A_BYTES + TILE_COLUMNS * K_BLOCK * sizeof(Element);
constexpr int SHARED_BYTES = STAGES * STAGE_BYTES;

// Where the 8 elements from (row, k) on lie in a k-block of ROWS, along whichever is contiguous.
// The swizzles free cp.async and ldmatrix of bank conflicts.
template <int ROWS>
__device__ __forceinline__ u32 chunk_offset(bool k_major, u32 row, u32 k) {
  return CHUNK_BYTES * (k_major ? row * (K_BLOCK / VECTOR) + (k / VECTOR ^ row / 2 % 4)
                                : k * (ROWS / VECTOR) + (row / VECTOR ^ k % 8));
}

// One thread's copies of an operand's k-blocks.
template <int ROWS>
struct Feed {
  static constexpr int COPIES = ROWS * K_BLOCK / VECTOR / THREADS;

  const Element* sources[COPIES];
  // How much of each chunk lies within the operand's rows.
  int bytes[COPIES];
  i64 advance;
  int k, k_step, bytes_per_k;
  u32 place;

  // `row_at` gives the operand's row for each of the tile's, and the operand has `rows`.
  template <typename RowAt>
  __device__ Feed(const Element* matrix, const Operand& operand, int rows, RowAt row_at) {
    constexpr int ALONG_K = K_BLOCK / VECTOR, ALONG_ROWS = ROWS / VECTOR;
    const bool k_major = operand.k_stride == 1;
    const int first_row = k_major ? threadIdx.x / ALONG_K : threadIdx.x % ALONG_ROWS * VECTOR;
    k = k_major ? threadIdx.x % ALONG_K * VECTOR : threadIdx.x / ALONG_ROWS;
    k_step = k_major ? 0 : THREADS / ALONG_ROWS;
    bytes_per_k = k_major ? sizeof(Element) : CHUNK_BYTES;
    place = chunk_offset<ROWS>(k_major, first_row, k);
    advance = operand.k_stride * K_BLOCK;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int row = row_at(first_row + (k_major ? i * THREADS / ALONG_K : 0));
      sources[i] = matrix + row * operand.row_stride + (k + i * k_step) * operand.k_stride;
      const int inside = min(max(rows - row, 0), VECTOR);
      bytes[i] = k_major && inside > 0 ? CHUNK_BYTES : inside * sizeof(Element);
    }
  }

  // Requests the next k-block, with zeros from k = `left` on.
  __device__ __forceinline__ void copy(u32 to, int left) {
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int by_k = max(min(left, K_BLOCK) - k - i * k_step, 0) * bytes_per_k;
      copy_vector_async(to + place + i * THREADS * CHUNK_BYTES, sources[i], min(by_k, bytes[i]));
      sources[i] += advance;
    }
  }
};

// One lane's reads of COUNT fragments from a k-block of ROWS.
template <int ROWS, int COUNT>
struct Reader {
  u32 offsets[COUNT];
  // Turns an offset into that of the second 16 of k.
  u32 flip;
  bool k_major;

  // `lower` and `later` say which 8 rows and which 8 of k this lane's matrix has.
  template <typename RowOf>
  __device__ Reader(const Operand& operand, u32 lower, u32 later, RowOf row_of) {
    k_major = operand.k_stride == 1;
    flip = chunk_offset<ROWS>(k_major, 0, MMA_K_F16);
    const u32 line = threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      offsets[i] = chunk_offset<ROWS>(k_major, row_of(i) + 8 * lower + (k_major ? line : 0),
                                      8 * later + (k_major ? 0 : line));
    }
  }

  __device__ __forceinline__ void read(u32 (&fragments)[COUNT][4], u32 from, int step) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u32 row = from + (offsets[i] ^ step * flip);
      if (k_major) {
        load_matrices(fragments[i], row);
      } else {
        load_matrices_transposed(fragments[i], row);
      }
    }
  }
};

using Sums = float[PATCHES][2 * B_FRAGMENTS][4];

struct Fragments {
  u32 a[PATCHES][4], b[B_FRAGMENTS][4];

  __device__ __forceinline__ void multiply(Sums& sums) const {
#pragma unroll
    for (int j = 0; j < 2 * B_FRAGMENTS; ++j) {
#pragma unroll
      for (int i = 0; i < PATCHES; ++i) {
        mma_half<Element>(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }
};

// The grid has a column of blocks for each tile.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_half(const Element* a, const Element* b, float* c, const Element* bias,
              const Element* residual, const Problem problem, const SplitK split,
              const Tiling tiling) {
  extern __shared__ __align__(128) u8 memory[];
  const u32 ring = shared_address(memory);
  const Corner tile = tiling.corner(problem, blockIdx.x, 0);
  const auto start = [&](const Operand& operand) {
    return tile.batch * operand.batch_stride + split.begin() * operand.k_stride;
  };
  Feed<TILE_ROWS> feed_a(a + start(problem.a), problem.a, problem.a.rows,
                         [&](int place) { return tile.row + place; });
  Feed<TILE_COLUMNS> feed_b(b + start(problem.b), problem.b, problem.b.rows << problem.gated,
                            [&](int place) { return b_row(problem, tile, place); });
  const int warp = warp_uniform(threadIdx.x / WARP), matrix = threadIdx.x % WARP / 8;
  const int row = warp / WARPS_ACROSS * PATCHES * PATCH_ROWS, run = warp % WARPS_ACROSS;
  const Reader<TILE_ROWS, PATCHES> read_a(problem.a, matrix % 2, matrix / 2,
                                          [&](int i) { return row + i * PATCH_ROWS; });
  const Reader<TILE_COLUMNS, B_FRAGMENTS> read_b(problem.b, matrix / 2, matrix % 2, [&](int i) {
    return i / 2 * SIDE + run * PATCH_COLUMNS + i % 2 * 16;
  });

  int unrequested = split.length(problem);
  const int k_blocks = ceil_div(unrequested, K_BLOCK);
  const auto request = [&](u32 stage) {
    if (unrequested > 0) {
      feed_a.copy(ring + stage, unrequested);
      feed_b.copy(ring + stage + A_BYTES, unrequested);
    }
    unrequested -= K_BLOCK;
    commit_async_copies();
  };
  Fragments fragments[2];
  const auto read = [&](u32 stage, int step) {
    read_a.read(fragments[step].a, ring + stage, step);
    read_b.read(fragments[step].b, ring + stage + A_BYTES, step);
  };

  wait_for_previous_kernel();
  allow_next_kernel();
  u32 stage = 0, idle = 0;
#pragma unroll 1
  for (; idle < SHARED_BYTES - STAGE_BYTES; idle += STAGE_BYTES) request(idle);
  wait_for_async_groups<STAGES - 2>();
  __syncthreads();
  read(stage, 0);
  Sums sums = {};
#pragma unroll 1
  for (int block = 0; block < k_blocks; ++block) {
    read(stage, 1);
    request(idle);
    fragments[0].multiply(sums);
    wait_for_async_groups<STAGES - 2>();
    __syncthreads();
    idle = stage;
    stage = stage == SHARED_BYTES - STAGE_BYTES ? 0 : stage + STAGE_BYTES;
    read(stage, 0);
    fragments[1].multiply(sums);
  }

  // The sums rotate through one copy of the epilogue.
  const Output output{c + blockIdx.y * split.stride, bias, residual};
#pragma unroll 1
  for (int i = 0; i < PATCHES; ++i) {
    PatchSums sides[2];
#pragma unroll
    for (int j = 0; j < 2 * PATCH_SUMS; ++j) {
      sides[j / PATCH_SUMS][j % PATCH_SUMS] = sums[0][j / 4][j % 4];
#pragma unroll
      for (int next = 1; next < PATCHES; ++next)
        sums[next - 1][j / 4][j % 4] = sums[next][j / 4][j % 4];
    }
#pragma unroll 1
    for (int side = 0; side < (problem.gated ? 1 : 2); ++side) {
      const int column = tile.column + side * SIDE + run * PATCH_COLUMNS;
      write_patch(sides[0], sides[1], {tile.batch, tile.row + row + i * PATCH_ROWS, column}, output,
                  problem, tiling.stores);
#pragma unroll
      for (int j = 0; j < PATCH_SUMS; ++j) sides[0][j] = sides[1][j];
    }
  }
}

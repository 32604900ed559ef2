// A 16-bit product of a few rows of A with a large B, both k-major: the GEMV of decoding.
//
// Reading B is all of the cost, so B is the 16-row operand of mma.sync, and A the 8-column one. A
// block multiplies up to GROUPS of 8 rows of A by TILES of 16 rows of B.
//
// 1. The block's WARPS take turns at k-blocks of 64. So do the blocks of a cluster, in split-K.
// 2. Each warp streams its k-blocks through a cp.async ring of its own, with no block-wide barrier.
//    A B that nothing can write is requested before the previous kernel has ended.
// 3. A lane reads 8 adjacent k of both operands, which permutes k and leaves the sum as it is.
// 4. The warps' sums are added in a fixed order, and go through the epilogue: see output.cuh.
//
// RMSNorm multiplies A by its weight as it is read, and scales the sums at the end.

#include "cp_async.cuh"
#include "mma_half.cuh"
#include "output.cuh"

constexpr int K_BLOCK = 64;
// The 16-byte vectors in a row of a k-block.
constexpr int ROW_VECTORS = K_BLOCK * sizeof(Element) / 16;
// A slot of a ring has these rows: B's, the norm's weight, and then A's.
constexpr int NORM_ROW = TILES * MMA_M;
constexpr int FIRST_A_ROW = NORM_ROW + 1;

// Eight lanes copy a row. Odd rows swap their halves, so that reads have no bank conflicts.
struct Loader {
  const Element *a, *b, *norm_weight;
  const Problem& problem;
  int columns_left, rows_left;
  u32 lane_offset;

  __device__ Loader(const Element* a, const Element* b, const Element* norm_weight,
                    const Problem& problem, const Columns& columns)
      : norm_weight(norm_weight), problem(problem) {
    const int lane = threadIdx.x % WARP, row = lane / ROW_VECTORS;
    this->a = a + blockIdx.y * problem.a.batch_stride + row * problem.a.row_stride;
    this->b =
        b + blockIdx.y * problem.b.batch_stride + (columns.first + row) * problem.b.row_stride;
    columns_left = columns.inside - row;
    rows_left = int(problem.a.rows) - row;
    lane_offset = 16 * (lane ^ row % 2 * 4);
  }

  __device__ __forceinline__ void copy(u32 slot, int row, const Element* source, bool valid) const {
    copy_vector_async(slot + lane_offset + row * ROW_VECTORS * 16, source, valid ? 16 : 0);
  }

  __device__ __forceinline__ void request_b(u32 slot, int k, const Columns& columns) const {
    k += threadIdx.x % ROW_VECTORS * 8;
    const i64 stride = problem.b.row_stride,
              to_lower = (problem.gated ? problem.b.rows : 8) * stride;
    const Element* source = b + k;
    int left = k < problem.k ? columns_left : 0;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
      for (int row = 0; row < 8; row += 4) {
        const Element* const upper = source + row * stride;
        copy(slot, tile * MMA_M + row, upper, row < left);
        copy(slot, tile * MMA_M + row + 8, upper + to_lower, row + columns.per_tile - 8 < left);
      }
      source += columns.per_tile * stride;
      left -= columns.per_tile;
    }
  }

  __device__ __forceinline__ void request_a(u32 slot, int k) const {
    k += threadIdx.x % ROW_VECTORS * 8;
    const bool inside = k < problem.k;
#pragma unroll
    for (int row = 0; row < GROUPS * MMA_N; row += 4) {
      if (row < rows_left)
        copy(slot, FIRST_A_ROW + row, a + row * problem.a.row_stride + k, inside);
    }
    if (norm_weight && threadIdx.x % WARP < ROW_VECTORS)
      copy(slot, NORM_ROW, norm_weight + k, inside);
  }
};

// Adds the products over 32 k of rows g and g + 8 of one operand with row g of the other.
__device__ __forceinline__ void multiply(float (&sums)[4], uint4 upper, uint4 lower, uint4 other) {
  mma_half<Element>(sums, {upper.x, lower.x, upper.y, lower.y}, other.x, other.y);
  mma_half<Element>(sums, {upper.z, lower.z, upper.w, lower.w}, other.z, other.w);
}

__device__ __forceinline__ uint4 multiply_bf16(uint4 left, uint4 right) {
  const auto pair = [](u32 x, u32 y) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(0x80008000u));
    return x;
  };
  return {pair(left.x, right.x), pair(left.y, right.y), pair(left.z, right.z),
          pair(left.w, right.w)};
}

struct Sums {
  float products[TILES][GROUPS][4] = {};
  // A·Aᵀ, whose diagonal has each row's sum of squares.
  float squares[GROUPS][4] = {};

  __device__ __forceinline__ void add(const uint4* slot, int rows, bool has_norm) {
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto read = [&](int first, int row) {
        return slot[(first + row) * ROW_VECTORS + (half ^ row % 2) * 4 + t];
      };
      uint4 inputs[GROUPS];
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        inputs[group] = read(FIRST_A_ROW, min(group * MMA_N + g, rows - 1));
      }
      if (has_norm) {
        const uint4 weights = read(NORM_ROW, 0);
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
          multiply(squares[group], inputs[group], uint4{}, inputs[group]);
          inputs[group] = multiply_bf16(inputs[group], weights);
        }
      }
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const uint4 upper = read(tile * MMA_M, g), lower = read(tile * MMA_M + 8, g);
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
          multiply(products[tile][group], upper, lower, inputs[group]);
        }
      }
    }
  }

  __device__ __forceinline__ void store(float2* part, int rows) const {
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) {
      const int group = i / 2, in_group = 2 * t + i % 2, row = group * MMA_N + in_group;
      if (row >= rows) continue;
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const float (&own)[4] = products[tile][group];
        part[row * PART_ROW + tile * 8 + g] = {own[i % 2], own[2 + i % 2]};
      }
      if (g == in_group) part[row * PART_ROW + PAIRS] = {squares[group][i % 2], 0.0f};
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    gemm_few_rows(const Element* a, const Element* b, const Element* norm_weight, float* c,
                  const Element* bias, const Element* residual,
                  const __grid_constant__ Problem problem, const Options options) {
  extern __shared__ uint4 rings[];
  allow_next_kernel();
  if (options.split_shift > 0) announce_start();

  // In f16, A times the weight could leave the type's range, so the host applies the norm first.
  if (!IS_SAME<Element, bf16>) norm_weight = nullptr;
  const int rows = problem.a.rows, warp = warp_uniform(threadIdx.x / WARP);
  const Columns columns(problem, options);
  const Loader loader(a, b, norm_weight, problem, columns);
  const int slot_vectors = (FIRST_A_ROW + rows) * ROW_VECTORS;
  const int ring_vectors = options.slots * slot_vectors;
  uint4* const ring = rings + warp * ring_vectors;
  const auto slot_address = [&](int slot) { return shared_address(ring + slot * slot_vectors); };
  const int first_k = (columns.split * WARPS + warp) * K_BLOCK, end_k = problem.k;
  const int k_step = WARPS * K_BLOCK << options.split_shift;

  if (!options.b_is_constant) wait_for_previous_kernel();
#pragma unroll 1
  for (int slot = 0, k = first_k; slot < STAGES && k < end_k; ++slot, k += k_step) {
    loader.request_b(slot_address(slot), k, columns);
  }
  wait_for_previous_kernel();
#pragma unroll
  for (int slot = 0; slot < STAGES; ++slot) {
    const int k = first_k + slot * k_step;
    if (k < end_k) loader.request_a(slot_address(slot), k);
    commit_async_copies();
  }
  Writer writer({c, bias, residual}, problem, options, columns);

  Sums sums;
#pragma unroll 1
  for (int slot = 0, k = first_k; k < end_k; slot = slot + 1 < STAGES ? slot + 1 : 0, k += k_step) {
    wait_for_async_groups<STAGES - 1>();
    __syncwarp();
    sums.add(ring + slot * slot_vectors, rows, norm_weight != nullptr);
    __syncwarp();
    if (const int next = k + STAGES * k_step; next < end_k) {
      loader.request_b(slot_address(slot), next, columns);
      loader.request_a(slot_address(slot), next);
    }
    commit_async_copies();
  }

  // The ring is idle now.
  sums.store(reinterpret_cast<float2*>(ring), rows);
  __syncthreads();
  const Parts warps{reinterpret_cast<float2*>(rings), 2 * ring_vectors};
  writer.finish(warps, reinterpret_cast<float2*>(rings + WARPS * ring_vectors),
                norm_weight != nullptr);
}

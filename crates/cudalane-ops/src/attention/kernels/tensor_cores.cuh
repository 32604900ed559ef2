// What the two tensor-core kernels share: the order of their blocks, and the limits of f16.
#pragma once

#include "scores.cuh"

// A thread holds parts of two rows of a product, and shares them with three neighbours.
constexpr int ROW_LANES = 4;

// Brings weights, which are at most one, to the top of f16's range.
constexpr float WEIGHT_SCALE = 0x1p15f;
// V's range error is 2^-40 of its largest element, which is f32's rounding error for weighted sums
// that reach this fraction of it.
constexpr float SMALLEST_SUM = 0x1p-16f;
// Below every score that these kernels do not leave to f32 arithmetic.
constexpr float LOWEST_OFFSET = -0x1p30f;
// An additive mask can give scores of any size. A row whose offset is past this one is left to f32
// arithmetic, and adjust_scores() stops far enough below it that no other row can tell.
constexpr float LARGEST_OFFSET = 0x1p19f;
constexpr float LOWEST_ADJUSTED = -2 * LARGEST_OFFSET * RESCORED_UNIT;

__device__ __forceinline__ bool is_offset_in_range(const Problem& problem, float offset) {
  return !problem.rescores || offset == LOWEST_OFFSET || fabsf(offset) < LARGEST_OFFSET;
}

// One block's rows. Heads go in sections that fit the L2 cache, and within a section the last rows
// go first, because under a causal mask they take longest.
struct Task {
  u32 head;
  u32 first_row;

  __device__ __forceinline__ Task(const Problem& problem, u32 block_rows, u32 section_heads) {
    const u32 row_blocks = ceil_div(problem.rows, block_rows);
    const u32 first_head = blockIdx.x / (section_heads * row_blocks) * section_heads;
    const u32 heads = min(section_heads, static_cast<u32>(problem.heads) - first_head);
    const u32 within = blockIdx.x - first_head * row_blocks;
    head = first_head + within % heads;
    first_row = (row_blocks - 1 - within / heads) * block_rows;
  }
};

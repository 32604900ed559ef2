// The online softmax of rows that lie as the tensor cores' sums do, each over four adjacent lanes.
#pragma once

#include "arrays.cuh"
#include "scores.cuh"

constexpr u32 ROW_LANES = 4;

// The column of this lane's first sum.
__device__ __forceinline__ u32 lane_column() { return threadIdx.x % ROW_LANES * 2; }

// The tensor cores' sums hold two rows for each lane. Of each four sums, the first two belong to
// one (half 0), and the others to the row eight below (half 1). This gives the i-th of a row's.
struct RowOf {
  float* sums;
  int half;

  __device__ __forceinline__ float& operator()(int i) const {
    return sums[i / 2 * 4 + half * 2 + i % 2];
  }
};

// The column of a lane's i-th sum of a row, counted from that of its first.
struct Column {
  __device__ __forceinline__ u32 operator()(int i) const { return i / 2 * 8 + i % 2; }
};

// What turns the results of adjust_scores() into scores in base two.
__device__ __forceinline__ float score_factor(const Problem& problem) {
  return weight_factor(problem, problem.scale * LOG2_E);
}

// adjust_scores() and hide_outside(), for products as the tensor cores leave them.
template <int COUNT, typename Column, typename At>
__device__ __forceinline__ void apply_masks(const Problem& problem, const Head& head, u32 row,
                                            Span visible, u32 first_key, Column column, At at) {
  if (problem.adjusts_scores()) {
    // A product that overflowed becomes NaN, so that its row is redone. As an infinity, it would
    // pass for a hidden key, or be clamped.
#pragma unroll
    for (int i = 0; i < COUNT; ++i) at(i) = fmaf(at(i), 0.0f, at(i));
    adjust_scores<ELEMENT, COUNT>(problem, head, row, problem.scale * LOG2_E, -F32_MAX, first_key,
                                  column, at);
  }
  hide_outside<COUNT>(visible, first_key, column, at);
}

// Those of `keys` that the length, the causal mask and the window leave to `row`.
__device__ __forceinline__ Span visible_among(const Problem& problem, const Head& head, u32 row,
                                              Span keys) {
  const Span visible = head.visible(problem, row);
  const u32 begin = max(visible.begin, keys.begin);
  return {begin, max(min(visible.end, keys.end), begin)};
}

template <int COUNT, typename At>
__device__ __forceinline__ float row_max(At at) {
  float even = at(0), odd = at(1);
#pragma unroll
  for (int i = 2; i < COUNT; i += 2) even = fmaxf(even, at(i)), odd = fmaxf(odd, at(i + 1));
  return lanes_max(fmaxf(even, odd), ROW_LANES);
}

// Turns a lane's COUNT scores of a row into weights, and adds them to the lane's part of the total.
// Returns the factor by which the row's earlier sums shrink.
//
// FUSED saves a subtraction for each score, and keeps `largest` in base two, so that its factor is
// one. It is rounded then, which shifts every weight far from one if the scores are huge.
template <int COUNT, bool FUSED, typename At>
__device__ __forceinline__ float weigh(Weights& weights, float factor, At at) {
  const float highest = row_max<COUNT>(at);
  const float largest = fmaxf(weights.largest, FUSED ? highest * factor : highest);
  const float rescale = fast_exp2((weights.largest - largest) * (FUSED ? 1.0f : factor));
  float total = weights.total * rescale;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    at(i) = fast_exp2(FUSED ? fmaf(at(i), factor, -largest) : (at(i) - largest) * factor);
    total += at(i);
  }
  weights = {largest, total};
  return rescale;
}

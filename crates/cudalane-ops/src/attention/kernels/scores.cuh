// What comes between a row's products and its softmax: the soft cap, and the masks.
//
// A thread has COUNT products of the row. The i-th is `at(i)`, with key `first_key + column(i)`.
// A hidden one is replaced by minus infinity, so that not even a NaN in K comes through.
#pragma once

#include "problem.cuh"

// Under a soft cap or an additive mask, products are replaced by this fraction of their scores.
// Then neither adding a finite mask to one nor subtracting two can overflow.
constexpr float RESCORED_UNIT = 0.25f;
// The scores that are larger count as this.
constexpr float LARGEST_RESCORED = 0x1p127f;

// What turns the results of adjust_scores() into scores in base two, if `factor` does the products.
__device__ __forceinline__ float weight_factor(const Problem& problem, float factor) {
  return problem.rescores ? LOG2_E / RESCORED_UNIT : factor;
}

// Applies the soft cap and the mask array, whose elements are of type T if it is additive. The
// additive mask takes no result below `lowest`, unless it hides the key.
template <typename T, int COUNT, typename Column, typename At>
__device__ __forceinline__ void adjust_scores(const Problem& problem, const Head& head, u32 row,
                                              float factor, float lowest, u32 first_key,
                                              Column column, At at) {
  if (problem.rescores) {
    const float to_score = factor * static_cast<float>(LN_2);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) at(i) *= to_score;
    if (problem.softcap != 0.0f) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) at(i) = problem.capped(at(i));
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      // Unlike min() and max(), a comparison keeps NaN.
      if (fabsf(at(i)) > LARGEST_RESCORED) at(i) = copysignf(LARGEST_RESCORED, at(i));
      at(i) *= RESCORED_UNIT;
    }
  }
  if (problem.mask_kind == NO_MASK) return;
  const u64 mask_row = head.mask_row(problem, row);
  if (problem.mask_kind == BOOLEAN_MASK) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (!problem.boolean_mask(mask_row, first_key + column(i))) at(i) = minus_infinity();
    }
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const float term = problem.additive_mask<T>(mask_row, first_key + column(i));
      const float sum = fmaf(term, RESCORED_UNIT, at(i));
      at(i) = term == minus_infinity() ? term : sum < lowest ? lowest : sum;
    }
  }
}

// Hides the keys outside `visible`. It comes after adjust_scores().
template <int COUNT, typename Column, typename At>
__device__ __forceinline__ void hide_outside(Span visible, u32 first_key, Column column, At at) {
  const u32 first = first_key - visible.begin, length = visible.end - visible.begin;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if (first + column(i) >= length) at(i) = minus_infinity();
  }
}

// Split-K over the keys: what a block leaves for attention_merge.
#pragma once

#include "problem.cuh"

// The offset of a split in which a row sees no key. It is below every other.
constexpr double NO_OFFSET = -0x1p300;

// One row's softmax over one split of the keys. A weight is 2^((product - largest) · factor).
struct __align__(16) Partial {
  float largest;
  float factor;
  float total;
  float padding;

  // The exponent in base two that was taken off the weights, exactly. A row's splits may have
  // different factors, and the product may be past f32's range.
  __device__ __forceinline__ double offset() const {
    return total == 0.0f ? NO_OFFSET : double{largest} * factor;
  }
};

// Block (x, y) takes the y-th split. Each row has `count` consecutive Partials, and as many rows of
// weighted sums.
struct SplitK {
  // A split is whole tiles of every kernel.
  static constexpr u32 GRANULE = 64;
  u32 count;

  // The keys that this block takes for `rows` rows. The splits divide those that the head's entry
  // has and that its queries see, so they are the same for all its blocks. They end after whole
  // granules, or where the rows see no further.
  __device__ __forceinline__ Span keys(const Problem& problem, const Head& head, u32 first_row,
                                       u32 rows) const {
    const Span seen = head.visible_to_any(problem, first_row, rows);
    if (count == 1) return seen;
    const u32 first = head.visible_to_query(problem, 0).begin;
    const u32 each = ceil_div(ceil_div(head.keys - first, GRANULE), count) * GRANULE;
    const u32 begin = first + blockIdx.y * each;
    return {max(begin, seen.begin - (seen.begin - first) % GRANULE), min(begin + each, seen.end)};
  }

  // The index of this block's Partial for a row.
  __device__ __forceinline__ u64 piece(const Problem& problem, u64 head, u32 row) const {
    return (head * problem.rows + row) * count + blockIdx.y;
  }
};

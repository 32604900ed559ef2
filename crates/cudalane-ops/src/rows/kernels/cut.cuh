// Cuts a row that starts anywhere into aligned chunks, and the loose elements before and after
// them.
#pragma once

#include "element.cuh"

struct Cut {
  // The loose elements that come first, and all of them: at most 2 * (WIDTH - 1).
  u32 head, loose;
  u64 chunks;

  __device__ __forceinline__ Cut(const ELEMENT* row, u64 columns, bool can_be_loose = true) {
    head = can_be_loose ? min(-(reinterpret_cast<u64>(row) / sizeof(ELEMENT)) % WIDTH, columns) : 0;
    chunks = (columns - head) / WIDTH;
    loose = can_be_loose ? head + (columns - head) % WIDTH : 0;
  }

  // Where loose element `i` is.
  __device__ __forceinline__ u64 column(u32 i) const { return i < head ? i : i + chunks * WIDTH; }
};

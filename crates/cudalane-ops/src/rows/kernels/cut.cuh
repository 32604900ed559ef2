// Cuts a row that starts anywhere into aligned chunks, and the loose elements before and after
// them.
#pragma once

#include "element.cuh"

struct Cut {
  // The loose elements that come first, and all of them: at most 2 * (WIDTH - 1).
  u32 head, loose;
  u64 chunks;

  __device__ __forceinline__ Cut(const ELEMENT* row, u64 columns) {
    head = min(-(reinterpret_cast<u64>(row) / sizeof(ELEMENT)) % WIDTH, columns);
    chunks = (columns - head) / WIDTH;
    loose = head + (columns - head) % WIDTH;
  }

  // Where loose element `i` is.
  __device__ __forceinline__ u64 column(u32 i) const { return i < head ? i : i + chunks * WIDTH; }
};

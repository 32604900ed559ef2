// What the sort and the sums agree on. cuda/mod.rs tells how the kernels fit together.
#pragma once

#include "base.cuh"

// windows.rs declares the same struct and documents its fields.
struct Windows {
  u32 copies, span, sets, bucket_bits;

  // The first bit of a set's window, within a span.
  __device__ u32 start(u32 set) const { return set * (span / sets) + min(set, span % sets); }
};

// One term of a bucket. `key` numbers the buckets of all sets, and `base` is twice the index of a
// point, plus one to subtract it.
struct alignas(8) Entry {
  u32 key, base;
};

constexpr u32 NO_KEY = ~0u;

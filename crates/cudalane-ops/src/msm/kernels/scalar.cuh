// Reads scalars.
#pragma once

#include "montgomery.cuh"

using Scalar = Montgomery<4>::Element;

// cuda/units.rs declares the same struct and documents its fields.
struct Order {
  Scalar r, factor;
  u32 negated_inverse, is_plain;

  // The plain value of a scalar, below r whatever its bits are.
  __device__ Scalar read(const u64* scalars, u64 index) const {
    Scalar x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u64 limb = scalars[4 * index + i];
      x.word[2 * i] = limb, x.word[2 * i + 1] = limb >> 32;
    }
    if (is_plain && x.word[7] < r.word[7]) return x;
    return Montgomery<4>{r, negated_inverse}.mul(x, factor);
  }
};

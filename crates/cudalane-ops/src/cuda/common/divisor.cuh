// Division by a number that the host chose, with one multiplication. divisor.rs has its twin.
#pragma once

#include "base.cuh"

struct Divisor {
  u64 value;
  u64 multiplier;
  u64 shift;

  // For n below 2^63.
  __device__ __forceinline__ i64 divide(i64 n) const {
    return (__umul64hi(n, multiplier) + n) >> static_cast<u32>(shift);
  }

  // For n and value below 2^31.
  __device__ __forceinline__ int divide(int n) const {
    const u32 rounded_up = static_cast<u32>(multiplier >> 32) + 1;
    return (__umulhi(n, rounded_up) + n) >> static_cast<u32>(shift);
  }

  // Returns the remainder, and leaves the quotient in `n`.
  template <typename Index>
  __device__ __forceinline__ Index take(Index& n) const {
    const Index whole = n;
    n = divide(whole);
    return whole - n * static_cast<Index>(value);
  }
};

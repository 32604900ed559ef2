// The element types, and their conversions to and from f32. `Unit::element` defines ELEMENT as one.
#pragma once

#include "base.cuh"

using f32 = float;
struct bf16 {
  unsigned short bits;
};
struct f16 {
  unsigned short bits;
};

template <typename A, typename B>
constexpr bool IS_SAME = false;
template <typename A>
constexpr bool IS_SAME<A, A> = true;

__device__ __forceinline__ float widen(float x) { return x; }

__device__ __forceinline__ float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

__device__ __forceinline__ float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Rounds to nearest, with ties to even.
template <typename T>
__device__ __forceinline__ T narrow(float x) {
  T rounded;
  if constexpr (IS_SAME<T, f32>) {
    rounded = x;
  } else if constexpr (IS_SAME<T, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
  } else {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
#else
    const u32 bits = __float_as_uint(x);
    rounded.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
  return rounded;
}

// Two adjacent 16-bit elements as one word, with `first` in the low half.
template <typename T>
__device__ __forceinline__ u32 narrow_pair(float first, float second) {
  static_assert(sizeof(T) == 2);
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (IS_SAME<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
#else
  return narrow<T>(first).bits | u32(narrow<T>(second).bits) << 16;
#endif
}

template <typename T>
__device__ __forceinline__ float2 widen_pair(u32 pair) {
  static_assert(sizeof(T) == 2);
  if constexpr (IS_SAME<T, bf16>) {
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
  } else {
    using Bits = decltype(T::bits);
    return make_float2(widen(T{Bits(pair)}), widen(T{Bits(pair >> 16)}));
  }
}

// How many elements one 16-byte access moves.
template <typename T>
constexpr int VECTOR_LENGTH = 16 / sizeof(T);

template <typename T>
__device__ __forceinline__ void widen_vector(uint4 vector, float (&values)[VECTOR_LENGTH<T>]) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (IS_SAME<T, f32>) {
      values[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = widen_pair<T>(words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

template <typename T>
__device__ __forceinline__ uint4 narrow_vector(const float (&values)[VECTOR_LENGTH<T>]) {
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (IS_SAME<T, f32>) {
      words[i] = __float_as_uint(values[i]);
    } else {
      words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

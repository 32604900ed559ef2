// Constants, and the special-function unit's instructions.
#pragma once

constexpr float LOG2_E = 1.44269504f;
constexpr float LARGEST_FLOAT = 3.402823466e38f;

__device__ __forceinline__ float infinity() { return __int_as_float(0x7f800000); }

__device__ __forceinline__ float not_a_number() { return __int_as_float(0x7fffffff); }

// These two are within 2 units in the last place, and flush subnormal numbers to zero.
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fmaxf and fminf, these two keep a NaN.
__device__ __forceinline__ float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return b > a || b != b ? b : a;
#endif
}

__device__ __forceinline__ float smaller(float a, float b) { return -larger(-a, -b); }

// The functions of function.rs. A 16-bit element leaves time for some 30 instructions, so the
// activations are built on the special-function unit.
#pragma once

#include "base.cuh"
#include "numbers.cuh"

enum Function : u32 {
  NO_FUNCTION,
  RELU,
  GELU,
  GELU_TANH,
  SILU,
  SIGMOID,
  TANH,
  EXP,
  LOG,
  SQRT,
  RECIPROCAL,
  ABS
};

__device__ __forceinline__ float sigmoid(float x) {
  return quick_reciprocal(1.0f + quick_exp2(x * -LOG2_E));
}

// The standard normal distribution function. Its tail is a polynomial in 1 / (1 + 0.3 |x|) times
// the density, interpolated at Chebyshev nodes to a relative error of 3.4e-7.
__device__ __forceinline__ float normal_cdf(float x) {
  constexpr float COEFFICIENTS[] = {-0.164905033f, 0.219421458f, -0.0654936336f, 0.13467478f,
                                    0.0981086472f, 0.121034401f, 0.119611641f};
  const float t = quick_reciprocal(fmaf(0.3f, fabsf(x), 1.0f));
  float polynomial = 0.0375477721f;
#pragma unroll
  for (int i = 0; i < 7; ++i) polynomial = fmaf(polynomial, t, COEFFICIENTS[i]);
  const float tail = polynomial * t * quick_exp2(x * x * (-0.5f * LOG2_E));
  return x < 0.0f ? tail : 1.0f - tail;
}

template <int COUNT, typename F>
__device__ __forceinline__ void map(float (&values)[COUNT], F function) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) values[i] = function(values[i]);
}

template <int COUNT>
__device__ __forceinline__ void apply(Function function, float (&values)[COUNT]) {
  switch (function) {
    case NO_FUNCTION:
      return;
    case RELU:
      return map(values, [](float x) { return x < 0.0f ? 0.0f : x; });
    case GELU:
      return map(values, [](float x) { return x * normal_cdf(x); });
    case GELU_TANH:
      return map(values,
                 [](float x) { return x * sigmoid(x * fmaf(x * x, 0.0713548163f, 1.59576912f)); });
    case SILU:
      return map(values, [](float x) { return x * sigmoid(x); });
    case SIGMOID:
      return map(values, [](float x) { return sigmoid(x); });
    case TANH:
      return map(values, [](float x) { return tanhf(x); });
    case EXP:
      return map(values, [](float x) { return expf(x); });
    case LOG:
      return map(values, [](float x) { return logf(x); });
    case SQRT:
      return map(values, [](float x) { return sqrtf(x); });
    case RECIPROCAL:
      return map(values, [](float x) { return 1.0f / x; });
    case ABS:
      return map(values, [](float x) { return fabsf(x); });
  }
}

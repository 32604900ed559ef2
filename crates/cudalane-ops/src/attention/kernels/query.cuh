// What the kernels in plain f32 share: arithmetic on four channels, and a row of Q scaled so that
// no finite input overflows a score.
#pragma once

#include "channels.cuh"
#include "scores.cuh"
#include "split_f16.cuh"

// With a row of Q below this, neither its product with finite keys nor the difference of two such
// products can overflow.
constexpr float QUERY_BOUND = 0x1p-10f;
// Below every such product, and every result of adjust_scores().
constexpr float LOWEST_PRODUCT = -0x1p127f;

__device__ __forceinline__ float4 operator*(float4 a, float b) {
  return {a.x * b, a.y * b, a.z * b, a.w * b};
}

// a · b + c
__device__ __forceinline__ float4 multiply_add(float4 a, float b, float4 c) {
  return {fmaf(a.x, b, c.x), fmaf(a.y, b, c.y), fmaf(a.z, b, c.z), fmaf(a.w, b, c.w)};
}

// a · b + c, with a scalar product.
__device__ __forceinline__ float dot_add(float4 a, float4 b, float c) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, c))));
}

__device__ __forceinline__ u32 largest_magnitude(float4 x) {
  return max(max(magnitude_bits(x.x), magnitude_bits(x.y)),
             max(magnitude_bits(x.z), magnitude_bits(x.w)));
}

// How a row of Q is brought to just below QUERY_BOUND, by powers of two, and given the sign of the
// scale.
struct QueryScale {
  static constexpr float SHRINK = QUERY_BOUND / (2 << SCALED_EXPONENT);
  float normalise;
  float shrink;
  // Turns the scaled row's products into scores in base two.
  float factor;

  // `largest` is the row's largest magnitude_bits().
  __device__ __forceinline__ QueryScale(const Problem& problem, u32 largest) {
    const Scale scale = scale_for(largest);
    normalise = scale.apply;
    shrink = problem.scale == 0.0f ? 0.0f : copysignf(SHRINK, problem.scale);
    // Finite and not zero, so that neither a difference of zero nor a masked key gives NaN.
    const float exact = fabs(double{problem.scale}) * scale.undo * (LOG2_E / SHRINK);
    factor = min(max(exact, 0x1p-149f), F32_MAX);
  }

  __device__ __forceinline__ float4 apply(float4 x) const { return x * normalise * shrink; }
};

// From a sum to an output: the fused bias, batch norm, residual and ReLU.
#pragma once

#include "element.cuh"

// The type of the images. A unit that does not name one serves f32.
#ifdef ELEMENT
using Element = ELEMENT;
#else
using Element = f32;
#endif

// `residual` may be null.
template <typename T>
struct Epilogue {
  T* output;
  const T* residual;
  bool relu;

  // `affine` is the channel's scale and shift. ReLU keeps a NaN.
  __device__ __forceinline__ T finish(float sum, float2 affine, T added) const {
    const float value = fmaf(sum, affine.x, affine.y) + widen(added);
    return narrow<T>(relu && value < 0.0f ? 0.0f : value);
  }
};

// `affine` is null where a kernel stores the partial sums of split-K.
__device__ __forceinline__ float2 affine_of(const float2* affine, int channel) {
  return affine ? affine[channel] : make_float2(1.0f, 0.0f);
}

// Partial sums are f32 whatever the images are, so a 16-bit kernel has a second epilogue for them.
__device__ __forceinline__ bool stores_elements(const float2* affine) {
  return IS_SAME<Element, f32> || affine;
}

__device__ __forceinline__ Epilogue<f32> partial_sums(void* workspace, i64 offset) {
  return {static_cast<f32*>(workspace) + offset, nullptr, false};
}

// Loads and stores of four adjacent channels, for rows of any length and alignment.
#pragma once

#include "element.cuh"

// Otherwise the compiler works a row's address out again for each element that may not exist.
template <typename T>
__device__ __forceinline__ T* held(T* row) {
  asm("" : "+l"(row));
  return row;
}

// Four elements as they were loaded. Widening them later leaves the load in flight until then.
template <typename T>
struct Quad {
  uint2 pairs;

  __device__ __forceinline__ float4 widened() const {
    const float2 low = widen_pair<T>(pairs.x), high = widen_pair<T>(pairs.y);
    return {low.x, low.y, high.x, high.y};
  }
};

template <>
struct Quad<f32> {
  float4 values;

  __device__ __forceinline__ float4 widened() const { return values; }
};

// Four channels from `channel` of a row that has `length` of them, with zeros past its end.
template <typename T>
__device__ __forceinline__ Quad<T> load_quad(const T* row, u32 channel, u32 length, bool aligned) {
  Quad<T> quad = {};
  if constexpr (IS_SAME<T, f32>) {
    if (aligned) {
      if (channel < length) quad.values = __ldg(reinterpret_cast<const float4*>(row + channel));
    } else {
      if (channel < length) quad.values.x = __ldg(row + channel);
      if (channel + 1 < length) quad.values.y = __ldg(row + channel + 1);
      if (channel + 2 < length) quad.values.z = __ldg(row + channel + 2);
      if (channel + 3 < length) quad.values.w = __ldg(row + channel + 3);
    }
  } else if (aligned) {
    if (channel < length) quad.pairs = __ldg(reinterpret_cast<const uint2*>(row + channel));
  } else {
    const auto bits = [&](u32 at) -> u32 { return at < length ? __ldg(&row[at].bits) : 0; };
    quad.pairs = {bits(channel) | bits(channel + 1) << 16, bits(channel + 2) | bits(channel + 3)
                                                                                   << 16};
  }
  return quad;
}

template <typename T>
__device__ __forceinline__ float4 load_channels(const T* row, u32 channel, u32 length,
                                                bool aligned) {
  return load_quad(row, channel, length, aligned).widened();
}

// Stores those of four channels that lie within the row.
template <typename T>
__device__ __forceinline__ void store_channels(T* row, u32 channel, u32 length, bool aligned,
                                               float4 values) {
  if (!aligned) {
    if (channel < length) row[channel] = narrow<T>(values.x);
    if (channel + 1 < length) row[channel + 1] = narrow<T>(values.y);
    if (channel + 2 < length) row[channel + 2] = narrow<T>(values.z);
    if (channel + 3 < length) row[channel + 3] = narrow<T>(values.w);
  } else if constexpr (IS_SAME<T, f32>) {
    if (channel < length) *reinterpret_cast<float4*>(row + channel) = values;
  } else {
    const uint2 pairs = {narrow_pair<T>(values.x, values.y), narrow_pair<T>(values.z, values.w)};
    if (channel < length) *reinterpret_cast<uint2*>(row + channel) = pairs;
  }
}

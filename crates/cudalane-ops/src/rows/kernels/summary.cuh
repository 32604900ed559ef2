// What a team reduces. Each summary has `none()`, which stands for no elements, and `with`, which
// merges two and gives the same bits in either order.
#pragma once

#include "base.cuh"
#include "numbers.cuh"

struct Sum {
  float value;

  static __device__ __forceinline__ Sum none() { return {0.0f}; }

  __device__ __forceinline__ Sum with(Sum other) const { return {value + other.value}; }
};

// The mean of `count` elements, and the sum of their squared distances from it. They merge by the
// formula of Chan, Golub and LeVeque.
struct Moments {
  float count, mean, squares;

  static __device__ __forceinline__ Moments none() { return {}; }

  __device__ __forceinline__ Moments with(Moments other) const {
    const bool leads = count > other.count || (count == other.count && mean > other.mean);
    const Moments more = leads ? *this : other, fewer = leads ? other : *this;
    const float all = count + other.count, distance = fewer.mean - more.mean;
    const float shift = distance * __fdividef(fewer.count, fmaxf(all, 1.0f));
    return {all, more.mean + shift, squares + other.squares + shift * more.count * distance};
  }
};

// The first largest element, where a NaN is larger than any number.
struct Largest {
  static constexpr u32 NO_INDEX = 0xffffffffu;

  float value;
  u32 index;

  static __device__ __forceinline__ Largest none() { return {-infinity(), NO_INDEX}; }

  // Takes in an element that comes after all that this has seen.
  __device__ __forceinline__ void see(float x, u32 at) {
    if (!(x <= value) && value == value) *this = {x, at};
  }

  __device__ __forceinline__ Largest with(Largest other) const {
    Largest first = index < other.index ? *this : other;
    const Largest second = index < other.index ? other : *this;
    first.see(second.value, second.index);
    return first;
  }

  // The index in a row that is not empty. If nothing exceeded minus infinity, all elements tie.
  __device__ __forceinline__ u32 found() const { return index == NO_INDEX ? 0 : index; }
};

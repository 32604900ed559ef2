// Moves runs of words between a thread's registers and memory, 16 bytes at a time where it can.
#pragma once

#include "base.cuh"

template <int COUNT>
__device__ __forceinline__ void load_words(u32* words, const u32* from, bool aligned = true) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 4) {
    const uint4 four = aligned ? *reinterpret_cast<const uint4*>(from + i)
                               : make_uint4(from[i], from[i + 1], from[i + 2], from[i + 3]);
    words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
  }
}

template <int COUNT>
__device__ __forceinline__ void store_words(u32* to, const u32* words, bool aligned = true) {
  if (aligned) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
      *reinterpret_cast<uint4*>(to + i) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) to[i] = words[i];
  }
}

// The adjacent elements that a thread moves in one access.
#pragma once

#include "element.cuh"

template <typename T, bool PAIRED>
struct WordOf {
  using Type = T;
};
template <typename T>
struct WordOf<T, true> {
  using Type = u32;
};

// LENGTH elements as they are stored, so that 16-bit ones take half a register each.
template <typename T, int LENGTH>
struct alignas(sizeof(T) * LENGTH) Chunk {
  static constexpr bool PAIRED = sizeof(T) == 2 && LENGTH > 1;
  static constexpr int WORDS = PAIRED ? LENGTH / 2 : LENGTH;

  using Word = typename WordOf<T, PAIRED>::Type;

  Word words[WORDS];

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (PAIRED) {
      const float2 pair = widen_pair<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    } else {
      return widen(words[i]);
    }
  }

  // Element i is value(i), rounded.
  template <typename F>
  static __device__ __forceinline__ Chunk of(F value) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (PAIRED) {
        chunk.words[i] = narrow_pair<T>(value(2 * i), value(2 * i + 1));
      } else {
        chunk.words[i] = narrow<T>(value(i));
      }
    }
    return chunk;
  }

  // The chunk at any address. It reads nothing but its own elements.
  static __device__ __forceinline__ Chunk unaligned(const T* from) {
    if (is_aligned(from, sizeof(Chunk))) return *reinterpret_cast<const Chunk*>(from);
    Chunk chunk;
    if constexpr (PAIRED) {
      if (!is_aligned(from, sizeof(u32))) {
        const u32* inner = reinterpret_cast<const u32*>(from + 1);
        u32 before = u32(from[0].bits) << 16;
#pragma unroll
        for (int i = 0; i < WORDS; ++i) {
          const u32 after = i + 1 < WORDS ? inner[i] : from[LENGTH - 1].bits;
          chunk.words[i] = __byte_perm(before, after, 0x5432);
          before = after;
        }
        return chunk;
      }
    }
#pragma unroll
    for (int i = 0; i < WORDS; ++i) chunk.words[i] = reinterpret_cast<const Word*>(from)[i];
    return chunk;
  }

  static __device__ __forceinline__ Chunk filled(float value) {
    return of([&](int) { return value; });
  }

  template <typename F>
  __device__ __forceinline__ Chunk map(F function) const {
    return of([&](int i) { return function((*this)[i]); });
  }

  // The same chunk, in a form that keeps the compiler from holding on to an earlier widening of it,
  // which would take twice the registers.
  __device__ __forceinline__ Chunk anew() const {
    Chunk chunk = *this;
    if constexpr (PAIRED) {
#pragma unroll
      for (int i = 0; i < WORDS; ++i) asm volatile("" : "+r"(chunk.words[i]));
    }
    return chunk;
  }

  // The sum of term(element).
  template <typename F>
  __device__ __forceinline__ float sum(F term) const {
    float sum = term((*this)[0]);
#pragma unroll
    for (int i = 1; i < LENGTH; ++i) sum += term((*this)[i]);
    return sum;
  }
};

// Moving elements between registers and memory, in the widest pieces that their alignment allows.
#pragma once

#include "base.cuh"

constexpr int VECTOR_BYTES = 16;

// The widest access that moves `BYTES` aligned bytes.
template <int BYTES>
struct Access {
  using Type = uint4;
};
template <>
struct Access<8> {
  using Type = u64;
};
template <>
struct Access<4> {
  using Type = u32;
};

// Reads a value as pieces that lie `stride` bytes apart.
template <class Piece, class T>
__device__ __forceinline__ void read_pieces(T& value, const char* at, u32 stride = sizeof(Piece)) {
  Piece pieces[sizeof(T) / sizeof(Piece)];
#pragma unroll
  for (u32 i = 0; i < sizeof(T) / sizeof(Piece); ++i) {
    pieces[i] = *reinterpret_cast<const Piece*>(at + i * stride);
  }
  memcpy(&value, pieces, sizeof(T));
}

// Reads `*at` with the widest accesses that fit.
template <class T>
__device__ __forceinline__ T read(const T* at) {
  T value;
  read_pieces<typename Access<sizeof(T)>::Type>(value, reinterpret_cast<const char*>(at));
  return value;
}

template <class Piece, class T>
__device__ __forceinline__ void write_pieces(const T& value, char* at, u32 stride = sizeof(Piece)) {
  Piece pieces[sizeof(T) / sizeof(Piece)];
  memcpy(pieces, &value, sizeof(T));
#pragma unroll
  for (u32 i = 0; i < sizeof(T) / sizeof(Piece); ++i) {
    *reinterpret_cast<Piece*>(at + i * stride) = pieces[i];
  }
}

// The elements in one vector, or one element if that is larger.
template <class T>
constexpr int PER_VECTOR = sizeof(T) < VECTOR_BYTES ? VECTOR_BYTES / sizeof(T) : 1;

// The host aligns an element only as its limbs. Those of a quartic extension are words.
template <class T>
using LimbOf = typename Access<sizeof(T) == 8 || sizeof(T) == 32 ? 8 : 4>::Type;

// Reads COUNT neighbours from `first` on, in an array of `len`. Those past its end get `padding`.
template <int COUNT, class T>
__device__ __forceinline__ void read_run(T* x, const char* array, u64 first, u64 len, T padding) {
  using Piece = typename Access<COUNT * sizeof(T)>::Type;
  const char* at = array + first * sizeof(T);
  if (sizeof(Piece) > sizeof(LimbOf<T>) && first + COUNT <= len && is_aligned(at, sizeof(Piece))) {
    return read_pieces<Piece>(*reinterpret_cast<T(*)[COUNT]>(x), at);
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    x[i] = padding;
    if (first + i < len) read_pieces<LimbOf<T>>(x[i], at + i * sizeof(T));
  }
}

// Writes those of COUNT neighbours that lie in the array.
template <int COUNT, class T>
__device__ __forceinline__ void write_run(const T* x, char* array, u64 first, u64 len) {
  using Piece = typename Access<COUNT * sizeof(T)>::Type;
  char* at = array + first * sizeof(T);
  if (first + COUNT <= len && is_aligned(at, sizeof(Piece))) {
    return write_pieces<Piece>(*reinterpret_cast<const T(*)[COUNT]>(x), at);
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if (first + i < len) write_pieces<LimbOf<T>>(x[i], at + i * sizeof(T));
  }
}

// Moving a thread's rows between registers and global or shared memory.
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

// Reads x[i] from `at` plus steps[k] for each bit k set in i, counting bits from the top.
template <class Piece, int ROWS, class T, class Step>
__device__ __forceinline__ void read_rows(T* x, const char* at, const Step* steps,
                                          u32 stride = sizeof(Piece)) {
  if constexpr (ROWS == 1) {
    read_pieces<Piece>(*x, at, stride);
  } else {
    read_rows<Piece, ROWS / 2>(x, at, steps + 1, stride);
    read_rows<Piece, ROWS / 2>(x + ROWS / 2, at + *steps, steps + 1, stride);
  }
}

template <class Piece, int ROWS, class T, class Step>
__device__ __forceinline__ void write_rows(const T* x, char* at, const Step* steps,
                                           u32 stride = sizeof(Piece)) {
  if constexpr (ROWS == 1) {
    write_pieces<Piece>(*x, at, stride);
  } else {
    write_rows<Piece, ROWS / 2>(x, at, steps + 1, stride);
    write_rows<Piece, ROWS / 2>(x + ROWS / 2, at + *steps, steps + 1, stride);
  }
}

// Moving a thread's rows between registers and global or shared memory.
#pragma once

#include "pieces.cuh"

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

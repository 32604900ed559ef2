// Transforms the columns of a matrix whose 2, 4 or 8 rows lie anywhere, in place.
//
// A thread holds one column at a time. Forward, it weighs row r by the r-th power of the column's
// shift, and then takes the DFT. The inverse does the two in the other order. From one of a
// thread's columns to its next, each weight is multiplied by a step.

#include "montgomery.cuh"
#include "pieces.cuh"

using Field = Montgomery<4>;
using Element = Field::Element;

constexpr int THREADS = 128;
constexpr int MOST_ROWS = 8;

// columns/mod.rs declares the same struct and documents its fields.
struct Setup {
  Element p, one, ratio;
  Element roots[MOST_ROWS / 2], weights[MOST_ROWS], steps[MOST_ROWS];
  u64 columns;
  u32 negated_inverse;
  unsigned short is_inverse, varies;
};

// For the products that are made once by a thread, and not for each column.
__device__ __noinline__ Element rare_product(Field field, Element a, Element b) {
  return field.mul(a, b);
}

template <int ROWS>
__device__ constexpr int reversed(int row) {
  return ((row & 1) << 2 | (row & 2) | row >> 2) / (MOST_ROWS / ROWS);
}

// Natural order in and out.
template <int ROWS>
__device__ __forceinline__ void dft(const Field& field, const Setup& setup, Element (&x)[ROWS]) {
#pragma unroll
  for (int half = ROWS / 2; half > 0; half /= 2) {
#pragma unroll
    for (int pair = 0; pair < ROWS / 2; ++pair) {
      const int offset = pair % half, row = 2 * pair - offset;
      const Element difference = field.sub_product(x[row], x[row + half]);
      x[row] = field.add(x[row], x[row + half]);
      x[row + half] =
          offset == 0 ? difference : field.mul(difference, setup.roots[offset * ROWS / 2 / half]);
    }
  }
  Element natural[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) natural[row] = x[reversed<ROWS>(row)];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) x[row] = natural[row];
}

template <int ROWS>
__device__ __forceinline__ void transform(char* const* rows, const Setup& setup) {
  const Field field = {setup.p, setup.negated_inverse};
  const u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x;
  const bool is_inverse = setup.is_inverse;

  Element weights[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) weights[row] = setup.weights[row];
  if (setup.varies) {
    Element ratio = setup.one, square = setup.ratio;
    for (u64 bits = thread; bits != 0; bits >>= 1) {
      if (bits & 1) ratio = rare_product(field, ratio, square);
      square = rare_product(field, square, square);
    }
    Element power = setup.one;
#pragma unroll
    for (int row = 1; row < ROWS; ++row) {
      power = rare_product(field, power, ratio);
      weights[row] = rare_product(field, weights[row], power);
    }
  }

  for (u64 column = thread; column < setup.columns; column += u64(gridDim.x) * THREADS) {
    Element x[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const char* from = is_inverse ? rows[reversed<ROWS>(row)] : rows[row];
      read_run<1>(x + row, from, column, setup.columns, Element{});
    }
    // As a loop, this has one copy of each step's code for both directions.
#pragma unroll 1
    for (int step = 0; step < 2; ++step) {
      if (step != is_inverse) {
        dft(field, setup, x);
        continue;
      }
      if (is_inverse) x[0] = field.mul(x[0], weights[0]);
#pragma unroll
      for (int row = 1; row < ROWS; ++row) x[row] = field.mul(x[row], weights[row]);
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      char* to = is_inverse ? rows[row] : rows[reversed<ROWS>(row)];
      write_run<1>(x + row, to, column, setup.columns);
    }
    if (setup.varies) {
#pragma unroll
      for (int row = 1; row < ROWS; ++row) weights[row] = field.mul(weights[row], setup.steps[row]);
    }
  }
}

#define KERNEL(ROWS)                                                                             \
  extern "C" __global__ void __launch_bounds__(THREADS)                                          \
      ntt_columns_##ROWS(char* a, char* b, char* c, char* d, char* e, char* f, char* g, char* h, \
                         const __grid_constant__ Setup setup) {                                  \
    char* const rows[] = {a, b, c, d, e, f, g, h};                                               \
    transform<ROWS>(rows, setup);                                                                \
  }

KERNEL(2)
KERNEL(4)
KERNEL(8)

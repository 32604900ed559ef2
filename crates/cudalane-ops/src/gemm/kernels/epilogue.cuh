// The epilogue: C = activation(alpha · sum + beta · C + bias + residual).
#pragma once

#include "problem.cuh"

// The bias has an element for each column, and the residual is laid out as C is. Either may be
// null. `c` points to Elements instead, unless they are floats or the problem says that C is f32.
struct Output {
  float* c;
  const Element* bias;
  const Element* residual;

  __device__ static bool is_narrow(const Problem& problem) { return IS_HALF && !problem.c_is_f32; }
  __device__ Element* narrow_c() const { return reinterpret_cast<Element*>(c); }

  __device__ __forceinline__ float load(const Problem& problem, i64 offset) const {
    return is_narrow(problem) ? widen(narrow_c()[offset]) : c[offset];
  }

  __device__ __forceinline__ void store(const Problem& problem, i64 offset, float value) const {
    if (is_narrow(problem)) {
      narrow_c()[offset] = narrow<Element>(value);
    } else {
      c[offset] = value;
    }
  }

  // Whether there is more to do than alpha and beta.
  __device__ bool is_fused(const Problem& problem) const {
    return bias != nullptr || residual != nullptr || problem.activation != IDENTITY;
  }

  // Finishes the element at `offset`, which lies in `column`. A zero beta never reads C.
  __device__ __forceinline__ void write(const Problem& problem, i64 offset, i64 column, float sum,
                                        float beta) const {
    float value =
        beta == 0.0f ? problem.alpha * sum : fmaf(problem.alpha, sum, beta * load(problem, offset));
    if (bias != nullptr) value += widen(bias[column]);
    if (residual != nullptr) value += widen(residual[offset]);
    store(problem, offset, activate(problem.activation, value));
  }

  // Finishes the sums that lie `inside` C, which come first, at elements `step` apart. `column`
  // gives the column of each. The fused form is not unrolled, which keeps the code short.
  template <int COUNT, typename Inside, typename Column>
  __device__ __forceinline__ void write_run(const Problem& problem, float (&sums)[COUNT],
                                            i64 offset, i64 step, Inside inside,
                                            Column column) const {
    if (problem.beta == 0.0f && !is_fused(problem)) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        if (inside(i)) store(problem, offset + i * step, problem.alpha * sums[i]);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < COUNT && inside(i); ++i) {
      write(problem, offset + i * step, column(i), sums[0], problem.beta);
#pragma unroll
      for (int j = 1; j < COUNT; ++j) sums[j - 1] = sums[j];
    }
  }
};

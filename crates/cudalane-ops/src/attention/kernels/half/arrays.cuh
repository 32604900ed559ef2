// What the 16-bit kernels read and write. Every row of every array is whole, aligned vectors.
//
// The build defines ELEMENT, and CHANNELS: a multiple of 64 that neither dimension exceeds.
#pragma once

#include "split_k.cuh"

// The channels in 16 bytes, and in 128.
constexpr int VECTOR = VECTOR_LENGTH<ELEMENT>;
constexpr int PANEL = 8 * VECTOR;
constexpr int PANELS = CHANNELS / PANEL;
static_assert(sizeof(ELEMENT) == 2 && CHANNELS % PANEL == 0);

// A row's sum of weights, and what was taken off their exponents: a weight is
// 2^((score - largest) · factor).
struct Weights {
  float largest = -F32_MAX;
  float total = 0.0f;

  __device__ __forceinline__ float reciprocal() const {
    return total == 0.0f ? 0.0f : __fdividef(1.0f, total);
  }
};

// One row as a whole warp holds it, with adjacent channels in each lane.
struct WarpRow : Weights {
  static constexpr int LENGTH = CHANNELS / WARP;
  float sums[LENGTH] = {};

  static __device__ __forceinline__ u32 first_channel() { return threadIdx.x % WARP * LENGTH; }
};

struct Arrays {
  const ELEMENT* q;
  const ELEMENT* k;
  const ELEMENT* v;
  // Where the keys are split, there are `partials`, and `out` takes f32 sums.
  void* out;
  Partial* partials;
  SplitK split;

  // Where a row's channels go.
  __device__ __forceinline__ void* destination(const Problem& problem, const Head& head,
                                               u32 row) const {
    if (!partials) return static_cast<ELEMENT*>(out) + head.row(problem, problem.out, row);
    return static_cast<float*>(out) + piece(problem, head, row) * problem.value_dimension;
  }

  // Writes the row's Partial, or its log-sum-exp if that is wanted.
  __device__ __forceinline__ void store_weights(const Problem& problem, const Head& head, u32 row,
                                                Weights weights, float factor) const {
    if (partials) {
      partials[piece(problem, head, row)] = {weights.largest, factor, weights.total, 0.0f};
    } else if (problem.log_sum_exp) {
      head.store_log_sum_exp(problem, row, double{weights.largest} * factor, weights.total);
    }
  }

  __device__ __forceinline__ void store_row(const Problem& problem, const Head& head, u32 row,
                                            void* destination, const WarpRow& result,
                                            float factor) const {
    const float reciprocal = result.reciprocal();
#pragma unroll
    for (int i = 0; i < WarpRow::LENGTH; i += 2) {
      const u32 channel = WarpRow::first_channel() + i;
      if (channel >= problem.value_dimension) break;
      const float2 sums = {result.sums[i], result.sums[i + 1]};
      if (partials) {
        static_cast<float2*>(destination)[channel / 2] = sums;
      } else {
        static_cast<u32*>(destination)[channel / 2] =
            narrow_pair<ELEMENT>(sums.x * reciprocal, sums.y * reciprocal);
      }
    }
    if (threadIdx.x % WARP == 0) store_weights(problem, head, row, result, factor);
  }

 private:
  __device__ __forceinline__ u64 piece(const Problem& problem, const Head& head, u32 row) const {
    return split.piece(problem, head.batch * problem.heads_per_batch.value + head.index, row);
  }
};

// The slow path, for a row whose result from the tensor cores cannot be trusted.
//
// They multiply a hidden key's V by a weight of zero, which gives NaN if V is not finite, and their
// products of huge Q and K overflow. Here one warp computes the row again in f32. It scales Q down
// first, and reads V only for the keys that the row sees.
#pragma once

#include "query.cuh"
#include "softmax.cuh"

// Whether a lane's part of a row's attention to `keys` stands. `weights` has the whole total.
template <int COUNT, typename At>
__device__ __forceinline__ bool is_sound(const Problem& problem, const Head& head, u32 row,
                                         Span keys, Weights weights, At sum) {
  float zero = weights.total * 0.0f;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) zero = fmaf(sum(i), 0.0f, zero);
  // The largest weight is about one, unless the row sees no key.
  if (__builtin_expect(weights.total > 0.5f, 1)) return zero == 0.0f;
  const Span visible = visible_among(problem, head, row, keys);
  return zero == 0.0f && (problem.mask_kind != NO_MASK || visible.begin == visible.end);
}

__device__ __forceinline__ float row_product(const ELEMENT* query, const QueryScale& scale,
                                             const ELEMENT* key, u32 length) {
  float product = 0.0f;
#pragma unroll 1
  for (u32 channel = 0; channel < length; channel += VECTOR) {
    float a[VECTOR], b[VECTOR];
    widen_vector<ELEMENT>(*reinterpret_cast<const uint4*>(query + channel), a);
    widen_vector<ELEMENT>(*reinterpret_cast<const uint4*>(key + channel), b);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      product = fmaf(a[i] * scale.normalise * scale.shrink, b[i], product);
    }
  }
  return product;
}

// Computes and stores a row's attention to `keys`. Each lane scores one of 32 keys at a time.
__device__ __forceinline__ void redo_row(const Problem& problem, const Arrays& arrays,
                                         const Head& head, u32 row, Span keys) {
  const Span visible = visible_among(problem, head, row, keys);
  const ELEMENT* query = arrays.q + head.row(problem, problem.q, row);
  u32 magnitude = 0;
#pragma unroll 1
  for (u32 channel = threadIdx.x % WARP; channel < problem.dimension; channel += WARP) {
    magnitude = max(magnitude, magnitude_bits(widen(query[channel])));
  }
  const QueryScale scale(problem, __reduce_max_sync(ALL_LANES, magnitude));
  const float factor = weight_factor(problem, scale.factor);
  WarpRow result;
  result.largest = LOWEST_PRODUCT;
  // A NaN among the weights has already spread to the whole row.
#pragma unroll 1
  for (u32 first = visible.begin; first < visible.end && !isnan(result.total); first += WARP) {
    const u32 key = first + threadIdx.x % WARP, existing = min(key, visible.end - 1);
    const u64 value = head.key(problem, problem.v, existing);
    const ELEMENT* key_row = arrays.k + head.key(problem, problem.k, existing);
    float score = row_product(query, scale, key_row, problem.dimension);
    const RowOf at = {&score, 0};
    adjust_scores<ELEMENT, 1>(problem, head, row, scale.factor, LOWEST_PRODUCT, key, Column{}, at);
    hide_outside<1>(visible, key, Column{}, at);

    const float largest = fmaxf(result.largest, lanes_max(score, WARP));
    const float rescale = fast_exp2((result.largest - largest) * factor);
    const float weight = fast_exp2((score - largest) * factor);
    result.largest = largest;
    result.total = fmaf(result.total, rescale, warp_sum(weight));
#pragma unroll
    for (float& sum : result.sums) sum *= rescale;
#pragma unroll 1
    for (u32 seen = __ballot_sync(ALL_LANES, score != minus_infinity()); seen; seen &= seen - 1) {
      const int lane = __ffs(seen) - 1;
      const ELEMENT* values = arrays.v + __shfl_sync(ALL_LANES, value, lane);
      const float its_weight = __shfl_sync(ALL_LANES, weight, lane);
#pragma unroll
      for (int i = 0; i < WarpRow::LENGTH; ++i) {
        const u32 channel = min(WarpRow::first_channel() + i, problem.value_dimension - 1);
        result.sums[i] = fmaf(its_weight, widen(values[channel]), result.sums[i]);
      }
    }
  }
  arrays.store_row(problem, head, row, arrays.destination(problem, head, row), result, factor);
}

// Opens columns at points outside the domain, and combines the claims into FRI's input.
#pragma once

#include "domain.cuh"

// So many products fit in the 64 bits that `Base::reduce_sum` takes.
constexpr int TERMS = 4;
constexpr int COLUMNS_PER_WARP = 8, MOST_POINTS = 2;

__device__ __forceinline__ Extension dot(const Extension (&weights)[TERMS],
                                         const Base (&values)[TERMS]) {
  Extension result;
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    u64 sum = 0;
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      sum += u64(weights[term].c[part].word) * values[term].word;
    }
    result.c[part] = Base::reduce_sum(sum);
  }
  return result;
}

// The barycentric weights scale * x / (point - x).
extern "C" __global__ void stark_weights(Extension* weights, const Domain domain,
                                         const Extension point, const Extension scale) {
  const u64 row = thread_index();
  if (row >= domain.size()) return;
  const Base x = domain.point(row);
  weights[row] = (point - x).inverse() * x * scale;
}

// The weighted sum of each column's first `rows` rows, in `slices` parts, as [slice][column].
// A warp takes one slice of a few columns, which share its loads of the weights.
extern "C" __global__ void __launch_bounds__(256)
    stark_interpolate(const Base* __restrict__ columns, const Extension* __restrict__ weights,
                      Extension* __restrict__ parts, u64 stride, u32 width, u32 rows, u32 slices) {
  const u64 warp = thread_index() / WARP, first = warp / slices * COLUMNS_PER_WARP;
  const u32 lane = threadIdx.x % WARP, slice = warp % slices;
  if (first >= width) return;

  Extension sums[COLUMNS_PER_WARP] = {};
  for (u32 top = slice * TERMS * WARP + lane; top < rows; top += slices * TERMS * WARP) {
    Extension factors[TERMS];
    u32 row[TERMS];
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      row[term] = min(top + term * WARP, rows - 1);
      factors[term] = top + term * WARP < rows ? weights[row[term]] : Extension::zero();
    }
#pragma unroll
    for (int offset = 0; offset < COLUMNS_PER_WARP; ++offset) {
      const Base* column = columns + min(first + offset, u64(width - 1)) * stride;
      Base values[TERMS];
#pragma unroll
      for (int term = 0; term < TERMS; ++term) values[term] = column[row[term]];
      sums[offset] = sums[offset] + dot(factors, values);
    }
  }
#pragma unroll
  for (int offset = 0; offset < COLUMNS_PER_WARP; ++offset) {
#pragma unroll
    for (Base& part : sums[offset].c) {
#pragma unroll
      for (int distance = WARP / 2; distance > 0; distance /= 2) {
        part = part + Base{__shfl_xor_sync(ALL_LANES, part.word, distance)};
      }
    }
    if (lane == 0 && first + offset < width) {
      parts[u64(slice) * width + first + offset] = sums[offset];
    }
  }
}

struct Claim {
  Extension point, value, weight;
};

struct Claims {
  Claim at[MOST_POINTS];
};

// With m(x) the sum of the columns times `powers`, adds weight * (value - m(x)) / (point - x) to
// the codeword, for each of `count` claims.
extern "C" __global__ void __launch_bounds__(256)
    stark_reduce(const Base* __restrict__ columns, const Extension* __restrict__ powers,
                 Extension* __restrict__ codeword, u64 stride, u32 width, const Domain domain,
                 const Claims claims, u32 count) {
  const u64 row = thread_index();
  if (row >= domain.size()) return;

  Extension mixed = Extension::zero();
  const u32 whole = width / TERMS * TERMS;
#pragma unroll 4
  for (u32 first = 0; first < whole; first += TERMS) {
    Extension factors[TERMS];
    Base values[TERMS];
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      factors[term] = powers[first + term];
      values[term] = columns[(first + term) * stride + row];
    }
    mixed = mixed + dot(factors, values);
  }
#pragma unroll 1
  for (u32 column = whole; column < width; ++column) {
    mixed = mixed + powers[column] * columns[column * stride + row];
  }

  const Base x = domain.point(row);
  Extension total = codeword[row];
#pragma unroll
  for (u32 index = 0; index < MOST_POINTS; ++index) {
    const Claim& claim = claims.at[index];
    if (index < count) {
      total = total + (claim.value - mixed) * claim.weight * (claim.point - x).inverse();
    }
  }
  codeword[row] = total;
}

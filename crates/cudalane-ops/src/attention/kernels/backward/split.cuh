// The pass that splits Q, dO, K and V for the tensor cores, and the layout that it gives them.
//
// Each row is scaled by the power of two that brings its largest magnitude to [2^14, 2^15). In f32
// it is then the sum of two f16 parts, and in 16 bits one holds it. A row that is not finite
// becomes zeros with a scale of NaN, so that it reaches only the products that no mask hides.
//
// A head has its tiles of rows and then its tiles of keys, each with both factors. A tile is its
// high subtiles and then its low ones, and a subtile is 64 channels in TMA's 128-byte swizzle.
//
// The build defines ELEMENT and SUBTILES.
#pragma once

#include "arrays.cuh"
#include "split_f16.cuh"

constexpr int PARTS = IS_SAME<T, f32> ? 2 : 1;
constexpr u32 SUBTILE_CHANNELS = 64;
constexpr u32 CHANNELS = SUBTILES * SUBTILE_CHANNELS;
constexpr u32 ROW_BYTES = 2 * SUBTILE_CHANNELS;
constexpr u32 SUBTILE_BYTES = TILE * ROW_BYTES;
constexpr u32 PART_BYTES = SUBTILES * SUBTILE_BYTES;
constexpr u32 TILE_BYTES = PARTS * PART_BYTES;

// The offset within a part of a row's `octet`-th eight channels.
__device__ __forceinline__ u32 octet_offset(u32 row, u32 octet) {
  return octet / 8 * SUBTILE_BYTES + row * ROW_BYTES + (octet % 8 ^ row % 8) * 16;
}

struct alignas(16) Statistics {
  // What undoes each row's scaling. It is zero past the end.
  float scale[TILE];
  // The log-sum-exp beside Q, and δ beside dO.
  float shift[TILE];
};

struct SplitTile {
  u8 parts[TILE_BYTES];
  Statistics statistics;
};

struct SplitPair {
  SplitTile factors[2];
};

__device__ __forceinline__ u32 tiles_of(const Problem& problem, Side side) {
  return ceil_div(capacity(problem, side), TILE);
}

// Where a head's tiles of one side start among all pairs.
__device__ __forceinline__ u64 first_pair(const Problem& problem, u64 head, Side side) {
  const u32 row_tiles = tiles_of(problem, QUERIES);
  return head * (row_tiles + tiles_of(problem, KEYS)) + (side == KEYS ? row_tiles : 0);
}

constexpr u32 SPLIT_THREADS = 256;
// A thread takes eight channels of SPLIT_STEPS rows.
constexpr u32 SPLIT_LANES = CHANNELS / 8;
constexpr int SPLIT_STEPS = TILE * SPLIT_LANES / SPLIT_THREADS;

__device__ __forceinline__ void load_octet(float (&x)[8], const T* row, u32 channels,
                                           bool is_aligned) {
  const u32 first = threadIdx.x % SPLIT_LANES * 8;
  constexpr int LENGTH = VECTOR_LENGTH<T>;
  if (is_aligned) {
#pragma unroll
    for (int at = 0; at < 8; at += LENGTH) {
      const uint4* from = reinterpret_cast<const uint4*>(row + first + at);
      widen_vector<T>(first + at < channels ? *from : uint4{},
                      reinterpret_cast<float (&)[LENGTH]>(x[at]));
    }
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = first + i < channels ? widen(row[first + i]) : 0.0f;
  }
}

// Block (x, y) makes factor y of pair x. `balances` starts as zeros.
extern "C" __global__ void __launch_bounds__(SPLIT_THREADS)
    attention_split(const Problem problem, const Arrays arrays, SplitPair* pairs,
                    Balances* balances) {
  allow_next_kernel();
  const u32 row_tiles = tiles_of(problem, QUERIES), tiles = row_tiles + tiles_of(problem, KEYS);
  const u32 index = blockIdx.x / tiles, within = blockIdx.x % tiles;
  const Side side = within < row_tiles ? QUERIES : KEYS;
  const Factor factor = Factor(blockIdx.y);
  const u32 first = (side == QUERIES ? within : within - row_tiles) * TILE;
  const Head head(problem, index);
  const u32 rows = length(problem, head, side), octet = threadIdx.x % SPLIT_LANES;
  const auto row = [](int step) { return (step * SPLIT_THREADS + threadIdx.x) / SPLIT_LANES; };

  float x[SPLIT_STEPS][8], shift[SPLIT_STEPS] = {};
#pragma unroll
  for (int step = 0; step < SPLIT_STEPS; ++step) {
    const u32 at = first + row(step), channels = at < rows ? channels_of(problem, factor) : 0;
    load_octet(x[step], arrays.input(problem, head, side, factor, at), channels, problem.aligned);
  }
  if (side == QUERIES) {
#pragma unroll
    for (int step = 0; step < SPLIT_STEPS; ++step) {
      const u32 at = first + row(step);
      if (factor == FIRST) {
        shift[step] = log_sum_exp_of(problem, head, at);
        continue;
      }
      float out[8], sum = 0.0f;
      load_octet(out, arrays.out + head.row(problem, problem.out, at),
                 at < rows ? problem.value_dimension : 0, problem.aligned);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum = fmaf(x[step][i], out[i], sum);
      shift[step] = lanes_sum(sum, SPLIT_LANES);
    }
  }

  SplitTile& tile = pairs[blockIdx.x].factors[factor];
  u32 seen = 0;
#pragma unroll
  for (int step = 0; step < SPLIT_STEPS; ++step) {
    u32 largest = 0;
#pragma unroll
    for (const float value : x[step]) largest = max(largest, magnitude_bits(value));
    largest = lanes_max(largest, SPLIT_LANES);
    const bool is_finite = largest <= magnitude_bits(F32_MAX);
    const Scale scale = scale_for(largest);
    u32 hi[4], lo[4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      seen |= u32(is_finite && x[step][i] != 0.0f) << i;
      x[step][i] = is_finite ? x[step][i] * scale.apply : 0.0f;
      seen |= u32(fabsf(x[step][i]) >= Balance::LARGE) << (8 + i);
      if (i % 2) split_f16(x[step][i - 1], x[step][i], hi[i / 2], lo[i / 2]);
    }
    u8* place = tile.parts + octet_offset(row(step), octet);
    *reinterpret_cast<uint4*>(place) = {hi[0], hi[1], hi[2], hi[3]};
    if (PARTS == 2) *reinterpret_cast<uint4*>(place + PART_BYTES) = {lo[0], lo[1], lo[2], lo[3]};
    if (octet == 0) {
      const float undo = largest == 0 ? 0.0f : scale.undo;
      tile.statistics.scale[row(step)] = is_finite ? undo : __uint_as_float(0x7fffffffu);
      tile.statistics.shift[row(step)] = shift[step];
    }
  }
#pragma unroll
  for (u32 distance = SPLIT_LANES; distance < WARP; distance *= 2) {
    seen |= __shfl_xor_sync(ALL_LANES, seen, distance);
  }
  if (threadIdx.x % WARP < SPLIT_LANES) {
    atomicOr(&balances->of(index).words[(2 * side + factor) * Balance::WORDS_PER_INPUT + octet],
             seen);
  }
}

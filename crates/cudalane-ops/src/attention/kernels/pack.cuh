// The two passes that turn K and V into the layout of packed.cuh.
//
// In both, block (x, y) takes one tile of operand y. Sixteen threads span a subtile's channels,
// four each, and the block's sixteen such groups step through the keys.
#pragma once

#include "channels.cuh"
#include "packed.cuh"

constexpr u32 PACK_THREADS = 256;
constexpr u32 PACK_LANES = SUBTILE_CHANNELS / 4;
constexpr u32 PACK_GROUPS = PACK_THREADS / PACK_LANES;
constexpr u32 PACK_STEPS = TILE_KEYS / PACK_GROUPS;

// A thread's share of one tile.
struct TileShare {
  u32 head;
  u32 tile;
  bool is_seen;
  float4 values[SUBTILES][PACK_STEPS];

  static __device__ __forceinline__ u32 key(u32 step) {
    return step * PACK_GROUPS + threadIdx.x / PACK_LANES;
  }

  static __device__ __forceinline__ u32 channel(u32 subtile) {
    return subtile * SUBTILE_CHANNELS + threadIdx.x % PACK_LANES * 4;
  }

  __device__ __forceinline__ TileShare(const Problem& problem, const float* k, const float* v,
                                       u32 index) {
    const u32 tiles = ceil_div<u32>(problem.keys, TILE_KEYS);
    head = index / tiles;
    tile = index % tiles;
    const Head found(problem, head);
    const Span seen = {found.visible_to_query(problem, 0).begin, found.keys};
    is_seen = found.queries > 0 && tile * TILE_KEYS < seen.end && tile >= seen.begin / TILE_KEYS;
    if (!is_seen) return;
    const Strides strides = blockIdx.y == KEYS ? problem.k : problem.v;
    const u32 dimension = blockIdx.y == KEYS ? problem.dimension : problem.value_dimension;
    const float* rows[PACK_STEPS];
#pragma unroll
    for (u32 step = 0; step < PACK_STEPS; ++step) {
      rows[step] = held((blockIdx.y == KEYS ? k : v) +
                        found.key(problem, strides, tile * TILE_KEYS + key(step)));
    }
#pragma unroll
    for (u32 step = 0; step < PACK_STEPS; ++step) {
      const u32 length = seen.covers(tile * TILE_KEYS + key(step), 1) ? dimension : 0;
#pragma unroll
      for (u32 subtile = 0; subtile < SUBTILES; ++subtile) {
        values[subtile][step] =
            load_channels(rows[step], channel(subtile), length, problem.aligned);
      }
    }
  }
};

// Raises `ranges`, which starts as zeros, to cover K and V.
extern "C" __global__ void __launch_bounds__(PACK_THREADS)
    attention_measure(const Problem given, const float* k, const float* v, ChannelRanges* ranges) {
  const Problem problem = given.compiled();
  __shared__ uint4 by_group[PACK_GROUPS][CHANNELS / 4];
  allow_next_kernel();
  const TileShare share(problem, k, v, blockIdx.x);
  if (!share.is_seen) return;
#pragma unroll
  for (u32 subtile = 0; subtile < SUBTILES; ++subtile) {
    uint4 largest = {};
#pragma unroll
    for (const float4& x : share.values[subtile]) {
      largest = {max(largest.x, magnitude_bits(x.x)), max(largest.y, magnitude_bits(x.y)),
                 max(largest.z, magnitude_bits(x.z)), max(largest.w, magnitude_bits(x.w))};
    }
    by_group[share.key(0)][share.channel(subtile) / 4] = largest;
  }
  __syncthreads();
  if (threadIdx.x >= max(problem.dimension, problem.value_dimension)) return;
  u32 largest = 0;
#pragma unroll
  for (const auto& group : by_group) {
    largest = max(largest, reinterpret_cast<const u32*>(group)[threadIdx.x]);
  }
  atomicMax(&ranges[share.head].largest[blockIdx.y][threadIdx.x], largest);
}

// Scales and splits K and V. It starts from the end, which attention_measure left in the cache.
extern "C" __global__ void __launch_bounds__(PACK_THREADS)
    attention_pack(const Problem given, const float* k, const float* v, const ChannelRanges* ranges,
                   u8* packed) {
  const Problem problem = given.compiled();
  wait_for_previous_kernel();
  allow_next_kernel();
  const TileShare share(problem, k, v, gridDim.x - 1 - blockIdx.x);
  if (!share.is_seen) return;
  u8* tile = packed + packed_head(problem, share.head) +
             u64{share.tile * OPERANDS + blockIdx.y} * TILE_BYTES;
#pragma unroll
  for (u32 subtile = 0; subtile < SUBTILES; ++subtile) {
    const u32* largest = &ranges[share.head].largest[blockIdx.y][share.channel(subtile)];
    const float4 scale = {scale_for(largest[0]).apply, scale_for(largest[1]).apply,
                          scale_for(largest[2]).apply, scale_for(largest[3]).apply};
#pragma unroll
    for (u32 step = 0; step < PACK_STEPS; ++step) {
      const float4 x = share.values[subtile][step];
      uint2 hi, lo;
      split_f16(x.x * scale.x, x.y * scale.y, hi.x, lo.x);
      split_f16(x.z * scale.z, x.w * scale.w, hi.y, lo.y);
      u8* place = tile + subtile_offset<TILE_KEYS>(share.key(step), share.channel(subtile));
      *reinterpret_cast<uint2*>(place) = hi;
      *reinterpret_cast<uint2*>(place + PART_BYTES) = lo;
    }
  }
}

// A warp's 16 rows, in the layout that the sums of mma.sync and wgmma share.
#pragma once

#include "exact.cuh"

constexpr int TILE_ROWS = 16;
// The keys or channels that one product sums over.
constexpr int DEPTH = 16;
constexpr u32 NO_ROW = ~0u;

// Which rows a numbered piece of work takes. Pieces are ordered by section of heads, then by rank,
// then by head. Rank zero has a head's last rows, so the longest causal pieces come first, and a
// section's K and V stay in the L2 cache. The last section takes the heads that are left over.
struct Placement {
  u32 head;
  u32 rank;

  __device__ __forceinline__ Placement(u32 number, u32 heads, u32 section_heads, u32 ranks) {
    const u32 last_section = heads / section_heads - 1;
    const u32 section = min(number / (section_heads * ranks), last_section);
    const u32 first_head = section * section_heads, within = number - first_head * ranks;
    const u32 width = section == last_section ? heads - first_head : section_heads;
    head = first_head + within % width;
    rank = within / width;
  }
};

// Rounds weights to the left operands of their product with V.
template <int STEPS>
__device__ __forceinline__ void to_operands(const float (&weights)[STEPS * 8],
                                            u32 (&operands)[STEPS][4]) {
#pragma unroll
  for (int i = 0; i < STEPS * 4; ++i) {
    operands[i / 4][i % 4] = narrow_pair<ELEMENT>(weights[2 * i], weights[2 * i + 1]);
  }
}

__device__ __forceinline__ void rescale_row(RowOf at, float rescale) {
#pragma unroll
  for (int i = 0; i < CHANNELS / ROW_LANES; ++i) at(i) *= rescale;
}

// Transposes the four words of each of a row's four lanes.
__device__ __forceinline__ uint4 transpose_in_row(u32 (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool is_upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      u32 &a = words[low], &b = words[low + distance];
      const u32 received = __shfl_xor_sync(ALL_LANES, is_upper ? a : b, distance);
      a = is_upper ? received : a;
      b = is_upper ? b : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// Stores each lane's `row`, unless it is NO_ROW. Returns a bit for each of the eight rows, which is
// set if it is for redo_rows().
__device__ __forceinline__ u32 store_rows(const Problem& problem, const Arrays& arrays,
                                          const Head& head, u32 row, Span keys, RowOf at,
                                          Weights weights, float factor) {
  constexpr int COUNT = CHANNELS / ROW_LANES;
  weights.total = lanes_sum(weights.total, ROW_LANES);
  const bool stands = is_sound<COUNT>(problem, head, row, keys, weights, at) || row == NO_ROW;

  const u32 channels = row == NO_ROW ? 0 : problem.value_dimension;
  void* destination = arrays.destination(problem, head, row);
  if (arrays.partials) {
    float* sums = static_cast<float*>(destination) + lane_column();
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      if (4 * i < channels) *reinterpret_cast<float2*>(sums + 4 * i) = {at(i), at(i + 1)};
    }
  } else {
    const float reciprocal = weights.reciprocal();
    ELEMENT* out = static_cast<ELEMENT*>(destination);
#pragma unroll
    for (int first = 0; first < COUNT; first += VECTOR) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pair = first + 2 * i;
        words[i] = narrow_pair<ELEMENT>(at(pair) * reciprocal, at(pair + 1) * reciprocal);
      }
      const uint4 vector = transpose_in_row(words);
      const u32 channel = first * ROW_LANES + threadIdx.x % ROW_LANES * VECTOR;
      if (channel < channels) *reinterpret_cast<uint4*>(out + channel) = vector;
    }
  }
  if (row != NO_ROW && lane_column() == 0)
    arrays.store_weights(problem, head, row, weights, factor);
  const u32 unsound = __ballot_sync(ALL_LANES, !stands);
  const u32 lane = threadIdx.x % WARP;
  return __ballot_sync(ALL_LANES, lane < 8 && (unsound >> lane * ROW_LANES & 15));
}

// Computes again, and stores, row first_row + i · step for each bit i of `rows`.
__device__ __forceinline__ void redo_rows(const Problem& problem, const Arrays& arrays,
                                          const Head& head, u32 rows, u32 first_row, u32 step,
                                          Span keys) {
  __syncwarp();
#pragma unroll 1
  for (; rows; rows &= rows - 1) {
    redo_row(problem, arrays, head, first_row + (__ffs(rows) - 1) * step, keys);
  }
}

// The description of a pass, and what a block and a thread read from it. cuda/pass.rs declares the
// same structs and documents their fields.
#pragma once

#include "base.cuh"

constexpr int MAX_LOG_POINTS = 5;
constexpr int MAX_ROUNDS = 6;
constexpr int MAX_STAGES = 14;
constexpr int POINTS = 1 << LOG_POINTS;

enum Axis { MEMBER, PREFIX, SUFFIX, ROW };

struct Bits {
  u32 shift, mask;

  __device__ u32 of(u32 index) const { return (index >> shift) & mask; }
};

struct Side {
  u64 strides[4], steps[MAX_LOG_POINTS];
  u32 reversed[4];
};

struct Round {
  Bits seats[4];
  u32 groups_reversed, low_bit, first_stage, stages, tabled, scales;
  u32 steps[MAX_LOG_POINTS];
};

struct Pass {
  Side source, destination;
  Bits tiles[3];
  u32 tile_bits[4], bits[4];
  u32 last_member, prefixes_reversed, descending, is_first, is_last, fills_device, padding;
  u32 pitches[3], plane_bytes;
  u32 factors_at, factors_pitch, table_at, table_pitch, tabled_stages;
  u32 low_root_bits, round_count;
  Round rounds[MAX_ROUNDS];
};

// Reverses the low `bits` bits of x, which has no others.
__device__ __forceinline__ u32 reverse(u32 x, u32 bits) { return __brev(x) >> (-bits & 31); }

// The first column of this block's tile.
struct Tile {
  u32 first[3];

  __device__ explicit Tile(const Pass& pass) {
    const u32 block = pass.descending ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
#pragma unroll
    for (int axis = 0; axis < ROW; ++axis) {
      first[axis] = pass.tiles[axis].of(block) << pass.tile_bits[axis];
    }
  }
};

// A thread's place in the tile for one round. Its points are the rows `row + (i << low_bit)`.
struct Seat {
  u32 column[3], row;
  u32 block;  // the row's bits above the points

  __device__ Seat(const Pass& pass, const Round& round) {
#pragma unroll
    for (int axis = 0; axis < ROW; ++axis) column[axis] = round.seats[axis].of(threadIdx.x);
    u32 group = round.seats[ROW].of(threadIdx.x);
    if (round.groups_reversed) group = reverse(group, pass.tile_bits[ROW]);
    block = group >> round.low_bit;
    row = group + (block << round.low_bit) * (POINTS - 1);
  }

  // The first point's offset in shared memory. cuda/shared.rs explains the padding.
  template <u32 SLOT_BYTES>
  __device__ u32 slot(const Pass& pass) const {
    constexpr u32 PER_LINE = 128 / SLOT_BYTES;
    u32 offset = (row + row / PER_LINE + row / (PER_LINE * PER_LINE)) * SLOT_BYTES;
#pragma unroll
    for (int axis = 0; axis < ROW; ++axis) offset += column[axis] * pass.pitches[axis];
    return offset;
  }

  // The first point's offset in global memory. Seats past the batch repeat its last member.
  __device__ u64 offset(const Pass& pass, const Tile& tile, const Side& side) const {
    u64 offset = min(tile.first[MEMBER] + column[MEMBER], pass.last_member) * side.strides[MEMBER];
#pragma unroll
    for (int axis = PREFIX; axis <= ROW; ++axis) {
      const u32 index = axis == ROW ? row : tile.first[axis] + column[axis];
      offset +=
          (side.reversed[axis] ? reverse(index, pass.bits[axis]) : index) * side.strides[axis];
    }
    return offset;
  }
};

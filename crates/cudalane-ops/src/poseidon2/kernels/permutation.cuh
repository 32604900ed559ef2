// The Poseidon2 permutation of WIDTH words of FIELD, in one thread's registers.
//
// The multiplier and the ALU bound it about equally, so it spares instructions of both:
// - S-boxes work on signed words in [-p, p), whose Montgomery products need no correction. The
//   external layer leaves its last additions unreduced for them.
// - A full round's constants enter as the addends of the last products of the round before.
// - The diagonal's fractions are shifts that leave a constant error in each word.
// schedule.rs rewrites the round constants to suit the last two.
#pragma once

#include "base.cuh"
#include "monty31.cuh"

using Field = cudalane::FIELD;
using State = u32[WIDTH];

constexpr u32 P = Field::P;
constexpr bool IS_BABY_BEAR = P == cudalane::BabyBear::P;

// schedule.rs declares the same struct and documents its fields.
struct Schedule {
  i64 addends[2][4][24];
  u32 entries[2][24];
  u32 partial[96];
  u32 half_full_rounds, partial_rounds;
};

__device__ __forceinline__ u32 trim(u32 x) { return Field::trim(x).word; }
__device__ __forceinline__ u32 add(u32 a, u32 b) { return trim(a + b); }
// The word below p that a signed one stands for.
__device__ __forceinline__ u32 lift(u32 x) { return min(x, x + P); }

// a * b + c in 64 bits, as one instruction.
__device__ __forceinline__ i64 mad_wide(u32 a, u32 b, i64 c) {
  i64 r;
  asm("{.reg .u32 l, h; mov.b64 {l, h}, %3; mad.lo.cc.s32 l, %1, %2, l; madc.hi.s32 h, %1, %2, h;"
      "mov.b64 %0, {l, h};}"
      : "=l"(r)
      : "r"(a), "r"(b), "l"(c));
  return r;
}

// (a * b + addend) / 2^32, of signed words and signed itself.
__device__ __forceinline__ u32 product(u32 a, u32 b, i64 addend = 0) {
  const i64 wide = mad_wide(a, b, addend);
  return mad_wide(u32(wide) * Field::NEGATED_INVERSE, P, wide) >> 32;
}

// x^7 or x^3, plus addend / 2^32. It takes a signed word, and gives one below p.
__device__ __forceinline__ u32 s_box(u32 x, i64 addend = 0) {
  const u32 square = product(x, x);
  if constexpr (IS_BABY_BEAR) {
    return lift(product(product(square, square), product(square, x), addend));
  } else {
    return lift(product(square, x, addend));
  }
}

// x modulo p, for x below TERMS * p. The quotient's estimate is at most one too small.
template <int TERMS>
__device__ __forceinline__ u32 remainder_of(u64 x) {
  constexpr u64 HALF = 1u << 31;
  constexpr bool TOP_BITS_SUFFICE = HALF + (TERMS - 1) * (HALF - P) <= 2 * P;
  constexpr u32 RECIPROCAL = (1ull << 43) / P;
  const u32 quotient = TOP_BITS_SUFFICE ? u32(x >> 31) : u32(x >> 27) * RECIPROCAL >> 16;
  return trim(u32(x) - quotient * P);
}

// Multiplies words below p by the external matrix, and leaves them signed.
__device__ __forceinline__ void external_layer(State& x) {
  u32 sums[4];
#pragma unroll
  for (int i = 0; i < WIDTH; i += 4) {
    const u32 a = x[i], b = x[i + 1], c = x[i + 2], d = x[i + 3];
    const u32 ab = add(a, b), cd = add(c, d), all = add(ab, cd);
    const u32 more_b = add(all, b), more_d = add(all, d);
    x[i] = add(more_b, ab);
    x[i + 1] = add(more_b, add(c, c));
    x[i + 2] = add(more_d, cd);
    x[i + 3] = add(more_d, add(a, a));
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] = i == 0 ? x[j] : add(sums[j], x[i + j]);
  }
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) x[i] += sums[i % 4] - P;
}

// From entry 9, the diagonal is 2^-k for a positive k here, and -2^k for a negative one.
__host__ __device__ constexpr int halvings(int index) {
  constexpr int TABLES[2][2][15] = {
      {{8, 3, 24, -8, -3, -4, -24}, {8, 2, 3, 4, 5, 6, 24, -8, -3, -4, -5, -6, -7, -9, -24}},
      {{8, 2, 3, 27, -8, -4, -27}, {8, 2, 3, 4, 7, 9, 27, -8, -2, -3, -4, -5, -6, -7, -27}},
  };
  return TABLES[IS_BABY_BEAR][WIDTH == 24][index - 9];
}

// sum + (x + 1 - 2^k) / 2^k for a positive k, and sum - (x + 1) / 2^-k for a negative one. Since
// (p - 1) / 2^k is -1 / 2^k, the low bits take one short product, and the fraction is below p.
__device__ __forceinline__ u32 add_fraction(u32 sum, u32 x, int k) {
  const int bits = k > 0 ? k : -k;
  const u32 mask = (1u << bits) - 1, step = (P - 1) >> bits;
  if (k > 0) return trim(sum + (x >> bits) + (~x & mask) * step);
  return trim(sum + step - (x >> bits) + (x & mask) * step);
}

// sum + factor * x, for a factor from -4 to 4.
__device__ __forceinline__ u32 add_multiple(u32 sum, u32 x, int factor) {
  return remainder_of<5>(mad_wide(x, factor, factor > 0 ? sum : sum + 4ll * P));
}

// `constant` is the round's, less p.
__device__ __forceinline__ void partial_round(State& x, u32 constant) {
  const u32 first = s_box(x[0] + constant);
  u64 wide = x[1];
#pragma unroll
  for (int i = 2; i < WIDTH; i += 2) wide += x[i] + x[i + 1];
  const u32 rest = remainder_of<WIDTH - 1>(wide), sum = add(rest, first);
  x[0] = lift(rest - first);
  x[1] = add(sum, x[1]);
  x[2] = add(sum, add(x[2], x[2]));
  x[3] = add_fraction(sum, x[3], 1);
  x[4] = add_multiple(sum, x[4], 3);
  x[5] = add_multiple(sum, x[5], 4);
  x[6] = add_fraction(sum, x[6], -1);
  x[7] = add_multiple(sum, x[7], -3);
  x[8] = add_multiple(sum, x[8], -4);
#pragma unroll
  for (int i = 9; i < WIDTH; ++i) x[i] = add_fraction(sum, x[i], halvings(i));
}

__device__ __forceinline__ void lift_all(State& x) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) x[i] = lift(x[i]);
}

// Takes and gives words below p. The rounds stay loops, so that all of it fits the instruction
// cache.
__device__ __forceinline__ void permute(State& x, const Schedule& schedule) {
  external_layer(x);
  lift_all(x);
#pragma unroll 1
  for (int half = 0;; ++half) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) x[i] += schedule.entries[half][i];
#pragma unroll 1
    for (u32 round = 0; round < schedule.half_full_rounds; ++round) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) x[i] = s_box(x[i], schedule.addends[half][round][i]);
      external_layer(x);
    }
    lift_all(x);
    if (half == 1) return;
#pragma unroll 1
    for (u32 round = 0; round < schedule.partial_rounds; ++round) {
      partial_round(x, schedule.partial[round]);
    }
  }
}

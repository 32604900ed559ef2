// Plain arithmetic on BN254's G1, for checking sums of points. All is in Montgomery form.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define ANYWHERE static __host__ __device__
#else
#define ANYWHERE static inline
#endif

typedef struct {
  uint64_t limb[4];
} Number;

typedef struct {
  Number x, y;
} Affine;

// The identity has z = 0.
typedef struct {
  Number x, y, z;
} Jacobian;

typedef struct {
  Number p, one;
  uint64_t negated_inverse;
} Modulus;

ANYWHERE Modulus coordinates(void) {
  const Modulus m = {
      {{0x3c208c16d87cfd47, 0x97816a916871ca8d, 0xb85045b68181585d, 0x30644e72e131a029}},
      {{0xd35d438dc58f0d9d, 0x0a78eb28f5c70b3d, 0x666ea36f7879462c, 0x0e0a77c19a07df2f}},
      0x87d20782e4866389};
  return m;
}

ANYWHERE Modulus scalars(void) {
  const Modulus m = {
      {{0x43e1f593f0000001, 0x2833e84879b97091, 0xb85045b68181585d, 0x30644e72e131a029}},
      {{0xac96341c4ffffffb, 0x36fc76959f60cd29, 0x666ea36f7879462e, 0x0e0a77c19a07df2f}},
      0xc2e1f593efffffff};
  return m;
}

ANYWHERE bool is_zero(Number a) { return (a.limb[0] | a.limb[1] | a.limb[2] | a.limb[3]) == 0; }

// Both are at most p, or a is below 2p and b is p.
ANYWHERE Number subtract(Modulus m, Number a, Number b) {
  __int128 carry = 0;
  for (int i = 0; i < 4; ++i) a.limb[i] = carry = (carry >> 64) + a.limb[i] - b.limb[i];
  if (carry >= 0) return a;
  carry = 0;
  for (int i = 0; i < 4; ++i) a.limb[i] = carry = (carry >> 64) + a.limb[i] + m.p.limb[i];
  return a;
}

ANYWHERE Number add(Modulus m, Number a, Number b) { return subtract(m, a, subtract(m, m.p, b)); }

ANYWHERE Number multiply(Modulus m, Number a, Number b) {
  Number sum = {{0}};
  for (int i = 0; i < 4; ++i) {
    unsigned __int128 product = 0, reduced = 0;
    const uint64_t multiple = (sum.limb[0] + a.limb[i] * b.limb[0]) * m.negated_inverse;
    for (int j = 0; j < 4; ++j) {
      product = (product >> 64) + (unsigned __int128)a.limb[i] * b.limb[j] + sum.limb[j];
      reduced = (reduced >> 64) + (unsigned __int128)multiple * m.p.limb[j] + (uint64_t)product;
      if (j > 0) sum.limb[j - 1] = reduced;
    }
    sum.limb[3] = (product >> 64) + (reduced >> 64);
  }
  return subtract(m, sum, m.p);
}

#define ADD(a, b) add(coordinates(), a, b)
#define SUB(a, b) subtract(coordinates(), a, b)
#define MUL(a, b) multiply(coordinates(), a, b)

ANYWHERE Jacobian twice(Jacobian a) {
  const Number xx = MUL(a.x, a.x), y2 = ADD(a.y, a.y), yy4 = MUL(y2, y2);
  const Number slope = ADD(xx, ADD(xx, xx)), s = MUL(a.x, yy4);
  Jacobian result;
  result.x = SUB(MUL(slope, slope), ADD(s, s));
  result.y = SUB(MUL(slope, SUB(s, result.x)), MUL(yy4, MUL(y2, a.y)));
  result.z = MUL(y2, a.z);
  return result;
}

ANYWHERE Jacobian plus(Jacobian a, Jacobian b) {
  if (is_zero(a.z) || is_zero(b.z)) return is_zero(a.z) ? b : a;
  const Number aa = MUL(a.z, a.z), bb = MUL(b.z, b.z);
  const Number x = MUL(a.x, bb), y = MUL(a.y, MUL(bb, b.z));
  const Number run = SUB(MUL(b.x, aa), x), rise = SUB(MUL(b.y, MUL(aa, a.z)), y);
  if (is_zero(run) && is_zero(rise)) return twice(a);
  const Number square = MUL(run, run), cube = MUL(square, run), v = MUL(x, square);
  Jacobian result;
  result.x = SUB(SUB(MUL(rise, rise), cube), ADD(v, v));
  result.y = SUB(MUL(rise, SUB(v, result.x)), MUL(y, cube));
  result.z = MUL(run, MUL(a.z, b.z));
  return result;
}

ANYWHERE bool same_point(Jacobian a, Jacobian b) {
  b.y = SUB(coordinates().p, b.y);
  return is_zero(plus(a, b).z);
}

// The generator times a plain number of this many bits.
ANYWHERE Jacobian multiple(Number factor, int bits) {
  const Number one = coordinates().one;
  const Jacobian generator = {one, ADD(one, one), one};
  Jacobian sum = {one, one, {{0}}};
  while (bits-- > 0) {
    sum = twice(sum);
    if (factor.limb[bits / 64] >> bits % 64 & 1) sum = plus(sum, generator);
  }
  return sum;
}

ANYWHERE Affine affine(Jacobian a) {
  Number inverse = coordinates().one, exponent = coordinates().p;
  exponent.limb[0] -= 2;
  for (int bit = 254; bit-- > 0;) {
    inverse = MUL(inverse, inverse);
    if (exponent.limb[bit / 64] >> bit % 64 & 1) inverse = MUL(inverse, a.z);
  }
  const Number square = MUL(inverse, inverse);
  const Affine result = {MUL(a.x, square), MUL(a.y, MUL(square, inverse))};
  return result;
}

// What the results of msm_execute_async stand for: the sum of 2^i times point i.
enum { RESULTS = 254 };
ANYWHERE Jacobian total(const Jacobian* results) {
  Jacobian sum = results[RESULTS - 1];
  for (int i = RESULTS - 1; i-- > 0;) sum = plus(twice(sum), results[i]);
  return sum;
}

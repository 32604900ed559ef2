// The group law of y^2 = x^3 + b, which does not depend on b.
//
// Defines: PRIME, a struct of primes.cuh, and FIELD, which is Fp or Fp2.
#pragma once

#include "primes.cuh"

using F = FIELD<PRIME>;

// (0, 0) is the point at infinity.
struct Affine {
  F x, y;

  __device__ bool is_infinity() const { return x.is_zero() && y.is_zero(); }
};

// Extended Jacobian (XYZZ) coordinates: (x / zz, y / zzz), where zz^3 = zzz^2. At infinity zz is 0.
struct Point {
  F x, y, zz, zzz;

  __device__ bool is_infinity() const { return zz.is_zero(); }
  __device__ static Point from_finite(const Affine& p) { return {p.x, p.y, F::one(), F::one()}; }
  __device__ static Point from(const Affine& p) {
    return p.is_infinity() ? Point{} : from_finite(p);
  }
};

// The caller's memory is only sure to be aligned as its limbs are.
__device__ inline Affine read_point(const u64* points, u64 index, bool is_plain) {
  constexpr int LIMBS = sizeof(Affine) / 8;
  u64 limbs[LIMBS];
#pragma unroll
  for (int i = 0; i < LIMBS; ++i) limbs[i] = points[index * LIMBS + i];
  Affine p;
  memcpy(&p, limbs, sizeof(p));
  return is_plain ? Affine{p.x.to_montgomery(), p.y.to_montgomery()} : p;
}

__device__ inline void write_point(u64* points, u64 index, bool is_plain, Affine p) {
  constexpr int LIMBS = sizeof(Affine) / 8;
  if (is_plain) p = {p.x.to_plain(), p.y.to_plain()};
  u64 limbs[LIMBS];
  memcpy(limbs, &p, sizeof(p));
#pragma unroll
  for (int i = 0; i < LIMBS; ++i) points[index * LIMBS + i] = limbs[i];
}

__device__ __noinline__ F invert(const F x) { return x.inverse(); }

// At infinity the inverse is zero, and so are both results.
__device__ inline Affine to_affine(const Point& p) {
  const F scale = invert(p.zz * p.zzz);
  return {p.x * (scale * p.zzz), p.y * (scale * p.zz)};
}

__device__ __noinline__ void double_in_place(Point& p) {
  const F u = p.y + p.y, v = u.squared(), w = u * v, s = p.x * v;
  const F xx = p.x.squared(), m = xx + xx + xx, x = m.squared() - s - s;
  p = {x, m * (s - x) - w * p.y, v * p.zz, w * p.zzz};
}

// a += b, for any two points.
__device__ __noinline__ void add_in_place(Point& a, const Point& b) {
  if (b.is_infinity()) return;
  if (a.is_infinity()) {
    a = b;
    return;
  }
  const F u = a.x * b.zz, s = a.y * b.zzz, p = b.x * a.zz - u, r = b.y * a.zzz - s;
  if (p.is_zero() && r.is_zero()) return double_in_place(a);
  // If only p is zero, the points are opposite, and zz becomes zero.
  const F pp = F::square(p), ppp = p * pp, q = u * pp, x = F::square(r) - ppp - q - q;
  a.x = x;
  a.y = F::dot(r, q - x, s.complement(), ppp);
  a.zz = a.zz * b.zz * pp;
  a.zzz = a.zzz * b.zzz * ppp;
}

// a += b, where b is finite. Nearly all of a large sum's time is spent here.
__device__ __forceinline__ void add_affine(Point& a, const Affine& b) {
  if (a.is_infinity()) {
    a = Point::from_finite(b);
    return;
  }
  const F p = F::product(b.x, a.zz) - a.x, r = F::product(b.y, a.zzz) - a.y;
  if (p.is_zero() && r.is_zero()) {
    // A copy, so that `a` can stay in registers.
    Point twice = a;
    double_in_place(twice);
    a = twice;
    return;
  }
  const F pp = F::square(p), ppp = F::product(p, pp);
  a.zz = F::product(a.zz, pp);
  a.zzz = F::product(a.zzz, ppp);
  const F q = F::product(a.x, pp);
  a.x = F::square(r) - ppp - q - q;
  a.y = F::dot(r, q - a.x, a.y.complement(), ppp);
}

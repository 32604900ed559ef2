// The group law for four lanes that hold one coordinate of a point each.
//
// The last steps of a sum have too few points to fill a GPU, and wait for one product after
// another. A team adds in the time of four products and not fourteen, and doubles in three and not
// nine. The whole warp calls each function here.
#pragma once

#include "group.cuh"

constexpr u32 TEAM = 4;

__device__ __forceinline__ u32 member() { return threadIdx.x % TEAM; }

// This lane's coordinate: x, y, zz or zzz.
__device__ __forceinline__ F& share(Point& p) { return reinterpret_cast<F*>(&p)[member()]; }
__device__ __forceinline__ const F& share(const Point& p) { return share(const_cast<Point&>(p)); }

// The value that another member of the team has.
template <class T>
__device__ __forceinline__ T of_member(u32 other, T value) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (u32& word : words) word = __shfl_sync(ALL_LANES, word, other, TEAM);
  memcpy(&value, words, sizeof(T));
  return value;
}

// The argument that has this lane's place in its team.
__device__ __forceinline__ F own(const F& a, const F& b, const F& c, const F& d) {
  const bool is_odd = threadIdx.x & 1;
  return F::select(threadIdx.x & 2, F::select(is_odd, d, c), F::select(is_odd, b, a));
}

// The names are those of `double_in_place`, and each comment lists the members' products.
__device__ __noinline__ F double_as_team(const F a) {
  const F u = F::select(member() == 1, a + a, a);
  const F first = F::square(u);  // xx, v
  const F xx = of_member(0, first), v = of_member(1, first), m = xx + xx + xx;
  const F second = F::product(own(u, u, u, m), own(v, v, v, m));  // s, w, zz v, m^2
  const F s = of_member(0, second), w = of_member(1, second), x = of_member(3, second) - s - s;
  const F third = F::product(own(m, w, w, w), own(s - x, a, a, a));  // m (s - x), w y, -, w zzz
  return own(x, of_member(0, third) - third, second, third);
}

// The names are those of `add_in_place`.
__device__ __noinline__ F add_as_team(const F a, const F b) {
  const F first = F::product(a, of_member(member() ^ 2, b));  // u, s, u + p, s + r
  const F p_or_r = of_member(member() ^ 2, first) - first;
  const F second = F::product(own(p_or_r, p_or_r, a, a), own(p_or_r, p_or_r, b, b));
  const F p = of_member(0, p_or_r), pp = of_member(0, second);    // Then r^2, zz zz', zzz zzz'.
  const F third = F::product(own(first, p, second, second), pp);  // q, ppp, zz zz' pp
  const F q = of_member(0, third), ppp = of_member(1, third);
  const F x = of_member(1, second) - ppp - q - q, s = of_member(1, first);
  // s ppp, r (q - x), -, zzz zzz' ppp
  const F fourth = F::product(own(s, p_or_r, second, second), own(ppp, q - x, ppp, ppp));
  F sum = own(x, fourth - of_member(0, fourth), third, fourth);

  const bool a_is_infinity = of_member<u32>(2, a.is_zero());
  const bool b_is_infinity = of_member<u32>(2, b.is_zero());
  const bool are_equal =
      of_member<u32>(1, p.is_zero() && p_or_r.is_zero()) && !a_is_infinity && !b_is_infinity;
  if (__any_sync(ALL_LANES, are_equal)) sum = F::select(are_equal, double_as_team(a), sum);
  return F::select(b_is_infinity, a, F::select(a_is_infinity, b, sum));
}

// Multi-word integer steps that need the carry flag. Each chain is one asm statement, because the
// flag does not survive between statements.
#pragma once

#include "base.cuh"

// a + b + c, kept as one three-input addition. The compiler would otherwise share a + b with other
// sums, and move it to the multiplier, which is the busier unit.
__device__ __forceinline__ u32 add3(u32 a, u32 b, u32 c) {
  u32 r;
  asm("{.reg .u32 t; add.u32 t, %1, %3; add.u32 %0, t, %2;}" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  return r;
}

// The high word of a * b + c, in the form that assembles to one instruction.
__device__ __forceinline__ u32 mad_high(u32 a, u32 b, u64 c) {
  u32 r;
  asm("{.reg .u32 l, h; mov.b64 {l, h}, %3; mad.lo.cc.u32 l, %1, %2, l; madc.hi.u32 %0, %1, %2, h;}"
      : "=r"(r)
      : "r"(a), "r"(b), "l"(c));
  return r;
}

// The 128-bit product of a and b.
__device__ __forceinline__ void mul_wide(u64 a, u64 b, u64& low, u64& high) {
  asm("{.reg .u32 a0, a1, b0, b1, r0, r1, r2, r3, m0, m1, m2; .reg .u64 t;"
      "mov.b64 {a0, a1}, %2; mov.b64 {b0, b1}, %3;"
      "mul.lo.u32 m0, a0, b1; mul.hi.u32 m1, a0, b1;"
      "mad.lo.cc.u32 m0, a1, b0, m0; madc.hi.cc.u32 m1, a1, b0, m1; addc.u32 m2, 0, 0;"
      "mul.wide.u32 t, a0, b0; mov.b64 {r0, r1}, t; mul.wide.u32 t, a1, b1; mov.b64 {r2, r3}, t;"
      "add.cc.u32 r1, r1, m0; addc.cc.u32 r2, r2, m1; addc.u32 r3, r3, m2;"
      "mov.b64 %0, {r0, r1}; mov.b64 %1, {r2, r3};}"
      : "=l"(low), "=l"(high)
      : "l"(a), "l"(b));
}

// a - b, plus 2^64 - 2^32 + 1 if that borrows.
__device__ __forceinline__ u64 sub_goldilocks(u64 a, u64 b) {
  u64 r;
  asm("{.reg .u32 a0, a1, b0, b1, m; mov.b64 {a0, a1}, %1; mov.b64 {b0, b1}, %2;"
      "sub.cc.u32 a0, a0, b0; subc.cc.u32 a1, a1, b1; subc.u32 m, 0, 0;"
      "sub.cc.u32 a0, a0, m; subc.u32 a1, a1, 0; mov.b64 %0, {a0, a1};}"
      : "=l"(r)
      : "l"(a), "l"(b));
  return r;
}

// a + b, minus 2^64 - 2^32 + 1 if that carries.
__device__ __forceinline__ u64 add_goldilocks(u64 a, u64 b) {
  u64 r;
  asm("{.reg .u32 c; .reg .u64 s; add.cc.u64 s, %1, %2; addc.u32 c, 0, 0;"
      "mad.wide.u32 %0, c, 0xffffffff, s;}"
      : "=l"(r)
      : "l"(a), "l"(b));
  return r;
}

// The high half of m * p, where p = 2^64 - 2^32 + 1 and m * p = low (mod 2^64).
__device__ __forceinline__ u64 goldilocks_multiple(u64 low) {
  u64 r;
  asm("{.reg .u32 l0, l1, m1, t; mov.b64 {l0, l1}, %1;"
      "add.cc.u32 m1, l1, l0; addc.u32 t, m1, 0;"
      "sub.cc.u32 l0, l0, t; subc.u32 l1, m1, 0; mov.b64 %0, {l0, l1};}"
      : "=l"(r)
      : "l"(low));
  return r;
}

// Eight words as operands.
#define WORDS(kind, x) \
  kind(x[0]), kind(x[1]), kind(x[2]), kind(x[3]), kind(x[4]), kind(x[5]), kind(x[6]), kind(x[7])

// Each lo/hi pair becomes one 64-bit multiply-add.
#define MAD_ALTERNATE                                                                         \
  ".lo.cc.u32 %0,%10,%11,%0; madc.hi.cc.u32 %1,%10,%11,%1; madc.lo.cc.u32 %2,%10,%12,%2;"     \
  "madc.hi.cc.u32 %3,%10,%12,%3; madc.lo.cc.u32 %4,%10,%13,%4; madc.hi.cc.u32 %5,%10,%13,%5;" \
  "madc.lo.cc.u32 %6,%10,%14,%6; madc.hi.cc.u32 %7,%10,%14,%7; addc.u32 %8,%8,0;"

// sum[0..8) += x * (w[0] + w[2] 2^64 + w[4] 2^128 + w[6] 2^192), and `top` += its carry.
__device__ __forceinline__ void mad_alternate(u32* sum, u32& top, u32 x, const u32* w) {
  asm("mad" MAD_ALTERNATE
      : WORDS("+r", sum), "+r"(top)
      : "n"(0), "r"(x), "r"(w[0]), "r"(w[2]), "r"(w[4]), "r"(w[6]));
}

// a += b, and then `mad_alternate` with that carry coming in.
__device__ __forceinline__ void mad_alternate_after(u32& a, u32 b, u32* sum, u32& top, u32 x,
                                                    const u32* w) {
  asm("add.cc.u32 %9,%9,%15; madc" MAD_ALTERNATE
      : WORDS("+r", sum), "+r"(top), "+r"(a)
      : "r"(x), "r"(w[0]), "r"(w[2]), "r"(w[4]), "r"(w[6]), "r"(b));
}

// a[0..8) += b[0..8). Returns top plus the carry.
__device__ __forceinline__ u32 add_words(u32* a, const u32* b, u32 top) {
  asm("add.cc.u32 %0,%0,%9; addc.cc.u32 %1,%1,%10; addc.cc.u32 %2,%2,%11;"
      "addc.cc.u32 %3,%3,%12; addc.cc.u32 %4,%4,%13; addc.cc.u32 %5,%5,%14;"
      "addc.cc.u32 %6,%6,%15; addc.cc.u32 %7,%7,%16; addc.u32 %8,%8,0;"
      : WORDS("+r", a), "+r"(top)
      : WORDS("r", b));
  return top;
}

// a[0..8) -= b[0..8). Returns top minus the borrow.
__device__ __forceinline__ u32 sub_words(u32* a, const u32* b, u32 top) {
  asm("sub.cc.u32 %0,%0,%9; subc.cc.u32 %1,%1,%10; subc.cc.u32 %2,%2,%11;"
      "subc.cc.u32 %3,%3,%12; subc.cc.u32 %4,%4,%13; subc.cc.u32 %5,%5,%14;"
      "subc.cc.u32 %6,%6,%15; subc.cc.u32 %7,%7,%16; subc.u32 %8,%8,0;"
      : WORDS("+r", a), "+r"(top)
      : WORDS("r", b));
  return top;
}

// a[0..8) += b[0..8) if `condition` is not zero. Predicates cost less than a branch.
__device__ __forceinline__ void add_words_if(u32 condition, u32* a, const u32* b) {
  asm("{.reg .pred p; setp.ne.u32 p,%16,0; @p add.cc.u32 %0,%0,%8; @p addc.cc.u32 %1,%1,%9;"
      "@p addc.cc.u32 %2,%2,%10; @p addc.cc.u32 %3,%3,%11; @p addc.cc.u32 %4,%4,%12;"
      "@p addc.cc.u32 %5,%5,%13; @p addc.cc.u32 %6,%6,%14; @p addc.u32 %7,%7,%15;}"
      : WORDS("+r", a)
      : WORDS("r", b), "r"(condition));
}

// a[0..8) -= b[0..8) if `condition` is not zero.
__device__ __forceinline__ void sub_words_if(u32 condition, u32* a, const u32* b) {
  asm("{.reg .pred p; setp.ne.u32 p,%16,0; @p sub.cc.u32 %0,%0,%8; @p subc.cc.u32 %1,%1,%9;"
      "@p subc.cc.u32 %2,%2,%10; @p subc.cc.u32 %3,%3,%11; @p subc.cc.u32 %4,%4,%12;"
      "@p subc.cc.u32 %5,%5,%13; @p subc.cc.u32 %6,%6,%14; @p subc.u32 %7,%7,%15;}"
      : WORDS("+r", a)
      : WORDS("r", b), "r"(condition));
}

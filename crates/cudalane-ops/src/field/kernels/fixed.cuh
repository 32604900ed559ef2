// Arithmetic modulo a prime that is known at compile time, and in its quadratic extension.
//
// The prime has 8 or 12 words and leaves two bits of them free. Values are below it, in Montgomery
// form with R = 2^(32 WORDS). Other values give unspecified results, but every loop still ends.
#pragma once

#include "montgomery.cuh"

template <int COUNT>
struct Words {
  u32 word[COUNT];
};

#define FOUR(kind, x, i) kind(x[i]), kind(x[i + 1]), kind(x[i + 2]), kind(x[i + 3])

// Defines `name(a, b)`, which adds b to a or subtracts it, and returns zero unless that carries.
// The words of a are written only after those of b are copied, for the reason in `mad_chain`.
// clang-format off
#define CARRY_CHAIN(name, op)                                                                     \
  __device__ __forceinline__ u32 name(u32 (&a)[8], const u32 (&b)[8]) {                           \
    u32 carry;                                                                                    \
    asm("{.reg .u32 t<8>;" op ".cc.u32 t0,%0,%9;" op "c.cc.u32 t1,%1,%10;" op "c.cc.u32 t2,%2,%11;" \
        op "c.cc.u32 t3,%3,%12;" op "c.cc.u32 t4,%4,%13;" op "c.cc.u32 t5,%5,%14;"                \
        op "c.cc.u32 t6,%6,%15;" op "c.cc.u32 %7,%7,%16;" op "c.u32 %8,0,0; mov.u32 %0,t0;"       \
        "mov.u32 %1,t1; mov.u32 %2,t2; mov.u32 %3,t3; mov.u32 %4,t4; mov.u32 %5,t5;"              \
        "mov.u32 %6,t6;}"                                                                         \
        : FOUR("+r", a, 0), FOUR("+r", a, 4), "=r"(carry)                                         \
        : FOUR("r", b, 0), FOUR("r", b, 4));                                                      \
    return carry;                                                                                 \
  }                                                                                               \
  __device__ __forceinline__ u32 name(u32 (&a)[12], const u32 (&b)[12]) {                         \
    u32 carry;                                                                                    \
    asm("{.reg .u32 t<11>;" op ".cc.u32 t0,%0,%13;" op "c.cc.u32 t1,%1,%14;"                      \
        op "c.cc.u32 t2,%2,%15;" op "c.cc.u32 t3,%3,%16;" op "c.cc.u32 t4,%4,%17;"                \
        op "c.cc.u32 t5,%5,%18;" op "c.cc.u32 t6,%6,%19;" op "c.cc.u32 t7,%7,%20;"                \
        op "c.cc.u32 t8,%8,%21;" op "c.cc.u32 t9,%9,%22;" op "c.cc.u32 t10,%10,%23;"              \
        op "c.cc.u32 %11,%11,%24;" op "c.u32 %12,0,0; mov.u32 %0,t0; mov.u32 %1,t1;"              \
        "mov.u32 %2,t2; mov.u32 %3,t3; mov.u32 %4,t4; mov.u32 %5,t5; mov.u32 %6,t6;"              \
        "mov.u32 %7,t7; mov.u32 %8,t8; mov.u32 %9,t9; mov.u32 %10,t10;}"                          \
        : FOUR("+r", a, 0), FOUR("+r", a, 4), FOUR("+r", a, 8), "=r"(carry)                       \
        : FOUR("r", b, 0), FOUR("r", b, 4), FOUR("r", b, 8));                                     \
    return carry;                                                                                 \
  }
// clang-format on
CARRY_CHAIN(add_carries, "add")
CARRY_CHAIN(sub_borrows, "sub")
#undef CARRY_CHAIN
#undef FOUR

// `Prime` has WORDS, NEGATED_INVERSE (-1 / p modulo 2^32), p(), one() and r_squared().
template <class Prime>
struct alignas(16) Fp : Words<Prime::WORDS> {
  static constexpr int WORDS = Prime::WORDS;
  using Words<WORDS>::word;

  __device__ static Fp one() { return {Prime::one()}; }

  __device__ bool is_zero() const {
    u32 any = 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) any |= word[i];
    return any == 0;
  }
  __device__ bool is_reduced() const {
    Fp less = *this;
    return sub_borrows(less.word, Prime::p().word);
  }
  __device__ static Fp select(bool condition, Fp a, const Fp& b) {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) a.word[i] = condition ? a.word[i] : b.word[i];
    return a;
  }

  __device__ friend Fp operator+(Fp a, const Fp& b) {
    add_carries(a.word, b.word);
    return a.trimmed();
  }
  __device__ friend Fp operator-(Fp a, const Fp& b) {
    const bool is_negative = sub_borrows(a.word, b.word);
    Fp more = a;
    add_carries(more.word, Prime::p().word);
    return select(is_negative, more, a);
  }
  // p - x. That is p for zero, which suits a factor but is not reduced.
  __device__ Fp complement() const {
    Fp rest = {Prime::p()};
    sub_borrows(rest.word, word);
    return rest;
  }
  __device__ Fp operator-() const { return select(is_zero(), *this, complement()); }

  // These three are for hot loops, and are compiled into each caller. But the six products of a
  // point addition in 12 words would overflow the instruction cache, so they share one call.
  __device__ __forceinline__ static Fp product(const Fp& a, const Fp& b) {
    return WORDS > 8 ? a * b : inlined_product(a, b);
  }
  // a b + c d, with one reduction.
  __device__ __forceinline__ static Fp dot(const Fp& a, const Fp& b, const Fp& c, const Fp& d) {
    Sum sum;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      sum.add(i, a.word[i], b.word), sum.add(i, c.word[i], d.word), sum.reduce(i);
    }
    return sum.upper();
  }
  __device__ __forceinline__ static Fp square(const Fp& a) {
    Sum sum;
    sum.template add_square<0>(a.word);
    return sum.upper();
  }

  // This is a call, which keeps code small where a few moves do not matter.
  __device__ __noinline__ friend Fp operator*(const Fp a, const Fp b) {
    return inlined_product(a, b);
  }
  __device__ Fp squared() const { return *this * *this; }

  __device__ Fp to_montgomery() const { return *this * Fp{Prime::r_squared()}; }
  __device__ Fp to_plain() const { return *this * Fp{{{1}}}; }

  // By Bernstein and Yang's division steps (safegcd), STEPS at a time. Zero gives zero.
  __device__ Fp inverse() const {
    // f and g are signed, and f is odd. Modulo p, d and e are R^2 / x times f and g.
    Fp f = {Prime::p()}, g = *this, d = {}, e = {Prime::r_squared()};
    int delta = 1;
#pragma unroll 1
    while (!g.is_zero()) {
      // The lowest words decide the steps. Each row has one of them, and its factors of f and g.
      uint3 first = {f.word[0], 1, 0}, second = {g.word[0], 0, 1};
#pragma unroll 6
      for (int step = 0; step < STEPS; ++step, ++delta) {
        const uint3 was = first;
        const bool is_odd = second.x & 1, swaps = is_odd && delta > 0;
        const u32 times = swaps ? -1 : is_odd;
        if (swaps) first = second, delta = -delta;
        second = {(second.x + times * was.x) >> 1, second.y + times * was.y,
                  second.z + times * was.z};
        first.y *= 2, first.z *= 2;
      }
      const Fp next_f = mixed(first, f, g), next_d = mixed_residue(first, d, e);
      g = mixed(second, f, g), e = mixed_residue(second, d, e);
      f = next_f, d = next_d;
    }
    return f.is_negative() ? -d : d;
  }

 private:
  __device__ __forceinline__ static Fp inlined_product(const Fp& a, const Fp& b) {
    Sum sum;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) sum.add(i, a.word[i], b.word), sum.reduce(i);
    return sum.upper();
  }

  // After so many, a row's factors still fit in a word with their signs.
  static constexpr int STEPS = 30;

  __device__ bool is_negative() const { return int(word[WORDS - 1]) < 0; }

  // (row.y a + row.z b + multiple p) / 2^STEPS, in two's complement.
  __device__ __forceinline__ static Fp mixed(uint3 row, const Fp& a, const Fp& b,
                                             u32 multiple = 0) {
    Fp result;
    i64 sum = 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const auto wide = [i](u32 word) { return i + 1 < WORDS ? i64(word) : i64(int(word)); };
      const u32 below = sum;
      sum = (sum >> 32) + int(row.y) * wide(a.word[i]) + int(row.z) * wide(b.word[i]) +
            i64(multiple) * Prime::p().word[i];
      if (i > 0) result.word[i - 1] = __funnelshift_r(below, sum, STEPS);
    }
    result.word[WORDS - 1] = sum >> STEPS;
    return result;
  }

  // The same modulo p.
  __device__ __forceinline__ static Fp mixed_residue(uint3 row, const Fp& a, const Fp& b) {
    const u32 lowest = row.y * a.word[0] + row.z * b.word[0];
    Fp result = mixed(row, a, b, lowest * Prime::NEGATED_INVERSE % (1u << STEPS));
    add_carries(result.word, select(result.is_negative(), {Prime::p()}, {}).word);
    return result.trimmed();
  }

  // The residue of a number below 2p.
  __device__ Fp trimmed() const {
    Fp less = *this;
    return select(sub_borrows(less.word, Prime::p().word), *this, less);
  }

  // The two parts of `Montgomery::mul`. In row i the whole is below 3p 2^(32 (i + 1)), so nothing
  // carries out of word i + WORDS.
  struct Sum {
    u32 part[2][2 * WORDS + 1] = {};

    // Adds x w 2^(32 i), without the words of w below FIRST. If `gathers`, word i of both parts
    // ends up in part i & 1.
    template <int FIRST = 0>
    __device__ __forceinline__ void add(int i, u32 x, const u32* w, bool gathers = false) {
      constexpr int EVEN = (FIRST + 1) / 2 * 2, ODD = FIRST / 2 * 2;
      u32 *even = part[i & 1] + i, *odd = part[~i & 1] + i + 1;
      if (gathers) {
        mad_chain<(WORDS - ODD) / 2>(odd + ODD, x, w + ODD + 1, even[0], odd[-1]);
      } else {
        mad_chain<(WORDS - ODD) / 2>(odd + ODD, x, w + ODD + 1);
      }
      odd[WORDS] = 0;
      if constexpr (EVEN < WORDS) {
        // The odd part takes the carry, so that the next row's top pair starts as zeros.
        even[WORDS] = odd[WORDS - 1];
        mad_chain<(WORDS - EVEN) / 2>(even + EVEN, x, w + EVEN);
        odd[WORDS - 1] = even[WORDS];
        even[WORDS] = 0;
      }
    }

    // Clears word i with a multiple of p.
    __device__ __forceinline__ void reduce(int i) {
      add(i, (part[0][i] + part[1][i]) * Prime::NEGATED_INVERSE, Prime::p().word, true);
    }

    // Row I multiplies word I by itself, and by twice the words above it.
    template <int I>
    __device__ __forceinline__ void add_square(const u32* a) {
      u32 w[WORDS] = {};
      w[I] = a[I];
#pragma unroll
      for (int j = I + 1; j < WORDS; ++j) w[j] = __funnelshift_l(j > I + 1 ? a[j - 1] : 0, a[j], 1);
      add<I>(I, a[I], w);
      reduce(I);
      if constexpr (I + 1 < WORDS) add_square<I + 1>(a);
    }

    __device__ __forceinline__ Fp upper() const {
      Fp a, b;
#pragma unroll
      for (int i = 0; i < WORDS; ++i)
        a.word[i] = part[0][WORDS + i], b.word[i] = part[1][WORDS + i];
      return a + b;
    }
  };
};

// re + im u, where u^2 = -1. Every product is a call, because one is three times as long as Fp's.
template <class Prime>
struct Fp2 {
  using Base = Fp<Prime>;
  Base re, im;

  __device__ static Fp2 one() { return {Base::one(), {}}; }
  __device__ bool is_zero() const { return re.is_zero() && im.is_zero(); }
  __device__ bool is_reduced() const { return re.is_reduced() && im.is_reduced(); }
  __device__ static Fp2 select(bool condition, const Fp2& a, const Fp2& b) {
    return {Base::select(condition, a.re, b.re), Base::select(condition, a.im, b.im)};
  }

  __device__ friend Fp2 operator+(const Fp2& a, const Fp2& b) { return {a.re + b.re, a.im + b.im}; }
  __device__ friend Fp2 operator-(const Fp2& a, const Fp2& b) { return {a.re - b.re, a.im - b.im}; }
  __device__ Fp2 complement() const { return {re.complement(), im.complement()}; }
  __device__ Fp2 operator-() const { return {-re, -im}; }

  __device__ __noinline__ friend Fp2 operator*(const Fp2 a, const Fp2 b) {
    return {Base::dot(a.re, b.re, a.im.complement(), b.im), Base::dot(a.re, b.im, a.im, b.re)};
  }
  __device__ Fp2 squared() const { return {(re + im) * (re - im), (re + re) * im}; }

  __device__ static Fp2 product(const Fp2& a, const Fp2& b) { return a * b; }
  __device__ static Fp2 dot(const Fp2& a, const Fp2& b, const Fp2& c, const Fp2& d) {
    return a * b + c * d;
  }
  __device__ static Fp2 square(const Fp2& a) { return a.squared(); }

  __device__ Fp2 to_montgomery() const { return {re.to_montgomery(), im.to_montgomery()}; }
  __device__ Fp2 to_plain() const { return {re.to_plain(), im.to_plain()}; }

  __device__ Fp2 inverse() const {
    const Base scale = (re * re + im * im).inverse();
    return {re * scale, -im * scale};
  }
};

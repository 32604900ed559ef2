// BabyBear, KoalaBear and their quartic extensions, as Plonky3 stores them.
//
// An element is one word, x * 2^32 mod p, and is always below p. The header needs C++17 and
// includes nothing. It is public, as `cudalane_ops::field::MONTY31_HEADER`, so its names are API.
#pragma once

#define CUDALANE_MONTY31 __host__ __device__ __forceinline__ constexpr

namespace cudalane {

// `base` to the power `exponent`, in a field or an extension.
template <class T>
CUDALANE_MONTY31 T power(T base, unsigned long long exponent) {
  T result = T::one();
  for (; exponent != 0; exponent >>= 1) {
    if (exponent & 1) result = result * base;
    base = base * base;
  }
  return result;
}

// The field of a prime below 2^31 that is 1 modulo 2^16, in which X^4 - NON_RESIDUE is irreducible.
template <unsigned PRIME, unsigned NON_RESIDUE>
struct Monty31 {
  static_assert(PRIME >> 31 == 0 && PRIME % (1 << 16) == 1, "the prime does not suit Monty31");
  static constexpr unsigned P = PRIME, W = NON_RESIDUE;
  static constexpr unsigned NEGATED_INVERSE = P - 2;  // -1 / P modulo 2^32
  static constexpr unsigned R = (1ull << 32) % P, R_SQUARED = 1ull * R * R % P;

  unsigned word;

  // The element that a number below 2P stands for.
  static CUDALANE_MONTY31 Monty31 trim(unsigned x) { return {x < x - P ? x : x - P}; }
  // Montgomery's reduction: the word x / 2^32 mod P, for x below P * 2^32.
  static CUDALANE_MONTY31 Monty31 reduce(unsigned long long x) {
    return trim((x + 1ull * (unsigned(x) * NEGATED_INVERSE) * P) >> 32);
  }
  // The same for x below 2P * 2^32, such as a sum of four products of words.
  static CUDALANE_MONTY31 Monty31 reduce_sum(unsigned long long x) {
    return reduce(1ull * trim(x >> 32).word << 32 | unsigned(x));
  }

  static CUDALANE_MONTY31 Monty31 zero() { return {0}; }
  static CUDALANE_MONTY31 Monty31 one() { return {R}; }
  // Any integer, modulo P.
  static CUDALANE_MONTY31 Monty31 from_plain(unsigned x) { return reduce(1ull * x * R_SQUARED); }
  CUDALANE_MONTY31 unsigned to_plain() const { return reduce(word).word; }

  CUDALANE_MONTY31 Monty31 operator+(Monty31 b) const { return trim(word + b.word); }
  CUDALANE_MONTY31 Monty31 operator-(Monty31 b) const {
    const unsigned x = word - b.word;
    return {x < x + P ? x : x + P};
  }
  CUDALANE_MONTY31 Monty31 operator-() const { return zero() - *this; }
  CUDALANE_MONTY31 Monty31 operator*(Monty31 b) const { return reduce(1ull * word * b.word); }
  CUDALANE_MONTY31 bool operator==(Monty31 b) const { return word == b.word; }
  CUDALANE_MONTY31 bool operator!=(Monty31 b) const { return word != b.word; }

  // Zero gives zero.
  CUDALANE_MONTY31 Monty31 inverse() const { return power(*this, P - 2); }
};

using BabyBear = Monty31<0x78000001, 11>;
using KoalaBear = Monty31<0x7f000001, 3>;

// c[0] + c[1] X + c[2] X^2 + c[3] X^3, where X^4 = F::W. It moves as one aligned 16-byte vector.
template <class F>
struct alignas(16) Quartic {
  F c[4];

  static CUDALANE_MONTY31 Quartic from_base(F x) { return {{x, {0}, {0}, {0}}}; }
  static CUDALANE_MONTY31 Quartic zero() { return from_base(F::zero()); }
  static CUDALANE_MONTY31 Quartic one() { return from_base(F::one()); }

  CUDALANE_MONTY31 Quartic operator+(Quartic b) const {
    return {{c[0] + b.c[0], c[1] + b.c[1], c[2] + b.c[2], c[3] + b.c[3]}};
  }
  CUDALANE_MONTY31 Quartic operator-(Quartic b) const {
    return {{c[0] - b.c[0], c[1] - b.c[1], c[2] - b.c[2], c[3] - b.c[3]}};
  }
  CUDALANE_MONTY31 Quartic operator-() const { return zero() - *this; }
  CUDALANE_MONTY31 Quartic operator+(F b) const { return {{c[0] + b, c[1], c[2], c[3]}}; }
  CUDALANE_MONTY31 Quartic operator-(F b) const { return {{c[0] - b, c[1], c[2], c[3]}}; }
  CUDALANE_MONTY31 Quartic operator*(F b) const {
    return {{c[0] * b, c[1] * b, c[2] * b, c[3] * b}};
  }
  // A factor that a loop does not change is best on the right, whose multiples by W are then
  // shared.
  CUDALANE_MONTY31 Quartic operator*(Quartic b) const {
    const F w1 = times_w(b.c[1]), w2 = times_w(b.c[2]), w3 = times_w(b.c[3]);
    return {{dot(b.c[0], w3, w2, w1), dot(b.c[1], b.c[0], w3, w2), dot(b.c[2], b.c[1], b.c[0], w3),
             dot(b.c[3], b.c[2], b.c[1], b.c[0])}};
  }
  CUDALANE_MONTY31 bool operator==(Quartic b) const {
    return c[0] == b.c[0] && c[1] == b.c[1] && c[2] == b.c[2] && c[3] == b.c[3];
  }
  CUDALANE_MONTY31 bool operator!=(Quartic b) const { return !(*this == b); }

  // Zero gives zero. x(X) x(-X) is even, and times its own conjugate it lies in the base field.
  CUDALANE_MONTY31 Quartic inverse() const {
    const Quartic mirrored = {{c[0], -c[1], c[2], -c[3]}}, even = *this * mirrored;
    const F a = even.c[0], b = even.c[2], scale = (a * a - times_w(b * b)).inverse();
    return mirrored * Quartic{{a * scale, {0}, -b * scale, {0}}};
  }

 private:
  static CUDALANE_MONTY31 F times_w(F x) {
    constexpr F w = F::from_plain(F::W);
    return x * w;
  }
  CUDALANE_MONTY31 F dot(F b0, F b1, F b2, F b3) const {
    return F::reduce_sum(1ull * c[0].word * b0.word + 1ull * c[1].word * b1.word +
                         1ull * c[2].word * b2.word + 1ull * c[3].word * b3.word);
  }
};

}  // namespace cudalane

#undef CUDALANE_MONTY31

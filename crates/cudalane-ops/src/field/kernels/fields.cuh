// Modular arithmetic, one struct for each family of primes. The modulus is a kernel argument, so
// one compiled kernel serves every prime of its family.
//
// A family may leave values unreduced. These are the rules that all of them meet:
//   prepare(w)                   the twiddle for w, which is in Montgomery form
//   mul(x, twiddle)              x * w, a "product", for any x; so x keeps its form
//   add_product, sub_product     of any value and a product
//   add(a, b)                    of two values as small as products, and as small itself
//   difference(a, b)             of two such values, but only fit for `mul`
//   admit(x)                     makes an input as small as a product
//   reduce(points)               makes outputs canonical
#pragma once

#include "carry.cuh"

// field/constants.rs declares the same struct and documents its fields.
struct alignas(8) Constants {
  u32 p[8], top_multiple[8];
  u64 negated_inverse;
};

// Primes below 2^31.
struct Prime31 : Constants {
  using Element = u32;
  using Twiddle = u32;

  __device__ u32 prepare(u32 w) const { return w; }
  __device__ u32 mul(u32 x, u32 w) const {
    const u64 product = u64(x) * w;
    const u32 quotient = mad_high(u32(product) * u32(negated_inverse), p[0], product);
    return min(quotient, quotient - p[0]);
  }
  __device__ u32 add_product(u32 a, u32 b) const { return min(a + b, add3(a, b, -p[0])); }
  __device__ u32 sub_product(u32 a, u32 b) const { return min(a - b, difference(a, b)); }
  __device__ u32 add(u32 a, u32 b) const { return add_product(a, b); }
  __device__ u32 difference(u32 a, u32 b) const { return add3(a, -b, p[0]); }
  __device__ u32 admit(u32 x) const { return x; }
  template <int COUNT>
  __device__ void reduce(u32 (&)[COUNT]) const {}
};

// Primes below 2^64.
struct Prime64 : Constants {
  using Element = u64;
  using Twiddle = u64;

  __device__ u64 prime() const { return u64(p[1]) << 32 | p[0]; }
  __device__ u64 prepare(u64 w) const { return w; }
  __device__ u64 mul(u64 x, u64 w) const {
    return difference(__umul64hi(x, w), __umul64hi(x * w * -negated_inverse, prime()));
  }
  __device__ u64 add_product(u64 a, u64 b) const { return difference(a, prime() - b); }
  __device__ u64 sub_product(u64 a, u64 b) const { return difference(a, b); }
  __device__ u64 add(u64 a, u64 b) const { return add_product(a, b); }
  __device__ u64 difference(u64 a, u64 b) const { return a - b + (a < b ? prime() : 0); }
  __device__ u64 admit(u64 x) const { return x; }
  template <int COUNT>
  __device__ void reduce(u64 (&)[COUNT]) const {}
};

// p = 2^64 - 2^32 + 1, whose Montgomery reduction needs no multiplication. Products are below p,
// and other values are any 64 bits.
struct Goldilocks : Constants {
  using Element = u64;
  using Twiddle = u64;
  static constexpr u64 P = 0xffffffff00000001;

  __device__ u64 prepare(u64 w) const { return w; }
  __device__ u64 mul(u64 x, u64 w) const {
    u64 low, high;
    mul_wide(x, w, low, high);
    return sub_goldilocks(high, goldilocks_multiple(low));
  }
  __device__ u64 add_product(u64 a, u64 b) const { return add_goldilocks(a, b); }
  __device__ u64 sub_product(u64 a, u64 b) const { return sub_goldilocks(a, b); }
  __device__ u64 add(u64 a, u64 b) const { return sub_goldilocks(a, P - b); }
  __device__ u64 difference(u64 a, u64 b) const { return sub_goldilocks(a, b); }
  __device__ u64 admit(u64 x) const { return x >= P ? x - P : x; }
  template <int COUNT>
  __device__ void reduce(u64 (&x)[COUNT]) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) x[i] = admit(x[i]);
  }
};

#ifdef TRIMS

struct alignas(16) Words256 {
  u32 word[8];
};

// Primes below 2^256. A product starts below 3p, and p comes off it up to TRIMS times, to bring it
// below a `margin` of (3 - TRIMS) p that fits in 256 bits. Other values are any 256 bits, so a sum
// or a difference needs a correction only if it carries.
//
// A twiddle holds w * 2^128 and w * 2^256. The halves of x multiply one each, so their sum is only
// 128 bits too long, and half a Montgomery reduction finishes it: 96 wide multiplications where a
// Montgomery product has 128.
struct Prime256 : Constants {
  using Element = Words256;
  struct Twiddle {
    Element for_low, for_high;
  };
  static constexpr int HALF = 4;

  u32 margin[8] = {};

  __device__ explicit Prime256(const Constants& constants) : Constants(constants) {
#pragma unroll
    for (int i = TRIMS; i < 3; ++i) add_words(margin, p, 0);
  }

  // A sum kept in two parts, so that every 64-bit product lands on an aligned register pair: part 0
  // takes the products that start at even words, and part 1 those that start at odd words.
  struct Sum {
    u32 part[2][HALF + 9] = {};

    // Adds x * w * 2^(32 i), where w is at most p, as term `term` of the three for this i. Term 0
    // also gathers word i into part i & 1.
    __device__ void add(int i, int term, u32 x, const u32* w) {
      u32 *even = part[i & 1] + i, *odd = part[~i & 1] + i + 1;
      // While the terms so far fit in nine words, nothing carries out of the odd part's top word.
      const bool fits = term < 3 - TRIMS && TRIMS < 2;
      u32 never = 0;
      u32& top = fits ? never : odd[8];
      if (term == 0 && i > 0) {
        mad_alternate_after(even[0], odd[-1], odd, top, x, w + 1);
      } else {
        mad_alternate(odd, top, x, w + 1);
      }
      mad_alternate(even, fits ? odd[7] : even[8], x, w);
    }
    // Writes the sum over 2^128 to `out`, and returns its ninth word.
    __device__ u32 upper(Element& out) const {
#pragma unroll
      for (int i = 0; i < 8; ++i) out.word[i] = part[0][HALF + i];
      return add_words(out.word, part[1] + HALF, part[0][HALF + 8] + part[1][HALF + 8]);
    }
  };

  // Subtracts m from the nine-word number (top, x) unless that would make it negative.
  __device__ static void trim(Element& x, u32& top, const u32* m) {
    Element less = x;
    const u32 less_top = sub_words(less.word, m, top);
    if (int(less_top) >= 0) x = less, top = less_top;
  }

  __device__ Twiddle prepare(Element w) const {
    u32 top = 0;
#pragma unroll
    for (int i = TRIMS; i < 2; ++i) trim(w, top, p);
    Sum sum;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum.part[0][i] = w.word[i];
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      sum.add(i, 0, (sum.part[0][i] + sum.part[1][i]) * u32(negated_inverse), p);
    }
    Twiddle twiddle;
    sum.upper(twiddle.for_low);
    twiddle.for_high = w;
    return twiddle;
  }

  __device__ Element mul(const Element& x, const Twiddle& w) const {
    Sum sum;
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      sum.add(i, 0, x.word[i], w.for_low.word);
      sum.add(i, 1, x.word[HALF + i], w.for_high.word);
      sum.add(i, 2, sum.part[i & 1][i] * u32(negated_inverse), p);
    }
    Element product;
    u32 top = sum.upper(product);  // below 3p
    if (TRIMS == 1) {
      // The leading words are enough to tell a product over 2p from one under p.
      sub_words_if(top != 0 || product.word[7] > p[7], product.word, p);
    } else if (TRIMS == 2) {
      trim(product, top, p);
      trim(product, top, p);
    }
    return product;
  }

  __device__ Element add_product(Element a, const Element& b) const {
    sub_words_if(add_words(a.word, b.word, 0), a.word, margin);
    return a;
  }
  __device__ Element sub_product(Element a, const Element& b) const {
    add_words_if(sub_words(a.word, b.word, 0), a.word, margin);
    return a;
  }
  __device__ Element add(Element a, const Element& b) const {
    u32 top = add_words(a.word, b.word, 0);
    trim(a, top, margin);
    return a;
  }
  __device__ Element difference(const Element& a, const Element& b) const {
    return sub_product(a, b);
  }
  __device__ Element admit(const Element& x) const { return x; }

  // Long division: trims by `top_multiple`, then by its half, and so on down to p, which is odd.
  template <int COUNT>
  __device__ void reduce(Element (&x)[COUNT]) const {
    u32 m[9] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) m[i] = top_multiple[i];
#pragma unroll 1
    for (;;) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        u32 top = 0;
        trim(x[i], top, m);
      }
      if (m[0] & 1) return;
#pragma unroll
      for (int i = 0; i < 8; ++i) m[i] = __funnelshift_r(m[i], m[i + 1], 1);
    }
  }
};

#endif

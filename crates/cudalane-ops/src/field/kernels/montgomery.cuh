// Arithmetic modulo any odd number of any count of 64-bit limbs, with R = 2^(64 LIMBS).
//
// Operands and results are below p, which may use every bit. The names are those of fields.cuh.
#pragma once

#include "base.cuh"

// sum[0 .. 2 PAIRS] += x * (w[0] + w[2] 2^64 + ...), plus the carry of a += b. Nothing may carry
// out of the last word. Each lo/hi pair becomes one 64-bit multiply-add. The carry flag does not
// survive between asm statements, so a long chain is cut into pieces that pass it in a register.
template <int PAIRS>
__device__ __forceinline__ void mad_chain(u32* sum, u32 x, const u32* w, u32& a, u32 b) {
  constexpr int PIECE = PAIRS >= 6 ? 6 : PAIRS >= 4 ? 4 : PAIRS > 1 ? PAIRS : 1;
  u32 carry = 0;
  u32& top = PAIRS > PIECE ? carry : sum[2 * PAIRS];
  // An input that the compiler knows to equal a word of the sum may be given that word's register.
  // So each statement copies its factors before it writes anything.
  if constexpr (PIECE == 6) {
    asm("{.reg .u32 x,w<6>; mov.u32 x,%15; mov.u32 w0,%16; mov.u32 w1,%17; mov.u32 w2,%18;"
        "mov.u32 w3,%19; mov.u32 w4,%20; mov.u32 w5,%21; add.cc.u32 %0,%0,%14;"
        "madc.lo.cc.u32 %2,x,w0,%2; madc.hi.cc.u32 %3,x,w0,%3; madc.lo.cc.u32 %4,x,w1,%4;"
        "madc.hi.cc.u32 %5,x,w1,%5; madc.lo.cc.u32 %6,x,w2,%6; madc.hi.cc.u32 %7,x,w2,%7;"
        "madc.lo.cc.u32 %8,x,w3,%8; madc.hi.cc.u32 %9,x,w3,%9; madc.lo.cc.u32 %10,x,w4,%10;"
        "madc.hi.cc.u32 %11,x,w4,%11; madc.lo.cc.u32 %12,x,w5,%12; madc.hi.cc.u32 %13,x,w5,%13;"
        "addc.u32 %1,%1,0;}"
        : "+r"(a), "+r"(top), "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3]), "+r"(sum[4]),
          "+r"(sum[5]), "+r"(sum[6]), "+r"(sum[7]), "+r"(sum[8]), "+r"(sum[9]), "+r"(sum[10]),
          "+r"(sum[11])
        : "r"(b), "r"(x), "r"(w[0]), "r"(w[2]), "r"(w[4]), "r"(w[6]), "r"(w[8]), "r"(w[10]));
  } else if constexpr (PIECE == 4) {
    asm("{.reg .u32 x,w<4>; mov.u32 x,%11; mov.u32 w0,%12; mov.u32 w1,%13; mov.u32 w2,%14;"
        "mov.u32 w3,%15; add.cc.u32 %0,%0,%10; madc.lo.cc.u32 %2,x,w0,%2; madc.hi.cc.u32 "
        "%3,x,w0,%3;"
        "madc.lo.cc.u32 %4,x,w1,%4; madc.hi.cc.u32 %5,x,w1,%5; madc.lo.cc.u32 %6,x,w2,%6;"
        "madc.hi.cc.u32 %7,x,w2,%7; madc.lo.cc.u32 %8,x,w3,%8; madc.hi.cc.u32 %9,x,w3,%9;"
        "addc.u32 %1,%1,0;}"
        : "+r"(a), "+r"(top), "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3]), "+r"(sum[4]),
          "+r"(sum[5]), "+r"(sum[6]), "+r"(sum[7])
        : "r"(b), "r"(x), "r"(w[0]), "r"(w[2]), "r"(w[4]), "r"(w[6]));
  } else if constexpr (PIECE == 3) {
    asm("{.reg .u32 x,w<3>; mov.u32 x,%9; mov.u32 w0,%10; mov.u32 w1,%11; mov.u32 w2,%12;"
        "add.cc.u32 %0,%0,%8; madc.lo.cc.u32 %2,x,w0,%2; madc.hi.cc.u32 %3,x,w0,%3;"
        "madc.lo.cc.u32 %4,x,w1,%4; madc.hi.cc.u32 %5,x,w1,%5; madc.lo.cc.u32 %6,x,w2,%6;"
        "madc.hi.cc.u32 %7,x,w2,%7; addc.u32 %1,%1,0;}"
        : "+r"(a), "+r"(top), "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3]), "+r"(sum[4]),
          "+r"(sum[5])
        : "r"(b), "r"(x), "r"(w[0]), "r"(w[2]), "r"(w[4]));
  } else if constexpr (PIECE == 2) {
    asm("{.reg .u32 x,w<2>; mov.u32 x,%7; mov.u32 w0,%8; mov.u32 w1,%9; add.cc.u32 %0,%0,%6;"
        "madc.lo.cc.u32 %2,x,w0,%2; madc.hi.cc.u32 %3,x,w0,%3; madc.lo.cc.u32 %4,x,w1,%4;"
        "madc.hi.cc.u32 %5,x,w1,%5; addc.u32 %1,%1,0;}"
        : "+r"(a), "+r"(top), "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
        : "r"(b), "r"(x), "r"(w[0]), "r"(w[2]));
  } else {
    asm("{.reg .u32 x,w; mov.u32 x,%5; mov.u32 w,%6; add.cc.u32 %0,%0,%4;"
        "madc.lo.cc.u32 %2,x,w,%2; madc.hi.cc.u32 %3,x,w,%3; addc.u32 %1,%1,0;}"
        : "+r"(a), "+r"(top), "+r"(sum[0]), "+r"(sum[1])
        : "r"(b), "r"(x), "r"(w[0]));
  }
  if constexpr (PAIRS > PIECE) {
    mad_chain<PAIRS - PIECE>(sum + 2 * PIECE, x, w + 2 * PIECE, carry, ~0u);
  }
}

// The same with no carry coming in.
template <int PAIRS>
__device__ __forceinline__ void mad_chain(u32* sum, u32 x, const u32* w) {
  u32 nothing = 0;
  mad_chain<PAIRS>(sum, x, w, nothing, 0);
}

template <int LIMBS>
struct Montgomery {
  static constexpr int WORDS = 2 * LIMBS;
  struct Element {
    u32 word[WORDS];
  };

  Element p;
  u32 negated_inverse;  // -1 / p modulo 2^32

  // a * b / R, by coarsely integrated operand scanning (CIOS). One operand may be p or more.
  //
  // The sum is kept in two parts, so that every 64-bit product lands on an aligned register pair:
  // part 0 takes the products that start at even words, and part 1 those that start at odd words.
  __device__ Element mul(const Element& a, const Element& b) const {
    u32 part[2][2 * WORDS + 1] = {};
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      u32 *even = part[i & 1] + i, *odd = part[~i & 1] + i + 1;
      const u32 x = a.word[i];
      // Word i gathers in `even`, where a multiple of p then clears it.
      mad_chain<LIMBS>(odd, x, b.word + 1, even[0], odd[-1]);
      mad_chain<LIMBS>(even, x, b.word);
      const u32 multiple = even[0] * negated_inverse;
      mad_chain<LIMBS>(odd, multiple, p.word + 1);
      mad_chain<LIMBS>(even, multiple, p.word);
    }
    add_with_carry<WORDS + 1>(part[0] + WORDS, part[1] + WORDS);
    return trim(part[0] + WORDS, part[0][2 * WORDS]);
  }

  __device__ Element add(Element a, const Element& b) const {
    const u32 top = add_with_carry<WORDS>(a.word, b.word);
    return trim(a.word, top);
  }

  __device__ Element sub_product(Element a, const Element& b) const {
    if (borrows(a.word, b.word)) add_with_carry<WORDS>(a.word, p.word);
    return a;
  }

  __device__ Element admit(const Element& x) const { return x; }

 private:
  // a += b. Returns the carry.
  template <int COUNT>
  __device__ static u32 add_with_carry(u32* a, const u32* b) {
    u64 sum = 0;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) a[i] = u32(sum = (sum >> 32) + a[i] + b[i]);
    return sum >> 32;
  }

  // a -= b. Returns whether that borrows.
  __device__ static bool borrows(u32* a, const u32* b) {
    i64 difference = 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) a[i] = u32(difference = (difference >> 32) + a[i] - b[i]);
    return difference < 0;
  }

  // The residue of the number below 2p that has the words `x`, and then `top`.
  __device__ Element trim(const u32* x, u32 top) const {
    Element less;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) less.word[i] = x[i];
    const bool is_reduced = borrows(less.word, p.word) && top == 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) less.word[i] = is_reduced ? x[i] : less.word[i];
    return less;
  }
};

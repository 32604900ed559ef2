// The primes of the curves' coordinates, for `Fp` in fixed.cuh. curves.rs has the same.
#pragma once

#include "fixed.cuh"

struct Bn254 {
  static constexpr int WORDS = 8;
  static constexpr u32 NEGATED_INVERSE = 0xe4866389;
  __device__ static Words<WORDS> p() {
    return {{0xd87cfd47, 0x3c208c16, 0x6871ca8d, 0x97816a91, 0x8181585d, 0xb85045b6, 0xe131a029,
             0x30644e72}};
  }
  __device__ static Words<WORDS> one() {
    return {{0xc58f0d9d, 0xd35d438d, 0xf5c70b3d, 0x0a78eb28, 0x7879462c, 0x666ea36f, 0x9a07df2f,
             0x0e0a77c1}};
  }
  __device__ static Words<WORDS> r_squared() {
    return {{0x538afa89, 0xf32cfc5b, 0xd44501fb, 0xb5e71911, 0x0a417ff6, 0x47ab1eff, 0xcab8351f,
             0x06d89f71}};
  }
};

struct Bls12_381 {
  static constexpr int WORDS = 12;
  static constexpr u32 NEGATED_INVERSE = 0xfffcfffd;
  __device__ static Words<WORDS> p() {
    return {{0xffffaaab, 0xb9feffff, 0xb153ffff, 0x1eabfffe, 0xf6b0f624, 0x6730d2a0, 0xf38512bf,
             0x64774b84, 0x434bacd7, 0x4b1ba7b6, 0x397fe69a, 0x1a0111ea}};
  }
  __device__ static Words<WORDS> one() {
    return {{0x0002fffd, 0x76090000, 0xc40c0002, 0xebf4000b, 0x53c758ba, 0x5f489857, 0x70525745,
             0x77ce5853, 0xa256ec6d, 0x5c071a97, 0xfa80e493, 0x15f65ec3}};
  }
  __device__ static Words<WORDS> r_squared() {
    return {{0x1c341746, 0xf4df1f34, 0x09d104f1, 0x0a76e6a6, 0x4c95b6d5, 0x8de5476c, 0x939d83c0,
             0x67eb88a9, 0xb519952d, 0x9a793e85, 0x92cae3aa, 0x11988fe5}};
  }
};

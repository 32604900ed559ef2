// The arithmetic of a draw, which gives the same bits as weight.rs.
#pragma once

#include "base.cuh"

// An integer that orders numbers as they are ordered, with both zeros equal.
__device__ __forceinline__ u32 key_of(float x) {
  const u32 bits = __float_as_uint(__fadd_rn(x, 0.0f));
  return bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}

__device__ __forceinline__ float number_of(u32 key) {
  return __uint_as_float(key >> 31 ? key ^ 0x80000000u : ~key);
}

// 2^(31 + (x - peak) * rate), rounded to an integer. No step is fused.
__device__ __forceinline__ u32 weight_of(float x, float peak, float rate) {
  constexpr float ROUNDER = 12582912.0f;
  constexpr float TAYLOR[] = {1.3333558e-3f, 9.618129e-3f, 5.550411e-2f,
                              0.2402265f,    0.6931472f,   1.0f};
  const float exponent = fmaxf(__fmul_rn(__fsub_rn(x, peak), rate), -33.0f);
  const float shifted = __fadd_rn(exponent, ROUNDER);
  const float fraction = __fsub_rn(exponent, __fsub_rn(shifted, ROUNDER));
  float power = 1.540353e-4f;
#pragma unroll
  for (int i = 0; i < 6; ++i) power = __fadd_rn(__fmul_rn(power, fraction), TAYLOR[i]);
  const float scaled =
      __uint_as_float(__float_as_uint(power) + ((__float_as_uint(shifted) + 31) << 23));
  return __float2uint_rz(__fadd_rn(scaled, 0.5f));
}

// The first two words of Philox4x32-10, with `seed` as its key.
__device__ __forceinline__ u64 random_bits(u64 seed, u32 counter) {
  uint4 state = make_uint4(counter, 0, 0, 0);
  uint2 key = make_uint2(seed, seed >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 a = u64(0xd2511f53u) * state.x, b = u64(0xcd9e8d57u) * state.z;
    state = make_uint4((b >> 32) ^ state.y ^ key.x, b, (a >> 32) ^ state.w ^ key.y, a);
    key = make_uint2(key.x + 0x9e3779b9u, key.y + 0xbb67ae85u);
  }
  return u64(state.y) << 32 | state.x;
}

// Work on single points, with a thread for each.
//
// Defines: those of group.cuh.

#include "group.cuh"
#include "scalar.cuh"

constexpr u32 THREADS = 128, MOST_COPIES = 16;

// An argument with room for a point of any curve.
struct Constant {
  u64 limbs[24];
};

__device__ __forceinline__ u64 thread_index() { return u64(blockIdx.x) * THREADS + threadIdx.x; }

// Writes `copies` of each base in Montgomery form, each 2^span times the one before.
extern "C" __global__ void __launch_bounds__(THREADS)
    msm_prepare(const u64* bases, u64 len, u32 is_plain, u32 copies, u32 span, Affine* table) {
  if (thread_index() >= len) return;
  Affine* row = table + thread_index() * copies;
  Affine p = row[0] = read_point(bases, thread_index(), is_plain);
  if (copies == 1) return;

  // In Jacobian coordinates, a doubling only multiplies z by 2y. So a copy's z is the product of
  // `factors` up to its own, and one inversion serves them all.
  F factors[MOST_COPIES], z = F::one();
#pragma unroll 1
  for (u32 copy = 1; copy < copies; ++copy) {
    F factor = F::one();
#pragma unroll 1
    for (u32 i = 0; i < span; ++i) {
      const F u = p.y + p.y, v = u.squared(), s = p.x * v, xx = p.x.squared(), m = xx + xx + xx;
      factor = factor * u;
      p.x = m.squared() - s - s;
      p.y = m * (s - p.x) - u * p.y * v;
    }
    row[copy] = p;
    factors[copy] = factor;
    z = z * factor;
  }
  F scale = invert(z);
#pragma unroll 1
  for (u32 copy = copies - 1; copy > 0; --copy) {
    const F square = scale.squared();
    row[copy] = {row[copy].x * square, row[copy].y * square * scale};
    scale = scale * factors[copy];
  }
}

__device__ inline Point times(const Affine& base, const Scalar& scalar) {
  const Point addend = Point::from(base);
  Point sum = {};
#pragma unroll 1
  for (int bit = 255; bit >= 0; --bit) {
    if (!sum.is_infinity()) double_in_place(sum);
    if (scalar.word[bit / 32] >> bit % 32 & 1) add_in_place(sum, addend);
  }
  return sum;
}

// Multiplies one base, which is in Montgomery form, by each scalar.
extern "C" __global__ void __launch_bounds__(THREADS)
    msm_multiples(const __grid_constant__ Constant base, const u64* scalars, u64 len,
                  const __grid_constant__ Order order, u32 is_plain, u64* results) {
  if (thread_index() >= len) return;
  Affine p;
  memcpy(&p, base.limbs, sizeof(p));
  const Point product = times(p, order.read(scalars, thread_index()));
  write_point(results, thread_index(), is_plain, to_affine(product));
}

// `Defect` in check.rs has the same values.
enum Defect { UNREDUCED, OFF_CURVE, OUTSIDE_SUBGROUP, DEFECTS };

// Lowers `verdict` to DEFECTS times the index of each bad base, plus its defect. b is plain.
extern "C" __global__ void __launch_bounds__(THREADS)
    msm_check(const u64* bases, u64 len, u32 is_plain, const __grid_constant__ Constant coefficient,
              u32 checks_subgroup, const __grid_constant__ Order order, u64* verdict) {
  if (thread_index() >= len) return;
  Affine p = read_point(bases, thread_index(), false);
  if (p.is_infinity()) return;
  F b;
  memcpy(&b, coefficient.limbs, sizeof(b));
  const auto report = [&](Defect defect) { atomicMin(verdict, thread_index() * DEFECTS + defect); };
  if (!p.x.is_reduced() || !p.y.is_reduced()) return report(UNREDUCED);
  p = read_point(bases, thread_index(), is_plain);
  if (!(p.y.squared() - p.x.squared() * p.x - b.to_montgomery()).is_zero())
    return report(OFF_CURVE);
  if (checks_subgroup && !times(p, order.r).is_infinity()) report(OUTSIDE_SUBGROUP);
}

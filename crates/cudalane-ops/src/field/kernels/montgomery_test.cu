// Lets tests.rs check montgomery.cuh at any count of limbs.
//
// Defines: TESTED_LIMBS.

#include "montgomery.cuh"

using Element = Montgomery<TESTED_LIMBS>::Element;

extern "C" __global__ void combine(const Element (*pairs)[2], Element (*results)[5], Element p,
                                   u32 negated_inverse) {
  const Montgomery<TESTED_LIMBS> field = {p, negated_inverse};
  const Element a = pairs[threadIdx.x][0], b = pairs[threadIdx.x][1];
  results[threadIdx.x][0] = field.add(a, b);
  results[threadIdx.x][1] = field.sub_product(a, b);
  results[threadIdx.x][2] = field.mul(a, b);
  // A constant factor lets the compiler share registers in other ways.
  results[threadIdx.x][3] = field.mul(a, {{1}});
  results[threadIdx.x][4] = field.mul({{1}}, b);
}

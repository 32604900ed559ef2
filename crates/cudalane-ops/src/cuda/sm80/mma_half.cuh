// mma.sync for either 16-bit type. mma.cuh has the layouts of the fragments.
#pragma once

#include "element.cuh"
#include "mma.cuh"

// mma_f16() for bf16 or f16.
template <typename T>
__device__ __forceinline__ void mma_half(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (IS_SAME<T, f16>) {
    mma_f16(sums, a, b0, b1);
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// Like load_matrices(), but a lane receives element g of rows 2t and 2t + 1 of each matrix.
__device__ __forceinline__ void load_matrices_transposed(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

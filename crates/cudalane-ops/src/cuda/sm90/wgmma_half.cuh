// Warpgroup matrix instructions for bf16 and f16, in every width that is a multiple of 16.
//
// A tile in shared memory has wgmma.cuh's swizzled rows of 128 bytes. In a K-major tile such a row
// holds 64 of the depth. An MN-major tile is made of panels: a row of one holds one step of the
// depth for 64 of the operand's rows.
#pragma once

#include "element.cuh"
#include "mma_half.cuh"
#include "wgmma_registers.cuh"

enum Major { K_MAJOR, MN_MAJOR };

// The 16-bit elements in a swizzled row.
constexpr int SWIZZLE_ROW = SWIZZLE_ROW_BYTES / 2;

// Describes an MN-major tile whose panels lie `panel_bytes` apart. transposed_descriptor_step()
// moves it along the depth.
__device__ __forceinline__ u32 panels_descriptor(u32 address, u32 panel_bytes) {
  return tile_descriptor(address) | panel_bytes / 16 << 16;
}

// Stores four matrices of 8 rows by 16 bytes: the reverse of load_matrices().
__device__ __forceinline__ void store_matrices(u32 row, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// clang-format off
#define WGMMA_NAMES_72 WGMMA_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WGMMA_NAMES_80 WGMMA_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define WGMMA_NAMES_88 WGMMA_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define WGMMA_NAMES_96 WGMMA_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WGMMA_NAMES_104 WGMMA_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define WGMMA_NAMES_112 WGMMA_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define WGMMA_NAMES_120 WGMMA_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define WGMMA_NAMES_128 WGMMA_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_SUMS_72 WGMMA_SUMS_64, WGMMA_EIGHT(64)
#define WGMMA_SUMS_80 WGMMA_SUMS_72, WGMMA_EIGHT(72)
#define WGMMA_SUMS_88 WGMMA_SUMS_80, WGMMA_EIGHT(80)
#define WGMMA_SUMS_96 WGMMA_SUMS_88, WGMMA_EIGHT(88)
#define WGMMA_SUMS_104 WGMMA_SUMS_96, WGMMA_EIGHT(96)
#define WGMMA_SUMS_112 WGMMA_SUMS_104, WGMMA_EIGHT(104)
#define WGMMA_SUMS_120 WGMMA_SUMS_112, WGMMA_EIGHT(112)
#define WGMMA_SUMS_128 WGMMA_SUMS_120, WGMMA_EIGHT(120)

// REST names the operands after the sums, and FLAG the one that says whether to accumulate.
#define WGMMA_HALF_ASM(TYPE, N, COUNT, FLAG, REST, ...)                          \
  asm volatile("{\n"                                                             \
               ".reg .pred accumulate;\n"                                        \
               "setp.ne.u32 accumulate, %" #FLAG ", 0;\n"                        \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE   \
               " {" WGMMA_NAMES_##COUNT "}, " REST ";\n"                         \
               "}"                                                               \
               : WGMMA_SUMS_##COUNT : "r"(u32{accumulate}), __VA_ARGS__)

#define WGMMA_HALF_EITHER(...)                                                   \
  if constexpr (IS_SAME<T, bf16>) WGMMA_HALF_ASM("bf16", __VA_ARGS__);           \
  else WGMMA_HALF_ASM("f16", __VA_ARGS__)

// Defines, for one width, d = a · bᵀ, plus d if `accumulate`:
// - wgmma_half<T, A, B>(d, a, b, accumulate), where a and b are descriptors;
// - wgmma_half<T, B>(d, a, b, accumulate), where a is in registers, as in wgmma_registers.cuh.
// P0 to P6 are the operand numbers that follow the COUNT sums.
#define WGMMA_HALF_DEFINE(N, COUNT, P0, P1, P2, P3, P4, P5, P6)                                   \
  template <typename T, Major A = K_MAJOR, Major B = K_MAJOR>                                     \
  __device__ __forceinline__ void wgmma_half(float (&d)[COUNT], u32 a, u32 b, bool accumulate) {  \
    WGMMA_HALF_EITHER(N, COUNT, P0, "%" #P1 ", %" #P2 ", accumulate, 1, 1, %" #P3 ", %" #P4,      \
                      "l"(full_descriptor(a)), "l"(full_descriptor(b)), "n"(int(A)),              \
                      "n"(int(B)));                                                               \
  }                                                                                               \
  template <typename T, Major B = K_MAJOR>                                                        \
  __device__ __forceinline__ void wgmma_half(float (&d)[COUNT], const u32 (&a)[4], u32 b,         \
                                             bool accumulate) {                                   \
    WGMMA_HALF_EITHER(N, COUNT, P0,                                                               \
                      "{%" #P1 ", %" #P2 ", %" #P3 ", %" #P4 "}, %" #P5                           \
                      ", accumulate, 1, 1, %" #P6,                                                \
                      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(full_descriptor(b)),        \
                      "n"(int(B)));                                                               \
  }

WGMMA_HALF_DEFINE(16, 8, 8, 9, 10, 11, 12, 13, 14)
WGMMA_HALF_DEFINE(32, 16, 16, 17, 18, 19, 20, 21, 22)
WGMMA_HALF_DEFINE(48, 24, 24, 25, 26, 27, 28, 29, 30)
WGMMA_HALF_DEFINE(64, 32, 32, 33, 34, 35, 36, 37, 38)
WGMMA_HALF_DEFINE(80, 40, 40, 41, 42, 43, 44, 45, 46)
WGMMA_HALF_DEFINE(96, 48, 48, 49, 50, 51, 52, 53, 54)
WGMMA_HALF_DEFINE(112, 56, 56, 57, 58, 59, 60, 61, 62)
WGMMA_HALF_DEFINE(128, 64, 64, 65, 66, 67, 68, 69, 70)
WGMMA_HALF_DEFINE(144, 72, 72, 73, 74, 75, 76, 77, 78)
WGMMA_HALF_DEFINE(160, 80, 80, 81, 82, 83, 84, 85, 86)
WGMMA_HALF_DEFINE(176, 88, 88, 89, 90, 91, 92, 93, 94)
WGMMA_HALF_DEFINE(192, 96, 96, 97, 98, 99, 100, 101, 102)
WGMMA_HALF_DEFINE(208, 104, 104, 105, 106, 107, 108, 109, 110)
WGMMA_HALF_DEFINE(224, 112, 112, 113, 114, 115, 116, 117, 118)
WGMMA_HALF_DEFINE(240, 120, 120, 121, 122, 123, 124, 125, 126)
WGMMA_HALF_DEFINE(256, 128, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

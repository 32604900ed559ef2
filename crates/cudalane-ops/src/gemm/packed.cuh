// The form in which split.cu hands an operand to tensor.cu.
//
// The depth is cut into slabs of 32. One line of one slab takes 128 bytes, 32 high parts and then
// 32 low parts, swizzled as wgmma reads them. The order is [batch][slab][line], so any run of lines
// that starts on a multiple of 8 is a finished tile, and one bulk copy fetches it.
//
// Each line also has a factor, the power of two that undoes its scaling. The factor is negated if
// the line is "wide": it holds a value too small to split accurately, an infinity or a NaN. Factors
// are stored [batch][line], with the lines rounded up to whole strips.
#pragma once

#include "problem.cuh"
#include "wgmma.cuh"

constexpr int SLAB = 32;
constexpr int STRIP = 32;

// Offsets into the workspace, in bytes. tensor.rs has their twins.
struct Packed {
  u64 parts;
  u64 factors;
};

struct Layout {
  Packed a;
  Packed b;
  u64 verdicts;
};

// An operand that all batches share is packed once.
__device__ __forceinline__ i64 packed_batch(const Operand& operand, i64 batch) {
  return operand.batch_stride == 0 ? 0 : batch;
}

__device__ __forceinline__ i64 packed_offset(const Operand& operand, i64 slabs, i64 batch, i64 slab,
                                             i64 line) {
  return ((packed_batch(operand, batch) * slabs + slab) * operand.lines + line) * SWIZZLE_ROW_BYTES;
}

__device__ __forceinline__ float* factors(u8* workspace, const Packed& packed,
                                          const Operand& operand, i64 batch) {
  return reinterpret_cast<float*>(workspace + packed.factors) +
         packed_batch(operand, batch) * ceil_div<i64>(operand.lines, STRIP) * STRIP;
}

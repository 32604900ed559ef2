// Splits OIHW filters into the layout of packed.cuh. Each thread makes one high and one low part.

#include "packed.cuh"

extern "C" __global__ void conv_pack(const float* filters, u8* packed, int groups, int outputs,
                                     int depth) {
  constexpr int PIECE = 16 / sizeof(float);
  const Packing packing(outputs, depth);
  const i64 count = packing.offset(groups, 0, 0) / SWIZZLE_ROW_BYTES * SLAB;
  const i64 threads = static_cast<i64>(gridDim.x) * blockDim.x;
  for (i64 i = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += threads) {
    const int within = i % SLAB;
    const int row = i / SLAB % packing.rows;
    const int slab = i / SLAB / packing.rows % packing.slabs;
    const i64 group = i / SLAB / packing.rows / packing.slabs;
    const int k = slab * SLAB + within;
    const float weight =
        row < outputs && k < depth ? filters[(group * outputs + row) * depth + k] : 0.0f;
    u8* to = packed + packing.offset(group, slab, row) + within % PIECE * sizeof(float);
    split_tf32(weight, *reinterpret_cast<float*>(to + swizzled_offset(row, within / PIECE)),
               *reinterpret_cast<float*>(to + swizzled_offset(row, (SLAB + within) / PIECE)));
  }
}

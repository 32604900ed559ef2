// The work that depends only on a 16-bit layer's weights.

#include "element.cuh"
#include "filters.cuh"

extern "C" __global__ void conv_widen(const Bits* from, float* to, i64 count, u32 is_f16) {
  const i64 first = i64{blockIdx.x} * blockDim.x + threadIdx.x;
  for (i64 i = first; i < count; i += i64{gridDim.x} * blockDim.x) {
    to[i] = is_f16 ? widen(f16{from[i]}) : widen(bf16{from[i]});
  }
}

// Puts OIHW filters into the layout of filters.cuh, which has `count` pieces. A thread makes one.
extern "C" __global__ void conv_pack_half(const Bits* filters, u8* packed, i64 count, int outputs,
                                          const Packing packing) {
  const i64 first = i64{blockIdx.x} * blockDim.x + threadIdx.x;
  for (i64 i = first; i < count; i += i64{gridDim.x} * blockDim.x) {
    const int piece = i % BLOCK_PIECES, row = i / BLOCK_PIECES % packing.rows;
    const int k_block = i / BLOCK_PIECES / packing.rows % packing.k_blocks;
    const i64 group = i / BLOCK_PIECES / packing.rows / packing.k_blocks;
    const int in_chunk = k_block % packing.chunk_blocks * BLOCK_PIECES + piece;
    const int tap = in_chunk / packing.pieces(), output = channel_of_row(row);
    const int input =
        (k_block / packing.chunk_blocks * packing.pieces() + in_chunk % packing.pieces()) * PIECE;
    const Bits* from =
        filters + ((group * outputs + output) * packing.inputs + input) * packing.taps + tap;
    Bits* to = reinterpret_cast<Bits*>(packed + packing.offset(group, k_block, row) +
                                       piece_offset(row, piece));
    const bool exists = output < outputs && tap < packing.taps;
    for (int c = 0; c < PIECE; ++c) {
      to[c] = exists && input + c < packing.inputs ? from[i64{c} * packing.taps] : 0;
    }
  }
}

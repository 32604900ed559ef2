// Copies an operand into lines of `pitch` elements, for kernels that cannot read it as it lies.
//
// `source` has `rows` lines in each matrix, which run along its k_stride. A block's x runs along
// the lines and its y over them. What follows `length` in a line of the copy is left unset.

#include "problem.cuh"

constexpr int THREADS = 256;
constexpr int BURST = 8;

template <typename Bits>
__device__ __forceinline__ void copy_lines(const Bits* from, Bits* to, const Operand& source,
                                           u64 lines, u64 length, u64 pitch) {
  const u64 across = ceil_div<u64>(length, blockDim.x * BURST);
  const u64 pieces = ceil_div<u64>(lines, blockDim.y) * across;
  wait_for_previous_kernel();
  allow_next_kernel();
#pragma unroll 1
  for (u64 piece = blockIdx.x; piece < pieces; piece += gridDim.x) {
    const u64 line = piece / across * blockDim.y + threadIdx.y;
    const u64 first = piece % across * blockDim.x * BURST + threadIdx.x;
    if (line >= lines) continue;
    const Bits* start =
        from + line / source.rows * source.batch_stride + line % source.rows * source.row_stride;
    Bits values[BURST];
#pragma unroll
    for (int i = 0; i < BURST; ++i) {
      const u64 at = first + i * blockDim.x;
      if (at < length) values[i] = start[at * source.k_stride];
    }
#pragma unroll
    for (int i = 0; i < BURST; ++i) {
      const u64 at = first + i * blockDim.x;
      if (at < length) to[line * pitch + at] = values[i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_copy_16(const unsigned short* from, unsigned short* to, const Operand source, u64 lines,
                 u64 length, u64 pitch) {
  copy_lines(from, to, source, lines, length, pitch);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_copy_32(const u32* from, u32* to, const Operand source, u64 lines, u64 length, u64 pitch) {
  copy_lines(from, to, source, lines, length, pitch);
}

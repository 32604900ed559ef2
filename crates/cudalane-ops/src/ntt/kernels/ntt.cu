// The kernels of transforms modulo one prime, whose constants are arguments.
//
// Defines: those of stages.cuh, and MOST_SHORT_THREADS.

#include "short.cuh"
#include "stages.cuh"

#define PASS_KERNEL(name, inverse)                                                               \
  extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)                          \
      name(const char* source, char* destination, const Twiddle* __restrict__ roots,             \
           const __grid_constant__ Pass pass, const __grid_constant__ Constants constants,       \
           const __grid_constant__ Shifts shifts, const __grid_constant__ Twiddle scale) {       \
    run_pass<inverse>(source, destination, roots, pass, Field{constants}, shifts.stages, scale); \
  }
PASS_KERNEL(ntt_forward, false)
PASS_KERNEL(ntt_inverse, true)

// Bit-reverses the rows of each matrix of 2^bits rows by `width`, among `count` elements in all.
// Neighbouring threads cover a square of the lowest and highest row bits, so that a block uses
// whole sectors on both sides of the exchange.
extern "C" __global__ void ntt_reverse(char* data, u64 count, u64 width, u32 bits) {
  constexpr u32 SQUARE_BITS = 4;
  const u64 step = u64(gridDim.x) * blockDim.x;
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += step) {
    const u64 line = i / width, first = line >> bits << bits;
    u64 row = line - first;
    if (bits >= 2 * SQUARE_BITS) {
      const u64 low = row % (1 << SQUARE_BITS), high = (row >> SQUARE_BITS) % (1 << SQUARE_BITS);
      row = low | row >> (2 * SQUARE_BITS) << SQUARE_BITS | high << (bits - SQUARE_BITS);
    }
    const u64 partner = __brevll(row) >> (64 - bits);
    if (row >= partner) continue;
    char* a = data + ((first + row) * width + i % width) * sizeof(Element);
    char* b = a + (partner - row) * width * sizeof(Element);
    Element from_a, from_b;
    read_pieces<Limb>(from_a, a);
    read_pieces<Limb>(from_b, b);
    write_pieces<Limb>(from_b, a);
    write_pieces<Limb>(from_a, b);
  }
}

// The steps of a STARK's prover that are neither transforms nor hashes. Matrices are column-major,
// with their rows in bit-reversed order, so a thread for each row reads whole cache lines.

#include "constraints.cuh"
#include "openings.cuh"

constexpr int TILE = 32, TILE_THREADS = 256;

// From natural rows to columns in bit-reversed order. A block moves one tile.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    stark_transpose(const u32* rows, u32* columns, u32 log_height, u32 width) {
  __shared__ u32 tile[TILE][TILE + 1];
  const u32 across = ceil_div<u32>(width, TILE), height = 1u << log_height;
  const u32 top = blockIdx.x / across * TILE, left = blockIdx.x % across * TILE;
  const u32 lane = threadIdx.x % TILE;
#pragma unroll
  for (u32 step = 0; step < TILE; step += TILE_THREADS / TILE) {
    const u32 y = step + threadIdx.x / TILE;
    if (top + y < height && left + lane < width) {
      tile[y][lane] = rows[u64(reverse_bits(top + y, log_height)) * width + left + lane];
    }
  }
  __syncthreads();
#pragma unroll
  for (u32 step = 0; step < TILE; step += TILE_THREADS / TILE) {
    const u32 x = step + threadIdx.x / TILE;
    if (top + lane < height && left + x < width) {
      columns[(u64(left + x) << log_height) + top + lane] = tile[lane][x];
    }
  }
}

// Adds up `count` vectors of `len` elements.
extern "C" __global__ void stark_sum(const Base* __restrict__ parts, Base* __restrict__ sum,
                                     u64 len, u32 count) {
  const u64 index = thread_index();
  if (index >= len) return;
  Base total = Base::zero();
#pragma unroll 16
  for (u32 part = 0; part < count; ++part) total = total + parts[part * len + index];
  sum[index] = total;
}

// One binary fold of FRI. The values at x and -x are neighbours, and `halved_inverses` has 1 / 2x.
extern "C" __global__ void stark_fold(const Extension* values, Extension* folded,
                                      const Domain halved_inverses, const Extension beta) {
  const u64 row = thread_index();
  if (row >= halved_inverses.size()) return;
  const Extension plus = values[2 * row], minus = values[2 * row + 1];
  folded[row] =
      (plus + minus) * halved_inverses.shift + (plus - minus) * beta * halved_inverses.point(row);
}

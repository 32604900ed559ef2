// C = alpha · (the sum of `slices` partial results) + beta · C. With no slices it only scales C.
//
// Partial results are dense, as [slice][batch][row][column]. A block's x runs over elements. Its y
// deals out the slices, and the shares are then added in a fixed order, so the bits repeat.

#include "problem.cuh"

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_reduce(const float* partials, float* c, const Problem problem, u32 slices) {
  __shared__ float shares[THREADS];

  const u32 columns = problem.b.lines, per_batch = problem.a.lines * columns;
  const u64 count = per_batch * problem.batches;
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 within = index % per_batch;
  c += index / per_batch * problem.c_batch_stride + within / columns * problem.c_row_stride +
       within % columns;

  wait_for_previous_kernel();
  allow_next_kernel();
  float sum = 0.0f;
  if (index < count) {
#pragma unroll 8
    for (u32 slice = threadIdx.y; slice < slices; slice += blockDim.y) {
      sum += partials[slice * count + index];
    }
  }
  shares[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (index >= count || threadIdx.y != 0) return;
  for (u32 y = 1; y < blockDim.y; ++y) sum += shares[y * blockDim.x + threadIdx.x];
  *c = blend(c, sum, problem.alpha, problem.beta);
}

// The second pass of split-K: adds up the partial results of `splits`, and applies the epilogue.
// With no splits the sums are zero.
//
// Partial results are dense, as [split][batch][row][column]. A block's x runs over elements. Its y
// deals out the splits, and the shares are then added in a fixed order, so the bits repeat.

#include "epilogue.cuh"

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_reduce(const float* partials, float* c, const Element* bias, const Element* residual,
                const Problem problem, u32 splits) {
  __shared__ float shares[THREADS];

  const u32 columns = problem.b.rows, per_batch = problem.a.rows * columns;
  const u64 count = per_batch * problem.batches;
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 within = index % per_batch;
  const i64 offset = index / per_batch * problem.c_batch_stride +
                     within / columns * problem.c_row_stride + within % columns;

  wait_for_previous_kernel();
  allow_next_kernel();
  float sum = 0.0f;
  if (index < count) {
#pragma unroll 8
    for (u32 split = threadIdx.y; split < splits; split += blockDim.y) {
      sum += partials[split * count + index];
    }
  }
  shares[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (index >= count || threadIdx.y != 0) return;
  for (u32 y = 1; y < blockDim.y; ++y) sum += shares[y * blockDim.x + threadIdx.x];
  Output{c, bias, residual}.write(problem, offset, within % columns, sum, problem.beta);
}

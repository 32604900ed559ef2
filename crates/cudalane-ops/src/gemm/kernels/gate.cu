// The second pass of a gated product: C = activation(gate) · value + beta · C + residual.
//
// `products` is dense, and each of its rows has the gates and then the values, with alpha and the
// bias applied.

#include "epilogue.cuh"

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_gate(const float* products, float* c, const Element* residual, const Problem problem) {
  const Output output{c, nullptr, residual};
  const u64 m = problem.a.rows, n = problem.b.rows, count = m * n * problem.batches;
  wait_for_previous_kernel();
  allow_next_kernel();
#pragma unroll 1
  for (u64 at = u64{blockIdx.x} * THREADS + threadIdx.x; at < count; at += gridDim.x * THREADS) {
    const u64 row = at / n;
    const i64 offset = row / m * problem.c_batch_stride + row % m * problem.c_row_stride + at % n;
    const float* gate = products + row * n + at;
    float value = activate(problem.activation, gate[0]) * gate[n];
    if (problem.beta != 0.0f) value = fmaf(problem.beta, output.load(problem, offset), value);
    if (residual != nullptr) value += widen(residual[offset]);
    output.store(problem, offset, value);
  }
}

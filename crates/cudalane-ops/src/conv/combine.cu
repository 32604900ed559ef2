// Adds up the slices of a portable kernel, in order, and finishes them. A thread makes one output.

#include "output.cuh"

extern "C" __global__ void conv_combine(const float* sums, const float2* affine,
                                        const float* residual, float* values, u32 relu, int slices,
                                        const Problem problem) {
  wait_for_previous_kernel();
  allow_next_kernel();
  const int channels = problem.groups * problem.outputs;
  const i64 count = problem.pixels * channels;
  const i64 index = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  float sum = 0.0f;
#pragma unroll 8
  for (int slice = 0; slice < slices; ++slice) sum += sums[slice * count + index];
  const Output output{values, residual, relu != 0};
  const float2 line = affine[problem.output_plane.divide(index) % channels];
  values[index] = output.finish(sum, line, residual ? residual[index] : 0.0f);
}

// Adds up the partial sums of split-K, in order, and finishes them. A thread makes one output.

#include "divisor.cuh"
#include "epilogue.cuh"

// `channel_stride` is the distance between the output's channels. `count` is below 2^31.
extern "C" __global__ void conv_reduce(const float* sums, const float2* affine,
                                       const Element* residual, Element* output, u32 relu,
                                       int splits, int count, const Divisor channel_stride,
                                       const Divisor channels) {
  wait_for_previous_kernel();
  allow_next_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  int outer = channel_stride.divide(index);
  const float2 own = affine[channels.take(outer)];
  const Element added = residual ? residual[index] : Element{};
  float sum = 0.0f;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) sum += sums[split * count + index];
  output[index] = Epilogue<Element>{output, residual, relu != 0}.finish(sum, own, added);
}

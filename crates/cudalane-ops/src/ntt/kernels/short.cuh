// A whole short transform in one block, for calls too small to fill the GPU.
//
// Their time is one thread's chain of multiplications. So here each thread moves one element and
// makes one twiddle, and then takes at most one butterfly in each stage. The graph is stages.cuh's.
#pragma once

#include "butterfly.cuh"

// cuda/short.rs declares the same struct. The strides are in bytes.
struct Short {
  u64 member_stride, index_stride;
  u32 stages, inverse, input_mirrored, output_mirrored;
};

// A block has a thread for each element, and takes one member. A null `source` means in place.
extern "C" __global__ void __launch_bounds__(MOST_SHORT_THREADS)
    ntt_short(const char* source, char* destination, const Twiddle* __restrict__ roots,
              const Short task, const __grid_constant__ Constants constants,
              const __grid_constant__ Shifts shifts, const __grid_constant__ Twiddle scale) {
  const Field field{constants};
  const u32 index = threadIdx.x, half = blockDim.x / 2;
  const u64 offset = blockIdx.x * task.member_stride + index * task.index_stride;
  Element* points = reinterpret_cast<Element*>(shared_at(0));
  // Stage l has the twiddle of its block b at entry 2^l + b.
  Twiddle* table = reinterpret_cast<Twiddle*>(points + blockDim.x);
  wait_for_previous_kernel();

  Element x;
  read_pieces<Limb>(x, (source ? source : destination) + offset);
  if (index > 0) {
    const u32 stage = 31 - __clz(index);
    const Twiddle root = read(roots + (index - (1u << stage)));
    table[index] = field.prepare(field.mul(shifts.stages[stage], root));
  }
  points[task.input_mirrored ? reverse(index, task.stages) : index] =
      task.inverse ? field.admit(x) : x;
  __syncthreads();

#pragma unroll 1
  for (u32 step = 0; step < task.stages; ++step) {
    const u32 span_bits = task.inverse ? step : task.stages - 1 - step;
    if (index < half) {
      const u32 at = index + (index >> span_bits << span_bits);
      Element top = points[at], bottom = points[at + (1u << span_bits)];
      const Twiddle w = table[(half + index) >> span_bits];
      if (task.inverse) {
        butterfly<true>(top, bottom, w, field);
      } else {
        butterfly<false>(top, bottom, w, field);
      }
      points[at] = top;
      points[at + (1u << span_bits)] = bottom;
    }
    __syncthreads();
  }

  const u32 position = task.output_mirrored ? reverse(index, task.stages) : index;
  Element result[1] = {points[position]};
  // The last stage's twiddle has divided the differences by n. This divides the sums.
  if (task.inverse && position < half) result[0] = field.mul(result[0], scale);
  field.reduce(result);
  write_pieces<Limb>(result[0], destination + offset);
}

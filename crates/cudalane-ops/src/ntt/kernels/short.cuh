// Calls too small to fill the GPU: a block has a whole short transform, or one column of a pass.
//
// Their time is one thread's chain of multiplications. So here each thread moves one element and
// makes one twiddle, and then takes at most one butterfly in each stage. The graph is stages.cuh's.
#pragma once

#include "butterfly.cuh"

// cuda/short.rs declares the same struct. The strides are in bytes.
struct Short {
  u64 member_stride, index_stride;
  u32 log_len, first_stage, stages, low_root_bits, inverse, input_mirrored, output_mirrored,
      padding;
};

// Half of a block's warps take the butterflies. This is how many warps to pass over, so that two
// small blocks on one multiprocessor use different schedulers. Any number gives the same results.
__device__ __forceinline__ u32 warps_to_skip() {
  u32 slot;
  asm("mov.u32 %0, %%warpid;" : "=r"(slot));
  return (slot / 4 % 2 * 2 - slot) % 4;
}

// Block (x, y) has column x of member y, with a thread for each of its rows. A null `source` means
// in place.
extern "C" __global__ void __launch_bounds__(MOST_SHORT_THREADS)
    ntt_short(const char* source, char* destination, const Twiddle* __restrict__ roots,
              const Short task, const __grid_constant__ Constants constants,
              const __grid_constant__ Shifts shifts, const __grid_constant__ Twiddle scale) {
  const Field field{constants};
  const u32 index = threadIdx.x, half = blockDim.x / 2;
  const u32 suffix_bits = task.log_len - task.first_stage - task.stages;
  const u32 prefix = blockIdx.x >> suffix_bits, suffix = blockIdx.x - (prefix << suffix_bits);
  // Neighbouring threads take neighbouring elements of a whole transform, in either order.
  const auto row = [&](u32 mirrored) { return mirrored ? reverse(index, task.stages) : index; };
  const auto offset = [&](u32 mirrored) {
    const u32 position = (prefix << task.stages | row(mirrored)) << suffix_bits | suffix;
    const u32 place = mirrored ? reverse(position, task.log_len) : position;
    return blockIdx.y * task.member_stride + place * task.index_stride;
  };
  Element* points = reinterpret_cast<Element*>(shared_at(0));
  // Stage l has the twiddle of its block b at entry 2^l + b.
  Twiddle* table = reinterpret_cast<Twiddle*>(points + blockDim.x);
  u32& skipped = *reinterpret_cast<u32*>(table);
  if (index == 0) skipped = warps_to_skip();
  wait_for_previous_kernel();

  Element x;
  read_pieces<Limb>(x, (source ? source : destination) + offset(task.input_mirrored));
  if (index > 0) {
    const u32 stage = 31 - __clz(index);
    const u32 block = (prefix << stage) + index - (1u << stage), high = block >> task.low_root_bits;
    const u32 low_len = 1u << task.low_root_bits;
    Element w = field.mul(shifts.stages[stage], read(roots + (block & (low_len - 1))));
    if (high > 0) w = field.mul(w, read(roots + low_len + high));
    table[index] = field.prepare(w);
  }
  points[row(task.input_mirrored)] = task.inverse ? field.admit(x) : x;
  __syncthreads();

  const u32 pair = (index - 32 * skipped) & (blockDim.x - 1);
#pragma unroll 1
  for (u32 step = 0; step < task.stages; ++step) {
    const u32 span_bits = task.inverse ? step : task.stages - 1 - step;
    if (pair < half) {
      const u32 at = pair + (pair >> span_bits << span_bits);
      Element top = points[at], bottom = points[at + (1u << span_bits)];
      const Twiddle w = table[(half + pair) >> span_bits];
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

  const u32 position = row(task.output_mirrored);
  Element result[1] = {points[position]};
  // The last stage's twiddle has divided the differences by n. This divides the sums.
  if (task.inverse && task.first_stage == 0 && position < half)
    result[0] = field.mul(result[0], scale);
  field.reduce(result);
  write_pieces<Limb>(result[0], destination + offset(task.output_mirrored));
}

// What the prover's kernels share: the field, which the macro FIELD names, and its cosets.
#pragma once

#include "base.cuh"
#include "monty31.cuh"

using Base = cudalane::FIELD;
using Extension = cudalane::Quartic<Base>;
using cudalane::power;

// The low `bits` bits of `index`, in reverse.
__device__ __forceinline__ u32 reverse_bits(u32 index, u32 bits) {
  return u64(__brev(index)) << bits >> 32;
}

// The index of this thread in a grid of one dimension.
__device__ __forceinline__ u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// The points shift * root^i for i below 2^log_size, in bit-reversed order.
struct Domain {
  Base shift, root;
  u32 log_size;

  __device__ u32 size() const { return 1u << log_size; }
  __device__ Base point(u32 row) const { return shift * power(root, reverse_bits(row, log_size)); }
};

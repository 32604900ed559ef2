// Asynchronous copies from global to shared memory. Destinations are shared_address() values.
#pragma once

#include "barrier.cuh"

// Copies one float, or writes zero without reading when `valid` is false.
__device__ __forceinline__ void copy_float_async(u32 destination, const float* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source),
               "r"(valid ? 4 : 0)
               : "memory");
}

// Waits for all of this thread's copy_float_async calls.
__device__ __forceinline__ void wait_for_async_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Has the copy engine move `bytes` and count them on `barrier`. Addresses and size are multiples
// of 16.
__device__ __forceinline__ void copy_bulk(u32 destination, const void* source, u32 bytes,
                                          Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

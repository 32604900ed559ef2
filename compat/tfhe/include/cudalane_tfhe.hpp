// libcudalane_tfhe: the functions that have C++ linkage in tfhe-cuda-common.
//
// Each does what its namesake in cudalane_tfhe.h does.
#pragma once

#include <stdint.h>

typedef struct CUstream_st* cudaStream_t;

// False if there is no GPU.
bool cuda_all_gpus_support_sm80();

void cuda_drop_async(void* ptr, cudaStream_t stream, uint32_t gpu_index);

void* cuda_malloc_with_size_tracking_async(uint64_t size, cudaStream_t stream, uint32_t gpu_index,
                                           uint64_t& size_tracker, bool allocate_gpu_memory);
void cuda_drop_with_size_tracking_async(void* ptr, cudaStream_t stream, uint32_t gpu_index,
                                        bool gpu_memory_allocated);
void cuda_memcpy_with_size_tracking_async_to_gpu(void* dest, const void* src, uint64_t size,
                                                 cudaStream_t stream, uint32_t gpu_index,
                                                 bool gpu_memory_allocated);
void cuda_memcpy_with_size_tracking_async_gpu_to_gpu(void* dest, const void* src, uint64_t size,
                                                     cudaStream_t stream, uint32_t gpu_index,
                                                     bool gpu_memory_allocated);
void cuda_memset_with_size_tracking_async(void* dest, uint64_t val, uint64_t size,
                                          cudaStream_t stream, uint32_t gpu_index,
                                          bool gpu_memory_allocated);

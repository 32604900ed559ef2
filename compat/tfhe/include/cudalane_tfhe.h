// libcudalane_tfhe: the runtime functions of tfhe-cuda-backend and tfhe-cuda-common.
// cudalane_tfhe.hpp has those with C++ linkage.
//
// Streams are cudaStream_t, and pointers are CUDA's own. A function that is given a GPU makes it
// the thread's current device. A failure prints its cause and aborts.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// These two answer 0 where there is no driver.
uint32_t cuda_is_available(void);
int32_t cuda_get_number_of_gpus(void);
// The multiprocessors of GPU 0.
int32_t cuda_get_number_of_sms(void);

// Enables peer access between a GPU and all that can reach it. Returns the number of GPUs.
int32_t cuda_setup_multi_gpu(uint32_t gpu_index);
void cuda_synchronize_device(uint32_t gpu_index);
uint64_t cuda_device_total_memory(uint32_t gpu_index);
// Whether an allocation would fit now.
bool cuda_check_valid_malloc(uint64_t size, uint32_t gpu_index);

// These two are the same. The stream does not wait for the default stream.
void* cuda_create_stream(uint32_t gpu_index);
void* cuda_create_stream_ffi(uint32_t gpu_index);
void cuda_destroy_stream(void* stream, uint32_t gpu_index);
void cuda_synchronize_stream(void* stream, uint32_t gpu_index);

// No bytes give NULL, and dropping NULL does nothing. Either drop takes memory from either malloc.
void* cuda_malloc(uint64_t size, uint32_t gpu_index);
void* cuda_malloc_async(uint64_t size, void* stream, uint32_t gpu_index);
void cuda_drop(void* ptr, uint32_t gpu_index);
void cuda_drop_async(void* ptr, void* stream, uint32_t gpu_index);

void cuda_memcpy_async_to_gpu(void* dest, const void* src, uint64_t size, void* stream,
                              uint32_t gpu_index);
void cuda_memcpy_async_to_cpu(void* dest, const void* src, uint64_t size, void* stream,
                              uint32_t gpu_index);
void cuda_memcpy_async_gpu_to_gpu(void* dest, const void* src, uint64_t size, void* stream,
                                  uint32_t gpu_index);
// Has finished when it returns.
void cuda_memcpy_gpu_to_gpu(void* dest, const void* src, uint64_t size, uint32_t gpu_index);
// Sets each byte to the low byte of val.
void cuda_memset_async(void* dest, uint64_t val, uint64_t size, void* stream, uint32_t gpu_index);

// With the last argument false, these touch no GPU. The malloc adds its size to size_tracker either
// way, unless that is NULL. The drop never lowers it.
void* cuda_malloc_with_size_tracking_async(uint64_t size, void* stream, uint32_t gpu_index,
                                           uint64_t* size_tracker, bool allocate_gpu_memory);
void cuda_drop_with_size_tracking_async(void* ptr, void* stream, uint32_t gpu_index,
                                        uint64_t* size_tracker, bool allocate_gpu_memory);
void cuda_memcpy_with_size_tracking_async_to_gpu(void* dest, const void* src, uint64_t size,
                                                 void* stream, uint32_t gpu_index,
                                                 bool gpu_memory_allocated);
void cuda_memcpy_with_size_tracking_async_gpu_to_gpu(void* dest, const void* src, uint64_t size,
                                                     void* stream, uint32_t gpu_index,
                                                     bool gpu_memory_allocated);
void cuda_memset_with_size_tracking_async(void* dest, uint64_t val, uint64_t size, void* stream,
                                          uint32_t gpu_index, bool gpu_memory_allocated);

#ifdef __cplusplus
}
#endif

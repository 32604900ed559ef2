// libcudalane_sp1.a: the runtime functions of sp1-gpu-sys.
//
// Streams, events and pointers are CUDA's own. cuda_launch_kernel needs the program to link the
// CUDA runtime, 12.1 or later, whose cudaGetKernel finds its kernels.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if __has_include(<vector_types.h>)
#include <vector_types.h>
#else
typedef struct dim3 {
  unsigned x, y, z;
} dim3;
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
struct nvtxDomainRegistration_st;

// Compare the pointer with the three below. Any other is a failure, and its text, which is never
// freed, gives the cause. With the CUDA runtime linked, the three are cudaGetErrorString's.
typedef struct RustCudaError {
  const char* message;
} rustCudaError_t;

extern const rustCudaError_t CUDA_SUCCESS_CSL;
extern const rustCudaError_t CUDA_OUT_OF_MEMORY;
extern const rustCudaError_t CUDA_ERROR_NOT_READY_SLOP;
// Null, which here is always the legacy default stream.
extern const cudaStream_t DEFAULT_STREAM;

rustCudaError_t cuda_device_synchronize(void);

// The stream is on the current device, and does not wait for the default stream.
rustCudaError_t cuda_stream_create(cudaStream_t* stream);
rustCudaError_t cuda_stream_destroy(cudaStream_t stream);
rustCudaError_t cuda_stream_query(cudaStream_t stream);
rustCudaError_t cuda_stream_synchronize(cudaStream_t stream);
rustCudaError_t cuda_stream_wait_event(cudaStream_t stream, cudaEvent_t event);

// The event has timing.
rustCudaError_t cuda_event_create(cudaEvent_t* event);
rustCudaError_t cuda_event_destroy(cudaEvent_t event);
rustCudaError_t cuda_event_record(cudaEvent_t event, cudaStream_t stream);
rustCudaError_t cuda_event_query(cudaEvent_t event);
rustCudaError_t cuda_event_synchronize(cudaEvent_t event);
rustCudaError_t cuda_event_elapsed_time(float* ms, cudaEvent_t start, cudaEvent_t end);

rustCudaError_t cuda_malloc_async(void** ptr, size_t size, cudaStream_t stream);
rustCudaError_t cuda_free_async(void* ptr, cudaStream_t stream);
rustCudaError_t cuda_mem_set_async(void* dst, uint8_t value, size_t count, cudaStream_t stream);
// Has finished when it returns.
rustCudaError_t cuda_mem_set(void* dst, uint8_t value, size_t count);
rustCudaError_t cuda_mem_copy_device_to_device_async(void* dst, const void* src, size_t count,
                                                     cudaStream_t stream);
rustCudaError_t cuda_mem_copy_host_to_device_async(void* dst, const void* src, size_t count,
                                                   cudaStream_t stream);
rustCudaError_t cuda_mem_copy_device_to_host_async(void* dst, const void* src, size_t count,
                                                   cudaStream_t stream);
rustCudaError_t cuda_mem_copy_host_to_host_async(void* dst, const void* src, size_t count,
                                                 cudaStream_t stream);

rustCudaError_t cuda_launch_host_function(cudaStream_t stream, void (*fn)(void*), void* data);
// kernel is the address of a __global__ function. A grid of no blocks does nothing.
rustCudaError_t cuda_launch_kernel(void* kernel, dim3 grid, dim3 block, void** args,
                                   size_t shared_mem, cudaStream_t stream);

// Without a profiler these do nothing, and return NULL or 0.
struct nvtxDomainRegistration_st* nvtxDomainCreateARust(char* name);
void nvtxDomainDestroyARust(struct nvtxDomainRegistration_st* domain);
uint64_t nvtx_range_start(char* message);
void nvtx_range_end(uint64_t id);

#ifdef __cplusplus
}
#endif

// libcudalane_sp1: the runtime and DFT functions of sp1-gpu-sys.
//
// Streams, events and pointers are CUDA's own. cuda_launch_kernel needs the program to link the
// CUDA runtime, 12.1 or later, whose cudaGetKernel finds its kernels. The shared library can reach
// only the shared runtime.
#pragma once

#include <stdbool.h>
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
typedef struct CUmemPoolHandle_st* cudaMemPool_t;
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
// Writes at most len bytes, of which the last is zero.
rustCudaError_t cuda_get_device_name(char* name, size_t len);
rustCudaError_t cuda_mem_get_info(size_t* free, size_t* total);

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

// No bytes give NULL, and freeing NULL does nothing.
rustCudaError_t cuda_malloc(void** ptr, size_t size);
rustCudaError_t cuda_free(void* ptr);
rustCudaError_t cuda_malloc_host(void** ptr, size_t size);
rustCudaError_t cuda_free_host(void* ptr);
rustCudaError_t cuda_host_register(void* ptr, size_t size);
rustCudaError_t cuda_host_unregister(void* ptr);

rustCudaError_t cuda_device_get_default_mem_pool(cudaMemPool_t* pool, int32_t device);
// The pool of cudaMallocAsync, of cuda_malloc_async, and of the transforms' scratch.
rustCudaError_t cuda_device_get_mem_pool(cudaMemPool_t* pool, int32_t device);
rustCudaError_t cuda_mem_pool_set_release_threshold(cudaMemPool_t pool, uint64_t threshold);

rustCudaError_t cuda_malloc_async(void** ptr, size_t size, cudaStream_t stream);
rustCudaError_t cuda_free_async(void* ptr, cudaStream_t stream);
rustCudaError_t cuda_mem_set_async(void* dst, uint8_t value, size_t count, cudaStream_t stream);
rustCudaError_t cuda_mem_copy_device_to_device_async(void* dst, const void* src, size_t count,
                                                     cudaStream_t stream);
rustCudaError_t cuda_mem_copy_host_to_device_async(void* dst, const void* src, size_t count,
                                                   cudaStream_t stream);
rustCudaError_t cuda_mem_copy_device_to_host_async(void* dst, const void* src, size_t count,
                                                   cudaStream_t stream);
rustCudaError_t cuda_mem_copy_host_to_host_async(void* dst, const void* src, size_t count,
                                                 cudaStream_t stream);

// These have finished when they return.
rustCudaError_t cuda_mem_set(void* dst, uint8_t value, size_t count);
rustCudaError_t cuda_mem_copy_device_to_device(void* dst, const void* src, size_t count);
rustCudaError_t cuda_mem_copy_host_to_device(void* dst, const void* src, size_t count);
rustCudaError_t cuda_mem_copy_device_to_host(void* dst, const void* src, size_t count);

rustCudaError_t cuda_launch_host_function(cudaStream_t stream, void (*fn)(void*), void* data);
// kernel is the address of a __global__ function. A grid of no blocks does nothing.
rustCudaError_t cuda_launch_kernel(void* kernel, dim3 grid, dim3 block, void** args,
                                   size_t shared_mem, cudaStream_t stream);

// Either loads the transforms' kernels for every size, which the first transform otherwise does.
rustCudaError_t sppark_init(cudaStream_t stream);
rustCudaError_t dft_init_twiddles(uint32_t max_log_size, cudaStream_t stream);

// The transforms take poly_count KoalaBear polynomials of n = 2^lg_domain_size values each, one
// after another on the device. With n = 1 they do nothing. The stream may not be in a capture.
//
// These two are in natural order.
rustCudaError_t batch_NTT(uint32_t* d_inout, uint32_t lg_domain_size, uint32_t poly_count,
                          cudaStream_t stream);
rustCudaError_t batch_iNTT(uint32_t* d_inout, uint32_t lg_domain_size, uint32_t poly_count,
                           cudaStream_t stream);
// Evaluates n coefficients at the N = n * 2^lg_blowup points 3 * shift * w^k, where w has order N.
// The shift is in Montgomery form, and is not zero. is_bit_rev gives the order of the output.
rustCudaError_t batch_coset_dft(uint32_t* d_out, uint32_t* d_in, uint32_t lg_domain_size,
                                uint32_t lg_blowup, uint32_t shift, uint32_t poly_count,
                                bool is_bit_rev, cudaStream_t stream);
// The same, where each polynomial's coefficients are the last n of its N values.
rustCudaError_t batch_coset_dft_in_place(uint32_t* d_inout, uint32_t lg_domain_size,
                                         uint32_t lg_blowup, uint32_t shift, uint32_t poly_count,
                                         bool is_bit_rev, cudaStream_t stream);
// The same, where the last n are its values at the n-th roots of unity.
rustCudaError_t batch_lde_shift_in_place(uint32_t* d_inout, uint32_t lg_domain_size,
                                         uint32_t lg_blowup, uint32_t shift, uint32_t poly_count,
                                         bool is_bit_rev, cudaStream_t stream);

// Without a profiler these do nothing, and return NULL or 0.
struct nvtxDomainRegistration_st* nvtxDomainCreateARust(char* name);
void nvtxDomainDestroyARust(struct nvtxDomainRegistration_st* domain);
uint64_t nvtx_range_start(char* message);
void nvtx_range_end(uint64_t id);

#ifdef __cplusplus
}
#endif

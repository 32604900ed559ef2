// libcudalane_zksync: the runtime, NTT and MSM functions of bellman-cuda.
//
// Each handle is CUDA's own stream, event or pool.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

// A status can also be any other of CUDA's codes.
typedef enum bc_error {
  bc_success = 0,
  bc_error_invalid_value = 1,
  bc_error_memory_allocation = 2,
  bc_error_not_ready = 600,
} bc_error;

typedef struct bc_stream {
  void* handle;
} bc_stream;

typedef struct bc_event {
  void* handle;
} bc_event;

typedef struct bc_mem_pool {
  void* handle;
} bc_mem_pool;

typedef void (*bc_host_fn)(void* user_data);

// The count is 0 where there is no driver.
bc_error bc_get_device_count(int* count);
bc_error bc_get_device(int* device_id);
bc_error bc_set_device(int device_id);
bc_error bc_mem_get_info(size_t* free, size_t* total);
// The current device's access to another's memory. Doing either twice is fine.
bc_error bc_device_enable_peer_access(int device_id);
bc_error bc_device_disable_peer_access(int device_id);

// The stream takes turns with the default stream. With blocking_sync, a wait sleeps.
bc_error bc_stream_create(bc_stream* stream, bool blocking_sync);
bc_error bc_stream_destroy(bc_stream stream);
bc_error bc_stream_query(bc_stream stream);
bc_error bc_stream_synchronize(bc_stream stream);
bc_error bc_stream_wait_event(bc_stream stream, bc_event event);
bc_error bc_launch_host_fn(bc_stream stream, bc_host_fn fn, void* user_data);

bc_error bc_event_create(bc_event* event, bool blocking_sync, bool disable_timing);
bc_error bc_event_destroy(bc_event event);
bc_error bc_event_record(bc_event event, bc_stream stream);
bc_error bc_event_query(bc_event event);
bc_error bc_event_synchronize(bc_event event);
bc_error bc_event_elapsed_time(float* ms, bc_event start, bc_event end);

// No bytes give NULL, and freeing NULL does nothing.
bc_error bc_malloc(void** ptr, size_t size);
bc_error bc_free(void* ptr);
bc_error bc_malloc_host(void** ptr, size_t size);
bc_error bc_free_host(void* ptr);
bc_error bc_host_register(void* ptr, size_t size);
bc_error bc_host_unregister(void* ptr);
// These two are on the default stream, and have finished when they return.
bc_error bc_memcpy(void* dst, const void* src, size_t count);
bc_error bc_memset(void* ptr, int value, size_t count);

// The pool keeps its freed memory for reuse. Every function also takes a pool that CUDA made.
bc_error bc_mem_pool_create(bc_mem_pool* pool, int device_id);
bc_error bc_mem_pool_destroy(bc_mem_pool pool);
// A device's access to the pool's memory.
bc_error bc_mem_pool_enable_peer_access(bc_mem_pool pool, int device_id);
bc_error bc_mem_pool_disable_peer_access(bc_mem_pool pool, int device_id);
bc_error bc_malloc_from_pool_async(void** ptr, size_t size, bc_mem_pool pool, bc_stream stream);
bc_error bc_free_async(void* ptr, bc_stream stream);
bc_error bc_memcpy_async(void* dst, const void* src, size_t count, bc_stream stream);
bc_error bc_memset_async(void* ptr, int value, size_t count, bc_stream stream);

// A transform of n = 2^log_values_count values of BN254's scalar field, with the generator 7.
typedef struct ntt_configuration {
  // For temporary memory. A null handle means cudalane's default pool.
  bc_mem_pool mem_pool;
  bc_stream stream;
  // Each is device, pinned or pageable memory. They are the same, or do not overlap.
  void* inputs;
  void* outputs;
  unsigned log_values_count;
  // If true, the outputs are in natural order; if false, they are bit-reversed.
  bool bit_reversed_inputs;
  bool inverse;
  // Lets a transform from the device to the host work in its inputs.
  bool can_overwrite_inputs;
  // With e and c, the coset's shift is 7 * w^c, where w has order n * 2^e. It is 1 if e is 0.
  unsigned log_extension_degree;
  unsigned coset_index;
  // Each is optional, and follows its copy. With device memory there is no copy, and it is unused.
  bc_event h2d_copy_finished;
  bc_host_fn h2d_copy_finished_callback;
  void* h2d_copy_finished_callback_data;
  bc_event d2h_copy_finished;
  bc_host_fn d2h_copy_finished_callback;
  void* d2h_copy_finished_callback_data;
} ntt_configuration;

// Loads the current device's kernels, which the first transform otherwise does.
bc_error ntt_set_up(void);
// Frees the current device's twiddles. A later transform makes them again.
bc_error ntt_tear_down(void);

// These two also print the cause of a failure. The streams may not be in a capture.
bc_error ntt_execute_async(ntt_configuration configuration);
// One transform whose values lie in 2^log_n_devs equal parts, at most 8. Each configuration has one
// part's memory, and the size and options of the whole. Parts may share a device or a stream. Each
// device needs access to every part's outputs, or to its pool if those are on the host.
bc_error ntt_execute_async_multigpu(const ntt_configuration* configurations, const int* dev_ids,
                                    unsigned log_n_devs);

// A multi-scalar multiplication on BN254's G1. Every number is in Montgomery form.
typedef struct msm_configuration {
  // For temporary memory. A null handle means cudalane's default pool.
  bc_mem_pool mem_pool;
  bc_stream stream;
  // Each is device, pinned or pageable memory. A base is x and y, which are 0 for the identity.
  void* bases;
  void* scalars;
  // 254 points in Jacobian coordinates. The answer is the sum of 2^i times point i. Here the first
  // is the whole answer, and each other is the identity, whose z is 0.
  void* results;
  unsigned log_scalars_count;
  // As for a transform.
  bc_event h2d_copy_finished;
  bc_host_fn h2d_copy_finished_callback;
  void* h2d_copy_finished_callback_data;
  bc_event d2h_copy_finished;
  bc_host_fn d2h_copy_finished_callback;
  void* d2h_copy_finished_callback_data;
} msm_configuration;

// Loads the current device's kernels, which the first multiplication otherwise does.
bc_error msm_set_up(void);
// Does nothing: no memory is kept between calls.
bc_error msm_tear_down(void);
// It also prints the cause of a failure. The stream may not be in a capture.
bc_error msm_execute_async(msm_configuration configuration);

#ifdef __cplusplus
}
#endif

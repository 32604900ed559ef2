#include <stdatomic.h>
#include <string.h>

#include "caller.h"
#include "cudalane_sp1.h"

#define IS(status, expected) CHECK((status).message == (expected).message)
#define OK(call) IS(call, CUDA_SUCCESS_CSL)

enum { N = 4, BYTES = 4 * N };

const char* cudaGetErrorString(int error);

static void hold(void* released) {
  while (!atomic_load((atomic_bool*)released)) {
  }
}

static void launch_at_exit(void) {
  uint64_t zero = 0;
  void* arguments[] = {&zero, &zero, &zero, &zero};
  dim3 one = {1, 1, 1};
  OK(cuda_launch_kernel(caller_mix_stub(), one, one, arguments, 0, DEFAULT_STREAM));
}

int main(void) {
  // The caller's own functions return the runtime's strings.
  CHECK(CUDA_SUCCESS_CSL.message == cudaGetErrorString(0));
  CHECK(CUDA_OUT_OF_MEMORY.message == cudaGetErrorString(2));
  CHECK(CUDA_ERROR_NOT_READY_SLOP.message == cudaGetErrorString(600));

  // Work goes to the device that the runtime has made current.
  int device = caller_has_gpu() ? 0 : 1;
  caller_set_device(device);
  cudaStream_t first, second;
  cudaEvent_t start, end;
  OK(cuda_stream_create(&first));
  OK(cuda_stream_create(&second));
  OK(cuda_event_create(&start));
  OK(cuda_event_create(&end));
  CHECK(DEFAULT_STREAM == NULL && strstr(cuda_stream_create(NULL).message, "null"));

  uint32_t *a, *b, *c, *host = caller_pinned(3 * BYTES);
  void* huge;
  IS(cuda_malloc_async(&huge, 1ull << 50, first), CUDA_OUT_OF_MEMORY);
  OK(cuda_malloc_async((void**)&a, BYTES, first));
  OK(cuda_malloc_async((void**)&b, BYTES, first));
  OK(cuda_malloc_async((void**)&c, BYTES, DEFAULT_STREAM));
  OK(cuda_mem_set(c, 0, BYTES));

  struct nvtxDomainRegistration_st* domain = nvtxDomainCreateARust("prover");
  uint64_t range = nvtx_range_start("work");
  CHECK((domain != NULL && range != 0) == (getenv("NVTX_INJECTION64_PATH") != NULL));

  memcpy(host, (uint32_t[]){1, 2, 3, 4}, BYTES);
  OK(cuda_event_record(start, first));
  OK(cuda_mem_copy_host_to_device_async(a, host, BYTES, first));
  OK(cuda_mem_set_async(b, 0, BYTES, first));
  caller_mix(a, b, N, first);
  uint64_t n = N;
  uint32_t delay = 5000;
  void* arguments[] = {&a, &b, &n, &delay};
  dim3 blocks = {2, 1, 1}, threads = {64, 1, 1}, too_many = {64, 64, 1};
  OK(cuda_launch_kernel(caller_mix_stub(), blocks, threads, arguments, 64 << 10, first));
  CHECK(strstr(cuda_launch_kernel(caller_mix_stub(), blocks, too_many, arguments, 0, first).message,
               "4096"));

  atomic_bool released = false;
  OK(cuda_launch_host_function(first, hold, &released));
  OK(cuda_event_record(end, first));
  IS(cuda_stream_query(first), CUDA_ERROR_NOT_READY_SLOP);
  IS(cuda_event_query(end), CUDA_ERROR_NOT_READY_SLOP);
  atomic_store(&released, true);

  // A stream keeps its device when another becomes current.
  caller_set_device(0);
  OK(cuda_stream_wait_event(second, end));
  OK(cuda_mem_copy_device_to_device_async(c, b, BYTES - 4, second));
  OK(cuda_mem_copy_device_to_host_async(host + N, c, BYTES, second));
  OK(cuda_mem_copy_host_to_host_async(host + 2 * N, host + N, BYTES, second));
  OK(cuda_stream_synchronize(second));
  CHECK(memcmp(host + 2 * N, (uint32_t[]){4, 8, 12, 0}, BYTES) == 0 && caller_device() == 0);
  caller_set_device(device);

  float ms = 0;
  OK(cuda_event_synchronize(end));
  OK(cuda_event_query(end));
  OK(cuda_event_elapsed_time(&ms, start, end));
  CHECK(ms > 1);
  nvtx_range_end(range);
  nvtxDomainDestroyARust(domain);
  CHECK(strstr(cuda_launch_kernel(host, blocks, threads, arguments, 0, first).message,
               "not a kernel"));

  OK(cuda_free_async(a, first));
  OK(cuda_free_async(b, second));
  OK(cuda_free_async(c, second));
  OK(cuda_device_synchronize());
  OK(cuda_stream_query(second));
  OK(cuda_event_destroy(start));
  OK(cuda_event_destroy(end));
  OK(cuda_stream_destroy(first));
  OK(cuda_stream_destroy(second));
  if (!caller_has_gpu()) atexit(launch_at_exit);
}

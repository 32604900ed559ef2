#include <stdatomic.h>
#include <string.h>

#include "caller.h"
#include "cudalane_sp1.h"

#define IS(status, expected) CHECK((status).message == (expected).message)
#define OK(call) IS(call, CUDA_SUCCESS_CSL)

enum { N = 4, BYTES = 4 * N };

const char* cudaGetErrorString(int error);
// In sp1_dft.c.
void checks_the_transforms(cudaStream_t stream, bool at_length);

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

static void uses_plain_memory(void) {
  size_t free, total;
  OK(cuda_mem_get_info(&free, &total));
  CHECK(0 < free && free <= total);
  char name[256], start[] = "xxxxx";
  OK(cuda_get_device_name(name, sizeof name));
  OK(cuda_get_device_name(start, 4));
  OK(cuda_get_device_name(NULL, 0));
  CHECK(strlen(name) > 3 && memcmp(start, name, 3) == 0 && start[3] == 0 && start[4] == 'x');

  static _Alignas(4096) char registered[4096] = "abc";
  char *device, *pinned;
  IS(cuda_malloc((void**)&device, total + 1), CUDA_OUT_OF_MEMORY);
  OK(cuda_malloc((void**)&device, 4));
  OK(cuda_malloc_host((void**)&pinned, 4));
  OK(cuda_host_register(registered, sizeof registered));
  CHECK(cuda_host_register(registered, sizeof registered).message != CUDA_SUCCESS_CSL.message);
  OK(cuda_mem_copy_host_to_device(device, registered, 4));
  OK(cuda_mem_copy_device_to_host(pinned, device, 4));
  CHECK(strcmp(pinned, "abc") == 0);
  OK(cuda_host_unregister(registered));
  OK(cuda_free_host(pinned));
  OK(cuda_free(device));
  OK(cuda_malloc((void**)&device, 0));
  OK(cuda_malloc_host((void**)&pinned, 0));
  CHECK(device == NULL && pinned == NULL);
  OK(cuda_free(NULL));
  OK(cuda_free_host(NULL));
}

static void shares_cudas_pool(int device, cudaStream_t stream) {
  enum { LARGE = 64 << 20 };
  cudaMemPool_t pool, current;
  OK(cuda_device_get_default_mem_pool(&pool, device));
  OK(cuda_device_get_mem_pool(&current, device));
  CHECK(pool == caller_default_pool() && current == pool);
  CHECK(strstr(cuda_device_get_mem_pool(&current, -1).message, "no GPU -1"));
  for (int keeps = 1; keeps >= 0; --keeps) {
    void* memory;
    OK(cuda_mem_pool_set_release_threshold(pool, keeps ? UINT64_MAX : 0));
    OK(cuda_malloc_async(&memory, LARGE, stream));
    OK(cuda_free_async(memory, stream));
    OK(cuda_stream_synchronize(stream));
    CHECK((caller_pool_reserved(pool) >= LARGE) == keeps);
  }
}

static void survives_resets(void) {
  for (int round = 0; round < 3; ++round) {
    caller_reset();
    // In one round, the caller's own code is the first to use the GPU again.
    if (round == 1) caller_stream();
    cudaStream_t stream;
    uint32_t *data, found, delay = 0;
    uint64_t one = 1;
    OK(cuda_malloc_async((void**)&data, 4, DEFAULT_STREAM));
    OK(cuda_mem_set(data, 1, 4));
    OK(cuda_stream_create(&stream));
    void* arguments[] = {&data, &data, &one, &delay};
    dim3 single = {1, 1, 1};
    OK(cuda_launch_kernel(caller_mix_stub(), single, single, arguments, 0, stream));
    caller_copy(&found, data, 4, stream);
    CHECK(found == 0x04040404);
    OK(cuda_free_async(data, stream));
    checks_the_transforms(stream, false);
  }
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
  uses_plain_memory();
  shares_cudas_pool(device, first);
  checks_the_transforms(first, true);
  OK(cuda_event_destroy(start));
  OK(cuda_event_destroy(end));
  OK(cuda_stream_destroy(first));
  OK(cuda_stream_destroy(second));
  survives_resets();
  if (!caller_has_gpu()) atexit(launch_at_exit);
}

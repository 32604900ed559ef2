#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "caller.h"
#include "cudalane_tfhe.h"

enum { N = 4, BYTES = 4 * N };

// In tfhe_cxx.cpp.
void uses_the_cxx_functions(void* stream, uint32_t gpu_index);

// Runs `test` in a child, before this process has started the driver, and returns what it printed.
static const char* in_child(void (*test)(void), int expected_signal) {
  static char printed[4096];
  int ends[2], status;
  CHECK(pipe(ends) == 0);
  if (fork() == 0) {
    dup2(ends[1], STDERR_FILENO);
    test();
    _exit(0);
  }
  close(ends[1]);
  printed[fread(printed, 1, sizeof printed - 1, fdopen(ends[0], "r"))] = 0;
  CHECK(wait(&status) > 0);
  CHECK(expected_signal ? WIFSIGNALED(status) && WTERMSIG(status) == expected_signal : status == 0);
  return printed;
}

static void sizes_a_job_without_a_driver(void) {
  uint64_t tracker = 5;
  setenv("CUDALANE_DRIVER", "/missing/libcuda.so", 1);
  CHECK(cuda_is_available() == 0 && cuda_get_number_of_gpus() == 0);
  CHECK(cuda_malloc_with_size_tracking_async(1ull << 50, NULL, 9, &tracker, false) == NULL);
  CHECK(cuda_malloc_with_size_tracking_async(1, NULL, 9, NULL, false) == NULL);
  cuda_memcpy_with_size_tracking_async_to_gpu(NULL, NULL, 8, NULL, 9, false);
  cuda_memcpy_with_size_tracking_async_gpu_to_gpu(NULL, NULL, 8, NULL, 9, false);
  cuda_memset_with_size_tracking_async(NULL, 0, 8, NULL, 9, false);
  cuda_drop_with_size_tracking_async(NULL, NULL, 9, &tracker, false);
  CHECK(tracker == (1ull << 50) + 5);
}

static void uses_a_gpu_that_is_not_there(void) { cuda_create_stream(99); }

static void uploads_to_the_host(void) {
  char host[2][8] = {0};
  cuda_memcpy_async_to_gpu(host[0], host[1], 8, NULL, 0);
}

// What the pool held must come back too.
static void survives_resets(void) {
  enum { LARGE = 64 << 20 };
  size_t before = 0;
  for (int round = 0; round < 4; ++round) {
    caller_reset();
    void* stream = cuda_create_stream_ffi(0);
    if (round == 0) before = caller_free_memory();
    CHECK(caller_free_memory() + LARGE > before);
    char *data = cuda_malloc_async(LARGE, stream, 0), found = 0;
    cuda_memset_async(data, 1 + round, 1, stream, 0);
    cuda_memcpy_async_to_cpu(&found, data, 1, stream, 0);
    cuda_drop_async(data, stream, 0);
    cuda_synchronize_stream(stream, 0);
    CHECK(found == 1 + round);
  }
}

int main(void) {
  in_child(sizes_a_job_without_a_driver, 0);
  CHECK(strstr(in_child(uses_a_gpu_that_is_not_there, SIGABRT), "no GPU 99"));
  CHECK(strstr(in_child(uploads_to_the_host, SIGABRT), "not device memory"));

  CHECK(cuda_is_available() == 1);
  uint32_t last = cuda_get_number_of_gpus() - 1;
  CHECK(cuda_setup_multi_gpu(0) == (int)last + 1 && cuda_setup_multi_gpu(0) == (int)last + 1);
  CHECK(cuda_check_valid_malloc(BYTES, 0) &&
        !cuda_check_valid_malloc(cuda_device_total_memory(0) + 1, 0));
  CHECK(cuda_get_number_of_sms() == caller_multiprocessors());
  uint32_t* far = cuda_malloc(BYTES, 0);
  void* stream = cuda_create_stream(last);
  CHECK(caller_device() == (int)last);

  const uint32_t values[N] = {1, 2, 3, 4};
  uint32_t found[N];
  uint64_t tracker = 0;
  uint32_t* a = cuda_malloc_async(BYTES, stream, last);
  uint32_t* b = cuda_malloc_with_size_tracking_async(BYTES, stream, last, &tracker, true);
  cuda_memcpy_async_to_gpu(a, values, 8, stream, last);
  cuda_memcpy_with_size_tracking_async_to_gpu(a + 2, values + 2, 8, stream, last, true);
  cuda_memset_async(b, 0x100, BYTES, stream, last);
  cuda_memset_with_size_tracking_async(b, 2, 1, stream, last, true);
  caller_mix(a, b, N, stream);
  cuda_memcpy_async_gpu_to_gpu(a, b, 8, stream, last);
  cuda_memcpy_with_size_tracking_async_gpu_to_gpu(a + 2, b, 8, stream, last, true);
  cuda_synchronize_stream(stream, last);
  cuda_memcpy_gpu_to_gpu(far, a, BYTES, 0);
  cuda_memcpy_async_to_cpu(found, far, BYTES, stream, last);
  cuda_synchronize_device(last);
  CHECK(memcmp(found, (uint32_t[]){7, 2, 7, 2}, BYTES) == 0);

  CHECK(cuda_malloc(0, last) == NULL && cuda_malloc_async(0, stream, last) == NULL);
  cuda_drop(NULL, last);
  cuda_drop_async(cuda_malloc(BYTES, last), stream, last);
  cuda_drop(a, last);
  cuda_drop_with_size_tracking_async(b, stream, last, &tracker, true);
  CHECK(tracker == BYTES);
  uses_the_cxx_functions(stream, last);
  cuda_destroy_stream(stream, last);
  cuda_drop(far, 0);
  CHECK(caller_device() == 0);
  cuda_synchronize_device(last);
  survives_resets();
}

// The part of tfhe.c that needs C++.
#include <string.h>

#include "caller.h"
#include "cudalane_tfhe.hpp"

extern "C" void uses_the_cxx_functions(void* raw, uint32_t gpu) {
  const auto stream = static_cast<cudaStream_t>(raw);
  uint64_t tracker = 1;
  CHECK(cuda_malloc_with_size_tracking_async(1ull << 50, nullptr, 9, tracker, false) == nullptr);
  const auto allocate = [&] {
    return static_cast<char*>(cuda_malloc_with_size_tracking_async(4, stream, gpu, tracker, true));
  };
  char *a = allocate(), *b = allocate(), found[4];
  CHECK(tracker == (1ull << 50) + 9);

  cuda_memcpy_with_size_tracking_async_to_gpu(a, "abcd", 4, stream, gpu, true);
  cuda_memset_with_size_tracking_async(b, 'x', 4, stream, gpu, true);
  cuda_memcpy_with_size_tracking_async_gpu_to_gpu(b + 1, a + 2, 2, stream, gpu, true);
  // None of these does anything.
  cuda_memcpy_with_size_tracking_async_to_gpu(b, "efgh", 4, stream, gpu, false);
  cuda_memset_with_size_tracking_async(b, 'y', 4, stream, gpu, false);
  cuda_memcpy_with_size_tracking_async_gpu_to_gpu(b, a, 4, stream, gpu, false);
  cuda_drop_with_size_tracking_async(b, stream, gpu, false);
  caller_copy(found, b, 4, stream);
  CHECK(memcmp(found, "xcdx", 4) == 0);
  cuda_drop_async(a, stream, gpu);

  // A drop that did nothing would leave the simulated GPU too little for the next.
  const uint64_t most = caller_free_memory() / 5 * 3;
  for (int twice = 0; twice < 2 && !caller_has_gpu(); ++twice) {
    void* large = cuda_malloc_with_size_tracking_async(most, stream, gpu, tracker, true);
    cuda_drop_with_size_tracking_async(large, stream, gpu, true);
  }
  cuda_drop_with_size_tracking_async(b, stream, gpu, true);

  CHECK(cuda_all_gpus_support_sm80() == (caller_capability() >= 80));
}

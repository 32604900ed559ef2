#include "caller.h"
#include "kernels.cu"

#define OK(call) CHECK((call) == cudaSuccess)

bool caller_has_gpu() { return true; }

int caller_device() {
  int device;
  OK(cudaGetDevice(&device));
  return device;
}

void caller_set_device(int device) { OK(cudaSetDevice(device)); }

void* caller_mix_stub() { return reinterpret_cast<void*>(mix); }

void caller_mix(const uint32_t* from, uint32_t* to, uint64_t n, void* stream) {
  mix<<<2, 64, 0, static_cast<cudaStream_t>(stream)>>>(from, to, n, 5000);
  OK(cudaGetLastError());
}

void* caller_stream() {
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

void* caller_malloc(size_t bytes) {
  void* memory;
  OK(cudaMalloc(&memory, bytes));
  return memory;
}

void* caller_pinned(size_t bytes) {
  void* memory;
  OK(cudaMallocHost(&memory, bytes));
  return memory;
}

void caller_copy(void* to, const void* from, size_t bytes, void* stream) {
  OK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)));
  OK(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
}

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

static int attribute(cudaDeviceAttr which) {
  int value;
  OK(cudaDeviceGetAttribute(&value, which, 0));
  return value;
}

int caller_capability() {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
         attribute(cudaDevAttrComputeCapabilityMinor);
}

int caller_multiprocessors() { return attribute(cudaDevAttrMultiProcessorCount); }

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

void* caller_pool() {
  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, caller_device()};
  cudaMemPool_t pool;
  OK(cudaMemPoolCreate(&pool, &properties));
  return pool;
}

void* caller_default_pool() {
  cudaMemPool_t pool;
  OK(cudaDeviceGetDefaultMemPool(&pool, caller_device()));
  return pool;
}

uint64_t caller_pool_reserved(void* pool) {
  uint64_t bytes;
  OK(cudaMemPoolGetAttribute(static_cast<cudaMemPool_t>(pool), cudaMemPoolAttrReservedMemCurrent,
                             &bytes));
  return bytes;
}

size_t caller_free_memory() {
  size_t free, total;
  OK(cudaMemGetInfo(&free, &total));
  return free;
}

void caller_reset() { OK(cudaDeviceReset()); }

// Plays the CUDA runtime on the simulated driver.
#include <dlfcn.h>

#include "caller.h"

typedef int (*Function)();

static Function find(const char* name) {
  Function get =
      (Function)dlsym(dlopen(getenv("CUDALANE_DRIVER"), RTLD_NOW), "cuGetProcAddress_v2");
  Function function = NULL;
  CHECK(get && get(name, &function, 12000, 0ull, NULL) == 0 && function);
  return function;
}

#define DRIVER(name, ...) CHECK(find(#name)(__VA_ARGS__) == 0)

bool caller_has_gpu(void) { return false; }

void caller_set_device(int device) {
  void* context;
  DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  DRIVER(cuCtxSetCurrent, context);
}

// Like the runtime, this makes device 0 current if none is.
int caller_device(void) {
  int device = 0;
  if (find("cuCtxGetDevice")(&device) != 0) caller_set_device(0);
  return device;
}

int caller_capability(void) { return 80; }
int caller_multiprocessors(void) { return 4; }

const char* cudaGetErrorString(int error) {
  return error == 0 ? "success" : error == 2 ? "no memory" : error == 600 ? "busy" : "other";
}

void* caller_mix_stub(void) { return (void*)caller_mix_stub; }

int cudaGetKernel(void** kernel, const void* stub) {
  const char* ptx =
      ".target .entry mix(.param .u64 a, .param .u64 b, .param .u64 n, .param .u32 d)";
  void* library;
  if (stub != caller_mix_stub()) return 98;
  DRIVER(cuLibraryLoadData, &library, ptx);
  return find("cuLibraryGetKernel")(kernel, library, "mix");
}

void caller_mix(const uint32_t* from, uint32_t* to, uint64_t n, void* stream) {
  uint32_t delay = 0;
  void *kernel, *arguments[] = {&from, &to, &n, &delay};
  caller_device();
  CHECK(cudaGetKernel(&kernel, caller_mix_stub()) == 0);
  DRIVER(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, NULL);
}

void* caller_stream(void) {
  void* stream;
  caller_device();
  DRIVER(cuStreamCreateWithPriority, &stream, 1, 0);
  return stream;
}

void* caller_malloc(size_t bytes) {
  void* memory;
  caller_device();
  DRIVER(cuMemAlloc, &memory, bytes);
  return memory;
}

void* caller_pinned(size_t bytes) {
  void* memory;
  caller_device();
  DRIVER(cuMemHostAlloc, &memory, bytes, 0);
  return memory;
}

void caller_copy(void* to, const void* from, size_t bytes, void* stream) {
  DRIVER(cuMemcpyAsync, to, from, bytes, stream);
  DRIVER(cuStreamSynchronize, stream);
}

void* caller_pool(void) {
  // Pinned memory, on a device.
  int properties[22] = {1, 0, 1, caller_device()};
  void* pool;
  DRIVER(cuMemPoolCreate, &pool, properties);
  return pool;
}

void* caller_default_pool(void) {
  void* pool;
  DRIVER(cuDeviceGetDefaultMemPool, &pool, caller_device());
  return pool;
}

uint64_t caller_pool_reserved(void* pool) {
  enum { RESERVED_MEM_CURRENT = 5 };
  uint64_t bytes;
  DRIVER(cuMemPoolGetAttribute, pool, RESERVED_MEM_CURRENT, &bytes);
  return bytes;
}

size_t caller_free_memory(void) {
  size_t free, total;
  caller_device();
  DRIVER(cuMemGetInfo, &free, &total);
  return free;
}

void caller_reset(void) { DRIVER(cuDevicePrimaryCtxReset, caller_device()); }

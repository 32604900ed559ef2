// The test programs' own CUDA code, which shares streams and memory with the library under test.
// caller_gpu.cu has it for a GPU, and caller_sim.c for the simulated driver.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) \
  ((condition)           \
       ? (void)0         \
       : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), exit(1)))

#ifdef __cplusplus
extern "C" {
#endif

// The simulated driver checks a built-in kernel's launch, but computes nothing.
bool caller_has_gpu(void);

// The current device, as the CUDA runtime sees it.
int caller_device(void);
void caller_set_device(int device);
// Of GPU 0: 10 * major + minor, and its count of multiprocessors.
int caller_capability(void);
int caller_multiprocessors(void);

// The kernel `mix(from, to, n, delay)` sets to = 3 * to + from, `delay` microseconds late.
void* caller_mix_stub(void);
void caller_mix(const uint32_t* from, uint32_t* to, uint64_t n, void* stream);

void* caller_stream(void);
void* caller_malloc(size_t bytes);
void* caller_pinned(size_t bytes);
// Copies on `stream`, and waits for it.
void caller_copy(void* to, const void* from, size_t bytes, void* stream);

void* caller_pool(void);
void* caller_default_pool(void);
// What a pool holds from the device, in use or not.
uint64_t caller_pool_reserved(void* pool);
size_t caller_free_memory(void);
// cudaDeviceReset.
void caller_reset(void);

#ifdef __cplusplus
}
#endif

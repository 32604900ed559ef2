// Loads an original and its drop-in into one process, and times them in turns.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#define CHECK(condition) \
  ((condition)           \
       ? (void)0         \
       : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), exit(1)))
#define CUDA(call) CHECK((call) == cudaSuccess)

enum Side { ORIGINAL, OURS };
constexpr Side SIDES[] = {ORIGINAL, OURS};
inline void* libraries[2];

inline void load(int argc, char** argv) {
  if (argc != 3) fprintf(stderr, "usage: %s ORIGINAL.so DROP-IN.so\n", argv[0]), exit(2);
  for (Side side : SIDES) {
    libraries[side] = dlopen(argv[1 + side], RTLD_NOW | RTLD_LOCAL);
    if (!libraries[side]) fprintf(stderr, "%s\n", dlerror()), exit(1);
  }
  cudaDeviceProp properties;
  CUDA(cudaGetDeviceProperties(&properties, 0));
  printf("%-50s %11s %11s %6s\n", properties.name, "original", "cudalane", "ratio");
}

template <class T>
T* find(Side side, const char* name) {
  void* symbol = dlsym(libraries[side], name);
  if (!symbol) fprintf(stderr, "%s\n", dlerror()), exit(1);
  return reinterpret_cast<T*>(symbol);
}

// A side's own definition of what the drop-in's header declares. It is looked up once.
#define ON(side, name)                                                            \
  (*[](Side which) {                                                              \
    static decltype(name)* const both[] = {find<decltype(name)>(ORIGINAL, #name), \
                                           find<decltype(name)>(OURS, #name)};    \
    return both[which];                                                           \
  }(side))

template <class Work>
double milliseconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

// Prints the round with the median ratio. `time` gives one side's, and a first round is not
// counted.
template <class Time>
void take_turns(const std::string& name, const char* unit, int rounds, Time time) {
  std::vector<std::pair<double, double>> times;
  for (int round = 0; round <= rounds; ++round) {
    double both[2];
    for (int turn = 0; turn < 2; ++turn) both[(round + turn) % 2] = time(Side((round + turn) % 2));
    if (round > 0) times.emplace_back(both[ORIGINAL], both[OURS]);
  }
  std::ranges::sort(times, {}, [](auto pair) { return pair.first / pair.second; });
  const auto [original, ours] = times[rounds / 2];
  printf("%-50s %8.3f %s %8.3f %s %6.2f\n", name.c_str(), original, unit, ours, unit,
         original / ours);
  fflush(stdout);
}

// The host's time for one call that only queues work.
template <class Call>
void compare_calls(const std::string& name, cudaStream_t stream, Call call) {
  constexpr int CALLS = 250;
  take_turns(name, "us", 101, [&](Side side) {
    CUDA(cudaStreamSynchronize(stream));
    return 1e3 / CALLS * milliseconds([&] {
             for (int i = 0; i < CALLS; ++i) call(side);
           });
  });
}

// The time from a call on an idle GPU to the end of its work.
template <class Call>
void compare_work(const std::string& name, cudaStream_t stream, int rounds, Call call) {
  take_turns(name, "ms", rounds, [&](Side side) {
    CUDA(cudaDeviceSynchronize());
    return milliseconds([&] {
      call(side);
      CUDA(cudaStreamSynchronize(stream));
    });
  });
}

template <class T>
T* allocate(size_t len) {
  T* memory;
  CUDA(cudaMalloc(&memory, len * sizeof(T)));
  return memory;
}

__host__ __device__ inline uint64_t scramble(uint64_t x) {
  for (int round = 0; round < 3; ++round) x = (x ^ x >> 31) * 0x9e3779b97f4a7c15 + 1;
  return x;
}

#define EACH(i, len)                                                        \
  for (size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x; i < (len); \
       i += size_t(gridDim.x) * blockDim.x)

static __global__ void flag_differences(const uint32_t* a, const uint32_t* b, size_t words,
                                        bool* flag) {
  EACH(i, words) if (a[i] != b[i])* flag = true;
}

inline bool same_bits(const void* a, const void* b, size_t bytes) {
  static bool* const flag = allocate<bool>(1);
  bool differ;
  CUDA(cudaMemset(flag, 0, 1));
  CUDA(cudaDeviceSynchronize());
  flag_differences<<<1024, 256>>>((const uint32_t*)a, (const uint32_t*)b, bytes / 4, flag);
  CUDA(cudaMemcpy(&differ, flag, 1, cudaMemcpyDeviceToHost));
  return !differ;
}

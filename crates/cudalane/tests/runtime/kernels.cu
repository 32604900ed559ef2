// The kernels of the runtime's tests. `cargo xtask ptx` turns them into kernels.ptx, and the
// simulated driver carries each out by name.

using u32 = unsigned;
using u64 = unsigned long long;

__device__ u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" {

__device__ u32 counters[4];

// to = 3 * to + from, whose result depends on the order of calls. It first idles for `delay` µs.
__global__ void mix(const u32* from, u32* to, u64 n, u32 delay) {
  for (u64 start = nanoseconds(); nanoseconds() - start < 1000ull * delay;) {
  }
  u64 step = u64(gridDim.x) * blockDim.x;
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < n; i += step) {
    to[i] = 3 * to[i] + from[i];
  }
}

// One block reverses `data` through dynamic shared memory.
__global__ void reverse(u32* data, u32 n) {
  extern __shared__ u32 staged[];
  for (u32 i = threadIdx.x; i < n; i += blockDim.x) staged[i] = data[i];
  __syncthreads();
  for (u32 i = threadIdx.x; i < n; i += blockDim.x) data[i] = staged[n - 1 - i];
}

// Each block waits for all the others, so this ends only if all are resident at once.
__global__ void arrive(u32* count) {
  if (threadIdx.x == 0) {
    atomicAdd(count, 1);
    while (atomicAdd(count, 0) < gridDim.x) {
    }
  }
}

__global__ void bump() {
  for (u32& counter : counters) counter += 1;
}

__global__ void trap() { __trap(); }
}

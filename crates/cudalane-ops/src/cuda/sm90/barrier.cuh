// Hopper's synchronisation: clusters, named barriers, and mbarriers with the ring they guard.
#pragma once

#include "base.cuh"

__device__ __forceinline__ u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ __forceinline__ u32 cluster_size() {
  u32 size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

// Arrives at the cluster's barrier and publishes this thread's earlier writes.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
}

// Arrives without publishing anything, so it does not wait for stores in flight.
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

// The address of the same shared location in block `rank` of the cluster.
__device__ __forceinline__ u32 peer_address(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Reads `*local` as block `rank` of the cluster holds it. That block must not have exited.
__device__ __forceinline__ uint2 load_from_peer(const uint2* local, u32 rank) {
  uint2 value;
  asm volatile("ld.shared::cluster.v2.u32 {%0, %1}, [%2];"
               : "=r"(value.x), "=r"(value.y)
               : "r"(peer_address(shared_address(local), rank))
               : "memory");
  return value;
}

// Waits until `threads` have reached barrier `id` (1 to 15; __syncthreads uses 0).
__device__ __forceinline__ void named_barrier_sync(u32 id, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards barrier `id` without waiting.
__device__ __forceinline__ void named_barrier_arrive(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// An mbarrier in shared memory. A phase ends when all its arrivals and announced bytes are in.
struct Mbarrier {
  u64 state;

  // Follow with publish_mbarriers() and a block or cluster barrier.
  __device__ __forceinline__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at this barrier as block `rank` of the cluster holds it, which must not have exited.
  __device__ __forceinline__ void arrive_in(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                     peer_address(shared_address(this), rank))
                 : "memory");
  }

  // Arrives, and announces `bytes` that bulk copies will deliver in this phase.
  __device__ __forceinline__ void arrive_expecting(u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
  __device__ __forceinline__ void wait(u32 parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n"
        "}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Makes newly initialised mbarriers visible to the cluster and to the copy engine.
__device__ __forceinline__ void publish_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A position in a ring of buffers. A consumer waits on full[stage] with `parity`, and a producer
// on empty[stage] with `parity ^ 1`.
template <int LENGTH>
struct RingPosition {
  u32 stage = 0;
  u32 parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == LENGTH) {
      stage = 0;
      parity ^= 1;
    }
  }
};

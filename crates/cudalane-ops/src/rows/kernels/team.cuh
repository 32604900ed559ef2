// A team is the threads that share a row. team.rs gives it one of three sizes:
//
// - Part or all of a warp: blockDim.x is a power of two, and a block has blockDim.y teams.
// - A block of whole warps.
// - A cluster of such blocks, in a unit where CLUSTERED is 1.
//
// All threads of a block make the same calls, including those whose row is past the last.
#pragma once

#include "base.cuh"
#if CLUSTERED
#include "barrier.cuh"
#endif

// The most blocks in a team.
constexpr u32 MOST_BLOCKS = CLUSTERED ? 8 : 1;

template <typename To, typename From>
__device__ __forceinline__ To same_bytes(const From& from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

// Merges the summaries of each run of `lanes` lanes, and gives all of them the result. The
// `context` is passed on to their `with`.
template <typename Summary, typename... Context>
__device__ __forceinline__ Summary merge_lanes(Summary summary, u32 lanes, Context... context) {
  static_assert(sizeof(Summary) <= sizeof(uint2));
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
    uint2 words = same_bytes<uint2>(summary);
    words.x = __shfl_xor_sync(ALL_LANES, words.x, distance);
    if (sizeof(Summary) > 4) words.y = __shfl_xor_sync(ALL_LANES, words.y, distance);
    summary = summary.with(same_bytes<Summary>(words), context...);
  }
  return summary;
}

struct Team {
#if CLUSTERED
  const u32 blocks = cluster_size(), block = cluster_rank();
  const u64 row = blockIdx.x / blocks;

  __device__ __forceinline__ void sync() const { cluster_sync(); }

  // `*shared`, as block `peer` of the team holds it.
  __device__ __forceinline__ uint2 read(const uint2* shared, u32 peer) const {
    return load_from_peer(shared, peer);
  }

  // Comes before the exit, so that no block goes while another reads its shared memory.
  __device__ __forceinline__ void leave() const {
    cluster_arrive_relaxed();
    cluster_wait();
  }
#else
  static constexpr u32 blocks = 1, block = 0;
  const u64 row = u64(blockIdx.x) * blockDim.y + threadIdx.y;

  __device__ __forceinline__ void sync() const { __syncthreads(); }

  __device__ __forceinline__ uint2 read(const uint2* shared, u32) const { return *shared; }

  __device__ __forceinline__ void leave() const {}
#endif
  const u32 size = blocks * blockDim.x, rank = block * blockDim.x + threadIdx.x;

  // Merges the team's summaries, and gives every thread the result. Each call in a kernel has a
  // ROUND of its own, and so its own shared memory.
  template <int ROUND = 0, typename Summary, typename... Context>
  __device__ __forceinline__ Summary merge(Summary summary, Context... context) const {
    const u32 lane = threadIdx.x % WARP;
    summary = merge_lanes(summary, blockDim.x, context...);
    if (blockDim.x > WARP) {
      __shared__ Summary of_warp[WARP];
      if (lane == 0) of_warp[threadIdx.x / WARP] = summary;
      __syncthreads();
      summary = lane < blockDim.x / WARP ? of_warp[lane] : Summary::none();
      summary = merge_lanes(summary, WARP, context...);
    }
#if CLUSTERED
    __shared__ uint2 of_block;
    if (threadIdx.x == 0) of_block = same_bytes<uint2>(summary);
    sync();
    const u32 peer = lane % MOST_BLOCKS;
    summary = peer < blocks ? same_bytes<Summary>(read(&of_block, peer)) : Summary::none();
    summary = merge_lanes(summary, MOST_BLOCKS, context...);
#endif
    return summary;
  }
};

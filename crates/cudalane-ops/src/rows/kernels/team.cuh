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
  static_assert(sizeof(Summary) <= sizeof(uint3));
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
    uint3 words = same_bytes<uint3>(summary);
    words.x = __shfl_xor_sync(ALL_LANES, words.x, distance);
    if (sizeof(Summary) > 4) words.y = __shfl_xor_sync(ALL_LANES, words.y, distance);
    if (sizeof(Summary) > 8) words.z = __shfl_xor_sync(ALL_LANES, words.z, distance);
    summary = summary.with(same_bytes<Summary>(words), context...);
  }
  return summary;
}

#if CLUSTERED
// Where each block of a cluster gets the summaries of all. The blocks send them, so none has to
// outlive another.
struct Inbox {
  uint4 letters[MOST_BLOCKS];
  Mbarrier arrived;

  static __device__ __forceinline__ Inbox& own() {
    __shared__ Inbox inbox;
    return inbox;
  }

  // Puts a letter in this inbox as block `peer` holds it, and counts its bytes there.
  __device__ __forceinline__ void send(u32 peer, u32 sender, uint4 letter) {
    asm volatile(
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        "[%0], {%2, %3, %4, %5}, [%1];"
#else
        // CUDA 12.0, which builds the shipped PTX, needs a fence. It costs 2% to 4%.
        "st.shared::cluster.v4.b32 [%0], {%2, %3, %4, %5}; fence.acq_rel.cluster;"
        "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%1], 16;"
#endif
        ::"r"(peer_address(shared_address(letters + sender), peer)),
        "r"(peer_address(shared_address(&arrived), peer)), "r"(letter.x), "r"(letter.y),
        "r"(letter.z), "r"(letter.w)
        : "memory");
  }

  __device__ __forceinline__ void wait() {
    asm volatile(
        "{.reg .pred done; again:"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;"
        "@!done bra again;}" ::"r"(shared_address(&arrived))
        : "memory");
  }
};
#endif

struct Team {
#if CLUSTERED
  const u32 blocks = cluster_size(), block = cluster_rank();
  const u64 row = blockIdx.x / blocks;

  // A cluster merges its blocks exactly once, and before `sync` or `leave`. That ends this barrier.
  __device__ __forceinline__ Team() {
    if (threadIdx.x == 0) Inbox::own().arrived.init(1), publish_mbarriers();
    cluster_arrive_relaxed();
  }

  __device__ __forceinline__ void sync() const { cluster_sync(); }

  // `*shared`, as block `peer` of the team holds it.
  __device__ __forceinline__ uint2 read(const uint2* shared, u32 peer) const {
    return load_from_peer(shared, peer);
  }

  // Comes between a `read` and the exit, so that no block goes while another reads its memory.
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

  // Like `merge`, for the part of the team that is in this block.
  template <int ROUND, typename Summary, typename... Context>
  __device__ __forceinline__ Summary merge_in_block(Summary summary, Context... context) const {
    const u32 lane = threadIdx.x % WARP;
    summary = merge_lanes(summary, blockDim.x, context...);
    if (blockDim.x > WARP) {
      __shared__ Summary of_warp[WARP];
      if (lane == 0) of_warp[threadIdx.x / WARP] = summary;
      __syncthreads();
      summary = lane < blockDim.x / WARP ? of_warp[lane] : Summary::none();
      summary = merge_lanes(summary, WARP, context...);
    }
    return summary;
  }

  // The rest of `merge`, where all threads of a block have its summary.
  template <typename Summary, typename... Context>
  __device__ __forceinline__ Summary merge_blocks(Summary summary, Context... context) const {
#if CLUSTERED
    Inbox& inbox = Inbox::own();
    cluster_wait();
    if (threadIdx.x == 0) inbox.arrived.arrive_expecting(blocks * sizeof(uint4));
    if (threadIdx.x < blocks) inbox.send(threadIdx.x, block, same_bytes<uint4>(summary));
    inbox.wait();
    const u32 peer = threadIdx.x % MOST_BLOCKS;
    summary = peer < blocks ? same_bytes<Summary>(inbox.letters[peer]) : Summary::none();
    summary = merge_lanes(summary, MOST_BLOCKS, context...);
#endif
    return summary;
  }

  // Merges the team's summaries, and gives every thread the result. Each call in a kernel has a
  // ROUND of its own, and so its own shared memory.
  template <int ROUND = 0, typename Summary, typename... Context>
  __device__ __forceinline__ Summary merge(Summary summary, Context... context) const {
    return merge_blocks(merge_in_block<ROUND>(summary, context...), context...);
  }
};

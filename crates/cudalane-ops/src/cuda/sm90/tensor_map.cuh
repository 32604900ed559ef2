// TMA copies of tiles of a strided array, which a tensor map from tensor_map.rs describes.
//
// Coordinates are in elements, innermost axis first, and may lie outside the array: a load gives
// zeros there, and a store skips them. Tiles in shared memory are named by shared_address(), and a
// swizzled one starts on a multiple of 1024 bytes.
#pragma once

#include "barrier.cuh"

// A kernel takes it as `const __grid_constant__ TensorMap`.
struct alignas(64) TensorMap {
  u64 opaque[16];

  // Starts to fetch the map itself, which is safe before wait_for_previous_kernel().
  __device__ __forceinline__ void prefetch() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory");
  }
};

// Defines, for maps of one RANK:
// - load_tile(to, map, {x, y, ...}, barrier), which counts the whole tile's bytes on `barrier`;
// - multicast_tile(to, map, at, barrier, blocks), which does that at the same addresses in each
//   block of the cluster whose bit is set in `blocks`;
// - prefetch_tile(map, at), which brings the tile into the L2 cache;
// - store_tile(from, map, at). Every thread that wrote the tile calls publish_to_tma() and then
//   meets this one at a barrier, first.
// clang-format off
#define TENSOR_MAP_DEFINE(RANK, AT, ...)                                                          \
  __device__ __forceinline__ void load_tile(u32 to, const TensorMap& map, const int (&at)[RANK],  \
                                            Mbarrier& barrier) {                                  \
    asm volatile("cp.async.bulk.tensor." #RANK "d.shared::cluster.global"                         \
                 ".mbarrier::complete_tx::bytes [%0], [%1, {" AT "}], [%2];"                      \
                 :: "r"(to), "l"(&map), "r"(shared_address(&barrier)), "n"(0), __VA_ARGS__        \
                 : "memory");                                                                     \
  }                                                                                               \
  __device__ __forceinline__ void multicast_tile(u32 to, const TensorMap& map,                    \
                                                 const int (&at)[RANK], Mbarrier& barrier,        \
                                                 unsigned short blocks) {                         \
    asm volatile("cp.async.bulk.tensor." #RANK "d.shared::cluster.global"                         \
                 ".mbarrier::complete_tx::bytes.multicast::cluster "                              \
                 "[%0], [%1, {" AT "}], [%2], %3;"                                                \
                 :: "r"(to), "l"(&map), "r"(shared_address(&barrier)), "h"(blocks), __VA_ARGS__   \
                 : "memory");                                                                     \
  }                                                                                               \
  __device__ __forceinline__ void prefetch_tile(const TensorMap& map, const int (&at)[RANK]) {    \
    asm volatile("cp.async.bulk.prefetch.tensor." #RANK "d.L2.global [%1, {" AT "}];"             \
                 :: "n"(0), "l"(&map), "n"(0), "n"(0), __VA_ARGS__ : "memory");                   \
  }                                                                                               \
  __device__ __forceinline__ void store_tile(u32 from, const TensorMap& map,                      \
                                             const int (&at)[RANK]) {                             \
    asm volatile("cp.async.bulk.tensor." #RANK "d.global.shared::cta.bulk_group "                 \
                 "[%1, {" AT "}], [%0];"                                                          \
                 :: "r"(from), "l"(&map), "n"(0), "n"(0), __VA_ARGS__ : "memory");                \
  }

TENSOR_MAP_DEFINE(2, "%4, %5", "r"(at[0]), "r"(at[1]))
TENSOR_MAP_DEFINE(3, "%4, %5, %6", "r"(at[0]), "r"(at[1]), "r"(at[2]))
TENSOR_MAP_DEFINE(4, "%4, %5, %6, %7", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]))
TENSOR_MAP_DEFINE(5, "%4, %5, %6, %7, %8", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                  "r"(at[4]))
// clang-format on

// Orders this thread's accesses to shared memory before later TMA copies.
__device__ __forceinline__ void publish_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Makes a group of this thread's stores since the last one.
__device__ __forceinline__ void commit_tile_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's groups still read shared memory. A block does not
// exit until none does.
template <int PENDING>
__device__ __forceinline__ void wait_for_tile_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Whether this is the one lane of a converged warp that is chosen to issue a copy.
__device__ __forceinline__ bool elect_one() {
  u32 elected;
  asm volatile(
      "{\n"
      ".reg .pred elected;\n"
      "elect.sync _|elected, 0xffffffff;\n"
      "selp.u32 %0, 1, 0, elected;\n"
      "}"
      : "=r"(elected));
  return elected;
}

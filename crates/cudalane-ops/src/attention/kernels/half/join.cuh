// Joins the results that the warps of a block, and the blocks of a cluster, have for the same rows.
//
// The instructions for clusters are marked FROM_SM90. On an older GPU a cluster is one block, which
// never reaches them.
#pragma once

#include "arrays.cuh"

// A row's result for some of the keys, in shared memory.
struct __align__(16) Part {
  float sums[CHANNELS];
  Weights weights;

  __device__ __forceinline__ WarpRow load() const {
    WarpRow row = {weights};
#pragma unroll
    for (int i = 0; i < WarpRow::LENGTH; i += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(sums + WarpRow::first_channel() + i);
      row.sums[i] = pair.x, row.sums[i + 1] = pair.y;
    }
    return row;
  }

  __device__ __forceinline__ void store(const WarpRow& row) {
#pragma unroll
    for (int i = 0; i < WarpRow::LENGTH; i += 2) {
      *reinterpret_cast<float2*>(sums + WarpRow::first_channel() + i) = {row.sums[i],
                                                                         row.sums[i + 1]};
    }
    if (threadIdx.x % WARP == 0) weights = row;
  }
};

// One warp joins `count` parts, in a fixed order.
__device__ __forceinline__ WarpRow join(const Part* parts, u32 count, float factor) {
  constexpr u32 AT_ONCE = 4;
  WarpRow row;
#pragma unroll 1
  for (u32 first = 0; first < count; first += AT_ONCE) {
    WarpRow some[AT_ONCE];
    float largest = row.largest;
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; ++i) {
      if (first + i < count) some[i] = parts[first + i].load();
      largest = fmaxf(largest, some[i].largest);
    }
    WarpRow joined;
    const auto add = [&](const WarpRow& one) {
      const float rescale = fast_exp2((one.largest - largest) * factor);
      joined.total = fmaf(one.total, rescale, joined.total);
#pragma unroll
      for (int j = 0; j < WarpRow::LENGTH; ++j) {
        joined.sums[j] = fmaf(one.sums[j], rescale, joined.sums[j]);
      }
    };
    add(row);
#pragma unroll
    for (const WarpRow& one : some) add(one);
    row = joined, row.largest = largest;
  }
  return row;
}

// The address of `local` in block `rank` of the cluster.
__device__ __forceinline__ u32 address_in(u32 rank, const void* local) {
  u32 address = shared_address(local);
  asm(FROM_SM90 "mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// The cluster's barrier, which here orders no memory.
__device__ __forceinline__ void arrive_at_cluster() {
  asm volatile(FROM_SM90 "barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void wait_for_cluster() {
  asm volatile(FROM_SM90 "barrier.cluster.wait;" ::: "memory");
}

// An mbarrier that counts the bytes of the parts that the cluster's other blocks send to this one.
struct Inbox {
  u64 state;

  // One thread calls this. No block sends until all have then passed the cluster's barrier.
  __device__ __forceinline__ void init() {
    asm volatile(FROM_SM90 "mbarrier.init.shared::cta.b64 [%0], 1;\n" FROM_SM90
                           "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(this))
                 : "memory");
  }

  // One thread calls this.
  __device__ __forceinline__ void expect(u32 parts) {
    asm volatile(FROM_SM90 "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                     shared_address(this)),
                 "r"(parts * u32{sizeof(Part)})
                 : "memory");
  }

  // Copies a part that this warp stored to `to` in another block.
  __device__ __forceinline__ void send(const Part& part, u32 rank, Part& to) {
    asm volatile(FROM_SM90 "fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (threadIdx.x % WARP != 0) return;
    asm volatile(FROM_SM90
                 "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];" ::"r"(address_in(rank, &to)),
                 "r"(shared_address(&part)), "n"(sizeof(Part)), "r"(address_in(rank, this))
                 : "memory");
  }

  __device__ __forceinline__ void wait() {
    asm volatile(FROM_SM90
                 "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 "
                 "done, [%0], 0; @!done bra again; }" ::"r"(shared_address(this))
                 : "memory");
  }
};

// Joins the `parts` that this block's warps have for each of `rows`, and sends row r's to block
// r % blocks of the cluster. Afterwards `received` has each block's part for each of this block's
// rows, and the cluster's barrier is still to be waited for: a block must outlive its copies.
__device__ __forceinline__ void exchange(Inbox& inbox, Part* parts, Part* received, u32 rows,
                                         float factor) {
  const u32 warps = blockDim.x / WARP, block = blockIdx.z, blocks = gridDim.z;
  const u32 own_rows = (rows + blocks - 1 - block) >> (__ffs(blocks) - 1);
  if (threadIdx.x == 0) inbox.expect(own_rows * (blocks - 1));
#pragma unroll 1
  for (u32 row = warp_uniform(threadIdx.x / WARP); row < rows; row += warps) {
    const u32 owner = row & (blocks - 1);
    Part &first = parts[row * warps], &to = received[row - owner + block];
    const WarpRow joined = join(&first, warps, factor);
    __syncwarp();
    (owner == block ? to : first).store(joined);
    if (owner != block) inbox.send(first, owner, to);
  }
  __syncthreads();
  inbox.wait();
  arrive_at_cluster();
}

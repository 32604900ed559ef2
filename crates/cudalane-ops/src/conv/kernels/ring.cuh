// A block's packed filters on their way through shared memory, once for each of its tiles.
//
// There is no producer warp, because registers decide how many blocks fit. The block's last warps
// each fetch one k-block of every stage by TMA, while their own products are in flight.
#pragma once

#include "packed.cuh"
#include "tensor_map.cuh"
#include "tiling.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

static_assert(ROW_BYTES == SWIZZLE_ROW_BYTES, "wgmma reads the packed rows as they are");

// Each of the LENGTH stages holds K_BLOCKS k-blocks of CHANNELS rows.
template <int WARPS, int CHANNELS, int K_BLOCKS, int LENGTH>
struct FilterRing {
  static constexpr int K_BLOCK_BYTES = CHANNELS * ROW_BYTES;
  static constexpr int STAGE_BYTES = K_BLOCKS * K_BLOCK_BYTES;

  struct Barriers {
    Mbarrier full[LENGTH];
    Mbarrier empty[LENGTH];

    // Follow with a block barrier.
    __device__ __forceinline__ void init() {
      if (threadIdx.x >= LENGTH) return;
      full[threadIdx.x].init(K_BLOCKS);
      empty[threadIdx.x].init(WARPS);
      publish_mbarriers();
    }
  };

  Barriers& barriers;
  const u32 start;
  const u32 k_block;
  const u32 stages;
  const u8* source;
  i64 stage_stride;
  u32 bytes;
  // The stages that this warp still has to fetch, and the next of them.
  u32 unfetched;
  u32 next = 0;
  RingPosition<LENGTH> writing, reading;

  // A tile that overhangs the channels leaves stale rows, which reach only sums that are dropped.
  __device__ __forceinline__ FilterRing(Barriers& barriers, const void* memory, const u8* packed,
                                        u32 stages, u32 tiles, const Tile& tile,
                                        const Geometry& geometry)
      : barriers(barriers),
        start(ceil_div<u32>(shared_address(memory), SWIZZLE_ALIGNMENT) * SWIZZLE_ALIGNMENT),
        k_block(WARPS - 1 - warp_uniform(threadIdx.x / WARP)),
        stages(stages),
        unfetched(k_block < K_BLOCKS ? stages * tiles : 0) {
    const Packing packing(geometry.outputs, geometry.k);
    source =
        packed + packing.offset(tile.group, tile.first_k / K_BLOCK + k_block, tile.first_channel);
    stage_stride = packing.offset(0, K_BLOCKS, 0);
    bytes = min(packing.rows - tile.first_channel, CHANNELS) * ROW_BYTES;
  }

  __device__ __forceinline__ void fetch() {
    if (unfetched == 0) return;
    barriers.empty[writing.stage].wait(writing.parity ^ 1);
    if (elect_one()) {
      Mbarrier& full = barriers.full[writing.stage];
      full.arrive_expecting(bytes);
      copy_bulk(start + writing.stage * STAGE_BYTES + k_block * K_BLOCK_BYTES,
                source + next * stage_stride, bytes, full);
    }
    writing.advance();
    next = next + 1 == stages ? 0 : next + 1;
    --unfetched;
  }

  // Waits for the next stage, and returns its place in the ring.
  __device__ __forceinline__ u32 acquire() {
    const u32 stage = reading.stage;
    barriers.full[stage].wait(reading.parity);
    reading.advance();
    return stage;
  }

  __device__ __forceinline__ void release(u32 stage) {
    if (elect_one()) barriers.empty[stage].arrive();
  }

  // The B operand of one step of a k-block. The steps of the low parts follow those of the high
  // parts.
  __device__ __forceinline__ u32 descriptor(u32 stage, int k_block, int step) const {
    return tile_descriptor(start) + stage * tile_descriptor(STAGE_BYTES) +
           k_block * tile_descriptor(K_BLOCK_BYTES) + descriptor_step(step);
  }
};

// Attention's backward pass on wgmma, with warp specialisation. sweep.cuh has the algorithm.
//
// Each of two warpgroups keeps a tile. One producer thread has TMA bring those, and then stream the
// other side through a ring. The warpgroups drift apart, so one's arithmetic runs under the other's
// products.
//
// The build defines ELEMENT, SUBTILES and STAGES.

#include "sweep.cuh"
#include "tma.cuh"
#include "wgmma_registers.cuh"

constexpr u32 GROUPS = 2;
constexpr u32 THREADS = (GROUPS + 1) * WARPGROUP;

struct Shared {
  u8 kept[GROUPS][2][TILE_BYTES];
  u8 ring[STAGES][TILE_BYTES];
  Statistics statistics[STAGES];
  Mbarrier full[STAGES], empty[STAGES], has_kept;
  Head head;  // Here it takes no registers.
};

struct Engine {
  Shared& shared;
  const u32 kept;  // The descriptor of this warpgroup's first factor.
  RingPosition<STAGES> position;

  __device__ __forceinline__ Streamed acquire() {
    const u32 stage = position.stage;
    shared.full[stage].wait(position.parity);
    position.advance();
    return {shared_address(shared.ring[stage]), stage, &shared.statistics[stage]};
  }

  __device__ __forceinline__ void release(const Streamed& tile) {
    shared.empty[tile.stage].arrive();
  }

  __device__ __forceinline__ void multiply(float (&sums)[SUMS], Factor factor,
                                           const Streamed& tile) const {
    const u32 streamed = tile_descriptor(tile.address);
    wgmma_begin(sums);
#pragma unroll
    for (int product = FIRST_PRODUCT; product < PRODUCTS; ++product) {
#pragma unroll
      for (int step = 0; step < SUBTILES * STEPS; ++step) {
        const u32 within = step / STEPS * SUBTILE_BYTES / 16 + descriptor_step(step % STEPS);
        const u32 a = (factor * TILE_BYTES + (product == LOW_HIGH) * PART_BYTES) / 16;
        const u32 b = (product == HIGH_LOW) * PART_BYTES / 16;
        wgmma(sums, kept + a + within, streamed + b + within, product > FIRST_PRODUCT || step > 0);
      }
    }
    wgmma_commit();
  }

  static __device__ __forceinline__ void finish(float (&sums)[SUMS]) { wgmma_wait<0>(sums); }

  static __device__ __forceinline__ void combine(float (&sums)[SUMS], Weights& weights,
                                                 u32 address) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) pin_registers(weights.parts[part]);
    wgmma_begin(sums);
#pragma unroll
    for (int product = FIRST_PRODUCT; product < PRODUCTS; ++product) {
      const u32 b = tile_descriptor(address) + (product == HIGH_LOW) * PART_BYTES / 16;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        wgmma_transposed(sums, weights.parts[product == LOW_HIGH][step],
                         b + transposed_descriptor_step(step), product > FIRST_PRODUCT || step > 0);
      }
    }
    wgmma_commit();
    wgmma_wait<0>(sums);
  }
};

__device__ __forceinline__ void produce(Shared& shared, const SplitPair* kept, u32 kept_tiles,
                                        const SplitPair* streamed, Span tiles, Factor early) {
  shared.has_kept.arrive_expecting(2 * kept_tiles * TILE_BYTES);
#pragma unroll 1
  for (u32 i = 0; i < 2 * kept_tiles; ++i) {
    copy_bulk(shared_address(shared.kept[i / 2][i % 2]), kept[i / 2].factors[i % 2].parts,
              TILE_BYTES, shared.has_kept);
  }
  RingPosition<STAGES> position;
#pragma unroll 1
  for (u32 i = 2 * tiles.begin; i < 2 * tiles.end; ++i, position.advance()) {
    const SplitTile& tile = streamed[i / 2].factors[i % 2 ^ early];
    Mbarrier& full = shared.full[position.stage];
    shared.empty[position.stage].wait(position.parity ^ 1);
    full.arrive_expecting(sizeof(SplitTile));
    copy_bulk(shared_address(shared.ring[position.stage]), tile.parts, TILE_BYTES, full);
    copy_bulk(shared_address(&shared.statistics[position.stage]), &tile.statistics,
              sizeof(Statistics), full);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_backward(const Problem problem, const Arrays arrays, const SplitPair* pairs,
                       Balances* balances, const uint3 blocks, u32 section_heads) {
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const Task task(problem, GROUPS, blocks, section_heads);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      shared.full[stage].init(1);
      shared.empty[stage].init(GROUPS * WARPGROUP);
    }
    shared.has_kept.init(1);
    publish_mbarriers();
    // The tables are ready, because attention_split began after all earlier work had ended.
    shared.head = Head(problem, task.head);
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (!balances->admit(task.head)) return;

  const Side side = kept_side(task.gives);
  const Span tiles = tiles_met(problem, shared.head, side, task.first_tile * TILE, GROUPS * TILE);
  const SplitPair* kept = pairs + first_pair(problem, task.head, side) + task.first_tile;
  const u32 group = warp_uniform(threadIdx.x / WARPGROUP);
  if (group == GROUPS) {
    release_registers<40>();
    if (threadIdx.x % WARPGROUP == 0) {
      produce(shared, kept, min(tiles_of(problem, side) - task.first_tile, GROUPS),
              pairs + first_pair(problem, task.head, other(side)), tiles, early_factor(task.gives));
    }
  } else {
    claim_registers<232>();
    Engine engine{shared, tile_descriptor(shared_address(shared.kept[group]))};
    shared.has_kept.wait(0);
    sweep_for(task.gives, engine, problem, arrays, shared.head, kept + group,
              task.first_tile + group, tiles);
  }
}

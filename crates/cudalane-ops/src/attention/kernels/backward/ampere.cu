// Attention's backward pass on mma.sync. sweep.cuh has the algorithm.
//
// A block of four warps keeps one tile, and streams the other side through a ring with cp.async.
//
// The build defines ELEMENT, SUBTILES and STAGES.

#include "cp_async.cuh"
#include "mma_half.cuh"
#include "sweep.cuh"

constexpr u32 GROUPS = 1;
constexpr u32 THREADS = GROUP_THREADS;

struct Shared {
  u8 kept[2][TILE_BYTES];
  u8 ring[STAGES][TILE_BYTES];
  Statistics statistics[STAGES];
  Head head;  // Here it takes no registers.
};

template <u32 BYTES>
__device__ __forceinline__ void copy_async(void* to, const void* from) {
#pragma unroll 4
  for (u32 at = threadIdx.x * 16; at < BYTES; at += THREADS * 16) {
    copy_vector_async(shared_address(to) + at, static_cast<const u8*>(from) + at);
  }
}

struct Engine {
  Shared& shared;
  const SplitPair* streamed;
  const Factor early;
  // These count factors of tiles.
  u32 fetched;
  const u32 end;
  u32 stage = 0;

  __device__ __forceinline__ void fetch(u32 into) {
    if (fetched < end) {
      const SplitTile& tile = streamed[fetched / 2].factors[fetched % 2 ^ early];
      copy_async<TILE_BYTES>(shared.ring[into], tile.parts);
      copy_async<sizeof(Statistics)>(&shared.statistics[into], &tile.statistics);
    }
    ++fetched;
    commit_async_copies();
  }

  // A sweep holds at most one other tile when it asks for this one.
  __device__ __forceinline__ Streamed acquire() {
    wait_for_async_groups<STAGES - 2>();
    __syncthreads();
    const Streamed tile = {shared_address(shared.ring[stage]), stage, &shared.statistics[stage]};
    stage = (stage + 1) % STAGES;
    return tile;
  }

  __device__ __forceinline__ void release(const Streamed& tile) {
    __syncthreads();
    fetch(tile.stage);
  }

  // Adds the product of `a` with the two halves of `b`, which are the `pair`-th 16 columns.
  static __device__ __forceinline__ void add(float (&sums)[SUMS], int pair, const u32 (&a)[4],
                                             const u32 (&b)[4]) {
    mma_f16(reinterpret_cast<float (&)[4]>(sums[8 * pair]), a, b[0], b[1]);
    mma_f16(reinterpret_cast<float (&)[4]>(sums[8 * pair + 4]), a, b[2], b[3]);
  }

  __device__ __forceinline__ void multiply(float (&sums)[SUMS], Factor factor,
                                           const Streamed& tile) const {
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
#pragma unroll 1
    for (int product = FIRST_PRODUCT; product < PRODUCTS; ++product) {
      const u32 left = shared_address(shared.kept[factor]) + (product == LOW_HIGH) * PART_BYTES;
      const u32 right = tile.address + (product == HIGH_LOW) * PART_BYTES;
#pragma unroll
      for (int step = 0; step < SUBTILES * STEPS; ++step) {
        u32 a[4], b[4];
        const u32 row = threadIdx.x / WARP * 16 + lane % 16;
        load_matrices(a, left + octet_offset(row, 2 * step + lane / 16));
#pragma unroll
        for (int pair = 0; pair < STEPS; ++pair) {
          const u32 place = octet_offset(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
          load_matrices(b, right + place + pair * 16 * ROW_BYTES);
          add(sums, pair, a, b);
        }
      }
    }
  }

  static __device__ __forceinline__ void finish(float (&)[SUMS]) {}

  static __device__ __forceinline__ void combine(float (&sums)[SUMS], const Weights& weights,
                                                 u32 address) {
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (int pair = 0; pair < STEPS; ++pair) {
      const u32 start = address + octet_offset(lane % 16, 2 * pair + lane / 16);
      u32 high[STEPS][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[8 * pair + i] = 0.0f;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        load_matrices_transposed(high[step], start + step * 16 * ROW_BYTES);
        if (PARTS == 1) continue;
        u32 low[4];
        load_matrices_transposed(low, start + step * 16 * ROW_BYTES + PART_BYTES);
        add(sums, pair, weights.parts[1][step], high[step]);
        add(sums, pair, weights.parts[0][step], low);
      }
#pragma unroll
      for (int step = 0; step < STEPS; ++step) add(sums, pair, weights.parts[0][step], high[step]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention_backward(const Problem problem, const Arrays arrays, const SplitPair* pairs,
                       Balances* balances, const uint3 blocks, u32 section_heads) {
  extern __shared__ __align__(16) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const Task task(problem, GROUPS, blocks, section_heads);
  wait_for_previous_kernel();
  if (!balances->admit(task.head)) return;
  if (threadIdx.x == 0) shared.head = Head(problem, task.head);
  __syncthreads();

  const Side side = kept_side(task.gives);
  const Span tiles = tiles_met(problem, shared.head, side, task.first_tile * TILE, TILE);
  const SplitPair* kept = pairs + first_pair(problem, task.head, side) + task.first_tile;
  Engine engine{shared, pairs + first_pair(problem, task.head, other(side)),
                early_factor(task.gives), 2 * tiles.begin, 2 * tiles.end};
  if (tiles.begin < tiles.end) {
    copy_async<TILE_BYTES>(shared.kept[FIRST], kept->factors[FIRST].parts);
    copy_async<TILE_BYTES>(shared.kept[SECOND], kept->factors[SECOND].parts);
  }
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES; ++stage) engine.fetch(stage);
  sweep_for(task.gives, engine, problem, arrays, shared.head, kept, task.first_tile, tiles);
}

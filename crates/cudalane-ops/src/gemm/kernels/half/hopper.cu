// GEMM in bf16 or f16 on Hopper's tensor cores, from operands that are aligned for TMA.
//
// Blocks are persistent and warp-specialised, and compute tiles of TILE_ROWS x TILE_COLUMNS.
// 1. Two threads stream k-blocks of A and of B into a ring of STAGES with TMA, as they are stored.
//    Whatever lies outside an operand arrives as zeros.
// 2. Each consumer warpgroup multiplies 64 rows with wgmma, and holds all of their sums.
// 3. Each warp writes its 16 rows, by hopper_output.cuh if it can, and otherwise by output.cuh.
//
// A cluster is one of two things. In a pair, each block loads half of B and multicasts it. In
// split-K, the sharers of a tile each take a run of k, and then each add up and write the rows of
// some of the warps. The grid's rows are split-K through a workspace.

#include "hopper_output.cuh"

constexpr int K_BLOCK = SWIZZLE_ROW;
constexpr int CONSUMER_WARPS = TILE_ROWS / PATCH_ROWS;
// Only a whole warpgroup can give up its registers.
constexpr bool TRADES_REGISTERS = TILE_COLUMNS > 128;
constexpr int THREADS = CONSUMER_WARPS * WARP + (TRADES_REGISTERS ? WARPGROUP : 2 * WARP);
constexpr int PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = 232;
constexpr int CONSUMER_BARRIER = 1;

// An MN-major tile has panels of 64 rows, which a K-major A has for each consumer too.
constexpr int PANEL_BYTES = K_BLOCK * SWIZZLE_ROW_BYTES;
constexpr int A_BYTES = TILE_ROWS * SWIZZLE_ROW_BYTES;
constexpr int B_BYTES = TILE_COLUMNS * SWIZZLE_ROW_BYTES;
constexpr int STAGE_BYTES = A_BYTES + B_BYTES;

struct Shared {
  u8 ring[STAGES][STAGE_BYTES];
  u8 buffers[CONSUMER_WARPS][BUFFERS * PIECE_BYTES];
  Mbarrier full[STAGES], empty[STAGES], addend_arrived[CONSUMER_WARPS];
};
static_assert(sizeof(Shared::ring) >= CONSUMER_WARPS * WARP * sizeof(Sums));

// This block's share of the product.
struct Work {
  u32 first, step;
  u32 pair, place_in_pair, share;
  int first_k, k_blocks;

  __device__ Work(const Problem& problem, const SplitK& split, const Tiling& tiling) {
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(first));
    asm("mov.u32 %0, %%nclusterid.x;" : "=r"(step));
    pair = tiling.pair;
    place_in_pair = pair > 1 ? cluster_rank() : 0;
    share = cluster_rank() - place_in_pair;
    first_k = split.begin();
    k_blocks = ceil_div<u32>(split.length(problem), K_BLOCK);
    if (tiling.sharers > 1) {
      const u32 before = k_blocks * share / tiling.sharers;
      first_k += before * K_BLOCK;
      k_blocks = k_blocks * (share + 1) / tiling.sharers - before;
    }
  }
};

// Streams one operand. A k-block of it takes one copy or more, each of `box` rows. The time that a
// lone thread takes to issue them bounds the small tiles, so the inner loop is kept short.
__device__ __forceinline__ void produce(Shared& shared, bool is_b, const TensorMap& map,
                                        const Problem& problem, const Tiling& tiling,
                                        const Work& work) {
  const bool k_major = (is_b ? problem.b.k_stride : problem.a.k_stride) == 1;
  const bool is_batched = (is_b ? problem.b.batch_stride : problem.a.batch_stride) != 0;
  const bool multicasts = is_b && work.pair > 1;
  const int rows = is_b ? TILE_COLUMNS : TILE_ROWS, box = is_b ? tiling.b_box : tiling.a_box;
  const int first = multicasts ? work.place_in_pair * box : 0, step = multicasts ? 2 * box : box;
  const u32 ring = shared_address(shared.ring) + (is_b ? A_BYTES : 0);
  RingPosition<STAGES> position;
#pragma unroll 1
  for (u32 index = work.first; index < tiling.count; index += work.step) {
    const Corner tile = tiling.corner(problem, index, work.place_in_pair);
    const int batch = is_batched ? tile.batch : 0;
    const auto row_at = [&](int place) {
      return is_b ? b_row(problem, tile, place) : tile.row + place;
    };
    const auto copy = [&](int place, int row, int k) {
      const u32 to = ring + position.stage * STAGE_BYTES + place * SWIZZLE_ROW_BYTES;
      const int at[] = {k_major ? k : row, k_major ? row : k, batch};
      if (multicasts) {
        multicast_tile(to, map, at, shared.full[position.stage], 0b11);
      } else {
        load_tile(to, map, at, shared.full[position.stage]);
      }
    };
    const int first_row = row_at(first), end = work.first_k + work.k_blocks * K_BLOCK;
    if (!(is_b && tiling.b_is_constant)) wait_for_previous_kernel();
#pragma unroll 1
    for (int k = work.first_k; k < end; k += K_BLOCK, position.advance()) {
      shared.empty[position.stage].wait(position.parity ^ 1);
      shared.full[position.stage].arrive_expecting(rows * SWIZZLE_ROW_BYTES);
      if (first < rows) copy(first, first_row, k);
#pragma unroll 1
      for (int place = first + step; place < rows; place += step) copy(place, row_at(place), k);
    }
  }
  // The block stays until the other of its pair has made its last arrival here.
#pragma unroll 1
  for (int stage = 0; stage < STAGES && multicasts; ++stage, position.advance()) {
    shared.empty[position.stage].wait(position.parity ^ 1);
  }
}

template <Major MAJOR>
__device__ __forceinline__ u32 operand_descriptor(u32 address) {
  return MAJOR == K_MAJOR ? tile_descriptor(address) : panels_descriptor(address, PANEL_BYTES);
}

template <Major MAJOR>
__device__ constexpr u32 operand_step(int step) {
  return MAJOR == K_MAJOR ? descriptor_step(step) : transposed_descriptor_step(step);
}

// Sets `sums` to the product of the next tile. A stage is released while the next multiplies.
template <Major A, Major B>
__device__ __forceinline__ void multiply(Sums& sums, Shared& shared, RingPosition<STAGES>& position,
                                         int warp, const Work& work) {
  const u32 ring = shared_address(shared.ring), lane = threadIdx.x % WARP;
  const u32 first_a = operand_descriptor<A>(ring + warp / (WARPGROUP / WARP) * PANEL_BYTES);
  const u32 first_b = operand_descriptor<B>(ring + A_BYTES);
  // A lane tells each block that loads into this ring.
  const auto release = [&](u32 stage) {
    if (lane < work.pair) shared.empty[stage].arrive_in(work.share + lane);
  };
  u32 previous = 0;
  int block = 0;
#pragma unroll 1
  do {
    const u32 a = first_a + position.stage * tile_descriptor(STAGE_BYTES);
    const u32 b = first_b + position.stage * tile_descriptor(STAGE_BYTES);
    shared.full[position.stage].wait(position.parity);
    wgmma_begin(sums);
#pragma unroll
    for (int step = 0; step < K_BLOCK / WGMMA_DEPTH; ++step) {
      wgmma_half<Element, A, B>(sums, a + operand_step<A>(step), b + operand_step<B>(step),
                                step > 0 || block > 0);
    }
    wgmma_commit();
    wgmma_wait<1>(sums);
    if (block > 0) release(previous);
    previous = position.stage;
    position.advance();
  } while (++block < work.k_blocks);
  wgmma_wait<0>(sums);
  release(previous);
}

// Adds up the sharers' sums in a fixed order, through their idle rings. One block `gathers` those
// of each warp.
__device__ __forceinline__ void gather_shares(Sums& sums, Shared& shared, int warp, bool gathers,
                                              u32 own, u32 sharers) {
  constexpr int QUAD_BYTES = WARP * sizeof(float4);
  const u32 place = warp * WARP * sizeof(Sums) + threadIdx.x % WARP * sizeof(float4);
  const u32 staged = shared_address(shared.ring) + place;
  named_barrier_sync(CONSUMER_BARRIER, CONSUMER_WARPS * WARP);
  if (!gathers) {
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) {
      asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(staged + i / 4 * QUAD_BYTES),
                   "f"(sums[i]), "f"(sums[i + 1]), "f"(sums[i + 2]), "f"(sums[i + 3])
                   : "memory");
    }
  }
  cluster_sync();
#pragma unroll 1
  for (u32 other = 0; other < sharers && gathers; ++other) {
    if (other == own) continue;
    const u32 theirs = peer_address(staged, other);
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) {
      float x[4];
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
                   : "r"(theirs + i / 4 * QUAD_BYTES)
                   : "memory");
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] += x[j];
    }
  }
  pin_registers(sums);
  cluster_arrive_relaxed();
}

// Writes a warp's rows a patch at a time, with no run-time index into `sums`.
__device__ __forceinline__ void write_patches(const Sums& sums, const Corner& corner,
                                              const Output& output, const Problem& problem,
                                              Stores stores) {
  constexpr int PATCHES = TILE_COLUMNS / PATCH_COLUMNS;
#pragma unroll 1
  for (int patch = 0; patch < PATCHES >> problem.gated; ++patch) {
    PatchSums x = {}, value = {};
#pragma unroll
    for (int candidate = 0; candidate < PATCHES; ++candidate) {
      if (candidate != patch) continue;
#pragma unroll
      for (int i = 0; i < PATCH_SUMS; ++i) {
        x[i] = sums[candidate * PATCH_SUMS + i];
        if (candidate < PATCHES / 2) value[i] = sums[SUMS / 2 + candidate * PATCH_SUMS + i];
      }
    }
    const int column = corner.column + patch * PATCH_COLUMNS;
    write_patch(x, value, {corner.batch, corner.row, column}, output, problem, stores);
  }
}

__device__ __forceinline__ void consume(Shared& shared, int warp, TileWriter writer,
                                        const Output& output, const Problem& problem,
                                        const Tiling& tiling, const Work& work) {
  const bool writes = warp * tiling.sharers / CONSUMER_WARPS == work.share;
  RingPosition<STAGES> position;
#pragma unroll 1
  for (u32 index = work.first; index < tiling.count; index += work.step) {
    Corner corner = tiling.corner(problem, index, work.place_in_pair);
    corner.row += warp * PATCH_ROWS;
    wait_for_previous_kernel();
    allow_next_kernel();
    if (writes && tiling.stores == TILES) writer.start(corner);
    const int biased = b_row(problem, corner, threadIdx.x % WARP * TILE_COLUMNS / WARP);
    if (output.bias != nullptr && biased < int(problem.b.rows) << problem.gated) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(output.bias + biased));
    }

    Sums sums;
    const bool a_k_major = problem.a.k_stride == 1;
    if (TILE_COLUMNS % SWIZZLE_ROW != 0 || problem.b.k_stride == 1) {
      if (a_k_major) {
        multiply<K_MAJOR, K_MAJOR>(sums, shared, position, warp, work);
      } else {
        multiply<MN_MAJOR, K_MAJOR>(sums, shared, position, warp, work);
      }
    } else if (a_k_major) {
      multiply<K_MAJOR, MN_MAJOR>(sums, shared, position, warp, work);
    } else {
      multiply<MN_MAJOR, MN_MAJOR>(sums, shared, position, warp, work);
    }

    if (tiling.sharers > 1) gather_shares(sums, shared, warp, writes, work.share, tiling.sharers);
    if (writes && tiling.stores == TILES) {
      finish_sums(sums, output.bias, problem, corner);
      writer.write(sums, corner);
    } else if (writes && corner.row < problem.a.rows) {
      write_patches(sums, corner, output, problem, tiling.stores);
    }
  }
  wait_for_tile_stores<0>();
}

// The maps of C and the addend are used only if the stores are TILES.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_half(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
              const __grid_constant__ TensorMap c_tiles, const __grid_constant__ TensorMap addend,
              float* c, const Element* bias, const Element* residual, const Problem problem,
              const SplitK split, const Tiling tiling) {
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 memory[];
  // Through a shuffle, the address stays in a register, and is not worked out again in each loop.
  Shared& shared =
      *static_cast<Shared*>(__cvta_shared_to_generic(warp_uniform(shared_address(memory))));
  const float factor = residual != nullptr ? 1.0f : problem.beta;

  if (threadIdx.x < WARP) {
    if (threadIdx.x < STAGES) {
      shared.full[threadIdx.x].init(2);
      shared.empty[threadIdx.x].init(CONSUMER_WARPS * tiling.pair);
    }
    if (threadIdx.x < CONSUMER_WARPS) shared.addend_arrived[threadIdx.x].init(1);
    publish_mbarriers();
  } else if (threadIdx.x == WARP) {
    a.prefetch();
    b.prefetch();
    if (tiling.stores == TILES) c_tiles.prefetch();
    if (tiling.stores == TILES && factor != 0.0f) addend.prefetch();
  }
  const Work work(problem, split, tiling);
  __syncthreads();
  if (tiling.pair > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }

  const int warp = warp_uniform(threadIdx.x / WARP);
  if (warp >= CONSUMER_WARPS) {
    if constexpr (TRADES_REGISTERS) release_registers<PRODUCER_REGISTERS>();
    if (warp == CONSUMER_WARPS && elect_one()) produce(shared, false, a, problem, tiling, work);
    if (warp == CONSUMER_WARPS + 1 && elect_one()) produce(shared, true, b, problem, tiling, work);
    __syncwarp();
    if (tiling.sharers > 1) {
      cluster_sync();
      cluster_arrive_relaxed();
    }
  } else {
    if constexpr (TRADES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
    const TileWriter writer{c_tiles,
                            addend,
                            shared_address(shared.buffers[warp]),
                            shared.addend_arrived[warp],
                            PIECES >> problem.gated,
                            factor};
    consume(shared, warp, writer, {c + blockIdx.y * split.stride, bias, residual}, problem, tiling,
            work);
  }
  // A sharer stays until the others have read its sums.
  if (tiling.sharers > 1) cluster_wait();
}

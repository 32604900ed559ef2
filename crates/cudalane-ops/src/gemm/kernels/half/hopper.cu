// GEMM in bf16 or f16 on Hopper's tensor cores, from operands that are aligned for TMA.
//
// Blocks are persistent and warp-specialised, and compute tiles of TILE_ROWS x TILE_COLUMNS.
// 1. One thread streams k-blocks of A and B into a ring of STAGES with TMA, as they are stored.
//    Whatever lies outside an operand arrives as zeros.
// 2. Each consumer warpgroup multiplies 64 rows with wgmma, and holds all of their sums.
// 3. Each warp writes its 16 rows: by TMA if there is no epilogue, or as output.cuh says.
//
// A cluster is one of two things. In a pair, each block loads half of B and multicasts it. In
// split-K, the sharers of a tile each take a run of k, stage their sums in their idle rings, and
// then each add up and finish some of the patches. The grid's rows are split-K through a workspace.

#include "output.cuh"
#include "tensor_map.cuh"
#include "wgmma_half.cuh"

constexpr int K_BLOCK = SWIZZLE_ROW;
constexpr int CONSUMERS = TILE_ROWS / WGMMA_ROWS;
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;
constexpr int SUMS = TILE_COLUMNS / 2;
constexpr int PATCHES = ceil_div(SIDE, RUN);
// Only a whole warpgroup can give up its registers.
constexpr bool TRADES_REGISTERS = CONSUMERS > 1;
// Whether a consumer has room to hold a patch's addends during the product.
constexpr bool HOLDS_ADDENDS = SUMS <= 64;
constexpr int THREADS = CONSUMER_WARPS * WARP + (TRADES_REGISTERS ? WARPGROUP : WARP);
constexpr int PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = 232;
constexpr int CONSUMER_BARRIER = 1;

// An MN-major tile has panels of 64 rows, which a K-major A has for each consumer too.
constexpr int PANEL_BYTES = K_BLOCK * SWIZZLE_ROW_BYTES;
constexpr int A_BYTES = TILE_ROWS * SWIZZLE_ROW_BYTES;
constexpr int STAGE_BYTES = A_BYTES + TILE_COLUMNS * SWIZZLE_ROW_BYTES;
// The columns in one TMA store.
constexpr int STORE_COLUMNS = TILE_COLUMNS % SWIZZLE_ROW == 0 ? SWIZZLE_ROW : SWIZZLE_ROW / 2;

struct Shared {
  u8 ring[STAGES][STAGE_BYTES];
  u8 staging[CONSUMER_WARPS][STAGING];
  Mbarrier full[STAGES], empty[STAGES];
};
constexpr int SHARED_BYTES = sizeof(Shared);
static_assert(sizeof(Shared::ring) >= CONSUMER_WARPS * PATCHES * PATCH_BYTES);

// This block's share of the product.
struct Work {
  u32 first, step;
  u32 pair, place_in_pair, share;
  int first_k, k_blocks;

  __device__ Work(const Problem& problem, const SplitK& split, const Tiling& tiling) {
    const u32 cluster = tiling.pair * tiling.sharers, rank = blockIdx.x % cluster;
    first = blockIdx.x / cluster;
    step = gridDim.x / cluster;
    pair = tiling.pair;
    place_in_pair = pair > 1 ? rank : 0;
    share = rank - place_in_pair;
    const u32 all = ceil_div<u32>(split.length(problem), K_BLOCK);
    const u32 before = all * share / tiling.sharers;
    first_k = int(split.begin()) + before * K_BLOCK;
    k_blocks = all * (share + 1) / tiling.sharers - before;
  }
};

struct Producer {
  const TensorMap &a, &b;
  const Problem& problem;
  const Tiling& tiling;
  const Work& work;
  Shared& shared;

  __device__ __forceinline__ void load_a(u32 stage, const Corner& tile, int k) const {
    const u32 to = shared_address(shared.ring[stage]);
    const int batch = problem.a.batch_stride == 0 ? 0 : tile.batch;
    if (problem.a.k_stride == 1) return load_tile(to, a, {k, tile.row, batch}, shared.full[stage]);
#pragma unroll
    for (int panel = 0; panel < CONSUMERS; ++panel) {
      const int row = tile.row + panel * SWIZZLE_ROW;
      load_tile(to + panel * PANEL_BYTES, a, {row, k, batch}, shared.full[stage]);
    }
  }

  // Announces the whole stage, and loads B a side or a panel at a time.
  __device__ __forceinline__ void load_b(u32 stage, const Corner& tile, int k) const {
    const bool k_major = problem.b.k_stride == 1;
    const int rows = k_major ? SIDE : SWIZZLE_ROW, step = tiling.pair * rows;
    const int batch = problem.b.batch_stride == 0 ? 0 : tile.batch;
    shared.full[stage].arrive_expecting(STAGE_BYTES);
#pragma unroll 1
    for (int place = work.place_in_pair * rows; place < TILE_COLUMNS; place += step) {
      const u32 to = shared_address(shared.ring[stage]) + A_BYTES + place * SWIZZLE_ROW_BYTES;
      const int row = b_row(problem, tile, place);
      const int at[] = {k_major ? k : row, k_major ? row : k, batch};
      if (tiling.pair > 1) {
        multicast_tile(to, b, at, shared.full[stage], 0b11);
      } else {
        load_tile(to, b, at, shared.full[stage]);
      }
    }
  }

  __device__ __forceinline__ void run() const {
    RingPosition<STAGES> position;
    Corner tile = tiling.corner(problem, work.first, work.place_in_pair);
    int early = tiling.b_is_constant ? min(work.k_blocks, STAGES) : 0;
#pragma unroll 1
    for (int block = 0; block < early; ++block) load_b(block, tile, work.first_k + block * K_BLOCK);
    wait_for_previous_kernel();
    for (u32 index = work.first;; early = 0) {
#pragma unroll 1
      for (int block = 0; block < work.k_blocks; ++block, position.advance()) {
        const int k = work.first_k + block * K_BLOCK;
        if (block >= early) {
          shared.empty[position.stage].wait(position.parity ^ 1);
          load_b(position.stage, tile, k);
        }
        load_a(position.stage, tile, k);
      }
      if ((index += work.step) >= tiling.count) break;
      tile = tiling.corner(problem, index, work.place_in_pair);
    }
    // The block stays until the other of its pair has made its last arrival here.
#pragma unroll 1
    for (int stage = 0; stage < STAGES && tiling.pair > 1; ++stage, position.advance()) {
      shared.empty[position.stage].wait(position.parity ^ 1);
    }
  }
};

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
__device__ __forceinline__ void multiply(float (&sums)[SUMS], Shared& shared,
                                         RingPosition<STAGES>& position, int warp,
                                         const Work& work) {
  const u32 ring = shared_address(shared.ring), lane = threadIdx.x % WARP;
  const u32 first_a = operand_descriptor<A>(ring + warp / (WARPGROUP / WARP) * PANEL_BYTES);
  const u32 first_b = operand_descriptor<B>(ring + A_BYTES);
  // A lane tells each block that loads into this ring.
  const auto release = [&](u32 stage) {
    if (lane < work.pair) shared.empty[stage].arrive_in(work.share + lane);
  };
  u32 previous = 0;
#pragma unroll 1
  for (int block = 0; block < work.k_blocks; ++block, position.advance()) {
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
  }
  wgmma_wait<0>(sums);
  release(previous);
}

// Rounds a warp's rows into its `staging`, a piece at a time, from where TMA writes them.
__device__ __forceinline__ void write_tiles(const float (&sums)[SUMS], u32 staging,
                                            const TensorMap& c, const Corner& corner, float alpha) {
  constexpr int ROW_BYTES = STORE_COLUMNS * sizeof(Element), BYTES = PATCH_ROWS * ROW_BYTES;
  constexpr int BUFFERS = STAGING / BYTES;
  const u32 lane = threadIdx.x % WARP;
  const u32 unswizzled = lane % PATCH_ROWS * ROW_BYTES + lane / PATCH_ROWS * 16;
  const u32 own = unswizzled ^ unswizzled / 128 % (ROW_BYTES / 16) * 16;
#pragma unroll
  for (int piece = 0; piece < TILE_COLUMNS / STORE_COLUMNS; ++piece) {
    const u32 buffer = staging + piece % BUFFERS * BYTES;
    if (lane == 0 && piece == 0) wait_for_tile_stores<0>();
    if (lane == 0 && piece >= BUFFERS) wait_for_tile_stores<BUFFERS - 1>();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < STORE_COLUMNS; column += 16) {
      const float* const from = sums + (piece * STORE_COLUMNS + column) / 2;
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[i] = narrow_pair<Element>(alpha * from[2 * i], alpha * from[2 * i + 1]);
      }
      store_matrices(buffer + (own ^ column * sizeof(Element)), words);
    }
    publish_to_tma();
    __syncwarp();
    if (lane == 0) {
      store_tile(buffer, c, {corner.column + piece * STORE_COLUMNS, corner.row, corner.batch});
      commit_tile_stores();
    }
  }
}

// Stages one patch, with no run-time index into `sums`.
__device__ __forceinline__ void stage_patch(const float (&sums)[SUMS], int patch, u32 staged) {
#pragma unroll
  for (int candidate = 0; candidate < PATCHES; ++candidate) {
    if (candidate != patch) continue;
#pragma unroll
    for (int i = 0; i < 2 * RUN; i += MMA_N) {
      const int side = i / RUN, column = candidate * RUN + i % RUN;
      if (column < SIDE) stage_sums(staged, side, i % RUN, sums + (side * SIDE + column) / 2);
    }
  }
}

// Adds this lane's sums of a run as the other sharers have staged it, in a fixed order.
__device__ __forceinline__ void add_shares(float (&x)[LANE_VALUES], u32 staged, int side, u32 own,
                                           u32 sharers) {
#pragma unroll 1
  for (u32 other = 1; other < sharers; ++other) {
    const u32 theirs = peer_address(staged, own + other - (own + other < sharers ? 0 : sharers));
    float y[LANE_VALUES];
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i += 4) {
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(y[i]), "=f"(y[i + 1]), "=f"(y[i + 2]), "=f"(y[i + 3])
                   : "r"(theirs + lane_quad(side, i / 4))
                   : "memory");
    }
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i) x[i] += y[i];
  }
}

__device__ __forceinline__ void consume(Shared& shared, int warp, const TensorMap& c,
                                        const Output& output, const Problem& problem,
                                        const Tiling& tiling, const Work& work) {
  const u32 staging = shared_address(shared.staging[warp]), sharers = tiling.sharers;
  const u32 shares = shared_address(shared.ring) + warp * PATCHES * PATCH_BYTES;
  // The sharers take the patches of all warps in turn.
  const int first_patch = (work.share + (sharers - 1) * warp * PATCHES) % sharers;
  const int row = warp * PATCH_ROWS;
  RingPosition<STAGES> position;
#pragma unroll 1
  for (u32 index = work.first; index < tiling.count; index += work.step) {
    const Corner tile = tiling.corner(problem, index, work.place_in_pair);
    if (index == work.first) {
      wait_for_previous_kernel();
      allow_next_kernel();
    }
    Addends addends[2];
    const auto request = [&](const Patch& patch) {
      if (!HOLDS_ADDENDS || tiling.stores != VECTORS) return;
#pragma unroll
      for (int side = 0; side < 2; ++side)
        addends[side] = Addends::request(output, problem, patch, side);
    };
    if (first_patch < PATCHES) request({problem, tile, row, first_patch});
    if (PATCHES > 1 && tiling.stores != TILES) Addends::prefetch(output, problem, tile, row);

    float sums[SUMS];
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

    if (tiling.stores == TILES) {
      write_tiles(sums, staging, c, {tile.batch, tile.row + row, tile.column}, problem.alpha);
      continue;
    }
    if (sharers > 1) {
      named_barrier_sync(CONSUMER_BARRIER, CONSUMER_WARPS * WARP);
#pragma unroll
      for (int i = 0; i < PATCHES; ++i) stage_patch(sums, i, shares + i * PATCH_BYTES);
      cluster_sync();
    }
    if (tile.row + row >= problem.a.rows) continue;
#pragma unroll 1
    for (int i = first_patch; i < PATCHES; i += sharers) {
      const Patch patch(problem, tile, row, i);
      if (i != first_patch) request(patch);
      const u32 staged = sharers > 1 ? shares + i * PATCH_BYTES : staging;
      if (sharers == 1) stage_patch(sums, i, staged);
      __syncwarp();
      if (tiling.stores == SINGLES) {
        write_singles(output, problem, patch, staged);
      } else {
        const auto read = [&](float (&x)[LANE_VALUES], int side) {
          read_run(x, staged, side);
          add_shares(x, staged, side, work.share, sharers);
        };
        write_vectors(output, problem, patch, read, [&](int side) {
          if (!HOLDS_ADDENDS) return Addends::request(output, problem, patch, side);
          const Addends first = addends[0], second = addends[1];
          return side == 0 ? first : second;
        });
      }
      __syncwarp();
    }
  }
  wait_for_tile_stores<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_half(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
              const __grid_constant__ TensorMap c_tiles, float* c, const Element* bias,
              const Element* residual, const Problem problem, const SplitK split,
              const Tiling tiling) {
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(CONSUMER_WARPS * tiling.pair);
    publish_mbarriers();
  } else if (threadIdx.x == WARP) {
    a.prefetch();
    b.prefetch();
    if (tiling.stores == TILES) c_tiles.prefetch();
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
    if (warp == CONSUMER_WARPS && elect_one()) Producer{a, b, problem, tiling, work, shared}.run();
    __syncwarp();
    if (tiling.sharers > 1) cluster_sync();
  } else {
    if constexpr (TRADES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
    consume(shared, warp, c_tiles, {c + blockIdx.y * split.stride, bias, residual}, problem, tiling,
            work);
  }
  // A sharer stays until the others have read its sums.
  if (tiling.sharers > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

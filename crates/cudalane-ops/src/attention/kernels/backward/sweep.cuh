// What four warps do with one kept tile on the tensor cores, whichever instructions they use.
//
// For each streamed tile they multiply both factors, make P and dS in registers, scale each row of
// those to f16's range, and multiply them by the streamed factors. The tensor cores truncate as
// they add, so small products go first and each tile's result is added in ordinary registers.
//
// An `Engine` has the instructions and the ring of streamed tiles:
//
//   Streamed acquire()               waits for the next tile
//   release(tile)                    in the order of acquire()
//   multiply(sums, factor, tile)     starts sums = the kept factor · tileᵀ
//   finish(sums)                     waits for that
//   combine(sums, weights, address)  sums = weights · one subtile
#pragma once

#include "split.cuh"

constexpr u32 GROUP_THREADS = 4 * WARP;
// A thread's share of a 64 x 64 product, and the steps of 16 in a tile or a subtile.
constexpr int SUMS = TILE * TILE / GROUP_THREADS;
constexpr int STEPS = TILE / 16;

// Sum `i` of a thread is in the row_of(i)-th of its two rows.
__device__ constexpr int row_of(int i) { return i / 2 % 2; }

__device__ __forceinline__ u32 own_row(int r) {
  return threadIdx.x % GROUP_THREADS / WARP * 16 + threadIdx.x % WARP / 4 + r * 8;
}

__device__ __forceinline__ u32 column_of(int i) { return threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2; }

// The f16 products that make one of the element type, smallest first.
enum Product { LOW_HIGH, HIGH_LOW, HIGH_HIGH, PRODUCTS };
constexpr int FIRST_PRODUCT = PARTS == 2 ? LOW_HIGH : HIGH_HIGH;

// The gradients that one sweep makes. Wide rows leave registers for only one.
enum Gives : u32 { D_Q, D_K, D_V, D_K_AND_D_V };
constexpr bool FUSES = SUBTILES == 1;

__device__ constexpr Side kept_side(Gives gives) { return gives == D_Q ? QUERIES : KEYS; }

// The streamed factor that a sweep is done with first, and that therefore comes first.
__device__ constexpr Factor early_factor(Gives gives) { return gives == D_V ? FIRST : SECOND; }

struct Streamed {
  u32 address;  // In shared memory.
  u32 stage;
  const Statistics* statistics;
};

// P or dS, as the left operand of a product.
struct Weights {
  u32 parts[2][STEPS][4];
  float undo[2];

  __device__ __forceinline__ explicit Weights(const float (&x)[SUMS]) {
    float largest[2] = {}, apply[2];
#pragma unroll
    for (int i = 0; i < SUMS; ++i) largest[row_of(i)] = fmaxf(largest[row_of(i)], fabsf(x[i]));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Scale scale = scale_for(lanes_max(__float_as_uint(largest[r]), 4));
      apply[r] = scale.apply, undo[r] = scale.undo;
    }
#pragma unroll
    for (int i = 0; i < SUMS; i += 2) {
      split_f16(x[i] * apply[row_of(i)], x[i + 1] * apply[row_of(i)], parts[0][i / 8][i / 2 % 4],
                parts[1][i / 8][i / 2 % 4]);
    }
  }
};

// A thread's share of one gradient.
struct Gradient {
  float sums[SUBTILES][SUMS] = {};

  template <typename Engine>
  __device__ __forceinline__ void add(const float (&x)[SUMS], const Streamed& tile) {
    Weights weights(x);
#pragma unroll
    for (int subtile = 0; subtile < SUBTILES; ++subtile) {
      float part[SUMS];
      Engine::combine(part, weights, tile.address + subtile * SUBTILE_BYTES);
#pragma unroll
      for (int i = 0; i < SUMS; ++i) {
        sums[subtile][i] = fmaf(part[i], weights.undo[row_of(i)], sums[subtile][i]);
        asm volatile("" : "+f"(sums[subtile][i]));
      }
    }
  }

  __device__ __forceinline__ void store(const Problem& problem, const Arrays& arrays,
                                        const Head& head, Side side, Factor factor,
                                        u32 first) const {
    const float scale = factor == FIRST ? problem.scale : 1.0f;
    const u32 channels = channels_of(problem, factor);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      T* row = arrays.gradient(problem, head, side, factor, first + own_row(r));
      if (!row) continue;
      struct alignas(2 * sizeof(T)) Pair {
        T first, second;
      };
      const bool has_pairs = channels % 2 == 0 && is_aligned(row, sizeof(Pair));
#pragma unroll
      for (int i = 2 * r; i < SUBTILES * SUMS; i += 4) {
        const float* two = &sums[i / SUMS][i % SUMS];
        const Pair pair = {narrow<T>(scale * two[0]), narrow<T>(scale * two[1])};
        const u32 channel = column_of(i);
        if (has_pairs && channel < channels) *reinterpret_cast<Pair*>(row + channel) = pair;
        if (!has_pairs && channel < channels) row[channel] = pair.first;
        if (!has_pairs && channel + 1 < channels) row[channel + 1] = pair.second;
      }
    }
  }
};

// One block's work. Heads go in sections that fit the L2 cache. Within one, the tiles that take
// longest under a causal mask go first.
struct Task {
  Gives gives;
  u32 head;
  u32 first_tile;

  // `blocks` are those of one head for dK, for dV and for dQ.
  __device__ __forceinline__ Task(const Problem& problem, u32 groups, uint3 blocks,
                                  u32 section_heads) {
    const u32 per_head = blocks.x + blocks.y + blocks.z;
    const u32 first_head = blockIdx.x / (section_heads * per_head) * section_heads;
    const u32 heads = min(section_heads, static_cast<u32>(problem.heads) - first_head);
    const u32 within = blockIdx.x - first_head * per_head, block = within / heads;
    head = first_head + within % heads;
    if (block < blocks.x) {
      gives = FUSES ? D_K_AND_D_V : D_K, first_tile = block * groups;
    } else if (block < blocks.x + blocks.y) {
      gives = D_V, first_tile = (block - blocks.x) * groups;
    } else {
      gives = D_Q, first_tile = (per_head - 1 - block) * groups;
    }
  }
};

// Makes the gradients of the kept `tile`, which is `pair` unless it is past the end. The engine
// brings `block_tiles`, which are those that any of the block's kept tiles meets.
template <Gives GIVES, typename Engine>
__device__ __forceinline__ void sweep(Engine& engine, const Problem& problem, const Arrays& arrays,
                                      const Head& head, const SplitPair* pair, u32 tile,
                                      Span block_tiles) {
  constexpr Side SIDE = kept_side(GIVES);
  constexpr bool HAS_SLOPES = GIVES != D_V, HAS_WEIGHTS = GIVES == D_V || GIVES == D_K_AND_D_V;
  const u32 kept = tile * TILE;
  Span tiles = tiles_met(problem, head, SIDE, kept, TILE);
  float scale[2][2] = {}, shift[2][2] = {};
  if (tiles.begin < tiles.end) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Statistics& statistics = pair->factors[i / 2].statistics;
      scale[i / 2][i % 2] = statistics.scale[own_row(i % 2)] * (i < 2 ? problem.scale : 1.0f);
      shift[i / 2][i % 2] = statistics.shift[own_row(i % 2)];
    }
  } else {
    tiles = {block_tiles.end, block_tiles.end};
  }
  const auto pass_over = [&](u32 count) {
#pragma unroll 1
    for (u32 left = 2 * count; left > 0; --left) engine.release(engine.acquire());
  };
  pass_over(tiles.begin - block_tiles.begin);

  Gradient of_first, of_second;
#pragma unroll 1
  for (u32 streamed = tiles.begin * TILE; streamed < tiles.end * TILE; streamed += TILE) {
    float scores[SUMS], slopes[SUMS] = {};
    const Streamed early = engine.acquire();
    engine.multiply(HAS_SLOPES ? slopes : scores, early_factor(GIVES), early);
    const Streamed late = engine.acquire();
    if (HAS_SLOPES) engine.multiply(scores, FIRST, late);
    const Streamed &first = HAS_SLOPES ? late : early, &second = HAS_SLOPES ? early : late;
    const auto shift_of = [&](Factor factor, const Streamed& tile, int i) {
      return SIDE == QUERIES ? shift[factor][row_of(i)] : tile.statistics->shift[column_of(i)];
    };
    const u32 first_row = SIDE == QUERIES ? kept : streamed;
    const u32 first_key = SIDE == QUERIES ? streamed : kept;
    const bool is_adjusted = !head.unmasked(problem, first_row, TILE).covers(first_key, TILE);
    engine.finish(scores);
    if (HAS_SLOPES) engine.finish(slopes);

#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      scores[i] *= scale[FIRST][row_of(i)] * first.statistics->scale[column_of(i)];
      if (!HAS_SLOPES) continue;
      const float undo = scale[SECOND][row_of(i)] * second.statistics->scale[column_of(i)];
      slopes[i] = fmaf(slopes[i], undo, -shift_of(SECOND, second, i));
    }
    if (!HAS_WEIGHTS) engine.release(early);
    u32 hidden = 0;
    if (is_adjusted) {
      const auto down = [&](int r) { return kept + own_row(r); };
      const auto across = [&](int c) { return streamed + column_of(c / 2 * 4 + c % 2); };
      if constexpr (SIDE == QUERIES) {
        const auto at = [](int r, int c) { return c / 2 * 4 + 2 * r + c % 2; };
        hidden = adjust<2, SUMS / 2>(problem, head, scores, slopes, down, across, at);
      } else {
        const auto at = [](int c, int r) { return c / 2 * 4 + 2 * r + c % 2; };
        hidden = adjust<SUMS / 2, 2>(problem, head, scores, slopes, across, down, at);
      }
    }
    // Each takes on the scale of the streamed row that it will multiply.
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      const float weight = weight_of(scores[i], shift_of(FIRST, first, i));
      if (HAS_SLOPES) slopes[i] *= weight * first.statistics->scale[column_of(i)];
      if (HAS_WEIGHTS) scores[i] = weight * second.statistics->scale[column_of(i)];
    }
    if (is_adjusted) {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) {
        if (hidden >> i & 1) scores[i] = slopes[i] = 0.0f;
      }
    }
    if (!HAS_SLOPES) engine.release(early);
    if (HAS_WEIGHTS) of_second.add<Engine>(scores, second);
    if (HAS_SLOPES && HAS_WEIGHTS) engine.release(early);
    if (HAS_SLOPES) of_first.add<Engine>(slopes, first);
    engine.release(late);
  }

  if (HAS_SLOPES) of_first.store(problem, arrays, head, SIDE, FIRST, kept);
  if (HAS_WEIGHTS) of_second.store(problem, arrays, head, SIDE, SECOND, kept);
  pass_over(block_tiles.end - tiles.end);
}

template <typename Engine, typename... Rest>
__device__ __forceinline__ void sweep_for(Gives gives, Engine& engine, const Rest&... rest) {
  if (gives == D_Q) {
    sweep<D_Q>(engine, rest...);
  } else if constexpr (FUSES) {
    sweep<D_K_AND_D_V>(engine, rest...);
  } else if (gives == D_K) {
    sweep<D_K>(engine, rest...);
  } else {
    sweep<D_V>(engine, rest...);
  }
}

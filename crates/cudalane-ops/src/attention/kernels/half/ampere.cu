// 16-bit attention on mma.sync for many rows, in the manner of FlashAttention-2.
//
// A block takes BLOCK_ROWS rows of one head, and one split of the keys. cp.async brings each tile
// of K and V while the one before is in use. Each warp has 16 rows, whose
// scores, weights and sums stay in its registers.
//
// The build defines ELEMENT, CHANNELS, TILE_KEYS and RESIDENT_BLOCKS.

#include "cp_async.cuh"
#include "mma_half.cuh"
#include "row_tile.cuh"

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int BLOCK_ROWS = WARPS * TILE_ROWS;
// Shared memory holds panels: 128 bytes of each row, whose vectors are permuted by the row's
// number.
constexpr int ROW_BYTES = 128;
constexpr int ROW_VECTORS = PANEL / VECTOR;
// A warp copies this many rows at once.
constexpr int COPIED_ROWS = WARP / ROW_VECTORS;
// Each warp copies one run of a tile's keys.
constexpr int RUN_KEYS = TILE_KEYS / WARPS;

struct Shared {
  u8 q[PANELS][BLOCK_ROWS][ROW_BYTES];
  struct {
    u8 k[PANELS][TILE_KEYS][ROW_BYTES];
    u8 v[PANELS][TILE_KEYS][ROW_BYTES];
  } stages[2];
};

// The place of the `vector`-th 16 bytes of a row, in panels of ROWS rows.
template <int ROWS>
__device__ __forceinline__ u32 place(u32 row, u32 vector) {
  return (vector / ROW_VECTORS * ROWS + row) * ROW_BYTES + (vector % ROW_VECTORS ^ row % 8) * 16;
}

// Starts this thread's part of the copy of a row. Zeros follow its `channels`, and nothing past
// those is read.
template <int ROWS>
__device__ __forceinline__ void copy_row(u32 panels, u32 row, const ELEMENT* source, u32 channels) {
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    const u32 vector = panel * ROW_VECTORS + threadIdx.x % ROW_VECTORS;
    copy_vector_async(panels + place<ROWS>(row, vector), source + vector * VECTOR,
                      vector * VECTOR < channels ? 16 : 0);
  }
}

// Copies one tile of K and V after another, with zeros outside `keys`.
struct TileLoader {
  const Problem& problem;
  const Arrays& arrays;
  const Head& head;
  Span keys;
  // That of this warp's next run. It is read a tile ahead.
  u32 page;

  // The first of a tile's rows that this thread copies.
  static __device__ __forceinline__ u32 first_row() {
    return threadIdx.x / WARP * RUN_KEYS + threadIdx.x % WARP / ROW_VECTORS;
  }

  __device__ __forceinline__ void look_up(u32 first_key) {
    if (problem.block_table) page = problem.page(head.batch, first_key + first_row());
  }

  // `first_key` is a multiple of RUN_KEYS.
  __device__ __forceinline__ void load(u32 first_key, u32 stage) {
    const u32 key = first_key + first_row();
    const auto copy = [&](int i, const ELEMENT* k, const ELEMENT* v) {
      const bool is_used = keys.covers(key + i, 1);
      copy_row<TILE_KEYS>(stage, first_row() + i, k, is_used ? problem.dimension : 0);
      copy_row<TILE_KEYS>(stage + PANELS * TILE_KEYS * ROW_BYTES, first_row() + i, v,
                          is_used ? problem.value_dimension : 0);
    };
    if (problem.block_table && problem.page_size.value % RUN_KEYS != 0) {
#pragma unroll 1
      for (int i = 0; i < RUN_KEYS; i += COPIED_ROWS) {
        copy(i, arrays.k + head.paged_key(problem, problem.k, key + i),
             arrays.v + head.paged_key(problem, problem.v, key + i));
      }
      return;
    }
    const auto offset = [&](const Strides& strides) {
      return problem.block_table ? head.index * strides.head + problem.paged_key(strides, page, key)
                                 : head.first_key(strides) + key * strides.position;
    };
    const ELEMENT *k = arrays.k + offset(problem.k), *v = arrays.v + offset(problem.v);
    look_up(first_key + TILE_KEYS);
#pragma unroll
    for (int i = 0; i < RUN_KEYS; i += COPIED_ROWS) {
      copy(i, k, v);
      k += COPIED_ROWS * problem.k.position, v += COPIED_ROWS * problem.v.position;
    }
  }
};

// The four sums of the `tile`-th eight columns.
__device__ __forceinline__ float (&columns(float* sums, int tile))[4] {
  return *reinterpret_cast<float (*)[4]>(sums + 4 * tile);
}

// scores = Q · Kᵀ, for the warp's rows.
__device__ __forceinline__ void find_scores(float (&scores)[TILE_KEYS / 2], u32 q, u32 k) {
  const u32 lane = threadIdx.x % WARP, row = threadIdx.x / WARP * TILE_ROWS + lane % 16;
#pragma unroll
  for (int step = 0; step < CHANNELS / DEPTH; ++step) {
    u32 a[4];
    load_matrices(a, q + place<BLOCK_ROWS>(row, 2 * step + lane / 16));
#pragma unroll
    for (int pair = 0; pair < TILE_KEYS / 16; ++pair) {
      u32 b[4];
      const u32 key = pair * 16 + lane / 16 * 8 + lane % 8;
      load_matrices(b, k + place<TILE_KEYS>(key, 2 * step + lane / 8 % 2));
      mma_half<ELEMENT>(columns(scores, 2 * pair), a, b[0], b[1]);
      mma_half<ELEMENT>(columns(scores, 2 * pair + 1), a, b[2], b[3]);
    }
  }
}

// sums += weights · V.
__device__ __forceinline__ void add_values(float (&sums)[CHANNELS / 2],
                                           const u32 (&weights)[TILE_KEYS / DEPTH][4], u32 v) {
  const u32 lane = threadIdx.x % WARP;
#pragma unroll
  for (int step = 0; step < TILE_KEYS / DEPTH; ++step) {
#pragma unroll
    for (int pair = 0; pair < CHANNELS / 16; ++pair) {
      u32 b[4];
      const u32 key = step * DEPTH + lane % 16;
      load_matrices_transposed(b, v + place<TILE_KEYS>(key, 2 * pair + lane / 16));
      mma_half<ELEMENT>(columns(sums, 2 * pair), weights[step], b[0], b[1]);
      mma_half<ELEMENT>(columns(sums, 2 * pair + 1), weights[step], b[2], b[3]);
    }
  }
}

// Calls body(half, at) for both of a lane's rows. They take turns in the same registers, so that a
// long body is compiled once.
template <int COUNT, typename Body>
__device__ __forceinline__ void for_both_rows(float (&values)[COUNT], Body body) {
  const RowOf upper = {values, 0}, lower = {values, 1};
#pragma unroll 1
  for (u32 half = 0; half < 2; ++half) {
    body(half, upper);
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      const float value = upper(i);
      upper(i) = lower(i), lower(i) = value;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attention_half_ampere(const Problem problem, const ELEMENT* q, const ELEMENT* k,
                          const ELEMENT* v, void* out, Partial* partials, const SplitK split,
                          const u32 section_heads) {
  extern __shared__ __align__(ROW_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Arrays arrays = {q, k, v, out, partials, split};
  allow_next_kernel();
  const u32 head_blocks = ceil_div<u32>(problem.rows, BLOCK_ROWS);
  const Placement placement(blockIdx.x, problem.heads, section_heads, head_blocks);
  const u32 block_row = (head_blocks - 1 - placement.rank) * BLOCK_ROWS;
  wait_for_previous_kernel();
  const Head head(problem, placement.head);
  if (block_row >= head.rows(problem)) return;

  const Span keys = split.keys(problem, head, block_row, BLOCK_ROWS);
  TileLoader loader = {problem, arrays, head, keys};
  const u32 start = keys.begin / RUN_KEYS * RUN_KEYS;
  const u32 warp_row = block_row + warp_uniform(threadIdx.x / WARP) * TILE_ROWS;
  if (keys.begin < keys.end) {
    loader.look_up(start);
#pragma unroll
    for (int i = 0; i < TILE_ROWS; i += COPIED_ROWS) {
      const u32 row = warp_row + i + threadIdx.x % WARP / ROW_VECTORS;
      copy_row<BLOCK_ROWS>(shared_address(shared.q), row - block_row,
                           q + head.row(problem, problem.q, row), problem.dimension);
    }
  }

  const u32 lane_row = warp_row + threadIdx.x % WARP / ROW_LANES;
  const bool has_rows = warp_row < head.rows(problem);
  const Span seen = head.visible_to_any(problem, warp_row, TILE_ROWS);
  Span unmasked = head.unmasked(problem, warp_row, TILE_ROWS);
  unmasked = {max(unmasked.begin, keys.begin), min(unmasked.end, keys.end)};
  const float factor = score_factor(problem);
  float sums[CHANNELS / 2] = {};
  Weights weights[2];

  // Each pass loads the tile at `next`, and works on the one before it.
  for (u32 next = start, stage = 0; keys.begin < keys.end && next < keys.end + TILE_KEYS;
       next += TILE_KEYS, stage ^= 1) {
    if (next != start) {
      wait_for_async_copies();
      __syncthreads();
    }
    if (next < keys.end) loader.load(next, shared_address(&shared.stages[stage]));
    const u32 first_key = next - TILE_KEYS;
    if (next == start || !has_rows || first_key >= seen.end || next <= seen.begin) continue;

    float scores[TILE_KEYS / 2] = {};
    find_scores(scores, shared_address(shared.q), shared_address(shared.stages[stage ^ 1].k));
    if (!unmasked.covers(first_key, TILE_KEYS)) {
      for_both_rows(scores, [&](u32 half, RowOf at) {
        const u32 row = lane_row + 8 * half;
        apply_masks<TILE_KEYS / 4>(problem, head, row, visible_among(problem, head, row, keys),
                                   first_key + lane_column(), Column{}, at);
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rescale_row({sums, half},
                  weigh<TILE_KEYS / 4, false>(weights[half], factor, RowOf{scores, half}));
    }
    u32 operands[TILE_KEYS / DEPTH][4];
    to_operands(scores, operands);
    add_values(sums, operands, shared_address(shared.stages[stage ^ 1].v));
  }

  if (!has_rows) return;
  u32 unsound = 0;
  for_both_rows(sums, [&](u32 half, RowOf at) {
    const u32 row = lane_row + 8 * half < head.rows(problem) ? lane_row + 8 * half : NO_ROW;
    unsound |= store_rows(problem, arrays, head, row, keys, at, weights[0], factor) << 8 * half;
    weights[0] = weights[1];
  });
  redo_rows(problem, arrays, head, unsound, warp_row, 1, keys);
}

// How product.cu adds up its partial sums, and writes C.
//
// A pair is the sums of rows g and g + 8 of a tile of B. They are two columns of C, or in a gated
// product one column's gate and value. A part has a row for each row of A: the block's PAIRS, then
// the sum of squares. Each warp makes a part. In split-K, each block adds those up, and sends row i
// to block i % splits of its cluster, which then has a part from each block.
#pragma once

#include "epilogue.cuh"
#include "mma.cuh"

struct Options {
  // The k-blocks in each warp's ring: STAGES, or fewer if that is all of them.
  u32 slots;
  // The cluster has 2 to this power blocks.
  u32 split_shift;
  u32 b_is_constant;
  float epsilon;
};

constexpr int THREADS = WARPS * WARP;
constexpr int PAIRS = TILES * 8;
// With this padding, the warps write their parts without bank conflicts.
constexpr int PART_ROW = PAIRS + 2;
constexpr int INBOX_BYTES = GROUPS * MMA_N * PART_ROW * sizeof(float2);
// The pairs that a thread finishes at once.
constexpr int BATCH = GROUPS * MMA_N * PAIRS > THREADS ? 2 : 1;

// The block's columns of C.
struct Columns {
  int per_tile, inside, split;
  i64 first;

  __device__ Columns(const Problem& problem, const Options& options) {
    per_tile = problem.gated ? MMA_M / 2 : MMA_M;
    first = i64(blockIdx.x >> options.split_shift) * TILES * per_tile;
    inside = min(problem.b.rows - first, i64(TILES * per_tile));
    split = blockIdx.x & ((1 << options.split_shift) - 1);
  }
};

// Only a GPU that has clusters is given split-K. A block's shared memory exists once it has
// started.
__device__ __forceinline__ void announce_start() {
  asm volatile(FROM_SM90 "barrier.cluster.arrive.relaxed;");
}

__device__ __forceinline__ void wait_for_cluster() {
  asm volatile(FROM_SM90 "barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void send(float2* local, u32 block, float2 value) {
  u32 address = shared_address(local);
  asm volatile(FROM_SM90 "mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  asm volatile(FROM_SM90 "st.shared::cluster.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(value.x),
               "f"(value.y)
               : "memory");
}

struct Parts {
  const float2* first;
  int stride;

  // The sum of one entry over `count` parts, of which there are at most MOST.
  template <int MOST>
  __device__ __forceinline__ float2 sum(int entry, int count = MOST) const {
    float2 total = first[entry];
#pragma unroll
    for (int part = 1; part < MOST; ++part) {
      const float2 next = part < count ? first[part * stride + entry] : float2{};
      total = {total.x + next.x, total.y + next.y};
    }
    return total;
  }
};

// Out of line, to keep the kernel within the instruction cache.
__device__ __noinline__ float2 activate_both(Activation activation, float2 x) {
  if (activation == SILU) return {silu(x.x), silu(x.y)};
  return {activate(activation, x.x), activate(activation, x.y)};
}

// Finishes this block's items. Item i is pair i % PAIRS of row i / PAIRS of those that it owns.
struct Writer {
  // What the epilogue reads for a pair, as it is stored, so that nothing waits for it yet.
  struct Addends {
    Element bias[2], residual[2];
    u32 old[2];
  };
  struct Place {
    i64 column, offset;
    bool inside[2];
  };

  const Output output;
  const Problem& problem;
  const Options& options;
  const Columns& columns;
  Addends addends[BATCH] = {};

  // The first addends arrive during the product.
  __device__ Writer(const Output& output, const Problem& problem, const Options& options,
                    const Columns& columns)
      : output(output), problem(problem), options(options), columns(columns) {
    fetch(threadIdx.x);
  }

  __device__ __forceinline__ Place place(int item) const {
    const int row = (item / PAIRS << options.split_shift) + columns.split;
    const int own = item % PAIRS / 8 * columns.per_tile + item % 8;
    const int inside = row < int(problem.a.rows) ? columns.inside : 0;
    const i64 column = columns.first + own;
    const i64 offset = blockIdx.y * problem.c_batch_stride + row * problem.c_row_stride + column;
    return {column, offset, {own < inside, !problem.gated && own + 8 < inside}};
  }

  __device__ __forceinline__ void fetch(int first_item) {
    if (!output.bias && !output.residual && problem.beta == 0.0f) return;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const Place at = place(first_item + i * THREADS);
      Addends& to = addends[i];
      if (at.inside[0] && output.bias && problem.gated) {
        to.bias[1] = output.bias[at.column + problem.b.rows];
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const i64 offset = at.offset + 8 * side;
        const bool reads_c = at.inside[side] && problem.beta != 0.0f;
        if (at.inside[side] && output.bias) to.bias[side] = output.bias[at.column + 8 * side];
        if (at.inside[side] && output.residual) to.residual[side] = output.residual[offset];
        if (reads_c && problem.c_is_f32) to.old[side] = __float_as_uint(output.c[offset]);
        if (reads_c && !problem.c_is_f32) to.old[side] = output.narrow_c()[offset].bits;
      }
    }
  }

  // Adds up the warps' parts, and returns those that the cluster's blocks sent to this `inbox`.
  __device__ __forceinline__ Parts exchange(const Parts& warps, float2* inbox) const {
    const int shift = options.split_shift, stride = (GROUPS * MMA_N >> shift) * PART_ROW;
    wait_for_cluster();
#pragma unroll 4
    for (u32 i = threadIdx.x; i < u32(problem.a.rows) * (PAIRS + 1); i += THREADS) {
      const int row = i / (PAIRS + 1), entry = i % (PAIRS + 1);
      send(inbox + columns.split * stride + (row >> shift) * PART_ROW + entry,
           row & ((1 << shift) - 1), warps.sum<WARPS>(row * PART_ROW + entry));
    }
    asm volatile(FROM_SM90 "barrier.cluster.arrive;" ::: "memory");
    wait_for_cluster();
    return {inbox, stride};
  }

  __device__ __forceinline__ void finish(Parts parts, float2* inbox, bool has_norm) {
    const int splits = 1 << options.split_shift, count = splits > 1 ? splits : WARPS;
    if (splits > 1) parts = exchange(parts, inbox);
    const int items =
        (int(problem.a.rows) - columns.split + splits - 1 >> options.split_shift) * PAIRS;
#pragma unroll 1
    for (int first = threadIdx.x; first < items; first += BATCH * THREADS) {
      if (first != threadIdx.x) fetch(first);
      float2 values[BATCH], added[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int item = min(first + i * THREADS, items - 1), row = item / PAIRS * PART_ROW;
        const float2 sums = parts.sum<WARPS>(row + item % PAIRS, count);
        float scale = problem.alpha;
        if (has_norm) {
          const float squares = parts.sum<WARPS>(row + PAIRS, count).x;
          scale *= rsqrtf(__fdividef(squares, int(problem.k)) + options.epsilon);
        }
        const Addends& own = addends[i];
        const auto addend = [&](int side) {
          const u32 old = own.old[side];
          const float wide = problem.c_is_f32 ? __uint_as_float(old) : widen_pair<Element>(old).x;
          return problem.beta * wide + widen(own.residual[side]);
        };
        added[i] = {addend(0), addend(1)};
        values[i] = {scale * sums.x + widen(own.bias[0]), scale * sums.y + widen(own.bias[1])};
      }
      write(first, values, added);
    }
  }

  __device__ __forceinline__ void write(int first, float2 (&values)[BATCH],
                                        const float2 (&added)[BATCH]) const {
    const auto activated = [&](float x, float y) {
      return problem.activation == IDENTITY ? float2{x, y}
                                            : activate_both(problem.activation, {x, y});
    };
    const float2 gates = problem.gated ? activated(values[0].x, values[BATCH - 1].x) : float2{};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const float2 result =
          problem.gated ? float2{(i == 0 ? gates.x : gates.y) * values[i].y + added[i].x, 0.0f}
                        : activated(values[i].x + added[i].x, values[i].y + added[i].y);
      const Place at = place(first + i * THREADS);
      if (at.inside[0]) output.store(problem, at.offset, result.x);
      if (at.inside[1]) output.store(problem, at.offset + 8, result.y);
    }
  }
};

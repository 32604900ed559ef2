// Attention on mma.sync, with each f32 product made of three f16 products. It reads Q, K and V as
// they are, and scales and splits them on their way to shared memory (staging.cuh).
//
// A block takes WARPS x M_TILES x 16 rows of one head, and one split of its keys. Each channel of
// those rows is scaled to f16's range. K's channel takes the inverse of that and the scores' scale,
// so K needs no measuring: a key that would add too much to a score overflows, and gives NaN. Each
// tile of V is scaled by its own channels' ranges. For each tile of keys, a warp computes:
//
//   1. S = Q · Kᵀ, while the tile of V is on its way.
//   2. P = 2^(S · factor - offset), split in registers. This is the online softmax. The offset is
//      the running maximum rounded up to an integer, so that rescaling the earlier sums is exact.
//   3. P · V, while the next tile of K is on its way. It is added to the output in ordinary f32
//      registers, because the tensor core's accumulator truncates. For the same reason, the small
//      products never go on top of the large one.
//
// Last, the block computes again in plain f32 (tiled.cuh) any rows for which f16's range may have
// cost accuracy.
//
// The build defines CHANNELS, M_TILES, KEY_STEPS and RESIDENT_BLOCKS, and maybe PLAIN.

#include "mma.cuh"
#include "split_k.cuh"
#include "staging.cuh"
#include "tensor_cores.cuh"

// The f32 code's variant, within this kernel's registers and shared memory.
namespace tiled {
constexpr u32 SUBTILES = ceil_div(CHANNELS, 64);
constexpr u32 THREAD_ROWS = CHANNELS < 64 ? 2 : 4;
}  // namespace tiled

#include "tiled.cuh"

constexpr u32 THREADS = WARPS * WARP;
constexpr u32 WARP_ROWS = M_TILES * MMA_M;
constexpr u32 BLOCK_ROWS = WARPS * WARP_ROWS;
constexpr int THREAD_ROWS = 2 * M_TILES;
constexpr int CHANNEL_STEPS = CHANNELS / MMA_K_F16;
constexpr int TILE_KEYS = KEY_STEPS * MMA_K_F16;

// The sums in registers start again after this many keys, and are added to the earlier ones in the
// output. Summing in three levels keeps the rounding error of a long sequence small.
constexpr u32 SEGMENT_KEYS = 256 * TILE_KEYS;

// Distances in bytes: to the next 16 rows, to the next 16 channels, and to the low parts.
constexpr u32 NEXT_ROWS = MMA_M * sizeof(SplitRow);
constexpr u32 NEXT_CHANNELS = MMA_K_F16 * 2;
constexpr u32 LOW_PARTS = sizeof(SplitRow::hi);

struct Shared {
  SplitRow queries[BLOCK_ROWS];
  SplitRow keys[TILE_KEYS];
  union {
    SplitRow values[TILE_KEYS];
    u64 query_offsets[BLOCK_ROWS];  // Before the first tile.
  };
  float4 value_undo[CHANNELS / 4];
  u32 largest_value[WARPS];
  Head head;  // For the masks, the pages and the epilogue, so that it takes no registers.

  // A row's offset and total over the earlier segments. There is room only in Q's padding.
  __device__ __forceinline__ float2& earlier(u32 row) {
    return reinterpret_cast<float2&>(queries[row].padding);
  }
};

static_assert(sizeof(tiled::Shared) <= sizeof(Shared) && tiled::THREADS == THREADS &&
                  BLOCK_ROWS % tiled::BLOCK_ROWS == 0,
              "the block can run the f32 code");

// The scores' scale, as a power of two that K takes and a factor that is left.
struct ScoreScale {
  // With Q below 2^15 and K below 2^16, this keeps what their range errors of 2^-25 add to a score
  // below 2^-25 for each channel.
  static constexpr int KEY_EXPONENT = 18;
  int exponent;
  // Turns products into scores in base two. Never zero, so that a masked one stays at minus
  // infinity.
  float factor;

  __device__ __forceinline__ ScoreScale(float scale) {
    const int biased = max(magnitude_bits(scale) >> F32_FRACTION_BITS, 1u);
    exponent = biased - F32_EXPONENT_BIAS + KEY_EXPONENT;
    factor = max(ldexpf(fabsf(scale), -exponent) * LOG2_E, 0x1p-126f);
  }

  // The scales of one channel, from the largest magnitude_bits() in Q. K's is never subnormal, and
  // is infinite where it has no f32.
  __device__ __forceinline__ void share(u32 largest, float sign, float& of_q, float& of_k) const {
    const u32 least = max(static_cast<int>(SCALED_EXPONENT) + 1 - exponent, 0);
    const Scale scale = scale_for(max(largest, least << F32_FRACTION_BITS));
    const int biased =
        static_cast<int>(__float_as_uint(scale.undo) >> F32_FRACTION_BITS) + exponent;
    of_q = copysignf(scale.apply, sign);
    of_k = __int_as_float(min(biased, 255) << F32_FRACTION_BITS);
  }
};

// load_matrices(), with each matrix of f16 transposed.
__device__ __forceinline__ void load_value_matrices(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// A thread's share of the warp's rows by 16 columns.
struct Columns {
  float at[M_TILES][2][4] = {};

  // Adds A · B, for 16 values of k.
  __device__ __forceinline__ void add(const u32 (&a)[M_TILES][4], const u32 (&b)[4]) {
#pragma unroll
    for (int m = 0; m < M_TILES; ++m) {
      mma_f16(at[m][0], a[m], b[0], b[1]);
      mma_f16(at[m][1], a[m], b[2], b[3]);
    }
  }

  // The thread has four elements in each of its THREAD_ROWS rows.
  __device__ __forceinline__ float& operator()(int r, int i) {
    return at[r / 2][i / 2][r % 2 * 2 + i % 2];
  }

  static __device__ __forceinline__ u32 row(int r) {
    return r * 8 + threadIdx.x % WARP / ROW_LANES;
  }

  static __device__ __forceinline__ u32 column(int i) {
    return i / 2 * MMA_N + threadIdx.x % ROW_LANES * 2 + i % 2;
  }
};

// scores = Q · Kᵀ, for the warp's rows from `queries`.
__device__ __forceinline__ void multiply(Columns (&scores)[KEY_STEPS], const SplitRow* queries,
                                         const SplitRow* keys) {
  const u32 lane = threadIdx.x % WARP;
  const u32 a = shared_address(queries + lane % 16) + lane / 16 * 16;
  const u32 b = shared_address(keys + lane % 8 + lane / 16 * 8) + lane / 8 % 2 * 16;
  Columns small[KEY_STEPS];
#pragma unroll
  for (int step = 0; step < CHANNEL_STEPS; ++step) {
    u32 q_hi[M_TILES][4], q_lo[M_TILES][4];
#pragma unroll
    for (int m = 0; m < M_TILES; ++m) {
      load_matrices(q_hi[m], a + m * NEXT_ROWS + step * NEXT_CHANNELS);
      load_matrices(q_lo[m], a + m * NEXT_ROWS + step * NEXT_CHANNELS + LOW_PARTS);
    }
#pragma unroll
    for (int n = 0; n < KEY_STEPS; ++n) {
      u32 k_hi[4], k_lo[4];
      load_matrices(k_hi, b + n * NEXT_ROWS + step * NEXT_CHANNELS);
      load_matrices(k_lo, b + n * NEXT_ROWS + step * NEXT_CHANNELS + LOW_PARTS);
      small[n].add(q_lo, k_hi);
      scores[n].add(q_hi, k_hi);
      small[n].add(q_hi, k_lo);
    }
  }
#pragma unroll
  for (int n = 0; n < KEY_STEPS; ++n) {
#pragma unroll
    for (int i = 0; i < THREAD_ROWS * 4; ++i) scores[n](i / 4, i % 4) += small[n](i / 4, i % 4);
  }
}

// Applies the soft cap and the masks to the warp's rows, in the tile from `first_key`.
__device__ __forceinline__ void mask(Columns (&scores)[KEY_STEPS], const Problem& problem,
                                     const Head& head, u32 first_row, u32 first_key) {
  // Otherwise the compiler holds each row's number in a register for the whole loop.
  asm volatile("" : "+r"(first_row));
  first_key += Columns::column(0);
  const auto column = [](int i) { return i / 2 * MMA_N + i % 2; };
  const auto of_row = [&](int r) {
    return [&scores, r](int i) -> float& { return scores[i / 4](r, i % 4); };
  };
  if (problem.adjusts_scores()) {
    // Each turn takes the first row and moves it to the end, so that the code appears once.
#pragma unroll 1
    for (int r = 0; r < THREAD_ROWS; ++r) {
      adjust_scores<f32, KEY_STEPS * 4>(problem, head, first_row + Columns::row(r),
                                        ScoreScale(problem.scale).factor, LOWEST_ADJUSTED,
                                        first_key, column, of_row(0));
#pragma unroll
      for (int i = 0; i < KEY_STEPS * 4; ++i) {
        const float adjusted = of_row(0)(i);
#pragma unroll
        for (int next = 1; next < THREAD_ROWS; ++next) of_row(next - 1)(i) = of_row(next)(i);
        of_row(THREAD_ROWS - 1)(i) = adjusted;
      }
    }
  }
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r) {
    const Span visible = head.visible(problem, first_row + Columns::row(r));
    hide_outside<KEY_STEPS * 4>(visible, first_key, column, of_row(r));
  }
}

// One tile's softmax weights, as the left operand of a product.
struct Weights {
  u32 hi[KEY_STEPS][M_TILES][4];
  u32 lo[KEY_STEPS][M_TILES][4];
};

// The online softmax and output of a thread's rows.
struct Rows {
  Columns sums[CHANNEL_STEPS];  // Times WEIGHT_SCALE.
  float offset[THREAD_ROWS];
  float total[THREAD_ROWS];  // This thread's share.

  __device__ __forceinline__ Rows() {
#pragma unroll
    for (float& value : offset) value = LOWEST_OFFSET;
  }

  // Starts a segment.
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (Columns& columns : sums) columns = {};
#pragma unroll
    for (float& value : total) value = 0.0f;
  }

  // Raises the offsets to cover `scores`. After the first few tiles, they seldom rise.
  __device__ __forceinline__ void raise(Columns (&scores)[KEY_STEPS], float factor) {
    float highest[THREAD_ROWS];
    bool rises = false;
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) {
      highest[r] = scores[0](r, 0);
#pragma unroll
      for (int i = 1; i < KEY_STEPS * 4; ++i) highest[r] = max(highest[r], scores[i / 4](r, i % 4));
      highest[r] *= factor;
      rises |= highest[r] > offset[r];
    }
    if (!__any_sync(ALL_LANES, rises)) return;
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) {
      const float raised = max(offset[r], ceilf(lanes_max(highest[r], ROW_LANES)));
      const float rescale = fast_exp2(offset[r] - raised);
      offset[r] = raised;
      total[r] *= rescale;
#pragma unroll
      for (int i = 0; i < CHANNEL_STEPS * 4; ++i) sums[i / 4](r, i % 4) *= rescale;
    }
  }

  __device__ __forceinline__ void weigh(Weights& weights, Columns (&scores)[KEY_STEPS],
                                        float factor) {
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) {
      float added = 0.0f;
#pragma unroll
      for (int i = 0; i < KEY_STEPS * 4; i += 2) {
        const int step = i / 4, word = i % 4 + r % 2;
        const float first = fast_exp2(fmaf(scores[step](r, i % 4), factor, -offset[r]));
        const float second = fast_exp2(fmaf(scores[step](r, i % 4 + 1), factor, -offset[r]));
        added += first + second;
        split_f16(first * WEIGHT_SCALE, second * WEIGHT_SCALE, weights.hi[step][r / 2][word],
                  weights.lo[step][r / 2][word]);
      }
      total[r] += added;
    }
  }

  // Adds P · V.
  __device__ __forceinline__ void accumulate(const Weights& weights, const Shared& shared) {
    const u32 lane = threadIdx.x % WARP;
    const u32 b = shared_address(shared.values + lane % 16) + lane / 16 * 16;
    const float2* undo = reinterpret_cast<const float2*>(shared.value_undo) + lane % ROW_LANES;
#pragma unroll
    for (int n = 0; n < CHANNEL_STEPS; ++n) {
      Columns part;
      u32 v_hi[KEY_STEPS][4];
#pragma unroll
      for (int step = 0; step < KEY_STEPS; ++step) {
        u32 v_lo[4];
        load_value_matrices(v_hi[step], b + step * NEXT_ROWS + n * NEXT_CHANNELS);
        load_value_matrices(v_lo, b + step * NEXT_ROWS + n * NEXT_CHANNELS + LOW_PARTS);
        part.add(weights.lo[step], v_hi[step]);
        part.add(weights.hi[step], v_lo);
      }
#pragma unroll
      for (int step = 0; step < KEY_STEPS; ++step) part.add(weights.hi[step], v_hi[step]);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const float2 pair = undo[(2 * n + i / 2) * ROW_LANES];
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; ++r) {
          sums[n](r, i) = fmaf(part(r, i), pair.x, sums[n](r, i));
          sums[n](r, i + 1) = fmaf(part(r, i + 1), pair.y, sums[n](r, i + 1));
        }
      }
    }
  }

  // Adds `source` times `rescale` to the sums of row `r`.
  __device__ __forceinline__ void add(const Problem& problem, int r, float rescale,
                                      const float* source) {
#pragma unroll
    for (int i = 0; i < CHANNEL_STEPS * 4; ++i) {
      const u32 channel = Columns::column(i);
      float& sum = sums[i / 4](r, i % 4);
      if (channel < problem.value_dimension) sum = fmaf(source[channel], rescale, sum);
    }
  }

  // The largest magnitude_bits() among the sums of row `r`.
  __device__ __forceinline__ u32 largest_sum(int r) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < CHANNEL_STEPS * 4; ++i) {
      largest = max(largest, magnitude_bits(sums[i / 4](r, i % 4)));
    }
    return lanes_max(largest, ROW_LANES);
  }

  // Writes the sums of row `r`, times `normalise`.
  __device__ __forceinline__ void store(const Problem& problem, int r, float normalise,
                                        float* target) {
    const auto write = [&](bool aligned) {
#pragma unroll
      for (int i = 0; i < CHANNEL_STEPS * 4; i += 2) {
        const u32 channel = Columns::column(i);
        const float2 pair = {sums[i / 4](r, i % 4) * normalise,
                             sums[i / 4](r, i % 4 + 1) * normalise};
        if (aligned) {
          if (channel < problem.value_dimension)
            *reinterpret_cast<float2*>(target + channel) = pair;
        } else {
          if (channel < problem.value_dimension) target[channel] = pair.x;
          if (channel + 1 < problem.value_dimension) target[channel + 1] = pair.y;
        }
      }
    };
    problem.aligned ? write(true) : write(false);
  }
};

// Scales and splits the block's rows of Q, and gives the scales for this thread's channels of K.
__device__ __forceinline__ void stage_queries(Shared& shared, const Problem& problem,
                                              const float* q, const Head& head, u32 first_row,
                                              float4 (&key_scales)[QUADS]) {
  for (u32 row = threadIdx.x; row < BLOCK_ROWS; row += THREADS) {
    shared.query_offsets[row] = head.row(problem, problem.q, first_row + row);
  }
  if (threadIdx.x == 0) shared.head = head;
  __syncthreads();
  Staged<BLOCK_ROWS> staged;
  staged.fetch(problem, problem.dimension, head.rows(problem) - first_row,
               [&](int step) { return q + shared.query_offsets[staged_row(step)]; });
  const ScoreScale scale(problem.scale);
#pragma unroll
  for (int quad = 0; quad < QUADS; ++quad) {
    const uint4 largest = staged.largest(quad);
    float4 of_q;
    scale.share(largest.x, problem.scale, of_q.x, key_scales[quad].x);
    scale.share(largest.y, problem.scale, of_q.y, key_scales[quad].y);
    scale.share(largest.z, problem.scale, of_q.z, key_scales[quad].z);
    scale.share(largest.w, problem.scale, of_q.w, key_scales[quad].w);
    staged.store(shared.queries, quad, of_q);
  }
}

// Scales and splits a tile of V, and returns the largest magnitude_bits() in this thread's
// channels.
__device__ __forceinline__ u32 stage_values(Shared& shared, const Staged<TILE_KEYS>& staged) {
  u32 most = 0;
#pragma unroll
  for (int quad = 0; quad < QUADS; ++quad) {
    const uint4 largest = staged.largest(quad);
    const Scale x = scale_for(largest.x), y = scale_for(largest.y);
    const Scale z = scale_for(largest.z), w = scale_for(largest.w);
    staged.store(shared.values, quad, {x.apply, y.apply, z.apply, w.apply});
    if (threadIdx.x % WARP < RUN_LANES) {
      shared.value_undo[staged_quad(quad)] = {x.undo, y.undo, z.undo, w.undo};
    }
    most = max(max(most, max(largest.x, largest.y)), max(largest.z, largest.w));
  }
  return most;
}

// The largest `value` in the block.
__device__ __forceinline__ u32 block_max(Shared& shared, u32 value) {
  value = __reduce_max_sync(ALL_LANES, value);
  if (threadIdx.x % WARP == 0) shared.largest_value[threadIdx.x / WARP] = value;
  __syncthreads();
#pragma unroll
  for (const u32 of_warp : shared.largest_value) value = max(value, of_warp);
  return value;
}

// The epilogue: where a block's rows go.
struct Epilogue {
  const Problem& problem;
  const SplitK& split;
  float* out;
  Partial* partials;
  Task task;

  // Ends a segment, and stores its sums with the earlier ones. After the last, they are the result,
  // and it returns a bit for each run of tiled::BLOCK_ROWS in which one of this thread's rows
  // failed.
  __device__ __forceinline__ u32 finish(Shared& shared, Rows& rows, bool first, bool last,
                                        u32 largest_value) const {
    const float enough = __uint_as_float(largest_value) * (SMALLEST_SUM * WEIGHT_SCALE);
    const Head head = shared.head;
    u32 failed = 0;
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) {
      const u32 block_row = threadIdx.x / WARP * WARP_ROWS + Columns::row(r);
      const u32 row = task.first_row + block_row;
      const bool leads = threadIdx.x % ROW_LANES == 0;
      const u64 piece = split.piece(problem, task.head, row);
      float* target =
          out + (partials ? piece * problem.value_dimension : head.row(problem, problem.out, row));
      float total = lanes_sum(rows.total[r], ROW_LANES);
      if (!first) {
        const float2 earlier = shared.earlier(block_row);
        const float rescale = fast_exp2(earlier.x - rows.offset[r]);
        total = fmaf(earlier.y, rescale, total);
        if (row < head.rows(problem)) rows.add(problem, r, rescale, target);
        __syncwarp();
      }
      if (!last && leads) shared.earlier(block_row) = {rows.offset[r], total};
      const float largest = __uint_as_float(rows.largest_sum(r));
      if (row >= head.rows(problem)) continue;

      const bool accurate = largest <= F32_MAX && (total == 0.0f || largest >= enough) &&
                            is_offset_in_range(problem, rows.offset[r]);
      if (!accurate) failed |= 1u << block_row / tiled::BLOCK_ROWS;
      if (partials && leads) partials[piece] = {rows.offset[r], 1.0f, total};
      if (!partials && leads) head.store_log_sum_exp(problem, row, rows.offset[r], total);
      const float divisor = partials || total == 0.0f ? WEIGHT_SCALE : total * WEIGHT_SCALE;
      rows.store(problem, r, last ? 1.0f / divisor : 1.0f, target);
    }
    return failed;
  }
};

// With one split, writes the output. With more, `out` takes weighted sums and `partials` the rest.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attention_ampere(const Problem given, const float* q, const float* k, const float* v,
                     float* out, Partial* partials, const SplitK split, u32 section_heads) {
  const Problem problem = given.compiled();
  extern __shared__ uint4 shared_words[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_words);
  allow_next_kernel();
  const Task task(problem, BLOCK_ROWS, section_heads);
  wait_for_previous_kernel();
  const Head head(problem, task.head);
  if (task.first_row >= head.rows(problem)) return;
  const u32 warp = warp_uniform(threadIdx.x / WARP);
  const u32 first_row = task.first_row + warp * WARP_ROWS;
  const Span span = split.keys(problem, head, task.first_row, BLOCK_ROWS);
  const u32 begin = span.begin, end = span.end;
  const u32 warp_end =
      first_row < head.rows(problem) ? head.visible(problem, first_row + WARP_ROWS - 1).end : 0;
  const Span unmasked = head.unmasked(problem, first_row, WARP_ROWS);
  const float* keys = k + head.first_key(problem.k) + begin * problem.k.position;
  const float* values = v + head.first_key(problem.v) + begin * problem.v.position;

  Staged<TILE_KEYS> staged;
  staged.fetch(problem, head, k, problem.k, problem.dimension, keys, begin, end);
  float4 key_scales[QUADS];
  stage_queries(shared, problem, q, head, task.first_row, key_scales);
  const float factor = weight_factor(problem, ScoreScale(problem.scale).factor);

  Rows rows;
  u32 largest_value = 0;
  u32 failed;
  u32 key = begin;
#pragma unroll 1
  do {
    const u32 segment_end = min(key + SEGMENT_KEYS, end);
    rows.clear();
#pragma unroll 1
    for (; key < segment_end; key += TILE_KEYS) {
#pragma unroll
      for (int quad = 0; quad < QUADS; ++quad) staged.store(shared.keys, quad, key_scales[quad]);
      staged.fetch(problem, shared.head, v, problem.v, problem.value_dimension, values, key, end);
      keys += TILE_KEYS * problem.k.position;
      values += TILE_KEYS * problem.v.position;
      __syncthreads();

      Weights weights;
      if (key < warp_end) {
        Columns scores[KEY_STEPS];
        multiply(scores, shared.queries + warp * WARP_ROWS, shared.keys);
        if (!unmasked.covers(key, TILE_KEYS)) mask(scores, problem, shared.head, first_row, key);
        rows.raise(scores, factor);
        rows.weigh(weights, scores, factor);
      }
      largest_value = max(largest_value, stage_values(shared, staged));
      staged.fetch(problem, shared.head, k, problem.k, problem.dimension, keys, key + TILE_KEYS,
                   end);
      __syncthreads();
      if (key < warp_end) rows.accumulate(weights, shared);
    }
    // Otherwise the compiler holds the epilogue's addresses in registers for the whole loop.
    Task ending = task;
    asm volatile("" : "+r"(ending.head), "+r"(ending.first_row));
    failed = Epilogue{problem, split, out, partials, ending}.finish(
        shared, rows, key - begin <= SEGMENT_KEYS, key >= end, block_max(shared, largest_value));
  } while (key < end);

  if (!__syncthreads_or(failed)) return;
#pragma unroll 1
  for (u32 run = 0; run < BLOCK_ROWS / tiled::BLOCK_ROWS; ++run) {
    if (!__syncthreads_or(failed >> run & 1)) continue;
    tiled::attend(reinterpret_cast<tiled::Shared&>(shared), problem, q, k, v, out, partials, split,
                  tiled::opaque(task.head), task.first_row + run * tiled::BLOCK_ROWS);
  }
}

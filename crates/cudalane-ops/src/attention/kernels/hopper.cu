// Attention on Hopper's tensor cores, with each f32 product made of three f16 products.
//
// A block takes CONSUMERS x 64 rows of one head, with warp specialisation. One producer thread has
// TMA stream the head's packed tiles (packed.cuh) through a ring of STAGES buffers. Each consumer
// warpgroup scales and splits its own 64 rows of Q, and then for each tile of keys:
//
//   1. S = Q · Kᵀ, into registers.
//   2. P = 2^(S · factor - offset), split in registers. The offset is the running maximum rounded
//      up to an integer, so that rescaling the earlier sums is exact.
//   3. P · V, a subtile of channels at a time, added to the output in ordinary f32 registers,
//      because the tensor core's accumulator truncates. For the same reason small products go
//      first.
//
// The warpgroups drift apart, so one's softmax runs under another's products. Rows for which f16's
// range may have cost accuracy are handed to the f32 kernel through `Redo`.
//
// The build defines SUBTILES, TILE_KEYS, CONSUMERS and STAGES, and maybe PLAIN.

#include "pack.cuh"
#include "redo.cuh"
#include "tensor_cores.cuh"
#include "tma.cuh"
#include "wgmma_registers.cuh"

constexpr u32 BLOCK_ROWS = CONSUMERS * WGMMA_ROWS;
constexpr u32 THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 24 : 32;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 160;

constexpr int CHANNEL_STEPS = CHANNELS / WGMMA_DEPTH;
constexpr int STEPS_PER_SUBTILE = SUBTILE_CHANNELS / WGMMA_DEPTH;
constexpr int KEY_STEPS = TILE_KEYS / WGMMA_DEPTH;
constexpr int SCORES = TILE_KEYS / 2;
constexpr int SUBTILE_SUMS = SUBTILE_CHANNELS / 2;

constexpr u32 Q_SUBTILE_BYTES = WGMMA_ROWS * SWIZZLE_ROW_BYTES;
constexpr u32 Q_PART_BYTES = SUBTILES * Q_SUBTILE_BYTES;

// Scaled operands are below 2^15 with a range error of 2^-25. Up to this factor, that moves a
// score by no more than 2^-25 for each channel.
constexpr float LARGEST_FACTOR = 0x1p-16f;

struct Shared {
  u8 tiles[STAGES][TILE_BYTES];
  u8 queries[CONSUMERS][2 * Q_PART_BYTES];
  Mbarrier full[STAGES];
  Mbarrier empty[STAGES];
  Head head;  // For the masks and the epilogue, so that it takes no registers.
};

// The tiles of keys that the `count` rows from `first_row` attend to.
__device__ __forceinline__ Span tiles_seen(const Problem& problem, const Head& head, u32 first_row,
                                           u32 count) {
  if (first_row >= head.rows(problem)) return {};
  const Span keys = head.visible_to_any(problem, first_row, count);
  return {keys.begin / TILE_KEYS, ceil_div<u32>(keys.end, TILE_KEYS)};
}

// A consumer's end of the ring.
struct TileReader {
  Shared& shared;
  RingPosition<STAGES> position;

  // Waits for the next tile and returns its descriptor.
  __device__ __forceinline__ u32 acquire() {
    shared.full[position.stage].wait(position.parity);
    return tile_descriptor(shared_address(shared.tiles[position.stage]));
  }

  __device__ __forceinline__ void release() {
    if (threadIdx.x % WARP == 0) shared.empty[position.stage].arrive();
    position.advance();
  }
};

// The f16 products that make an f32 one, smallest first.
enum Product { LOW_HIGH, HIGH_LOW, HIGH_HIGH, PRODUCTS };

// Moves a descriptor forward by `bytes`.
__device__ constexpr u32 descriptor_bytes(u32 bytes) { return bytes / 16; }

// Which of a thread's two rows holds accumulator element `i`.
__device__ constexpr int row_of(int i) { return i / 2 % 2; }

// A warpgroup's rows of Q. Each channel takes the inverse of K's scale for it, which cancels any
// reciprocal scaling of the two, and then each row is scaled to f16's range and split.
struct Queries {
  u32 descriptor;
  // Turns a row's products into scores in base two.
  float factor[2];

  __device__ __forceinline__ Queries(const Problem& problem, const float* q, const Head& head,
                                     u32 first_row, const ChannelRanges& ranges, u8* tile)
      : descriptor(tile_descriptor(shared_address(tile))) {
    float x[CHANNELS / 2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float* source =
          held(q + head.row(problem, problem.q, first_row + accumulator_row(2 * r)));
#pragma unroll
      for (int i = 0; i < CHANNELS / 2; ++i) {
        const u32 channel = accumulator_column(i);
        if (row_of(i) == r) x[i] = channel < problem.dimension ? __ldg(source + channel) : 0.0f;
      }
    }
    u32 largest[2] = {};
#pragma unroll
    for (int i = 0; i < CHANNELS / 2; ++i) {
      x[i] *= scale_for(ranges.largest[KEYS][accumulator_column(i)]).undo;
      largest[row_of(i)] = max(largest[row_of(i)], magnitude_bits(x[i]));
    }
    float apply[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Scale scale = scale_for(lanes_max(largest[r], ROW_LANES));
      apply[r] = copysignf(scale.apply, problem.scale);
      // Never zero, so that a masked score stays at minus infinity.
      factor[r] = max(fabsf(problem.scale) * scale.undo * LOG2_E, 0x1p-126f);
    }
#pragma unroll
    for (int i = 0; i < CHANNELS / 2; i += 2) {
      u32 high, low;
      split_f16(x[i] * apply[row_of(i)], x[i + 1] * apply[row_of(i)], high, low);
      u8* place = tile + subtile_offset<WGMMA_ROWS>(accumulator_row(i), accumulator_column(i));
      *reinterpret_cast<u32*>(place) = high;
      *reinterpret_cast<u32*>(place + Q_PART_BYTES) = low;
    }
  }

  // scores = Q · Kᵀ for the tile of K that `keys` describes.
  __device__ __forceinline__ void multiply(float (&scores)[SCORES], u32 keys) const {
    wgmma_begin(scores);
#pragma unroll
    for (int product = 0; product < PRODUCTS; ++product) {
#pragma unroll
      for (int step = 0; step < CHANNEL_STEPS; ++step) {
        const int subtile = step / STEPS_PER_SUBTILE;
        const u32 a =
            descriptor_bytes(subtile * Q_SUBTILE_BYTES + (product == LOW_HIGH) * Q_PART_BYTES);
        const u32 b =
            descriptor_bytes(subtile * SUBTILE_BYTES + (product == HIGH_LOW) * PART_BYTES);
        const u32 within = descriptor_step(step % STEPS_PER_SUBTILE);
        wgmma(scores, descriptor + a + within, keys + b + within, product + step > 0);
      }
    }
    wgmma_commit();
    wgmma_wait<0>(scores);
  }
};

// One tile's softmax weights, and what they do to the sums of earlier tiles.
struct Weights {
  u32 hi[KEY_STEPS][4];
  u32 lo[KEY_STEPS][4];
  float rescale[2];
};

// The online softmax and output of a thread's two rows.
struct Rows {
  float sums[SUBTILES][SUBTILE_SUMS] = {};
  float offset[2] = {LOWEST_OFFSET, LOWEST_OFFSET};
  float total[2] = {};  // This thread's share.

  __device__ __forceinline__ Weights weigh(const float (&scores)[SCORES],
                                           const float (&factor)[2]) {
    Weights weights;
    float largest[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < SCORES; ++i) largest[row_of(i)] = max(largest[row_of(i)], scores[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float raised = max(offset[r], ceilf(lanes_max(largest[r], ROW_LANES) * factor[r]));
      weights.rescale[r] = fast_exp2(offset[r] - raised);
      offset[r] = raised;
    }
    float added[2] = {};
#pragma unroll
    for (int i = 0; i < SCORES; i += 2) {
      const int r = row_of(i);
      const float first = fast_exp2(fmaf(scores[i], factor[r], -offset[r]));
      const float second = fast_exp2(fmaf(scores[i + 1], factor[r], -offset[r]));
      added[r] += first + second;
      split_f16(first * WEIGHT_SCALE, second * WEIGHT_SCALE, weights.hi[i / 8][i / 2 % 4],
                weights.lo[i / 8][i / 2 % 4]);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) total[r] = fmaf(total[r], weights.rescale[r], added[r]);
    return weights;
  }

  // Adds P · V for the tile of V that `values` describes.
  __device__ __forceinline__ void accumulate(Weights& weights, u32 values) {
    pin_registers(weights.hi);
    pin_registers(weights.lo);
#pragma unroll
    for (int subtile = 0; subtile < SUBTILES; ++subtile) {
      float part[SUBTILE_SUMS];
      wgmma_begin(part);
#pragma unroll
      for (int product = 0; product < PRODUCTS; ++product) {
        const auto& a = product == LOW_HIGH ? weights.lo : weights.hi;
        const u32 b =
            descriptor_bytes(subtile * SUBTILE_BYTES + (product == HIGH_LOW) * PART_BYTES);
#pragma unroll
        for (int step = 0; step < KEY_STEPS; ++step) {
          wgmma_transposed(part, a[step], values + b + transposed_descriptor_step(step),
                           product + step > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<0>(part);
#pragma unroll
      for (int i = 0; i < SUBTILE_SUMS; ++i) {
        sums[subtile][i] = fmaf(sums[subtile][i], weights.rescale[row_of(i)], part[i]);
      }
      pin_registers(sums[subtile]);
    }
  }

  __device__ __forceinline__ float& sum(int i) { return sums[i / SUBTILE_SUMS][i % SUBTILE_SUMS]; }

  // Turns the sums into the result. A row is `accurate` if it is finite, and large enough beside V.
  __device__ __forceinline__ void finish(const Problem& problem, const ChannelRanges& ranges,
                                         bool (&accurate)[2]) {
    float normalise[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      total[r] = lanes_sum(total[r], ROW_LANES);
      normalise[r] = total[r] == 0.0f ? 0.0f : 1.0f / (total[r] * WEIGHT_SCALE);
    }
    u32 largest_value = 0;
    u32 largest_result[2] = {};
#pragma unroll
    for (int i = 0; i < CHANNELS / 2; ++i) {
      const u32 range = ranges.largest[VALUES][accumulator_column(i)];
      sum(i) = sum(i) * normalise[row_of(i)] * scale_for(range).undo;
      largest_value = max(largest_value, range);
      largest_result[row_of(i)] = max(largest_result[row_of(i)], magnitude_bits(sum(i)));
    }
    const float enough = __uint_as_float(lanes_max(largest_value, ROW_LANES)) * SMALLEST_SUM;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float result = __uint_as_float(lanes_max(largest_result[r], ROW_LANES));
      accurate[r] = result <= F32_MAX && (total[r] == 0.0f || result * total[r] >= enough) &&
                    is_offset_in_range(problem, offset[r]);
    }
  }

  // Writes row `r` of the two.
  __device__ __forceinline__ void store(const Problem& problem, int r, float* target) {
    if (problem.aligned) {
#pragma unroll
      for (int i = 2 * r; i < CHANNELS / 2; i += 4) {
        const u32 channel = accumulator_column(i);
        if (channel < problem.value_dimension) {
          *reinterpret_cast<float2*>(target + channel) = {sum(i), sum(i + 1)};
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < CHANNELS / 2; ++i) {
        const u32 channel = accumulator_column(i);
        if (row_of(i) == r && channel < problem.value_dimension) target[channel] = sum(i);
      }
    }
  }
};

// Applies the soft cap and the masks to a thread's rows, in the tile from `first_key`.
__device__ __forceinline__ void mask(float (&scores)[SCORES], const Problem& problem,
                                     const Head& head, const float (&factor)[2], u32 first_row,
                                     u32 first_key) {
  first_key += accumulator_column(0);
  const auto column = [](int i) { return i / 2 * 8 + i % 2; };
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const u32 row = first_row + accumulator_row(2 * r);
    const auto at = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * r + i % 2]; };
    if (problem.adjusts_scores()) {
      adjust_scores<f32, SCORES / 2>(problem, head, row, factor[r], LOWEST_ADJUSTED, first_key,
                                     column, at);
    }
    hide_outside<SCORES / 2>(head.visible(problem, row), first_key, column, at);
  }
}

// Streams the tiles that the block attends to into the ring.
__device__ __forceinline__ void produce(Shared& shared, const u8* source, u32 tiles) {
  RingPosition<STAGES> position;
#pragma unroll 1
  for (u32 left = OPERANDS * tiles; left > 0; --left, source += TILE_BYTES, position.advance()) {
    shared.empty[position.stage].wait(position.parity ^ 1);
    shared.full[position.stage].arrive_expecting(TILE_BYTES);
    copy_bulk(shared_address(shared.tiles[position.stage]), source, TILE_BYTES,
              shared.full[position.stage]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_hopper(const Problem given, const float* q, const u8* packed,
                     const ChannelRanges* all_ranges, float* out, const Redo redo,
                     u32 section_heads) {
  const Problem problem = given.compiled();
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(CONSUMERS * WARPGROUP / WARP);
    publish_mbarriers();
  }
  const Task task(problem, BLOCK_ROWS, section_heads);
  const u32 consumer = warp_uniform(threadIdx.x / WARPGROUP);
  // The tables are ready, because attention_measure began after all earlier work had ended.
  const Head head(problem, task.head);
  if (threadIdx.x == 0) shared.head = head;
  const Span block_tiles = tiles_seen(problem, head, task.first_row, BLOCK_ROWS);
  __syncthreads();
  wait_for_previous_kernel();
  allow_next_kernel();
  if (task.first_row >= head.rows(problem)) return;

  if (consumer == CONSUMERS) {
    release_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x % WARPGROUP == 0) {
      const u64 skipped = u64{block_tiles.begin} * (OPERANDS * TILE_BYTES);
      produce(shared, packed + packed_head(problem, task.head) + skipped,
              block_tiles.end - block_tiles.begin);
    }
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    const ChannelRanges& ranges = all_ranges[task.head];
    const u32 first_row = task.first_row + consumer * WGMMA_ROWS;
    const u32 end = max(tiles_seen(problem, head, first_row, WGMMA_ROWS).end, block_tiles.begin);
    const Span unmasked = head.unmasked(problem, first_row, WGMMA_ROWS);
    TileReader reader{shared};

    const Queries queries(problem, q, head, first_row, ranges, shared.queries[consumer]);
    publish_to_wgmma();
    named_barrier_sync(1 + consumer, WARPGROUP);
    Rows rows;
    for (u32 key = block_tiles.begin * TILE_KEYS; key < end * TILE_KEYS; key += TILE_KEYS) {
      float scores[SCORES];
      queries.multiply(scores, reader.acquire());
      reader.release();
      if (!unmasked.covers(key, TILE_KEYS)) {
        mask(scores, problem, shared.head, queries.factor, first_row, key);
      }
      Weights weights = rows.weigh(scores, {weight_factor(problem, queries.factor[0]),
                                            weight_factor(problem, queries.factor[1])});
      rows.accumulate(weights, reader.acquire());
      reader.release();
    }

    bool accurate[2];
    rows.finish(problem, ranges, accurate);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32 row = first_row + accumulator_row(2 * r);
      if (row >= shared.head.rows(problem)) continue;
      rows.store(problem, r, held(out + shared.head.row(problem, problem.out, row)));
      if (threadIdx.x % ROW_LANES == 0) {
        shared.head.store_log_sum_exp(problem, row, rows.offset[r], rows.total[r]);
      }
      if (!accurate[r] || queries.factor[r] > LARGEST_FACTOR) {
        redo.any() = redo.at(problem, task.head, row) = 1;
      }
    }
    // Pass over the tiles that only the block's other rows attend to.
#pragma unroll 1
    for (u32 left = OPERANDS * (block_tiles.end - end); left > 0; --left) {
      reader.acquire();
      // One lane releases for the warp. A lane left behind would wait for a phase that has gone.
      __syncwarp();
      reader.release();
    }
  }
}

// Attention in plain f32, for every architecture, element type and input.
//
// A block of 128 threads takes 8 x THREAD_ROWS rows of one head, and one split of its keys. The
// rows of Q stay in shared memory. K and V pass through one shared subtile of 64 keys by 64
// channels, while the next subtile is on its way to registers. Sixteen lanes share THREAD_ROWS
// rows, and for each tile of 64 keys a lane:
//
//   1. multiplies its rows by four keys, over all subtiles of K;
//   2. turns the products into weights against the online softmax's running maximum, and shares
//      them with its neighbours through shared memory;
//   3. sums four channels of each subtile of V over the tile, and adds that to its output. Summing
//      in two levels keeps the rounding error of a long sequence small.
//
// The including file gives SUBTILES and THREAD_ROWS first, as macros or in this namespace.
#pragma once

#include "query.cuh"
#include "split_k.cuh"

namespace tiled {

constexpr u32 THREADS = 128;
constexpr u32 ROW_LANES = 16;
constexpr u32 ROW_GROUPS = THREADS / ROW_LANES;
constexpr u32 BLOCK_ROWS = ROW_GROUPS * THREAD_ROWS;
constexpr u32 TILE_KEYS = 4 * ROW_LANES;
constexpr u32 SUBTILE_CHANNELS = 4 * ROW_LANES;
constexpr u32 SUBTILE_STEPS = TILE_KEYS / ROW_GROUPS;
// This many lanes own each row: they bring it in from Q and take it to the output.
constexpr u32 OWNERS = ROW_LANES / THREAD_ROWS;

struct Shared {
  float4 queries[BLOCK_ROWS][SUBTILES * ROW_LANES];
  float4 weights[BLOCK_ROWS][ROW_LANES];
  float4 subtile[TILE_KEYS][ROW_LANES];

  // Four channels of a key. The swizzle lets adjacent lanes read the same channels of every
  // fourth key without bank conflicts.
  __device__ __forceinline__ float4& subtile_at(u32 key, u32 quad) {
    return subtile[key][quad ^ (key / 4 % 8)];
  }
};

__device__ __forceinline__ u32 row_lane() { return threadIdx.x % ROW_LANES; }

__device__ __forceinline__ u32 row_group() { return threadIdx.x / ROW_LANES; }

// A thread's `r`-th row within the block.
__device__ __forceinline__ u32 block_row(u32 r) { return row_group() * THREAD_ROWS + r; }

// A subtile on its way from K or V to shared memory.
template <typename T>
struct SubtileInFlight {
  Quad<T> values[SUBTILE_STEPS];

  // Starts to load `subtile` of the keys from `first_key`, in K or in V. Keys from `end` are zero.
  // `start` is the head's first key, or in a paged cache its first on the first page.
  __device__ __forceinline__ void fetch(const Problem& problem, const Head& head, bool in_k,
                                        const T* start, u32 first_key, u32 end, u32 subtile) {
    const u32 channel = subtile * SUBTILE_CHANNELS + row_lane() * 4;
    const u32 length = in_k ? problem.dimension : problem.value_dimension;
    const u32 key = first_key + row_group();
    const u64 stride = in_k ? problem.k.position : problem.v.position;
    const T* rows[SUBTILE_STEPS];
    if (problem.block_table) {
      const Strides strides = {in_k ? problem.k.batch : problem.v.batch, 0, stride};
#pragma unroll
      for (u32 step = 0; step < SUBTILE_STEPS; ++step) {
        rows[step] = start + head.paged_key(problem, strides, key + step * ROW_GROUPS);
      }
    } else {
#pragma unroll
      for (u32 step = 0; step < SUBTILE_STEPS; ++step) {
        rows[step] = step == 0 ? start + key * stride : rows[step - 1] + ROW_GROUPS * stride;
      }
    }
    const auto load = [&](bool aligned) {
#pragma unroll
      for (u32 step = 0; step < SUBTILE_STEPS; ++step) {
        const bool exists = key + step * ROW_GROUPS < end;
        values[step] = load_quad(rows[step], channel, exists ? length : 0, aligned);
      }
    };
    problem.aligned ? load(true) : load(false);
  }

  // Replaces the shared subtile once every thread has finished with it.
  __device__ __forceinline__ void publish(Shared& shared) const {
    __syncthreads();
#pragma unroll
    for (u32 step = 0; step < SUBTILE_STEPS; ++step) {
      shared.subtile_at(step * ROW_GROUPS + row_group(), row_lane()) = values[step].widened();
    }
    __syncthreads();
  }
};

// Hides `index` from the compiler, which would otherwise turn a chain of comparisons with it into
// an indexed array in local memory.
__device__ __forceinline__ u32 opaque(u32 index) {
  asm volatile("" : "+r"(index));
  return index;
}

// The owners' `value` for a thread's `r`-th row.
template <typename T>
__device__ __forceinline__ T from_owner(T value, u32 r) {
  return __shfl_sync(ALL_LANES, value, r * OWNERS, ROW_LANES);
}

// Copies this owner's share of a row of Q to `target`, scaled. Returns the row's factor.
template <typename T>
__device__ __forceinline__ float load_query(const Problem& problem, const T* source,
                                            float4* target) {
  // Rows::multiply() reads pairs of quads.
  const u32 quads = ceil_div(problem.dimension, 8u) * 2;
  constexpr u32 BATCH = SUBTILES * THREAD_ROWS < 4 ? 2 : 4;
  static_assert(SUBTILES * ROW_LANES % (BATCH * OWNERS) == 0, "batches stay within the row");
  u32 largest = 0;
#pragma unroll 1
  for (u32 first = threadIdx.x % OWNERS; first < quads; first += BATCH * OWNERS) {
    float4 x[BATCH];
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i) {
      x[i] = load_channels(source, (first + i * OWNERS) * 4, problem.dimension, problem.aligned);
    }
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i) {
      target[first + i * OWNERS] = x[i];
      largest = max(largest, largest_magnitude(x[i]));
    }
  }
  const QueryScale scale(problem, lanes_max(largest, OWNERS));
#pragma unroll 1
  for (u32 quad = threadIdx.x % OWNERS; quad < quads; quad += OWNERS) {
    target[quad] = scale.apply(target[quad]);
  }
  return scale.factor;
}

// The online softmax and output of a thread's rows.
struct Rows {
  float4 sums[SUBTILES][THREAD_ROWS] = {};
  // The tile's products with four keys, and later its weighted sums in four channels.
  float4 tile[THREAD_ROWS] = {};
  float largest[THREAD_ROWS];
  float total[THREAD_ROWS] = {};  // This thread's share.
  float rescale[THREAD_ROWS];

  __device__ __forceinline__ Rows() {
#pragma unroll
    for (float& value : largest) value = LOWEST_PRODUCT;
  }

  // Adds the first `channels` of the shared subtile, which is `subtile` of K, to the products.
  __device__ __forceinline__ void multiply(Shared& shared, u32 subtile, u32 channels) {
#pragma unroll 1
    for (u32 pair = 0; pair < ceil_div(channels, 8u); ++pair) {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32 quad = 2 * pair + half;
        float4 keys[4];
#pragma unroll
        for (u32 j = 0; j < 4; ++j) keys[j] = shared.subtile_at(row_lane() * 4 + j, quad);
#pragma unroll
        for (u32 r = 0; r < THREAD_ROWS; ++r) {
          const float4 query = shared.queries[block_row(r)][subtile * ROW_LANES + quad];
          tile[r] = {dot_add(query, keys[0], tile[r].x), dot_add(query, keys[1], tile[r].y),
                     dot_add(query, keys[2], tile[r].z), dot_add(query, keys[3], tile[r].w)};
        }
      }
    }
  }

  // Applies the soft cap and the masks to the tile from `first_key`. `visible` and `factor` are
  // values of each row's owners.
  template <typename T>
  __device__ __forceinline__ void mask(const Problem& problem, const Head& head, u32 first_row,
                                       u32 first_key, Span visible, float factor) {
    const u32 key = first_key + row_lane() * 4;
    const auto column = [](int j) { return j; };
    const auto of_row = [&](u32 r) {
      return [&p = tile[r]](int j) -> float& {
        return j == 0 ? p.x : j == 1 ? p.y : j == 2 ? p.z : p.w;
      };
    };
    if (problem.adjusts_scores()) {
      // Each turn takes the first row and moves it to the end, so that the code appears once.
#pragma unroll 1
      for (u32 r = 0; r < THREAD_ROWS; ++r) {
        adjust_scores<T, 4>(problem, head, first_row + block_row(r), from_owner(factor, r),
                            LOWEST_PRODUCT, key, column, of_row(0));
        const float4 adjusted = tile[0];
#pragma unroll
        for (u32 next = 1; next < THREAD_ROWS; ++next) tile[next - 1] = tile[next];
        tile[THREAD_ROWS - 1] = adjusted;
      }
    }
#pragma unroll
    for (u32 r = 0; r < THREAD_ROWS; ++r) {
      const Span mine = {from_owner(visible.begin, r), from_owner(visible.end, r)};
      hide_outside<4>(mine, key, column, of_row(r));
    }
  }

  // Turns the products into shared weights. `owned_factor` is a value of each row's owners.
  __device__ __forceinline__ void weigh(Shared& shared, float owned_factor) {
#pragma unroll
    for (u32 r = 0; r < THREAD_ROWS; ++r) {
      const float4 p = tile[r];
      const float factor = from_owner(owned_factor, r);
      const float raised = max(largest[r], lanes_max(max(max(p.x, p.y), max(p.z, p.w)), ROW_LANES));
      const auto weight = [&](float product) { return fast_exp2((product - raised) * factor); };
      const float4 w = {weight(p.x), weight(p.y), weight(p.z), weight(p.w)};
      rescale[r] = weight(largest[r]);
      largest[r] = raised;
      total[r] = fmaf(total[r], rescale[r], (w.x + w.y) + (w.z + w.w));
      shared.weights[block_row(r)][row_lane()] = w;
      tile[r] = {};
    }
  }

  // A hidden value that is not finite gives NaN, even with its weight of zero. If that may have
  // happened, sums the tile again without such keys.
  __device__ __forceinline__ void leave_out_hidden(Shared& shared, u32 keys) {
    float any = 0.0f;
#pragma unroll
    for (const float4& part : tile) any += (part.x + part.y) + (part.z + part.w);
    if (any == any) return;
#pragma unroll
    for (float4& part : tile) part = {};
#pragma unroll 1
    for (u32 key = 0; key < keys; ++key) {
      const float4 value = shared.subtile_at(key, row_lane());
#pragma unroll
      for (u32 r = 0; r < THREAD_ROWS; ++r) {
        const float weight = reinterpret_cast<const float*>(shared.weights[block_row(r)])[key];
        if (weight != 0.0f) tile[r] = multiply_add(value, weight, tile[r]);
      }
    }
  }

  // Adds the weighted first `keys` of the shared subtile, which is `subtile` of V, to the sums.
  __device__ __forceinline__ void accumulate(Shared& shared, u32 subtile, u32 keys, bool masked) {
#pragma unroll 1
    for (u32 pair = 0; pair < ceil_div(keys, 8u); ++pair) {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32 quad = 2 * pair + half;
        float4 values[4];
#pragma unroll
        for (u32 j = 0; j < 4; ++j) values[j] = shared.subtile_at(quad * 4 + j, row_lane());
#pragma unroll
        for (u32 r = 0; r < THREAD_ROWS; ++r) {
          const float4 w = shared.weights[block_row(r)][quad];
          tile[r] = multiply_add(values[1], w.y, multiply_add(values[0], w.x, tile[r]));
          tile[r] = multiply_add(values[3], w.w, multiply_add(values[2], w.z, tile[r]));
        }
      }
    }
    if (masked) leave_out_hidden(shared, keys);
#pragma unroll
    for (u32 s = 0; s < SUBTILES; ++s) {
      if (opaque(subtile) != s) continue;
#pragma unroll
      for (u32 r = 0; r < THREAD_ROWS; ++r) {
        sums[s][r] = multiply_add(sums[s][r], rescale[r], tile[r]);
      }
    }
#pragma unroll
    for (float4& part : tile) part = {};
  }

  // Puts the sums where the queries were, and returns the softmax of the row that this lane owns.
  __device__ __forceinline__ Partial hand_to_owners(Shared& shared, float factor) const {
    Partial owned = {0.0f, factor, 0.0f};
    __syncwarp();
#pragma unroll
    for (u32 r = 0; r < THREAD_ROWS; ++r) {
      const float whole = lanes_sum(total[r], ROW_LANES);
      if (opaque(row_lane() / OWNERS) == r) owned = {largest[r], factor, whole};
#pragma unroll
      for (u32 subtile = 0; subtile < SUBTILES; ++subtile) {
        shared.queries[block_row(r)][subtile * ROW_LANES + row_lane()] = sums[subtile][r];
      }
    }
    __syncwarp();
    return owned;
  }
};

// Writes this owner's share of a row's `sums`, times `normalise`.
template <typename T>
__device__ __forceinline__ void store_row(const Problem& problem, const float4* sums,
                                          const Partial& softmax, float normalise, T* target) {
#pragma unroll 1
  for (u32 quad = threadIdx.x % OWNERS; quad * 4 < problem.value_dimension; quad += OWNERS) {
    store_channels(target, quad * 4, problem.value_dimension, problem.aligned,
                   softmax.total == 0.0f ? float4{} : sums[quad] * normalise);
  }
}

// How many subtiles cover `channels`. Even none take one.
__device__ __forceinline__ u32 subtiles_for(u32 channels) {
  return SUBTILES == 1 ? 1 : max(ceil_div(channels, SUBTILE_CHANNELS), 1u);
}

// Has the whole block compute BLOCK_ROWS rows over its split of the keys. With one split, it writes
// the output. With more, `out` takes weighted sums in f32 and `partials` the rest.
template <typename T>
__device__ __forceinline__ void attend(Shared& shared, const Problem& problem, const T* q,
                                       const T* k, const T* v, void* out, Partial* partials,
                                       const SplitK& split, u64 head_index, u32 first_row) {
  const Head head(problem, head_index);
  if (first_row >= head.rows(problem)) return;
  const u32 key_steps = subtiles_for(problem.dimension);
  const u32 steps = key_steps + subtiles_for(problem.value_dimension);
  float4* owned_quads = shared.queries[threadIdx.x / OWNERS];
  const auto start = [&](const Strides& strides) {
    return problem.block_table ? head.index * strides.head : head.first_key(strides);
  };
  const T* keys = k + start(problem.k);
  const T* values = v + start(problem.v);
  const Span span = split.keys(problem, head, first_row, BLOCK_ROWS);
  const Span unmasked = head.unmasked(problem, first_row, BLOCK_ROWS);
  const u32 owned_row = first_row + threadIdx.x / OWNERS;
  const Span visible = head.visible(problem, owned_row);
  const bool warp_has_rows = first_row + threadIdx.x / WARP * (WARP / OWNERS) < head.rows(problem);

  SubtileInFlight<T> next;
  next.fetch(problem, head, true, keys, span.begin, span.end, 0);
  const float factor =
      load_query(problem, held(q + head.row(problem, problem.q, owned_row)), owned_quads);
  Rows rows;
  // Each tile takes `key_steps` through K, and the rest through V.
  for (u32 next_key = span.begin, next_step = 0; next_key < span.end;) {
    const u32 first_key = next_key;
    const u32 step = next_step;
    if (++next_step == steps) next_step = 0, next_key += TILE_KEYS;
    const bool in_k = next_step < key_steps;
    next.publish(shared);
    next.fetch(problem, head, in_k, in_k ? keys : values, next_key, span.end,
               in_k ? next_step : next_step - key_steps);
    if (!warp_has_rows) continue;
    if (step >= key_steps) {
      const u32 count = min(span.end - first_key, TILE_KEYS);
      rows.accumulate(shared, step - key_steps, count, !unmasked.covers(first_key, count));
      continue;
    }
    rows.multiply(shared, step, min(problem.dimension - step * SUBTILE_CHANNELS, SUBTILE_CHANNELS));
    if (step + 1 == key_steps) {
      if (!unmasked.covers(first_key, TILE_KEYS)) {
        rows.mask<T>(problem, head, first_row, first_key, visible, factor);
      }
      rows.weigh(shared, weight_factor(problem, factor));
    }
  }

  const Partial softmax = rows.hand_to_owners(shared, weight_factor(problem, factor));
  if (owned_row >= head.rows(problem)) return;
  const bool leads = threadIdx.x % OWNERS == 0;
  if (partials) {
    const u64 piece = split.piece(problem, head_index, owned_row);
    if (leads) partials[piece] = softmax;
    store_row(problem, owned_quads, softmax, 1.0f,
              static_cast<float*>(out) + piece * problem.value_dimension);
  } else {
    if (leads) head.store_log_sum_exp(problem, owned_row, softmax.offset(), softmax.total);
    store_row(problem, owned_quads, softmax, 1.0f / softmax.total,
              static_cast<T*>(out) + head.row(problem, problem.out, owned_row));
  }
}

}  // namespace tiled

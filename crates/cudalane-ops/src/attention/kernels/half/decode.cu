// 16-bit attention on mma.sync for a few rows: the query heads of a group, at one or two positions.
//
// Block (x, y, z) takes eight rows of a head, and the y-th split of its keys. The blocks along z
// are a cluster, whose warps take the split's steps of keys in turn. So the work is even whatever
// the entry's length is. The warps' results are joined in shared memory, and then the blocks'.
//
// K and V go straight from global memory to the registers that mma.sync reads, 16 bytes at a time.
// That works because a product may take channels in any order, if both operands agree. With
// g = lane / 4 and t = lane % 4:
//
//   scores = Q · Kᵀ           a lane loads vector t of each 32 channels, of row g and of key g
//   sumsᵀ += Vᵀ · weightsᵀ    it loads vector g of each 64 channels, of keys 2t, 2t + 1, 2t + 8 and
//                             2t + 9, and gets those channels' sums for rows 2t and 2t + 1
//
// A short call is all latency. So before the previous kernel has finished, a block guesses the
// entry's sizes and its first pages from the tables as they stand, and prefetches that K and V.
// Afterwards it loads Q, K and V by the guess and reads the tables again, all in one round trip.
//
// The build defines ELEMENT, CHANNELS and MOST_WARPS.

#include "exact.cuh"
#include "join.cuh"
#include "mma_half.cuh"

constexpr int BLOCK_ROWS = MMA_N;
// A chunk of keys is aligned to its size, and lies on one page.
constexpr int CHUNK = MMA_K_F16;
constexpr int CHUNKS = CHANNELS == PANEL ? 2 : 1;
constexpr int STEP_KEYS = CHUNKS * CHUNK;
constexpr int ROW_VECTORS = CHANNELS / (ROW_LANES * VECTOR);

__device__ __forceinline__ u32 lane_g() { return threadIdx.x % WARP / ROW_LANES; }
__device__ __forceinline__ u32 lane_t() { return threadIdx.x % ROW_LANES; }

// Reads past the L1 cache, which would keep a word that the previous kernel has yet to write.
__device__ __forceinline__ u32 peek(const u32* word) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

// Leaves `vector` as it is unless `is_wanted`.
__device__ __forceinline__ void load_if(bool is_wanted, uint4& vector, const ELEMENT* source) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.u32 wanted, %5, 0;\n"
      "@wanted ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];\n"
      "}"
      : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w)
      : "l"(source), "r"(u32{is_wanted})
      : "memory");
}

// Head's constructor for tables that may still be changing. It stays within the arrays, and gives
// at least one query.
__device__ __forceinline__ Head guess_head(const Problem& problem, int number) {
  Head head;
  head.index = problem.heads_per_batch.take(number);
  head.batch = number;
  head.first_query = 0, head.queries = problem.queries, head.keys = problem.keys;
  if (problem.key_lengths) head.keys = min(peek(problem.key_lengths + number), head.keys);
  if (problem.query_offsets) {
    const u32 begin = peek(problem.query_offsets + number);
    const u32 end = min(peek(problem.query_offsets + number + 1), problem.packed_queries);
    head.first_query = min(begin, problem.packed_queries - 1);
    head.queries = min(max(end, head.first_query + 1) - head.first_query, head.queries);
  }
  return head;
}

// The pages of a step's chunks. Without a block table, each batch entry is one page.
struct Pages {
  u32 numbers[CHUNKS];

  Pages() = default;

  __device__ __forceinline__ Pages(const Problem& problem, u32 entry, u32 first_key) {
    const u32* row = problem.block_table + u64{entry} * problem.table_width;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int key = min(first_key + chunk * CHUNK, problem.keys - 1);
      numbers[chunk] = entry;
      if (problem.block_table) numbers[chunk] = peek(row + problem.page_size.divide(key));
    }
  }

  __device__ __forceinline__ bool operator==(const Pages& other) const {
    return (numbers[0] == other.numbers[0]) & (numbers[CHUNKS - 1] == other.numbers[CHUNKS - 1]);
  }
};

// The keys that a warp takes at once.
struct Step {
  // The first key of each chunk, in K and in V.
  const ELEMENT* k[CHUNKS];
  const ELEMENT* v[CHUNKS];
  // A bit for each key that the block takes.
  u32 used;

  Step() = default;

  __device__ __forceinline__ Step(const Problem& problem, const Arrays& arrays, u32 head, Span keys,
                                  u32 first_key, const Pages& pages) {
    const auto below = [&](u32 key) { return __funnelshift_lc(~0u, 0, key - min(key, first_key)); };
    used = below(keys.end) & ~below(keys.begin);
    const u32 last_page = problem.block_table ? problem.last_page : ~0u;
    const u32 page_size = problem.block_table ? problem.page_size.value : 0;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int key = first_key + chunk * CHUNK;
      const u32 slot = key - problem.page_size.divide(key) * page_size;
      const u32 page = min(pages.numbers[chunk], last_page);
      const auto offset = [&](const Strides& strides) {
        return page * strides.batch + head * strides.head + u64{slot} * key_stride(strides);
      };
      k[chunk] = arrays.k + offset(problem.k);
      v[chunk] = arrays.v + offset(problem.v);
    }
  }

  // The host sees to it that a chunk's offsets fit in 32 bits.
  static __device__ __forceinline__ u32 key_stride(const Strides& strides) {
    return strides.position;
  }

  // Brings K and V into the L2 cache.
  __device__ __forceinline__ void prefetch(const Problem& problem) const {
    const bool is_k = threadIdx.x % WARP < CHUNK;
    const u32 key = threadIdx.x % CHUNK, offset = key * key_stride(is_k ? problem.k : problem.v);
    const u32 channels = is_k ? problem.dimension : problem.value_dimension;
#pragma unroll
    for (int i = 0; i < CHUNKS * PANELS; ++i) {
      const int chunk = i / PANELS, channel = i % PANELS * PANEL;
      if ((used >> (chunk * CHUNK + key) & 1) && channel < channels) {
        const ELEMENT* row = (is_k ? k[chunk] : v[chunk]) + offset;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + channel));
      }
    }
  }
};

// A lane's part of one row of Q or K. It starts as zeros, which remain past the dimension. A key
// that is not used leaves an earlier one in its place, in K and V alike, and its score is hidden.
struct RowFragment {
  uint4 vectors[ROW_VECTORS] = {};

  // `first` is the lane's first vector.
  __device__ __forceinline__ void load(const Problem& problem, const ELEMENT* first, bool is_used) {
#pragma unroll
    for (int i = 0; i < ROW_VECTORS; ++i) {
      const int channel = i * ROW_LANES * VECTOR;
      load_if(is_used & (channel + lane_t() * VECTOR < problem.dimension), vectors[i],
              first + channel);
    }
  }
};

struct Keys {
  RowFragment rows[2 * CHUNKS];

  __device__ __forceinline__ void load(const Problem& problem, const Step& step) {
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) {
      const u32 offset = (i % 2 * 8 + lane_g()) * Step::key_stride(problem.k) + lane_t() * VECTOR;
      rows[i].load(problem, step.k[i / 2] + offset, step.used >> lane_g() & 1u << 8 * i);
    }
  }

  // The lower half of each product's rows is unused.
  __device__ __forceinline__ void score(const RowFragment& query,
                                        float (&scores)[2 * CHUNKS][4]) const {
#pragma unroll
    for (int vector = 0; vector < ROW_VECTORS; ++vector) {
#pragma unroll
      for (int i = 0; i < 2 * CHUNKS; ++i) {
        const uint4 a = query.vectors[vector], b = rows[i].vectors[vector];
        mma_half<ELEMENT>(scores[i], {a.x, 0, a.y, 0}, b.x, b.y);
        mma_half<ELEMENT>(scores[i], {a.z, 0, a.w, 0}, b.z, b.w);
      }
    }
  }
};

// sums[panel][j] has channels 2j and 2j + 1 of the lane's vector, each for two rows.
using Sums = float[PANELS][4][4];

struct Values {
  uint4 vectors[CHUNKS][4][PANELS] = {};

  __device__ __forceinline__ void load(const Problem& problem, const Step& step) {
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; ++i) {
      const u32 key = lane_column() + Column{}(i % 4), channel = lane_g() * VECTOR;
      const ELEMENT* first = step.v[i / 4] + (key * Step::key_stride(problem.v) + channel);
      const bool is_used = step.used >> lane_column() & 1u << Column{}(i);
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        load_if(is_used & (panel * PANEL + channel < problem.value_dimension),
                vectors[i / 4][i % 4][panel], first + panel * PANEL);
      }
    }
  }

  __device__ __forceinline__ void add(const float (&weights)[2 * CHUNKS][4], Sums& sums) const {
    constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const u32 b0 = narrow_pair<ELEMENT>(weights[2 * chunk][0], weights[2 * chunk][1]);
      const u32 b1 = narrow_pair<ELEMENT>(weights[2 * chunk + 1][0], weights[2 * chunk + 1][1]);
#pragma unroll
      for (int i = 0; i < 4 * PANELS; ++i) {
        const auto pair = [&](int first, u32 halves) {
          return __byte_perm((&vectors[chunk][first][i / 4].x)[i % 4],
                             (&vectors[chunk][first + 1][i / 4].x)[i % 4], halves);
        };
        const u32 a[] = {pair(0, LOW_HALVES), pair(0, HIGH_HALVES), pair(2, LOW_HALVES),
                         pair(2, HIGH_HALVES)};
        mma_half<ELEMENT>(sums[i / 4][i % 4], a, b0, b1);
      }
    }
  }
};

// `rescale` is that of row g.
__device__ __forceinline__ void rescale_sums(Sums& sums, float rescale) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float of_row = __shfl_sync(ALL_LANES, rescale, (lane_column() + row) * ROW_LANES);
#pragma unroll
    for (int i = 0; i < 8 * PANELS; ++i) sums[i / 8][i / 2 % 4][i % 2 * 2 + row] *= of_row;
  }
}

// Stores a warp's result for each of `rows` rows, `step` parts apart.
__device__ __forceinline__ void store_parts(Part* parts, u32 step, u32 rows, const Sums& sums,
                                            Weights weights) {
  weights.total = lanes_sum(weights.total, ROW_LANES);
  if (lane_g() < rows && lane_t() == 0) parts[lane_g() * step].weights = weights;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (lane_column() + row >= rows) break;
    float* to = parts[(lane_column() + row) * step].sums + lane_g() * VECTOR;
#pragma unroll
    for (int i = 0; i < 2 * PANELS; ++i) {
      const float (&low)[4] = sums[i / 2][i % 2 * 2], (&high)[4] = sums[i / 2][i % 2 * 2 + 1];
      *reinterpret_cast<float4*>(to + i / 2 * PANEL + i % 2 * 4) = {low[row], low[row + 2],
                                                                    high[row], high[row + 2]};
    }
  }
}

// Shared memory has a Part for each row and warp, and then those that exchange() receives. A
// cluster has a power of two of blocks.
extern "C" __global__ void __launch_bounds__(MOST_WARPS* WARP, 1)
    attention_half_decode(const Problem problem, const ELEMENT* q, const ELEMENT* k,
                          const ELEMENT* v, void* out, Partial* partials, const SplitK split) {
  extern __shared__ Part parts[];
  const Arrays arrays = {q, k, v, out, partials, split};
  const u32 warp = warp_uniform(threadIdx.x / WARP), warps = blockDim.x / WARP;
  const u32 block = blockIdx.z, blocks = gridDim.z;
  allow_next_kernel();
  __shared__ Inbox inbox;
  if (blocks > 1 && threadIdx.x == 0) inbox.init();
  if (blocks > 1) arrive_at_cluster();

  const u32 head_blocks = ceil_div<u32>(problem.rows, BLOCK_ROWS);
  const u32 number = blockIdx.x / head_blocks, first_row = blockIdx.x % head_blocks * BLOCK_ROWS;
  const u32 stride = warps * blocks * STEP_KEYS;
  const u32 turn = (warp * blocks + block) * STEP_KEYS;
  const u32 row = first_row + lane_g();
  Head head = guess_head(problem, number);
  if (blocks > 1) wait_for_cluster();

  Span keys, visible;
  u32 first_key;
  void* destination;  // Of this warp's first own row. It is found while the loads are in flight.
  RowFragment query;
  Keys key_rows;
  Values value_rows;
  Pages next_pages;
  for (;;) {
    keys = split.keys(problem, head, first_row, BLOCK_ROWS);
    first_key = keys.begin / STEP_KEYS * STEP_KEYS + turn;
    const Pages pages(problem, head.batch, first_key);
    const Step step(problem, arrays, head.index, keys, first_key, pages);
    const ELEMENT* query_row = q + head.row(problem, problem.q, row) + lane_t() * VECTOR;
    query = {}, key_rows = {}, value_rows = {};
    step.prefetch(problem);
    wait_for_previous_kernel();

    const Pages actual_pages(problem, head.batch, first_key);
    query.load(problem, query_row, true);
    key_rows.load(problem, step);
    value_rows.load(problem, step);
    next_pages = Pages(problem, head.batch, first_key + stride);
    const Entry actual(problem, head.batch);
    visible = visible_among(problem, head, row, keys);
    destination = arrays.destination(problem, head, first_row + warp * blocks + block);
    const bool is_right = (actual.keys == head.keys) & (actual.first_query == head.first_query) &
                          (actual.queries == head.queries) & (actual_pages == pages);
    static_cast<Entry&>(head) = actual;
    if (first_row >= head.rows(problem)) return;
    if (is_right) break;
  }

  const float factor = score_factor(problem);
  Weights weights;
  Sums sums = {};
  for (bool has_step = first_key < keys.end; has_step;) {
    float scores[2 * CHUNKS][4] = {};
    key_rows.score(query, scores);
    const u32 first_column = first_key + lane_column();
    first_key += stride;
    has_step = first_key < keys.end;
    Step step;
    if (has_step) {
      step = Step(problem, arrays, head.index, keys, first_key, next_pages);
      next_pages = Pages(problem, head.batch, first_key + stride);
      key_rows.load(problem, step);
    }
    const RowOf row_scores = {scores[0], 0};
    apply_masks<4 * CHUNKS>(problem, head, row, visible, first_column, Column{}, row_scores);
    rescale_sums(sums, weigh<4 * CHUNKS, false>(weights, factor, row_scores));
    value_rows.add(scores, sums);
    if (has_step) value_rows.load(problem, step);
  }

  const u32 rows = min(head.rows(problem) - first_row, BLOCK_ROWS);
  store_parts(parts + warp, warps, rows, sums, weights);
  __syncthreads();

  const Part* own_parts = parts;
  const u32 count = blocks > 1 ? blocks : warps;
  if (blocks > 1) {
    Part* received = parts + min(problem.rows, BLOCK_ROWS) * warps;
    exchange(inbox, parts, received, rows, factor);
    own_parts = received;
  }
#pragma unroll 1
  for (u32 own = warp; own * blocks + block < rows; own += warps) {
    const u32 own_row = first_row + own * blocks + block;
    const WarpRow result = join(own_parts + own * count, count, factor);
    const bool stands = is_sound<WarpRow::LENGTH>(problem, head, own_row, keys, result,
                                                  [&](int i) { return result.sums[i]; });
    if (__builtin_expect(own != warp, 0)) destination = arrays.destination(problem, head, own_row);
    if (__builtin_expect(__all_sync(ALL_LANES, stands), 1)) {
      arrays.store_row(problem, head, own_row, destination, result, factor);
    } else {
      redo_row(problem, arrays, head, own_row, keys);
    }
  }
  if (blocks > 1) wait_for_cluster();
}

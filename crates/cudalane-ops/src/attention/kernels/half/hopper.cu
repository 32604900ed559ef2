// 16-bit attention on wgmma, in the manner of FlashAttention-3.
//
// A block stays on its multiprocessor and takes one task after another: BLOCK_ROWS queries of one
// query head, against the tiles of keys that they see.
//
//   warp 0      finds the next task, posts it, and loads its Q and K by TMA
//   warp 1      loads V, and zeroes whatever of it lies outside the entry's keys
//   consumers   each a warpgroup with 64 of the queries
//
// In one step a consumer starts Q·Kᵀ for the next tile and weights·V for the last, then starts the
// softmax of the former while the latter finishes. The next tile may be another task's, so nothing
// drains between tasks. Consumers take turns to start their products, which keeps the tensor cores
// busy with one's while the others are in their softmax.
//
// The build defines ELEMENT, CHANNELS, TILE_KEYS, CONSUMERS, STAGES and Q_STAGES.

#include "row_tile.cuh"
#include "tensor_map.cuh"
#include "wgmma_half.cuh"

constexpr int BLOCK_ROWS = CONSUMERS * WGMMA_ROWS;
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;
constexpr int Q_PANEL_BYTES = BLOCK_ROWS * SWIZZLE_ROW_BYTES;
constexpr int PANEL_BYTES = TILE_KEYS * SWIZZLE_ROW_BYTES;
constexpr int TILE_BYTES = PANELS * PANEL_BYTES;
// Three consumers have no registers to spare for a soft cap.
constexpr bool CAPS = CONSUMERS == 2;
// A task is read until its results are stored, which is before the second after it gives up its Q.
constexpr int POSTED_TASKS = 4;
static_assert(POSTED_TASKS >= Q_STAGES + 2);

// Tasks are in the order of Placement, over query heads.
struct Schedule {
  u32 query_heads;  // Over the whole batch.
  u32 section_heads;
  u32 head_tasks;
  u32 box_keys;  // The keys in one TMA copy. They divide a tile, and a page.
};

struct Task {
  Head head;
  u32 member;       // Of the group of query heads.
  int first_query;  // Tasks are aligned to the last query, so this can be negative.
  u32 first_key;
  u32 tiles;  // Zero says that there are no more tasks.
};

// Buffers that TMA fills and consumers empty.
template <int LENGTH>
struct Ring {
  Mbarrier full[LENGTH];
  Mbarrier empty[LENGTH];

  __device__ __forceinline__ void init(u32 readers) {
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) full[i].init(1), empty[i].init(readers);
  }

  // Each reading warp calls this.
  __device__ __forceinline__ void release(RingPosition<LENGTH>& at) {
    if (threadIdx.x % WARP == 0) empty[at.stage].arrive();
    at.advance();
  }

  // The same where each thread is a reader. racecheck does not let one answer for the others.
  __device__ __forceinline__ void release_by_thread(RingPosition<LENGTH>& at) {
    empty[at.stage].arrive();
    at.advance();
  }
};

struct Shared {
  u8 q[Q_STAGES][PANELS * Q_PANEL_BYTES];
  u8 k[STAGES][TILE_BYTES];
  u8 v[STAGES][TILE_BYTES];
  Task tasks[POSTED_TASKS];
  Ring<Q_STAGES> q_ring;
  Ring<STAGES> k_ring, v_ring;
  Mbarrier posted[Q_STAGES];  // Tells the warp that loads V of a task before its Q arrives.
  Mbarrier landed;            // Takes the place of v_ring.full for a tile that needs zeroing.
};

// A tensor map has one entry on an axis that is broadcast.
__device__ __forceinline__ int coordinate(u64 stride, u64 index) { return stride ? index : 0; }

// The task with this number. It has no tiles if its entry has too few queries for it.
__device__ __forceinline__ Task find_task(const Problem& problem, const Schedule& schedule,
                                          u32 number) {
  const Placement placement(number, schedule.query_heads, schedule.section_heads,
                            schedule.head_tasks);
  int head = placement.head;
  Task task;
  task.member = problem.group.take(head);
  task.head = Head(problem, head);
  const int end_query = task.head.queries - placement.rank * BLOCK_ROWS;
  task.first_query = end_query - BLOCK_ROWS;
  const u32 begin = task.head.visible_to_query(problem, max(task.first_query, 0)).begin;
  const u32 end = task.head.visible_to_query(problem, end_query - 1).end;
  task.first_key = begin / TILE_KEYS * TILE_KEYS;
  task.tiles = end_query > 0 ? max(ceil_div<u32>(end - task.first_key, TILE_KEYS), 1u) : 0;
  return task;
}

// Loads the tile of K or V that starts at `first_key`, once its buffer is empty. Each of the first
// lanes copies one box.
__device__ __forceinline__ void load_keys(const Problem& problem, u32 box_keys,
                                          const TensorMap& map, const Strides& strides,
                                          const Head& head, u32 first_key, u8* tile,
                                          Mbarrier& empty, u32 empty_parity, Mbarrier& full) {
  const u32 first = threadIdx.x % WARP * box_keys;
  int position = first_key + first, outer = head.batch;
  if (problem.block_table && first < TILE_KEYS) {
    outer = min(problem.page(head.batch, position), problem.last_page);
    int page = position;
    position = problem.page_size.take(page);
  }
  empty.wait(empty_parity);
  if (first == 0) full.arrive_expecting(TILE_BYTES);
  __syncwarp();
  if (first >= TILE_KEYS) return;
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    const int at[] = {panel * PANEL, position, coordinate(strides.head, head.index),
                      coordinate(strides.batch, outer)};
    load_tile(shared_address(tile) + panel * PANEL_BYTES + first * SWIZZLE_ROW_BYTES, map, at,
              full);
  }
}

// The number of this block's next task. Without a counter, blocks sweep to and fro, so that one
// which had a long task gets a short one.
__device__ __forceinline__ u32 next_number(u32* counter, u32 round) {
  if (!counter) return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  return gridDim.x + warp_uniform(threadIdx.x == 0 ? atomicAdd(counter, 1) : 0);
}

__device__ __forceinline__ void load_queries_and_keys(const Problem& problem,
                                                      const Schedule& schedule, u32* counter,
                                                      const TensorMap& q_map,
                                                      const TensorMap& k_map, Shared& shared) {
  RingPosition<Q_STAGES> q;
  RingPosition<STAGES> k;
  u32 posts = 0;
  for (u32 round = 0, number = blockIdx.x;; number = next_number(counter, ++round)) {
    const bool is_over = number >= schedule.query_heads * schedule.head_tasks;
    Task task = {};
    if (!is_over) task = find_task(problem, schedule, number);
    if (!is_over && task.tiles == 0) continue;

    shared.q_ring.empty[q.stage].wait(q.parity ^ 1);
    if (threadIdx.x == 0) {
      Mbarrier& full = shared.q_ring.full[q.stage];
      shared.tasks[posts % POSTED_TASKS] = task;
      shared.posted[q.stage].arrive();
      full.arrive_expecting(is_over ? 0 : sizeof(shared.q[0]));
      const u64 query_head = task.head.index * problem.group.value + task.member;
#pragma unroll
      for (int panel = 0; panel < PANELS && !is_over; ++panel) {
        const int at[] = {panel * PANEL, static_cast<int>(task.head.first_query) + task.first_query,
                          coordinate(problem.q.head, query_head),
                          coordinate(problem.q.batch, task.head.batch)};
        load_tile(shared_address(shared.q[q.stage]) + panel * Q_PANEL_BYTES, q_map, at, full);
      }
    }
    if (is_over) return;
    q.advance(), ++posts;
#pragma unroll 1
    for (u32 tile = 0; tile < task.tiles; ++tile, k.advance()) {
      load_keys(problem, schedule.box_keys, k_map, problem.k, task.head,
                task.first_key + tile * TILE_KEYS, shared.k[k.stage], shared.k_ring.empty[k.stage],
                k.parity ^ 1, shared.k_ring.full[k.stage]);
    }
  }
}

// Unused parts of a cache may hold anything. Zeros keep them from the slow path.
__device__ __forceinline__ void zero_outside(Span used, u32 first_key, u8* tile) {
  constexpr u32 ROW_VECTORS = PANEL / VECTOR;
#pragma unroll 4
  for (u32 i = threadIdx.x % WARP; i < TILE_BYTES / sizeof(uint4); i += WARP) {
    const u32 key = first_key + i / ROW_VECTORS % TILE_KEYS;
    if (!used.covers(key, 1)) reinterpret_cast<uint4*>(tile)[i] = {};
  }
  publish_to_wgmma();
  __syncwarp();
}

__device__ __forceinline__ void load_values(const Problem& problem, u32 box_keys,
                                            const TensorMap& v_map, Shared& shared) {
  RingPosition<Q_STAGES> q;
  RingPosition<STAGES> v;
  RingPosition<1> landing;
  for (u32 posts = 0;; ++posts) {
    shared.posted[q.stage].wait(q.parity);
    const Task task = shared.tasks[posts % POSTED_TASKS];
    if (task.tiles == 0) return;
    shared.q_ring.release_by_thread(q);
    // TMA itself gives zeros past the end of a plain array.
    const bool is_cache = problem.key_lengths || problem.block_table;
    const Span used = {task.head.visible_to_query(problem, 0).begin, task.head.keys};
#pragma unroll 1
    for (u32 tile = 0; tile < task.tiles; ++tile, v.advance()) {
      const u32 first_key = task.first_key + tile * TILE_KEYS;
      const bool is_partial = is_cache && !used.covers(first_key, TILE_KEYS);
      Mbarrier& full = shared.v_ring.full[v.stage];
      load_keys(problem, box_keys, v_map, problem.v, task.head, first_key, shared.v[v.stage],
                shared.v_ring.empty[v.stage], v.parity ^ 1, is_partial ? shared.landed : full);
      if (!is_partial) continue;
      shared.landed.wait(landing.parity);
      landing.advance();
      zero_outside(used, first_key, shared.v[v.stage]);
      if (threadIdx.x % WARP == 0) full.arrive();
    }
  }
}

// tanh(x / (2 log2(e))) to within 2^-22, which is enough unless a huge soft cap multiplies it.
__device__ __forceinline__ float fast_tanh(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(fast_exp2(x) + 1.0f));
  return fmaf(reciprocal, -2.0f, 1.0f);
}

// The order in which consumers start their products.
struct Turns {
  u32 consumer;

  __device__ __forceinline__ void wait() const { named_barrier_sync(1 + consumer, 2 * WARPGROUP); }

  __device__ __forceinline__ void pass() const {
    named_barrier_arrive(consumer + 1 == CONSUMERS ? 1 : 2 + consumer, 2 * WARPGROUP);
  }
};

// The first of this warp's queries, counted from its task's first.
__device__ __forceinline__ int warp_query() { return (threadIdx.x - WARPGROUP) / WARP * TILE_ROWS; }

// Queries before the entry's first count as that one.
__device__ __forceinline__ Span visible_to(const Problem& problem, const Task& task, int query) {
  return task.head.visible_to_query(problem, max(task.first_query + warp_query() + query, 0));
}

__device__ __forceinline__ void store_task(const Problem& problem, const Arrays& arrays,
                                           const Task& task, float (&sums)[CHANNELS / 2],
                                           const Weights (&weights)[2]) {
  const Head head = task.head;
  const u32 group = problem.group.value;
  const int first_query = task.first_query + warp_query();
  const u32 first_row = first_query * group + task.member;
  const Span keys = {0, head.keys};
  u32 unsound = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = threadIdx.x % WARP / ROW_LANES + 8 * half;
    const u32 row = first_query + query < 0 ? NO_ROW : first_row + query * group;
    unsound |= store_rows(problem, arrays, head, row, keys, {sums, half}, weights[half], 1.0f)
               << 8 * half;
  }
  redo_rows(problem, arrays, head, unsound, first_row, group, keys);
}

__device__ __forceinline__ void consume(const Problem& problem, const Arrays& arrays,
                                        Shared& shared) {
  const Turns turns = {warp_uniform(threadIdx.x / WARPGROUP - 1)};
  const float factor = (problem.softcap != 0.0f ? problem.softcap : problem.scale) * LOG2_E;
  const u32 first_queries =
      tile_descriptor(shared_address(shared.q) + turns.consumer * WGMMA_ROWS * SWIZZLE_ROW_BYTES);
  const u32 first_keys = tile_descriptor(shared_address(shared.k));
  const u32 first_values = panels_descriptor(shared_address(shared.v), PANEL_BYTES);

  RingPosition<Q_STAGES> q;
  RingPosition<STAGES> k, v;
  float scores[TILE_KEYS / 2], sums[CHANNELS / 2];
  u32 operands[TILE_KEYS / DEPTH][4];

  const auto start_scores = [&] {
    const u32 a = first_queries + q.stage * (sizeof(shared.q[0]) / 16);
    const u32 b = first_keys + k.stage * (TILE_BYTES / 16);
    wgmma_begin(scores);
#pragma unroll
    for (int step = 0; step < CHANNELS / DEPTH; ++step) {
      const u32 panel = step / 4, within = descriptor_step(step % 4);
      wgmma_half<ELEMENT>(scores, a + panel * (Q_PANEL_BYTES / 16) + within,
                          b + panel * (PANEL_BYTES / 16) + within, step > 0);
    }
    wgmma_commit();
  };
  const auto start_sums = [&](bool accumulate) {
    shared.v_ring.full[v.stage].wait(v.parity);
    const u32 b = first_values + v.stage * (TILE_BYTES / 16);
    pin_registers(operands);
    wgmma_begin(sums);
#pragma unroll
    for (int step = 0; step < TILE_KEYS / DEPTH; ++step) {
      wgmma_half<ELEMENT, MN_MAJOR>(sums, operands[step], b + transposed_descriptor_step(step),
                                    accumulate || step > 0);
    }
    wgmma_commit();
  };

  // These describe the task whose scores are next.
  u32 posts = 0, tiles_left = 0, key = 0;
  Span unmasked = {};
  Weights weights[2], finished[2];
  const auto take_task = [&] {
    shared.q_ring.full[q.stage].wait(q.parity);
    const Task& task = shared.tasks[posts++ % POSTED_TASKS];
    tiles_left = warp_uniform(task.tiles), key = task.first_key;
    unmasked = {warp_uniform(visible_to(problem, task, TILE_ROWS - 1).begin),
                warp_uniform(visible_to(problem, task, 0).end)};
#pragma unroll
    for (int half = 0; half < 2; ++half) finished[half] = weights[half], weights[half] = {};
    if (tiles_left != 0) shared.k_ring.full[k.stage].wait(k.parity);
  };
  float rescales[2];
  const auto softmax = [&] {
    shared.k_ring.release(k);
    if (--tiles_left == 0) shared.q_ring.release_by_thread(q);
    if (CAPS && problem.softcap != 0.0f) {
      const float to_argument = problem.scale * problem.softcap_reciprocal * (2.0f * LOG2_E);
#pragma unroll
      for (float& score : scores) score = fast_tanh(score * to_argument);
    }
    if (!unmasked.covers(key, TILE_KEYS)) {
      const Task& task = shared.tasks[(posts - 1) % POSTED_TASKS];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Span visible = visible_to(problem, task, threadIdx.x % WARP / ROW_LANES + 8 * half);
        hide_outside<TILE_KEYS / 4>(visible, key + lane_column(), Column{}, RowOf{scores, half});
      }
    }
    key += TILE_KEYS;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rescales[half] = weigh<TILE_KEYS / 4, true>(weights[half], factor, RowOf{scores, half});
    }
    if (tiles_left != 0) shared.k_ring.full[k.stage].wait(k.parity);
  };

  take_task();
  if (tiles_left == 0) return;
  if (turns.consumer == CONSUMERS - 1) turns.pass();
  turns.wait();
  start_scores();
  turns.pass();
  wgmma_wait<0>(scores);
  softmax();
  to_operands(scores, operands);

  for (bool accumulate = false;;) {
    const bool is_new = tiles_left == 0;
    if (is_new) take_task();
    const bool is_last = tiles_left == 0;
    if (is_last) {
      start_sums(accumulate);
      wgmma_wait<0>(sums);
    } else {
      turns.wait();
      start_scores();
      start_sums(accumulate);
      turns.pass();
      wgmma_wait<1>(scores);
      softmax();
      wgmma_wait<0>(sums);
      shared.v_ring.release(v);
      to_operands(scores, operands);
    }
    accumulate = !is_new;
    if (is_new) {
      store_task(problem, arrays, shared.tasks[(posts - 2) % POSTED_TASKS], sums, finished);
      if (is_last) break;
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) rescale_row({sums, half}, rescales[half]);
    }
  }
  if (turns.consumer == 0) turns.wait();
}

// `counter` is null, or zero at the start.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_half_hopper(const __grid_constant__ TensorMap q_map,
                          const __grid_constant__ TensorMap k_map,
                          const __grid_constant__ TensorMap v_map, const Problem problem,
                          const Schedule schedule, const ELEMENT* q, const ELEMENT* k,
                          const ELEMENT* v, ELEMENT* out, u32* counter) {
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  allow_next_kernel();
  if (threadIdx.x == 0) {
    q_map.prefetch(), k_map.prefetch(), v_map.prefetch();
    shared.q_ring.init((CONSUMER_WARPS + 1) * WARP);
    shared.k_ring.init(CONSUMER_WARPS);
    shared.v_ring.init(CONSUMER_WARPS);
#pragma unroll
    for (Mbarrier& posted : shared.posted) posted.init(1);
    shared.landed.init(1);
    publish_mbarriers();
  }
  __syncthreads();
  wait_for_previous_kernel();

  const u32 warp = warp_uniform(threadIdx.x / WARP);
  if (warp < WARPGROUP / WARP) {
    release_registers<CONSUMERS == 2 ? 40 : 32>();
    if (warp == 0) load_queries_and_keys(problem, schedule, counter, q_map, k_map, shared);
    if (warp == 1) load_values(problem, schedule.box_keys, v_map, shared);
  } else {
    claim_registers<CONSUMERS == 2 ? 232 : 160>();
    consume(problem, {q, k, v, out, nullptr, {1}}, shared);
  }
}

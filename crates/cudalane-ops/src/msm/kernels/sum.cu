// Sums the sorted entries into buckets, and the buckets into results.
//
// Defines: those of group.cuh, and MIN_BLOCKS.

#include "layout.cuh"
#include "team.cuh"

constexpr u32 THREADS = 128;
// A thread takes at least this many entries, and a team exactly this many carries.
constexpr u32 SHORTEST_CHUNK = 8, MERGED = 4;

__device__ __forceinline__ u32 thread_index() { return blockIdx.x * THREADS + threadIdx.x; }
__device__ __forceinline__ u32 team_index() { return thread_index() / TEAM; }

// Each thread sums an equal chunk of the entries, so no distribution of scalars unbalances them.
//
// A run of one key goes to its bucket if it has the key's first entry. Otherwise it is the thread's
// carry. Every thread writes the key of its carry, or NO_KEY.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    msm_accumulate(const Entry* __restrict__ entries, const u32* total,
                   const Affine* __restrict__ bases, Point* buckets, Point* carries, u32* keys) {
  const u32 len = *total, chunk = max(ceil_div(len, gridDim.x * THREADS), SHORTEST_CHUNK);
  u32 at = min(thread_index() * chunk, len), key = NO_KEY;
  const u32 end = min(at + chunk, len);
  Entry next = at < end ? entries[at] : Entry{NO_KEY, 0};
  bool is_carry = at > 0 && at < end && entries[at - 1].key == next.key;
  keys[thread_index()] = is_carry ? next.key : NO_KEY;

  const auto take = [&] {
    Affine base = bases[next.base / 2];
    base.y = F::select(next.base % 2, -base.y, base.y);
    next = ++at < end ? entries[at] : Entry{NO_KEY, 0};
    return base;
  };
  Point sum;
  // The vote brings the lanes together again for each addition.
  do {
    while (next.key != key) {
      if (key != NO_KEY) {
        *(is_carry ? carries + thread_index() : buckets + key) = sum;
        is_carry = false;
      }
      key = next.key;
      if (key != NO_KEY) sum = Point::from_finite(take());
    }
    __syncwarp();
    if (key != NO_KEY) add_affine(sum, take());
  } while (__any_sync(ALL_LANES, key != NO_KEY));
}

// Does the same with `len` carries, which leaves a list MERGED times shorter.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    msm_merge(const Point* carries, const u32* keys, u32 len, Point* buckets, Point* next_carries,
              u32* next_keys) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const u32 team = team_index(), first = team * MERGED;
  const auto key_at = [&](u32 i) { return i < len ? keys[i] : NO_KEY; };
  const u32 carried = key_at(first - 1) == key_at(first) ? key_at(first) : NO_KEY;
  if (first < len && member() == 0) next_keys[team] = carried;
  if (carried != NO_KEY) share(next_carries[team]) = {};
#pragma unroll 1
  for (u32 i = first; i < first + MERGED; ++i) {
    const u32 key = key_at(i);
    if (__all_sync(ALL_LANES, key == NO_KEY)) continue;
    Point* to = key == carried ? next_carries + team : buckets + key;
    F sum = {}, carry = {};
    if (key != NO_KEY) sum = share(*to), carry = share(carries[i]);
    sum = add_as_team(sum, carry);
    if (key != NO_KEY) share(*to) = sum;
  }
}

// Bucket j of a set has the weight j + 1. A node stands for some neighbouring buckets, with planes:
//   0      their sum
//   1      their sum with the weights 1 to 2^run_bits, repeating
//   2 + i  the sum of those in whose index bit run_bits + i is set
// An array of nodes is [plane][node].

// Makes a node of each 2^run_bits buckets, by running sums. `ends` tells which buckets were
// written.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    msm_reduce(const Point* buckets, const u32* ends, u32 run_bits, u32 node_count, Point* nodes) {
  const u32 node = thread_index(), first = node << run_bits;
  if (node >= node_count) return;
  Point sum = {}, weighted = {};
#pragma unroll 1
  for (u32 key = first + (1 << run_bits); key-- > first;) {
    if (ends[key] != (key ? ends[key - 1] : 0)) add_in_place(sum, buckets[key]);
    add_in_place(weighted, sum);
  }
  nodes[node] = sum;
  nodes[node_count + node] = weighted;
}

// Joins nodes in pairs, into `node_count` that have one more than their `planes`.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    msm_join(const Point* halves, u32 planes, u32 node_count, Point* nodes) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const u32 len = planes * node_count, i = min(team_index(), len - 1);
  const F upper = share(halves[2 * i + 1]), sum = add_as_team(share(halves[2 * i]), upper);
  if (team_index() < len) share(nodes[i]) = sum;
  if (team_index() < node_count) share(nodes[len + i]) = upper;
}

// With one node left for each of `node_count` sets, multiplies every plane but 0 by its weight.
// A team has one term, and a block is one warp, so that each has a multiplier to itself.
extern "C" __global__ void __launch_bounds__(WARP)
    msm_weigh(Point* nodes, u32 planes, u32 node_count, u32 run_bits, const Windows windows) {
  const u32 term = node_count + (blockIdx.x * WARP + threadIdx.x) / TEAM, plane = term / node_count;
  F p = plane < planes ? share(nodes[term]) : F{};
  u32 doublings = windows.start(term % node_count % windows.sets);
  if (plane > 1) doublings += run_bits + plane - 2;
  if (of_member<u32>(2, p.is_zero())) doublings = 0;
#pragma unroll 1
  for (u32 done = 1; __any_sync(ALL_LANES, done <= doublings); ++done) {
    p = double_as_team(p);
    if (done == doublings) share(nodes[term]) = p;
  }
}

// Block x sums the terms of vector x, with the result so far if `adds`, and writes an affine point.
extern "C" __global__ void __launch_bounds__(THREADS)
    msm_finish(Point* nodes, u32 planes, u32 sets, u32 adds, u32 is_plain, u64* results) {
  const auto term = [&](u32 i) -> Point& {
    return nodes[((1 + i / sets) * gridDim.x + blockIdx.x) * sets + i % sets];
  };
  for (u32 len = (planes - 1) * sets; len > 1; len = ceil_div(len, 2u)) {
#pragma unroll 1
    for (u32 i = threadIdx.x / TEAM; __any_sync(ALL_LANES, i < len / 2); i += THREADS / TEAM) {
      F sum = {}, other = {};
      if (i < len / 2) sum = share(term(i)), other = share(term(len - 1 - i));
      sum = add_as_team(sum, other);
      if (i < len / 2) share(term(i)) = sum;
    }
    __syncthreads();
  }
  if (threadIdx.x > 0) return;
  if (adds) add_in_place(term(0), Point::from(read_point(results, blockIdx.x, is_plain)));
  write_point(results, blockIdx.x, is_plain, to_affine(term(0)));
}

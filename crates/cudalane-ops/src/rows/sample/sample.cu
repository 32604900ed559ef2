// Draws a token from each row of logits, with temperature, top-k and top-p. Nothing is sorted.
//
// Each warp of the team has a span of the row, over which it passes several times:
//
// 1. One pass finds the largest logit.
// 2. Top-k and top-p each raise the least key that is kept, by a radix select: a pass fills a
//    histogram of one digit of the keys, with counts or with weights, and that settles the digit.
// 3. One pass sums the kept weights of each span. The draw falls in one, which is cut up again
//    until a single token is left.
//
// Weights are integers, so no result depends on the order of the additions.

#include "element.cuh"
#include "summary.cuh"
#include "team.cuh"
#include "weight.cuh"

constexpr int DIGIT_BITS = 9;
// A thread for each bin.
constexpr int THREADS = 1 << DIGIT_BITS;
constexpr int WARPS = THREADS / WARP;
// The leading bits of a key, which tell all numbers of the type apart.
constexpr int KEY_BITS = IS_SAME<ELEMENT, f32> ? 32 : IS_SAME<ELEMENT, f16> ? 19 : 16;
// The logits that a thread loads at a time.
constexpr int BATCH = 16;

struct Problem {
  u64 stride;
  // 1 keeps all.
  double top_p;
  u32 columns;
  // 0 keeps all.
  u32 top_k;
  // log2(e) over the temperature.
  float rate;
  u32 unused;
};

struct Total {
  u64 value;

  __device__ __forceinline__ Total with(Total other) const { return {value + other.value}; }
};

// A place in the amounts of a block's threads, laid end to end.
struct Place {
  u32 thread;
  // How far into that thread's amount it is, from 1 to all of it.
  u64 depth;
  u64 amount;
};

// Finds the place at depth_in(total), which has to be from 1 to the total.
template <typename F>
__device__ __forceinline__ Place locate(u64 amount, F depth_in) {
  __shared__ u64 of_warp[WARPS];
  __shared__ Place place;
  const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  u64 end = amount;
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const u64 earlier = __shfl_up_sync(ALL_LANES, end, distance);
    if (lane >= distance) end += earlier;
  }
  if (lane == WARP - 1) of_warp[warp] = end;
  __syncthreads();
  u64 total = 0;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    if (other == warp) end += total;
    total += of_warp[other];
  }
  const u64 depth = depth_in(total), start = end - amount;
  if (start < depth && depth <= end) place = {threadIdx.x, depth - start, amount};
  __syncthreads();
  return place;
}

struct Sampler {
  const Team& team;
  const Problem& problem;
  const ELEMENT* logits;
  // The length of each warp's span.
  const u32 span = ceil_div<u64>(problem.columns, team.size) * WARP;
  const u32 warp = team.rank / WARP;
  float peak = 0.0f;
  u32 least_key = 0;
  // That of this thread's largest logit. The thread sits out passes that look only above it.
  u32 own_key = 0;
  u32 exchanges = 0;

  // Calls visit(logit, column) for this thread's part of its warp's span, and for some padding of
  // minus infinity.
  template <typename F>
  __device__ __forceinline__ void for_each(F visit) const {
    const u32 first = min(u64(warp) * span, u64(problem.columns));
    const int length = min(span, problem.columns - first);
#pragma unroll 1
    for (int at = threadIdx.x % WARP; at < length; at += BATCH * WARP) {
      const ELEMENT* from = logits + first + at;
      float batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        batch[i] = at + i * WARP < length ? widen(from[i * WARP]) : -infinity();
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) visit(batch[i], first + at + i * WARP);
    }
  }

  __device__ __forceinline__ u32 kept_weight(float x) const {
    return key_of(x) >= least_key ? weight_of(x, peak, problem.rate) : 0;
  }

  // Lets fill(bins) add to this block's empty bins. Returns the team's total in this thread's bin.
  // Two sets take turns, because other blocks may still be reading the last.
  template <typename F>
  __device__ __forceinline__ u64 exchange(F fill) {
    __shared__ uint2 sets[2][THREADS];
    uint2* bins = sets[exchanges++ % 2];
    bins[threadIdx.x] = make_uint2(0, 0);
    __syncthreads();
    fill(bins);
    team.sync();
    uint2 parts[MOST_BLOCKS] = {};
#pragma unroll
    for (int peer = 0; peer < MOST_BLOCKS; ++peer) {
      if (peer < team.blocks) parts[peer] = team.read(bins + threadIdx.x, peer);
    }
    u64 total = 0;
#pragma unroll
    for (int peer = 0; peer < MOST_BLOCKS; ++peer) total += same_bytes<u64>(parts[peer]);
    return total;
  }

  // Raises the least key as far as it can go while what is kept measures at least
  // needed(measure of all that is kept now). add(bin, logit) adds a logit's measure to a bin, and
  // least_measure(key) is at most that of any logit from `key` up, unless that is zero.
  template <typename Add, typename Needed, typename Least>
  __device__ __forceinline__ void keep_top(Add add, Needed needed, Least least_measure) {
    // All that is kept lies between two keys, and has the leading bits that they share.
    int known = __clz(least_key ^ key_of(peak));
    u32 prefix = least_key & ~u32(0xffffffffull >> known);
    u64 depth = 0;
#pragma unroll 1
    for (; known < KEY_BITS; known += DIGIT_BITS) {
      const u32 low = max(prefix, least_key), high = prefix | 0xffffffffu >> known;
      // The largest digit has the first bin.
      const u64 amount = exchange([&](uint2* bins) {
        if (own_key < low) return;
        for_each([&](float x, u32) {
          const u32 key = key_of(x);
          if (key - low <= high - low) add(bins[~(key << known) >> (32 - DIGIT_BITS)], x);
        });
      });
      const Place place = locate(amount, [&](u64 total) { return depth ? depth : needed(total); });
      prefix |= ~place.thread << (32 - DIGIT_BITS) >> known;
      depth = place.depth;
      // If none of the bin can be spared, the other digits make no difference.
      if (place.amount - depth < least_measure(max(prefix, least_key))) break;
    }
    least_key = max(least_key, prefix);
  }

  __device__ __forceinline__ void keep_top_k() {
    keep_top([](uint2& bin, float) { atomicAdd(&bin.x, 1); },
             [&](u64) { return u64(problem.top_k); }, [](u32) { return 1u; });
  }

  __device__ __forceinline__ void keep_top_p() {
    // Shared memory has no quick 64-bit addition.
    const auto add = [&](uint2& bin, float x) {
      const u32 weight = weight_of(x, peak, problem.rate);
      if (weight && atomicAdd(&bin.x, weight) > ~weight) atomicAdd(&bin.y, 1);
    };
    const auto needed = [&](u64 total) {
      return min(max(__double2ull_ru(problem.top_p * double(total)), 1ull), total);
    };
    // Weights rise with the keys, but for their rounding errors.
    keep_top(add, needed, [&](u32 key) {
      const u32 weight = weight_of(number_of(key), peak, problem.rate);
      return max(weight - (weight >> 16), 3u) - 2;
    });
  }

  __device__ __forceinline__ u32 draw(u64 random) {
    u64 amount = exchange([&](uint2* bins) {
      u64 sum = 0;
      if (own_key >= least_key) for_each([&](float x, u32) { sum += kept_weight(x); });
      const Total total = merge_lanes(Total{sum}, WARP);
      if (threadIdx.x % WARP == 0) bins[warp] = same_bytes<uint2>(total);
    });
    Place place = locate(amount, [&](u64 total) { return __umul64hi(random, total) + 1; });
    u32 first = place.thread * span;
#pragma unroll 1
    for (u32 length = span; length > 1;) {
      const u32 left = min(length, problem.columns - first);
      length = ceil_div<u32>(left, THREADS);
      const u32 start = threadIdx.x * length, end = min(start + length, left);
      amount = 0;
#pragma unroll 2
      for (u32 at = start; at < end; ++at) amount += kept_weight(widen(logits[first + at]));
      place = locate(amount, [&](u64) { return place.depth; });
      first += place.thread * length;
    }
    return first;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    sample_rows(const ELEMENT* logits, const u64* seeds, const u32* counters, u32* tokens,
                const Problem problem) {
  allow_next_kernel();
  const Team team{};
  Sampler sampler{team, problem, logits + team.row * problem.stride};

  wait_for_previous_kernel();
  const u64 seed = seeds[team.row];
  const u32 counter = counters[team.row];
  Largest largest = Largest::none();
  sampler.for_each([&](float x, u32 column) { largest.see(x, column); });
  sampler.own_key = key_of(largest.value);
  largest = team.merge(largest);

  u32 token = largest.found();
  if (fabsf(largest.value) < infinity()) {
    sampler.peak = largest.value;
    if (problem.top_k) sampler.keep_top_k();
    if (problem.top_p < 1.0) sampler.keep_top_p();
    token = sampler.draw(random_bits(seed, counter));
  }
  if (team.rank == 0) tokens[team.row] = token;
  team.leave();
}

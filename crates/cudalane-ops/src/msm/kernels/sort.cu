// Cuts scalars into signed digits, and sorts the digits by bucket. No curve is involved.
//
// The sort is a most-significant-digit radix sort in one or two passes. Each pass counts, scans and
// scatters. A block has a tile of equal size whatever the keys are, ranks it in shared memory, and
// takes room for each of its bins with one atomic addition. So the order within a bucket varies.

#include "layout.cuh"
#include "scalar.cuh"

constexpr u32 DIGIT_THREADS = 256;

// Block (x, y) has DIGIT_THREADS scalars of vector y. `digits` is [vector][set][scalar][copy], and
// gets twice the bucket plus the sign, or NO_KEY for a zero digit or a base at infinity.
extern "C" __global__ void __launch_bounds__(DIGIT_THREADS)
    msm_digits(const u64* scalars, u64 vector_stride, u32 len, const u64* bases, u32 point_limbs,
               const __grid_constant__ Order order, const Windows windows, u32* digits) {
  // Twice each scalar, and then zeros. The odd pitch avoids bank conflicts.
  __shared__ u32 doubled[DIGIT_THREADS][11];
  const u32 first = blockIdx.x * DIGIT_THREADS, count = min(DIGIT_THREADS, len - first);
  if (threadIdx.x < count) {
    const u64 index = first + threadIdx.x;
    const u64* base = bases + index * windows.copies * point_limbs;
    u32 zeros = 0;
    while (zeros < point_limbs && base[zeros] == 0) ++zeros;
    const Scalar x =
        zeros == point_limbs ? Scalar{} : order.read(scalars, blockIdx.y * vector_stride + index);
#pragma unroll
    for (int i = 0; i < 11; ++i) {
      doubled[threadIdx.x][i] = i < 8 ? __funnelshift_l(i ? x.word[i - 1] : 0, x.word[i], 1) : 0;
    }
  }
  __syncthreads();

  const u64 row_len = u64(len) * windows.copies;
  const u32 narrow = windows.span / windows.sets, wide_sets = windows.span % windows.sets;
  for (u32 i = threadIdx.x; i < count * windows.copies; i += DIGIT_THREADS) {
    const u32* words = doubled[i / windows.copies];
    u32* to = digits + blockIdx.y * windows.sets * row_len + u64(first) * windows.copies + i;
    u32 bit = i % windows.copies * windows.span;
    for (u32 set = 0; set < windows.sets; ++set, to += row_len) {
      // Booth's recoding: the window as a signed number, plus the bit below it.
      const u32 width = narrow + (set < wide_sets);
      const u32 bits = __funnelshift_r(words[bit / 32], words[bit / 32 + 1], bit);
      const int digit = ((int(bits << (31 - width)) >> (31 - width)) + 1) >> 1;
      *to = digit == 0 ? NO_KEY : 2 * (abs(digit) - 1) + (digit < 0);
      bit += width;
    }
  }
}

constexpr u32 THREADS = 512, ITEMS = 8, TILE = THREADS * ITEMS, BINS = 2048;

// cuda/sort.rs declares the same struct and documents its fields.
struct Pass {
  u32 row_len, bucket_bits, shift, previous_shift;
};

// A block's entries. Their bins are mostly among the BINS from `first_bin` on.
struct Tile {
  Entry items[ITEMS];
  u32 first_bin;

  // The first pass, whose `total` is null, reads row y of the digits. The second reads entries.
  __device__ Tile(const void* source, const u32* total, const Pass& pass) {
    const u32 start = blockIdx.x * TILE + threadIdx.x;
    if (total) {
      const Entry* entries = static_cast<const Entry*>(source);
      const u32 len = *total, first_key = entries[blockIdx.x * TILE].key;
      first_bin = first_key >> pass.previous_shift << pass.previous_shift;
#pragma unroll
      for (u32 i = 0, at = start; i < ITEMS; ++i, at += THREADS) {
        items[i] = at < len ? entries[at] : Entry{NO_KEY, 0};
      }
    } else {
      const u32* row = static_cast<const u32*>(source) + u64(blockIdx.y) * pass.row_len;
      const u32 first_key = blockIdx.y << pass.bucket_bits;
      first_bin = first_key >> pass.shift;
#pragma unroll
      for (u32 i = 0, at = start; i < ITEMS; ++i, at += THREADS) {
        const u32 digit = at < pass.row_len ? row[at] : NO_KEY;
        items[i] = {digit == NO_KEY ? NO_KEY : first_key + digit / 2, 2 * at + digit % 2};
      }
    }
  }

  __device__ static bool is_empty(const u32* total) { return total && blockIdx.x * TILE >= *total; }
};

// The sum of `value` over the threads before this one. `sums` has a word for each warp.
__device__ u32 sum_before(u32 value, u32* sums, u32& total) {
  const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const auto scan = [lane](u32 x) {
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
      const u32 earlier = __shfl_up_sync(ALL_LANES, x, distance);
      if (lane >= distance) x += earlier;
    }
    return x;
  };
  const u32 in_warp = scan(value);
  if (lane == WARP - 1) sums[warp] = in_warp;
  __syncthreads();
  const u32 of_warp = lane < blockDim.x / WARP ? sums[lane] : 0, through_warp = scan(of_warp);
  total = __shfl_sync(ALL_LANES, through_warp, WARP - 1);
  return __shfl_sync(ALL_LANES, through_warp - of_warp, warp) + in_warp - value;
}

// Adds the size of each bin, which is a key without its `shift` low bits, to `counts`.
extern "C" __global__ void __launch_bounds__(THREADS)
    msm_count(const void* source, const u32* total, const Pass pass, u32* counts) {
  __shared__ u32 sizes[BINS];
  if (Tile::is_empty(total)) return;
  const Tile tile(source, total, pass);
  for (u32 i = threadIdx.x; i < BINS; i += THREADS) sizes[i] = 0;
  __syncthreads();
#pragma unroll
  for (const Entry& entry : tile.items) {
    if (entry.key == NO_KEY) continue;
    const u32 bin = entry.key >> pass.shift;
    if (bin - tile.first_bin < BINS) {
      atomicAdd(&sizes[bin - tile.first_bin], 1);
    } else {
      atomicAdd(&counts[bin], 1);
    }
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < BINS; i += THREADS) {
    if (sizes[i]) atomicAdd(&counts[tile.first_bin + i], sizes[i]);
  }
}

// Turns each block's `len` counts into where their bins start. Block x's start where bin x - 1 of
// the previous pass ends.
extern "C" __global__ void msm_scan(u32* counts, u32 len, const u32* previous_ends) {
  __shared__ u32 sums[WARP];
  counts += u64(blockIdx.x) * len;
  u32 start = blockIdx.x ? previous_ends[blockIdx.x - 1] : 0;
  for (u32 first = 0; first < len; first += blockDim.x) {
    const u32 i = first + threadIdx.x;
    u32 total;
    const u32 before = sum_before(i < len ? counts[i] : 0, sums, total);
    if (i < len) counts[i] = start + before;
    start += total;
    __syncthreads();
  }
}

// Moves the entries to their bins, which leaves each of `cursors` at the end of its bin.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    msm_scatter(const void* source, const u32* total, const Pass pass, u32* cursors,
                Entry* destination) {
  // For each bin: its size, then its start in `staged`, then the distance to its room.
  __shared__ __align__(16) u32 bins[BINS];
  __shared__ Entry staged[TILE];
  __shared__ u32 sums[WARP];
  static_assert(BINS == 4 * THREADS, "a thread has four bins");
  if (Tile::is_empty(total)) return;
  const Tile tile(source, total, pass);
  const auto local_bin = [&](const Entry& entry) {
    return (entry.key >> pass.shift) - tile.first_bin;
  };
  uint4& own_bins = reinterpret_cast<uint4*>(bins)[threadIdx.x];
  own_bins = {};
  __syncthreads();

  u32 ranks[ITEMS];
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    const Entry& entry = tile.items[i];
    ranks[i] = NO_KEY;
    if (entry.key == NO_KEY) continue;
    if (local_bin(entry) < BINS) {
      ranks[i] = atomicAdd(&bins[local_bin(entry)], 1);
    } else {
      destination[atomicAdd(&cursors[entry.key >> pass.shift], 1)] = entry;
    }
  }
  __syncthreads();

  // Neighbouring lanes take room in neighbouring bins, so that their atomics coalesce.
  u32 rooms[4] = {};
#pragma unroll
  for (u32 i = 0, bin = threadIdx.x; i < 4; ++i, bin += THREADS) {
    if (bins[bin]) rooms[i] = atomicAdd(&cursors[tile.first_bin + bin], bins[bin]);
  }
  const uint4 sizes = own_bins;
  u32 len;
  const u32 start = sum_before(sizes.x + sizes.y + sizes.z + sizes.w, sums, len);
  own_bins = {start, start + sizes.x, start + sizes.x + sizes.y,
              start + sizes.x + sizes.y + sizes.z};
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    if (ranks[i] != NO_KEY) staged[bins[local_bin(tile.items[i])] + ranks[i]] = tile.items[i];
  }
  __syncthreads();
#pragma unroll
  for (u32 i = 0, bin = threadIdx.x; i < 4; ++i, bin += THREADS) bins[bin] = rooms[i] - bins[bin];
  __syncthreads();
  for (u32 i = threadIdx.x; i < len; i += THREADS) {
    const Entry entry = staged[i];
    destination[bins[local_bin(entry)] + i] = entry;
  }
}

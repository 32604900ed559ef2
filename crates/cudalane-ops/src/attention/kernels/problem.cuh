// The problem as every attention kernel sees it, and the tables on the device that complete it.
//
// A "head" here is one key and value head of one batch entry. The query heads that share it are
// interleaved into its "rows": row r is query r / group of the (r % group)-th of them. A block
// therefore reads K and V once for the whole group.
//
// Whatever the tables hold, the offsets that this file gives lie within the arrays. It reads them
// with ordinary loads, which stay after wait_for_previous_kernel().
#pragma once

#include "divisor.cuh"
#include "element.cuh"

constexpr float F32_MAX = 0x1.fffffep127f;
constexpr float LOG2_E = 1.44269504088896341f;
constexpr double LN_2 = 0.693147180559945309;

// 2^x to two units in the last place; results below 2^-126 are zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }

// Combines `value` over each `lanes` adjacent lanes, a power of two. All of them get the same bits.
template <typename T, typename Combine>
__device__ __forceinline__ T across_lanes(T value, u32 lanes, Combine combine) {
#pragma unroll
  for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

template <typename T>
__device__ __forceinline__ T lanes_max(T value, u32 lanes) {
  return across_lanes(value, lanes, [](T a, T b) { return max(a, b); });
}

__device__ __forceinline__ float lanes_sum(float value, u32 lanes) {
  return across_lanes(value, lanes, [](float a, float b) { return a + b; });
}

// Distances in elements. Channels are adjacent. In a paged cache, `batch` is from page to page.
struct Strides {
  u64 batch;
  u64 head;
  u64 position;
};

enum MaskKind : u32 { NO_MASK, BOOLEAN_MASK, ADDITIVE_MASK };

struct Problem {
  // The most keys or rows in a head.
  static constexpr u32 MAX_LENGTH = 1 << 30;

  Strides q, k, v, out;
  u64 heads;  // Over the whole batch.
  Divisor heads_per_batch;
  Divisor group;
  // The most in any entry.
  u32 queries;
  u32 rows;
  u32 keys;
  u32 dimension;
  u32 causal;
  float scale;
  u32 aligned;  // Whether every row of Q, K, V and the output is whole, aligned 16-byte vectors.

  // The options come last, so that a kernel without them loads fewer lines of its parameters.
  u32 value_dimension;
  u32 window;  // MAX_LENGTH if there is none.
  MaskKind mask_kind;
  float softcap;  // Zero if there is none.
  float softcap_reciprocal;
  u32 rescores;     // Whether there is a soft cap or an additive mask.
  u32 table_width;  // Pages in a row of the block table.
  u32 last_page;
  u32 packed_queries;  // In the whole of a packed Q.
  // Each of these may be null.
  const u32* key_lengths;
  const u32* query_offsets;
  const u32* block_table;
  const void* mask;
  float* log_sum_exp;
  u64 batch;
  Divisor page_size;
  Strides log_sum_exp_strides, mask_strides;
  u64 mask_key_stride;

  // The same problem. If the build defines PLAIN it has no options, and this lets the compiler
  // know.
  __device__ __forceinline__ Problem compiled() const {
    Problem known = *this;
#ifdef PLAIN
    known.value_dimension = dimension;
    known.window = MAX_LENGTH;
    known.mask_kind = NO_MASK;
    known.rescores = false;
    known.key_lengths = known.query_offsets = known.block_table = nullptr;
    known.log_sum_exp = nullptr;
#endif
    return known;
  }

  // Whether no score can be used as the product left it, even where its key is in range.
  __device__ __forceinline__ bool adjusts_scores() const { return rescores || mask_kind; }

  // The block table's word for a key of a batch entry. Keys past the capacity count as the last.
  __device__ __forceinline__ u32 page(u64 entry, u32 key) const {
    return block_table[entry * table_width +
                       page_size.divide(static_cast<int>(min(key, keys - 1)))];
  }

  // The offset in K or V of `key`, which is on the page that page() gave, for the first head.
  __device__ __forceinline__ u64 paged_key(const Strides& strides, u32 page, u32 key) const {
    int whole = key;
    const u32 slot = page_size.take(whole);
    return min(page, last_page) * strides.batch + slot * strides.position;
  }

  __device__ __forceinline__ float capped(float score) const {
    return softcap * tanhf(score * softcap_reciprocal);
  }

  // These take a Head::mask_row(). Keys past the capacity count as the last.
  __device__ __forceinline__ u64 mask_offset(u64 mask_row, u32 key) const {
    return mask_row + min(key, keys - 1) * mask_key_stride;
  }

  __device__ __forceinline__ bool boolean_mask(u64 mask_row, u32 key) const {
    return static_cast<const u8*>(mask)[mask_offset(mask_row, key)];
  }

  // Minus infinity hides the key.
  template <typename T>
  __device__ __forceinline__ float additive_mask(u64 mask_row, u32 key) const {
    return widen(static_cast<const T*>(mask)[mask_offset(mask_row, key)]);
  }
};

// Some consecutive keys or queries. It is empty if `end` is not above `begin`.
struct Span {
  u32 begin;
  u32 end;

  __device__ __forceinline__ bool covers(u32 first, u32 count) const {
    return first >= begin && first + count <= end;
  }
};

// Where a batch entry's queries lie in a packed Q. Each offset is held between two that a bisection
// meets before it, which changes no valid one, and keeps any two entries from overlapping.
__device__ __forceinline__ Span packed_span(const Problem& problem, u64 entry) {
  Span span;
  span.begin = min(problem.query_offsets[0], problem.packed_queries);
  span.end = max(min(problem.query_offsets[problem.batch], problem.packed_queries), span.begin);
#pragma unroll 1
  for (u64 low = 0, high = problem.batch; high - low > 1;) {
    const u64 middle = (low + high) / 2;
    const u32 offset = max(min(problem.query_offsets[middle], span.end), span.begin);
    if (entry < middle) {
      high = middle, span.end = offset;
    } else {
      low = middle, span.begin = offset;
    }
  }
  return span;
}

// One batch entry's sizes.
struct Entry {
  u32 first_query;  // In a packed Q, and otherwise zero.
  u32 queries;      // It may be zero.
  u32 keys;

  Entry() = default;

  __device__ __forceinline__ Entry(const Problem& problem, u64 entry)
      : first_query(0), queries(problem.queries), keys(problem.keys) {
    if (problem.key_lengths) keys = min(problem.key_lengths[entry], keys);
    if (problem.query_offsets) {
      const Span span = packed_span(problem, entry);
      first_query = span.begin;
      queries = min(span.end - span.begin, queries);
    }
  }

  // The keys that the length, the causal mask and the window leave to `query`, which is below
  // `queries`. Both ends rise with the query, and `begin` is never above `end`.
  __device__ __forceinline__ Span visible_to_query(const Problem& problem, u32 query) const {
    const int end = problem.causal ? max(static_cast<int>(keys - queries + query + 1), 0) : keys;
    if (problem.window == Problem::MAX_LENGTH) return {0, static_cast<u32>(end)};
    return {static_cast<u32>(max(end - static_cast<int>(problem.window), 0)),
            static_cast<u32>(end)};
  }
};

// Finds one head's data in the arrays. Rows past the end count as the last one, so there must be
// one: a block first compares its rows with rows().
struct Head : Entry {
  u64 batch;
  u64 index;

  Head() = default;

  __device__ __forceinline__ Head(const Problem& problem, u64 head) {
    i64 entry = head;
    index = problem.heads_per_batch.take(entry);
    batch = entry;
    static_cast<Entry&>(*this) = Entry(problem, batch);
  }

  __device__ __forceinline__ u32 rows(const Problem& problem) const {
    return queries * static_cast<u32>(problem.group.value);
  }

  __device__ __forceinline__ Span visible(const Problem& problem, u32 row) const {
    const u32 query = problem.group.divide(static_cast<int>(row));
    return visible_to_query(problem, min(query, queries - 1));
  }

  // The keys that are visible to any of `count` rows.
  __device__ __forceinline__ Span visible_to_any(const Problem& problem, u32 first_row,
                                                 u32 count) const {
    return {visible(problem, first_row).begin, visible(problem, first_row + count - 1).end};
  }

  // The keys whose products with all of `count` rows are scores as they stand.
  __device__ __forceinline__ Span unmasked(const Problem& problem, u32 first_row, u32 count) const {
    if (problem.adjusts_scores()) return {};
    return {visible(problem, first_row + count - 1).begin, visible(problem, first_row).end};
  }

  // The offset of the first key in K or V, if they are not paged.
  __device__ __forceinline__ u64 first_key(const Strides& strides) const {
    return batch * strides.batch + index * strides.head;
  }

  // The offset of `key` in K or V, if they are paged.
  __device__ __forceinline__ u64 paged_key(const Problem& problem, const Strides& strides,
                                           u32 key) const {
    return index * strides.head + problem.paged_key(strides, problem.page(batch, key), key);
  }

  // The offset of `key` in K or V.
  __device__ __forceinline__ u64 key(const Problem& problem, const Strides& strides,
                                     u32 key) const {
    return problem.block_table ? paged_key(problem, strides, key)
                               : first_key(strides) + key * strides.position;
  }

  // The offset of `row` in Q, the output or the log-sum-exp.
  __device__ __forceinline__ u64 row(const Problem& problem, const Strides& strides,
                                     u32 row) const {
    return offset(problem, strides, row, first_query);
  }

  // The offset of `row` in the mask, whose queries count from the entry's first.
  __device__ __forceinline__ u64 mask_row(const Problem& problem, u32 row) const {
    return offset(problem, problem.mask_strides, row, 0);
  }

  // Writes the row's log-sum-exp if it is wanted. `total` is the sum of its weights, which are
  // 2^(score in base two - offset), and `offset` is finite.
  __device__ __forceinline__ void store_log_sum_exp(const Problem& problem, u32 at, double offset,
                                                    float total) const {
    if (!problem.log_sum_exp) return;
    problem.log_sum_exp[row(problem, problem.log_sum_exp_strides, at)] =
        (offset + log2f(total)) * LN_2;
  }

 private:
  __device__ __forceinline__ u64 offset(const Problem& problem, const Strides& strides, u32 row,
                                        u32 first_position) const {
    int query = min(row, rows(problem) - 1);
    const u32 member = problem.group.take(query);
    return batch * strides.batch + (index * problem.group.value + member) * strides.head +
           (first_position + query) * strides.position;
  }
};

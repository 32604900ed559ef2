// What the kernels of attention's backward pass share.
//
// With S = scale · Q·Kᵀ, P = exp(S - log-sum-exp), δ = the row sums of dO ∘ O, and
// dS = P ∘ (dO·Vᵀ - δ), the gradients are dQ = scale · dS·K, dK = scale · dSᵀ·Q and dV = Pᵀ·dO.
//
// A block keeps tiles of one side, the queries' or the keys', and streams those of the other. So
// each gradient is summed by one thread in one order, at the price of making S and dS on both
// sides. A side has a first factor, Q or K, and a second, dO or V.
#pragma once

#include "problem.cuh"

using T = ELEMENT;

// The rows or keys in a tile.
constexpr u32 TILE = 64;

enum Side : u32 { QUERIES, KEYS };
enum Factor : u32 { FIRST, SECOND };

__device__ constexpr Side other(Side side) { return side == QUERIES ? KEYS : QUERIES; }

// The rows or keys that a head has, and those that the arrays have room for.
__device__ __forceinline__ u32 length(const Problem& problem, const Head& head, Side side) {
  return side == QUERIES ? head.rows(problem) : head.keys;
}

__device__ __forceinline__ u32 capacity(const Problem& problem, Side side) {
  return side == QUERIES ? problem.rows : problem.keys;
}

__device__ __forceinline__ u32 channels_of(const Problem& problem, Factor factor) {
  return factor == FIRST ? problem.dimension : problem.value_dimension;
}

__device__ __forceinline__ u64 offset_of(const Problem& problem, const Head& head, Side side,
                                         const Strides& strides, u32 at) {
  return side == QUERIES ? head.row(problem, strides, at)
                         : head.first_key(strides) + at * strides.position;
}

struct Arrays {
  const T *q, *k, *v, *out, *d_out;
  // Each of these may be null.
  T *d_q, *d_k, *d_v;
  Strides d_q_strides, d_k_strides, d_v_strides, d_out_strides;

  // `at` is below the side's length().
  __device__ __forceinline__ const T* input(const Problem& problem, const Head& head, Side side,
                                            Factor factor, u32 at) const {
    if (side == QUERIES) {
      return factor == FIRST ? q + head.row(problem, problem.q, at)
                             : d_out + head.row(problem, d_out_strides, at);
    }
    return factor == FIRST ? k + offset_of(problem, head, KEYS, problem.k, at)
                           : v + offset_of(problem, head, KEYS, problem.v, at);
  }

  // Null if that gradient is not wanted, or has no such row. Keys past the length have one.
  __device__ __forceinline__ T* gradient(const Problem& problem, const Head& head, Side side,
                                         Factor factor, u32 at) const {
    T* const start = side == QUERIES ? d_q : factor == FIRST ? d_k : d_v;
    if (!start || at >= (side == QUERIES ? head.rows(problem) : problem.keys)) return nullptr;
    const Strides strides =
        side == QUERIES ? d_q_strides : (factor == FIRST ? d_k_strides : d_v_strides);
    return start + offset_of(problem, head, side, strides, at);
  }
};

// Infinite for a row past the end, whose weights are then zero.
__device__ __forceinline__ float log_sum_exp_of(const Problem& problem, const Head& head, u32 row) {
  if (row >= head.rows(problem)) return -minus_infinity();
  return problem.log_sum_exp[head.row(problem, problem.log_sum_exp_strides, row)];
}

// The tiles of the other side that meet any of the `count` rows or keys from `first`.
__device__ __forceinline__ Span tiles_met(const Problem& problem, const Head& head, Side side,
                                          u32 first, u32 count) {
  if (first >= length(problem, head, side)) return {};
  Span met;
  if (side == QUERIES) {
    met = head.visible_to_any(problem, first, count);
  } else {
    const i64 queries = head.queries, own_query = first + queries - head.keys;
    const bool has_window = problem.window != Problem::MAX_LENGTH;
    const i64 begin = problem.causal ? max(own_query, 0ll) : 0;
    const i64 end = has_window ? min(own_query + count - 1 + problem.window, queries) : queries;
    if (end <= begin) return {};
    met = {u32(begin * problem.group.value), u32(end * problem.group.value)};
  }
  return {met.begin / TILE, ceil_div(met.end, TILE)};
}

// Applies the soft cap and the masks to the scores of ROWS rows and KEYS keys, which are row(r) and
// key(k). `slopes` are dO·Vᵀ - δ. Returns a bit for each place at(r, k) that is hidden.
template <int ROWS, int KEYS, typename Row, typename Key, typename At>
__device__ __forceinline__ u32 adjust(const Problem& problem, const Head& head,
                                      float (&scores)[ROWS * KEYS], float (&slopes)[ROWS * KEYS],
                                      Row row, Key key, At at) {
  if (problem.softcap != 0.0f) {
#pragma unroll
    for (int i = 0; i < ROWS * KEYS; ++i) {
      const float squashed = tanhf(scores[i] * problem.softcap_reciprocal);
      scores[i] = problem.softcap * squashed;
      slopes[i] *= fmaf(-squashed, squashed, 1.0f);
    }
  }
  u32 hidden = 0;
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const Span visible = head.visible(problem, row(r));
#pragma unroll
    for (int k = 0; k < KEYS; ++k) hidden |= u32(!visible.covers(key(k), 1)) << at(r, k);
  }
  if (problem.mask_kind == NO_MASK) return hidden;
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const u64 mask_row = head.mask_row(problem, row(r));
#pragma unroll
    for (int k = 0; k < KEYS; ++k) {
      const float term = problem.mask_kind == ADDITIVE_MASK
                             ? problem.additive_mask<T>(mask_row, key(k))
                             : (problem.boolean_mask(mask_row, key(k)) ? 0.0f : minus_infinity());
      scores[at(r, k)] += term;
      hidden |= u32(term == minus_infinity()) << at(r, k);
    }
  }
  return hidden;
}

__device__ __forceinline__ float weight_of(float score, float log_sum_exp) {
  return fast_exp2((score - log_sum_exp) * LOG2_E);
}

// Whether f16's range suits a head. The tensor cores scale each row as a whole, so a channel that
// is small in every row would lose its low bits. Such a head is left to f32 arithmetic.
struct Balance {
  static constexpr int WORDS = 2 * WARP;
  static constexpr int WORDS_PER_INPUT = WORDS / 4;
  // Once its row's largest magnitude is in [2^14, 2^15), an element of this size keeps 21 bits.
  static constexpr float LARGE = 0x1p-4f;

  // Each is for eight channels of an input. Its first byte says which are ever other than zero, and
  // its second which are ever LARGE.
  u32 words[WORDS];

  // A whole warp calls this.
  __device__ __forceinline__ bool holds() const {
    const auto is_faint = [](u32 word) { return (word & ~(word >> 8) & 0xff) != 0; };
    const u32 lane = threadIdx.x % WARP;
    return !__any_sync(ALL_LANES, is_faint(words[lane]) || is_faint(words[WARP + lane]));
  }
};

// A word that is set if any head's balance fails, and then the balance of each.
struct Balances {
  u32 any_fails;

  __device__ __forceinline__ Balance& of(u64 head) const {
    return reinterpret_cast<Balance*>(const_cast<Balances*>(this) + 1)[head];
  }

  // Whether the tensor cores do this head. A whole warp calls this.
  __device__ __forceinline__ bool admit(u64 head) {
    if (of(head).holds()) return true;
    any_fails = 1;
    return false;
  }
};

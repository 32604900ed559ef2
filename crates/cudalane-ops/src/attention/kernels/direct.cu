// Attention in plain f32 over a few keys, where a tile would be mostly padding.
//
// A few adjacent lanes take one row, of any head, and hold eight of its channels each. They read K
// and V straight from global memory, STEP_KEYS keys at a time, and keep everything in registers.
//
// The build defines ELEMENT, and maybe PLAIN.

#include "query.cuh"

constexpr u32 THREADS = 128;
constexpr u32 QUADS = 2;
constexpr u32 STEP_KEYS = 4;

// `row_lanes` is a power of two.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    attention_direct(const Problem given, const ELEMENT* q, const ELEMENT* k, const ELEMENT* v,
                     ELEMENT* out, u32 row_lanes) {
  const Problem problem = given.compiled();
  allow_next_kernel();
  wait_for_previous_kernel();
  const u64 all_rows = problem.heads * problem.rows;
  const u64 index = u64{blockIdx.x} * (THREADS / row_lanes) + threadIdx.x / row_lanes;
  // Lanes past the end repeat the last row, because the shuffles need them.
  const u64 clamped = min(index, all_rows - 1);
  Head head(problem, clamped / problem.rows);
  const u32 row = clamped % problem.rows;
  // So do those whose row is past their entry's last. They see no key, and touch no array but the
  // mask, which has room for a query.
  const bool exists = row < head.rows(problem);
  if (!exists) head.queries = 1, head.keys = 0;
  const Span visible = head.visible(problem, row);
  // From here on, a row is this lane's `channels` or `value_channels` from `first_channel`.
  const u32 first_channel = threadIdx.x % row_lanes * QUADS * 4;
  const u32 channels = exists ? problem.dimension - min(first_channel, problem.dimension) : 0;
  const u32 value_channels = problem.value_dimension - min(first_channel, problem.value_dimension);
  q = held(q + head.row(problem, problem.q, row) + first_channel);
  const ELEMENT* key = k + head.first_key(problem.k) + first_channel;
  const ELEMENT* value = v + head.first_key(problem.v) + first_channel;

  float4 query[QUADS];
  u32 magnitude = 0;
#pragma unroll
  for (u32 i = 0; i < QUADS; ++i) {
    query[i] = load_channels(q, 4 * i, channels, problem.aligned);
    magnitude = max(magnitude, largest_magnitude(query[i]));
  }
  const QueryScale scale(problem, lanes_max(magnitude, row_lanes));
#pragma unroll
  for (float4& quad : query) quad = scale.apply(quad);

  const float factor = weight_factor(problem, scale.factor);
  float4 sums[QUADS] = {};
  float largest = LOWEST_PRODUCT;
  float total = 0.0f;
#pragma unroll 1
  for (u32 first_key = 0; first_key < problem.keys; first_key += STEP_KEYS) {
    Quad<ELEMENT> keys[STEP_KEYS][QUADS], values[STEP_KEYS][QUADS];
    const auto load = [&](bool aligned, bool paged) {
#pragma unroll
      for (u32 j = 0; j < STEP_KEYS; ++j, key += problem.k.position, value += problem.v.position) {
        if (paged) {
          key = k + head.paged_key(problem, problem.k, first_key + j) + first_channel;
          value = v + head.paged_key(problem, problem.v, first_key + j) + first_channel;
        }
        // Otherwise the compiler keeps an offset for every element of the step, and spills them.
        asm("" : "+l"(key), "+l"(value));
        const bool seen = visible.covers(first_key + j, 1);
#pragma unroll
        for (u32 i = 0; i < QUADS; ++i) {
          keys[j][i] = load_quad(key, 4 * i, seen ? channels : 0, aligned);
          values[j][i] = load_quad(value, 4 * i, seen ? value_channels : 0, aligned);
        }
      }
    };
    if (problem.block_table) {
      load(problem.aligned, true);
    } else {
      problem.aligned ? load(true, false) : load(false, false);
    }

    float products[STEP_KEYS] = {};
#pragma unroll
    for (u32 j = 0; j < STEP_KEYS; ++j) {
#pragma unroll
      for (u32 i = 0; i < QUADS; ++i) {
        products[j] = dot_add(query[i], keys[j][i].widened(), products[j]);
      }
      products[j] = lanes_sum(products[j], row_lanes);
    }
    const auto column = [](int j) { return j; };
    const auto at = [&](int j) -> float& { return products[j]; };
    if (problem.adjusts_scores()) {
      adjust_scores<ELEMENT, STEP_KEYS>(problem, head, row, scale.factor, LOWEST_PRODUCT, first_key,
                                        column, at);
    }
    hide_outside<STEP_KEYS>(visible, first_key, column, at);
    float raised = largest;
#pragma unroll
    for (const float product : products) raised = max(raised, product);

    const float rescale = fast_exp2((largest - raised) * factor);
    largest = raised;
    total *= rescale;
#pragma unroll
    for (float4& sum : sums) sum = sum * rescale;
#pragma unroll
    for (u32 j = 0; j < STEP_KEYS; ++j) {
      const float weight = fast_exp2((products[j] - largest) * factor);
      total += weight;
      // A hidden value may be NaN, which a weight of zero would not remove.
      if (products[j] == minus_infinity()) continue;
#pragma unroll
      for (u32 i = 0; i < QUADS; ++i) {
        sums[i] = multiply_add(values[j][i].widened(), weight, sums[i]);
      }
    }
  }

  if (index >= all_rows || !exists) return;
  if (first_channel == 0) head.store_log_sum_exp(problem, row, double{largest} * factor, total);
  ELEMENT* target = out + head.row(problem, problem.out, row) + first_channel;
#pragma unroll
  for (u32 i = 0; i < QUADS; ++i) {
    store_channels(target, 4 * i, value_channels, problem.aligned,
                   total == 0.0f ? float4{} : sums[i] * (1.0f / total));
  }
}

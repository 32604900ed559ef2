// The reduction of split-K: joins the splits of the keys that separate blocks computed.
//
// Block (x, y) takes the y-th 32 channels of row x. Each warp sums every eighth split, a channel to
// a lane, and the first adds up the warps. The order is fixed, so results repeat bit for bit.
//
// The build defines ELEMENT.

#include "split_k.cuh"

constexpr u32 WARPS = 8;

extern "C" __global__ void __launch_bounds__(WARPS* WARP)
    attention_merge(const Problem problem, const float* sums, const Partial* partials,
                    const SplitK split, ELEMENT* out) {
  __shared__ float2 by_warp[WARPS][WARP];
  allow_next_kernel();
  wait_for_previous_kernel();
  const Head head(problem, blockIdx.x / problem.rows);
  const u32 row = blockIdx.x % problem.rows;
  if (problem.query_offsets && row >= head.rows(problem)) return;
  const u32 warp = threadIdx.x / WARP;
  const u32 lane = threadIdx.x % WARP;
  const u32 channel = blockIdx.y * WARP + lane;
  const u64 first = u64{blockIdx.x} * split.count;

  double largest = NO_OFFSET;
#pragma unroll 4
  for (u32 part = lane; part < split.count; part += WARP) {
    largest = max(largest, partials[first + part].offset());
  }
  largest = lanes_max(largest, WARP);

  float sum = 0.0f;
  float total = 0.0f;
  const bool exists = channel < problem.value_dimension;
#pragma unroll 8
  for (u32 part = warp; part < split.count; part += WARPS) {
    const Partial partial = partials[first + part];
    const float rescale = fast_exp2(static_cast<float>(partial.offset() - largest));
    const float added = exists ? sums[(first + part) * problem.value_dimension + channel] : 0.0f;
    sum = fmaf(added, rescale, sum);
    total = fmaf(partial.total, rescale, total);
  }
  by_warp[warp][lane] = {sum, total};
  __syncthreads();
  if (warp != 0) return;
#pragma unroll
  for (u32 other = 1; other < WARPS; ++other) {
    sum += by_warp[other][lane].x;
    total += by_warp[other][lane].y;
  }
  if (channel == 0) head.store_log_sum_exp(problem, row, largest, total);
  if (!exists) return;
  out[head.row(problem, problem.out, row) + channel] =
      narrow<ELEMENT>(total == 0.0f ? 0.0f : sum / total);
}

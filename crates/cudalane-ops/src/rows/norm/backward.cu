// The gradients of RMSNorm and LayerNorm. backward.rs has the formulas.
//
// norm_backward makes each row's statistics and dx, and reads the row again from the cache for each
// pass. norm_slabs then sums the weight's and the bias's gradients over slabs of rows, and
// norm_totals over the slabs, each in a fixed order.

#include "chunk.cuh"
#include "layout.cuh"
#include "summary.cuh"
#include "team.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;

struct Sums {
  float first, second;

  static __device__ __forceinline__ Sums none() { return {}; }

  __device__ __forceinline__ Sums with(Sums other) const {
    return {first + other.first, second + other.second};
  }
};

// `statistics` gets each row's mean and scale. It, `weights` and `d_x` may be null.
extern "C" __global__ void __launch_bounds__(1024)
    norm_backward(const Piece* x, const Piece* weights, const Piece* d_out, Piece* d_x,
                  float2* statistics, const Layout layout, const float epsilon,
                  const bool is_centred) {
  const Team team{};
  const u64 chunks = team.row < layout.rows ? layout.chunks : 0;
  const float share = 1.0f / float(layout.chunks * WIDTH);
  x += team.row * layout.x_stride;
  d_out += team.row * layout.out_stride;
  const auto weight_at = [&](u64 at) { return weights ? weights[at] : Piece::filled(1.0f); };
  wait_for_previous_kernel();

  float mean = 0.0f;
  if (is_centred) {
#pragma unroll 4
    for (u64 at = team.rank; at < chunks; at += team.size) {
      mean += Piece(x[at]).sum([](float x) { return x; });
    }
    mean = team.merge<0>(Sum{mean}).value * share;
  }
  float squares = 0.0f;
  Sums sums = {};
#pragma unroll 2
  for (u64 at = team.rank; at < chunks; at += team.size) {
    const Piece value = x[at], slope = d_out[at], weight = weight_at(at);
    Sums part = {};
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      part = part.with({slope[i] * weight[i], slope[i] * weight[i] * (value[i] - mean)});
    }
    sums = sums.with(part);
    squares += value.sum([&](float x) { return (x - mean) * (x - mean); });
  }
  const float variance = team.merge<1>(Sum{squares}).value * share + epsilon;
  sums = team.merge<2>(sums);
  const float scale = 1.0f / sqrtf(variance);
  if (statistics && chunks > 0 && team.rank == 0) statistics[team.row] = {mean, scale};
  if (!d_x) return;

  const float shift = is_centred ? sums.first * share : 0.0f, tilt = sums.second * share / variance;
#pragma unroll 2
  for (u64 at = team.rank; at < chunks; at += team.size) {
    const Piece value = x[at], slope = d_out[at], weight = weight_at(at);
    d_x[team.row * layout.x_stride + at] = Piece::of([&](int i) {
      return scale * fmaf(mean - value[i], tilt, fmaf(slope[i], weight[i], -shift));
    });
  }
}

// A thread takes one chunk of `slab_rows` rows. `partials` is [slab][column].
extern "C" __global__ void norm_slabs(const Piece* x, const Piece* d_out, const float2* statistics,
                                      Sums* partials, const Layout layout, const u64 slab_rows) {
  const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 first = thread / layout.chunks * slab_rows, at = thread % layout.chunks;
  if (first >= layout.rows) return;
  Sums sums[WIDTH] = {};
#pragma unroll 4
  for (u64 row = first; row < min(first + slab_rows, layout.rows); ++row) {
    const Piece value = x[row * layout.x_stride + at], slope = d_out[row * layout.out_stride + at];
    const float2 own = statistics[row];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      sums[i] = sums[i].with({slope[i] * ((value[i] - own.x) * own.y), slope[i]});
    }
  }
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) partials[thread * WIDTH + i] = sums[i];
}

// A team takes one column. Either gradient may be null.
extern "C" __global__ void __launch_bounds__(1024)
    norm_totals(const Sums* partials, ELEMENT* d_weights, ELEMENT* d_biases, const u64 columns,
                const u64 slabs) {
  const Team team{};
  wait_for_previous_kernel();
  Sums sums = {};
#pragma unroll 4
  for (u64 slab = team.rank; slab < slabs && team.row < columns; slab += team.size) {
    sums = sums.with(partials[slab * columns + team.row]);
  }
  sums = team.merge(sums);
  if (team.row >= columns || team.rank > 0) return;
  if (d_weights) d_weights[team.row] = narrow<ELEMENT>(sums.first);
  if (d_biases) d_biases[team.row] = narrow<ELEMENT>(sums.second);
}

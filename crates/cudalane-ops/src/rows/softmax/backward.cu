// The gradient of softmax and of log-softmax. A team reads its row twice, the second time from the
// cache.

#include "chunk.cuh"
#include "layout.cuh"
#include "summary.cuh"
#include "team.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;

// The layout counts chunks.
extern "C" __global__ void __launch_bounds__(1024)
    softmax_backward(const Piece* out, const Piece* d_out, Piece* d_x, const Layout layout,
                     const float scale, const bool is_log) {
  const Team team{};
  const u64 chunks = team.row < layout.rows ? layout.chunks : 0;
  out += team.row * layout.out_stride;
  d_out += team.row * layout.out_stride;
  d_x += team.row * layout.x_stride;
  wait_for_previous_kernel();

  float sum = 0.0f;
#pragma unroll 4
  for (u64 at = team.rank; at < chunks; at += team.size) {
    const Piece slope = d_out[at], share = is_log ? Piece::filled(1.0f) : out[at];
    float part = 0.0f;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) part = fmaf(slope[i], share[i], part);
    sum += part;
  }
  sum = team.merge(Sum{sum}).value;
#pragma unroll 2
  for (u64 at = team.rank; at < chunks; at += team.size) {
    const Piece slope = d_out[at], y = out[at];
    d_x[at] = Piece::of([&](int i) {
      return scale * (is_log ? fmaf(-expf(y[i]), sum, slope[i]) : y[i] * (slope[i] - sum));
    });
  }
}

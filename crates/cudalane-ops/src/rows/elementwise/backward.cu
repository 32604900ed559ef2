// dx = scale · function'(scale · x + offset) · dy. backward.rs has the same formulas.

#include "chunk.cuh"
#include "function.cuh"
#include "layout.cuh"
#include "tile.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;

// The derivative of the sigmoid, which cancels in neither tail.
__device__ __forceinline__ float sigmoid_slope(float x) {
  const float small = expf(-fabsf(x));
  return small / ((1.0f + small) * (1.0f + small));
}

__device__ __forceinline__ float exact_sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// One copy serves all of a thread's elements.
__device__ __noinline__ float chain(Function function, float x, float dy) {
  switch (function) {
    case RELU:
      return x <= 0.0f ? 0.0f : dy;
    case GELU:
      return dy * fmaf(x * 0.398942280f, expf(-0.5f * x * x), 0.5f * erfcf(x * -0.707106781f));
    case GELU_TANH: {
      const float inner = x * fmaf(x * x, 0.0713548163f, 1.59576912f);
      const float gain = fmaf(x * x, 3.0f * 0.0713548163f, 1.59576912f);
      return dy * fmaf(x * sigmoid_slope(inner), gain, exact_sigmoid(inner));
    }
    case SILU:
      return dy * fmaf(x, sigmoid_slope(x), exact_sigmoid(x));
    case SIGMOID:
      return dy * sigmoid_slope(x);
    case TANH:
      return dy * (4.0f * sigmoid_slope(2.0f * x));
    case EXP:
      return dy * expf(x);
    case LOG:
      return dy / x;
    case SQRT:
      return dy / (2.0f * sqrtf(x));
    case RECIPROCAL:
      return -dy / x / x;
    case ABS:
      return dy * float((x > 0.0f) - (x < 0.0f));
    default:
      return dy;
  }
}

extern "C" __global__ void __launch_bounds__(256)
    unary_backward(const Piece* x, const Piece* d_out, Piece* d_x, const Tiling tiling,
                   const Layout layout, float scale, float offset, Function function) {
  const Tile tile(tiling);
  wait_for_previous_kernel();
  Piece values[BATCH], slopes[BATCH];
  tile.load(tile.start(x, layout.x_stride), values);
  tile.load(tile.start(d_out, layout.out_stride), slopes);
  tile.store(tile.start(d_x, layout.x_stride), [&](int chunk) {
    return Piece::of([&](int i) {
      return scale * chain(function, fmaf(scale, values[chunk][i], offset), slopes[chunk][i]);
    });
  });
}

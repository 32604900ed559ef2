// Portable SGEMM for products too thin or too small for tiles: vectors, dots and tiny matrices.
//
// An item is one line of the "streamed" operand against GROUP lines of the other, the "grouped"
// one. Its depth is dealt out among a power of two of threads, which read straight from global
// memory and then add their shares in a fixed tree. Neighbouring threads take neighbouring depths
// or neighbouring items, whichever the streamed operand has contiguous. As in tiled.cu, the grid's
// rows may cut the depth into slices.

#include "problem.cuh"

constexpr int THREADS = 256;

// One operand's lines, and how far apart their results lie in C.
struct Side {
  const float* matrix;
  Operand operand;
  i64 c_stride;
};

// A thread's walk along the depth of one item.
template <int GROUP>
struct Walk {
  const float* streamed;
  i64 streamed_step;
  const float* grouped[GROUP];
  i64 grouped_step;
  float sums[GROUP];

  template <int STEPS>
  __device__ __forceinline__ void take() {
    float x[STEPS], y[STEPS][GROUP];
#pragma unroll
    for (int step = 0; step < STEPS; ++step, streamed += streamed_step) {
      x[step] = __ldg(streamed);
#pragma unroll
      for (int i = 0; i < GROUP; grouped[i++] += grouped_step) y[step][i] = __ldg(grouped[i]);
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
      for (int i = 0; i < GROUP; ++i) sums[i] = fmaf(x[step], y[step][i], sums[i]);
    }
  }

  // Takes `steps` in bursts, so that many loads are in flight together.
  __device__ __forceinline__ void take(u32 steps) {
#pragma unroll 1
    for (; steps >= 8; steps -= 8) take<8>();
    if (steps & 4) take<4>();
    if (steps & 2) take<2>();
    if (steps & 1) take<1>();
  }
};

template <int GROUP>
__device__ __forceinline__ void multiply_items(const float* a, const float* b, float* c,
                                               const Problem& problem, const Slices& slices,
                                               bool streams_a) {
  __shared__ float shares[GROUP][THREADS];

  const Side of_a{a, problem.a, problem.c_row_stride}, of_b{b, problem.b, 1};
  const Side streamed = streams_a ? of_a : of_b, grouped = streams_a ? of_b : of_a;
  const bool along_depth = streamed.operand.depth_stride == 1;
  const u32 share = along_depth ? threadIdx.x : threadIdx.y;
  const u32 sharers = along_depth ? blockDim.x : blockDim.y;
  const u32 item =
      along_depth ? blockIdx.x * blockDim.y + threadIdx.y : blockIdx.x * blockDim.x + threadIdx.x;

  const u32 across = streamed.operand.lines;
  const u32 groups = ceil_div<u32>(grouped.operand.lines, GROUP);
  const i64 line = item % across;
  const i64 first = item / across % groups * GROUP;
  const i64 batch = item / across / groups;
  const int lines = batch < problem.batches ? min(grouped.operand.lines - first, i64{GROUP}) : 0;
  const i64 begin = blockIdx.y * slices.depth;
  const u32 depth = min(slices.depth, problem.depth - begin);
  const auto start = [&](const Side& side, i64 at) {
    return side.matrix + batch * side.operand.batch_stride + at * side.operand.line_stride +
           (begin + share) * side.operand.depth_stride;
  };

  Walk<GROUP> walk{};
  walk.streamed = start(streamed, line);
  walk.streamed_step = sharers * streamed.operand.depth_stride;
  walk.grouped_step = sharers * grouped.operand.depth_stride;
  // A group that overhangs its operand repeats its first line.
#pragma unroll
  for (int i = 0; i < GROUP; ++i) walk.grouped[i] = start(grouped, first + (i < lines ? i : 0));

  wait_for_previous_kernel();
  allow_next_kernel();
  if (lines > 0) walk.take((depth + sharers - 1 - share) >> (__ffs(sharers) - 1));
  float (&sums)[GROUP] = walk.sums;

  const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (u32 half = sharers / 2; half > 0; half /= 2) {
    if (share >= half && share < 2 * half) {
#pragma unroll
      for (int i = 0; i < GROUP; ++i) shares[i][thread] = sums[i];
    }
    __syncthreads();
    if (share < half) {
#pragma unroll
      for (int i = 0; i < GROUP; ++i) {
        sums[i] += shares[i][thread + half * (along_depth ? 1 : blockDim.x)];
      }
    }
  }

  if (share != 0) return;
  c += blockIdx.y * slices.stride + batch * problem.c_batch_stride + line * streamed.c_stride;
#pragma unroll
  for (int i = 0; i < GROUP; ++i) {
    float* to = c + (first + i) * grouped.c_stride;
    if (i < lines) *to = blend(to, sums[i], problem.alpha, problem.beta);
  }
}

// A block's x runs over the sharers if the streamed operand's depth is contiguous, and otherwise
// over items. Its y runs over the other.
extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_direct_1(const float* a, const float* b, float* c, const Problem problem,
                  const Slices slices, u32 streams_a) {
  multiply_items<1>(a, b, c, problem, slices, streams_a);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_direct_2(const float* a, const float* b, float* c, const Problem problem,
                  const Slices slices, u32 streams_a) {
  multiply_items<2>(a, b, c, problem, slices, streams_a);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_direct_4(const float* a, const float* b, float* c, const Problem problem,
                  const Slices slices, u32 streams_a) {
  multiply_items<4>(a, b, c, problem, slices, streams_a);
}

// Portable GEMM for products too thin or too small for tiles: vectors, dots and tiny matrices.
//
// An item is one row of the "streamed" operand against GROUP rows of the other, the "grouped"
// one. Its k is dealt out among a power of two of threads, which read straight from global
// memory and then add their shares in a fixed order. Neighbouring threads take neighbouring k
// or neighbouring items, whichever the streamed operand has contiguous. The grid's rows are
// split-K.

#include "epilogue.cuh"

constexpr int THREADS = 256;

// A predicated load, which the compiler cannot turn into a branch.
__device__ __forceinline__ void load_if(bool wanted, float& value, const float* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.f32 %0, [%1]; }"
               : "+f"(value)
               : "l"(from), "r"(u32{wanted}));
}

template <typename Half>
__device__ __forceinline__ void load_if(bool wanted, Half& value, const Half* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.b16 %0, [%1]; }"
               : "+h"(value.bits)
               : "l"(from), "r"(u32{wanted}));
}

// One operand's rows, and how far apart their results lie in C.
struct Side {
  const Element* matrix;
  Operand operand;
  i64 c_stride;
};

// A thread's walk along the k of one item.
template <int GROUP>
struct Walk {
  static constexpr int BURST = GROUP == 1 ? 16 : 8;

  const Element* streamed;
  const Element* grouped[GROUP];
  u32 streamed_step, grouped_step;
  float sums[GROUP];

  // Takes `steps` in bursts, so that many loads are in flight together.
  __device__ __forceinline__ void take(int steps) {
#pragma unroll 1
    for (; steps > 0; steps -= BURST) {
      Element x[BURST] = {}, y[BURST][GROUP] = {};
#pragma unroll
      for (int step = 0; step < BURST; ++step) {
        const bool inside = step < steps;
        load_if(inside, x[step], streamed + u64{streamed_step} * step);
#pragma unroll
        for (int i = 0; i < GROUP; ++i) {
          load_if(inside, y[step][i], grouped[i] + u64{grouped_step} * step);
        }
      }
      streamed += u64{streamed_step} * BURST;
#pragma unroll
      for (int i = 0; i < GROUP; ++i) {
        grouped[i] += u64{grouped_step} * BURST;
#pragma unroll
        for (int step = 0; step < BURST; ++step) {
          sums[i] = fmaf(widen(x[step]), widen(y[step][i]), sums[i]);
        }
      }
    }
  }
};

// Adds up the sums of `count` threads that lie `step` apart in the block, into the first of them.
template <int GROUP>
__device__ __forceinline__ void add_shares(float (&sums)[GROUP], u32 count, u32 step, bool first) {
  __shared__ float shares[GROUP][THREADS];

  const u32 end = count * step, thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (; step < min(end, WARP); step *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, step);
  }
  if (step == end) return;
#pragma unroll
  for (int i = 0; i < GROUP; ++i) shares[i][thread] = sums[i];
  __syncthreads();
  if (!first) return;
#pragma unroll 1
  for (u32 other = step; other < end; other += step) {
#pragma unroll
    for (int i = 0; i < GROUP; ++i) sums[i] += shares[i][thread + other];
  }
}

template <int GROUP>
__device__ __forceinline__ void multiply_items(const Element* a, const Element* b,
                                               const Output& output, const Problem& problem,
                                               const SplitK& split, bool streams_a) {
  const Side of_a{a, problem.a, problem.c_row_stride}, of_b{b, problem.b, 1};
  const Side streamed = streams_a ? of_a : of_b, grouped = streams_a ? of_b : of_a;
  const bool k_major = streamed.operand.k_stride == 1;
  const u32 share = k_major ? threadIdx.x : threadIdx.y;
  const u32 sharers = k_major ? blockDim.x : blockDim.y;
  const u32 item =
      k_major ? blockIdx.x * blockDim.y + threadIdx.y : blockIdx.x * blockDim.x + threadIdx.x;

  const u32 across = streamed.operand.rows;
  const u32 groups = ceil_div<u32>(grouped.operand.rows, GROUP);
  const i64 row = item % across;
  const i64 first = item / across % groups * GROUP;
  const i64 batch = item / across / groups;
  const int rows = batch < problem.batches ? min(grouped.operand.rows - first, i64{GROUP}) : 0;
  const i64 begin = split.begin();
  const u32 length = split.length(problem);
  const auto start = [&](const Side& side, i64 at) {
    return side.matrix + batch * side.operand.batch_stride + at * side.operand.row_stride +
           (begin + share) * side.operand.k_stride;
  };

  Walk<GROUP> walk{};
  walk.streamed = start(streamed, row);
  walk.streamed_step = sharers * streamed.operand.k_stride;
  walk.grouped_step = sharers * grouped.operand.k_stride;
  // A group that overhangs its operand repeats its first row.
#pragma unroll
  for (int i = 0; i < GROUP; ++i) walk.grouped[i] = start(grouped, first + (i < rows ? i : 0));

  wait_for_previous_kernel();
  allow_next_kernel();
  if (rows > 0) walk.take((length + sharers - 1 - share) >> (__ffs(sharers) - 1));
  add_shares(walk.sums, sharers, k_major ? 1 : blockDim.x, share == 0);
  if (share != 0) return;
  output.write_run(
      problem, walk.sums,
      batch * problem.c_batch_stride + row * streamed.c_stride + first * grouped.c_stride,
      grouped.c_stride, [&](int i) { return i < rows; },
      [&](int i) { return streams_a ? first + i : row; });
}

// A block's x runs over the sharers if the streamed operand is K-major, and otherwise
// over items. Its y runs over the other.
extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_direct_1(const Element* a, const Element* b, float* c, const Element* bias,
                  const Element* residual, const Problem problem, const SplitK split,
                  u32 streams_a) {
  multiply_items<1>(a, b, {c + blockIdx.y * split.stride, bias, residual}, problem, split,
                    streams_a);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_direct_2(const Element* a, const Element* b, float* c, const Element* bias,
                  const Element* residual, const Problem problem, const SplitK split,
                  u32 streams_a) {
  multiply_items<2>(a, b, {c + blockIdx.y * split.stride, bias, residual}, problem, split,
                    streams_a);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_direct_4(const Element* a, const Element* b, float* c, const Element* bias,
                  const Element* residual, const Problem problem, const SplitK split,
                  u32 streams_a) {
  multiply_items<4>(a, b, {c + blockIdx.y * split.stride, bias, residual}, problem, split,
                    streams_a);
}

// Sums, extremes and argmax of rows.
//
// Where there are too few rows to fill the GPU, gridDim.y teams share each, and write a partial
// result apiece. A second launch then merges those.

#include "chunk.cuh"
#include "cut.cuh"
#include "summary.cuh"
#include "team.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;

// The chunks that a thread loads at a time.
constexpr int BATCH = 4;

enum Output : u32 { AS_F32, AS_BF16, AS_F16, AS_INDEX };

struct Problem {
  u64 rows, columns, stride;
  // A sum is divided by this. An extreme is the largest of the elements times this, 1 or -1.
  float factor;
  Output output;
};

template <int LENGTH>
__device__ __forceinline__ void see(Sum& sum, const Chunk<ELEMENT, LENGTH>& chunk, u32, float) {
  sum.value += chunk.sum([](float x) { return x; });
}

template <int LENGTH>
__device__ __forceinline__ void see(Largest& largest, const Chunk<ELEMENT, LENGTH>& chunk,
                                    u32 column, float sign) {
#pragma unroll
  for (int i = 0; i < LENGTH; ++i) largest.see(chunk[i] * sign, column + i);
}

__device__ __forceinline__ void write(float value, void* out, u64 row, Output output) {
  if (output == AS_F32) static_cast<f32*>(out)[row] = value;
  if (output == AS_BF16) static_cast<bf16*>(out)[row] = narrow<bf16>(value);
  if (output == AS_F16) static_cast<f16*>(out)[row] = narrow<f16>(value);
}

__device__ __forceinline__ void write(Sum sum, void* out, u64 row, const Problem& problem) {
  write(sum.value / problem.factor, out, row, problem.output);
}

__device__ __forceinline__ void write(Largest largest, void* out, u64 row, const Problem& problem) {
  write(largest.value * problem.factor, out, row, problem.output);
  if (problem.output == AS_INDEX) {
    static_cast<u32*>(out)[row] = problem.columns ? largest.found() : Largest::NO_INDEX;
  }
}

extern "C" __global__ void __launch_bounds__(1024)
    reduce_rows(const ELEMENT* x, uint2* partials, void* out, const Problem problem) {
  allow_next_kernel();
  const Team team{};
  x += team.row * problem.stride;
  const Cut cut(x, team.row < problem.rows ? problem.columns : 0);
  const Piece* pieces = reinterpret_cast<const Piece*>(x + cut.head);
  const u32 span = BATCH * team.size;

  wait_for_previous_kernel();
  SUMMARY summary = SUMMARY::none();
#pragma unroll 1
  for (u32 i = team.rank; i < cut.loose && blockIdx.y == 0; i += team.size) {
    see(summary, Chunk<ELEMENT, 1>{x[cut.column(i)]}, cut.column(i), problem.factor);
  }
#pragma unroll 1
  for (u64 at = blockIdx.y * span + team.rank; at < cut.chunks; at += gridDim.y * span) {
    const u32 left = min(cut.chunks - at, u64(span));
    Piece batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i * team.size < left) batch[i] = (pieces + at)[i * team.size];
    }
    // A sum is short before it joins the long one, which keeps its error small.
    SUMMARY of_batch = SUMMARY::none();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 column = cut.head + (u32(at) + i * team.size) * WIDTH;
      if (i * team.size < left) see(of_batch, batch[i], column, problem.factor);
    }
    summary = summary.with(of_batch);
  }
  summary = team.merge(summary);
  if (team.rank != 0 || team.row >= problem.rows) return;
  if (partials) {
    partials[team.row * gridDim.y + blockIdx.y] = same_bytes<uint2>(summary);
  } else {
    write(summary, out, team.row, problem);
  }
}

// A block merges the `parts` of one row, and has a thread for each.
extern "C" __global__ void __launch_bounds__(1024)
    reduce_parts(const uint2* partials, const u32 parts, void* out, const Problem problem) {
  allow_next_kernel();
  const Team team{};
  wait_for_previous_kernel();
  const uint2* partial = partials + team.row * parts + team.rank;
  const SUMMARY summary =
      team.merge(team.rank < parts ? same_bytes<SUMMARY>(*partial) : SUMMARY::none());
  if (team.rank == 0) write(summary, out, team.row, problem);
}

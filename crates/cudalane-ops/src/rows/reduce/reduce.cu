// Sums, extremes and argmax of rows.
//
// Where there are too few rows to fill the GPU, gridDim.y teams share each, and write a partial
// result apiece. A second launch then merges those.

#include "chunk.cuh"
#include "summary.cuh"
#include "team.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;

// The chunks that a thread loads at a time.
constexpr int BATCH = WIDTH == 1 ? 16 : 4;

enum Output : u32 { AS_F32, AS_BF16, AS_F16, AS_INDEX };

// Lengths and strides are in chunks.
struct Problem {
  u64 rows, chunks, stride;
  // A sum is divided by this. An extreme is the largest of the elements times this, 1 or -1.
  float factor;
  Output output;
};

__device__ __forceinline__ void see(Sum& sum, const Piece& chunk, u64, float) {
  sum.value += chunk.sum([](float x) { return x; });
}

__device__ __forceinline__ void see(Largest& largest, const Piece& chunk, u64 at, float sign) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) largest.see(chunk[i] * sign, u32(at) * WIDTH + i);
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
    static_cast<u32*>(out)[row] = problem.chunks ? largest.found() : Largest::NO_INDEX;
  }
}

extern "C" __global__ void __launch_bounds__(1024)
    reduce_rows(const Piece* x, uint2* partials, void* out, const Problem problem) {
  allow_next_kernel();
  const Team team;
  const u64 chunks = team.row < problem.rows ? problem.chunks : 0;
  const u32 span = BATCH * team.size;
  x += team.row * problem.stride;

  wait_for_previous_kernel();
  SUMMARY summary = SUMMARY::none();
#pragma unroll 1
  for (u64 at = blockIdx.y * span + team.rank; at < chunks; at += gridDim.y * span) {
    const u32 left = min(chunks - at, u64(span));
    Piece batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i * team.size < left) batch[i] = (x + at)[i * team.size];
    }
    // A sum is short before it joins the long one, which keeps its error small.
    SUMMARY of_batch = SUMMARY::none();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i * team.size < left) see(of_batch, batch[i], at + i * team.size, problem.factor);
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
  const Team team;
  wait_for_previous_kernel();
  const uint2* partial = partials + team.row * parts + team.rank;
  const SUMMARY summary =
      team.merge(team.rank < parts ? same_bytes<SUMMARY>(*partial) : SUMMARY::none());
  if (team.rank == 0) write(summary, out, team.row, problem);
}

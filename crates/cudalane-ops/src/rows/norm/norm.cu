// RMSNorm and LayerNorm, in one pass over memory.
//
// A team loads its row, adds the residual and stores that sum, takes the mean if the norm is
// centred, then the mean square about it, and writes the result.

#include "held_row.cuh"
#include "summary.cuh"

// Lengths and strides are in chunks.
struct Problem {
  u64 rows, chunks, x_stride, out_stride;
  float epsilon;
  u32 is_centred;
};

__device__ __forceinline__ Piece plus(const Piece& a, const Piece& b) {
  return Piece::of([&](int i) { return a[i] + b[i]; });
}

// Replaces both the row and `residual` with their sum.
__device__ __forceinline__ void add_residual(HeldRow& row, Piece* residual) {
  constexpr int MOST = WIDTH == 1 ? 8 : 4, BATCH = HELD < MOST ? HELD : MOST;
  static_assert(HELD % BATCH == 0);
#pragma unroll
  for (int first = 0; first < HELD; first += BATCH) {
    Piece terms[BATCH];
#pragma unroll
    for (int i = first; i < first + BATCH; ++i) {
      if (row.has(i)) terms[i - first] = residual[row.place(i)];
    }
#pragma unroll
    for (int i = first; i < first + BATCH; ++i) {
      if (row.has(i)) residual[row.place(i)] = row.held[i] = plus(row.held[i], terms[i - first]);
    }
  }
  row.for_overflow([&](const Piece& chunk, u64 at) { residual[at] = plus(chunk, residual[at]); });
  row.source = residual;
}

// The weights and biases of one chunk.
struct Affine {
  Piece weight = Piece::filled(1.0f);
  Piece bias = Piece::filled(-0.0f);

  __device__ __forceinline__ void load(const Piece* weights, const Piece* biases, u64 at) {
    if (weights) weight = weights[at];
    if (biases) bias = biases[at];
  }
};

extern "C" __global__ void __launch_bounds__(1024, 1)
    norm_rows(const Piece* x, const Piece* weights, const Piece* biases, Piece* residual,
              Piece* out, const Problem problem) {
  allow_next_kernel();
  const Team team{};
  HeldRow row{team, x + team.row * problem.x_stride, team.row < problem.rows ? problem.chunks : 0};
  const u64 start = team.row * problem.out_stride;
  const float share = 1.0f / float(problem.chunks * WIDTH);

  wait_for_previous_kernel();
  row.load();
  // With registers to spare, everything comes in one round trip.
  Affine affine;
  if (HELD == 1 && row.has(0)) affine.load(weights, biases, row.place(0));
  if (residual) add_residual(row, residual + start);

  float mean = 0.0f;
  if (problem.is_centred) {
    row.for_each([&](const Piece& chunk, u64) { mean += chunk.sum([](float x) { return x; }); });
    mean = team.merge<0>(Sum{mean}).value * share;
  }
  float squares = 0.0f;
  row.for_each([&](const Piece& chunk, u64) {
    squares += chunk.sum([&](float x) { return (x - mean) * (x - mean); });
  });
  const float scale = rsqrtf(team.merge<1>(Sum{squares}).value * share + problem.epsilon);

  row.for_each([&](const Piece& chunk, u64 at) {
    if (HELD > 1) affine.load(weights, biases, at);
    out[start + at] = Piece::of(
        [&](int i) { return fmaf((chunk[i] - mean) * scale, affine.weight[i], affine.bias[i]); });
  });
  team.leave();
}

// RMSNorm and LayerNorm, in one pass over memory.
//
// A team loads its row, adds the residual and stores that sum, takes the mean if the norm is
// centred, then the mean square about it, and writes the result. In a cluster, each thread takes
// its own mean first, so that one exchange serves for both.
//
// Unless LOOSE is 1, every array's rows are whole, aligned chunks. If it is, a row of the output
// and of the residual is as far from alignment as that of the input, and the team has a thread for
// each loose element.

#include "cut.cuh"
#include "held_row.cuh"
#include "summary.cuh"

struct Problem {
  u64 rows, columns, x_stride, out_stride;
  // If not zero, the weights and the biases each have WIDTH copies this far apart. Copy h is
  // aligned from its h-th element.
  u64 copy_stride;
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

// The weights and biases of LENGTH columns.
template <int LENGTH, bool ALIGNED = !LOOSE>
struct Affine {
  using Values = Chunk<ELEMENT, LENGTH>;

  Values weight = Values::filled(1.0f);
  Values bias = Values::filled(-0.0f);

  static __device__ __forceinline__ Values at(const ELEMENT* from) {
    return ALIGNED ? *reinterpret_cast<const Values*>(from) : Values::unaligned(from);
  }

  __device__ __forceinline__ void load(const ELEMENT* weights, const ELEMENT* biases, u64 column) {
    if (weights) weight = at(weights + column);
    if (biases) bias = at(biases + column);
  }

  __device__ __forceinline__ Values apply(const Values& x, float mean, float scale) const {
    return Values::of([&](int i) { return fmaf((x[i] - mean) * scale, weight[i], bias[i]); });
  }
};

extern "C" __global__ void __launch_bounds__(1024, 1)
    norm_rows(const ELEMENT* x, const ELEMENT* weights, const ELEMENT* biases, ELEMENT* residual,
              ELEMENT* out, const Problem problem) {
  allow_next_kernel();
  const Team team{};
  x += team.row * problem.x_stride;
  const Cut cut(x, team.row < problem.rows ? problem.columns : 0, LOOSE);
  HeldRow row{team, reinterpret_cast<const Piece*>(x + cut.head), cut.chunks};
  if (LOOSE && weights) weights += cut.head * problem.copy_stride;
  if (LOOSE && biases) biases += cut.head * problem.copy_stride;
  const bool has_loose = team.rank < cut.loose;
  const u64 start = team.row * problem.out_stride;
  const float share = 1.0f / float(problem.columns);

  wait_for_previous_kernel();
  auto loose = Chunk<ELEMENT, 1>::filled(0.0f);
  if (has_loose) loose.words[0] = x[cut.column(team.rank)];
  row.load();
  // With registers to spare, everything comes in one round trip.
  Affine<WIDTH> affine;
  if (HELD == 1 && row.has(0)) affine.load(weights, biases, cut.head + row.place(0) * WIDTH);
  if (residual) {
    add_residual(row, reinterpret_cast<Piece*>(residual + start + cut.head));
    ELEMENT* sum = residual + start + cut.column(team.rank);
    if (has_loose) *sum = loose.words[0] = narrow<ELEMENT>(loose[0] + widen(*sum));
  }

  float mean = 0.0f, count = has_loose;
  if (problem.is_centred) {
    mean = loose[0];
    row.for_each([&](const Piece& chunk, u64) {
      mean += chunk.sum([](float x) { return x; });
      count += WIDTH;
    });
    mean = CLUSTERED ? mean / fmaxf(count, 1.0f) : team.merge<0>(Sum{mean}).value * share;
  }
  const auto square = [&](float x) { return (x - mean) * (x - mean); };
  float squares = has_loose ? square(loose[0]) : 0.0f;
  row.for_each([&](const Piece& chunk, u64) { squares += chunk.sum(square); });
  if (CLUSTERED && problem.is_centred) {
    const Moments moments = team.merge(Moments{count, mean, squares});
    mean = moments.mean, squares = moments.squares;
  } else {
    squares = team.merge<1>(Sum{squares}).value;
  }
  const float scale = rsqrtf(squares * share + problem.epsilon);

  if (has_loose) {
    Affine<1> own;
    own.load(weights, biases, cut.column(team.rank));
    out[start + cut.column(team.rank)] = own.apply(loose, mean, scale).words[0];
  }
  Piece* pieces = reinterpret_cast<Piece*>(out + start + cut.head);
  if (LOOSE && CLUSTERED && problem.copy_stride) {
    Affine<WIDTH, true> copied;
    return row.for_each([&](const Piece& chunk, u64 at) {
      copied.load(weights, biases, cut.head + at * WIDTH);
      pieces[at] = copied.apply(chunk, mean, scale);
    });
  }
  row.for_each([&](const Piece& chunk, u64 at) {
    if (HELD > 1) affine.load(weights, biases, cut.head + at * WIDTH);
    pieces[at] = affine.apply(chunk, mean, scale);
  });
}

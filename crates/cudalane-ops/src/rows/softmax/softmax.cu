// Softmax and log-softmax, in one pass over memory and with one exchange within the team.

#include "held_row.cuh"
#include "numbers.cuh"

// Lengths and strides are in chunks.
struct Problem {
  u64 rows, chunks, x_stride, out_stride;
  float scale;
  // The scale times log2(e).
  float rate;
};

// `sum` is that of 2^((x - peak) * rate). The peak starts finite, so that minus infinity adds zero.
struct Mass {
  float peak, sum;

  static __device__ __forceinline__ Mass none() { return {-LARGEST_FLOAT, 0.0f}; }

  __device__ __forceinline__ float weight(float x, float rate) const {
    return quick_exp2((x - peak) * rate);
  }

  __device__ __forceinline__ Mass with(Mass other, float rate) const {
    const Mass high = peak > other.peak ? *this : other, low = peak > other.peak ? other : *this;
    return {high.peak, fmaf(low.sum, high.weight(low.peak, rate), high.sum)};
  }

  __device__ __forceinline__ void see(const Piece& chunk, float rate) {
    const float before = peak;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) peak = fmaxf(peak, chunk[i]);
    sum = fmaf(sum, weight(before, rate), chunk.sum([&](float x) { return weight(x, rate); }));
  }
};

// Without `x`, it works in place.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, LEAST_BLOCKS)
    softmax_rows(const Piece* x, Piece* out, const Problem problem, const bool is_log) {
  allow_next_kernel();
  const Team team;
  const Piece* source = (x ? x : out) + team.row * problem.x_stride;
  HeldRow row{team, source, team.row < problem.rows ? problem.chunks : 0};
  out += team.row * problem.out_stride;

  wait_for_previous_kernel();
  row.load();
  Mass mass = Mass::none();
  row.for_each([&](const Piece& chunk, u64) { mass.see(chunk, problem.rate); });
  mass = team.merge(mass, problem.rate);

  if (is_log) {
    const float shift = -logf(mass.sum);
    row.for_each([&](const Piece& chunk, u64 at) {
      out[at] = Piece::of([&](int i) { return fmaf(chunk[i] - mass.peak, problem.scale, shift); });
    });
  } else {
    const float share = quick_reciprocal(mass.sum);
    row.for_each([&](const Piece& chunk, u64 at) {
      out[at] = Piece::of([&](int i) { return mass.weight(chunk[i], problem.rate) * share; });
    });
  }
  team.leave();
}

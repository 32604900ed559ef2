// Softmax and log-softmax, in one pass over memory, and with one exchange within a cluster.
//
// A row of the output is as far from alignment as that of the input. The team has a thread for
// each loose element.

#include "cut.cuh"
#include "held_row.cuh"
#include "summary.cuh"

struct Problem {
  u64 rows, columns, x_stride, out_stride;
  float scale;
  // The scale times log2(e).
  float rate;
};

constexpr bool IS_F32 = sizeof(ELEMENT) == sizeof(float);

// The largest element that is not a NaN.
struct Peak {
  float value;

  static __device__ __forceinline__ Peak none() { return {-LARGEST_FLOAT}; }

  __device__ __forceinline__ Peak with(Peak other) const { return {fmaxf(value, other.value)}; }

  template <int LENGTH>
  __device__ __forceinline__ void see(const Chunk<ELEMENT, LENGTH>& chunk) {
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) value = fmaxf(value, chunk[i]);
  }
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

  template <int LENGTH>
  __device__ __forceinline__ void see(const Chunk<ELEMENT, LENGTH>& chunk, float rate) {
    const float before = peak;
    Peak after{peak};
    after.see(chunk);
    peak = after.value;
    sum = fmaf(sum, weight(before, rate), chunk.sum([&](float x) { return weight(x, rate); }));
  }
};

// Without `x`, it works in place.
extern "C" __global__ void __launch_bounds__(1024, 1)
    softmax_rows(const ELEMENT* x, ELEMENT* out, const Problem problem, const bool is_log) {
  allow_next_kernel();
  const Team team{};
  x = (x ? x : out) + team.row * problem.x_stride;
  out += team.row * problem.out_stride;
  const Cut cut(x, team.row < problem.rows ? problem.columns : 0);
  HeldRow row{team, reinterpret_cast<const Piece*>(x + cut.head), cut.chunks};
  const bool has_loose = team.rank < cut.loose;

  wait_for_previous_kernel();
  Chunk<ELEMENT, 1> loose;
  if (has_loose) loose.words[0] = x[cut.column(team.rank)];
  row.load();
  Mass mass = Mass::none();
  if (IS_F32) {
    // Each change of peak adds the bias of `quick_exp2` to a sum, so a block finds its peak first.
    Peak peak = Peak::none();
    if (has_loose) peak.see(loose);
    row.for_each([&](const Piece& chunk, u64) { peak.see(chunk); });
    mass.peak = team.merge_in_block<0>(peak).value;
    const auto weight = [&](float x) { return mass.weight(x, problem.rate); };
    float sum = has_loose ? weight(loose[0]) : 0.0f;
    row.for_each([&](const Piece& chunk, u64) { sum += chunk.sum(weight); });
    mass.sum = team.merge_in_block<1>(Sum{sum}).value;
    mass = team.merge_blocks(mass, problem.rate);
  } else {
    if (has_loose) mass.see(loose, problem.rate);
    row.for_each([&](const Piece& chunk, u64) { mass.see(chunk, problem.rate); });
    mass = team.merge(mass, problem.rate);
  }

  const float factor = is_log   ? -logf(mass.sum)
                       : IS_F32 ? 1.0f / mass.sum
                                : quick_reciprocal(mass.sum);
  const auto logarithm = [&](float x) { return fmaf(x - mass.peak, problem.scale, factor); };
  const auto share = [&](float x) { return mass.weight(x, problem.rate) * factor; };
  if (has_loose) {
    out[cut.column(team.rank)] = narrow<ELEMENT>(is_log ? logarithm(loose[0]) : share(loose[0]));
  }
  Piece* pieces = reinterpret_cast<Piece*>(out + cut.head);
  if (is_log) {
    row.for_each([&](const Piece& chunk, u64 at) { pieces[at] = chunk.map(logarithm); });
  } else {
    row.for_each([&](const Piece& chunk, u64 at) { pieces[at] = chunk.map(share); });
  }
}

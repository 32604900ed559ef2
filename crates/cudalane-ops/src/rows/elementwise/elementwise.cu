// out = function(scale * a + offset), combined with b if there is one.
//
// The function and the operator are chosen once for all of a thread's elements.

#include "chunk.cuh"
#include "function.cuh"
#include "tile.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;

// The elements of a thread.
constexpr int COUNT = BATCH * WIDTH;

enum Operator : u32 { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAX, MIN };

// Strides are in chunks.
struct Problem {
  u64 a_stride, b_stride, out_stride;
  float scale, offset;
  Function function;
  Operator combination;
};

template <typename F>
__device__ __forceinline__ void zip(float (&a)[COUNT], const Piece (&b)[BATCH], F combine) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) a[i] = combine(a[i], b[i / WIDTH][i % WIDTH]);
}

__device__ __forceinline__ void apply(Operator combination, float (&values)[COUNT],
                                      const Piece (&of_b)[BATCH]) {
  switch (combination) {
    case ADD:
      return zip(values, of_b, [](float a, float b) { return a + b; });
    case SUBTRACT:
      return zip(values, of_b, [](float a, float b) { return a - b; });
    case MULTIPLY:
      return zip(values, of_b, [](float a, float b) { return a * b; });
    case DIVIDE:
      return zip(values, of_b, [](float a, float b) { return a / b; });
    case MAX:
      return zip(values, of_b, [](float a, float b) { return larger(a, b); });
    case MIN:
      return zip(values, of_b, [](float a, float b) { return smaller(a, b); });
  }
}

// Without `a`, it works in place.
extern "C" __global__ void __launch_bounds__(256)
    elementwise(const Piece* a, const Piece* b, Piece* out, const Tiling tiling,
                const Problem problem) {
  allow_next_kernel();
  const Tile tile(tiling);
  wait_for_previous_kernel();
  Piece of_a[BATCH], of_b[BATCH];
  tile.load(tile.start(a ? a : out, problem.a_stride), of_a);
  if (b) tile.load(tile.start(b, problem.b_stride), of_b);

  float values[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    values[i] = fmaf(problem.scale, of_a[i / WIDTH][i % WIDTH], problem.offset);
  }
  apply(problem.function, values);
  if (b) apply(problem.combination, values, of_b);
  tile.store(tile.start(out, problem.out_stride), [&](int chunk) {
    return Piece::of([&](int i) { return values[chunk * WIDTH + i]; });
  });
}

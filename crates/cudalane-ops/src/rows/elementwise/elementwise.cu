// out = function(scale * a + offset), combined with b if there is one.
//
// The function and the operator are chosen once for all of a thread's elements.

#include "chunk.cuh"
#include "function.cuh"
#include "tile.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;

enum Operator : u32 { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAX, MIN };

// Strides are in chunks.
struct Problem {
  u64 a_stride, b_stride, out_stride;
  float scale, offset;
  Function function;
  Operator combination;
};

// Calls `then` with the operator, as a function of two floats.
template <typename F>
__device__ __forceinline__ void with_operator(Operator combination, F then) {
  switch (combination) {
    case ADD:
      return then([](float a, float b) { return a + b; });
    case SUBTRACT:
      return then([](float a, float b) { return a - b; });
    case MULTIPLY:
      return then([](float a, float b) { return a * b; });
    case DIVIDE:
      return then([](float a, float b) { return a / b; });
    case MAX:
      return then([](float a, float b) { return larger(a, b); });
    case MIN:
      return then([](float a, float b) { return smaller(a, b); });
  }
}

// Without `a`, it works in place.
extern "C" __global__ void __launch_bounds__(256)
    elementwise(const Piece* a, const Piece* b, Piece* out, const Tiling tiling,
                const Problem problem) {
  constexpr int COUNT = BATCH * WIDTH;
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
  with_function(problem.function, [&](auto function) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = function(values[i]);
  });
  if (b) {
    with_operator(problem.combination, [&](auto combine) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) values[i] = combine(values[i], of_b[i / WIDTH][i % WIDTH]);
    });
  }
  tile.store(tile.start(out, problem.out_stride), [&](int chunk) {
    return Piece::of([&](int i) { return values[chunk * WIDTH + i]; });
  });
}

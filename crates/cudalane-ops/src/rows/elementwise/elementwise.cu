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

struct Problem {
  u64 columns, a_stride, b_stride, out_stride;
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

#if LOOSE
// The chunks start where the output is aligned, so those at the ends of a row may overhang it.
struct Access {
  const Tile& tile;
  const u64 columns;
  const i64 first;

  __device__ __forceinline__ Access(const Tile& tile, const Problem& problem, const ELEMENT* out)
      : tile(tile),
        columns(tile.left ? problem.columns : 0),
        first(tile.first * WIDTH - reinterpret_cast<u64>(out + tile.row * problem.out_stride) /
                                       sizeof(ELEMENT) % WIDTH) {}

  __device__ __forceinline__ i64 column(int chunk) const {
    return first + chunk * blockDim.x * WIDTH;
  }
  __device__ __forceinline__ bool has(int chunk, int i) const {
    return u64(column(chunk) + i) < columns;
  }
  __device__ __forceinline__ bool is_whole(int chunk) const {
    return has(chunk, 0) && has(chunk, WIDTH - 1);
  }

  __device__ __forceinline__ void load(const ELEMENT* matrix, u64 stride,
                                       Piece (&batch)[BATCH]) const {
#pragma unroll
    for (int chunk = 0; chunk < BATCH; ++chunk) {
      const ELEMENT* from = matrix + tile.row * stride + column(chunk);
      const auto element = [&](int i) { return has(chunk, i) ? widen(from[i]) : 0.0f; };
      batch[chunk] = is_whole(chunk) ? Piece::unaligned(from) : Piece::of(element);
    }
  }

  template <typename F>
  __device__ __forceinline__ void store(ELEMENT* matrix, u64 stride, F piece_of) const {
#pragma unroll
    for (int chunk = 0; chunk < BATCH; ++chunk) {
      ELEMENT* to = matrix + tile.row * stride + column(chunk);
      const Piece piece = piece_of(chunk);
      if (is_whole(chunk)) {
        *reinterpret_cast<Piece*>(to) = piece;
        continue;
      }
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        if (has(chunk, i)) to[i] = narrow<ELEMENT>(piece[i]);
      }
    }
  }
};
#else
// Every row is whole, aligned chunks.
struct Access {
  const Tile& tile;

  __device__ __forceinline__ Access(const Tile& tile, const Problem&, const ELEMENT*)
      : tile(tile) {}

  __device__ __forceinline__ void load(const ELEMENT* matrix, u64 stride,
                                       Piece (&batch)[BATCH]) const {
    tile.load(tile.start(reinterpret_cast<const Piece*>(matrix), stride / WIDTH), batch);
  }

  template <typename F>
  __device__ __forceinline__ void store(ELEMENT* matrix, u64 stride, F piece_of) const {
    tile.store(tile.start(reinterpret_cast<Piece*>(matrix), stride / WIDTH), piece_of);
  }
};
#endif

// Without `a`, it works in place.
extern "C" __global__ void __launch_bounds__(256)
    elementwise(const ELEMENT* a, const ELEMENT* b, ELEMENT* out, const Tiling tiling,
                const Problem problem) {
  allow_next_kernel();
  const Tile tile(tiling);
  const Access access(tile, problem, out);
  wait_for_previous_kernel();
  Piece of_a[BATCH], of_b[BATCH];
  access.load(a ? a : out, problem.a_stride, of_a);
  if (b) access.load(b, problem.b_stride, of_b);

  float values[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    values[i] = fmaf(problem.scale, of_a[i / WIDTH][i % WIDTH], problem.offset);
  }
  apply(problem.function, values);
  if (b) apply(problem.combination, values, of_b);
  access.store(out, problem.out_stride, [&](int chunk) {
    return Piece::of([&](int i) { return values[chunk * WIDTH + i]; });
  });
}

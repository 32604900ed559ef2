// Reads the tensor-core kernel's A operand straight from NCHW images into registers.
//
// An element's address is its pixel's pointer plus its tap's offset, which a table in shared memory
// supplies. Whether it lies in the padding is one addition and one test: the pixel's `bounds` and
// the tap's `place` each pack four fields, and their sum keeps the guard bit on top of every field
// only if the tap is within all four edges.
#pragma once

#include "packed.cuh"
#include "problem.cuh"

// The two fields of one axis, each wide enough for the filter's side and a guard bit.
struct Fields {
  u32 guard;
  u32 low;
  u32 high;

  // `unit` is the lowest bit of the first field.
  __device__ Fields(const Axis& axis, u32 unit)
      : guard(0x80000000u >> (__clz(axis.filter) - 1)), low(unit), high(2 * guard * unit) {}

  __device__ u32 end() const { return 2 * guard * high; }
  __device__ u32 guards() const { return guard * (low + high); }
  __device__ u32 place(int tap) const { return tap * (low - high); }

  // For a window that starts at `start`.
  __device__ u32 bounds(int start, const Axis& axis, const Divisor& dilation) const {
    const auto taps_before = [&](int edge) {
      return min(dilation.divide(max(edge - start, 0) + axis.dilation - 1), axis.filter);
    };
    return (guard - taps_before(0)) * low + (guard + taps_before(axis.input) - 1) * high;
  }
};

// Four threads share a pixel, and take the taps of a slab in turn.
constexpr int SHARERS = 4;
constexpr int THREAD_TAPS = SLAB / SHARERS;

// Offsets are in bytes.
struct alignas(16) ThreadTaps {
  u32 offsets[THREAD_TAPS];
  u32 places[THREAD_TAPS];
};

// A thread's share of one slab, as the A operands of its two steps.
using Fragment = float[SLAB / WGMMA_TF32_DEPTH][4];

// Reads `offset` bytes past `base` if `fields` has every bit of `guards`, and otherwise gives zero.
// The address is added in halves, because a wide multiply-add stalls beside the tensor cores.
__device__ __forceinline__ float load_inside(const float* base, u32 offset, u32 fields,
                                             u32 guards) {
  float value = 0.0f;
  asm volatile(
      "{\n"
      ".reg .pred inside;\n"
      ".reg .u32 low, high;\n"
      ".reg .u64 address;\n"
      "mov.b64 {low, high}, %1;\n"
      "add.cc.u32 low, low, %2;\n"
      "addc.u32 high, high, 0;\n"
      "mov.b64 address, {low, high};\n"
      "setp.eq.u32 inside, %3, 0;\n"
      "@inside ld.global.f32 %0, [address];\n"
      "}"
      : "+f"(value)
      : "l"(base), "r"(offset), "r"(~fields & guards));
  return value;
}

// Goes through the depth of a block's tiles, SLABS slabs at a time: look_up(), then read(). All
// THREADS of the block keep in step. The table has room for TABLE_CHUNKS such chunks.
template <int THREADS, int SLABS, u32 TABLE_CHUNKS>
struct Gatherer {
  static constexpr int CHUNK = SLABS * SLAB;
  using Table = ThreadTaps[TABLE_CHUNKS * SLABS * SHARERS];

  const float* input;
  Table& table;
  const Tile& tile;
  const Problem& problem;
  const int pixel_step;
  const u32 chunks;
  int first_pixel;
  // The chunks before `listed` are or were in the table, and `left` of them are still to be read.
  u32 listed = 0;
  u32 left;
  u32 position;
  // This thread's two pixels.
  const float* corners[2];
  u32 bounds[2];
  u32 guards;
  ThreadTaps taps[SLABS];

  __device__ __forceinline__ Gatherer(const float* input, Table& table, const Tile& tile,
                                      int pixel_step, const Problem& problem)
      : input(input),
        table(table),
        tile(tile),
        problem(problem),
        pixel_step(pixel_step),
        chunks(ceil_div<u32>(tile.depth, CHUNK)),
        first_pixel(tile.first_pixel) {
    find_pixels();
    rewind();
    list_taps();
  }

  __device__ __forceinline__ void look_up() {
    if (left == 0) {
      if (listed == chunks) {
        listed = 0;
        first_pixel += pixel_step;
        find_pixels();
      }
      rewind();
      if (chunks > TABLE_CHUNKS && first_pixel < problem.pixels) {
        __syncthreads();
        list_taps();
      }
    }
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) taps[slab] = table[position + slab * SHARERS];
    position += SLABS * SHARERS;
    --left;
  }

  __device__ __forceinline__ void read(Fragment (&values)[SLABS]) const {
#pragma unroll
    for (int i = 0; i < SLABS * THREAD_TAPS * 2; ++i) {
      const int pixel = i % 2, turn = i / 2 % THREAD_TAPS, slab = i / 2 / THREAD_TAPS;
      values[slab][turn / 2][turn % 2 * 2 + pixel] =
          load_inside(corners[pixel], taps[slab].offsets[turn],
                      bounds[pixel] + taps[slab].places[turn], guards);
    }
  }

 private:
  // Past the last tile, bounds of zero read nothing.
  __device__ __forceinline__ void find_pixels() {
    const Fields y(problem.y, 1), x(problem.x, y.end());
    guards = y.guards() + x.guards();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int pixel = first_pixel + threadIdx.x / WARPGROUP * WGMMA_ROWS + accumulator_row(2 * i);
      const Window window = window_of(pixel, tile.group, problem);
      corners[i] = input + window.offset;
      bounds[i] = y.bounds(window.y, problem.y, problem.y_dilation) +
                  x.bounds(window.x, problem.x, problem.x_dilation);
      if (pixel >= problem.pixels) bounds[i] = 0;
      // Otherwise the compiler redoes part of this arithmetic for every element.
      asm("" : "+l"(corners[i]), "+r"(bounds[i]));
    }
  }

  __device__ __forceinline__ void rewind() {
    left = min(chunks - listed, TABLE_CHUNKS);
    listed += left;
    position = threadIdx.x % SHARERS;
  }

  // Taps past the last input channel are put below the filter, where no pixel sees them.
  __device__ __forceinline__ void list_taps() {
    const Fields y(problem.y, 1), x(problem.x, y.end());
    const int first = tile.first_depth + (listed - left) * CHUNK;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < left * CHUNK; i += THREADS) {
      const Tap tap = tap_of(first + i, problem);
      const int row = first + i < problem.depth ? tap.row : problem.y.filter;
      ThreadTaps& entry = table[i / SLAB * SHARERS + i % SHARERS];
      entry.offsets[i % SLAB / SHARERS] = tap.offset * sizeof(float);
      entry.places[i % SLAB / SHARERS] = y.place(row) + x.place(tap.column);
    }
    __syncthreads();
  }
};

// Converts a matrix from ELEMENT to TARGET.

#include "chunk.cuh"
#include "tile.cuh"

using From = Chunk<ELEMENT, WIDTH>;
using To = Chunk<TARGET, WIDTH>;

// Strides are in chunks.
extern "C" __global__ void convert(const From* x, To* out, const Tiling tiling, const u64 x_stride,
                                   const u64 out_stride) {
  allow_next_kernel();
  const Tile tile(tiling);
  wait_for_previous_kernel();
  From batch[BATCH];
  tile.load(tile.start(x, x_stride), batch);
  tile.store(tile.start(out, out_stride),
             [&](int chunk) { return To::of([&](int i) { return batch[chunk][i]; }); });
}

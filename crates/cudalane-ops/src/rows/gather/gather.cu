// Copies the rows of a table that indices name, in words of type WORD.

#include "tile.cuh"

// Strides are in words.
extern "C" __global__ void gather_rows(const WORD* table, const u32* indices, WORD* out,
                                       const Tiling tiling, const u64 table_rows,
                                       const u64 table_stride, const u64 out_stride) {
  allow_next_kernel();
  const Tile tile(tiling);
  wait_for_previous_kernel();
  if (tile.left == 0) return;
  const u32 index = indices[tile.row];
  WORD batch[BATCH] = {};
  if (index < table_rows) tile.load(table + index * table_stride + tile.first, batch);
  tile.store(tile.start(out, out_stride), [&](int i) { return batch[i]; });
}

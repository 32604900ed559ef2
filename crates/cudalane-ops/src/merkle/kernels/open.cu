// Gathers the rows and the paths that open a Merkle tree. A block has one index at a time.
#include "layout.cuh"

// kernels/open.rs declares the same struct and documents its fields.
struct Opening {
  Strided matrices[MOST_MATRICES];
  u32 levels[MOST_MATRICES];
  u64 height, len;
  u32 count, path_len;
};

extern "C" __global__ void merkle_open(const __grid_constant__ Opening opening, const u32* digests,
                                       const u32* indices, u64 index_count, u32* output) {
  for (u64 query = blockIdx.x; query < index_count; query += gridDim.x) {
    const u64 index = indices[query];
    const bool is_leaf = index < opening.height;
    u32* to = output + query * opening.len;
    for (u32 i = 0; i < opening.count; ++i) {
      const Strided& matrix = opening.matrices[i];
      const u32* row = matrix.data + (index >> opening.levels[i]) * matrix.row_stride;
      for (u64 column = threadIdx.x; column < matrix.columns; column += blockDim.x) {
        to[column] = is_leaf ? row[column * matrix.column_stride] : 0;
      }
      to += matrix.columns;
    }
    for (u32 word = threadIdx.x; word < opening.path_len * DIGEST; word += blockDim.x) {
      u64 start = 0, nodes = opening.height;
      const u32 level = word / DIGEST;
      for (u32 below = 0; below < level; ++below, nodes = ceil_div<u64>(nodes, 2)) {
        start += padded(nodes);
      }
      to[word] = is_leaf ? digests[(start + (index >> level ^ 1)) * DIGEST + word % DIGEST] : 0;
    }
  }
}

// The kernel of tiled.cuh.
//
// The build defines ELEMENT, SUBTILES, THREAD_ROWS and RESIDENT_BLOCKS, and maybe PLAIN.

#include "redo.cuh"
#include "tiled.cuh"

using namespace tiled;

// With `redo`, computes only the rows that it lists.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attention_tiled(const Problem given, const ELEMENT* q, const ELEMENT* k, const ELEMENT* v,
                    void* out, Partial* partials, const SplitK split, const Redo redo) {
  const Problem problem = given.compiled();
  extern __shared__ float4 shared_quads[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_quads);
  wait_for_previous_kernel();
  allow_next_kernel();
  if (redo.words && !redo.any()) return;

  const u32 row_blocks = ceil_div(problem.rows, BLOCK_ROWS);
  for (u64 task = blockIdx.x; task < problem.heads * row_blocks; task += gridDim.x) {
    const u64 head = task / row_blocks;
    // The last rows go first, because under a causal mask they take longest.
    const u32 first_row = ((head + 1) * row_blocks - 1 - task) * BLOCK_ROWS;
    if (redo.words && !redo.at(problem, head, first_row)) continue;
    attend(shared, problem, q, k, v, out, partials, split, head, first_row);
  }
}

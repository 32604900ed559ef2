// Times SP1's KoalaBear Poseidon2 tree over a column-major matrix, for `cudalane bench merkle`.
//
// usage: bin/merkle LOG_ROWS:COLUMNS:NAME...
//
// SP1's permutation has Plonky3's width, S-box and rounds, but an older diagonal, so its root is
// not ours. The last row is checked instead, by climbing from it to the root. Each case prints a
// line of JSON.

#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include "merkle_tree/merkle_tree.cu"

using Hasher = poseidon2::KoalaBearHasher;
using Digest = kb31_t[8];

constexpr int RUNS = 5;

static void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

__global__ void fill(kb31_t* matrix, size_t len) {
  const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < len) matrix[i].val = i * 0x9e3779b97f4a7c15 >> 34;
}

// Node i's children are 2i + 1 and 2i + 2, so the last leaf is a right child all the way up.
__global__ void climb(kb31_t* matrix, Digest* tree, size_t rows, size_t columns) {
  alignas(16) Digest node;
  poseidon2::KoalaBearHasherState sponge;
  sponge.absorbRow(Hasher(), matrix, rows - 1, columns, rows);
  sponge.finalize(Hasher(), node);
  for (size_t i = 2 * rows - 2; i > 0; i = (i - 1) / 2) Hasher::compress(tree[i - 1], node, node);
  for (int i = 0; i < 8; ++i) {
    if (node[i].val != tree[0][i].val) __trap();
  }
}

// The launches of SP1's prover: the leaves, and then each layer.
static void commit(kb31_t* matrix, Digest* tree, size_t log_rows, size_t columns) {
  const auto launch = [](void* kernel, size_t log_nodes, size_t threads, std::vector<void*> list) {
    const size_t blocks = ((size_t(1) << log_nodes) + threads - 1) / threads;
    check(cudaLaunchKernel(kernel, blocks, threads, list.data()));
  };
  Hasher hasher;
  launch(leaf_hash_merkle_tree_koala_bear_16_kernel(), log_rows, 256,
         {&hasher, &matrix, &tree, &columns, &log_rows});
  for (size_t layer = log_rows; layer-- > 0;) {
    launch(compress_merkle_tree_koala_bear_16_kernel(), layer, 512, {&hasher, &tree, &layer});
  }
}

static void measure(const char* request) {
  size_t log_rows, columns;
  int name_at = 0;
  sscanf(request, "%zu:%zu:%n", &log_rows, &columns, &name_at);
  if (name_at == 0 || log_rows > 30) {
    throw std::invalid_argument(std::string(request) + " is not LOG_ROWS:COLUMNS:NAME");
  }
  const size_t rows = size_t(1) << log_rows;
  kb31_t* matrix;
  Digest* tree;
  check(cudaMalloc(&matrix, rows * columns * sizeof(kb31_t)));
  check(cudaMalloc(&tree, 2 * rows * sizeof(Digest)));
  fill<<<rows * columns / 256 + 1, 256>>>(matrix, rows * columns);

  cudaEvent_t marks[RUNS + 1];
  for (cudaEvent_t& mark : marks) check(cudaEventCreate(&mark));
  // The run before the first mark is not counted.
  for (cudaEvent_t mark : marks) {
    commit(matrix, tree, log_rows, columns);
    check(cudaEventRecord(mark));
  }
  climb<<<1, 1>>>(matrix, tree, rows, columns);
  check(cudaDeviceSynchronize());
  float ms[RUNS];
  for (int i = 0; i < RUNS; ++i) check(cudaEventElapsedTime(&ms[i], marks[i], marks[i + 1]));
  std::sort(ms, ms + RUNS);
  printf(R"({"case": "%s", "peer": "SP1", "ms": %f})"
         "\n",
         request + name_at, ms[RUNS / 2]);
  check(cudaFree(matrix));
  check(cudaFree(tree));
}

int main(int argc, char** argv) try {
  std::for_each(argv + 1, argv + argc, measure);
} catch (const std::exception& error) {
  fprintf(stderr, "%s\n", error.what());
  return 1;
}

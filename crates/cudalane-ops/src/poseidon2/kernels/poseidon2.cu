// Batches of Poseidon2 permutations, and the search for a proof of work. A thread has one state.
#include "permutation.cuh"
#include "words.cuh"

constexpr int THREADS = 128;

extern "C" __global__ void __launch_bounds__(THREADS)
    poseidon2_permute(u32* states, u64 count, const __grid_constant__ Schedule schedule) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= count) return;
  State x;
  load_words<WIDTH>(x, states + index * WIDTH, is_aligned(states, 16));
  permute(x, schedule);
  store_words<WIDTH>(states + index * WIDTH, x, is_aligned(states, 16));
}

// Lowers `*witness` to the least candidate that passes. A thread tries its candidates in rising
// order, and stops only above one that has passed, so the result does not depend on timing.
extern "C" __global__ void __launch_bounds__(THREADS)
    poseidon2_grind(const u32* state, u32 input, u32 output, u32 mask, u32* witness,
                    const __grid_constant__ Schedule schedule) {
  const volatile u32& least = *witness;
  for (u32 candidate = blockIdx.x * THREADS + threadIdx.x; candidate < min(P, least);
       candidate += gridDim.x * THREADS) {
    State x;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i)
      x[i] = i == input ? Field::from_plain(candidate).word : state[i];
    permute(x, schedule);
    Field sample = {};
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sample.word |= i == output ? x[i] : 0;
    if ((sample.to_plain() & mask) == 0) atomicMin(witness, candidate);
  }
}

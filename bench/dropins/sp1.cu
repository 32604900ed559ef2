// sp1-gpu-sys's runtime layer and transforms, beside their drop-in.
#include "cudalane_sp1.h"
#include "sides.h"

#define OK(side, function, ...) \
  CHECK(ON(side, function)(__VA_ARGS__).message == ON(side, CUDA_SUCCESS_CSL).message)

constexpr uint64_t P = 0x7f000001;

static int status = 0;

__global__ void fill(uint32_t* values, size_t len) { EACH(i, len) values[i] = scramble(i) % P; }

// Checks that each function gives the same bits on both sides, and times it if it has `rounds`.
static void transforms(cudaStream_t stream, int log_len, int log_factor, int count, int rounds) {
  const size_t len = size_t(count) << log_len << log_factor;
  uint32_t *input = allocate<uint32_t>(len),
           *data[] = {allocate<uint32_t>(len), allocate<uint32_t>(len)};
  fill<<<1024, 256, 0, stream>>>(input, len);
  const auto compare = [&](std::string name, bool is_timed, auto call) {
    for (Side side : SIDES) {
      CUDA(cudaMemcpyAsync(data[side], input, 4 * len, cudaMemcpyDeviceToDevice, stream));
      call(side);
    }
    name = "SP1: " + name + ", 2^" + std::to_string(log_len) + " x " + std::to_string(count);
    if (!same_bits(data[ORIGINAL], data[OURS], 4 * len)) {
      fprintf(stderr, "%s, blown up by 2^%d: the bits differ\n", name.c_str(), log_factor);
      status = 1;
      return;
    }
    if (is_timed && rounds > 0) compare_work(name, stream, rounds, call);
  };

  // In Montgomery form: 1; the inverse of the generator, for which SP1 skips the shift; another.
  const uint32_t one = (1ull << 32) % P, third = (P + 1) / 3 * one % P;
  for (uint32_t shift : {one, third, 123456789u}) {
    for (bool order : {true, false}) {
      const bool is_timed = shift == one && order;
      compare("batch_coset_dft", is_timed, [&](Side side) {
        OK(side, batch_coset_dft, data[side], input, log_len, log_factor, shift, count, order,
           stream);
      });
      compare("batch_coset_dft_in_place", is_timed, [&](Side side) {
        OK(side, batch_coset_dft_in_place, data[side], log_len, log_factor, shift, count, order,
           stream);
      });
      compare("batch_lde_shift_in_place", is_timed, [&](Side side) {
        OK(side, batch_lde_shift_in_place, data[side], log_len, log_factor, shift, count, order,
           stream);
      });
    }
  }
  compare("batch_NTT", true,
          [&](Side side) { OK(side, batch_NTT, data[side], log_len, count, stream); });
  compare("batch_iNTT", true,
          [&](Side side) { OK(side, batch_iNTT, data[side], log_len, count, stream); });
  for (uint32_t* memory : {input, data[ORIGINAL], data[OURS]}) CUDA(cudaFree(memory));
}

int main(int argc, char** argv) {
  load(argc, argv);
  cudaStream_t stream;
  cudaMemPool_t pool;
  OK(OURS, cuda_stream_create, &stream);
  // As SP1's prover does.
  OK(OURS, cuda_device_get_default_mem_pool, &pool, 0);
  OK(OURS, cuda_mem_pool_set_release_threshold, pool, UINT64_MAX);

  compare_calls("SP1: allocate and free 1 MiB", stream, [&](Side side) {
    void* memory;
    OK(side, cuda_malloc_async, &memory, 1 << 20, stream);
    OK(side, cuda_free_async, memory, stream);
  });
  size_t zero = 0;
  void* arguments[] = {&zero, &zero};
  compare_calls("SP1: launch", stream, [&](Side side) {
    OK(side, cuda_launch_kernel, (void*)fill, 1, 32, arguments, 0, stream);
  });

  for (Side side : SIDES) OK(side, sppark_init, stream);
  // SP1's kernel that spreads a polynomial out needs it to be no shorter than the blow-up.
  transforms(stream, 0, 2, 3, 0);
  for (int log_len : {1, 3, 11}) {
    for (int log_factor = 0; log_factor <= std::min(log_len, 3); ++log_factor)
      transforms(stream, log_len, log_factor, 3, 0);
  }
  transforms(stream, 21, 2, 64, 11);
  transforms(stream, 16, 2, 1024, 11);
  return status;
}

// Times sppark's forward transform, in place on the device, for `cudalane bench ntt`.
//
// usage: bin/FIELD LOG_N:ORDER:BATCH:WITNESS:NAME...
//
// WITNESS is the low 32 bits that the result's second element must have, which shows that both
// sides do the same transform. Each case prints a line of JSON.

#if defined(FEATURE_BN254)
#include <ff/alt_bn128.hpp>
#elif defined(FEATURE_BLS12_381)
#include <ff/bls12-381.hpp>
#elif defined(FEATURE_GOLDILOCKS)
#include <ff/goldilocks.hpp>
#else
#include <ff/baby_bear.hpp>
#endif

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <ntt/ntt.cuh>
#include <vector>

// The input repeats with this period, which is prime so that the output is dense.
constexpr size_t PERIOD = 4099;
// As in the suite, each case is repeated for about this long, within the next two bounds.
constexpr float BUDGET_MS = 40;
constexpr int FEWEST_RUNS = 5;
constexpr int MOST_RUNS = 50;

// Writes the suite's input: SplitMix64 words, with the top three bits of each element cleared.
__global__ void fill(uint32_t* words, size_t count) {
  constexpr size_t WORDS = sizeof(fr_t) / sizeof(uint32_t);
  const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count * WORDS) return;
  uint64_t z = (i % (PERIOD * WORDS) + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  words[i] = uint32_t(z ^ (z >> 31)) >> (i % WORDS == WORDS - 1 ? 3 : 0);
}

#ifndef __CUDA_ARCH__
struct Case {
  unsigned log_n, witness;
  size_t batch;
  NTT::InputOutputOrder order;
  const char* name;
};

static Case parse(const char* text) {
  Case request;
  char output_order = 0;
  int name_at = 0;
  sscanf(text, "%u:n%c:%zu:%u:%n", &request.log_n, &output_order, &request.batch, &request.witness,
         &name_at);
  if (name_at == 0 || request.log_n < 1 || request.log_n > MAX_LG_DOMAIN_SIZE ||
      request.batch < 1 || !strchr("nr", output_order)) {
    throw std::invalid_argument(std::string(text) + " is not LOG_N:nn|nr:BATCH:WITNESS:NAME");
  }
  request.order = output_order == 'n' ? NTT::InputOutputOrder::NN : NTT::InputOutputOrder::NR;
  request.name = text + name_at;
  return request;
}

// Queues all the runs, each between two events, before it waits.
static float median_ms(stream_t& stream, const Case& request, fr_t* data, int runs) {
  std::vector<cudaEvent_t> events(2 * runs);
  for (cudaEvent_t& event : events) CUDA_OK(cudaEventCreate(&event));
  for (int run = 0; run < runs; ++run) {
    CUDA_OK(cudaEventRecord(events[2 * run], stream));
    for (size_t member = 0; member < request.batch; ++member) {
      NTT::Base_dev_ptr(stream, data + (member << request.log_n), request.log_n, request.order,
                        NTT::Direction::forward, NTT::Type::standard);
    }
    CUDA_OK(cudaEventRecord(events[2 * run + 1], stream));
  }
  stream.sync();
  std::vector<float> ms(runs);
  for (int run = 0; run < runs; ++run) {
    CUDA_OK(cudaEventElapsedTime(&ms[run], events[2 * run], events[2 * run + 1]));
  }
  for (cudaEvent_t event : events) CUDA_OK(cudaEventDestroy(event));
  std::sort(ms.begin(), ms.end());
  return ms[runs / 2];
}

static void measure(stream_t& stream, const Case& request) {
  constexpr size_t THREADS = 256;
  const size_t count = request.batch << request.log_n, bytes = count * sizeof(fr_t);
  fr_t* data;
  CUDA_OK(cudaMalloc(&data, bytes));
  fill<<<bytes / sizeof(uint32_t) / THREADS + 1, THREADS, 0, stream>>>((uint32_t*)data, count);

  median_ms(stream, request, data, 1);
  unsigned witness;
  CUDA_OK(cudaMemcpy(&witness, data + 1, sizeof(witness), cudaMemcpyDeviceToHost));
  if (witness != request.witness) {
    throw std::runtime_error(std::string(request.name) + ": sppark's result differs");
  }
  const int runs =
      std::clamp(int(BUDGET_MS / median_ms(stream, request, data, 1)), FEWEST_RUNS, MOST_RUNS);
  printf(R"({"case": "%s", "peer": "sppark", "ms": %f, "error": null})"
         "\n",
         request.name, median_ms(stream, request, data, runs));
  CUDA_OK(cudaFree(data));
}

int main(int argc, char** argv) try {
  const gpu_t& gpu = select_gpu();
  for (int i = 1; i < argc; ++i) measure(gpu, parse(argv[i]));
} catch (const std::exception& error) {
  fprintf(stderr, "%s\n", error.what());
  return 1;
}
#endif

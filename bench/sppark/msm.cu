// Times sppark's multi-scalar multiplication on G1, from data on the device, for `cudalane bench
// msm`.
//
// usage: bin/msm-CURVE FILE LOG_N:WITNESS:NAME...
//
// FILE has bases in Montgomery form, and then as many plain scalars. A case takes the first of
// both. WITNESS is the lowest limb that the result's x must have. Each case prints a line of JSON.

#if defined(FEATURE_BN254)
#include <ff/alt_bn128.hpp>
#else
#include <ff/bls12-381.hpp>
#endif

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <ec/jacobian_t.hpp>
#include <ec/xyzz_t.hpp>
#include <fstream>
#include <vector>

// sppark's header instantiates its kernels for these names.
using point_t = jacobian_t<fp_t>;
using bucket_t = xyzz_t<fp_t>;
using affine_t = bucket_t::affine_t;
using scalar_t = fr_t;

#include <msm/pippenger.cuh>

#ifndef __CUDA_ARCH__
constexpr int RUNS = 5;

template <typename T>
static gpu_ptr_t<T> upload(std::ifstream& file, size_t count) {
  std::vector<char> bytes(count * sizeof(T));
  file.read(bytes.data(), bytes.size());
  T* data;
  CUDA_OK(cudaMalloc(&data, bytes.size()));
  CUDA_OK(cudaMemcpy(data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
  return data;
}

// A call returns with the result on the host, so the host's clock times it. Its buckets are
// allocated beforehand.
static void measure(const char* request, const gpu_ptr_t<affine_t>& bases,
                    const gpu_ptr_t<scalar_t>& scalars, size_t most) {
  unsigned log_n;
  unsigned long long witness;
  int name_at = 0;
  sscanf(request, "%u:%llu:%n", &log_n, &witness, &name_at);
  if (name_at == 0 || log_n > 31 || size_t(1) << log_n > most) {
    throw std::invalid_argument(std::string(request) +
                                " is not LOG_N:WITNESS:NAME, within the file");
  }
  const size_t count = size_t(1) << log_n;
  msm_t<bucket_t, point_t, affine_t, scalar_t> msm{nullptr, count};
  point_t sum;
  std::vector<double> ms;
  for (int run = 0; run <= RUNS; ++run) {
    const auto start = std::chrono::steady_clock::now();
    if (msm.invoke(sum, bases, count, scalars, false).code != 0) {
      throw std::runtime_error(std::string(request + name_at) + ": sppark failed");
    }
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    if (run > 0) ms.push_back(time.count());
  }
  // The result is (X / Z^2, Y / Z^3). A limb of x is enough to compare, but needs an inverse.
  const fp_t* jacobian = reinterpret_cast<const fp_t*>(&sum);

  fp_t exponent = -(fp_t::one() + fp_t::one()), inverse = fp_t::one();
  exponent.from();
  const auto* bytes = reinterpret_cast<const unsigned char*>(&exponent);
  for (int bit = 8 * sizeof(fp_t) - 1; bit >= 0; --bit) {
    inverse = inverse * inverse;
    if (bytes[bit / 8] >> bit % 8 & 1) inverse = inverse * jacobian[2];
  }
  const fp_t x = jacobian[0] * inverse * inverse;
  if (memcmp(&x, &witness, sizeof(witness)) != 0) {
    throw std::runtime_error(std::string(request + name_at) + ": sppark's result differs");
  }
  std::sort(ms.begin(), ms.end());
  printf(R"({"case": "%s", "peer": "sppark", "ms": %f, "error": null})"
         "\n",
         request + name_at, ms[RUNS / 2]);
}

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("usage: FILE LOG_N:WITNESS:NAME...");
  std::ifstream file;
  file.exceptions(std::ios::failbit);
  file.open(argv[1], std::ios::binary | std::ios::ate);
  const size_t count = size_t(file.tellg()) / (sizeof(affine_t) + sizeof(scalar_t));
  file.seekg(0);
  select_gpu();
  const auto bases = upload<affine_t>(file, count);
  const auto scalars = upload<scalar_t>(file, count);
  for (int i = 2; i < argc; ++i) measure(argv[i], bases, scalars, count);
} catch (const std::exception& error) {
  fprintf(stderr, "%s\n", error.what());
  return 1;
}
#endif

// The part of sp1.c that checks the transforms, against Horner's rule.
#include <string.h>

#include "caller.h"
#include "cudalane_sp1.h"

#define OK(call) CHECK((call).message == CUDA_SUCCESS_CSL.message)

static const uint64_t P = 0x7f000001, GENERATOR = 3, SHIFT = 12345;

static uint64_t power(uint64_t base, uint64_t exponent) {
  return exponent == 0 ? 1 : power(base * base % P, exponent / 2) * (exponent % 2 ? base : 1) % P;
}

static size_t reversed(size_t index, int bits) {
  return bits == 0 ? 0 : (index & 1) << (bits - 1) | reversed(index >> 1, bits - 1);
}

typedef struct {
  int log_len;
  size_t count;
  uint32_t* coefficients;
  cudaStream_t stream;
} Batch;

// Checks each polynomial's values on a coset: all of a few, or some of many.
static void check_values(Batch batch, const uint32_t* device, int log_points, uint64_t shift,
                         bool bit_reversed) {
  const size_t len = 1ull << batch.log_len, points = 1ull << log_points, all = batch.count * points;
  const uint64_t root = power(GENERATOR, (P - 1) >> log_points);
  for (size_t done = 0; done < all; done += all / 61 + 1) {
    const size_t at = all - 1 - done, index = at % points;
    const uint64_t x = shift * power(root, bit_reversed ? reversed(index, log_points) : index) % P;
    uint64_t expected = 0;
    for (size_t j = len; j-- > 0;)
      expected = (expected * x + batch.coefficients[at / points * len + j]) % P;
    uint32_t found;
    caller_copy(&found, device + at, sizeof found, batch.stream);
    CHECK(!caller_has_gpu() || found == expected);
  }
}

// Puts each polynomial at the end of the room for its extension.
static void spread(Batch batch, uint32_t* to, const uint32_t* from, int log_factor) {
  const size_t len = 1ull << batch.log_len;
  for (size_t i = 0; i < batch.count; ++i) {
    OK(cuda_mem_copy_device_to_device_async(to + ((i + 1) * len << log_factor) - len,
                                            from + i * len, 4 * len, batch.stream));
  }
}

static void check_size(cudaStream_t stream, int log_len, int log_factor, size_t count) {
  const size_t len = count << log_len;
  const Batch batch = {log_len, count, malloc(4 * len), stream};
  for (size_t i = 0; i < len; ++i) batch.coefficients[i] = (i * 0x9e3779b97f4a7c15 >> 20) % P;
  uint32_t *coefficients, *values, *output;
  OK(cuda_malloc((void**)&coefficients, 4 * len));
  OK(cuda_malloc((void**)&values, 4 * len));
  OK(cuda_malloc((void**)&output, 4 * len << log_factor));
  OK(cuda_mem_copy_host_to_device(coefficients, batch.coefficients, 4 * len));
  OK(cuda_mem_copy_device_to_device(values, coefficients, 4 * len));
  OK(batch_NTT(values, log_len, count, stream));
  check_values(batch, values, log_len, 1, false);

  const uint32_t shift = (SHIFT << 32) % P;
  const int log_points = log_len + log_factor;
  for (int order = 0; order < 2; ++order) {
    OK(batch_coset_dft(output, coefficients, log_len, log_factor, shift, count, order, stream));
    check_values(batch, output, log_points, GENERATOR * SHIFT, order);
    spread(batch, output, coefficients, log_factor);
    OK(batch_coset_dft_in_place(output, log_len, log_factor, shift, count, order, stream));
    check_values(batch, output, log_points, GENERATOR * SHIFT, order);
    spread(batch, output, values, log_factor);
    OK(batch_lde_shift_in_place(output, log_len, log_factor, shift, count, order, stream));
    check_values(batch, output, log_points, GENERATOR * SHIFT, order);
  }
  // The input may lie in the output.
  OK(cuda_mem_copy_device_to_device_async(output, coefficients, 4 * len, stream));
  OK(batch_coset_dft(output, output, log_len, log_factor, shift, count, true, stream));
  check_values(batch, output, log_points, GENERATOR * SHIFT, true);

  OK(batch_iNTT(values, log_len, count, stream));
  uint32_t* found = malloc(4 * len);
  OK(cuda_stream_synchronize(stream));
  OK(cuda_mem_copy_device_to_host(found, values, 4 * len));
  CHECK(memcmp(found, batch.coefficients, 4 * len) == 0);
  OK(cuda_free(coefficients));
  OK(cuda_free(values));
  OK(cuda_free(output));
  free(batch.coefficients);
  free(found);
}

void checks_the_transforms(cudaStream_t stream, bool at_length) {
  OK(sppark_init(DEFAULT_STREAM));
  OK(dft_init_twiddles(15, stream));
  check_size(stream, 3, 1, 3);
  if (!at_length) return;
  check_size(stream, 1, 0, 1);
  check_size(stream, 1, 3, 3);
  check_size(stream, 13, 2, 5);
  // Work in place takes this in two groups.
  if (caller_has_gpu()) check_size(stream, 18, 1, 300);

  uint32_t *data = caller_malloc(64), host[16] = {7};
  caller_copy(data, host, 64, stream);
  OK(batch_coset_dft(data + 1, data, 0, 2, 1, 1, true, stream));
  OK(batch_NTT(NULL, 4, 0, stream));
  caller_copy(host, data, 64, stream);
  CHECK(host[0] == 7 && host[1] == 0);
  CHECK(strstr(batch_NTT(host, 4, 1, stream).message, "d_inout"));
  CHECK(strstr(batch_coset_dft(data, NULL, 2, 1, 1, 1, true, stream).message, "d_in "));
  CHECK(strstr(batch_coset_dft_in_place(data, 23, 2, 1, 1, true, stream).message, "limit of 2^24"));
  CHECK(strstr(batch_lde_shift_in_place(data, 2, 1, P, 1, true, stream).message, "shift"));
}

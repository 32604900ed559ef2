// bellman-cuda's allocation, NTT and MSM, beside their drop-in.
#include "bn254.h"
#include "cudalane_zksync.h"
#include "sides.h"

#define OK(side, function, ...) CHECK(ON(side, function)(__VA_ARGS__) == bc_success)

constexpr unsigned LOG_LEN = 24;
constexpr size_t LEN = 1 << LOG_LEN;

// Uniform below the group's order.
__global__ void fill(Number* values) {
  EACH(i, LEN) {
    uint64_t seed = i << 16;
    do {
      for (uint64_t& limb : values[i].limb) limb = scramble(++seed);
      values[i].limb[3] >>= 2;
    } while (values[i].limb[3] >= scalars().p.limb[3]);
  }
}

__global__ void fill(Affine* bases) {
  EACH(i, LEN) bases[i] = affine(multiple({scramble(i) | 1}, 48));
}

// In place, in parts that share the GPU and a stream, as the prover's do on one GPU.
static void transforms(bc_mem_pool pool, bc_stream stream, const Number* input,
                       unsigned log_parts) {
  const size_t len = LEN >> log_parts;
  const int devices[8] = {};
  std::vector<ntt_configuration> parts[2];
  for (Side side : SIDES) {
    for (int part = 0; part < 1 << log_parts; ++part) {
      Number* data = allocate<Number>(len);
      parts[side].push_back({pool, stream, data, data, LOG_LEN});
    }
  }
  const auto call = [&](Side side) {
    OK(side, ntt_execute_async_multigpu, parts[side].data(), devices, log_parts);
  };
  for (int kind = 0; kind < 8; ++kind) {
    const bool reversed = kind & 1, inverse = kind & 2, coset = kind & 4;
    for (Side side : SIDES) {
      for (const Number* from = input; ntt_configuration& part : parts[side]) {
        part.bit_reversed_inputs = reversed, part.inverse = inverse;
        part.log_extension_degree = 2 * coset, part.coset_index = 3 * coset;
        OK(side, bc_memcpy_async, part.inputs, from, len * sizeof(Number), stream);
        from += len;
      }
      call(side);
    }
    for (int part = 0; part < 1 << log_parts; ++part) {
      CHECK(same_bits(parts[ORIGINAL][part].outputs, parts[OURS][part].outputs,
                      len * sizeof(Number)));
    }
    const std::string name = std::string("zkSync: ") + (inverse ? "inverse " : "forward ") +
                             (reversed ? "rn" : "nr") + (coset ? " on a coset" : "");
    compare_work(name + ", 2^24 in " + std::to_string(1 << log_parts), cudaStream_t(stream.handle),
                 11, call);
  }
  for (Side side : SIDES) {
    for (const ntt_configuration& part : parts[side]) CUDA(cudaFree(part.inputs));
  }
}

static void sums(bc_mem_pool pool, bc_stream stream, Affine* bases, Number* scalars,
                 unsigned log_len) {
  static Jacobian results[2][RESULTS];
  // The host's last additions are left out, though only the original needs them.
  compare_work(
      "zkSync: MSM, 2^" + std::to_string(log_len), cudaStream_t(stream.handle), 7, [&](Side side) {
        OK(side, msm_execute_async, {pool, stream, bases, scalars, results[side], log_len});
      });
  CHECK(!is_zero(total(results[OURS]).z) &&
        same_point(total(results[ORIGINAL]), total(results[OURS])));
}

int main(int argc, char** argv) {
  load(argc, argv);
  bc_mem_pool pool;
  bc_stream stream;
  OK(ORIGINAL, bc_mem_pool_create, &pool, 0);
  OK(ORIGINAL, bc_stream_create, &stream, false);
  compare_calls("zkSync: allocate and free 1 MiB", cudaStream_t(stream.handle), [&](Side side) {
    void* memory;
    OK(side, bc_malloc_from_pool_async, &memory, 1 << 20, pool, stream);
    OK(side, bc_free_async, memory, stream);
  });

  // With the prover's sizes of table.
  CHECK(find<bc_error(unsigned, unsigned)>(ORIGINAL, "ff_set_up")(25, 14) == bc_success);
  Number* values = allocate<Number>(LEN);
  fill<<<1024, 256>>>(values);
  double set_up[2], first[2];
  for (Side side : SIDES) {
    CUDA(cudaDeviceSynchronize());
    set_up[side] = milliseconds([&] { OK(side, ntt_set_up); });
    first[side] = milliseconds([&] {
      OK(side, ntt_execute_async, {pool, stream, values, values, LOG_LEN});
      OK(side, bc_stream_synchronize, stream);
    });
  }
  printf("%-50s %8.3f ms %8.3f ms\n", "zkSync: ntt_set_up", set_up[ORIGINAL], set_up[OURS]);
  printf("%-50s %8.3f ms %8.3f ms\n", "zkSync: the first transform", first[ORIGINAL], first[OURS]);
  for (unsigned log_parts : {0, 2}) transforms(pool, stream, values, log_parts);

  Affine* bases = allocate<Affine>(LEN);
  fill<<<1024, 128>>>(bases);
  for (Side side : SIDES) OK(side, msm_set_up);
  for (unsigned log_len : {16u, 20u, LOG_LEN}) sums(pool, stream, bases, values, log_len);
}

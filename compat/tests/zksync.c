#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>

#include "caller.h"
#include "cudalane_zksync.h"

#define OK(call) CHECK((call) == bc_success)

enum { N = 8, BYTES = 32 * N, DEVICE = 0, KINDS = 3 };

// In zksync_msm.c and zksync_parts.c.
void checks_the_msm(bc_mem_pool pool, bc_stream stream, bool at_length);
void checks_the_parts(void);

static void count(void* counter) { ++*(int*)counter; }

// Reads the next case of bellman-cuda's own outputs for the inputs 1 to 8.
static bool read_case(FILE* file, ntt_configuration* ntt, uint64_t expected[N][4]) {
  int reversed, inverse;
  if (fscanf(file, "%d %d %u %u", &reversed, &inverse, &ntt->log_extension_degree,
             &ntt->coset_index) != 4)
    return false;
  ntt->bit_reversed_inputs = reversed;
  ntt->inverse = inverse;
  for (int i = 0; i < 4 * N; ++i)
    CHECK(fscanf(file, " %16" SCNx64, &expected[i / 4][3 - i % 4]) == 1);
  return true;
}

static void transforms(bc_mem_pool pool, bc_stream stream, bc_event event) {
  // Inputs, then outputs, each on the device, pinned and pageable.
  void* memory[2][KINDS];
  for (int side = 0; side < 2; ++side) {
    memory[side][0] = caller_malloc(BYTES);
    memory[side][1] = caller_pinned(BYTES);
    memory[side][2] = malloc(BYTES);
  }
  uint64_t inputs[N][4] = {0}, expected[N][4], found[N][4];
  for (int i = 0; i < N; ++i) inputs[i][0] = i + 1;
  int uploads, downloads, cases = 0;
  ntt_configuration ntt = {
      .mem_pool = pool,
      .stream = stream,
      .log_values_count = 3,
      .h2d_copy_finished_callback = count,
      .h2d_copy_finished_callback_data = &uploads,
      .d2h_copy_finished = event,
      .d2h_copy_finished_callback = count,
      .d2h_copy_finished_callback_data = &downloads,
  };

  FILE* file = fopen("bellman_cuda.txt", "r");
  CHECK(file && fscanf(file, "#%*[^\n]\n#%*[^\n]") == 0);
  for (; read_case(file, &ntt, expected); ++cases) {
    // The last kind of output is the input itself.
    for (int kinds = 0; kinds < KINDS * (KINDS + 1); ++kinds) {
      int from = kinds % KINDS, to = kinds / KINDS;
      bool in_place = to == KINDS, to_host = (in_place ? from : to) != DEVICE;
      ntt.inputs = memory[0][from];
      ntt.outputs = in_place ? ntt.inputs : memory[1][to];
      ntt.can_overwrite_inputs = cases % 2;
      uploads = downloads = 0;
      caller_copy(ntt.outputs, (uint64_t[N][4]){0}, BYTES, stream.handle);
      caller_copy(ntt.inputs, inputs, BYTES, stream.handle);
      OK(ntt_execute_async(ntt));
      if (to_host) {
        OK(bc_event_synchronize(event));
        CHECK(!caller_has_gpu() || memcmp(ntt.outputs, expected, BYTES) == 0);
      }
      caller_copy(found, ntt.outputs, BYTES, stream.handle);
      CHECK(!caller_has_gpu() || memcmp(found, expected, BYTES) == 0);
      CHECK(uploads == (from != DEVICE) && downloads == to_host);
      caller_copy(found, ntt.inputs, BYTES, stream.handle);
      CHECK(in_place || ntt.can_overwrite_inputs || memcmp(found, inputs, BYTES) == 0);
    }
  }
  CHECK(cases == 13);

  ntt.outputs = (char*)ntt.inputs + 32;
  CHECK(ntt_execute_async(ntt) == bc_error_invalid_value);
  ntt.outputs = ntt.inputs;
  ntt.log_extension_degree = 26;
  CHECK(ntt_execute_async(ntt) == bc_error_invalid_value);
}

static void hold(void* released) {
  while (!atomic_load((atomic_bool*)released)) {
  }
}

static void asks_and_times(bc_stream stream) {
  bc_event start, end;
  OK(bc_event_create(&start, false, false));
  OK(bc_event_create(&end, false, false));
  uint32_t* data = caller_malloc(4);
  atomic_bool released = false;
  float ms = 0;
  OK(bc_event_record(start, stream));
  caller_mix(data, data, 1, stream.handle);
  OK(bc_launch_host_fn(stream, hold, &released));
  OK(bc_event_record(end, stream));
  CHECK(bc_stream_query(stream) == bc_error_not_ready && bc_event_query(end) == bc_error_not_ready);
  atomic_store(&released, true);
  OK(bc_stream_synchronize(stream));
  OK(bc_stream_query(stream));
  OK(bc_event_query(end));
  OK(bc_event_elapsed_time(&ms, start, end));
  CHECK(ms > 1);
  OK(bc_event_destroy(start));
  OK(bc_event_destroy(end));
}

static void uses_plain_memory(bc_stream stream) {
  static _Alignas(4096) char registered[4096] = "abcd";
  char *device, *pinned;
  CHECK(bc_malloc((void**)&device, 1ull << 50) == bc_error_memory_allocation);
  OK(bc_malloc((void**)&device, 5));
  OK(bc_malloc_host((void**)&pinned, 5));
  OK(bc_host_register(registered, sizeof registered));
  OK(bc_memcpy(device, registered, 5));
  OK(bc_memset(device, 0x100 + 'x', 2));
  OK(bc_memset_async(device + 1, 'y', 2, stream));
  OK(bc_stream_synchronize(stream));
  OK(bc_memcpy(pinned, device, 5));
  CHECK(strcmp(pinned, "xyyd") == 0);
  OK(bc_host_unregister(registered));
  CHECK(bc_memcpy(NULL, pinned, 1) == bc_error_invalid_value);
  OK(bc_free_host(pinned));
  OK(bc_free(device));
  OK(bc_free(NULL));
}

// As bellman-cuda's own tests do. Each round has a pool of another maker, or leaves out the set-up.
static void survives_resets(void) {
  for (int round = 0; round < 4; ++round) {
    caller_reset();
    bc_mem_pool pool;
    bc_stream stream;
    bc_event event;
    void* memory;
    if (round % 2) {
      pool.handle = caller_pool();
    } else {
      OK(bc_mem_pool_create(&pool, 0));
    }
    if (round < 2) OK(ntt_set_up());
    if (round < 2) OK(msm_set_up());
    OK(bc_stream_create(&stream, true));
    OK(bc_event_create(&event, true, true));
    OK(bc_malloc_from_pool_async(&memory, 64 << 20, pool, stream));
    CHECK(caller_pool_reserved(pool.handle) >= 64 << 20);
    OK(bc_free_async(memory, stream));
    transforms(pool, stream, event);
    checks_the_msm(pool, stream, false);
    OK(bc_mem_pool_destroy(pool));
    if (round == 1) OK(ntt_tear_down());
    if (round == 1) OK(msm_tear_down());
  }
}

int main(void) {
  int devices, current, calls = 0;
  OK(bc_get_device_count(&devices));
  OK(bc_set_device(devices - 1));
  CHECK(caller_device() == devices - 1 && bc_set_device(devices) == bc_error_invalid_value);
  caller_set_device(0);
  OK(bc_get_device(&current));
  CHECK(current == 0 && bc_get_device(NULL) == bc_error_invalid_value);
  size_t free, total;
  OK(bc_mem_get_info(&free, &total));
  CHECK(0 < free && free <= total);

  bc_mem_pool pool;
  bc_stream first, second;
  bc_event event;
  OK(bc_mem_pool_create(&pool, 0));
  OK(bc_stream_create(&first, true));
  OK(bc_stream_create(&second, false));
  OK(bc_event_create(&event, true, true));
  // With one GPU there is no GPU 1.
  bc_error with_peer = devices > 1 ? bc_success : bc_error_invalid_value;
  for (int twice = 0; twice < 2; ++twice) {
    CHECK(bc_device_enable_peer_access(1) == with_peer);
    CHECK(bc_mem_pool_enable_peer_access(pool, 1) == with_peer);
  }
  CHECK(bc_device_disable_peer_access(1) == with_peer);
  CHECK(bc_mem_pool_disable_peer_access(pool, 1) == with_peer);

  uint32_t *data, values[4] = {1, 2, 3, 4}, found[2];
  CHECK(bc_malloc_from_pool_async((void**)&data, total + 1, pool, first) ==
        bc_error_memory_allocation);
  OK(bc_malloc_from_pool_async((void**)&data, sizeof values, pool, first));
  OK(bc_memcpy_async(data, values, sizeof values, first));
  caller_mix(data, data + 2, 2, first.handle);
  OK(bc_event_record(event, first));
  OK(bc_stream_wait_event(second, event));
  OK(bc_memcpy_async(found, data + 2, sizeof found, second));
  OK(bc_launch_host_fn(second, count, &calls));
  OK(bc_free_async(data, second));
  OK(bc_stream_synchronize(second));
  CHECK(found[0] == 10 && found[1] == 14 && calls == 1);

  asks_and_times(first);
  uses_plain_memory(first);
  transforms(pool, first, event);
  checks_the_msm(pool, first, true);
  OK(bc_event_destroy(event));
  OK(bc_stream_destroy(first));
  OK(bc_stream_destroy(second));
  OK(bc_mem_pool_destroy(pool));
  CHECK(bc_mem_pool_destroy(pool) == bc_error_invalid_value);
  checks_the_parts();
  survives_resets();
}

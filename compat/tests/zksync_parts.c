// The part of zksync.c that checks a transform in parts against the whole one.
#include <string.h>

#include "caller.h"
#include "cudalane_zksync.h"

#define OK(call) CHECK((call) == bc_success)

enum { MOST = 8, ELEMENT = 32 };
typedef enum { IN_PLACE, APART, ON_HOST } Place;

typedef struct {
  int devices[MOST];
  bc_stream streams[MOST];
  bc_mem_pool pools[MOST];
  char *inputs[MOST], *outputs[MOST];
  // On the host, each with room for the whole.
  char *values, *expected, *found;
} Room;

// Parts d and d + `streams` share a stream.
static void compare(Room* room, ntt_configuration whole, int log_parts, int streams, Place place) {
  const size_t bytes = (size_t)ELEMENT << (whole.log_values_count - log_parts);
  ntt_configuration parts[MOST];
  int devices[MOST];
  memcpy(room->found, room->values, bytes << log_parts);
  for (int d = 0; d < 1 << log_parts; ++d) {
    parts[d] = whole;
    parts[d].stream = room->streams[d % streams];
    parts[d].mem_pool = room->pools[d % streams];
    devices[d] = room->devices[d % streams];
    parts[d].inputs = place == ON_HOST ? room->found + d * bytes : room->inputs[d];
    parts[d].outputs = place == APART ? room->outputs[d] : parts[d].inputs;
    if (place != ON_HOST)
      OK(bc_memcpy_async(parts[d].inputs, room->values + d * bytes, bytes, parts[d].stream));
  }
  OK(ntt_execute_async_multigpu(parts, devices, log_parts));
  for (int d = 0; d < 1 << log_parts; ++d) {
    if (place != ON_HOST)
      OK(bc_memcpy_async(room->found + d * bytes, parts[d].outputs, bytes, parts[d].stream));
    OK(bc_stream_synchronize(parts[d].stream));
    CHECK(!caller_has_gpu() ||
          memcmp(room->found + d * bytes, room->expected + d * bytes, bytes) == 0);
    if (place != APART) continue;
    OK(bc_memcpy(room->found, parts[d].inputs, bytes));
    CHECK(memcmp(room->found, room->values + d * bytes, bytes) == 0);
  }
}

static void refuses(Room* room) {
  ntt_configuration parts[2];
  for (int d = 0; d < 2; ++d) {
    parts[d] = (ntt_configuration){.stream = room->streams[d],
                                   .inputs = room->inputs[d],
                                   .outputs = room->inputs[d],
                                   .log_values_count = 3};
  }
  const ntt_configuration good = parts[1];
  CHECK(ntt_execute_async_multigpu(NULL, room->devices, 1) == bc_error_invalid_value);
  CHECK(ntt_execute_async_multigpu(parts, room->devices, 4) == bc_error_invalid_value);
  CHECK(ntt_execute_async_multigpu(parts, (int[]){0, 99}, 1) == bc_error_invalid_value);
  if (room->devices[1] != 0)
    CHECK(ntt_execute_async_multigpu(parts, (int[]){0, 0}, 1) == bc_error_invalid_value);
  parts[1].inverse = true;
  CHECK(ntt_execute_async_multigpu(parts, room->devices, 1) == bc_error_invalid_value);
  parts[1] = good;
  parts[1].outputs = room->inputs[0] + ELEMENT;
  CHECK(ntt_execute_async_multigpu(parts, room->devices, 1) == bc_error_invalid_value);
  parts[1] = good;
  OK(ntt_execute_async_multigpu(parts, room->devices, 1));
  parts[0].log_values_count = parts[1].log_values_count = 0;
  CHECK(ntt_execute_async_multigpu(parts, room->devices, 1) == bc_error_invalid_value);
}

void checks_the_parts(void) {
  // At the largest size, each thread on a GPU takes several columns.
  const int sizes[] = {3, caller_has_gpu() ? 20 : 7};
  const size_t most = (size_t)ELEMENT << sizes[1];
  int gpus;
  OK(bc_get_device_count(&gpus));
  gpus = gpus > 1 ? 2 : 1;
  Room room = {
      .values = caller_pinned(most), .expected = caller_pinned(most), .found = caller_pinned(most)};
  // Each element is below 2^252.
  for (size_t i = 0; i < most / 8; ++i)
    ((uint64_t*)room.values)[i] = (i + 1) * 0x9e3779b97f4a7c15 >> 4;
  for (int d = MOST; d-- > 0;) {
    OK(bc_set_device(room.devices[d] = d % gpus));
    OK(bc_stream_create(&room.streams[d], false));
    OK(bc_mem_pool_create(&room.pools[d], d % gpus));
    OK(bc_malloc((void**)&room.inputs[d], most));
    OK(bc_malloc((void**)&room.outputs[d], most));
    for (int peer = 0; peer < gpus; ++peer) {
      OK(bc_mem_pool_enable_peer_access(room.pools[d], peer));
      if (peer != d % gpus) OK(bc_device_enable_peer_access(peer));
    }
  }

  for (int size = 0; size < 2; ++size) {
    for (int kind = 0; kind < 8; ++kind) {
      const ntt_configuration whole = {
          .stream = room.streams[0],
          .inputs = room.values,
          .outputs = room.expected,
          .log_values_count = sizes[size],
          .bit_reversed_inputs = kind & 1,
          .inverse = kind & 2,
          .log_extension_degree = kind & 4 ? 2 : 0,
          .coset_index = kind & 4 ? 3 : 0,
      };
      OK(ntt_execute_async(whole));
      OK(bc_stream_synchronize(whole.stream));
      for (int log_parts = 0; log_parts <= 3; ++log_parts) {
        compare(&room, whole, log_parts, 1, IN_PLACE);
        compare(&room, whole, log_parts, 3, APART);
        compare(&room, whole, log_parts, MOST, ON_HOST);
      }
    }
  }
  refuses(&room);
  for (int d = 0; d < MOST; ++d) OK(bc_stream_synchronize(room.streams[d]));
  for (int d = 0; d < MOST; ++d) {
    OK(bc_free(room.inputs[d]));
    OK(bc_free(room.outputs[d]));
    OK(bc_stream_destroy(room.streams[d]));
    OK(bc_mem_pool_destroy(room.pools[d]));
  }
}

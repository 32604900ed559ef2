// The part of zksync.c that checks the MSM. Base i is the generator times i, so a sum of points is
// the generator times a sum of scalars.
#include <string.h>

#include "bn254.h"
#include "caller.h"
#include "cudalane_zksync.h"

#define OK(call) CHECK((call) == bc_success)

enum { LOG_MOST = 9, MOST = 1 << LOG_MOST, DEVICE = 0, KINDS = 3 };

static Affine bases[MOST];
static Number factors[MOST];
// The last is there to be left alone.
static Jacobian results[RESULTS + 1];

static void count(void* counter) { ++*(int*)counter; }

static void* memory_of(int kind, size_t bytes) {
  return kind == DEVICE ? caller_malloc(bytes) : kind == 1 ? caller_pinned(bytes) : malloc(bytes);
}

// `kinds` has a digit each for the memory of the bases, of the scalars and of the results.
static Jacobian sum(msm_configuration msm, int kinds) {
  const int of[] = {kinds % KINDS, kinds / KINDS % KINDS, kinds / KINDS / KINDS};
  int uploads = 0, downloads = 0;
  msm.bases = memory_of(of[0], sizeof bases);
  msm.scalars = memory_of(of[1], sizeof factors);
  msm.results = memory_of(of[2], sizeof results);
  msm.h2d_copy_finished_callback = msm.d2h_copy_finished_callback = count;
  msm.h2d_copy_finished_callback_data = &uploads;
  msm.d2h_copy_finished_callback_data = &downloads;
  caller_copy(msm.bases, bases, sizeof bases, msm.stream.handle);
  caller_copy(msm.scalars, factors, sizeof factors, msm.stream.handle);
  caller_copy(msm.results, memset(results, 7, sizeof results), sizeof results, msm.stream.handle);
  OK(msm_execute_async(msm));
  caller_copy(results, msm.results, sizeof results, msm.stream.handle);
  CHECK(uploads == (of[0] != DEVICE || of[1] != DEVICE) && downloads == (of[2] != DEVICE));
  CHECK(is_zero(results[RESULTS - 1].z) && *(char*)&results[RESULTS] == 7);
  return total(results);
}

static Jacobian expected(int len) {
  // A product with a plain number leaves Montgomery form.
  Number plain = {{0}};
  for (uint64_t i = 0; i < (uint64_t)len; ++i) {
    plain = add(scalars(), plain, multiply(scalars(), factors[i], (Number){{i}}));
  }
  return multiple(plain, 254);
}

void checks_the_msm(bc_mem_pool pool, bc_stream stream, bool at_length) {
  // The first base is the identity.
  for (uint64_t i = 0; i < MOST; ++i) {
    if (is_zero(bases[i].y)) bases[i] = affine(multiple((Number){{i}}, LOG_MOST));
    const Number before = i == 0 ? (Number){{5}} : factors[i - 1];
    factors[i] = add(scalars(), multiply(scalars(), before, before), scalars().one);
  }
  msm_configuration msm = {.mem_pool = pool, .stream = stream, .log_scalars_count = LOG_MOST};
  for (int kinds = 0; kinds < (at_length ? KINDS * KINDS * KINDS : 1); ++kinds) {
    const Jacobian found = sum(msm, kinds);
    CHECK(!caller_has_gpu() || (!is_zero(found.z) && same_point(found, expected(MOST))));
  }

  // 2 G - 2 G.
  msm.log_scalars_count = 2;
  factors[1] = add(scalars(), factors[2], factors[2]);
  factors[2] = subtract(scalars(), scalars().p, factors[2]);
  factors[3] = (Number){{0}};
  CHECK(is_zero(sum(msm, 0).z));
  msm.log_scalars_count = 0;
  bases[0] = bases[1];
  const Jacobian alone = multiple(multiply(scalars(), factors[0], (Number){{1}}), 254);
  CHECK(same_point(sum(msm, 0), alone) || !caller_has_gpu());
  bases[0] = (Affine){0};

  CHECK(msm_execute_async(msm) == bc_error_invalid_value);
  msm.bases = msm.scalars = msm.results = results;
  msm.log_scalars_count = 32;
  CHECK(msm_execute_async(msm) == bc_error_invalid_value);
}

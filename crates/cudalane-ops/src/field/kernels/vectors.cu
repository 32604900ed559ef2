// Operations on vectors of field elements.
//
// No kernel uses shared memory. One that needs a whole vector's product or sum is a step of a
// recursion, which vectors/cuda.rs drives: it shrinks the vector, and the next launch takes that.
// In every kernel, a null `source` means in place.
//
// Defines: FIELD, a struct of fields.cuh or one of those below.

#include "fields.cuh"
#include "montgomery.cuh"
#include "monty31.cuh"
#include "pieces.cuh"

struct Montgomery256 : Montgomery<4> {
  __device__ explicit Montgomery256(const Constants& constants) {
    memcpy(&p, constants.p, sizeof(p));
    negated_inverse = u32(constants.negated_inverse);
  }
};

template <class Base>
struct Extension {
  using Element = cudalane::Quartic<Base>;

  __device__ explicit Extension(const Constants&) {}
  __device__ Element mul(Element a, Element b) const { return a * b; }
  __device__ Element add(Element a, Element b) const { return a + b; }
  __device__ Element sub_product(Element a, Element b) const { return a - b; }
  __device__ Element admit(Element x) const { return x; }
};
using BabyBear4 = Extension<cudalane::BabyBear>;
using KoalaBear4 = Extension<cudalane::KoalaBear>;

using Field = FIELD;
using Element = Field::Element;

constexpr int THREADS = 256;
constexpr int PACK = PER_VECTOR<Element>;
// The elements that share one inversion, and that a polynomial's thread loads at a time.
constexpr int GROUP = 4 * PACK;
// In a prefix product, a warp takes a segment in steps, and a thread takes a run of each step.
constexpr int RUN = PACK == 4 ? 8 : 4;
constexpr int SEGMENT = 4 * WARP * RUN;

// vectors/cuda.rs declares the same struct and documents its fields.
struct Setup {
  Constants constants;
  u32 one[8], r_squared[8], exponent[8];
  u32 exponent_bits, is_plain;
};

// The field, with the form of the data. Its constructor waits for the previous kernel.
struct Context : Field {
  const Setup& setup;
  const u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x;

  __device__ explicit Context(const Setup& setup) : Field{setup.constants}, setup(setup) {
    wait_for_previous_kernel();
  }

  __device__ static Element from_words(const u32* words) {
    Element x;
    memcpy(&x, words, sizeof(x));
    return x;
  }
  __device__ Element one() const { return from_words(setup.one); }
  // From the data's form to Montgomery's, and back.
  __device__ Element encode(const Element& x) const {
    return setup.is_plain ? mul(x, from_words(setup.r_squared)) : x;
  }
  __device__ Element decode(const Element& x) const {
    const u32 unit[8] = {1};
    return setup.is_plain ? mul(x, from_words(unit)) : x;
  }

  template <int COUNT>
  __device__ void load(Element* x, const char* array, u64 first, u64 len,
                       const Element& padding = {}) const {
    read_run<COUNT>(x, array, first, len, padding);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) x[i] = admit(x[i]);
  }
};

// Applies `change` to each word of `x`.
template <class Change>
__device__ __forceinline__ Element map_words(Element x, Change change) {
  u32 words[sizeof(x) / 4];
  memcpy(words, &x, sizeof(x));
#pragma unroll
  for (u32& word : words) word = change(word);
  return Context::from_words(words);
}

__device__ __forceinline__ bool is_zero(const Element& x) {
  u32 bits = 0;
  map_words(x, [&](u32 word) { return bits |= word; });
  return bits == 0;
}

// What lane `lane`, modulo the warp, has for `x`.
__device__ __forceinline__ Element from_lane(const Element& x, int lane) {
  return map_words(x, [=](u32 word) { return __shfl_sync(ALL_LANES, word, lane); });
}

#define VECTOR_KERNEL(name, ...)                        \
  extern "C" __global__ void __launch_bounds__(THREADS) \
      name(const __grid_constant__ Setup setup, __VA_ARGS__)

// Element by element. A thread takes one pack.

template <class Combine>
__device__ __forceinline__ void zip(const Context& field, const char* source, const char* other,
                                    char* out, u64 len, Combine combine) {
  Element x[PACK], y[PACK];
  field.load<PACK>(x, source ? source : out, field.thread * PACK, len);
  field.load<PACK>(y, other, field.thread * PACK, len);
#pragma unroll
  for (int i = 0; i < PACK; ++i) x[i] = combine(x[i], y[i]);
  write_run<PACK>(x, out, field.thread * PACK, len);
}

VECTOR_KERNEL(vector_add, const char* source, const char* other, char* out, u64 len) {
  const Context field(setup);
  zip(field, source, other, out, len, [&](Element a, Element b) { return field.add(a, b); });
}

VECTOR_KERNEL(vector_sub, const char* source, const char* other, char* out, u64 len) {
  const Context field(setup);
  zip(field, source, other, out, len,
      [&](Element a, Element b) { return field.sub_product(a, b); });
}

VECTOR_KERNEL(vector_mul, const char* source, const char* other, char* out, u64 len) {
  const Context field(setup);
  zip(field, source, other, out, len,
      [&](Element a, Element b) { return field.mul(a, field.encode(b)); });
}

// `factor` is in Montgomery form.
VECTOR_KERNEL(vector_scale, const char* source, char* out, u64 len, const Element factor) {
  const Context field(setup);
  Element x[PACK];
  field.load<PACK>(x, source ? source : out, field.thread * PACK, len);
#pragma unroll
  for (int i = 0; i < PACK; ++i) x[i] = field.mul(x[i], factor);
  write_run<PACK>(x, out, field.thread * PACK, len);
}

// out[i] = first * ratio^i. `first` is in the data's form and the others are in Montgomery's.
// `leap` is the ratio across the whole grid.
VECTOR_KERNEL(vector_powers, char* out, u64 len, const Element first, Element ratio,
              const Element leap) {
  const Context field(setup);
  Element x[PACK] = {first}, square = ratio;
#pragma unroll 1
  for (u64 bits = field.thread * PACK; bits != 0; bits >>= 1) {
    if (bits & 1) x[0] = field.mul(x[0], square);
    square = field.mul(square, square);
  }
#pragma unroll
  for (int i = 1; i < PACK; ++i) x[i] = field.mul(x[i - 1], ratio);
#pragma unroll 1
  for (u64 at = field.thread * PACK; at < len; at += u64(gridDim.x) * THREADS * PACK) {
    write_run<PACK>(x, out, at, len);
#pragma unroll
    for (int i = 0; i < PACK; ++i) x[i] = field.mul(x[i], leap);
  }
}

// Batch inversion, by Montgomery's trick: the inverse of a group's product gives each member's.

// A thread's elements, which are packs a block apart, with their running products.
struct Group {
  Element x[GROUP], products[GROUP];  // zeros count as ones in the products

  __device__ static u64 place(int i) {
    return u64(blockIdx.x) * THREADS * GROUP + i * THREADS + threadIdx.x * PACK;
  }

  __device__ Group(const Context& field, const char* source, u64 len) {
#pragma unroll
    for (int i = 0; i < GROUP; i += PACK) field.load<PACK>(x + i, source, place(i), len);
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
      const Element factor = is_zero(x[i]) ? field.one() : x[i];
      products[i] = i == 0 ? factor : field.mul(products[i - 1], factor);
    }
  }
};

// x^(p - 2), by Fermat's little theorem.
template <class T>
__device__ __forceinline__ T inverse(const T& x, const Context& field) {
  T power = x;
#pragma unroll 1
  for (int bit = int(field.setup.exponent_bits) - 2; bit >= 0; --bit) {
    power = field.mul(power, power);
    if (field.setup.exponent[bit / 32] >> bit % 32 & 1) power = field.mul(power, x);
  }
  return power;
}

template <class Base>
__device__ __forceinline__ cudalane::Quartic<Base> inverse(const cudalane::Quartic<Base>& x,
                                                           const Context&) {
  return x.inverse();
}

// Writes each thread's product to `totals`, which has an element for every thread of the grid.
VECTOR_KERNEL(vector_group_products, const char* source, u64 len, char* totals) {
  const Context field(setup);
  const Group group(field, source, len);
  write_run<1>(&group.products[GROUP - 1], totals, field.thread, field.thread + 1);
}

// `inverses` has those of the groups' products. If it is null, each thread inverts its own.
VECTOR_KERNEL(vector_invert, const char* source, char* out, u64 len, const char* inverses) {
  const Context field(setup);
  Group group(field, source ? source : out, len);
  Element rest;
  if (inverses) {
    field.load<1>(&rest, inverses, field.thread, field.thread + 1);
  } else {
    // A plain x is the Montgomery form of x / R, whose inverse has the form R^2 / x.
    rest = inverse(group.products[GROUP - 1], field);
#pragma unroll 1
    for (int i = 0; i < 2; ++i) rest = field.decode(rest);
  }
#pragma unroll
  for (int i = GROUP - 1; i >= 0; --i) {
    const Element x = group.x[i];
    const Element result = i == 0 ? rest : field.mul(rest, group.products[i - 1]);
    const Element next = field.mul(rest, x);
    if (!is_zero(x)) group.x[i] = result, rest = next;
  }
#pragma unroll
  for (int i = 0; i < GROUP; i += PACK) write_run<PACK>(group.x + i, out, Group::place(i), len);
}

// Prefix products.

// Writes the product of each of `count` whole segments to `totals`, in Montgomery form.
VECTOR_KERNEL(vector_segment_products, const char* source, u64 count, char* totals) {
  const Context field(setup);
  const u64 segment = field.thread / WARP;
  const int lane = threadIdx.x % WARP;
  if (segment >= count) return;
  Element product = field.one();
#pragma unroll PACK
  for (int i = 0; i < SEGMENT; i += WARP * PACK) {
    Element x[PACK];
    field.load<PACK>(x, source, segment * SEGMENT + i + lane * PACK, count * SEGMENT);
#pragma unroll
    for (int j = 0; j < PACK; ++j) product = field.mul(product, field.encode(x[j]));
  }
#pragma unroll 1
  for (int distance = 1; distance < WARP; distance *= 2) {
    product = field.mul(product, from_lane(product, lane ^ distance));
  }
  if (lane == 0) write_run<1>(&product, totals, segment, count);
}

// `totals` has, in Montgomery form, the product up to the end of each segment but the last.
VECTOR_KERNEL(vector_prefix_product, const char* source, char* out, u64 len, const char* totals) {
  const Context field(setup);
  const u64 segment = field.thread / WARP, end = min(len, (segment + 1) * SEGMENT);
  const int lane = threadIdx.x % WARP;
  if (segment * SEGMENT >= len) return;
  // It is in the data's form, which it passes on to each result.
  Element carry = field.one();
  if (segment > 0) field.load<1>(&carry, totals, segment - 1, segment);
  carry = field.decode(carry);
#pragma unroll 1
  for (u64 step = segment * SEGMENT; step < end; step += WARP * RUN) {
    Element x[RUN];
    field.load<RUN>(x, source ? source : out, step + lane * RUN, len);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      x[i] = i == 0 ? field.encode(x[i]) : field.mul(x[i - 1], field.encode(x[i]));
    }
    // Each lane takes the run before its own, and scans those.
    Element before = from_lane(x[RUN - 1], lane + WARP - 1);
    if (lane == 0) before = carry;
#pragma unroll 1
    for (int distance = 1; distance < WARP; distance *= 2) {
      const Element longer = field.mul(before, from_lane(before, lane + WARP - distance));
      if (lane >= distance) before = longer;
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) x[i] = field.mul(x[i], before);
    write_run<RUN>(x, out, step + lane * RUN, len);
    carry = from_lane(x[RUN - 1], WARP - 1);
  }
}

// Evaluation. For each of `count` points z, writes the remainder of a polynomial of `len`
// coefficients by X^n - z^n, where n = 2^`bits`. That has the same value at z, and for n = 1 it is
// the value. The polynomials lie `pitch` elements apart, and a thread makes one coefficient.
VECTOR_KERNEL(vector_fold, const char* source, u64 len, u64 pitch, const char* points, u64 count,
              u32 bits, char* out) {
  const Context field(setup);
  const u64 point = field.thread >> bits, first = field.thread - (point << bits);
  if (point >= count) return;
  source += point * pitch * sizeof(Element);
  Element z, sum = {};
  field.load<1>(&z, points, point, count);
  z = field.encode(z);
#pragma unroll 1
  for (u32 i = 0; i < bits; ++i) z = field.mul(z, z);
#pragma unroll 1
  for (u64 groups = ceil_div(len, u64(GROUP) << bits); groups-- > 0;) {
    Element x[GROUP];
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
      field.load<1>(x + i, source, ((groups * GROUP + i) << bits) + first, len);
    }
#pragma unroll
    for (int i = GROUP - 1; i >= 0; --i) sum = field.add(field.mul(sum, z), x[i]);
  }
  write_run<1>(&sum, out, field.thread, count << bits);
}

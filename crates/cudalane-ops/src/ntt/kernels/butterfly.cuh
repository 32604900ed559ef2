// What the kernels of one field share: its types, and the butterfly of each direction.
#pragma once

#include "fields.cuh"
#include "pass.cuh"
#include "rows.cuh"

using Field = FIELD;
using Element = Field::Element;
using Twiddle = Field::Twiddle;

// Wide elements move in two pieces, which shared memory keeps in separate planes. In global memory
// they are only sure to be aligned as their limbs are.
constexpr bool WIDE = sizeof(Element) > VECTOR_BYTES;
using Piece = Access<sizeof(Element)>::Type;
using Limb = Access<WIDE ? 8 : sizeof(Element)>::Type;

struct Shifts {
  Element stages[MAX_STAGES];  // S[L] for the pass's stages, in Montgomery form
};

extern __shared__ uint4 shared_vectors[];

__device__ __forceinline__ char* shared_at(u32 offset) {
  return reinterpret_cast<char*>(shared_vectors) + offset;
}

template <bool INVERSE>
__device__ __forceinline__ void butterfly(Element& top, Element& bottom, const Twiddle& w,
                                          const Field& field) {
  const Element a = top, b = bottom;
  if (INVERSE) {
    const Element difference = field.difference(a, b);
    top = field.add(a, b);
    bottom = field.mul(difference, w);
  } else {
    const Element product = field.mul(b, w);
    bottom = field.sub_product(a, product);
    top = field.add_product(a, product);
  }
}

// Negacyclic transforms and pointwise arithmetic, with a prime for each RNS limb.
//
// Data is [polynomial][limb][coefficient], and a block's y picks its limb. So a tile's members are
// polynomials, which share their twiddles, and a pass is that of stages.cuh with the limb's
// constants read from memory.
//
// Defines: those of stages.cuh.

#include "stages.cuh"

// cuda/rns.rs declares the same structs and documents their fields.
struct RnsLimb {
  Constants constants;
  u64 scale, r_squared, root;
};

struct RnsLayout {
  u64 table_pitch, roots_at, batch;
  u32 log_len, low_root_bits;
};

template <bool INVERSE>
__device__ __forceinline__ void run_limb(const char* source, char* destination,
                                         const RnsLimb* __restrict__ limbs,
                                         const Element* __restrict__ tables,
                                         const RnsLayout& layout, const Pass& pass) {
  const u32 index = pass.descending ? gridDim.y - 1 - blockIdx.y : blockIdx.y;
  const u64 offset = index * sizeof(Element) << layout.log_len;
  const Element* table = tables + index * layout.table_pitch;
  // No kernel writes the limbs, so they can be read before the previous one ends.
  const Field field{limbs[index].constants};
  run_pass<INVERSE>(source ? source + offset : nullptr, destination + offset,
                    table + layout.roots_at, pass, field, table + pass.bits[PREFIX],
                    Element(limbs[index].scale));
}

#define LIMB_KERNEL(name, inverse)                                                       \
  extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)                  \
      name(const char* source, char* destination, const RnsLimb* __restrict__ limbs,     \
           const Element* __restrict__ tables, const __grid_constant__ RnsLayout layout, \
           const __grid_constant__ Pass pass) {                                          \
    run_limb<inverse>(source, destination, limbs, tables, layout, pass);                 \
  }
LIMB_KERNEL(rns_forward, false)
LIMB_KERNEL(rns_inverse, true)

// a *= b modulo X^LEN - gamma, where b and gamma are in Montgomery form.
template <int LEN>
__device__ __forceinline__ void multiply_residue(Element* a, const Element* b, Element gamma,
                                                 const Field& field) {
  Element product[LEN];
#pragma unroll
  for (int k = 0; k < LEN; ++k) {
#pragma unroll
    for (int i = 0; i < LEN; ++i) {
      const Element factor = i <= k ? b[(k - i) % LEN] : field.mul(b[(k + LEN - i) % LEN], gamma);
      const Element term = field.mul(a[i], factor);
      product[k] = i == 0 ? term : field.add(product[k], term);
    }
  }
#pragma unroll
  for (int k = 0; k < LEN; ++k) a[k] = product[k];
}

enum Pointwise : u32 { ADD, SUB, MUL };

// A thread takes a vector or a residue of LEN, whichever is longer, or else a whole limb.
template <int LEN>
__device__ __forceinline__ void pointwise(const char* a, const char* b, char* out,
                                          const RnsLimb* limbs, const Element* tables,
                                          const RnsLayout& layout, Pointwise operation,
                                          bool repeats_b) {
  constexpr int COUNT = LEN > PER_VECTOR<Element> ? LEN : PER_VECTOR<Element>;
  const u64 len = 1ull << layout.log_len, thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 position = thread * min(u64(COUNT), len);
  const u64 polynomial = position >> layout.log_len, first = position & (len - 1);
  const u64 limb_at = blockIdx.y * len * sizeof(Element);
  const u64 at = polynomial * gridDim.y * len * sizeof(Element) + limb_at;
  wait_for_previous_kernel();
  if (polynomial >= layout.batch) return;

  const RnsLimb limb = limbs[blockIdx.y];
  const Field field{limb.constants};
  Element x[COUNT], y[COUNT];
  read_run<COUNT>(x, (a ? a : out) + at, first, len, Element{});
  read_run<COUNT>(y, b + (repeats_b ? limb_at : at), first, len, Element{});
  if (LEN == 1 && operation != MUL) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      x[i] = operation == ADD ? field.add(x[i], y[i]) : field.sub_product(x[i], y[i]);
    }
  } else {
    const Element* low = tables + blockIdx.y * layout.table_pitch + layout.roots_at;
    const u32 low_roots = 1u << layout.low_root_bits;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) y[i] = field.mul(y[i], Element(limb.r_squared));
#pragma unroll
    for (int i = 0; i < COUNT; i += LEN) {
      // The last stage's block B has left residues modulo X^LEN - w and X^LEN + w.
      const u32 residue = min(first + i, len - 1) / LEN, block = residue / 2;
      Element w = Element(limb.root);
      if (LEN > 1) {
        w = field.mul(w, low[block & (low_roots - 1)]);
        w = field.mul(w, low[low_roots + (block >> layout.low_root_bits)]);
      }
      multiply_residue<LEN>(x + i, y + i, residue % 2 ? field.sub_product(0, w) : w, field);
    }
  }
  write_run<COUNT>(x, out + at, first, len);
}

// A null `a` means in place. Sums and differences take the kernel for residues of 1.
#define POINTWISE_KERNEL(len)                                                          \
  extern "C" __global__ void rns_pointwise_##len(                                      \
      const char* a, const char* b, char* out, const RnsLimb* __restrict__ limbs,      \
      const Element* __restrict__ tables, const RnsLayout layout, Pointwise operation, \
      bool repeats_b) {                                                                \
    pointwise<len>(a, b, out, limbs, tables, layout, operation, repeats_b);            \
  }
POINTWISE_KERNEL(1)
POINTWISE_KERNEL(2)
POINTWISE_KERNEL(4)
POINTWISE_KERNEL(8)

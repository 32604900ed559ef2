// One pass of a number-theoretic transform: a run of consecutive radix-2 stages.
//
// The forward transform is Cooley-Tukey. At stage L, butterfly block B uses the twiddle
// S[L] * W[B], where W lists the roots of unity in bit-reversed order and S[L] is a power of the
// coset shift. So a coset costs nothing, and no scaling stands between passes. The inverse runs the
// same graph backwards, with Gentleman-Sande butterflies.
//
// A pass splits an element's position into the bits (prefix, row, suffix) and transforms along the
// row. A column is one choice of batch member, prefix and suffix. Its twiddles depend on the prefix
// alone. A block takes a tile of whole columns, and
//   1. loads it into registers, POINTS rows of one column to a thread,
//   2. builds the twiddles that its threads share, from two short tables of roots,
//   3. runs rounds of up to LOG_POINTS stages, exchanging rows through shared memory in between,
//   4. stores it from registers, bit-reversing the positions if the destination asks for that.
// The host shapes the tile and seats the threads so that accesses coalesce, in cuda/tile.rs.
//
// Defines: FIELD, a struct of fields.cuh; TRIMS, for Prime256; LOG_POINTS; MAX_THREADS; MIN_BLOCKS.
#pragma once

#include "butterfly.cuh"

// Stage l of the pass needs the twiddles factors[l] * W[b], for each b below 2^l.
__device__ __forceinline__ Element* factors_of(const Pass& pass, u32 prefix) {
  return reinterpret_cast<Element*>(shared_at(pass.factors_at + prefix * pass.factors_pitch));
}

// The table keeps that twiddle at entry 2^l + b.
__device__ __forceinline__ Twiddle* table_of(const Pass& pass, u32 prefix) {
  return reinterpret_cast<Twiddle*>(shared_at(pass.table_at + prefix * pass.table_pitch));
}

__device__ __forceinline__ void build_twiddles(const Pass& pass, const Tile& tile,
                                               const Field& field, const Element* shifts,
                                               const Twiddle* __restrict__ roots) {
  const u32 bits = pass.tile_bits[PREFIX], mask = (1u << bits) - 1;
  const u32 low_roots = 1u << pass.low_root_bits;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < pass.bits[ROW] << bits; i += blockDim.x) {
    const u32 stage = i >> bits, index = tile.first[PREFIX] + (i & mask);
    const u32 prefix = pass.prefixes_reversed ? reverse(index, pass.bits[PREFIX]) : index;
    const u64 block = u64(prefix) << stage;
    const Twiddle low = read(roots + (block & (low_roots - 1)));
    const Twiddle high = read(roots + low_roots + (block >> pass.low_root_bits));
    factors_of(pass, i & mask)[stage] = field.mul(field.mul(shifts[stage], low), high);
  }
  __syncthreads();
#pragma unroll 1
  for (u32 i = threadIdx.x + (1u << bits); i < 1u << (pass.tabled_stages + bits); i += blockDim.x) {
    const u32 entry = i >> bits, stage = 31 - __clz(entry);
    const Element factor = read(factors_of(pass, i & mask) + stage);
    const Twiddle w = field.prepare(field.mul(factor, read(roots + (entry - (1u << stage)))));
    write_pieces<Piece>(w, reinterpret_cast<char*>(table_of(pass, i & mask) + entry));
  }
  __syncthreads();
}

// Where one thread finds one round's twiddles.
struct Twiddles {
  const Twiddle* table;
  const Twiddle* roots;
  const Element* factors;
  u32 entry, block;
  bool tabled;

  // COUNT twiddles of the round's stage `stage`, from the thread's block `first` on.
  template <int COUNT>
  __device__ void get(Twiddle (&w)[COUNT], const Field& field, int stage, int first) const {
    using Vector = typename Access<sizeof(w)>::Type;
    if (tabled) {
      read_pieces<Vector>(w, reinterpret_cast<const char*>(table + (entry << stage) + first));
      return;
    }
    // W[a + b] is W[a] * W[b] when a and b share no bit, so all threads read the same W[b].
    const Element base = field.mul(read(factors + stage), read(roots + (block << stage) + first));
    if (COUNT > 1) read_pieces<Vector>(w, reinterpret_cast<const char*>(roots));
    w[0] = field.prepare(base);
#pragma unroll
    for (int i = 1; i < COUNT; ++i) w[i] = field.prepare(field.mul(base, w[i]));
  }
};

// Runs the first `stages` stages of a round, backwards if INVERSE.
template <bool INVERSE, int STEP = 0>
__device__ __forceinline__ void run_stages(Element (&x)[POINTS], u32 stages, const Field& field,
                                           const Twiddles& twiddles) {
  constexpr int STAGE = INVERSE ? LOG_POINTS - 1 - STEP : STEP;
  constexpr int SPAN = POINTS >> (STAGE + 1);
  constexpr int AT_ONCE = WIDE ? 1 : STAGE < 3 ? 1 << STAGE : 8;  // twiddles held in registers
  if (STAGE < stages) {
#pragma unroll
    for (int block = 0; block < 1 << STAGE; block += AT_ONCE) {
      Twiddle w[AT_ONCE];
      twiddles.get(w, field, STAGE, block);
#pragma unroll
      for (int i = 0; i < AT_ONCE * SPAN; ++i) {
        const int top = (block + i / SPAN) * 2 * SPAN + i % SPAN;
        butterfly<INVERSE>(x[top], x[top + SPAN], w[i / SPAN], field);
      }
    }
  }
  if constexpr (STEP + 1 < LOG_POINTS) run_stages<INVERSE, STEP + 1>(x, stages, field, twiddles);
}

// `shifts` has S[L] for the pass's stages. A null `source` means in place.
template <bool INVERSE>
__device__ __forceinline__ void run_pass(const char* source, char* destination,
                                         const Twiddle* __restrict__ roots, const Pass& pass,
                                         const Field& field, const Element* shifts,
                                         const Twiddle& scale) {
  const Tile tile(pass);
  Seat seat(pass, pass.rounds[0]);
  source = (source ? source : destination) + seat.offset(pass, tile, pass.source);
  if (pass.fills_device) allow_next_kernel();
  wait_for_previous_kernel();
  if (tile.first[MEMBER] > pass.last_member) return;

  Element x[POINTS];
  if (WIDE && !is_aligned(source, VECTOR_BYTES)) {
    read_rows<Limb, POINTS>(x, source, pass.source.steps);
  } else {
    read_rows<Piece, POINTS>(x, source, pass.source.steps);
  }
  build_twiddles(pass, tile, field, shifts, roots);
  if (INVERSE && pass.is_first) {
#pragma unroll
    for (int i = 0; i < POINTS; ++i) x[i] = field.admit(x[i]);
  }

  char* slots = shared_at(seat.slot<sizeof(Piece)>(pass));
#pragma unroll 1
  for (u32 r = 0; r < pass.round_count; ++r) {
    const Round& round = pass.rounds[r];
    if (r > 0) {
      // A thread overwrites only the slots that it read last, so one barrier a round is enough.
      write_rows<Piece, POINTS>(x, slots, pass.rounds[r - 1].steps, pass.plane_bytes);
      seat = Seat(pass, round);
      slots = shared_at(seat.slot<sizeof(Piece)>(pass));
      __syncthreads();
      read_rows<Piece, POINTS>(x, slots, round.steps, pass.plane_bytes);
    }
    const Twiddles twiddles = {table_of(pass, seat.column[PREFIX]),
                               roots,
                               factors_of(pass, seat.column[PREFIX]) + round.first_stage,
                               (1u << round.first_stage) + seat.block,
                               seat.block,
                               round.tabled != 0};
    run_stages<INVERSE>(x, round.stages, field, twiddles);
    if (INVERSE && round.scales) {
      // The last stage's twiddle has divided the differences by n. This divides the sums.
#pragma unroll
      for (int i = 0; i < POINTS / 2; ++i) x[i] = field.mul(x[i], scale);
    }
  }

  if (pass.is_last) field.reduce(x);
  if (tile.first[MEMBER] + seat.column[MEMBER] > pass.last_member) return;
  destination += seat.offset(pass, tile, pass.destination);
  if (WIDE && !is_aligned(destination, VECTOR_BYTES)) {
    write_rows<Limb, POINTS>(x, destination, pass.destination.steps);
  } else {
    write_rows<Piece, POINTS>(x, destination, pass.destination.steps);
  }
}

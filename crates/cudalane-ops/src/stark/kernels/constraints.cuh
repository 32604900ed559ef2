// Evaluates an AIR's constraints, as the program that `program.rs` compiles from them.
//
// It is interpreted, so no AIR needs a compiler. Every thread runs the same instruction, and each
// runs it for several rows, which share the cost of decoding it. The last result stays in the
// thread. The program's lowest registers are in shared memory, and any others in global memory.
#pragma once

#include "domain.cuh"

constexpr int ROWS_PER_THREAD = 4, INTERPRETER_THREADS = 128, SHARED_REGISTERS = 12;

enum Selector : u32 { FIRST_ROW, LAST_ROW, TRANSITION, INVERSE_VANISHING };
// Each choice is a bit of its own, because a test of one costs less than a switch.
enum Opcode : u32 { ADD = 1, SUBTRACT = 2, MULTIPLY = 4, ASSERT = 8 };
// With no bit, the operand is the last result. The first three are the common ones.
enum Source : u32 {
  CONSTANT = 1,
  SHARED = 2,
  TRACE_VECTOR = 4,  // where a thread's rows of the trace make an aligned vector
  SPILLED = 8,
  TRACE = 16,
  PREPROCESSED = 32,
  PERIODIC = 64,
  SELECTOR = 128,
  NEXT_ROW = 256,  // with TRACE or PREPROCESSED
};
constexpr u32 LEFT_SHIFT = 4, RIGHT_SHIFT = 16, SOURCE_BITS = 511, NO_REGISTER = ~0u;

// `code` has the opcode, and each operand's source. ASSERT adds its left operand, times the weight
// that `right` numbers, to the total.
struct alignas(16) Instruction {
  u32 code, left, right, target;
};

// Each is a base-2 logarithm.
struct Sizes {
  u32 height;               // of the trace
  u32 rows;                 // of the quotient's domain
  u32 period;               // of the periodic columns
  u32 trace, preprocessed;  // their columns' strides
};

struct alignas(16) Values {
  Base row[ROWS_PER_THREAD];
};

constexpr u32 REGISTER_BYTES = sizeof(Values) * INTERPRETER_THREADS;

// Makes the compiler keep a value in a register, rather than compute it again at each use.
__device__ __forceinline__ u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}
__device__ __forceinline__ u64 opaque(u64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

__device__ __forceinline__ Values load_global(u64 address) {
  const uint4 words = __ldg(reinterpret_cast<const uint4*>(address));
  return {{{words.x}, {words.y}, {words.z}, {words.w}}};
}

__device__ __forceinline__ Values load_shared(u32 address) {
  Values v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.row[0].word), "=r"(v.row[1].word), "=r"(v.row[2].word), "=r"(v.row[3].word)
               : "r"(address));
  return v;
}

__device__ __forceinline__ void store_shared(u32 address, Values v) {
  asm volatile("st.shared.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(v.row[0].word), "r"(v.row[1].word),
               "r"(v.row[2].word), "r"(v.row[3].word), "r"(address));
}

template <class Make>
__device__ __forceinline__ Values for_rows(Make make) {
  Values values;
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; ++i) values.row[i] = make(i);
  return values;
}

// A column for each `Selector`. `last` is the last point of the trace's domain.
extern "C" __global__ void stark_selectors(Base* selectors, const Domain domain, u32 log_height,
                                           const Base last) {
  const u64 row = thread_index(), rows = domain.size();
  if (row >= rows) return;
  const Base x = domain.point(row), to_first = x - Base::one(), to_last = x - last;
  const Base vanishing = power(x, 1ull << log_height) - Base::one();
  const Base inverse = (to_first * to_last * vanishing).inverse();
  const Base scale = inverse * vanishing * vanishing;
  selectors[FIRST_ROW * rows + row] = scale * to_last;
  selectors[LAST_ROW * rows + row] = scale * to_first;
  selectors[TRANSITION * rows + row] = to_last;
  selectors[INVERSE_VANISHING * rows + row] = inverse * to_first * to_last;
}

// A task is one segment of the program on one tile of rows. Each segment writes its share of the
// quotient, as [segment][chunk][coefficient][row].
extern "C" __global__ void __launch_bounds__(INTERPRETER_THREADS, 7)
    stark_constraints(const Instruction* __restrict__ code, const u32* __restrict__ starts,
                      const Extension* __restrict__ weights, const Base* __restrict__ trace,
                      const Base* __restrict__ preprocessed, const Base* __restrict__ periodic,
                      const Base* __restrict__ selectors, Values* __restrict__ spilled,
                      Base* __restrict__ shares, const Sizes log, u32 segments) {
  extern __shared__ Values registers[];
  const u32 rows = 1u << log.rows, within = (1u << log.height) - 1;
  const u32 tiles = ceil_div<u32>(rows, ROWS_PER_THREAD * INTERPRETER_THREADS);
  const auto spill = [&](u32 index) -> Values& {
    return spilled[u64(index - SHARED_REGISTERS) * gridDim.x * INTERPRETER_THREADS +
                   thread_index()];
  };
  const u32 own_registers = opaque(shared_address(registers + threadIdx.x));
  const u32 column_bytes = opaque(u32(sizeof(Base)) << log.trace);

  for (u32 task = blockIdx.x; task < tiles * segments; task += gridDim.x) {
    const u32 segment = task / tiles;
    const u32 top = (task % tiles * INTERPRETER_THREADS + threadIdx.x) * ROWS_PER_THREAD;
    u32 row[ROWS_PER_THREAD], next[ROWS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      row[i] = (top + i) & (rows - 1);
      next[i] = (row[i] & ~within) | reverse_bits(reverse_bits(row[i], log.height) + 1, log.height);
    }
    const u64 own_rows = opaque(reinterpret_cast<u64>(trace + row[0]));

    const auto gather = [&](u32 source, u32 index) -> Values {
      if (source & SPILLED) return spill(index);
      const u32 repeats = source & PERIODIC ? log.height - log.period : 0;
      const Base* column = source & TRACE          ? trace + (u64(index) << log.trace)
                           : source & PREPROCESSED ? preprocessed + (u64(index) << log.preprocessed)
                           : source & PERIODIC     ? periodic + (u64(index) << (log.rows - repeats))
                                                   : selectors + (u64(index) << log.rows);
      return for_rows(
          [&](int i) { return column[source & NEXT_ROW ? next[i] : row[i] >> repeats]; });
    };
    // Overwrites `values`, unless the source is the last result.
    const auto fetch = [&](Values& values, u32 source, u32 index) {
      if (source & CONSTANT) values = for_rows([&](int) { return Base{index}; });
      if (source & SHARED) values = load_shared(own_registers + index * REGISTER_BYTES);
      if (source & TRACE_VECTOR) values = load_global(own_rows + u64(index) * column_bytes);
      if (source & SOURCE_BITS & ~(CONSTANT | SHARED | TRACE_VECTOR))
        values = gather(source, index);
    };

    Values last = {};
    Extension totals[ROWS_PER_THREAD] = {};
    const Instruction* const end = code + starts[segment + 1];
    for (const Instruction* counter = code + starts[segment]; counter != end; ++counter) {
      const Instruction now = *counter;
      Values a = last;
      fetch(a, now.code >> LEFT_SHIFT, now.left);
      if (now.code & ASSERT) {
        const Extension weight = weights[now.right];
#pragma unroll
        for (int i = 0; i < ROWS_PER_THREAD; ++i) totals[i] = totals[i] + weight * a.row[i];
        continue;
      }
      fetch(last, now.code >> RIGHT_SHIFT, now.right);
      if (now.code & ADD) {
        last = for_rows([&](int i) { return a.row[i] + last.row[i]; });
      } else if (now.code & MULTIPLY) {
        last = for_rows([&](int i) { return a.row[i] * last.row[i]; });
      } else {
        last = for_rows([&](int i) { return a.row[i] - last.row[i]; });
      }
      if (now.target == NO_REGISTER) continue;
      if (now.target < SHARED_REGISTERS) {
        store_shared(own_registers + now.target * REGISTER_BYTES, last);
      } else {
        spill(now.target) = last;
      }
    }

    const Values scales = gather(SELECTOR, INVERSE_VANISHING);
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      if (top + i >= rows) break;
      const u64 chunk = reverse_bits(row[i] >> log.height, log.rows - log.height);
      Base* share = shares + (u64(4 * segment) << log.rows) + (row[i] & within);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        share[(4 * chunk + part) << log.height] = totals[i].c[part] * scales.row[i];
      }
    }
  }
}

// Evaluates an AIR's constraints, as the program that `program.rs` compiles from them.
//
// It is interpreted, so no AIR needs a compiler. Every thread runs the same instruction, and each
// runs it for several rows, which share the cost of decoding it. The last result stays in the
// thread. The program's lowest registers are in shared memory, and any others in global memory.
#pragma once

#include "domain.cuh"

constexpr int ROWS_PER_THREAD = 4, INTERPRETER_THREADS = 128, SHARED_REGISTERS = 16;

enum Selector : u32 { FIRST_ROW, LAST_ROW, TRANSITION, INVERSE_VANISHING };
enum Opcode : u32 { ADD, SUBTRACT, MULTIPLY, ASSERT };
enum Source : u32 {
  LAST,
  REGISTER,
  CONSTANT,
  TRACE,
  TRACE_NEXT,
  PREPROCESSED,
  PREPROCESSED_NEXT,
  PERIODIC,
  SELECTOR,
};
constexpr u32 NO_REGISTER = ~0u;

// `code` has a byte for the opcode, and one for each operand's source. ASSERT adds its left
// operand, times the weight that `right` numbers, to the total.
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
// quotient, as [segment][chunk][coefficient][row]. One more instruction follows the last segment.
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

  for (u32 task = blockIdx.x; task < tiles * segments; task += gridDim.x) {
    const u32 segment = task / tiles;
    const u32 top = task % tiles * ROWS_PER_THREAD * INTERPRETER_THREADS + threadIdx.x;
    u32 row[ROWS_PER_THREAD], next[ROWS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      row[i] = (top + i * INTERPRETER_THREADS) & (rows - 1);
      next[i] = (row[i] & ~within) | reverse_bits(reverse_bits(row[i], log.height) + 1, log.height);
    }

    Values last = {};
    const auto fetch = [&](u32 source, u32 index) -> Values {
      const auto gather = [&](const Base* matrix, u32 log_stride, const u32* at, u32 shift = 0) {
        const Base* column = matrix + (u64(index) << log_stride);
        return for_rows([&](int i) { return column[at[i] >> shift]; });
      };
      if (source == LAST) return last;
      if (source == TRACE) return gather(trace, log.trace, row);
      if (source == REGISTER) {
        if (index >= SHARED_REGISTERS) return spill(index);
        return registers[index * INTERPRETER_THREADS + threadIdx.x];
      }
      if (source == CONSTANT) return for_rows([&](int) { return Base{index}; });
      if (source == TRACE_NEXT) return gather(trace, log.trace, next);
      if (source == SELECTOR) return gather(selectors, log.rows, row);
      if (source == PREPROCESSED) return gather(preprocessed, log.preprocessed, row);
      if (source == PREPROCESSED_NEXT) return gather(preprocessed, log.preprocessed, next);
      const u32 repeats = log.height - log.period;
      return gather(periodic, log.rows - repeats, row, repeats);
    };

    Extension totals[ROWS_PER_THREAD] = {};
    const u32 end = starts[segment + 1];
    u32 counter = starts[segment];
    for (Instruction coming = code[counter]; counter < end;) {
      const Instruction now = coming;
      coming = code[++counter];
      const u32 opcode = now.code & 0xff;
      const Values a = fetch(now.code >> 8 & 0xff, now.left);
      if (opcode == ASSERT) {
        const Extension weight = weights[now.right];
#pragma unroll
        for (int i = 0; i < ROWS_PER_THREAD; ++i) totals[i] = totals[i] + weight * a.row[i];
        continue;
      }
      const Values b = fetch(now.code >> 16, now.right);
      if (opcode == ADD) {
        last = for_rows([&](int i) { return a.row[i] + b.row[i]; });
      } else if (opcode == MULTIPLY) {
        last = for_rows([&](int i) { return a.row[i] * b.row[i]; });
      } else {
        last = for_rows([&](int i) { return a.row[i] - b.row[i]; });
      }
      if (now.target < SHARED_REGISTERS) {
        registers[now.target * INTERPRETER_THREADS + threadIdx.x] = last;
      } else if (now.target != NO_REGISTER) {
        spill(now.target) = last;
      }
    }

    const Values scales = fetch(SELECTOR, INVERSE_VANISHING);
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      if (top + i * INTERPRETER_THREADS >= rows) break;
      const u64 chunk = reverse_bits(row[i] >> log.height, log.rows - log.height);
      Base* share = shares + (u64(4 * segment) << log.rows) + (row[i] & within);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        share[(4 * chunk + part) << log.height] = totals[i].c[part] * scales.row[i];
      }
    }
  }
}

// The tiles of the 16-bit tensor-core kernels, and how their sums reach C.
//
// A tile has two sides of SIDE columns. They are neighbours in B, or in a gated product the gate
// and the value of the same columns of C. A warp finishes a patch at a time: 16 rows by a run of 32
// columns from each side. Its sums pass through shared memory, so that a lane has 8 neighbours and
// every access to global memory is a 16-byte vector.
#pragma once

#include "epilogue.cuh"

constexpr int SIDE = TILE_COLUMNS / 2;
constexpr int PATCH_ROWS = 16;
constexpr int RUN = 32;
constexpr int PATCH_BYTES = PATCH_ROWS * 2 * RUN * sizeof(float);
constexpr int VECTOR = VECTOR_LENGTH<Element>;
// A lane has a vector of two rows of each run.
constexpr int LANE_VALUES = 2 * VECTOR;

// How C can be written. TILES means by TMA, with no epilogue but alpha.
enum Stores : u32 { SINGLES, VECTORS, TILES };

// The first batch, row and column of a tile in C.
struct Corner {
  int batch, row, column;
};

struct Tiling {
  // In the whole product and in one matrix. A `pair` of tiles counts as one.
  u32 count, down, across;
  // 2 if two blocks, one above the other, share their loads of B. Otherwise 1.
  u32 pair;
  // The blocks of a cluster that share the k of one tile.
  u32 sharers;
  Stores stores;
  // Whether no earlier kernel can be writing B.
  u32 b_is_constant;

  __device__ Corner corner(const Problem& problem, u32 index, u32 place_in_pair) const {
    constexpr u32 BAND_ROWS = 16;
    const u32 per_batch = down * across;
    const TilePosition tile =
        banded_tile(pair == 1 ? BAND_ROWS : BAND_ROWS / 2, index % per_batch, down, across);
    return {int(index / per_batch), int((tile.row * pair + place_in_pair) * TILE_ROWS),
            int(tile.column) * (problem.gated ? SIDE : TILE_COLUMNS)};
  }
};

// The row of B that is `place` rows into the tile at `corner`.
__device__ __forceinline__ int b_row(const Problem& problem, const Corner& corner, int place) {
  return corner.column + place + (problem.gated && place >= SIDE ? int(problem.b.rows) - SIDE : 0);
}

struct Patch {
  // Where its first row starts in C.
  i64 offset;
  // Those that lie inside C.
  int rows;
  // Of the first run.
  int column, width;

  // The patch that is `row` rows and `run` runs into each side of a tile.
  __device__ Patch(const Problem& problem, const Corner& tile, int row, int run)
      : offset(tile.batch * problem.c_batch_stride + (tile.row + row) * problem.c_row_stride),
        rows(int(problem.a.rows) - tile.row - row),
        column(tile.column + run * RUN),
        width(SIDE % RUN == 0 ? RUN : min(SIDE - run * RUN, RUN)) {}

  // Whether C has the column that lies `place` into the run of `side`.
  __device__ bool has(const Problem& problem, int side, int place) const {
    return place < width && column + side * SIDE + place < int(problem.b.rows);
  }
};

// The compiler cannot see through this, so it does not keep what the epilogue derives from the lane
// in registers during the product.
__device__ __forceinline__ int fresh_lane() {
  int lane = threadIdx.x;
  asm volatile("" : "+r"(lane));
  return lane & WARP - 1;
}

// The swizzle frees the stores of pairs and the loads of quads from bank conflicts.
__device__ __forceinline__ u32 staged_offset(u32 row, u32 side, u32 place) {
  return (row * 2 + side) * RUN * sizeof(float) + (place * 4 ^ (row % 4 * 2 + row % 2) * 16);
}

// Stages 8 columns from `place` on, which a lane holds as the tensor cores leave them.
__device__ __forceinline__ void stage_sums(u32 staged, int side, int place, const float* sums) {
  const u32 lane = threadIdx.x % WARP;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(
                     staged + staged_offset(lane / 4 + 8 * i, side, place + lane % 4 * 2)),
                 "f"(sums[2 * i]), "f"(sums[2 * i + 1])
                 : "memory");
  }
}

// Where this lane's quad `quad` (0 to 3) of a staged run lies.
__device__ __forceinline__ u32 lane_quad(int side, int quad) {
  const u32 lane = threadIdx.x % WARP;
  return staged_offset(lane / 4 + quad / 2 * 8, side, lane % 4 * VECTOR + quad % 2 * 4);
}

__device__ __forceinline__ void read_run(float (&x)[LANE_VALUES], u32 staged, int side) {
#pragma unroll
  for (int i = 0; i < LANE_VALUES; i += 4) {
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x[i]), "=f"(x[i + 1]), "=f"(x[i + 2]), "=f"(x[i + 3])
                 : "r"(staged + lane_quad(side, i / 4))
                 : "memory");
  }
}

// One of a lane's vectors in C: that of its upper or its lower row, in the run of one side.
struct Vector {
  i64 offset;
  bool inside;

  __device__ Vector(const Problem& problem, const Patch& patch, int side, int lower) {
    const int row = threadIdx.x % WARP / 4 + lower * 8, place = threadIdx.x % 4 * VECTOR;
    offset = patch.offset + row * problem.c_row_stride + patch.column + side * SIDE + place;
    inside = row < patch.rows && patch.has(problem, side, place);
  }
};

__device__ __forceinline__ uint4 load_vector(const void* from, bool wanted) {
  return wanted ? *static_cast<const uint4*>(from) : uint4{};
}

// What a lane can request for a run before it has the sums: the bias, and one matrix. That is the
// old C if it is needed and has 16 bits, and otherwise the residual.
struct Addends {
  uint4 bias = {};
  uint4 matrix[2] = {};

  __device__ static bool holds_c(const Problem& problem) {
    return problem.beta != 0.0f && !problem.c_is_f32;
  }

  __device__ static const Element* source(const Output& output, const Problem& problem) {
    return holds_c(problem) ? output.narrow_c() : output.residual;
  }

  __device__ __forceinline__ static Addends request(const Output& output, const Problem& problem,
                                                    const Patch& patch, int side) {
    const bool is_value = side && problem.gated;
    const int place = threadIdx.x % 4 * VECTOR;
    Addends addends;
    if (output.bias != nullptr) {
      const int column = patch.column + place + (is_value ? int(problem.b.rows) : side * SIDE);
      addends.bias = load_vector(output.bias + column, patch.has(problem, side - is_value, place));
    }
    const Element* const from = source(output, problem);
    if (from == nullptr || is_value) return addends;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const Vector vector(problem, patch, side, lower);
      addends.matrix[lower] = load_vector(from + vector.offset, vector.inside);
    }
    return addends;
  }

  // Brings the matrix's part of the 16 rows from `row` of a tile into the L2 cache.
  __device__ __forceinline__ static void prefetch(const Output& output, const Problem& problem,
                                                  const Corner& tile, int row) {
    constexpr int LINE = 128 / sizeof(Element);
    const Element* const from = source(output, problem);
    const int lane = threadIdx.x % WARP;
    const Patch patch(problem, tile, row + lane % PATCH_ROWS, 0);
    if (from == nullptr || patch.rows <= 0) return;
    const int end = min(tile.column + (problem.gated ? SIDE : TILE_COLUMNS), int(problem.b.rows));
#pragma unroll 1
    for (int column = tile.column + lane / PATCH_ROWS * LINE; column < end; column += 2 * LINE) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(from + patch.offset + column));
    }
  }
};

// x += factor · the elements of `vector`.
template <typename T>
__device__ __forceinline__ void add_vector(float* x, float factor, uint4 vector) {
  float values[VECTOR_LENGTH<T>];
  widen_vector<T>(vector, values);
#pragma unroll
  for (int i = 0; i < VECTOR_LENGTH<T>; ++i) x[i] = fmaf(factor, values[i], x[i]);
}

// x = alpha · x + bias.
__device__ __forceinline__ void scale_run(float (&x)[LANE_VALUES], float alpha, uint4 bias) {
  float values[VECTOR];
  widen_vector<Element>(bias, values);
#pragma unroll
  for (int i = 0; i < LANE_VALUES; ++i) x[i] = fmaf(alpha, x[i], values[i % VECTOR]);
}

// silu() in two special-function instructions, which are within the documented error.
__device__ __forceinline__ float quick_silu(float x) {
  float decay, logistic;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(logistic) : "f"(1.0f + decay));
  return x * logistic;
}

__device__ __forceinline__ void activate_run(float (&x)[LANE_VALUES], Activation activation) {
  if (activation == RELU) {
#pragma unroll
    for (float& value : x) value = relu(value);
  } else if (activation == SILU) {
#pragma unroll
    for (float& value : x) value = quick_silu(value);
  } else if (activation == GELU) {
    // The values rotate through four copies of its code.
#pragma unroll 1
    for (int turn = 0; turn < LANE_VALUES / 4; ++turn) {
      const float done[] = {gelu(x[0]), gelu(x[1]), gelu(x[2]), gelu(x[3])};
#pragma unroll
      for (int i = 0; i < LANE_VALUES; ++i) x[i] = i + 4 < LANE_VALUES ? x[i + 4] : done[i % 4];
    }
  }
}

// Finishes a patch whose stores are VECTORS. `read(x, side)` gives this lane's sums of a run,
// and `addends_of(side)` its Addends.
template <typename Read, typename AddendsOf>
__device__ __forceinline__ void write_vectors(const Output& output, const Problem& problem,
                                              const Patch& patch, Read read, AddendsOf addends_of) {
  const bool holds_c = Addends::holds_c(problem);
#pragma unroll 1
  for (int side = 0; side < (problem.gated ? 1 : 2); ++side) {
    const Vector vectors[] = {{problem, patch, side, 0}, {problem, patch, side, 1}};
    const Addends addends = addends_of(side);
    float x[LANE_VALUES];
    read(x, side);
    scale_run(x, problem.alpha, addends.bias);
    // Step 0 activates a gate and step 1 anything else, with the matrices added in between.
#pragma unroll 1
    for (int step = problem.gated ? 0 : 1; step < 2; ++step) {
      if (step == 1 && (problem.beta != 0.0f || output.residual != nullptr)) {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          const auto [offset, inside] = vectors[lower];
          float* const row = x + lower * VECTOR;
          add_vector<Element>(row, holds_c ? problem.beta : 1.0f, addends.matrix[lower]);
          if (holds_c && output.residual != nullptr) {
            add_vector<Element>(row, 1.0f, load_vector(output.residual + offset, inside));
          } else if (!holds_c && problem.beta != 0.0f) {
            add_vector<f32>(row, problem.beta, load_vector(output.c + offset, inside));
            add_vector<f32>(row + 4, problem.beta, load_vector(output.c + offset + 4, inside));
          }
        }
      }
      if (step == 1 && problem.gated) break;
      activate_run(x, problem.activation);
      if (step == 0) {
        const uint4 bias = addends_of(1).bias;
        float value[LANE_VALUES];
        read(value, 1);
        scale_run(value, problem.alpha, bias);
#pragma unroll
        for (int i = 0; i < LANE_VALUES; ++i) x[i] *= value[i];
      }
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const auto [offset, inside] = vectors[lower];
      float row[VECTOR];
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) row[i] = x[lower * VECTOR + i];
      if (inside && problem.c_is_f32) {
        float4* const to = reinterpret_cast<float4*>(output.c + offset);
        to[0] = {row[0], row[1], row[2], row[3]};
        to[1] = {row[4], row[5], row[6], row[7]};
      } else if (inside) {
        *reinterpret_cast<uint4*>(output.narrow_c() + offset) = narrow_vector<Element>(row);
      }
    }
  }
}

// Finishes a staged patch whose stores are SINGLES, which is never gated. A lane takes a column.
__device__ __forceinline__ void write_singles(const Output& output, const Problem& problem,
                                              const Patch& patch, u32 staged) {
  constexpr int ROWS = 8;
  const int lane = fresh_lane();
#pragma unroll 1
  for (int turn = 0; turn < 2 * PATCH_ROWS / ROWS; ++turn) {
    const int side = turn % 2, row = turn / 2 * ROWS, column = patch.column + side * SIDE + lane;
    if (!patch.has(problem, side, lane)) continue;
    float sums[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      asm volatile("ld.shared.f32 %0, [%1];"
                   : "=f"(sums[i])
                   : "r"(staged + staged_offset(row, 0, 0) + staged_offset(i, side, lane))
                   : "memory");
    }
    output.write_run(
        problem, sums, patch.offset + row * problem.c_row_stride + column, problem.c_row_stride,
        [&](int i) { return row + i < patch.rows; }, [&](int) { return column; });
  }
}

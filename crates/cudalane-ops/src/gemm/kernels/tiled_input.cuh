// How tiled.cu moves an operand from global memory, through registers, to shared memory.
//
// Threads read quads of four neighbouring elements, along whichever direction is contiguous. Shared
// memory always holds floats as [k][row], so quads that run along k are transposed as they are
// stored. The direction is decided at run time, which lets one kernel serve all four transposes.
#pragma once

#include "problem.cuh"

constexpr int QUAD = 4;

// A quad as it is loaded. It is widened only as it is stored, so that nothing waits for the load.
template <typename T>
struct Quad {
  uint2 pairs;

  __device__ void load(const T* from) { pairs = __ldg(reinterpret_cast<const uint2*>(from)); }

  // The first `count`, and then zeros.
  __device__ void load(const T* from, int count) {
    const auto at = [&](int i) -> u32 { return i < count ? __ldg(&from[i].bits) : 0; };
    pairs = {at(0) | at(1) << 16, at(2) | at(3) << 16};
  }

  __device__ float4 values() const {
    const float2 low = widen_pair<T>(pairs.x), high = widen_pair<T>(pairs.y);
    return {low.x, low.y, high.x, high.y};
  }
};

template <>
struct Quad<f32> {
  float4 all;

  __device__ void load(const float* from) { all = __ldg(reinterpret_cast<const float4*>(from)); }

  __device__ void load(const float* from, int count) {
    const auto at = [&](int i) { return i < count ? __ldg(from + i) : 0.0f; };
    all = {at(0), at(1), at(2), at(3)};
  }

  __device__ float4 values() const { return all; }
};

// One 16-byte store to shared memory. Written in C++, it is split up to share code with the
// transposing stores.
__device__ __forceinline__ void store_quad(float* to, float4 quad) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)), "f"(quad.x),
               "f"(quad.y), "f"(quad.z), "f"(quad.w)
               : "memory");
}

// Loads k-blocks of ROWS x K_BLOCK values with a block of THREADS.
template <int ROWS, int K_BLOCK, int THREADS>
struct Loader {
  static constexpr int FLOATS = ROWS * K_BLOCK + WARP;
  static constexpr int QUADS = ROWS * K_BLOCK / QUAD / THREADS;
  // How far apart a thread's quads lie: in rows if they run along k, otherwise in k.
  static constexpr int ROW_STEP = THREADS / (K_BLOCK / QUAD);
  static constexpr int K_STEP = THREADS / (ROWS / QUAD);
  static constexpr int NEVER = 0x7fffffff;
  static_assert(QUADS >= 1 && K_STEP % QUAD == 0, "a thread's quads must be evenly spaced");

  // Every four values of k are shifted by a few banks, which frees transposing stores of conflicts.
  __device__ static constexpr u32 offset(u32 k) {
    return k * ROWS + k / QUAD * (WARP * QUAD / K_BLOCK);
  }

  const Element* next;
  i64 quad_step, advance;
  // Quads are whole and aligned while at least this much of k is left.
  int whole_from;
  int k, rows_left, place;
  bool k_major;
  Quad<Element> quads[QUADS];

  __device__ Loader(const Element* matrix, const Operand& operand, i64 first_row, i64 first_k) {
    k_major = operand.k_stride == 1;
    const int thread = threadIdx.x;
    const int row = k_major ? thread / (K_BLOCK / QUAD) : thread % (ROWS / QUAD) * QUAD;
    k = k_major ? thread % (K_BLOCK / QUAD) * QUAD : thread / (ROWS / QUAD);
    place = offset(k) + row;
    // Keeps it in a register, where the compiler would work it out again for each k-block.
    asm volatile("" : "+r"(place));
    next = matrix + (first_row + row) * operand.row_stride + (first_k + k) * operand.k_stride;
    const i64 stride = k_major ? operand.row_stride : operand.k_stride;
    quad_step = stride * (k_major ? ROW_STEP : K_STEP);
    advance = operand.k_stride * K_BLOCK;
    const int rows = min(operand.rows - first_row, i64{ROWS});
    rows_left = rows - row;
    const bool aligned = is_aligned(matrix, QUAD * sizeof(Element)) && stride % QUAD == 0;
    whole_from = aligned && rows == ROWS ? K_BLOCK : NEVER;
  }

  // Reads the next k-block, with zeros past the last row and from k = `left` on.
  __device__ __forceinline__ void load(int left) {
    if (left >= whole_from) {
#pragma unroll
      for (int i = 0; i < QUADS; ++i) quads[i].load(next + i * quad_step);
    } else {
      const int along = k_major ? left - k : rows_left;
      const int across = k_major ? rows_left : left - k;
#pragma unroll
      for (int i = 0; i < QUADS; ++i) {
        const int count = i * (k_major ? ROW_STEP : K_STEP) < across ? along : 0;
        quads[i].load(next + i * quad_step, count);
      }
    }
    next += advance;
  }

  __device__ __forceinline__ void store(float* buffer) const {
    float* to = buffer + place;
    if (k_major) {
#pragma unroll
      for (int i = 0; i < QUADS; ++i) {
        const float4 quad = quads[i].values();
        to[i * ROW_STEP] = quad.x;
        to[i * ROW_STEP + ROWS] = quad.y;
        to[i * ROW_STEP + 2 * ROWS] = quad.z;
        to[i * ROW_STEP + 3 * ROWS] = quad.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < QUADS; ++i) {
        store_quad(to + offset(i * K_STEP), quads[i].values());
      }
    }
  }
};

// How tiled.cu moves an operand from global memory, through registers, to shared memory.
//
// Threads read quads of four neighbouring floats, along whichever direction is contiguous. Shared
// memory always holds [depth][line], so quads that run along the depth are transposed as they are
// stored. The direction is decided at run time, which lets one kernel serve all four transposes.
#pragma once

#include "problem.cuh"

constexpr int QUAD = 4;

__device__ __forceinline__ float load_or_zero(const float* from, bool valid) {
  return valid ? __ldg(from) : 0.0f;
}

// One 16-byte store to shared memory. Written in C++, it is split up to share code with the
// transposing stores.
__device__ __forceinline__ void store_quad(float* to, float4 quad) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)), "f"(quad.x),
               "f"(quad.y), "f"(quad.z), "f"(quad.w)
               : "memory");
}

// Loads steps of LINES x DEPTH values with a block of THREADS.
template <int LINES, int DEPTH, int THREADS>
struct Loader {
  static constexpr int FLOATS = LINES * DEPTH + WARP;
  static constexpr int QUADS = LINES * DEPTH / QUAD / THREADS;
  // How far apart a thread's quads lie: in lines if they run along the depth, otherwise in depth.
  static constexpr int LINE_STEP = THREADS / (DEPTH / QUAD);
  static constexpr int DEPTH_STEP = THREADS / (LINES / QUAD);
  static constexpr int NEVER = 0x7fffffff;
  static_assert(QUADS >= 1 && DEPTH_STEP % QUAD == 0, "a thread's quads must be evenly spaced");

  // Every four depths are shifted by a few banks, which frees transposing stores of conflicts.
  __device__ static constexpr u32 offset(u32 depth) {
    return depth * LINES + depth / QUAD * (WARP * QUAD / DEPTH);
  }

  const float* next;
  i64 quad_step, advance;
  // Quads are whole and aligned while at least this much of the depth is left.
  int whole_from;
  int depth, lines_left, place;
  bool along_depth;
  float4 quads[QUADS];

  __device__ Loader(const float* matrix, const Operand& operand, i64 first_line, i64 first_depth) {
    along_depth = operand.depth_stride == 1;
    const int thread = threadIdx.x;
    const int line = along_depth ? thread / (DEPTH / QUAD) : thread % (LINES / QUAD) * QUAD;
    depth = along_depth ? thread % (DEPTH / QUAD) * QUAD : thread / (LINES / QUAD);
    place = offset(depth) + line;
    // Keeps it in a register, where the compiler would work it out again at each step.
    asm volatile("" : "+r"(place));
    next = matrix + (first_line + line) * operand.line_stride +
           (first_depth + depth) * operand.depth_stride;
    const i64 stride = along_depth ? operand.line_stride : operand.depth_stride;
    quad_step = stride * (along_depth ? LINE_STEP : DEPTH_STEP);
    advance = operand.depth_stride * DEPTH;
    const int lines = min(operand.lines - first_line, i64{LINES});
    lines_left = lines - line;
    const bool aligned = is_aligned(matrix, sizeof(float4)) && stride % QUAD == 0;
    whole_from = aligned && lines == LINES ? DEPTH : NEVER;
  }

  // Reads the next step, with zeros past the last line and from depth `left` on.
  __device__ __forceinline__ void load(int left) {
    if (left >= whole_from) {
#pragma unroll
      for (int i = 0; i < QUADS; ++i) {
        quads[i] = __ldg(reinterpret_cast<const float4*>(next + i * quad_step));
      }
    } else {
      const int along = along_depth ? left - depth : lines_left;
      const int across = along_depth ? lines_left : left - depth;
#pragma unroll
      for (int i = 0; i < QUADS; ++i) {
        const int count = i * (along_depth ? LINE_STEP : DEPTH_STEP) < across ? along : 0;
        const float* from = next + i * quad_step;
        quads[i].x = load_or_zero(from, count > 0);
        quads[i].y = load_or_zero(from + 1, count > 1);
        quads[i].z = load_or_zero(from + 2, count > 2);
        quads[i].w = load_or_zero(from + 3, count > 3);
      }
    }
    next += advance;
  }

  __device__ __forceinline__ void store(float* buffer) const {
    float* to = buffer + place;
    if (along_depth) {
#pragma unroll
      for (int i = 0; i < QUADS; ++i) {
        to[i * LINE_STEP] = quads[i].x;
        to[i * LINE_STEP + LINES] = quads[i].y;
        to[i * LINE_STEP + 2 * LINES] = quads[i].z;
        to[i * LINE_STEP + 3 * LINES] = quads[i].w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < QUADS; ++i) {
        store_quad(to + offset(i * DEPTH_STEP), quads[i]);
      }
    }
  }
};

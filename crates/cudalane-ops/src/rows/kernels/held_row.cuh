// A row that its team reads once and keeps in registers, for kernels that pass over it again.
//
// Each thread holds up to HELD chunks of WIDTH elements. What does not fit is read for each pass.
#pragma once

#include "chunk.cuh"
#include "team.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;

// A row only goes to the variant that holds one chunk if all of it fits.
constexpr bool CAN_OVERFLOW = HELD > 1;

struct HeldRow {
  const Team& team;
  const Piece* source;
  const u64 chunks;
  // A warp's chunks are adjacent, so that those of a thread lie a small fixed step apart.
  const int step = CLUSTERED ? WARP : min(team.size, WARP);
  const u32 first = team.rank / WARP * WARP * HELD + team.rank % WARP;
  const int left = int(min(chunks, u64(team.size) * HELD)) - int(first);
  Piece held[HELD];

  // Where in the row this thread's chunk `i` is, and whether the row reaches there.
  __device__ __forceinline__ u64 place(int i) const { return u64(first) + i * step; }
  __device__ __forceinline__ bool has(int i) const { return i * step < left; }

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      if (has(i)) held[i] = source[place(i)];
    }
  }

  // Calls visit(chunk, place) for this thread's chunks that are not held.
  template <typename F>
  __device__ __forceinline__ void for_overflow(F visit) const {
    u64 at = team.size * HELD + team.rank;
    if (!CAN_OVERFLOW || at >= chunks) return;
    Piece next = source[at];
#pragma unroll 1
    for (; at < chunks; at += team.size) {
      const Piece chunk = next;
      if (at + team.size < chunks) next = source[at + team.size];
      visit(chunk, at);
    }
  }

  // Calls visit(chunk, place) for all of this thread's chunks.
  template <typename F>
  __device__ __forceinline__ void for_each(F visit) const {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      if (has(i)) visit(held[i].anew(), place(i));
    }
    for_overflow(visit);
  }
};

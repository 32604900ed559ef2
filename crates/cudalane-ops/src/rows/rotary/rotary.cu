// Rotary embedding of packed Q and K, and the copy of K and V into their caches.
//
// A thread has two chunks of one head of one token, which hold WIDTH whole pairs if they rotate.
// It makes two round trips to memory: for the position, the slot and the data, then for the angles.

#include "chunk.cuh"
#include "numbers.cuh"

using Piece = Chunk<ELEMENT, WIDTH>;
using Angles = Chunk<f32, WIDTH>;

// Strides are in chunks.
struct CacheStrides {
  u64 page, head, position;
};

// Lengths and strides within a token or a row of the table are in chunks.
struct Problem {
  u64 tokens, stride, table_rows;
  CacheStrides k, v;
  u64 slots;
  u32 page_size, heads, key_heads, dimension;
  // Half of the rotary dimension.
  u32 half;
  u32 is_interleaved;
};

__device__ __forceinline__ float2 rotate(float x, float y, float cosine, float sine) {
  return make_float2(fmaf(x, cosine, -y * sine), fmaf(y, cosine, x * sine));
}

// The pairs lie along the two chunks, or across them.
template <bool INTERLEAVED>
__device__ __forceinline__ void rotate(Piece (&pieces)[2], Angles cosines, Angles sines) {
  float values[2 * WIDTH];
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    const int x = INTERLEAVED ? 2 * i : i, y = INTERLEAVED ? x + 1 : x + WIDTH;
    const float2 pair =
        rotate(pieces[x / WIDTH][x % WIDTH], pieces[y / WIDTH][y % WIDTH], cosines[i], sines[i]);
    values[x] = pair.x;
    values[y] = pair.y;
  }
  pieces[0] = Piece::of([&](int i) { return values[i]; });
  pieces[1] = Piece::of([&](int i) { return values[WIDTH + i]; });
}

// Without `slots` there are no caches, and V is left out.
extern "C" __global__ void rotary(const Angles* table, const u32* positions, const u32* slots,
                                  Piece* qkv, Piece* k_cache, Piece* v_cache,
                                  const Problem problem) {
  allow_next_kernel();
  const u32 first_v = problem.heads + problem.key_heads;
  const u32 per_head = ceil_div<u32>(problem.dimension, 2);
  const u32 per_token = (first_v + (slots ? problem.key_heads : 0)) * per_head;
  const u64 item = u64(blockIdx.x) * blockDim.x + threadIdx.x, token = item / per_token;
  const u32 within = item - token * per_token, head = within / per_head, part = within % per_head;
  const bool is_v = head >= first_v, rotates = !is_v && part < problem.half;
  const bool is_cached = slots && head >= problem.heads;
  const bool is_split = rotates && !problem.is_interleaved;
  const u32 first = is_split ? part : 2 * part, second = first + (is_split ? problem.half : 1);
  const bool has_second = second < problem.dimension;
  Piece* channels = qkv + token * problem.stride + head * problem.dimension;
  const CacheStrides strides = is_v ? problem.v : problem.k;
  Piece* cache = is_v ? v_cache + (head - first_v) * strides.head
                      : k_cache + (head - problem.heads) * strides.head;

  wait_for_previous_kernel();
  if (token >= problem.tokens || !(rotates || is_cached)) return;
  const u32 position = positions[token], slot = is_cached ? slots[token] : 0;
  Piece pieces[2] = {channels[first], channels[has_second ? second : first]};
  Angles cosines = Angles::filled(not_a_number()), sines = cosines;
  if (rotates && position < problem.table_rows) {
    const Angles* angles = table + u64(position) * 2 * problem.half + part;
    cosines = angles[0];
    sines = angles[problem.half];
  }
  cache += slot / problem.page_size * strides.page + slot % problem.page_size * strides.position;

  if (rotates) {
    if (is_split) {
      rotate<false>(pieces, cosines, sines);
    } else {
      rotate<true>(pieces, cosines, sines);
    }
    channels[first] = pieces[0];
    channels[second] = pieces[1];
  }
  if (is_cached && slot < problem.slots) {
    cache[first] = pieces[0];
    if (has_second) cache[second] = pieces[1];
  }
}

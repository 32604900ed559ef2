// Attention's backward pass in f32 instructions, for every dimension. arrays.cuh has the formulas.
//
// A task is one tile of one side, and BLOCK_CHANNELS channels of its gradients. Each product goes
// through shared memory TILE channels at a time, and a thread holds 4 x 4 of its result.
//
// The forward pass may have rounded its scores another way, and its log-sum-exp carries that. So a
// first launch sums each row's weights as they come out here, and the second divides by that.

#include "arrays.cuh"

constexpr u32 THREADS = 256;
constexpr int ACROSS = 16;
constexpr int CHUNKS = 2;
// A score sums so many channels at a time. The exponential magnifies its rounding.
constexpr u32 RUN = 16;
constexpr u32 BLOCK_CHANNELS = CHUNKS * TILE;
// The padding puts the vectors of neighbouring rows in different banks.
using Square = float[TILE][TILE + 4];

struct Shared {
  alignas(16) Square kept, streamed;
  float log_sum_exp[TILE], delta[TILE], share[TILE];
};

// A thread's rows of a product, and its columns of the scores.
__device__ __forceinline__ u32 own_row(int i) { return threadIdx.x / ACROSS * 4 + i; }
__device__ __forceinline__ u32 own_column(int j) { return threadIdx.x % ACROSS + j * ACROSS; }

__device__ __forceinline__ float4 vector_at(const Square& square, u32 row, u32 column) {
  return *reinterpret_cast<const float4*>(&square[row][column]);
}

struct Block {
  const Problem& problem;
  const Arrays& arrays;
  const Head head;
  Shared& shared;
  float* shares;  // One over the sum of the weights, for each of this head's rows.

  // `is_cleaned` makes zeros of what is not finite, so that a weight of zero hides it.
  __device__ __forceinline__ void load(Square& square, Side side, Factor factor, u32 first,
                                       u32 first_channel, bool is_cleaned) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool exists = first + own_row(i) < length(problem, head, side);
      const u32 channels = exists ? channels_of(problem, factor) : 0;
      const T* row = arrays.input(problem, head, side, factor, first + own_row(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const u32 channel = first_channel + own_column(j);
        const float x = channel < channels ? widen(row[channel]) : 0.0f;
        square[own_row(i)][own_column(j)] = is_cleaned && !(fabsf(x) <= F32_MAX) ? 0.0f : x;
      }
    }
  }

  // Four lanes take each row. The next barrier publishes the results.
  __device__ __forceinline__ void load_statistics(u32 first_row) const {
    const u32 row = first_row + threadIdx.x / 4;
    double sum = 0.0;
    if (row < head.rows(problem)) {
      const T* d_out = arrays.input(problem, head, QUERIES, SECOND, row);
      const T* out = arrays.out + head.row(problem, problem.out, row);
      for (u32 channel = threadIdx.x % 4; channel < problem.value_dimension; channel += 4) {
        sum += widen(d_out[channel]) * widen(out[channel]);
      }
    }
    const float delta = lanes_sum(sum, 4);
    if (threadIdx.x % 4 > 0) return;
    shared.delta[threadIdx.x / 4] = delta;
    shared.log_sum_exp[threadIdx.x / 4] = log_sum_exp_of(problem, head, row);
    shared.share[threadIdx.x / 4] = row < head.rows(problem) ? shares[row] : 0.0f;
  }

  // The products of one factor's kept rows with its streamed ones.
  __device__ __forceinline__ void multiply(float (&sums)[16], Side side, Factor factor, u32 kept,
                                           u32 streamed) const {
    const u32 channels = channels_of(problem, factor);
#pragma unroll 1
    for (u32 first = 0; first < channels; first += TILE) {
      __syncthreads();
      load(shared.kept, side, factor, kept, first, false);
      load(shared.streamed, other(side), factor, streamed, first, false);
      __syncthreads();
#pragma unroll 1
      for (u32 run = 0; run < min(channels - first, TILE); run += RUN) {
        float part[16] = {};
#pragma unroll 2
        for (u32 channel = run; channel < run + RUN; channel += 4) {
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            const float4 a = vector_at(shared.kept, own_row(i / 4), channel);
            const float4 b = vector_at(shared.streamed, own_column(i % 4), channel);
            part[i] = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, part[i]))));
          }
        }
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[i] += part[i];
      }
    }
  }

  // Adds `weights` times one factor's streamed rows.
  __device__ __forceinline__ void accumulate(float (&sums)[CHUNKS][16], const float (&weights)[16],
                                             Side side, Factor factor, u32 streamed,
                                             u32 first_channel) const {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      if (first_channel + chunk * TILE >= channels_of(problem, factor)) break;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 16; ++i) shared.kept[own_row(i / 4)][own_column(i % 4)] = weights[i];
      load(shared.streamed, other(side), factor, streamed, first_channel + chunk * TILE, true);
      __syncthreads();
      float part[16] = {};
#pragma unroll 8
      for (u32 at = 0; at < TILE; ++at) {
        const float4 b = vector_at(shared.streamed, at, threadIdx.x % ACROSS * 4);
        const float row[] = {b.x, b.y, b.z, b.w};
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          part[i] = fmaf(shared.kept[own_row(i / 4)][at], row[i % 4], part[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[chunk][i] += part[i];
    }
  }

  __device__ __forceinline__ void store(const float (&sums)[CHUNKS][16], Side side, Factor factor,
                                        u32 kept, u32 first_channel) const {
    const float scale = factor == FIRST ? problem.scale : 1.0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      T* row = arrays.gradient(problem, head, side, factor, kept + own_row(i));
#pragma unroll
      for (int j = 0; j < 4 * CHUNKS; ++j) {
        const u32 channel = first_channel + j / 4 * TILE + threadIdx.x % ACROSS * 4 + j % 4;
        if (row && channel < channels_of(problem, factor)) {
          row[channel] = narrow<T>(scale * sums[j / 4][4 * i + j % 4]);
        }
      }
    }
  }

  __device__ __forceinline__ void sum_weights(u32 kept) const {
    double totals[4] = {};
    const Span tiles = tiles_met(problem, head, QUERIES, kept, TILE);
#pragma unroll 1
    for (u32 streamed = tiles.begin * TILE; streamed < tiles.end * TILE; streamed += TILE) {
      float scores[16] = {}, unused[16] = {};
      multiply(scores, QUERIES, FIRST, kept, streamed);
#pragma unroll
      for (float& score : scores) score *= problem.scale;
      const u32 hidden = adjust<4, 4>(
          problem, head, scores, unused, [&](int r) { return kept + own_row(r); },
          [&](int k) { return streamed + own_column(k); }, [](int r, int k) { return 4 * r + k; });
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const float log_sum_exp = log_sum_exp_of(problem, head, kept + own_row(r));
        float part = 0.0f;
#pragma unroll
        for (int i = 4 * r; i < 4 * r + 4; ++i) {
          part += hidden >> i & 1 ? 0.0f : weight_of(scores[i], log_sum_exp);
        }
        totals[r] += part;
      }
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float total = lanes_sum(totals[r], ACROSS);
      if (threadIdx.x % ACROSS > 0 || kept + own_row(r) >= head.rows(problem)) continue;
      shares[kept + own_row(r)] = total == 0.0f ? 0.0f : 1.0f / total;
    }
  }

  template <Side SIDE>
  __device__ __forceinline__ void run(u32 kept, u32 first_channel) const {
    float of_first[CHUNKS][16] = {}, of_second[CHUNKS][16] = {};
    const Span tiles = tiles_met(problem, head, SIDE, kept, TILE);
#pragma unroll 1
    for (u32 streamed = tiles.begin * TILE; streamed < tiles.end * TILE; streamed += TILE) {
      if (SIDE == KEYS || streamed == tiles.begin * TILE) {
        __syncthreads();
        load_statistics(SIDE == KEYS ? streamed : kept);
        __syncthreads();
      }
      float scores[16] = {}, slopes[16] = {};
      multiply(scores, SIDE, FIRST, kept, streamed);
      multiply(slopes, SIDE, SECOND, kept, streamed);

      const auto query = [](int i) { return SIDE == KEYS ? own_column(i % 4) : own_row(i / 4); };
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        scores[i] *= problem.scale;
        slopes[i] -= shared.delta[query(i)];
      }
      const u32 hidden = adjust<4, 4>(
          problem, head, scores, slopes,
          [&](int r) { return SIDE == KEYS ? streamed + own_column(r) : kept + own_row(r); },
          [&](int k) { return SIDE == KEYS ? kept + own_row(k) : streamed + own_column(k); },
          [](int r, int k) { return SIDE == KEYS ? 4 * k + r : 4 * r + k; });
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        // dO is cleaned, so δ has to bring in what was not finite there.
        const float weight =
            weight_of(scores[i], shared.log_sum_exp[query(i)]) * shared.share[query(i)] +
            0.0f * shared.delta[query(i)];
        scores[i] = hidden >> i & 1 ? 0.0f : weight;
        slopes[i] = hidden >> i & 1 ? 0.0f : weight * slopes[i];
      }
      accumulate(of_first, slopes, SIDE, FIRST, streamed, first_channel);
      if (SIDE == KEYS) accumulate(of_second, scores, SIDE, SECOND, streamed, first_channel);
    }
    store(of_first, SIDE, FIRST, kept, first_channel);
    if (SIDE == KEYS) store(of_second, SIDE, SECOND, kept, first_channel);
  }
};

// Calls work(block, task) for each of every head's `tasks`. With `balances`, it does only the heads
// that the tensor cores left.
template <typename Work>
__device__ __forceinline__ void for_each_task(const Problem& problem, const Arrays& arrays,
                                              const Balances* balances, float* shares,
                                              const Divisor& tasks, Work work) {
  __shared__ Shared shared;
  if (balances && !balances->any_fails) return;
#pragma unroll 1
  for (i64 at = blockIdx.x; at < problem.heads * tasks.value; at += gridDim.x) {
    i64 head = at;
    const u32 task = tasks.take(head);
    if (balances && balances->of(head).holds()) continue;
    work(Block{problem, arrays, Head(problem, head), shared, shares + head * problem.rows}, task);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention_shares(const Problem problem, const Arrays arrays, const Balances* balances,
                     float* shares, const Divisor row_tiles) {
  for_each_task(problem, arrays, balances, shares, row_tiles,
                [](const Block& block, u32 tile) { block.sum_weights(tile * TILE); });
}

// A head has `key_tiles` tasks, and then the rest of `tiles` for its rows.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention_backward(const Problem problem, const Arrays arrays, const Balances* balances,
                       float* shares, const Divisor tiles, u32 key_tiles) {
  for_each_task(problem, arrays, balances, shares, tiles, [&](const Block& block, u32 tile) {
    if (tile < key_tiles) {
      block.run<KEYS>(tile * TILE, blockIdx.y * BLOCK_CHANNELS);
    } else {
      block.run<QUERIES>((tile - key_tiles) * TILE, blockIdx.y * BLOCK_CHANNELS);
    }
  });
}

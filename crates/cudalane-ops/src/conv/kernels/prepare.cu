// The work that depends only on a layer's weights.

#include "packed.cuh"
#include "split_tf32.cuh"

// Folds a bias and a batch norm into one scale and shift a channel, in f64, as cpu.rs does. `bias`
// may be null, and so may the four arrays of the norm, together.
extern "C" __global__ void conv_fold(const float* bias, const float* gamma, const float* beta,
                                     const float* mean, const float* variance, float2* affine,
                                     float epsilon, u32 channels) {
  const u32 c = blockIdx.x * blockDim.x + threadIdx.x;
  if (c >= channels) return;
  double scale = 1.0;
  double shift = bias ? bias[c] : 0.0f;
  if (gamma) {
    scale = gamma[c] / sqrt(static_cast<double>(variance[c]) + epsilon);
    shift = (shift - mean[c]) * scale + beta[c];
  }
  affine[c] = make_float2(scale, shift);
}

// The sizes of OIHW filters. `outputs` and `k` are those of one group.
struct Bank {
  int groups;
  int outputs;
  int k;
  int taps;
  int channel_block;
  u32 channels_last;

  // Weight `at` of a filter, in the order of k that geometry.cuh gives.
  __device__ float weight(const float* filters, i64 filter, int at) const {
    const int channel = at / (channel_block * taps) * channel_block + at % channel_block;
    return filters[filter * k + channel * taps + at / channel_block % taps];
  }
};

__device__ i64 this_thread() { return static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ i64 all_threads() { return static_cast<i64>(gridDim.x) * blockDim.x; }

// Transposes the filters into geometry.cuh's layout for NHWC.
extern "C" __global__ void conv_transpose(const float* filters, float* transposed,
                                          const Bank bank) {
  const i64 channels = bank.groups * bank.outputs;
  for (i64 i = this_thread(); i < channels * bank.k; i += all_threads()) {
    transposed[i] = bank.weight(filters, i % channels, i / channels);
  }
}

// The tensor cores' truncation shrinks each layer's results by about 1e-7, which adds up over a
// deep network. So a weight grows by this much, unless TF32 holds it exactly and its sums may be
// exact.
constexpr float TRUNCATION_BIAS = 0x1p-24f;

// Splits the filters into the layout of packed.cuh. A thread makes one high and one low part.
extern "C" __global__ void conv_pack(const float* filters, u8* packed, const Bank bank) {
  constexpr int PIECE = PIECE_BYTES / sizeof(float);
  const Packing packing(bank.outputs, bank.k);
  const i64 count = packing.offset(bank.groups, 0, 0) / ROW_BYTES * K_BLOCK;
  for (i64 i = this_thread(); i < count; i += all_threads()) {
    const int row = i / K_BLOCK % packing.rows;
    const int k_block = i / K_BLOCK / packing.rows % packing.k_blocks;
    const i64 group = i / K_BLOCK / packing.rows / packing.k_blocks;
    const int k = k_block * K_BLOCK + i % K_BLOCK;
    const bool inside = row < bank.outputs && k < bank.k;
    const float weight = inside ? bank.weight(filters, group * bank.outputs + row, k) : 0.0f;
    const int place = place_of(i % K_BLOCK, bank.channels_last);
    u8* to = packed + packing.offset(group, k_block, row) + place % PIECE * sizeof(float);
    float hi, lo;
    split_tf32(weight, hi, lo);
    *reinterpret_cast<float*>(to + piece_offset(row, place / PIECE)) = hi;
    *reinterpret_cast<float*>(to + piece_offset(row, (K_BLOCK + place) / PIECE)) =
        lo == 0.0f ? lo : fmaf(hi, TRUNCATION_BIAS, lo);
  }
}

#include <math.h>
#include <string.h>

#include "caller.h"
#include "cudalane_ghostflow.h"

enum { LEN = 1 << 16, BYTES = 4 * LEN };

static float values[LEN], found[LEN];
static float *data, *output;
static cudaStream_t stream;

// Fills the output with `values`, through a slow kernel that the next call has to wait for.
static void reset(void) {
  caller_copy(output, memset(found, 0, BYTES), BYTES, stream);
  caller_mix((uint32_t*)data, (uint32_t*)output, LEN, stream);
}

static void succeeded(void) {
  CHECK(cudalane_ghostflow_last_error() == NULL);
  caller_copy(found, output, BYTES, stream);
}

static void refused(const char* word) {
  CHECK(cudalane_ghostflow_last_error() && strstr(cudalane_ghostflow_last_error(), word));
  caller_copy(found, output, BYTES, stream);
  CHECK(memcmp(found, values, BYTES) == 0);
}

static void expect(int index, double expected) {
  CHECK(!caller_has_gpu() || fabs(found[index] - expected) <= 1e-5 * (1 + fabs(expected)));
}

static void sgemm(void) {
  enum { M = 33, N = 47, K = 150, B = 5001 };
  reset();
  launch_optimized_sgemm(data, data + B, output, M, -1, K, 1, 0, stream);
  refused("N is -1");
  launch_optimized_sgemm(values, data + B, output, M, N, K, 1, 0, stream);
  refused("A (");
  launch_optimized_sgemm(data, output + 1, output, M, N, K, 1, 0, stream);
  refused("C overlaps B");
  launch_optimized_sgemm(NULL, NULL, NULL, 0, N, 0, 1, 0, NULL);
  succeeded();

  reset();
  launch_optimized_sgemm(data, data + B, output, M, N, K, 0.5f, -2, stream);
  succeeded();
  for (int at = 0; at < M * N; ++at) {
    double sum = 0;
    for (int k = 0; k < K; ++k) sum += (double)values[at / N * K + k] * values[B + k * N + at % N];
    expect(at, 0.5 * sum - 2 * values[at]);
  }
}

static void attention(void) {
  enum { HEADS = 2 * 3, S = 19, D = 24, K = 3000, V = 6000 };
  reset();
  launch_fused_attention(data, data + K, data + V, output, 1, 1, 1, 257, 1, stream);
  refused("257");
  launch_fused_attention(data, data + K, data + V, output, 2, 3, S, D, 0.3f, stream);
  succeeded();
  for (int at = 0; at < HEADS * S * D; ++at) {
    double sum = 0, total = 0;
    for (int row = at / D, key = row / S * S; key < row / S * S + S; ++key) {
      double score = 0;
      for (int d = 0; d < D; ++d) score += (double)values[row * D + d] * values[K + key * D + d];
      total += exp(0.3f * score);
      sum += exp(0.3f * score) * values[V + key * D + at % D];
    }
    expect(at, sum / total);
  }
}

static void convolution(void) {
  enum { B = 2, C = 3, O = 5, H = 9, W = 8, R = 3, S = 2, P = 5, Q = 7, F = 1000, NORM = 2000 };
  // The variances are values in (-1, 1), so epsilon keeps their sum positive.
  const float *norm = data + NORM, epsilon = 1.5f;
  reset();
  for (int out_h = P + 1; out_h >= P; --out_h) {
    launch_fused_conv_bn_relu(data, data + F, norm, norm + O, norm + 2 * O, norm + 3 * O, output, B,
                              C, O, H, W, out_h, Q, R, S, 2, 1, 1, 0, epsilon, stream);
    out_h == P ? succeeded() : refused("out_h");
  }
  for (int at = 0; at < B * O * P * Q; ++at) {
    int b = at / (O * P * Q), o = at / (P * Q) % O;
    double sum = 0;
    for (int tap = 0; tap < C * R * S; ++tap) {
      int y = at / Q % P * 2 - 1 + tap / S % R, x = at % Q + tap % S;
      if (0 <= y && y < H)
        sum += (double)values[((b * C + tap / (R * S)) * H + y) * W + x] *
               values[F + o * C * R * S + tap];
    }
    const float* n = values + NORM + o;
    expect(at, fmax(0, n[0] * (sum - n[2 * O]) / sqrt(n[3 * O] + epsilon) + n[O]));
  }
}

int main(void) {
  for (int i = 0; i < LEN; ++i) values[i] = 0.9f * sinf(i * 0.37f + i % 11);
  const int device = caller_has_gpu() ? 0 : 1;
  // The second round follows a reset.
  for (int round = 0; round < 2; ++round) {
    caller_set_device(device);
    stream = caller_stream();
    data = caller_malloc(BYTES);
    output = caller_malloc(BYTES);
    caller_copy(data, values, BYTES, stream);
    sgemm();
    attention();
    convolution();
    caller_reset();
  }
}

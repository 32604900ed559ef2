// Folds a bias and a batch norm into one scale and shift a channel, in f64. cpu.rs has its twin.

// `bias` may be null, and so may the four arrays of the norm, together.
extern "C" __global__ void conv_fold(const float* bias, const float* gamma, const float* beta,
                                     const float* mean, const float* variance, float2* affine,
                                     float epsilon, unsigned channels) {
  const unsigned c = blockIdx.x * blockDim.x + threadIdx.x;
  if (c >= channels) return;
  double scale = 1.0;
  double shift = bias ? bias[c] : 0.0f;
  if (gamma) {
    scale = gamma[c] / sqrt(static_cast<double>(variance[c]) + epsilon);
    shift = (shift - mean[c]) * scale + beta[c];
  }
  affine[c] = make_float2(scale, shift);
}

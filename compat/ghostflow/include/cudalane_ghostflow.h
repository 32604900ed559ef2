// libcudalane_ghostflow: GhostFlow's three kernels.
//
// Arrays are dense, row-major and on the GPU, and the output overlaps no input. A bad argument
// prints its cause and leaves the output untouched. The stream may not be in a graph capture.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

typedef struct CUstream_st* cudaStream_t;

// C = alpha * A * B + beta * C, where A is M x K and B is K x N.
void launch_optimized_sgemm(const float* A, const float* B, float* C, int M, int N, int K,
                            float alpha, float beta, cudaStream_t stream);

// ReLU of the batch norm of a convolution, with NCHW images and OIHW weights.
void launch_fused_conv_bn_relu(const float* input, const float* weight, const float* bn_weight,
                               const float* bn_bias, const float* bn_mean, const float* bn_var,
                               float* output, int batch, int in_channels, int out_channels,
                               int in_h, int in_w, int out_h, int out_w, int kernel_h, int kernel_w,
                               int stride_h, int stride_w, int pad_h, int pad_w, float eps,
                               cudaStream_t stream);

// softmax(scale * Q * K^T) * V, on arrays of [batch, heads, seq_len, head_dim], with no mask.
void launch_fused_attention(const float* Q, const float* K, const float* V, float* output,
                            int batch, int heads, int seq_len, int head_dim, float scale,
                            cudaStream_t stream);

// Why this thread's last call above failed, or NULL if it did not. The text lasts until the next.
const char* cudalane_ghostflow_last_error(void);

#ifdef __cplusplus
}
#endif

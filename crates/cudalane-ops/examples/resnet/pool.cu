// Pooling over NCHW images. A thread makes one output.

// The largest of each 3 x 3 window, with stride 2 and padding 1.
// blockIdx.x is the plane.
extern "C" __global__ void max_pool(const float* input, float* output, int height, int width) {
  const int output_height = (height + 1) / 2, output_width = (width + 1) / 2;
  const int position = blockIdx.y * blockDim.x + threadIdx.x;
  if (position >= output_height * output_width) return;
  const int y = position / output_width * 2, x = position % output_width * 2;
  const float* plane = input + (size_t)blockIdx.x * height * width;
  float largest = plane[y * width + x];
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) {
    // Clamping repeats a value of the window, which leaves its maximum as it is.
    const int row = min(max(y + tap / 3 - 1, 0), height - 1);
    const int column = min(max(x + tap % 3 - 1, 0), width - 1);
    largest = fmaxf(largest, plane[row * width + column]);
  }
  output[(size_t)blockIdx.x * output_height * output_width + position] = largest;
}

// The mean of each plane of `area` values.
extern "C" __global__ void mean_pool(const float* input, float* output, size_t planes,
                                     size_t area) {
  const size_t plane = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
  if (plane >= planes) return;
  float sum = 0.0f;
#pragma unroll 8
  for (size_t i = 0; i < area; ++i) sum += input[plane * area + i];
  output[plane] = sum / area;
}

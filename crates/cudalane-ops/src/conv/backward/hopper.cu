// The filters' gradient in f32, as an implicit GEMM on wgmma with three TF32 products.
//
// A block makes TILE_WEIGHTS weights of TILE_OUTPUTS filters, summed over one split of the pixels,
// which it takes 32 at a time. Each of four producer warps owns a stage of the ring. It splits the
// output's gradient into that, and notes where each pixel's window lies. Two consumer warpgroups
// gather the input under their weights straight into registers, one stage ahead.
//
// The tensor cores truncate as they add, so each stage's product is added in ordinary registers.
//
// The build defines TILE_OUTPUTS.

#include "barrier.cuh"
#include "divisor.cuh"
#include "split_tf32.cuh"
#include "wgmma_registers.cuh"
#include "wgmma_tf32.cuh"

constexpr int CONSUMERS = 2 * WARPGROUP;
constexpr int THREADS = CONSUMERS + WARPGROUP;
constexpr int TILE_WEIGHTS = 2 * WGMMA_ROWS;
constexpr int STAGES = WARPGROUP / WARP;
constexpr int STAGE_PIXELS = WARP;
constexpr int STEPS = STAGE_PIXELS / WGMMA_TF32_DEPTH;
constexpr int SUMS = TILE_OUTPUTS / 2;
constexpr int PART_BYTES = TILE_OUTPUTS * SWIZZLE_ROW_BYTES;
// A mask has a bit for each row of the filter, and from here one for each column. The last bit of
// each half is never set.
constexpr int MASK_COLUMNS = 16;

struct Side {
  int input, filter, stride, padding, dilation;
};

// Both arrays, with their padding, have fewer than 2^31 elements.
struct Layer {
  Divisor plane, width, taps, filter_width, inputs;
  Side y, x;
  // `outputs` and `k` are those of one group.
  int groups, outputs, k, pixels, split_pixels, channels_last;

  __device__ __forceinline__ int input_plane() const { return y.input * x.input; }
  __device__ __forceinline__ int channels() const { return groups * int(inputs.value); }
  __device__ __forceinline__ int position_stride() const { return channels_last ? channels() : 1; }
};

// Where a pixel's window starts in the input, and which of its taps lie inside the image.
struct alignas(8) Window {
  int offset;
  u32 mask;
};

struct Shared {
  u8 parts[STAGES][2][PART_BYTES];
  Window windows[STAGES][STAGE_PIXELS];
  Mbarrier full[STAGES], empty[STAGES];
};

struct Tile {
  int group, first_output, first_weight, first_pixel, end_pixel;

  __device__ __forceinline__ explicit Tile(const Layer& layer) {
    const int weight_tiles = ceil_div(layer.k, TILE_WEIGHTS);
    const int output_tiles = ceil_div(layer.outputs, TILE_OUTPUTS);
    first_weight = blockIdx.x % weight_tiles * TILE_WEIGHTS;
    first_output = blockIdx.x / weight_tiles % output_tiles * TILE_OUTPUTS;
    group = blockIdx.x / weight_tiles / output_tiles;
    first_pixel = blockIdx.y * layer.split_pixels;
    end_pixel = first_pixel + min(layer.split_pixels, layer.pixels - first_pixel);
  }
};

__device__ __forceinline__ u32 taps_inside(const Side& side, int corner) {
  u32 mask = 0;
#pragma unroll 1
  for (int tap = 0; tap < side.filter; ++tap) {
    mask |= u32(u32(corner + tap * side.dilation) < side.input) << tap;
  }
  return mask;
}

__device__ __forceinline__ Window window_at(const Layer& layer, int image, int position) {
  const int x = layer.width.take(position) * layer.x.stride - layer.x.padding;
  const int y = position * layer.y.stride - layer.y.padding;
  const int corner = (y * layer.x.input + x) * layer.position_stride();
  return {image * layer.channels() * layer.input_plane() + corner,
          taps_inside(layer.y, y) | taps_inside(layer.x, x) << MASK_COLUMNS};
}

__device__ __forceinline__ void prefetch(const float* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Fills one stage again and again. A lane reads one pixel of 32 filters at a time in NCHW, and 32
// pixels of one filter in NHWC.
__device__ __forceinline__ void produce(Shared& shared, const float* d_output, const Layer& layer,
                                        const Tile& tile) {
  const int stage = threadIdx.x % WARPGROUP / WARP, lane = threadIdx.x % WARP;
  const int all_outputs = layer.groups * layer.outputs, plane = layer.plane.value;
  const int first_filter = tile.group * layer.outputs + tile.first_output;
  const int filters = min(layer.outputs - tile.first_output, TILE_OUTPUTS);
  u32 parity = 1;
#pragma unroll 1
  for (int first = tile.first_pixel + stage * STAGE_PIXELS; first < tile.end_pixel;
       first += STAGES * STAGE_PIXELS, parity ^= 1) {
    const int pixels = min(tile.end_pixel - first, STAGE_PIXELS);
    int image = first + min(lane, pixels - 1);
    const int position = layer.plane.take(image);
    Window window = window_at(layer, image, position);
    if (lane >= pixels) window.mask = 0;

    // This lane's pixel of the first filter, and the distance to the next filter's.
    const int own = layer.channels_last ? (image * plane + position) * all_outputs + first_filter
                                        : (image * all_outputs + first_filter) * plane + position;
    const int filter_stride = layer.channels_last ? 1 : plane;
    const int ends[] = {__shfl_sync(ALL_LANES, own, 0), __shfl_sync(ALL_LANES, own, WARP - 1)};
#pragma unroll 1
    for (int filter = 0; filter < filters; filter += WARP) {
      const int down = min(filter + lane, filters - 1) * filter_stride;
      prefetch(d_output + (layer.channels_last ? own + filter : ends[0] + down));
      if (!layer.channels_last) prefetch(d_output + ends[1] + down);
    }
    shared.empty[stage].wait(parity);
    shared.windows[stage][lane] = window;

#pragma unroll 1
    for (int filter = 0; filter < TILE_OUTPUTS; filter += WARP) {
      const float* from =
          d_output + (layer.channels_last ? ends[0] + filter + lane : own + i64(filter) * plane);
      const int step = layer.channels_last ? all_outputs : plane;
      const int count = layer.channels_last ? (filter + lane < filters ? pixels : 0)
                                            : (lane < pixels ? filters - filter : 0);
      float x[WARP];
#pragma unroll
      for (int i = 0; i < WARP; ++i) x[i] = i < count ? __ldcg(from + i64(i) * step) : 0.0f;
      u8* rows = shared.parts[stage][0] + filter * SWIZZLE_ROW_BYTES;
      if (layer.channels_last) {
#pragma unroll
        for (int i = 0; i < WARP; i += 4) {
          float4 hi, lo;
          split_tf32(x[i], hi.x, lo.x), split_tf32(x[i + 1], hi.y, lo.y);
          split_tf32(x[i + 2], hi.z, lo.z), split_tf32(x[i + 3], hi.w, lo.w);
          u8* place = rows + lane * SWIZZLE_ROW_BYTES + swizzled_offset(lane, i / 4);
          *reinterpret_cast<float4*>(place) = hi;
          *reinterpret_cast<float4*>(place + PART_BYTES) = lo;
        }
      } else {
#pragma unroll
        for (int i = 0; i < WARP; ++i) {
          u8* place = rows + i * SWIZZLE_ROW_BYTES + swizzled_offset(i, lane / 4) + lane % 4 * 4;
          split_tf32(x[i], *reinterpret_cast<float*>(place),
                     *reinterpret_cast<float*>(place + PART_BYTES));
        }
      }
    }
    publish_to_wgmma();
    shared.full[stage].arrive();
  }
}

// One of a thread's two weights. They run over channels fastest in NHWC, and otherwise over taps.
struct Weight {
  const float* under;  // The input under it, for a window at offset zero.
  u32 mask;

  __device__ __forceinline__ Weight(const float* input, const Layer& layer, const Tile& tile,
                                    int index) {
    int slow = min(index, layer.k - 1);
    const int fast = layer.channels_last ? layer.inputs.take(slow) : layer.taps.take(slow);
    const int channel = tile.group * int(layer.inputs.value) + (layer.channels_last ? fast : slow);
    int row = layer.channels_last ? slow : fast;
    const int column = layer.filter_width.take(row);
    const int place = row * layer.y.dilation * layer.x.input + column * layer.x.dilation;
    under = input + channel * (layer.channels_last ? 1 : layer.input_plane()) +
            place * layer.position_stride();
    mask = index < layer.k ? 1u << row | 1u << (MASK_COLUMNS + column) : ~0u;
  }
};

__device__ __forceinline__ void consume(Shared& shared, const float* input, float* all_sums,
                                        const Layer& layer, const Tile& tile) {
  const int first_weight = tile.first_weight + threadIdx.x / WARPGROUP * WGMMA_ROWS;
  const Weight weights[] = {{input, layer, tile, first_weight + accumulator_row(0)},
                            {input, layer, tile, first_weight + accumulator_row(2)}};
  float x[STEPS][4], sums[SUMS] = {};
  RingPosition<STAGES> ahead;
  const auto gather = [&] {
    shared.full[ahead.stage].wait(ahead.parity);
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) {
      const Window window = shared.windows[ahead.stage][i / 2 * 4 + threadIdx.x % 4];
      const Weight& weight = weights[i % 2];
      x[i / 4][i % 4] = weight.mask & ~window.mask ? 0.0f : __ldg(weight.under + window.offset);
    }
  };
  gather();
#pragma unroll 1
  for (int left = tile.end_pixel - tile.first_pixel; left > 0; left -= STAGE_PIXELS) {
    float hi[STEPS][4], lo[STEPS][4], part[SUMS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) split_tf32(x[step][i], hi[step][i], lo[step][i]);
      pin_registers(hi[step]), pin_registers(lo[step]);
    }
    const u32 stage = ahead.stage, b = tile_descriptor(shared_address(shared.parts[stage]));
    wgmma_begin(part);
    // The small products go first, while there is no large sum to truncate them against.
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      wgmma_tf32(part, lo[step], b + descriptor_step(step), step > 0);
      wgmma_tf32(part, hi[step], b + PART_BYTES / 16 + descriptor_step(step), true);
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      wgmma_tf32(part, hi[step], b + descriptor_step(step), true);
    }
    wgmma_commit();
    ahead.advance();
    if (left > STAGE_PIXELS) gather();
    wgmma_wait<0>(part);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) pin_registers(hi[step]), pin_registers(lo[step]);
    shared.empty[stage].arrive();
#pragma unroll
    for (int i = 0; i < SUMS; ++i) sums[i] += part[i];
  }

  float* filters = all_sums + i64(blockIdx.y * layer.groups + tile.group) * layer.outputs * layer.k;
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    const int weight = first_weight + accumulator_row(i);
    const int output = tile.first_output + accumulator_column(i);
    if (weight < layer.k && output < layer.outputs)
      filters[i64(output) * layer.k + weight] = sums[i];
  }
}

// `sums` is [split][filter][weight].
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    conv_filter_gradient(const float* input, const float* d_output, float* sums,
                         const Layer layer) {
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(WARP);
    shared.empty[threadIdx.x].init(CONSUMERS);
  }
  __syncthreads();
  const Tile tile(layer);
  if (warp_uniform(threadIdx.x >= CONSUMERS ? 1 : 0)) {
    release_registers<72>();
    produce(shared, d_output, layer, tile);
  } else {
    claim_registers<216>();
    consume(shared, input, sums, layer, tile);
  }
}

// The filters' gradient in f32, as an implicit GEMM on wgmma with three TF32 products.
//
// conv_split_gradient cuts the pixels into stages of 32. For each it splits the output's gradient
// into the tiles that wgmma reads, and notes where each pixel's window lies. A block of
// conv_filter_gradient then makes TILE_WEIGHTS weights of TILE_OUTPUTS filters, summed over one
// split of the stages. TMA streams those through a ring, and two warpgroups gather the input under
// their weights straight into registers, one stage ahead.
//
// The tensor cores truncate as they add, so each stage's product is added in ordinary registers.
//
// The build defines TILE_OUTPUTS.

#include "divisor.cuh"
#include "split_tf32.cuh"
#include "tma.cuh"
#include "wgmma_tf32.cuh"

constexpr int CONSUMERS = 2 * WARPGROUP;
constexpr int THREADS = CONSUMERS + WARPGROUP;
constexpr int TILE_WEIGHTS = 2 * WGMMA_ROWS;
constexpr int STAGES = 4;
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
  int groups, outputs, k, pixels, split_stages, channels_last;

  __device__ __forceinline__ int input_plane() const { return y.input * x.input; }
  __device__ __forceinline__ int output_tiles() const { return ceil_div(outputs, TILE_OUTPUTS); }
  __device__ __forceinline__ int channels() const { return groups * int(inputs.value); }
  __device__ __forceinline__ int position_stride() const { return channels_last ? channels() : 1; }
};

// Where a pixel's window starts in the input, and which of its taps lie inside the image.
struct alignas(8) Window {
  int offset;
  u32 mask;
};

// One stage of one tile of filters. The workspace is [stage][group][tile].
struct alignas(16) Stage {
  u8 parts[2][PART_BYTES];
  Window windows[STAGE_PIXELS];
};

struct Shared {
  u8 parts[STAGES][2][PART_BYTES];
  Window windows[STAGES][STAGE_PIXELS];
  Mbarrier full[STAGES], empty[STAGES];
};

struct Tile {
  int group, first_output, first_weight, first_stage, stages;
  // Its place among the tiles of filters of all groups.
  int index;

  __device__ __forceinline__ explicit Tile(const Layer& layer) {
    const int weight_tiles = ceil_div(layer.k, TILE_WEIGHTS);
    index = blockIdx.x / weight_tiles;
    first_weight = blockIdx.x % weight_tiles * TILE_WEIGHTS;
    first_output = index % layer.output_tiles() * TILE_OUTPUTS;
    group = index / layer.output_tiles();
    first_stage = blockIdx.y * layer.split_stages;
    stages = min(layer.split_stages, ceil_div(layer.pixels, STAGE_PIXELS) - first_stage);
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

// A block makes one Stage, and a warp 32 of its filters. A lane reads one pixel of all of those in
// NCHW, and all pixels of one in NHWC.
extern "C" __global__ void __launch_bounds__(TILE_OUTPUTS)
    conv_split_gradient(const float* d_output, Stage* stages, const Layer layer) {
  allow_next_kernel();
  const int lane = threadIdx.x % WARP, plane = layer.plane.value;
  const int tiles = layer.groups * layer.output_tiles(), index = blockIdx.x % tiles;
  const int first_pixel = blockIdx.x / tiles * STAGE_PIXELS;
  const int first_output = index % layer.output_tiles() * TILE_OUTPUTS + threadIdx.x - lane;
  const int pixels = layer.pixels - first_pixel, filters = layer.outputs - first_output;
  const i64 filter = index / layer.output_tiles() * layer.outputs + first_output;
  const i64 all_outputs = layer.groups * layer.outputs;
  int image = first_pixel + min(lane, pixels - 1);
  const int position = layer.plane.take(image);

  const float* from =
      d_output + (layer.channels_last ? first_pixel * all_outputs + filter + lane
                                      : (image * all_outputs + filter) * plane + position);
  const i64 step = layer.channels_last ? all_outputs : plane;
  const int count =
      layer.channels_last ? (lane < filters ? pixels : 0) : (lane < pixels ? filters : 0);
  float x[WARP];
#pragma unroll
  for (int i = 0; i < WARP; ++i) x[i] = i < count ? from[i * step] : 0.0f;

  Stage& stage = stages[blockIdx.x];
  if (threadIdx.x < WARP)
    stage.windows[lane] = lane < pixels ? window_at(layer, image, position) : Window{};
  if (layer.channels_last) {
    __shared__ float turned[TILE_OUTPUTS / WARP][WARP][WARP + 1];
#pragma unroll
    for (int i = 0; i < WARP; ++i) turned[threadIdx.x / WARP][lane][i] = x[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < WARP; ++i) x[i] = turned[threadIdx.x / WARP][i][lane];
  }
#pragma unroll
  for (int i = 0; i < WARP; ++i) {
    const int at =
        (threadIdx.x - lane + i) * SWIZZLE_ROW_BYTES + swizzled_offset(i, lane / 4) + lane % 4 * 4;
    split_tf32(x[i], reinterpret_cast<float&>(stage.parts[0][at]),
               reinterpret_cast<float&>(stage.parts[1][at]));
  }
}

__device__ __forceinline__ void produce(Shared& shared, const Stage* stages, const Layer& layer,
                                        const Tile& tile) {
  const i64 tiles = layer.groups * layer.output_tiles();
  const Stage* from = stages + tile.first_stage * tiles + tile.index;
  RingPosition<STAGES> at;
#pragma unroll 1
  for (int left = tile.stages; left > 0; --left, from += tiles, at.advance()) {
    Mbarrier& full = shared.full[at.stage];
    shared.empty[at.stage].wait(at.parity ^ 1);
    full.arrive_expecting(sizeof(Stage));
    copy_bulk(shared_address(shared.parts[at.stage]), from->parts, sizeof(from->parts), full);
    copy_bulk(shared_address(shared.windows[at.stage]), from->windows, sizeof(from->windows), full);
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
  for (int left = tile.stages; left > 0; --left) {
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
    if (left > 1) gather();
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
    conv_filter_gradient(const float* input, const Stage* stages, float* sums, const Layer layer) {
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(CONSUMERS);
    publish_mbarriers();
  }
  __syncthreads();
  wait_for_previous_kernel();
  const Tile tile(layer);
  if (warp_uniform(threadIdx.x >= CONSUMERS ? 1 : 0)) {
    release_registers<40>();
    if (threadIdx.x == CONSUMERS) produce(shared, stages, layer, tile);
  } else {
    claim_registers<232>();
    consume(shared, input, sums, layer, tile);
  }
}

// Copies patches from the input into shared memory.
//
// Whole, aligned pieces of NHWC go by cp.async. All else passes through registers, where a thread
// collects a piece's eight channels. So both layouts look the same from shared memory on. NCHW's
// runs are short, so its loads ask the L2 cache to fetch 256 bytes around them.
#pragma once

#include "cp_async.cuh"
#include "patches.cuh"

// Warps take a patch's batches of rows in turn, and carry the turn on to the next patch.
template <int PIXELS>
struct PatchLoader {
  static constexpr int CHUNK = BLOCK_PIECES * PIECE;
  // The rows that a thread takes at once, if it takes one piece of each.
  static constexpr int NARROW_ROWS = 4;
  // NCHW moves this many pixels at once where they are neighbours in the input too.
  static constexpr int QUAD = 4;

  // `offset` is that of the row's first channel, in the input.
  struct Row {
    i64 offset;
    u32 address;
    bool exists;
    bool inside;
  };

  const Bits* const input;
  const Patches& patches;
  const Geometry& geometry;
  const int group;
  const int lane = threadIdx.x % WARP;
  int turn, warps;
  // Of the tile.
  int first_pixel, first_line, rows;
  // Of the pass.
  u32 buffer;
  int first_tap, first_channel, channels;

  __device__ __forceinline__ PatchLoader(const Bits* input, const Tile& tile,
                                         const Patches& patches, const Geometry& geometry)
      : input(input), patches(patches), geometry(geometry), group(tile.group) {}

  // From now on this is warp `warp` of `all` that load.
  __device__ __forceinline__ void join(int warp, int all) { turn = warp, warps = all; }

  __device__ __forceinline__ void start_tile(int first) {
    first_pixel = first;
    first_line = patches.line_of(first, geometry);
    rows = patches.gathered ? PIXELS * BLOCK_PIECES >> patches.packing.piece_bits
                            : patches.lines_of(first, PIXELS, geometry) * patches.columns.value;
  }

  // Whether load() leaves copies in flight.
  __device__ __forceinline__ bool is_asynchronous() const {
    return CHANNELS_LAST && geometry.inputs % PIECE == 0 && is_aligned(input, PIECE_BYTES);
  }

  __device__ __forceinline__ void load(int pass, u32 to) {
    const int chunk = PIECE << patches.packing.piece_bits;
    buffer = to;
    first_tap = patches.chunk_passes.take(pass) * BLOCK_PIECES >> patches.packing.piece_bits;
    channels = min(geometry.inputs - pass * chunk, chunk);
    first_channel = group * geometry.inputs + pass * chunk;
    if (is_asynchronous()) {
      share(ceil_div(rows, WARP), [&](int batch) { copy_rows(batch); });
    } else if (CHANNELS_LAST || channels < CHUNK) {
      const int batches = ceil_div(rows, NARROW_ROWS * WARP) << patches.packing.piece_bits;
      share(batches, [&](int batch) { move_pieces(batch); });
    } else if (has_quads()) {
      share(PIXELS / (2 * WARP), [&](int batch) { move_quads(batch); });
    } else {
      share(ceil_div(rows, WARP), [&](int batch) { move_rows(batch); });
    }
  }

 private:
  template <typename Work>
  __device__ __forceinline__ void share(int batches, Work work) {
#pragma unroll 1
    for (; turn < batches; turn += warps) work(turn);
    turn -= batches;
  }

  // Whether a pixel reads only the input at its own position, in planes of whole, aligned quads.
  __device__ __forceinline__ bool has_quads() const {
    const auto is_plain = [](const Axis& axis) {
      return axis.filter == 1 && axis.stride == 1 && axis.output == axis.input;
    };
    return patches.gathered && is_plain(geometry.y) && is_plain(geometry.x) &&
           geometry.input_plane % QUAD == 0 && is_aligned(input, sizeof(uint2));
  }

  __device__ __forceinline__ i64 offset_of(int image, i64 position) const {
    const int all_inputs = geometry.groups * geometry.inputs;
    return CHANNELS_LAST
               ? (image * geometry.input_plane + position) * all_inputs + first_channel
               : (i64{image} * all_inputs + first_channel) * geometry.input_plane + position;
  }

  __device__ __forceinline__ Row locate(int row) const {
    bool inside = row < rows;
    u32 address, y, x;
    int image;
    if (patches.gathered) {
      const Pixel pixel = patches.pixel(patches.clamped(first_pixel + u32(row) % PIXELS));
      int tap = first_tap + u32(row) / PIXELS;
      inside &= tap < patches.packing.taps;
      const u32 column = geometry.filter_width.take(tap);
      image = pixel.image;
      y = pixel.y * geometry.y.stride + u32(tap) * geometry.y.dilation - geometry.y.padding;
      x = pixel.x * geometry.x.stride + column * geometry.x.dilation - geometry.x.padding;
      address = row * patches.row_pitch;
    } else {
      int line = row;
      const int column = patches.columns.take(line);
      const Pixel start = patches.start_of(first_line + line, geometry);
      image = start.image;
      y = start.y;
      x = start.x + column;
      address = line * patches.line_pitch + patches.column_offset(column);
    }
    inside &= geometry.y.holds(y) & geometry.x.holds(x);
    const i64 offset = inside ? offset_of(image, u64{y} * u32(geometry.x.input) + x) : 0;
    return {offset, buffer + address, row < rows, inside};
  }

  __device__ __forceinline__ void store(u32 address, const u32 (&words)[4]) const {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(patches.swizzled(address)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }

  // Stores the low halves of eight words as a piece, or their high halves.
  __device__ __forceinline__ void store_piece(u32 address, const u32 (&values)[PIECE],
                                              bool high = false) const {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = __byte_perm(values[2 * i], values[2 * i + 1], high ? 0x7632 : 0x5410);
    }
    store(address, words);
  }

  // Each lane locates a row, and then neighbouring lanes copy a row's neighbouring pieces.
  __device__ __forceinline__ void copy_rows(int batch) {
    constexpr u32 EXISTS = 1, INSIDE = 2;
    const Row own = locate(batch * WARP + lane);
    const u32 flagged = own.address | own.exists * EXISTS | own.inside * INSIDE;
    const int bits = patches.packing.piece_bits, piece = lane & (1 << bits) - 1;
    const bool is_channel = piece * PIECE < channels;
    const Bits* from = input + (is_channel ? piece * PIECE : 0);
#pragma unroll
    for (int i = 0; i < BLOCK_PIECES; ++i) {
      if (i == 1 << bits) break;
      const int holder = (i * WARP + lane) >> bits;
      const u32 row = __shfl_sync(ALL_LANES, flagged, holder);
      const i64 offset = __shfl_sync(ALL_LANES, own.offset, holder);
      if (row & EXISTS) {
        copy_vector_async(patches.swizzled((row & ~(EXISTS | INSIDE)) + piece * PIECE_BYTES),
                          from + offset, is_channel && row & INSIDE ? PIECE_BYTES : 0);
      }
    }
  }

  // A thread moves one piece of several rows.
  __device__ __forceinline__ void move_pieces(int batch) {
    const int piece = batch & patches.packing.pieces() - 1;
    const int first_row = (batch >> patches.packing.piece_bits) * NARROW_ROWS * WARP + lane;
    const i64 stride = geometry.channel_stride();
    Row own[NARROW_ROWS];
    u32 values[NARROW_ROWS][PIECE] = {};
#pragma unroll
    for (int r = 0; r < NARROW_ROWS; ++r) {
      own[r] = locate(first_row + r * WARP);
      const int count = own[r].inside ? channels - piece * PIECE : 0;
      const Bits* from = input + own[r].offset + piece * PIECE * stride;
#pragma unroll
      for (int c = 0; c < PIECE; ++c, from += stride) {
        if (c < count) values[r][c] = *from;
      }
    }
#pragma unroll
    for (int r = 0; r < NARROW_ROWS; ++r) {
      if (own[r].exists) store_piece(own[r].address + piece * PIECE_BYTES, values[r]);
    }
  }

  // In NCHW, a thread moves a whole row.
  __device__ __forceinline__ void move_rows(int batch) {
    const Row own = locate(batch * WARP + lane);
    if (own.inside) {
      const Bits* from = input + own.offset;
      u32 values[BLOCK_PIECES][PIECE];
#pragma unroll
      for (int c = 0; c < CHUNK; ++c, from += geometry.input_plane) {
        asm volatile("ld.global.L2::256B.u16 %0, [%1];"
                     : "=r"(values[c / PIECE][c % PIECE])
                     : "l"(from));
      }
#pragma unroll
      for (int i = 0; i < BLOCK_PIECES; ++i) store_piece(own.address + i * PIECE_BYTES, values[i]);
    } else if (own.exists) {
#pragma unroll
      for (int i = 0; i < BLOCK_PIECES; ++i) store(own.address + i * PIECE_BYTES, {0, 0, 0, 0});
    }
  }

  // In NCHW, a thread moves every other piece of a quad. Lanes differ in which row of a pair they
  // store first, which spreads them over the banks.
  __device__ __forceinline__ void move_quads(int batch) {
    constexpr int PIECES = BLOCK_PIECES / 2;
    const int first_row = batch * 2 * WARP + lane % 16 * QUAD, first_piece = lane / 16;
    int image = min(first_pixel + first_row, patches.pixels - QUAD);
    const int position = geometry.output_plane.take(image);
    const u32 plane = geometry.input_plane / QUAD;
    const uint2* from = reinterpret_cast<const uint2*>(input + offset_of(image, position)) +
                        u64{plane} * u32(first_piece * PIECE);
    u32 values[PIECES][2][PIECE];
#pragma unroll
    for (int i = 0; i < PIECES * PIECE; ++i) {
      const int p = i / PIECE, c = i % PIECE;
      asm volatile("ld.global.L2::256B.v2.u32 {%0, %1}, [%2];"
                   : "=r"(values[p][0][c]), "=r"(values[p][1][c])
                   : "l"(from + u64{plane} * u32(2 * p * PIECE + c)));
    }
    const u32 first = buffer + first_row * ROW_BYTES + first_piece * PIECE_BYTES;
#pragma unroll
    for (int i = 0; i < PIECES * QUAD; ++i) {
      const int p = i / QUAD, row = i % QUAD ^ lane / 2 % 2;
      store_piece(first + row * ROW_BYTES + 2 * p * PIECE_BYTES, values[p][i % QUAD / 2], row % 2);
    }
  }
};

// What the matmul templates share. matmul_kernel.c defines the TN_ macros, some of which read
// `args`, and the functions tn_a_offset, tn_b_offset and tn_epilogue; with TN_BYPRODUCT,
// tn_write_byproduct too. A convolution is a matmul whose rows are output pixels and whose depth
// runs over taps and channels.
//
// Every template walks the depth in steps of 64 elements, so a row of a tile is 128 bytes. With
// TN_CODE_TYPES, an element is a pair of 8-bit codes. With TN_FLOATS it is half of a float32, and
// with TN_STRICT too, each takes the three products of tf32.cuh.
//
// With TN_GATED, the epilogue makes one result of each pair of columns, and leaves it in the
// first. That is stored as a pair of half its size would be, which TN_OUTPUT_BYTES is.
#pragma once

#include "codes.cuh"
#include "tf32.cuh"

#if TN_LEFT_PARTS
// Where a piece of the depth, or of a pixel's channels, lies in a left operand that is in parts.
struct tn_part {
    int number, width;
    int within, place; // of the piece's first element: in its part, and among all of them
    const unsigned short *start;
    tn_index stride;
};

// Each part is cut into whole pieces of `size` elements.
template <int size> TN_DEVICE tn_part tn_part_at(const tn_arguments *args, int piece) {
    tn_part part = {};
#define TN_TAKE_PART(number, first, width, where, offset, stride)                                  \
    if (piece >= 0)                                                                                \
        part = {number,                                                                            \
                width,                                                                             \
                piece * size,                                                                      \
                (first) + piece * size,                                                            \
                (const unsigned short *)args->slot[where].pointer + (offset),                      \
                (tn_index)(stride)};                                                               \
    piece -= ((width) + size - 1) / size;
    TN_EACH_PART(TN_TAKE_PART)
    return part;
}

// The first part has the left operand's own map.
#define TN_MAP_OF(part) (&args->maps[(part).number ? TN_PART_MAPS + (part).number : 0])
#endif

#if TN_INTEGERS
typedef int tn_sum;
#else
typedef float tn_sum;
#endif

// The epilogue works in place on floats. An integer enters it, and may leave it, as a float's bits.
TN_DEVICE float tn_as_value(tn_sum sum) {
    return TN_INTEGERS ? tn_float32_to_float((unsigned)sum) : (float)sum;
}

#if TN_OUTPUT_BYTES == 1
typedef unsigned short tn_output_pair;
#elif TN_OUTPUT_BYTES == 4
typedef unsigned long long tn_output_pair;
#else
typedef unsigned tn_output_pair;
#endif

enum {
    TN_STEP = 64,
    TN_A_BYTES = TN_TILE_M * 128,
    TN_B_BYTES = TN_TILE_N * 128,
};

template <typename T> TN_DEVICE T tn_lesser(T a, T b) {
    return a < b ? a : b;
}

TN_DEVICE tn_index tn_tiles(tn_index size, int tile) {
    return (size + tile - 1) / tile;
}

// A place along the depth, as an operand's tensor map counts it.
TN_DEVICE int tn_mapped(int elements) {
    return TN_FLOATS ? elements >> 1 : elements;
}

// Where a row's 16-byte chunk lies among rows of `chunks`, permuted so that eight rows of one
// column fall in different banks. The copy engine and wgmma use the same pattern.
template <int chunks> TN_DEVICE int tn_swizzled(int row, int chunk) {
    return (row * chunks + (chunk ^ (row * chunks / 8 % chunks))) * 16;
}

// One mma, for the operands' type.
TN_DEVICE void tn_multiply_squares(tn_sum (&sums)[4], const unsigned (&a)[4], unsigned b0,
                                   unsigned b1) {
#ifdef TN_CODE_TYPES
    tn_mma_codes(sums, a, b0, b1);
#elif TN_FLOATS
    tn_mma_tf32(sums, a, b0, b1);
#else
    if (TN_BFLOAT)
        tn_mma_bfloat16(sums, a, b0, b1);
    else
        tn_mma_float16(sums, a, b0, b1);
#endif
}

// As a register holds a pair.
typedef decltype(tn_output_pair() + 0u) tn_pair_bits;

TN_DEVICE tn_pair_bits tn_pack_output(float low, float high) {
#if TN_OUTPUT_BYTES == 4
    return __float_as_uint(low) | (tn_pair_bits)__float_as_uint(high) << 32;
#elif TN_GATED && TN_OUTPUT_BYTES == 2
    return __float_as_uint(low);
#elif TN_GATED
    return TN_OUTPUT_BFLOAT ? tn_pack_bfloat16(low, 0) : tn_pack_float16(low, 0);
#elif TN_OUTPUT_FLOAT8
    return tn_pack_float8_e4m3fn(low, high);
#elif TN_OUTPUT_BYTES == 1
    return tn_pack_integers<TN_OUTPUT_SIGNED>(low, high);
#else
    return TN_OUTPUT_BFLOAT ? tn_pack_bfloat16(low, high) : tn_pack_float16(low, high);
#endif
}

// Reads `count` floats or integers, from an address aligned to that many or to four.
template <int count, typename T> TN_DEVICE void tn_read_words(T *to, const T *from) {
    constexpr int width = count < 4 ? count : 4;
#pragma unroll
    for (int i = 0; i < count; i += width) {
        tn_vector<T, width> part = *(const tn_vector<T, width> *)(from + i);
#pragma unroll
        for (int j = 0; j < width; j++) to[i + j] = part.at[j];
    }
}

template <int count, typename T> TN_DEVICE void tn_write_words(T *to, const T *from) {
    constexpr int width = count < 4 ? count : 4;
#pragma unroll
    for (int i = 0; i < count; i += width) {
        tn_vector<T, width> part;
#pragma unroll
        for (int j = 0; j < width; j++) part.at[j] = from[i + j];
        *(tn_vector<T, width> *)(to + i) = part;
    }
}

// The functions below take `count` consecutive columns, a multiple of TN_LANES, which divides N. A
// place beyond the output is read as the nearest within it, and is not written.

TN_DEVICE tn_index tn_column_within(const tn_arguments *args, tn_index column) {
    return TN_WHOLE_COLUMNS ? column : tn_lesser<tn_index>(column, TN_N - TN_LANES);
}

TN_DEVICE tn_index tn_row_within(const tn_arguments *args, tn_index row) {
    return TN_WHOLE_ROWS ? row : tn_lesser<tn_index>(row, TN_M - 1);
}

template <int count>
TN_DEVICE void tn_read_bias(const tn_arguments *args, tn_index column, tn_sum *bias) {
#pragma unroll
    for (int i = 0; i < count; i += TN_LANES) {
#ifdef TN_BIAS
        tn_read_words<TN_LANES>(bias + i,
                                (const tn_sum *)TN_BIAS + tn_column_within(args, column + i));
#else
#pragma unroll
        for (int j = 0; j < TN_LANES; j++) bias[i + j] = 0;
#endif
    }
}

// `residual` holds the bits of the epilogue's input that the template fetched itself, if any.
template <int count>
TN_DEVICE void tn_finish(const tn_arguments *args, tn_index batch, tn_index row, tn_index column,
                         float *values, const tn_residual *residual) {
#pragma unroll
    for (int i = 0; i < count; i += TN_LANES)
        tn_epilogue(args, batch, tn_row_within(args, row), tn_column_within(args, column + i),
                    values + i, residual + i);
}

TN_DEVICE void tn_finish_pair(const tn_arguments *args, tn_index batch, tn_index row,
                              tn_index column, float *values, tn_pair_bits residual) {
    // Of a pair of bytes, the epilogue picks each lane's.
    tn_residual halves[2] = {(tn_residual)residual,
                             (tn_residual)(residual >> TN_OUTPUT_BYTES / 2 * 16)};
    tn_finish<2>(args, batch, row, column, values, halves);
}

template <int count>
TN_DEVICE void tn_write_output(const tn_arguments *args, tn_index batch, tn_index row,
                               tn_index column, const float *values) {
#pragma unroll
    for (int i = 0; i < count; i += TN_LANES) {
        if ((!TN_WHOLE_ROWS && row >= TN_M) || (!TN_WHOLE_COLUMNS && column + i >= TN_N)) return;
        tn_index offset = (batch * TN_M + row) * TN_N + column + i;
#if TN_OUTPUT_BYTES == 4
        tn_write_words<TN_LANES>((float *)TN_OUTPUT + offset, values + i);
#elif TN_OUTPUT_BYTES == 1 && TN_LANES == 1
        ((unsigned char *)TN_OUTPUT)[offset] = (unsigned char)tn_pack_output(values[i], 0);
#elif TN_LANES == 1
        ((unsigned short *)TN_OUTPUT)[offset] =
            (unsigned short)tn_pack_output(tn_awaited(values[i]), 0);
#else
        tn_vector<tn_output_pair, TN_LANES / 2> packed;
#pragma unroll
        for (int j = 0; j < TN_LANES / 2; j++)
            packed.at[j] = (tn_output_pair)tn_pack_output(values[i + 2 * j], values[i + 2 * j + 1]);
        *(decltype(packed) *)((tn_output_pair *)TN_OUTPUT + (offset >> 1)) = packed;
#endif
#ifdef TN_BYPRODUCT
        tn_write_byproduct(args, batch, row, column + i, values + i);
#endif
    }
}

#if TN_CONV
// The first corner of an output pixel's window.
struct tn_corner {
    tn_index volume;
    int d, h, w;
};

TN_DEVICE tn_corner tn_corner_of(const tn_arguments *args, tn_index row) {
    tn_index line = row / TN_OUT_W, image = line / TN_OUT_H;
    return {image / TN_OUT_D, (int)(image % TN_OUT_D * TN_STRIDE_D - TN_PAD_D),
            (int)(line % TN_OUT_H * TN_STRIDE_H - TN_PAD_H),
            (int)(row % TN_OUT_W * TN_STRIDE_W - TN_PAD_W)};
}

// How far a tap is from that corner. Taps run through the slices first, and then across.
struct tn_reach {
    int d, h, w;
};

TN_DEVICE tn_reach tn_reach_of(unsigned tap) {
    unsigned within = tap / TN_TAPS_D;
    return {(int)(tap % TN_TAPS_D * TN_DILATION_D), (int)(within / TN_TAPS_W * TN_DILATION_H),
            (int)(within % TN_TAPS_W * TN_DILATION_W)};
}

// Where a column's group starts among the TN_PIXEL channels of a pixel. It has TN_CHANNELS.
TN_DEVICE int tn_first_channel(int column) {
#if TN_GROUP_FILTERS
    return column / TN_GROUP_FILTERS * TN_CHANNELS;
#else
    return 0;
#endif
}
#endif

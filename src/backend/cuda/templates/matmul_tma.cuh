// What the Hopper templates share: fetching a step's operands, and multiplying them.
//
// maps[0] is a and maps[1] is b. A matmul's maps have a third dimension with a stride of eight
// elements, through which any function of the batch can be the offset. In a convolution's weights
// the third dimension is the tap, so that channels beyond the last read as zero in both operands.
#pragma once

#include "hopper.cuh"
#include "matmul.cuh"
#include "next_weights.cuh"

struct tn_tile {
    tn_index batch, row, column;
};

struct tn_ring {
    int stage, phase;
};

TN_DEVICE void tn_advance(tn_ring &ring) {
    if (++ring.stage == TN_STAGES) ring = {0, ring.phase ^ 1};
}

// Where a tile's operands start, in their maps.
struct tn_source {
#if TN_CONV
    tn_corner corner;
#else
    int row, a_offset, b_offset;
#endif
    int column;
};

TN_DEVICE tn_source tn_source_of(const tn_arguments *args, tn_index batch, tn_index row,
                                 tn_index column) {
#if TN_CONV
    return {tn_corner_of(args, row), (int)column};
#else
    return {(int)row, (int)(tn_a_offset(args, batch) / 8), (int)(tn_b_offset(args, batch) / 8),
            (int)column};
#endif
}

template <bool multicast, int rows = TN_TILE_M>
TN_DEVICE void tn_fetch_a(const tn_arguments *args, const tn_source &source, int step,
                          unsigned char *to, tn_mbarrier *full, unsigned short blocks,
                          bool spent = false) {
#if TN_CONV
    tn_reach reach = tn_reach_of((unsigned)step / TN_STEPS_PER_TAP);
#if TN_LEFT_PARTS
    tn_part part = tn_part_at<TN_STEP>(args, (unsigned)step % TN_STEPS_PER_TAP);
    const void *map = TN_MAP_OF(part);
    int channel = part.within;
#else
    const void *map = &args->maps[0];
    int channel = tn_first_channel(source.column) + (unsigned)step % TN_STEPS_PER_TAP * TN_STEP;
#endif
    const tn_corner &at = source.corner;
    channel = tn_mapped(channel);
    if (TN_SLICED)
        tn_load_voxels<multicast>(to, map, full, channel, at.w, at.h, at.d, (int)at.volume, reach.w,
                                  reach.h, reach.d, blocks);
    else
        tn_load_pixels<multicast>(to, map, full, channel, at.w, at.h, (int)at.volume, reach.w,
                                  reach.h, blocks);
#elif TN_LEFT_PARTS
    tn_part part = tn_part_at<TN_STEP>(args, step);
    tn_load_box<multicast>(to, TN_MAP_OF(part), full, tn_mapped(part.within), source.row, 0, blocks,
                           spent && !part.number);
#elif TN_A_M_MAJOR
#pragma unroll
    for (int m = 0; m < rows; m += 64)
        tn_load_box<multicast>(to + m * 128, &args->maps[0], full, source.row + m, step * TN_STEP,
                               source.a_offset, blocks, spent);
#else
    tn_load_box<multicast>(to, &args->maps[0], full, tn_mapped(step * TN_STEP), source.row,
                           source.a_offset, blocks, spent);
#endif
}

struct tn_coordinates {
    int x, y, z;
};

TN_DEVICE tn_coordinates tn_b_box(const tn_arguments *args, const tn_source &source,
                                  unsigned step) {
#if TN_CONV && TN_LEFT_PARTS
    // Where a step runs into the next part's weights, the image has zeros.
    return {tn_part_at<TN_STEP>(args, step % TN_STEPS_PER_TAP).place, source.column,
            (int)(step / TN_STEPS_PER_TAP)};
#elif TN_CONV
    return {(int)(step % TN_STEPS_PER_TAP * TN_STEP), source.column,
            (int)(step / TN_STEPS_PER_TAP)};
#elif TN_B_N_MAJOR
    return {source.column, (int)step * TN_STEP, source.b_offset};
#else
    return {(int)step * TN_STEP, source.column, source.b_offset};
#endif
}

template <bool multicast, int columns>
TN_DEVICE void tn_fetch_b(const tn_arguments *args, const tn_source &source, int step,
                          unsigned char *to, tn_mbarrier *full, unsigned short blocks) {
    tn_coordinates at = tn_b_box(args, source, step);
#pragma unroll
    for (int n = 0; n < columns; n += TN_B_N_MAJOR ? 64 : columns)
        tn_load_box<multicast>(to + n * 128, &args->maps[1], full, tn_mapped(at.x) + n, at.y, at.z,
                               blocks);
}

TN_DEVICE void tn_prefetch_b(const tn_arguments *args, const tn_source &source, int step) {
    tn_coordinates at = tn_b_box(args, source, step);
    tn_prefetch_box(&args->maps[1], tn_mapped(at.x), at.y, at.z);
}

// A warpgroup's sums for 64 rows. With lane l of warp w, sums[4 * j + 2 * h + e] stands at row
// 16 * w + 8 * h + l / 4 and column 8 * j + 2 * (l % 4) + e.
typedef tn_sum tn_sums[TN_TILE_N / 2];

template <int bands> TN_DEVICE void tn_pin_sums(tn_sums (&sums)[bands]) {
#pragma unroll
    for (int i = 0; i < bands * TN_TILE_N / 2; i++)
        tn_pin(sums[i / (TN_TILE_N / 2)][i % (TN_TILE_N / 2)]);
}

#if !TN_STRICT
// Starts one step's products, for `bands` of 64 rows.
template <int bands>
TN_DEVICE void tn_multiply_step(tn_sums (&sums)[bands], const unsigned char *a,
                                const unsigned char *b) {
    unsigned long long a_start = tn_describe(a), b_start = tn_describe(b);
    tn_begin_products();
#pragma unroll
    for (int slice = 0; slice < TN_SLICES; slice++) {
#pragma unroll
        for (int band = 0; band < bands; band++)
            tn_wgmma<TN_TILE_N / 2, TN_BFLOAT, TN_B_N_MAJOR>(
                sums[band],
                a_start + (band * 64 * 128 + slice * (TN_A_M_MAJOR ? 16 * 128 : 32)) / 16,
                b_start + slice * (TN_B_N_MAJOR ? 16 * 128 : 32) / 16);
    }
    tn_commit_products();
}
#endif

// The warp's number, in a form that the compiler knows all lanes to share.
TN_DEVICE int tn_warp_number() {
    return tn_shuffle((int)threadIdx.x / 32, 0);
}

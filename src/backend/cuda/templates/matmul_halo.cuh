// A convolution with few channels, on Hopper. Each multiprocessor keeps one block, which holds all
// the weights of TN_TILE_N filters. A tile of the input is fetched once, with the halo that its
// windows reach, and each tap reads that at an offset of its own.
//
// A tile is TN_DOWN by TN_ACROSS patches of 64 pixels, each TN_PATCH_H high: 8 or 1. It comes in
// parts, through a ring of TN_STAGES. A part is TN_PANEL of the channels, in every TN_STRIDE_W-th
// column of one of the window's slices. The warpgroups take tiles in turn, so that one multiplies
// while the others write their results.
#pragma once

#include "hopper.cuh"
#include "matmul.cuh"
#include "next_weights.cuh"

enum {
    TN_TEAMS = 4,
    TN_TEAM_THREADS = 128 * TN_TEAMS,
    TN_PATCHES = TN_DOWN * TN_ACROSS,
    TN_PATCH_W = 64 / TN_PATCH_H,
    TN_TAPS = TN_TAPS_H * TN_TAPS_W,
    TN_HALO_H = (TN_DOWN * TN_PATCH_H - 1) * TN_STRIDE_H + (TN_TAPS_H - 1) * TN_DILATION_H + 1,
    TN_HALO_W = TN_ACROSS * TN_PATCH_W + (TN_TAPS_W - 1) * TN_DILATION_W / TN_STRIDE_W,
    TN_SLICE_PANELS = (TN_CHANNELS + TN_PANEL - 1) / TN_PANEL,
    TN_PANELS = TN_TAPS_D * TN_SLICE_PANELS,
    TN_PARTS = TN_PANELS * TN_STRIDE_W,
    TN_ROW_BYTES = 2 * TN_PANEL,
    TN_HALO_BYTES = TN_HALO_H * TN_HALO_W * TN_ROW_BYTES,
    TN_STAGE_BYTES = (TN_HALO_BYTES + 1023) / 1024 * 1024,
    TN_TAP_BYTES = TN_TILE_N * TN_ROW_BYTES,
    // From 8 pixels of a patch to the next 8.
    TN_GROUP_BYTES = (TN_PATCH_H == 1 ? 8 : TN_STRIDE_H * TN_HALO_W) * TN_ROW_BYTES,
};

struct tn_barriers {
    tn_mbarrier full[TN_STAGES], empty[TN_STAGES], turn[TN_TEAMS];
};

TN_DEVICE unsigned char *tn_weights() {
    return tn_shared() + TN_STAGES * TN_STAGE_BYTES;
}

TN_DEVICE tn_barriers *tn_block_barriers() {
    return (tn_barriers *)(tn_weights() + TN_PANELS * TN_TAPS * TN_TAP_BYTES);
}

// TN_SPLIT neighbouring blocks take the same tiles, each for its own filters.
TN_DEVICE int tn_first_filter() {
    return blockIdx.x % TN_SPLIT * TN_TILE_N;
}

struct tn_place {
    int image, h, w;
};

// The block's `order`-th tile. Past the last, so is its image.
TN_DEVICE tn_place tn_tile_at(const tn_arguments *args, unsigned order) {
    constexpr int height = TN_DOWN * TN_PATCH_H, width = TN_ACROSS * TN_PATCH_W;
    unsigned tile = blockIdx.x / TN_SPLIT + order * (gridDim.x / TN_SPLIT);
    unsigned down = (unsigned)tn_tiles(TN_OUT_H, height),
             across = (unsigned)tn_tiles(TN_OUT_W, width);
    unsigned lines = (unsigned)TN_IMAGES * down, line = tile / across;
    if (line < lines) line = TN_IN_COURSE(line, lines);
    return {(int)(line / down), (int)(line % down) * height, (int)(tile % across) * width};
}

// The input image that a tap through the slices reads for an output image. In the padding it is -1,
// which the copy engine reads as zeros.
TN_DEVICE int tn_image_under(const tn_arguments *args, int image, int tap) {
    if (!TN_SLICED) return image;
    int slice = image % TN_OUT_D * TN_STRIDE_D + tap * TN_DILATION_D - TN_PAD_D;
    return (unsigned)slice < (unsigned)TN_IN_D ? image / TN_OUT_D * TN_IN_D + slice : -1;
}

TN_DEVICE void tn_produce(const tn_arguments *args) {
    tn_barriers *barriers = tn_block_barriers();
    tn_wait_for_previous();
    for (unsigned order = 0, position = 0;; order++) {
        tn_place tile = tn_tile_at(args, order);
        if (tile.image >= TN_IMAGES) break;
#pragma unroll 1
        for (int part = 0; part < TN_PARTS; part++, position++) {
            unsigned stage = position % TN_STAGES;
            tn_mbarrier_wait(&barriers->empty[stage], position / TN_STAGES % 2 ^ 1);
            tn_mbarrier_expect(&barriers->full[stage], TN_HALO_BYTES);
            int panel = part / TN_STRIDE_W;
#if TN_LEFT_PARTS
            tn_part joined = tn_part_at<TN_PANEL>(args, panel % TN_SLICE_PANELS);
            const void *map = TN_MAP_OF(joined);
            int channel = joined.within;
#else
            const void *map = &args->maps[0];
            int channel = panel % TN_SLICE_PANELS * TN_PANEL;
#endif
            tn_load_area(tn_shared() + stage * TN_STAGE_BYTES, map, &barriers->full[stage],
                         tn_mapped(channel),
                         tile.w * TN_STRIDE_W + part % TN_STRIDE_W - (int)TN_PAD_W,
                         tile.h * TN_STRIDE_H - (int)TN_PAD_H,
                         tn_image_under(args, tile.image, panel / TN_SLICE_PANELS));
        }
    }
    tn_prefetch_next_weights(args);
}

// The copy engine rounds the image.
TN_DEVICE void tn_round_weights() {
    tn_vector<unsigned, 4> *chunks = (tn_vector<unsigned, 4> *)tn_weights();
    tn_barrier_among<TN_TEAM_THREADS>();
    for (int i = threadIdx.x; i < TN_PANELS * TN_TAPS * TN_TAP_BYTES / 16; i += TN_TEAM_THREADS) {
        tn_vector<unsigned, 4> chunk = chunks[i];
        tn_round_to_heads(chunk.at);
        chunks[i] = chunk;
    }
}

// The filters are reordered so that a thread's sums are for runs of TN_RUN neighbours.
TN_DEVICE void tn_copy_weights(const tn_arguments *args) {
    constexpr int chunks = TN_PANEL / 8, each_tap = TN_PANELS * chunks;
    constexpr int each_slice = TN_SLICE_PANELS * chunks;
    for (int i = threadIdx.x; i < TN_TILE_N * TN_TAPS * each_tap; i += TN_TEAM_THREADS) {
        int chunk = i % each_tap, tap = i / each_tap % TN_TAPS, own = i / each_tap / TN_TAPS;
        int within = own % (4 * TN_RUN), filter = tn_first_filter() + own;
        int row = own - within + within % TN_RUN / 2 * 8 + within / TN_RUN * 2 + within % 2;
        int slice = chunk / each_slice, channel = chunk % each_slice * 8;
        bool valid = filter < TN_N && channel < TN_CHANNELS;
        int offset =
            valid ? ((filter * TN_TAPS + tap) * TN_TAPS_D + slice) * TN_CHANNELS + channel : 0;
        tn_copy_async(tn_weights() + (chunk / chunks * TN_TAPS + tap) * TN_TAP_BYTES +
                          tn_swizzled<chunks>(row, chunk % chunks),
                      (const unsigned short *)TN_B + offset, valid);
    }
    tn_commit_copies();
    tn_wait_for_copies<0>();
    if (TN_FLOATS) tn_round_weights();
    tn_fence_for_copy_engine();
    tn_barrier_among<TN_TEAM_THREADS>();
}

typedef tn_sum tn_sums[TN_PATCHES][TN_TILE_N / 2];

// Where the `i`-th of a thread's results for a pixel is among its sums, for the upper pixel of two.
TN_DEVICE int tn_sum_at(int i) {
    return i / 2 * 4 + i % 2;
}

TN_DEVICE tn_index tn_column_at(int i) {
    return tn_first_filter() + i * 4 + threadIdx.x % 4 * TN_RUN;
}

TN_DEVICE void tn_pin_sums(tn_sums &sums) {
#pragma unroll
    for (int i = 0; i < TN_PATCHES * TN_TILE_N / 2; i++)
        tn_pin(sums[i / (TN_TILE_N / 2)][i % (TN_TILE_N / 2)]);
}

TN_DEVICE void tn_start_with_bias(const tn_arguments *args, tn_sums &sums) {
#pragma unroll
    for (int first = 0; first < TN_TILE_N / 4; first += TN_RUN) {
        tn_sum bias[TN_RUN];
        tn_read_bias<TN_RUN>(args, tn_column_at(first), bias);
#pragma unroll
        for (int i = 0; i < 2 * TN_PATCHES * TN_RUN; i++)
            sums[i / TN_RUN / 2][tn_sum_at(first + i % TN_RUN) + i / TN_RUN % 2 * 2] =
                bias[i % TN_RUN];
    }
    tn_pin_sums(sums);
}

TN_DEVICE void tn_multiply_part(tn_sums &sums, int part, unsigned stage) {
    int panel = part / TN_STRIDE_W;
    unsigned long long a =
        tn_describe_rows<TN_ROW_BYTES>(tn_shared() + stage * TN_STAGE_BYTES, TN_GROUP_BYTES);
    unsigned long long b = tn_describe_rows<TN_ROW_BYTES>(tn_weights(), 8 * TN_ROW_BYTES);
    tn_begin_products();
#pragma unroll
    for (int tap = 0; tap < TN_TAPS; tap++) {
        int reach = tap % TN_TAPS_W * TN_DILATION_W;
        if (reach % TN_STRIDE_W != part % TN_STRIDE_W) continue;
#pragma unroll
        for (int i = 0; i < TN_PANEL / 16 * TN_PATCHES; i++) {
            int slice = i / TN_PATCHES, patch = i % TN_PATCHES;
            int h = patch / TN_ACROSS * TN_PATCH_H * TN_STRIDE_H + tap / TN_TAPS_W * TN_DILATION_H;
            int w = patch % TN_ACROSS * TN_PATCH_W + reach / TN_STRIDE_W;
            if (panel % TN_SLICE_PANELS * TN_PANEL + slice * 16 < TN_CHANNELS)
                tn_wgmma<TN_TILE_N / 2, TN_BFLOAT, false>(
                    sums[patch], a + ((h * TN_HALO_W + w) * TN_ROW_BYTES + slice * 32) / 16,
                    b + ((panel * TN_TAPS + tap) * TN_TAP_BYTES + slice * 32) / 16);
        }
    }
    tn_commit_products();
}

// All of the epilogue's loads come before the first store, so that they are under way together.
TN_DEVICE void tn_write_tile(const tn_arguments *args, tn_place tile, const tn_sums &sums) {
    constexpr int pixels = 2 * TN_PATCHES, each = TN_TILE_N / 4;
    const tn_residual no_residual[TN_RUN] = {};
    float values[pixels][each];
    tn_index rows[pixels];
#pragma unroll
    for (int p = 0; p < pixels; p++) {
        int within = threadIdx.x % 128 / 32 * 16 + p % 2 * 8 + threadIdx.x % 32 / 4;
        int h = tile.h + p / 2 / TN_ACROSS * TN_PATCH_H + within / TN_PATCH_W;
        int w = tile.w + p / 2 % TN_ACROSS * TN_PATCH_W + within % TN_PATCH_W;
        rows[p] = h < TN_OUT_H && w < TN_OUT_W ? (tile.image * TN_OUT_H + h) * TN_OUT_W + w : -1;
#pragma unroll
        for (int i = 0; i < each; i++)
            values[p][i] = tn_as_value(sums[p / 2][tn_sum_at(i) + p % 2 * 2]);
#pragma unroll
        for (int i = 0; i < each; i += TN_RUN)
            tn_finish<TN_RUN>(args, 0, rows[p] < 0 ? 0 : rows[p], tn_column_at(i), values[p] + i,
                              no_residual);
    }
#pragma unroll
    for (int i = 0; i < pixels * each; i += TN_RUN)
        if (rows[i / each] >= 0)
            tn_write_output<TN_RUN>(args, 0, rows[i / each], tn_column_at(i % each),
                                    values[i / each] + i % each);
}

TN_DEVICE void tn_consume(const tn_arguments *args, int team) {
    tn_barriers *barriers = tn_block_barriers();
    bool leads = threadIdx.x % 32 == 0;
    tn_warm(args);
    if (!TN_B_FIXED) tn_wait_for_previous();
    tn_copy_weights(args);
    tn_wait_for_previous();
    for (unsigned order = team;; order += TN_TEAMS) {
        tn_place tile = tn_tile_at(args, order);
        if (tile.image >= TN_IMAGES) return;
        tn_sums sums;
        tn_start_with_bias(args, sums);
        tn_mbarrier_wait(&barriers->turn[team], order / TN_TEAMS % 2 ^ (team == 0));
        unsigned position = order % (2 * TN_STAGES) * TN_PARTS;
#pragma unroll
        for (int part = 0; part < TN_PARTS; part++, position++) {
            tn_mbarrier_wait(&barriers->full[position % TN_STAGES], position / TN_STAGES % 2);
            if (part == TN_PARTS - 1 && leads)
                tn_mbarrier_arrive(&barriers->turn[(team + 1) % TN_TEAMS]);
            tn_multiply_part(sums, part, position % TN_STAGES);
            if (part == 0) continue;
            tn_wait_for_products<1>();
            if (leads) tn_mbarrier_arrive(&barriers->empty[(position - 1) % TN_STAGES]);
        }
        tn_wait_for_products<0>();
        tn_pin_sums(sums);
        if (leads) tn_mbarrier_arrive(&barriers->empty[(position - 1) % TN_STAGES]);
        tn_write_tile(args, tile, sums);
    }
}

TN_KERNEL(TN_TEAM_THREADS + 128, 1) {
    tn_release_next();
    int warp = tn_shuffle((int)threadIdx.x / 32, 0);
    if (threadIdx.x == 0) {
        tn_barriers *barriers = tn_block_barriers();
        for (int i = 0; i < TN_STAGES; i++) {
            tn_mbarrier_init(&barriers->full[i], 1);
            tn_mbarrier_init(&barriers->empty[i], 4);
        }
        for (int i = 0; i < TN_TEAMS; i++) tn_mbarrier_init(&barriers->turn[i], 4);
        tn_publish_mbarriers();
    }
    if (warp == 1 && tn_elect()) tn_prefetch_map(&args->maps[0]);
    tn_barrier();

    // The block starts with 96 registers a thread, and cannot gain any in all.
    if (warp >= 4 * TN_TEAMS) {
        tn_lower_registers<32>();
        if (warp == 4 * TN_TEAMS && tn_elect()) tn_produce(args);
    } else {
        tn_raise_registers<112>();
        tn_consume(args, warp / 4);
    }
}

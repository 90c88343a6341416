// A convolution with one filter for each channel. A thread holds the filters of TN_LANES channels
// in registers and makes a tile of their pixels, so it loads and widens each input element once for
// all the windows that cover it. Neighbouring threads take neighbouring channels.
//
// It holds one slice of a volume's window at a time, and of a large window only one row: a pass.

constexpr int tn_channel_bytes = TN_LANES * sizeof(tn_stored);

// In whole registers, or the compiler would take them apart and put them together again.
typedef tn_vector<unsigned, (tn_channel_bytes + 3) / 4> tn_channels;

TN_DEVICE tn_channels tn_load_channels(const tn_stored *from) {
    if (tn_channel_bytes == 1) return {{*(const unsigned char *)from}};
    if (tn_channel_bytes == 2) return {{*(const unsigned short *)from}};
    return *(const tn_channels *)from;
}

constexpr int tn_rows_read = (TN_TILE_H - 1) * TN_STRIDE_H + (TN_PASS_ROWS - 1) * TN_DILATION_H + 1;
constexpr int tn_columns_read = (TN_TILE_W - 1) * TN_STRIDE_W + (TN_TAPS_W - 1) * TN_DILATION_W + 1;

// Which tap of the tile's `pixel`-th window lies on the `place`-th element read; -1 if none does.
TN_DEVICE int tn_tap_at(int place, int pixel, int stride, int dilation, int taps) {
    const int distance = place - pixel * stride;
    return distance >= 0 && distance % dilation == 0 && distance / dilation < taps
               ? distance / dilation
               : -1;
}

#if TN_CODES
// A byte's bits, read as a float, are the byte times 2^-149. So codes need no conversion, if the
// weights are made large and the sums are scaled up at the end. All of that is exact.
constexpr float tn_sum_gain = 0x1p46f;
// Signed codes are read this much too high.
constexpr float tn_input_excess = (tn_stored)-1 < 0 ? 0x1p-142f : 0;

TN_DEVICE float tn_input_at(const tn_channels &stored, int lane) {
    const unsigned bits = stored.at[lane / 4] ^ (tn_input_excess > 0 ? 0x80808080 : 0);
    return tn_float32_to_float(tn_pick_bytes(bits, 0, 0x4440 + lane % 4));
}

TN_DEVICE float tn_weight_at(const tn_channels &stored, int lane) {
    const unsigned bits = stored.at[lane / 4] ^ 0x80808080;
    const float raised = tn_float32_to_float(tn_pick_bytes(bits, 0x4b400000, 0x7650 + lane % 4));
    return fmaf(raised, 0x1p103f, -(0x1.8p23f + 128) * 0x1p103f);
}
#else
constexpr float tn_sum_gain = 1, tn_input_excess = 0;

TN_DEVICE float tn_input_at(const tn_channels &stored, int lane) {
    if (sizeof(tn_stored) == 4) return tn_float32_to_float(stored.at[lane]);
    return tn_widen((tn_stored)(stored.at[lane / 2] >> lane % 2 * 16));
}

#define tn_weight_at tn_input_at
#endif

typedef tn_channels tn_filters[TN_PASS_ROWS * TN_TAPS_W];
typedef float tn_tile[TN_TILE_H][TN_TILE_W][TN_LANES];

constexpr int tn_passes = TN_TAPS_H / TN_PASS_ROWS * TN_TAPS_D;

TN_DEVICE void tn_load_filters(const tn_arguments *args, int pass, tn_index channel,
                               tn_filters &filters) {
    const int first = pass / TN_TAPS_D * TN_PASS_ROWS * TN_TAPS_W * TN_TAPS_D + pass % TN_TAPS_D;
    const tn_stored *const weights = (const tn_stored *)TN_WEIGHTS + first * TN_CHANNELS + channel;
#pragma unroll
    for (int tap = 0; tap < TN_PASS_ROWS * TN_TAPS_W; tap++)
        filters[tap] = tn_load_channels(weights + tap * TN_TAPS_D * TN_CHANNELS);
}

TN_DEVICE void tn_add_pass(const tn_arguments *args, tn_count image, tn_index first_row,
                           tn_index first_column, tn_index channel, const tn_filters &filters,
                           tn_tile &sums) {
    const long long corner =
        ((long long)(image * TN_IN_H) + first_row) * (long long)TN_IN_W + first_column;
    const tn_stored *const input = TN_INPUT + channel + corner * TN_PIXEL;
#pragma unroll
    for (int lane = 0; lane < TN_LANES && tn_input_excess > 0; lane++) {
        float start = 0;
#pragma unroll
        for (int tap = 0; tap < TN_PASS_ROWS * TN_TAPS_W; tap++)
            start -= tn_input_excess * tn_weight_at(filters[tap], lane);
#pragma unroll
        for (int pixel = 0; pixel < TN_TILE_H * TN_TILE_W; pixel++) {
            float &sum = sums[pixel / TN_TILE_W][pixel % TN_TILE_W][lane];
            sum = tn_passes > 1 ? sum + start : start;
        }
    }
#pragma unroll
    for (int i = 0; i < tn_rows_read; i++) {
        const tn_stored *const line = input + (long long)i * (long long)TN_IN_W * TN_PIXEL;
#pragma unroll
        for (int j = 0; j < tn_columns_read; j++) {
            tn_channels stored = {};
            if ((tn_count)(first_row + i) < TN_IN_H && (tn_count)(first_column + j) < TN_IN_W)
                stored = tn_load_channels(line + (long long)j * TN_PIXEL);
#pragma unroll
            for (int pixel = 0; pixel < TN_TILE_H * TN_TILE_W; pixel++) {
                const int h = pixel / TN_TILE_W, w = pixel % TN_TILE_W;
                const int r = tn_tap_at(i, h, TN_STRIDE_H, TN_DILATION_H, TN_PASS_ROWS);
                const int s = tn_tap_at(j, w, TN_STRIDE_W, TN_DILATION_W, TN_TAPS_W);
                if (r < 0 || s < 0) continue;
#pragma unroll
                for (int lane = 0; lane < TN_LANES; lane++)
                    sums[h][w][lane] +=
                        tn_input_at(stored, lane) * tn_weight_at(filters[r * TN_TAPS_W + s], lane);
            }
        }
    }
}

TN_KERNEL(TN_THREADS, TN_RESIDENT_BLOCKS) {
    tn_release_next();
    const tn_count item = (tn_count)TN_IN_COURSE(blockIdx.x, gridDim.x) * TN_THREADS + threadIdx.x;
    const tn_count across = (TN_OUT_W + TN_TILE_W - 1) / TN_TILE_W;
    const tn_count down = (TN_OUT_H + TN_TILE_H - 1) / TN_TILE_H;
    const tn_count tile = item / (TN_CHANNELS / TN_LANES), image = tile / across / down;
    const tn_index channel = item % (TN_CHANNELS / TN_LANES) * TN_LANES;
    const tn_index left = tile % across * TN_TILE_W, top = tile / across % down * TN_TILE_H;

    if (!TN_WEIGHTS_FIXED) tn_wait_for_previous();
    tn_filters filters;
    tn_load_filters(args, 0, channel, filters);
    tn_wait_for_previous();
    if (image >= TN_IMAGES) return;

    const tn_index first_slice = image % TN_OUT_D * TN_STRIDE_D - (tn_index)TN_PAD_D;
    const tn_index first_row = top * TN_STRIDE_H - (tn_index)TN_PAD_H;
    const tn_index first_column = left * TN_STRIDE_W - (tn_index)TN_PAD_W;
    tn_tile sums = {};
#pragma unroll 1
    for (int pass = 0; pass < tn_passes; pass++) {
        if (pass > 0) tn_load_filters(args, pass, channel, filters);
        const tn_count slice = first_slice + pass % TN_TAPS_D * TN_DILATION_D;
        if (slice < TN_IN_D)
            tn_add_pass(args, image / TN_OUT_D * TN_IN_D + slice,
                        first_row + pass / TN_TAPS_D * TN_DILATION_H, first_column, channel,
                        filters, sums);
    }

#pragma unroll
    for (int pixel = 0; pixel < TN_TILE_H * TN_TILE_W; pixel++) {
        const int h = pixel / TN_TILE_W, w = pixel % TN_TILE_W;
#pragma unroll
        for (int lane = 0; lane < TN_LANES; lane++) sums[h][w][lane] *= tn_sum_gain;
        if ((TN_OUT_H % TN_TILE_H == 0 || (tn_count)(top + h) < TN_OUT_H) &&
            (TN_OUT_W % TN_TILE_W == 0 || (tn_count)(left + w) < TN_OUT_W))
            tn_finish(args, (image * TN_OUT_H + top + h) * TN_OUT_W + left + w, channel,
                      sums[h][w]);
    }
}

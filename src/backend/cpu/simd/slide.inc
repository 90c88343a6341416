// The loops of a depthwise convolution, as a part of floats.inc.

INLINE vector load_channels(const char *pixel, int64_t channel, bool codes) {
#ifdef LOAD_CODES
    if (codes) return __builtin_convertvector((lane_mask)LOAD_CODES(pixel + channel), vector);
#endif
    (void)codes;
    return load((const tn_loose_float *)pixel + channel);
}

// With `taps` and `stride` known, each input is loaded once for all the pixels that it is under.
INLINE void add_window_row(vector *sums, const char *const *columns, int64_t channel,
                           const tn_loose_float *weights, int taps, int stride, bool codes) {
    UNROLLED for (int phase = 0; phase < stride; phase++) {
        vector held[7];
        UNROLLED for (int64_t tap = phase; tap < taps; tap += stride) held[tap] = load(weights + tap * PANEL);
        UNROLLED for (int i = phase; i < (TN_SLIDE_PIXELS - 1) * stride + taps; i += stride) {
            vector x = load_channels(columns[i], channel, codes);
            KEEP_IN_REGISTER(x);
            UNROLLED for (int tap = phase; tap < taps; tap += stride) {
                int pixel = (i - tap) / stride;
                if (i >= tap && pixel < TN_SLIDE_PIXELS) sums[pixel] = MULTIPLY_ADD(x, held[tap], sums[pixel]);
            }
        }
    }
}

// `taps` is 0 for any window.
INLINE void slide_window(const tn_window_run *given, int taps, int stride, bool codes) {
    const tn_window_run run = *given;
    const bool is_dense = run.stride == 1 && run.dilation == 1;
    for (int64_t pixel = 0; pixel < run.pixels; pixel += TN_SLIDE_PIXELS) {
        for (int64_t channel = 0; channel < run.channels; channel += LANES) {
            const char *const *columns = run.columns + pixel * run.stride;
            const tn_loose_float *weights =
                run.weights + (channel & -PANEL) * run.rows * run.taps + (channel & (PANEL - 1));
            vector sums[TN_SLIDE_PIXELS];
            UNROLLED for (int i = 0; i < TN_SLIDE_PIXELS; i++) sums[i] = load(run.bias + channel);
            for (int64_t row = 0; row < run.rows; row++, columns += run.span, weights += run.taps * PANEL) {
                if (taps) add_window_row(sums, columns, channel, weights, taps, stride, codes);
                int64_t tap = 0;
                for (; !taps && is_dense && tap + 7 <= run.taps; tap += 7)
                    add_window_row(sums, columns + tap, channel, weights + tap * PANEL, 7, 1, codes);
                for (; !taps && tap < run.taps; tap++) {
                    UNROLLED for (int i = 0; i < TN_SLIDE_PIXELS; i++) {
                        vector x = load_channels(columns[i * run.stride + tap * run.dilation], channel, codes);
                        sums[i] = MULTIPLY_ADD(x, load(weights + tap * PANEL), sums[i]);
                    }
                }
            }
            UNROLLED for (int i = 0; i < TN_SLIDE_PIXELS; i++) {
                store(run.sums + (pixel + i) * run.sums_stride + channel, sums[i]);
            }
        }
    }
}

INLINE void slide_any_window(const tn_window_run *run, bool codes) {
    switch (run->dilation == 1 && run->stride <= 2 ? 10 * run->taps + run->stride : 0) {
    case 31: slide_window(run, 3, 1, codes); break;
    case 32: slide_window(run, 3, 2, codes); break;
    case 51: slide_window(run, 5, 1, codes); break;
    case 52: slide_window(run, 5, 2, codes); break;
    case 71: slide_window(run, 7, 1, codes); break;
    default: slide_window(run, 0, 0, codes);
    }
}

static TARGET void slide(const tn_window_run *run) {
#ifdef LOAD_CODES
    if (run->has_codes) {
        slide_any_window(run, true);
        return;
    }
#endif
    slide_any_window(run, false);
}

// A segment of a row is one tap of the window. With few channels it is a line of the window, or as
// much of one as fits, which is read in place where its taps lie side by side, and is otherwise
// gathered.
#include "backend/cpu/patches.h"

enum { FEW_CHANNELS = 16 }; // below this, a tap is too short a run to read in place

// The outputs along an axis that have all of some taps inside the input.
static tn_range outputs_inside(const tn_conv_axis *axis, tn_range taps) {
    int64_t before = axis->padding - taps.first * axis->dilation;
    int64_t room = axis->input + axis->padding - (taps.end - 1) * axis->dilation;
    int64_t end = room > 0 ? tn_least(tn_pieces(room, axis->stride), axis->output) : 0;
    return (tn_range){before > 0 ? tn_least(tn_pieces(before, axis->stride), end) : 0, end};
}

typedef struct segment {
    int64_t tap_y;
    tn_range taps;
    int64_t channel, channels; // of each tap
} segment;

static const float *gather(const tn_cpu_conv *conv, const segment *s, const tn_loose_float *line,
                           int64_t output, float **spare) {
    const tn_conv_axis *width = &conv->width;
    float *start = *spare, *to = start;
    for (int64_t tap = s->taps.first; tap < s->taps.end; tap++) {
        int64_t x = output * width->stride + tap * width->dilation - width->padding;
        const tn_loose_float *from =
            x >= 0 && x < width->input ? line + x * conv->channels : tn_zeros;
        for (int64_t c = 0; c < s->channels; c++) *to++ = from[c];
    }
    *spare = to;
    return start;
}

// Works along one line of the output at a time.
static void find_segment(const tn_patches *p, const segment *s, const tn_loose_float **table,
                         float **spare) {
    const tn_cpu_conv *conv = p->conv;
    const tn_conv_axis *height = &conv->height, *width = &conv->width;
    bool one_tap = s->taps.end - s->taps.first == 1;
    tn_range in_place = {0, 0};
    if (one_tap || (width->dilation == 1 && conv->groups == 1))
        in_place = outputs_inside(width, s->taps);
    int64_t step = width->stride * conv->channels;
    int64_t shift = (s->taps.first * width->dilation - width->padding) * conv->channels;
    int64_t line = p->first_row / width->output, x = p->first_row % width->output;
    int64_t image = line / height->output, y = line % height->output;
    for (int64_t left = p->rows; left; x = 0) {
        int64_t end = tn_least(width->output, x + left);
        int64_t from_y = y * height->stride + s->tap_y * height->dilation - height->padding;
        left -= end - x;
        if (from_y < 0 || from_y >= height->input || !width->input) {
            for (; x < end; x++) *table++ = tn_zeros;
        } else {
            const tn_loose_float *from =
                (const tn_loose_float *)conv->x +
                (image * height->input + from_y) * width->input * conv->channels + s->channel;
            for (; x < end; x++)
                *table++ = x >= in_place.first && x < in_place.end ? from + (x * step + shift)
                           : one_tap                               ? tn_zeros
                                     : gather(conv, s, from, x, spare);
        }
        if (++y == height->output) y = 0, image++;
    }
}

void tn_find_patches(const tn_patches *patches, int64_t first, tn_tile *tile) {
    const tn_cpu_conv *conv = patches->conv;
    int64_t channels = conv->channels / conv->groups, across = conv->width.window;
    int64_t tap = first / channels, taps = conv->height.window * across, taps_each = 1;
    segment s = {.channel = patches->group * channels + first % channels, .channels = channels};
    if (channels < FEW_CHANNELS) {
        int64_t most = tn_least(TN_SLICE_DEPTH / (across * channels), TN_SLICE_SEGMENTS);
        taps_each = tn_least(TN_SLICE_DEPTH / channels, across - tap % across);
        tile->segments = most ? tn_least(most, (taps - tap) / across) : 1;
    } else {
        int64_t most = tn_least(TN_SLICE_DEPTH / channels, TN_SLICE_SEGMENTS);
        tile->segments = most ? tn_least(tn_even_piece(taps, most, 1), taps - tap) : 1;
        s.channels =
            tn_least(tn_even_piece(channels, TN_SLICE_DEPTH, 16), channels - first % channels);
    }
    tile->depth = taps_each * s.channels;
    float *spare = patches->spare;
    for (int64_t i = 0; i < tile->segments; i++, tap += taps_each) {
        s.tap_y = tap / across;
        s.taps = (tn_range){tap % across, tap % across + taps_each};
        find_segment(patches, &s, patches->table + i * tile->a_stride, &spare);
    }
}

void tn_find_taps(const tn_patches *patches, tn_tile *tile) {
    const tn_cpu_conv *conv = patches->conv;
    int64_t channels = conv->channels / conv->groups, across = conv->width.window;
    tile->segments = conv->height.window * across;
    tile->depth = channels;
    float *spare = patches->spare;
    for (int64_t tap = 0; tap < tile->segments; tap++) {
        segment s = {
            tap / across, {tap % across, tap % across + 1}, patches->group * channels, channels};
        find_segment(patches, &s, patches->table + tap * tile->a_stride, &spare);
    }
}

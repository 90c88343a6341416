// A unit of work is a piece of one line of the output, whose sums stay in the first-level cache
// until the epilogue has read them. The kernel finds the input through a table of pointers, in
// which the padding points at zeros, so that the image's edges need no code of their own.
#include "backend/cpu/depthwise.h"

#include <string.h>

enum { BLOCK_CHANNELS = 256, BLOCK_SUMS = 4096, TABLE = 8192 };

typedef struct scratch {
    float sums[BLOCK_SUMS];
    float bias[BLOCK_CHANNELS];
    char end[(BLOCK_CHANNELS + TN_MAX_PANEL) * 4]; // of the input, with room to read past it
    const char *table[TABLE];
} scratch;

typedef struct job {
    const tn_workers *workers;
    const tn_cpu_conv *conv;
    int64_t block_channels, block_pixels, pieces, units, tasks;
} job;

// The input columns under some pixels.
static int64_t span(const tn_conv_axis *width, int64_t pixels) {
    return (pixels - 1) * width->stride + (width->window - 1) * width->dilation + 1;
}

bool tn_suits_depthwise(const tn_cpu_conv *conv) {
    const tn_conv_axis *width = &conv->width;
    return width->stride < TABLE && width->dilation < TABLE && width->window < TABLE &&
           conv->height.window <= TABLE / span(width, TN_SLIDE_PIXELS);
}

static int64_t element_size(const tn_cpu_conv *conv) {
    return conv->codes ? 1 : sizeof(float);
}

// `safe` is the last byte of the input from which the block's whole vectors can be read.
static void find_columns(const tn_cpu_conv *conv, int64_t line, int64_t pixel, int64_t channel,
                         int64_t safe, int64_t columns, scratch *memory) {
    const tn_conv_axis *height = &conv->height, *width = &conv->width;
    int64_t y = line % height->output * height->stride - height->padding;
    int64_t image = line / height->output, left = pixel * width->stride - width->padding;
    int64_t first = tn_least(left < 0 ? -left : 0, columns),
            end = tn_least(width->input - left, columns);
    const char **table = memory->table, *x = conv->x, *zeros = (const char *)tn_zeros;
    int64_t step = conv->channels * element_size(conv);
    for (int64_t row = 0; row < height->window; row++, y += height->dilation, table += columns) {
        int64_t i = 0;
        if (y >= 0 && y < height->input) {
            int64_t at = ((image * height->input + y) * width->input + left + first) * step +
                         channel * element_size(conv);
            for (; i < first; i++) table[i] = zeros;
            for (; i < end && at <= safe; i++, at += step) table[i] = x + at;
            for (; i < end; i++, at += step) table[i] = memory->end + (at - safe);
        }
        for (; i < columns; i++) table[i] = zeros;
    }
}

static void run_channels(const job *j, tn_range units, int64_t channel, scratch *memory) {
    const tn_cpu_conv *conv = j->conv;
    const tn_conv_axis *height = &conv->height, *width = &conv->width;
    const tn_isa *isa = j->workers->isa;
    int64_t channels = tn_least(j->block_channels, conv->channels - channel);
    int64_t size =
        conv->images * height->input * width->input * conv->channels * element_size(conv);
    int64_t safe = size - tn_vectors(isa, channels) * isa->lanes * element_size(conv),
            from = safe < 0 ? 0 : safe;
    memset(memory->end, 0, sizeof memory->end);
    if (size)
        memcpy(memory->end + (from - safe), (const char *)conv->x + from, (size_t)(size - from));
    tn_copy_bias(memory->bias, &conv->output, channel, channels);
    tn_window_run run = {.columns = memory->table,
                         .weights = (const tn_loose_float *)conv->weights +
                                    channel * height->window * width->window,
                         .rows = height->window,
                         .taps = width->window,
                         .stride = width->stride,
                         .dilation = width->dilation,
                         .channels = channels,
                         .has_codes = conv->codes,
                         .bias = memory->bias,
                         .sums = memory->sums,
                         .sums_stride = j->block_channels};
    for (int64_t unit = units.first; unit < units.end; unit++) {
        int64_t line = unit / j->pieces, pixel = unit % j->pieces * j->block_pixels;
        run.pixels = tn_least(j->block_pixels, width->output - pixel);
        run.span = span(width, tn_whole_pieces(run.pixels, TN_SLIDE_PIXELS));
        find_columns(conv, line, pixel, channel, safe, run.span, memory);
        isa->slide(&run);
        tn_finish_block(conv, line * width->output + pixel, run.pixels, channel, channels,
                        memory->sums, j->block_channels);
    }
}

static void run_task(void *argument, int64_t task, int worker) {
    const job *j = argument;
    tn_range units = tn_task_units(j->workers, j->units, j->tasks, task);
    for (int64_t channel = 0; channel < j->conv->channels; channel += j->block_channels)
        run_channels(j, units, channel, tn_scratch_of(j->workers, worker));
}

void tn_run_depthwise(const tn_workers *workers, const tn_cpu_conv *conv) {
    const tn_conv_axis *width = &conv->width;
    const tn_isa *isa = workers->isa;
    int64_t lines = conv->images * conv->height.output;
    if (!lines || !width->output) return;
    job j = {.workers = workers, .conv = conv};
    j.block_channels = tn_even_piece(conv->channels, BLOCK_CHANNELS,
                                     conv->channels > BLOCK_CHANNELS ? isa->panel : isa->lanes);
    int64_t most = tn_least(BLOCK_SUMS / j.block_channels,
                            (TABLE / conv->height.window - span(width, 1)) / width->stride + 1);
    j.block_pixels =
        tn_even_piece(width->output, most / TN_SLIDE_PIXELS * TN_SLIDE_PIXELS, TN_SLIDE_PIXELS);
    j.pieces = tn_pieces(width->output, j.block_pixels);
    j.units = lines * j.pieces;
    // A tap takes about as long as two of a matmul's multiply-adds, and moving an element as 16.
    double elements = (double)lines * (double)(width->output * conv->channels);
    double each = 16 + 2 * (double)(conv->height.window * width->window);
    j.tasks = tn_task_count(workers, j.units, elements * each);
    tn_parallel(workers->pool, j.tasks, run_task, &j);
}

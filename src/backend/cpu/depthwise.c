// A unit of work is a piece of one line of the output, by a block of channels. Its sums stay in the
// first-level cache until the epilogue has read them. Pixels whose windows are wholly inside the
// image go several at a time; each of the others takes the taps that it has.
#include "backend/cpu/depthwise.h"

#include "backend/cpu/patches.h"

enum { BLOCK_CHANNELS = 256, BLOCK_SUMS = 4096 };

typedef struct scratch {
    float sums[BLOCK_SUMS];
    float bias[BLOCK_CHANNELS];
} scratch;

typedef struct job {
    const tn_workers *workers;
    const tn_cpu_conv *conv;
    tn_range inside; // the pixels of a line that have every tap
    int64_t block_channels, block_pixels, lines, units, tasks;
} job;

typedef struct unit {
    int64_t image, top; // the input line under the window's first row
    tn_range tap_rows, pixels, channels;
} unit;

// The taps that are inside the input, for a window that starts at `start`.
static tn_range taps_inside(const tn_conv_axis *axis, int64_t start) {
    tn_range taps = {0, axis->window};
    while (taps.first < taps.end && start + taps.first * axis->dilation < 0) taps.first++;
    while (taps.first < taps.end && start + (taps.end - 1) * axis->dilation >= axis->input)
        taps.end--;
    return taps;
}

static void slide_plainly(const tn_window_run *run, int64_t panel, int64_t channels) {
    for (int64_t channel = 0; channel < channels; channel++) {
        float sum = run->bias[channel];
        for (int64_t row = 0; row < run->tap_rows; row++)
            for (int64_t tap = 0; tap < run->tap_columns; tap++)
                sum += run->x[row * run->row_step + tap * run->column_step + channel] *
                       run->weights[row * run->weights_row_step + tap * panel + channel];
        run->sums[channel] = sum;
    }
}

// Sums up to `count` pixels from `first`, which have the same taps. Returns how many it did.
static int64_t sum_pixels(const job *j, const unit *u, int64_t first, int64_t count,
                          scratch *memory) {
    const tn_cpu_conv *conv = j->conv;
    const tn_conv_axis *height = &conv->height, *width = &conv->width;
    const tn_isa *isa = j->workers->isa;
    int64_t left = first * width->stride - width->padding, line = width->input * conv->channels;
    tn_range taps = taps_inside(width, left);
    tn_window_run run = {.tap_rows =
                             taps.first < taps.end ? u->tap_rows.end - u->tap_rows.first : 0,
                         .tap_columns = taps.end - taps.first,
                         .pixel_step = width->stride * conv->channels,
                         .row_step = height->dilation * line,
                         .column_step = width->dilation * conv->channels,
                         .weights_row_step = width->window * isa->panel,
                         .pixels = count,
                         .sums_stride = j->block_channels};
    int64_t corner = 0, tap = 0;
    bool overruns = false;
    if (run.tap_rows) {
        corner = (u->image * height->input + u->top) * line + u->tap_rows.first * run.row_step +
                 left * conv->channels + taps.first * run.column_step;
        tap = u->tap_rows.first * width->window + taps.first;
        // Whole vectors reach past a pixel's channels, which only matters at the input's very end.
        int64_t room = conv->images * height->input * line - corner -
                       (run.tap_rows - 1) * run.row_step - (run.tap_columns - 1) * run.column_step -
                       ((u->channels.end + isa->lanes - 1) & -(int64_t)isa->lanes);
        overruns = room < 0;
        if (room < (count - 1) * run.pixel_step)
            run.pixels = overruns ? 1 : room / run.pixel_step + 1;
    }
    for (int64_t channel = u->channels.first; channel < u->channels.end; channel += isa->panel) {
        int64_t channels = tn_least(isa->panel, u->channels.end - channel);
        run.x = (const tn_loose_float *)conv->x + (run.tap_rows ? corner + channel : 0);
        run.weights = (const tn_loose_float *)conv->weights +
                      channel * height->window * width->window + tap * isa->panel;
        run.bias = memory->bias + (channel - u->channels.first);
        run.sums = memory->sums + (first - u->pixels.first) * run.sums_stride + channel -
                   u->channels.first;
        if (overruns)
            slide_plainly(&run, isa->panel, channels);
        else
            isa->slide[tn_vectors(isa, channels) - 1](&run);
    }
    return run.pixels;
}

static void run_piece(const job *j, const unit *u, int64_t line, scratch *memory) {
    const tn_cpu_conv *conv = j->conv;
    for (int64_t pixel = u->pixels.first; pixel < u->pixels.end;) {
        bool inside = pixel >= j->inside.first && pixel < j->inside.end;
        pixel += sum_pixels(j, u, pixel,
                            inside ? tn_least(j->inside.end, u->pixels.end) - pixel : 1, memory);
    }
    tn_finish_block(conv, line * conv->width.output + u->pixels.first,
                    u->pixels.end - u->pixels.first, u->channels.first,
                    u->channels.end - u->channels.first, memory->sums, j->block_channels);
}

static void run_task(void *argument, int64_t task, int worker) {
    const job *j = argument;
    const tn_cpu_conv *conv = j->conv;
    scratch *memory = tn_scratch_of(j->workers, worker);
    tn_range units = tn_task_units(j->workers, j->units, j->tasks, task);
    int64_t pieces = j->units / j->lines;
    unit u;
    for (int64_t channel = 0; channel < conv->channels; channel += j->block_channels) {
        u.channels = (tn_range){channel, tn_least(channel + j->block_channels, conv->channels)};
        tn_copy_bias(memory->bias, &conv->output, channel, u.channels.end - channel);
        for (int64_t i = units.first; i < units.end; i++) {
            int64_t line = i / pieces, pixel = i % pieces * j->block_pixels;
            u.image = line / conv->height.output;
            u.top = line % conv->height.output * conv->height.stride - conv->height.padding;
            u.tap_rows = taps_inside(&conv->height, u.top);
            u.pixels = (tn_range){pixel, tn_least(pixel + j->block_pixels, conv->width.output)};
            run_piece(j, &u, line, memory);
        }
    }
}

void tn_run_depthwise(const tn_workers *workers, const tn_cpu_conv *conv) {
    job j = {workers, conv, tn_outputs_inside(&conv->width, (tn_range){0, conv->width.window}),
             .lines = conv->images * conv->height.output};
    if (!j.lines || !conv->width.output) return;
    const tn_isa *isa = workers->isa;
    j.block_channels = tn_even_piece(conv->channels, BLOCK_CHANNELS,
                                     conv->channels > BLOCK_CHANNELS ? isa->panel : isa->lanes);
    j.block_pixels = tn_even_piece(conv->width.output, BLOCK_SUMS / j.block_channels, 1);
    j.units = j.lines * tn_pieces(conv->width.output, j.block_pixels);
    // A tap takes about as long as two of a matmul's multiply-adds, and moving an element as 16.
    double elements = (double)j.lines * (double)(conv->width.output * conv->channels);
    double each = 16 + 2 * (double)(conv->height.window * conv->width.window);
    j.tasks = tn_task_count(workers, j.units, elements * each);
    tn_parallel(workers->pool, j.tasks, run_task, &j);
}

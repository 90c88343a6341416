// A narrow group uses only a little of each pixel, so taking the groups in turn would sweep the
// input and the output once for each. Here a band of neighbouring groups shares a strip of rows:
// one table of pointers, which moves along the channels, and one epilogue.
#include "backend/cpu/product.h"

enum { STRIP_ROWS = 2 * TN_TILE_ROWS };

static int64_t group_channels(const tn_product *p) {
    return p->conv->channels / p->conv->groups;
}

static int64_t packed_group_size(const tn_product *p) {
    return p->panels * p->workers->isa->panel * p->matmul.depth;
}

// The pointers into the zeros that pad the input move along with the rest.
static int64_t widest_band(const tn_product *p) {
    return tn_least(tn_least(BLOCK_COLUMNS / p->matmul.columns, TN_ZEROS / group_channels(p)),
                    SMALL_B / packed_group_size(p));
}

static int64_t band_size(const tn_product *p) {
    return tn_even_piece(p->conv->groups, widest_band(p), 1);
}

static void pack_band(const tn_product *p, tn_range groups, float *packed) {
    const tn_cpu_matmul *m = &p->matmul;
    const tn_isa *isa = p->workers->isa;
    for (int64_t group = groups.first; group < groups.end; group++)
        for (int64_t column = 0; column < m->columns; column += isa->panel) {
            isa->pack(packed, tn_right_operand(p, group) + column * m->depth, 1, m->depth, m->depth,
                      tn_least(isa->panel, m->columns - column));
            packed += isa->panel * m->depth;
        }
}

// The band's channels of a run of pixels, which may pass the tensor's end.
typedef struct pixels {
    const void *base;
    int64_t stride, first_channel, channels;
    tn_range run;
} pixels;

// Takes an even part off the run. GCC would drop a function that only prefetched.
static void prefetch_part(pixels *x, int64_t parts_left) {
    if (!x->base) return;
    int64_t first = x->run.first;
    x->run.first += tn_pieces(x->run.end - first, parts_left);
    for (int64_t pixel = first; pixel < x->run.first; pixel++) {
        uintptr_t start =
            (uintptr_t)x->base + (uintptr_t)(pixel * x->stride + x->first_channel) * 4;
        for (uintptr_t at = start; at - start < (uintptr_t)x->channels * 4; at += CACHE_LINE)
            __builtin_prefetch((const void *)at, 0, 2); // NOLINT(performance-no-int-to-ptr)
    }
}

// Roughly what the next strip is the first to read.
static pixels next_input(const tn_product *p, const tn_part *at) {
    const tn_conv_axis *height = &p->conv->height, *width = &p->conv->width;
    double pace = (double)(height->input * width->input) / (double)(height->output * width->output);
    int64_t below = (height->window - 1) * height->dilation - height->padding;
    int64_t first = (int64_t)(pace * (double)(at->first_row + at->rows)) + below * width->input;
    int64_t count = tn_least((int64_t)(pace * STRIP_ROWS) + 1, 4 * STRIP_ROWS);
    return (pixels){p->conv->x,
                    p->conv->channels,
                    at->batch * group_channels(p),
                    at->columns / p->matmul.columns * group_channels(p),
                    {first, first + count}};
}

// An epilogue comes after the strip's own sums.
static pixels next_output(const tn_product *p, const tn_part *at, bool in_place) {
    const tn_product_output *output = &p->matmul.output;
    int64_t first = at->first_row + (in_place ? at->rows : 0);
    return (pixels){output->epilogue ? output->streams[0] : output->dense,
                    tn_output_stride(p),
                    tn_output_column(p, at),
                    at->columns,
                    {first, first + at->rows}};
}

// A tile writes whole vectors. What spills past its group is written over by the next.
static void run_strip(const tn_product *p, const tn_part *at, tn_product_scratch *memory) {
    const tn_isa *isa = p->workers->isa;
    int64_t columns = p->matmul.columns, channels = group_channels(p);
    tn_loose_float *output = columns % isa->lanes ? NULL : tn_own_output(p, at);
    tn_tile tile = {.a = memory->rows,
                    .a_stride = at->rows,
                    .b = memory->b,
                    .b_stride = isa->panel,
                    .c_stride = output ? tn_output_stride(p) : SUMS_STRIDE,
                    .ahead = (uintptr_t)memory->b};
    tn_find_taps(&(tn_patches){p->conv, at->batch, at->first_row, at->rows, memory->rows, NULL},
                 &tile);
    int64_t pointers = tile.segments * at->rows;
    pixels wanted[] = {next_input(p, at), next_output(p, at, output)};
    for (int64_t group = 0, groups = at->columns / columns; group < groups; group++) {
        int64_t first = group * columns;
        for (int i = 0; i < TN_COUNT(wanted); i++) prefetch_part(&wanted[i], groups - group);
        if (first)
            for (int64_t i = 0; i < pointers; i++) memory->rows[i] += channels;
        for (int64_t column = 0; column < columns; column += isa->panel) {
            tile.start = memory->bias + first + column;
            tile.c = (output ? output : memory->sums) + first + column;
            tn_multiply_panel(isa, tn_tiles_for(p, NULL, at->rows, 0), &tile, at->rows,
                              tn_least(isa->panel, columns - column));
            tile.b += isa->panel * p->matmul.depth;
        }
    }
    if (!output) tn_finish_sums(p, at, memory->sums, SUMS_STRIDE);
}

static void run_bands(void *argument, int64_t task, int worker) {
    const tn_product *p = argument;
    const tn_cpu_matmul *m = &p->matmul;
    tn_product_scratch *memory = tn_scratch_of(p->workers, worker);
    tn_range units = tn_task_units(p->workers, p->units, p->tasks, task);
    int64_t band = band_size(p);
    for (int64_t unit = units.first, count; unit < units.end; unit += count) {
        count = tn_least(p->row_blocks - unit % p->row_blocks, units.end - unit);
        tn_part at = {.batch = unit / p->row_blocks * band,
                      .first_row = unit % p->row_blocks * TN_TILE_ROWS};
        tn_range groups = {at.batch, tn_least(at.batch + band, m->batches)};
        at.columns = (groups.end - groups.first) * m->columns;
        pack_band(p, groups, memory->b);
        tn_copy_bias(memory->bias, &m->output, tn_output_column(p, &at), at.columns);
        int64_t end = tn_least(at.first_row + count * TN_TILE_ROWS, m->rows);
        for (; at.first_row < end; at.first_row += STRIP_ROWS) {
            at.rows = tn_least(STRIP_ROWS, end - at.first_row);
            run_strip(p, &at, memory);
        }
    }
}

bool tn_suits_bands(const tn_product *p) {
    const tn_cpu_conv *conv = p->conv;
    return conv && conv->groups > 1 && !conv->packed && p->matmul.depth &&
           conv->height.window * conv->width.window <= BLOCK_TAPS * BLOCK_ROWS / STRIP_ROWS &&
           widest_band(p) > 1;
}

void tn_run_bands(tn_product *p, double work) {
    p->row_blocks = tn_pieces(p->matmul.rows, TN_TILE_ROWS);
    p->units = tn_pieces(p->conv->groups, band_size(p)) * p->row_blocks;
    p->tasks = tn_task_count(p->workers, p->units, work);
    tn_parallel(p->workers->pool, p->tasks, run_bands, p);
}

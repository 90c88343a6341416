// The output is cut into patches of 4 x 4 pixels. The 6 x 6 input pixels under each are spread to
// 36 points; at each point the convolution is a matmul over channels; and the 36 results are
// collected into the patch. A unit of work is a block of patches by a group of filters.
#include "backend/cpu/winograd.h"

#include <string.h>

enum {
    POINTS = 36,
    BLOCK_PATCHES = 30,
    GROUP = TN_MAX_PANEL,
    SKEW = 16, // keeps the 36 points of a patch out of one another's cache sets
    PRODUCTS_STRIDE = BLOCK_PATCHES * GROUP + SKEW,
    LINE_STRIDE = BLOCK_PATCHES * 4 * GROUP + SKEW,
};

typedef struct scratch {
    float products[POINTS * PRODUCTS_STRIDE];
    float lines[4 * LINE_STRIDE];
    float bias[GROUP];
    float points[]; // [POINTS][patches * channels + SKEW]
} scratch;

typedef struct job {
    const tn_workers *workers;
    const tn_cpu_conv *conv;
    int64_t down, across, patches; // patches: in a column, in a line, and in all
    int64_t block_patches, groups, units, tasks;
} job;

typedef struct block {
    int64_t first_patch, patches, first_column, columns;
} block;

bool tn_suits_winograd(const tn_cpu_conv *conv) {
    // With few patches, reading the larger weights takes longer than the direct sum.
    int64_t pixels = conv->height.output * conv->width.output;
    int64_t patches = tn_pieces(conv->height.output, 4) * tn_pieces(conv->width.output, 4);
    return conv->images * patches >= 12 && pixels >= 8 * patches;
}

size_t tn_winograd_scratch_size(int64_t channels) {
    return sizeof(scratch) + (size_t)(POINTS * (BLOCK_PATCHES * channels + SKEW)) * 4;
}

#define NEAR ((double)TN_WINOGRAD_NEAR)
#define FAR ((double)TN_WINOGRAD_FAR)
// A point's powers, over the product of its differences from the other points.
#define FACTORS(point, other)                                                                      \
    {                                                                                              \
        WEIGHT(point, other), WEIGHT(point, other) * (point),                                      \
            WEIGHT(point, other) * (point) * (point)                                               \
    }
#define WEIGHT(point, other) (0.5 / ((point) * (point) * ((point) * (point) - (other) * (other))))

const double tn_winograd_factors[6][3] = {
    {1 / (NEAR * NEAR * FAR * FAR), 0, 0},
    FACTORS(NEAR, FAR),
    FACTORS(-NEAR, FAR),
    FACTORS(FAR, NEAR),
    FACTORS(-FAR, NEAR),
    {0, 0, 1},
};

static void spread_block(const job *j, const block *at, scratch *memory) {
    const tn_cpu_conv *conv = j->conv;
    int64_t height = conv->height.input, width = conv->width.input, channels = conv->channels;
    for (int64_t i = 0; i < at->patches; i++) {
        int64_t patch = at->first_patch + i, line = patch / j->across;
        int64_t top = line % j->down * 4 - conv->height.padding;
        int64_t left = patch % j->across * 4 - conv->width.padding;
        const tn_loose_float *image =
            (const tn_loose_float *)conv->x + line / j->down * height * width * channels;
        const tn_loose_float *pixels[POINTS], **pixel = pixels;
        for (int64_t y = top; y < top + 6; y++)
            for (int64_t x = left; x < left + 6; x++)
                *pixel++ = y >= 0 && y < height && x >= 0 && x < width
                               ? image + (y * width + x) * channels
                               : tn_zeros;
        j->workers->isa->spread_patch(memory->points + i * channels, at->patches * channels + SKEW,
                                      pixels, channels);
    }
}

static void multiply_block(const job *j, const block *at, scratch *memory) {
    const tn_isa *isa = j->workers->isa;
    int64_t channels = j->conv->channels, plane = channels * isa->panel;
    const tn_loose_float *rows[BLOCK_PATCHES];
    tn_tile tile = {.a = rows,
                    .segments = 1,
                    .depth = channels,
                    .b = (const tn_loose_float *)j->conv->weights +
                         at->first_column * POINTS * channels,
                    .b_stride = isa->panel,
                    .start = tn_zeros,
                    .c_stride = GROUP,
                    .ahead_step = tn_ahead_step(isa, at->patches)};
    for (int64_t column = 0; column < at->columns; column += isa->panel) {
        for (int64_t point = 0; point < POINTS; point++, tile.b += plane) {
            const float *points = memory->points + point * (at->patches * channels + SKEW);
            for (int64_t i = 0; i < at->patches; i++) rows[i] = points + i * channels;
            tile.c = memory->products + point * PRODUCTS_STRIDE + column;
            tile.ahead = (uintptr_t)(tile.b + plane);
            tn_multiply_panel(isa, isa->tiles, &tile, at->patches,
                              tn_least(isa->panel, at->columns - column));
        }
    }
}

// A run of patches side by side gives four runs of the product's rows.
static void collect_block(const job *j, const block *at, scratch *memory) {
    const tn_cpu_conv *conv = j->conv;
    int64_t height = conv->height.output, width = conv->width.output;
    tn_copy_bias(memory->bias, &conv->output, at->first_column, at->columns);
    for (int64_t done = 0, run; done < at->patches; done += run) {
        int64_t line = (at->first_patch + done) / j->across, top = line % j->down * 4;
        int64_t left = (at->first_patch + done) % j->across;
        run = tn_least(j->across - left, at->patches - done);
        for (int64_t i = 0; i < run; i++)
            j->workers->isa->collect_patch(memory->lines + i * 4 * GROUP, LINE_STRIDE,
                                           memory->products + (done + i) * GROUP, PRODUCTS_STRIDE,
                                           memory->bias, at->columns);
        for (int64_t y = top; y < tn_least(top + 4, height); y++) {
            int64_t first_row = (line / j->down * height + y) * width + left * 4;
            int64_t rows = tn_least(run * 4, width - left * 4);
            const float *tile = memory->lines + (y - top) * LINE_STRIDE;
            tn_finish_block(conv, first_row, rows, at->first_column, at->columns, tile, GROUP);
        }
    }
}

static void run_task(void *argument, int64_t task, int worker) {
    const job *j = argument;
    scratch *memory = tn_scratch_of(j->workers, worker);
    tn_range units = tn_task_units(j->workers, j->units, j->tasks, task);
    for (int64_t unit = units.first; unit < units.end; unit++) {
        block at = {.first_patch = unit / j->groups * j->block_patches,
                    .first_column = unit % j->groups * GROUP};
        at.patches = tn_least(j->block_patches, j->patches - at.first_patch);
        at.columns = tn_least(GROUP, j->conv->filters - at.first_column);
        if (unit == units.first || at.first_column == 0) spread_block(j, &at, memory);
        multiply_block(j, &at, memory);
        collect_block(j, &at, memory);
    }
}

void tn_run_winograd(const tn_workers *workers, const tn_cpu_conv *conv) {
    job j = {workers, conv, tn_pieces(conv->height.output, 4), tn_pieces(conv->width.output, 4),
             .groups = tn_pieces(conv->filters, GROUP)};
    j.patches = conv->images * j.down * j.across;
    int64_t blocks = tn_pieces(j.patches, BLOCK_PATCHES), threads = tn_pool_size(workers->pool);
    while (blocks * j.groups % threads && blocks * j.groups < 8 * threads &&
           j.patches > blocks * 2 * TN_TILE_ROWS)
        blocks++;
    j.block_patches = tn_pieces(j.patches, blocks);
    j.units = tn_pieces(j.patches, j.block_patches) * j.groups;
    double work = (double)j.patches * (double)(POINTS * conv->channels * conv->filters);
    j.tasks = tn_task_count(workers, j.units, work);
    tn_parallel(workers->pool, j.tasks, run_task, &j);
}

// The output is cut into patches of 4 x 4 pixels. The 6 x 6 input pixels under each are spread to
// 36 points; at each point the convolution is a matmul over channels; and the 36 results are
// collected into the patch. A unit of work is a block of patches by a group of filters.
#include "backend/cpu/winograd.h"

#include <string.h>

enum {
    POINTS = 36,
    BLOCK_PATCHES = 30,
    GROUP = TN_MAX_PANEL,
    MOST_CHANNELS = 512,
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

static const float zeros[MOST_CHANNELS];

static bool is_plain_three(const tn_conv_axis *axis) {
    return axis->window == 3 && axis->stride == 1 && axis->dilation == 1;
}

bool tn_suits_winograd(const tn_cpu_conv *conv) {
    // With few patches, reading the larger weights takes longer than the direct sum.
    int64_t pixels = conv->height.output * conv->width.output;
    int64_t patches = tn_pieces(conv->height.output, 4) * tn_pieces(conv->width.output, 4);
    return conv->packed && is_plain_three(&conv->height) && is_plain_three(&conv->width) &&
           conv->channels % 16 == 0 && conv->channels >= 32 && conv->channels <= MOST_CHANNELS &&
           conv->filters >= 32 && conv->images * patches >= 12 && pixels >= 8 * patches;
}

size_t tn_winograd_weights_size(const tn_isa *isa, const tn_cpu_conv *conv) {
    return (size_t)(tn_whole_pieces(conv->filters, isa->panel) * POINTS * conv->channels) * 4;
}

size_t tn_winograd_scratch_size(int64_t channels) {
    return sizeof(scratch) + (size_t)(POINTS * (BLOCK_PATCHES * channels + SKEW)) * 4;
}

typedef struct spreading {
    const tn_loose_float *weights;
    tn_loose_float *spread;
    int64_t plane;        // floats in one tap of one panel
    double factors[6][3]; // of each tap at each point, along one axis
} spreading;

static void spread_panel(void *argument, int64_t panel, int worker) {
    (void)worker;
    const spreading *s = argument;
    const tn_loose_float *taps = s->weights + panel * 9 * s->plane;
    tn_loose_float *points = s->spread + panel * POINTS * s->plane;
    enum { RUN = 16 };
    for (int64_t first = 0; first < s->plane; first += RUN) {
        for (int y = 0; y < 6; y++) {
            double line[3][RUN] = {{0}};
            for (int tap = 0; tap < 9; tap++)
                for (int i = 0; i < RUN; i++)
                    line[tap % 3][i] += s->factors[y][tap / 3] * taps[tap * s->plane + first + i];
            for (int x = 0; x < 6; x++) {
                const double *f = s->factors[x];
                for (int i = 0; i < RUN; i++)
                    points[(6 * y + x) * s->plane + first + i] =
                        (float)(f[0] * line[0][i] + f[1] * line[1][i] + f[2] * line[2][i]);
            }
        }
    }
}

void tn_spread_weights(const tn_workers *workers, const tn_cpu_conv *conv, void *spread) {
    static const double at[] = {0, TN_WINOGRAD_NEAR, -TN_WINOGRAD_NEAR, TN_WINOGRAD_FAR,
                                -TN_WINOGRAD_FAR};
    spreading s = {conv->weights, spread, conv->channels * workers->isa->panel, {[5] = {0, 0, 1}}};
    for (int i = 0; i < TN_COUNT(at); i++) {
        double factor = 1;
        for (int j = 0; j < TN_COUNT(at); j++) factor /= i == j ? 1 : at[i] - at[j];
        for (int tap = 0; tap < 3; tap++, factor *= at[i]) s.factors[i][tap] = factor;
    }
    tn_parallel(workers->pool, tn_pieces(conv->filters, workers->isa->panel), spread_panel, &s);
}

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
                               : zeros;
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
                    .start = zeros,
                    .c_stride = GROUP,
                    .ahead_step = tn_ahead_step(isa, at->patches)};
    for (int64_t column = 0; column < at->columns; column += isa->panel) {
        for (int64_t point = 0; point < POINTS; point++, tile.b += plane) {
            const float *points = memory->points + point * (at->patches * channels + SKEW);
            for (int64_t i = 0; i < at->patches; i++) rows[i] = points + i * channels;
            tile.c = memory->products + point * PRODUCTS_STRIDE + column;
            tile.ahead = (uintptr_t)(tile.b + plane);
            tn_multiply_panel(isa, tile, at->patches, tn_least(isa->panel, at->columns - column));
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
            if (conv->output.epilogue)
                conv->output.epilogue(conv->arguments, 0, first_row, rows, at->first_column,
                                      at->columns, tile, GROUP);
            else
                tn_copy_rows((tn_loose_float *)conv->output.dense + first_row * conv->filters +
                                 at->first_column,
                             conv->filters, tile, GROUP, rows, at->columns);
        }
    }
}

static void run_task(void *argument, int64_t task, int worker) {
    const job *j = argument;
    scratch *memory = (scratch *)(j->workers->scratch + (size_t)worker * j->workers->scratch_size);
    int64_t first = j->units * task / j->tasks;
    for (int64_t unit = first; unit < j->units * (task + 1) / j->tasks; unit++) {
        block at = {.first_patch = unit / j->groups * j->block_patches,
                    .first_column = unit % j->groups * GROUP};
        at.patches = tn_least(j->block_patches, j->patches - at.first_patch);
        at.columns = tn_least(GROUP, j->conv->filters - at.first_column);
        if (unit == first || at.first_column == 0) spread_block(j, &at, memory);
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

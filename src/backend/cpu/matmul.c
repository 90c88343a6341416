// A product is cut into units of one block of rows by one panel of columns, and each task takes a
// run of them. It works on a few panels at a time, a slice of the depth at a time, so that the
// slice of a, the slice of b and the sums all stay in the second-level cache. The rows of a are
// read where they lie, through a table of pointers; for a convolution that table has an entry for
// each tap of the window, which is all that tells it from a matmul. While one slice of packed
// weights is in use the next is prefetched, which hides main memory.
#include "backend/cpu/matmul.h"

#include <string.h>

enum {
    BLOCK_ROWS = 216,
    BLOCK_COLUMNS = 256,
    BLOCK_DEPTH = 384,
    BLOCK_TAPS = 16,
    SUMS_STRIDE = BLOCK_COLUMNS + 16, // not a power of two, which would crowd a few cache sets
    FEW_CHANNELS = 16,                // below this, a tap is too short a run to read in place
    TASK_WORK = 1 << 17,              // the multiply-adds that pay for waking a thread
    CACHE_LINE = 64,
};

typedef struct scratch {
    float sums[BLOCK_ROWS * SUMS_STRIDE];
    float a[BLOCK_ROWS * BLOCK_DEPTH];
    float b[BLOCK_DEPTH * TN_MAX_PANEL];
    float bias[BLOCK_COLUMNS];
    const tn_loose_float *rows[BLOCK_TAPS * BLOCK_ROWS];
} scratch;

typedef struct product {
    const tn_workers *workers;
    tn_cpu_matmul matmul;
    const tn_cpu_conv *conv; // stands for matmul.a, unless NULL
    int64_t block_rows, row_blocks, panels, units, tasks;
} product;

typedef struct block {
    int64_t batch, first_row, rows, first_column, columns;
} block;

static const float zeros[BLOCK_DEPTH];

size_t tn_product_scratch_size(void) {
    return (size_t)tn_whole_pieces(sizeof(scratch), CACHE_LINE);
}

void tn_multiply_panel(const tn_isa *isa, tn_tile tile, int64_t rows, int64_t columns) {
    int64_t vectors = tn_pieces(columns, isa->lanes);
    while (rows > 0) {
        // Two middling tiles are faster than a full one and a sliver.
        int64_t some = rows > TN_TILE_ROWS + 2 ? TN_TILE_ROWS : rows > TN_TILE_ROWS ? 4 : rows;
        isa->multiply[some - 1][vectors - 1](&tile);
        rows -= some;
        tile.a += some;
        tile.start += some * tile.start_stride;
        tile.c += some * tile.c_stride;
    }
}

uintptr_t tn_ahead_step(const tn_isa *isa, int64_t rows) {
    int64_t two_terms = isa->panel * (int64_t)(2 * sizeof(float));
    return (uintptr_t)tn_least(tn_pieces(two_terms, tn_pieces(rows, TN_TILE_ROWS)), CACHE_LINE);
}

void tn_copy_bias(float *bias, const tn_product_output *output, int64_t first, int64_t columns) {
    memset(bias, 0, (size_t)tn_whole_pieces(columns, TN_MAX_PANEL) * sizeof(float));
    if (output->bias)
        memcpy(bias, (const char *)output->bias + first * 4, (size_t)columns * sizeof(float));
}

void tn_copy_rows(tn_loose_float *to, int64_t to_stride, const float *from, int64_t from_stride,
                  int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++)
        memcpy((void *)(to + row * to_stride), from + row * from_stride,
               (size_t)columns * sizeof(float));
}

int64_t tn_task_count(const tn_workers *workers, int64_t units, double work) {
    int64_t threads = tn_pool_size(workers->pool);
    if (threads == 1 || work < 2.0 * TASK_WORK) return 1;
    if (work < (double)(threads * TASK_WORK)) return tn_least(units, (int64_t)(work / TASK_WORK));
    // With a spare task each, the others make up for a thread that is held up.
    bool spare = work > (double)(threads * TASK_WORK * 64) && units >= 2 * threads;
    return tn_least(units, spare ? 2 * threads : threads);
}

// ---- The rows of a. Each of these fills in the tile's `segments` and `depth` for the slice that
// starts at `first`, and the table of rows.

static void find_matrix_rows(const product *p, const block *at, int64_t first, scratch *memory,
                             tn_tile *tile) {
    const tn_cpu_matmul *m = &p->matmul;
    tile->segments = 1;
    tile->depth = tn_least(tn_even_piece(m->depth, BLOCK_DEPTH, 16), m->depth - first);
    const tn_loose_float *a = tn_matrix_at(&m->a, m->arguments, at->batch) +
                              at->first_row * m->a.row_stride + first * m->a.column_stride;
    if (m->a.column_stride == 1) {
        for (int64_t row = 0; row < at->rows; row++) memory->rows[row] = a + row * m->a.row_stride;
        return;
    }
    // Packing a's transpose gives runs of one panel's length, as segments.
    const tn_isa *isa = p->workers->isa;
    tile->segments = tn_least(tile->depth / isa->panel, BLOCK_TAPS);
    if (tile->segments)
        tile->depth = isa->panel;
    else
        tile->segments = 1;
    for (int64_t segment = 0; segment < tile->segments; segment++) {
        float *packed = memory->a + segment * at->rows * isa->panel;
        isa->pack(packed, a + segment * isa->panel * m->a.column_stride, m->a.row_stride,
                  m->a.column_stride, at->rows, tile->depth);
        for (int64_t row = 0; row < at->rows; row++)
            memory->rows[segment * BLOCK_ROWS + row] = packed + row * isa->panel;
    }
}

typedef struct pixel {
    int64_t image, y, x, channel; // the first channel of the group
} pixel;

static pixel first_pixel(const tn_cpu_conv *conv, const block *at) {
    int64_t line = at->first_row / conv->width.output;
    return (pixel){line / conv->height.output, line % conv->height.output,
                   at->first_row % conv->width.output, at->batch * (conv->channels / conv->groups)};
}

static void next_pixel(const tn_cpu_conv *conv, pixel *at) {
    if (++at->x < conv->width.output) return;
    at->x = 0;
    if (++at->y < conv->height.output) return;
    at->y = 0;
    at->image++;
}

// The channels under one tap of an output pixel's window; NULL in the padding.
static inline const tn_loose_float *under_tap(const tn_cpu_conv *conv, pixel at, int64_t tap_y,
                                              int64_t tap_x) {
    const tn_conv_axis *height = &conv->height, *width = &conv->width;
    int64_t y = at.y * height->stride + tap_y * height->dilation - height->padding;
    int64_t x = at.x * width->stride + tap_x * width->dilation - width->padding;
    if (y < 0 || y >= height->input || x < 0 || x >= width->input) return NULL;
    return (const tn_loose_float *)conv->x +
           ((at.image * height->input + y) * width->input + x) * conv->channels + at.channel;
}

static void find_taps(const product *p, const block *at, int64_t first, scratch *memory,
                      tn_tile *tile) {
    const tn_cpu_conv *conv = p->conv;
    int64_t channels = conv->channels / conv->groups, first_tap = first / channels,
            channel = first % channels;
    int64_t taps = conv->height.window * conv->width.window;
    int64_t most = channels > BLOCK_DEPTH ? 1 : tn_least(BLOCK_DEPTH / channels, BLOCK_TAPS);
    tile->segments = tn_least(tn_even_piece(taps, most, 1), taps - first_tap);
    tile->depth = tn_least(tn_even_piece(channels, BLOCK_DEPTH, 16), channels - channel);
    for (int64_t segment = 0; segment < tile->segments; segment++) {
        int64_t tap_y = (first_tap + segment) / conv->width.window;
        int64_t tap_x = (first_tap + segment) % conv->width.window;
        pixel here = first_pixel(conv, at);
        for (int64_t row = 0; row < at->rows; row++, next_pixel(conv, &here)) {
            const tn_loose_float *tap = under_tap(conv, here, tap_y, tap_x);
            memory->rows[segment * BLOCK_ROWS + row] = tap ? tap + channel : zeros;
        }
    }
}

// With few channels a segment is a line of the window, or as much of one as fits. It is read in
// place where its taps lie side by side, and is otherwise gathered.
static void find_window_lines(const product *p, const block *at, int64_t first, scratch *memory,
                              tn_tile *tile) {
    const tn_cpu_conv *conv = p->conv;
    int64_t channels = conv->channels / conv->groups, line = conv->width.window * channels;
    int64_t first_y = first / line, first_x = first % line / channels;
    int64_t taps = tn_least(BLOCK_DEPTH / channels, conv->width.window - first_x);
    int64_t most = line > BLOCK_DEPTH ? 1 : tn_least(BLOCK_DEPTH / line, BLOCK_TAPS);
    tile->segments = tn_least(most, conv->height.window - first_y);
    tile->depth = taps * channels;
    float *spare = memory->a;
    for (int64_t segment = 0; segment < tile->segments; segment++) {
        pixel here = first_pixel(conv, at);
        for (int64_t row = 0; row < at->rows; row++, next_pixel(conv, &here)) {
            const tn_loose_float *run = under_tap(conv, here, first_y + segment, first_x);
            if (!run || conv->width.dilation != 1 || conv->groups != 1 ||
                !under_tap(conv, here, first_y + segment, first_x + taps - 1)) {
                run = spare;
                for (int64_t x = first_x; x < first_x + taps; x++) {
                    const tn_loose_float *tap = under_tap(conv, here, first_y + segment, x);
                    for (int64_t c = 0; c < channels; c++) *spare++ = tap ? tap[c] : 0;
                }
            }
            memory->rows[segment * BLOCK_ROWS + row] = run;
        }
    }
}

// ---- One block.

static void find_panel(const product *p, const block *at, int64_t column, int64_t first,
                       scratch *memory, tn_tile *tile) {
    const tn_cpu_matmul *m = &p->matmul;
    const tn_isa *isa = p->workers->isa;
    const tn_loose_float *b = tn_matrix_at(&m->b, m->arguments, at->batch);
    if (p->conv) b += at->batch * m->columns * m->depth;
    int64_t depth = tile->segments * tile->depth, end = at->first_column + at->columns;
    tile->b_stride = isa->panel;
    if (m->packed) {
        tile->b = b + column * m->depth + first * isa->panel;
        int64_t next_column = column + isa->panel, next_first = first;
        if (next_column >= end) {
            next_first = first + depth < m->depth ? first + depth : 0;
            if (next_first) next_column = at->first_column;
        }
        if (next_column >= m->columns) next_column = 0;
        tile->ahead = (uintptr_t)(b + next_column * m->depth + next_first * isa->panel);
        tile->ahead_step = tn_ahead_step(isa, at->rows);
        // So few rows wait on memory whatever is done, and are best left to the hardware.
        if (at->rows <= TN_TILE_ROWS) tile->ahead = (uintptr_t)tile->b, tile->ahead_step = 0;
        return;
    }
    int64_t columns = tn_least(isa->panel, end - column);
    b += first * m->b.row_stride + column * m->b.column_stride;
    if (m->b.column_stride == 1 && columns % isa->lanes == 0 && at->rows <= 2L * TN_TILE_ROWS) {
        tile->b = b;
        tile->b_stride = m->b.row_stride;
    } else {
        isa->pack(memory->b, b, m->b.row_stride, m->b.column_stride, depth, columns);
        tile->b = memory->b;
    }
    tile->ahead = (uintptr_t)tile->b;
}

static void sum_tiles(const product *p, const block *at, scratch *memory, tn_loose_float *sums,
                      int64_t stride) {
    const tn_isa *isa = p->workers->isa;
    tn_tile tile = {.a = memory->rows, .a_stride = BLOCK_ROWS, .c_stride = stride};
    for (int64_t first = 0; first < p->matmul.depth; first += tile.segments * tile.depth) {
        if (!p->conv)
            find_matrix_rows(p, at, first, memory, &tile);
        else if (p->conv->channels / p->conv->groups < FEW_CHANNELS)
            find_window_lines(p, at, first, memory, &tile);
        else
            find_taps(p, at, first, memory, &tile);
        for (int64_t column = 0; column < at->columns; column += isa->panel) {
            find_panel(p, at, at->first_column + column, first, memory, &tile);
            tile.c = sums + column;
            tile.start = first ? tile.c : memory->bias + column;
            tile.start_stride = first ? stride : 0;
            tn_multiply_panel(isa, tile, at->rows, tn_least(isa->panel, at->columns - column));
        }
    }
}

// With one or two rows or columns, and both operands running along the depth, packing would cost
// more than the product. An empty depth needs no operands at all.
static bool suits_dots(const product *p) {
    const tn_cpu_matmul *m = &p->matmul;
    return m->depth == 0 || (!m->packed && m->a.column_stride == 1 && m->b.row_stride == 1 &&
                             (m->rows <= 2 || m->columns <= 2));
}

static void sum_dots(const product *p, const block *at, scratch *memory) {
    const tn_cpu_matmul *m = &p->matmul;
    for (int64_t row = 0; row < at->rows; row++) {
        float *sums = memory->sums + row * SUMS_STRIDE;
        memcpy(sums, memory->bias, (size_t)at->columns * sizeof(float));
        if (m->depth == 0) continue;
        const tn_loose_float *a = tn_matrix_at(&m->a, m->arguments, at->batch);
        const tn_loose_float *b = tn_matrix_at(&m->b, m->arguments, at->batch);
        p->workers->isa->add_dots(sums, a + (at->first_row + row) * m->a.row_stride,
                                  b + at->first_column * m->b.column_stride, m->b.column_stride,
                                  at->columns, m->depth);
    }
}

static void run_block(const product *p, const block *at, scratch *memory) {
    const tn_cpu_matmul *m = &p->matmul;
    const tn_product_output *output = &m->output;
    int64_t padded = tn_whole_pieces(at->columns, p->workers->isa->lanes);
    // A convolution's groups are worked as batches, but lie side by side in its output.
    int64_t batch = p->conv ? 0 : at->batch, stride = p->conv ? p->conv->filters : m->columns;
    int64_t column = at->first_column + (at->batch - batch) * m->columns;
    int64_t corner = (batch * m->rows + at->first_row) * stride + column;
    tn_copy_bias(memory->bias, output, column, at->columns);
    if (suits_dots(p)) {
        sum_dots(p, at, memory);
    } else if (!output->epilogue && padded == at->columns) {
        sum_tiles(p, at, memory, (tn_loose_float *)output->dense + corner, stride);
        return;
    } else {
        sum_tiles(p, at, memory, memory->sums, SUMS_STRIDE);
    }
    if (output->epilogue)
        output->epilogue(m->arguments, batch, at->first_row, at->rows, column, at->columns,
                         memory->sums, SUMS_STRIDE);
    else
        tn_copy_rows((tn_loose_float *)output->dense + corner, stride, memory->sums, SUMS_STRIDE,
                     at->rows, at->columns);
}

// ---- The whole product.

static void run_task(void *argument, int64_t task, int worker) {
    const product *p = argument;
    scratch *memory = (scratch *)(p->workers->scratch + (size_t)worker * p->workers->scratch_size);
    int64_t width = p->workers->isa->panel, end = p->units * (task + 1) / p->tasks;
    for (int64_t unit = p->units * task / p->tasks; unit < end;) {
        int64_t panel = unit % p->panels, row_block = unit / p->panels;
        int64_t panels =
            tn_even_piece(tn_least(p->panels - panel, end - unit), BLOCK_COLUMNS / width, 1);
        block at = {.batch = row_block / p->row_blocks,
                    .first_row = row_block % p->row_blocks * p->block_rows,
                    .first_column = panel * width};
        at.rows = tn_least(p->block_rows, p->matmul.rows - at.first_row);
        at.columns = tn_least(panels * width, p->matmul.columns - at.first_column);
        run_block(p, &at, memory);
        unit += panels;
    }
}

static void run_product(product *p) {
    const tn_cpu_matmul *m = &p->matmul;
    if (m->batches == 0 || m->rows == 0 || m->columns == 0) return;
    p->panels = tn_pieces(m->columns, p->workers->isa->panel);
    // Reading b costs about as much as a few rows do.
    double work = (double)m->batches * (double)(m->rows + 4) * (double)(m->columns * m->depth);
    int64_t wanted = tn_task_count(p->workers, INT64_MAX, work);
    int64_t threads = tn_least(wanted, tn_pool_size(p->workers->pool));
    // Blocks get shorter until the threads can have nearly equal shares.
    for (int64_t limit = BLOCK_ROWS;; limit = p->block_rows - TN_TILE_ROWS) {
        p->block_rows = tn_even_piece(m->rows, limit, TN_TILE_ROWS);
        p->row_blocks = tn_pieces(m->rows, p->block_rows);
        p->units = m->batches * p->row_blocks * p->panels;
        bool even = p->units % threads == 0 || p->units >= 12 * threads;
        if (even || p->block_rows <= 4L * TN_TILE_ROWS) break;
    }
    p->tasks = tn_task_count(p->workers, p->units, work);
    tn_parallel(p->workers->pool, p->tasks, run_task, p);
}

void tn_run_matmul(const tn_workers *workers, const tn_cpu_matmul *matmul) {
    run_product(&(product){.workers = workers, .matmul = *matmul});
}

void tn_run_conv(const tn_workers *workers, const tn_cpu_conv *conv) {
    tn_cpu_matmul matmul = {
        .batches = conv->groups,
        .rows = conv->images * conv->height.output * conv->width.output,
        .columns = conv->filters / conv->groups,
        .depth = conv->height.window * conv->width.window * conv->channels / conv->groups,
        .packed = conv->packed,
        .output = conv->output,
        .arguments = conv->arguments,
    };
    matmul.b = (tn_matrices){.base = conv->weights, .row_stride = 1, .column_stride = matmul.depth};
    run_product(&(product){.workers = workers, .matmul = matmul, .conv = conv});
}

// A product is cut into units of one block of rows by one panel of columns, and each task takes a
// run of them. It works on a few panels at a time, a slice of the depth at a time, so that the
// slice of a, the slice of b and the sums all stay in the second-level cache. The rows of a are
// read where they lie, through a table of pointers; for a convolution that table has an entry for
// each tap of the window, which is all that tells it from a matmul. While one slice of packed
// weights is in use the next is prefetched, which hides main memory.
//
// Where all of b fits in that cache, it is a and the output that come from afar. A unit is then a
// strip of a few rows by all the columns, whose sums stay in the first-level cache, and what is
// prefetched is the rows to come.
#include "backend/cpu/matmul.h"

#include <string.h>

#include "backend/cpu/patches.h"

enum {
    BLOCK_ROWS = 216,
    BLOCK_COLUMNS = 256,
    BLOCK_DEPTH = TN_SLICE_DEPTH,
    BLOCK_TAPS = TN_SLICE_SEGMENTS,
    SUMS_STRIDE = BLOCK_COLUMNS + 16, // not a power of two, which would crowd a few cache sets
    SMALL_B = 64 << 10,               // floats
    STRIP_COLUMNS = 1024,
    STRIP_SUMS = 3072,
    CACHE_LINE = 64,
};

typedef struct scratch {
    float sums[BLOCK_ROWS * SUMS_STRIDE];
    float a[BLOCK_ROWS * BLOCK_DEPTH];
    float b[SMALL_B];
    float bias[STRIP_COLUMNS];
    const tn_loose_float *rows[BLOCK_TAPS * BLOCK_ROWS];
} scratch;

typedef struct product {
    const tn_workers *workers;
    tn_cpu_matmul matmul;
    const tn_cpu_conv *conv; // stands for matmul.a, unless NULL
    int64_t slice, block_rows, row_blocks, panels, units, tasks;
} product;

typedef struct block {
    int64_t batch, first_row, rows, first_column, columns;
} block;

size_t tn_product_scratch_size(void) {
    return (size_t)tn_whole_pieces(sizeof(scratch), CACHE_LINE);
}

void tn_multiply_panel(const tn_isa *isa, tn_tile *tile, int64_t rows, int64_t columns) {
    int64_t vectors = tn_vectors(isa, columns);
    const tn_loose_float *const *a = tile->a, *start = tile->start;
    tn_loose_float *c = tile->c;
    while (rows > 0) {
        // Two middling tiles are faster than a full one and a sliver.
        int64_t some = rows > TN_TILE_ROWS + 2 ? TN_TILE_ROWS : rows > TN_TILE_ROWS ? 4 : rows;
        isa->multiply[some - 1][vectors - 1](tile);
        rows -= some;
        tile->a += some;
        tile->start += some * tile->start_stride;
        tile->c += some * tile->c_stride;
    }
    tile->a = a, tile->start = start, tile->c = c;
}

uintptr_t tn_ahead_step(const tn_isa *isa, int64_t rows) {
    int64_t term = isa->panel * (int64_t)sizeof(float);
    return (uintptr_t)tn_least(tn_pieces(term, tn_pieces(rows, TN_TILE_ROWS)), CACHE_LINE);
}

void tn_copy_bias(float *bias, const tn_product_output *output, int64_t first, int64_t columns) {
    memset(bias, 0, (size_t)tn_whole_pieces(columns, TN_MAX_PANEL) * sizeof(float));
    if (output->bias)
        memcpy(bias, (const char *)output->bias + first * 4, (size_t)columns * sizeof(float));
}

static void finish(const tn_product_output *output, const void *arguments, const block *at,
                   int64_t corner, int64_t output_stride, const float *sums, int64_t stride) {
    if (output->epilogue) {
        output->epilogue(arguments, at->batch, at->first_row, at->rows, at->first_column,
                         at->columns, sums, stride);
        return;
    }
    for (int64_t row = 0; row < at->rows; row++)
        memcpy((char *)output->dense + (corner + row * output_stride) * 4, sums + row * stride,
               (size_t)at->columns * sizeof(float));
}

void tn_finish_block(const tn_cpu_conv *conv, int64_t first_row, int64_t rows, int64_t first_column,
                     int64_t columns, const float *sums, int64_t stride) {
    finish(&conv->output, conv->arguments, &(block){0, first_row, rows, first_column, columns},
           first_row * conv->filters + first_column, conv->filters, sums, stride);
}

// ---- The rows of a.

static void find_matrix_rows(const product *p, const block *at, int64_t first, scratch *memory,
                             tn_tile *tile) {
    const tn_cpu_matmul *m = &p->matmul;
    tile->segments = 1;
    tile->depth = tn_least(p->slice, m->depth - first);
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

// Fills in the tile's `segments` and `depth` for the slice that starts at `first`, and the table of
// rows.
static void find_rows(const product *p, const block *at, int64_t first, scratch *memory,
                      tn_tile *tile) {
    if (p->conv)
        tn_find_patches(
            &(tn_patches){p->conv, at->batch, at->first_row, at->rows, memory->rows, memory->a},
            first, tile);
    else
        find_matrix_rows(p, at, first, memory, tile);
}

// ---- The output.

// A convolution's groups are worked as batches, but lie side by side in its output.
static int64_t output_stride(const product *p) {
    return p->conv ? p->conv->filters : p->matmul.columns;
}

static int64_t output_column(const product *p, const block *at) {
    return at->first_column + (p->conv ? at->batch * p->matmul.columns : 0);
}

static int64_t output_corner(const product *p, const block *at) {
    int64_t row = at->first_row + (p->conv ? 0 : at->batch * p->matmul.rows);
    return row * output_stride(p) + output_column(p, at);
}

// Where the block's sums can be made in place, if they can.
static tn_loose_float *own_output(const product *p, const block *at) {
    const tn_product_output *output = &p->matmul.output;
    if (output->epilogue || at->columns & (p->workers->isa->lanes - 1)) return NULL;
    return (tn_loose_float *)output->dense + output_corner(p, at);
}

static void finish_block(const product *p, const block *at, const float *sums, int64_t stride) {
    block place = *at;
    place.first_column = output_column(p, at);
    if (p->conv) place.batch = 0;
    finish(&p->matmul.output, p->matmul.arguments, &place, output_corner(p, at), output_stride(p),
           sums, stride);
}

// ---- One block.

static const tn_loose_float *right_operand(const product *p, int64_t batch) {
    const tn_cpu_matmul *m = &p->matmul;
    return tn_matrix_at(&m->b, m->arguments, batch) + (p->conv ? batch * m->columns * m->depth : 0);
}

static void find_panel(const product *p, const block *at, int64_t column, int64_t first,
                       scratch *memory, tn_tile *tile) {
    const tn_cpu_matmul *m = &p->matmul;
    const tn_isa *isa = p->workers->isa;
    const tn_loose_float *b = right_operand(p, at->batch);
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
        find_rows(p, at, first, memory, &tile);
        for (int64_t column = 0; column < at->columns; column += isa->panel) {
            find_panel(p, at, at->first_column + column, first, memory, &tile);
            tile.c = sums + column;
            tile.start = first ? tile.c : memory->bias + column;
            tile.start_stride = first ? stride : 0;
            tn_multiply_panel(isa, &tile, at->rows, tn_least(isa->panel, at->columns - column));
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
    tn_copy_bias(memory->bias, &p->matmul.output, output_column(p, at), at->columns);
    tn_loose_float *output = own_output(p, at);
    if (suits_dots(p)) {
        sum_dots(p, at, memory);
    } else if (output) {
        sum_tiles(p, at, memory, output, output_stride(p));
        return;
    } else {
        sum_tiles(p, at, memory, memory->sums, SUMS_STRIDE);
    }
    finish_block(p, at, memory->sums, SUMS_STRIDE);
}

static void run_blocks(void *argument, int64_t task, int worker) {
    const product *p = argument;
    scratch *memory = tn_scratch_of(p->workers, worker);
    tn_range units = tn_task_units(p->workers, p->units, p->tasks, task);
    int64_t width = p->workers->isa->panel, end = units.end;
    for (int64_t unit = units.first; unit < end;) {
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

// ---- Strips.

// Memory that is used in order, and how far it has been prefetched.
typedef struct stream {
    uintptr_t reached, goal;
} stream;

enum { STREAMS = 3 };

static void want(stream *s, const void *base, int64_t first, int64_t end) {
    uintptr_t start = (uintptr_t)base + (uintptr_t)first * 4;
    if (!base) return;
    s->goal = (uintptr_t)base + (uintptr_t)end * 4;
    if (s->reached < start || s->reached > s->goal + 4096) s->reached = start;
}

// An epilogue comes after the strip's own sums; all else is wanted for the next strip.
static void set_goals(const product *p, const block *at, bool in_place, stream *streams) {
    const tn_cpu_matmul *m = &p->matmul;
    if (output_stride(p) != m->columns) return;
    int64_t size = at->rows * m->columns, first = output_corner(p, at) + (in_place ? size : 0);
    want(&streams[0], m->output.epilogue ? m->output.streams[0] : m->output.dense, first,
         first + size);
    want(&streams[1], m->output.streams[1], first, first + size);
    if (!p->conv && m->a.column_stride == 1 && m->a.row_stride == m->depth)
        want(&streams[2], (const void *)tn_matrix_at(&m->a, m->arguments, at->batch),
             (at->first_row + at->rows) * m->depth, (at->first_row + 2 * at->rows) * m->depth);
}

// Multiplies some rows by a panel while it prefetches the stream that is furthest behind.
static void multiply_and_prefetch(const tn_isa *isa, tn_tile *tile, int64_t rows, int64_t columns,
                                  stream *streams) {
    stream *chosen = streams;
    for (stream *s = streams + 1; s < streams + STREAMS; s++)
        if ((intptr_t)(s->goal - s->reached) > (intptr_t)(chosen->goal - chosen->reached))
            chosen = s;
    intptr_t behind = (intptr_t)(chosen->goal - chosen->reached);
    int64_t terms = tile->segments * tile->depth;
    tile->ahead = behind > 0 ? chosen->reached : (uintptr_t)tile->c;
    tile->ahead_step = behind <= 0           ? 0
                       : behind > 32 * terms ? CACHE_LINE
                       : behind > 16 * terms ? 32
                                             : 16;
    tn_multiply_panel(isa, tile, rows, columns);
    if (behind > 0) chosen->reached = tile->ahead;
}

static void run_strip(const product *p, const block *at, const tn_loose_float *b, scratch *memory,
                      stream *streams) {
    const tn_isa *isa = p->workers->isa;
    tn_loose_float *output = own_output(p, at), *sums = output ? output : memory->sums;
    int64_t depth = p->matmul.depth;
    int64_t stride = output ? output_stride(p) : (tn_vectors(isa, at->columns) | 1) * isa->lanes;
    tn_tile tile = {.a_stride = BLOCK_ROWS, .b_stride = isa->panel, .c_stride = stride};
    set_goals(p, at, output, streams);
    for (int64_t first = 0; first < depth; first += tile.segments * tile.depth) {
        find_rows(p, at, first, memory, &tile);
        tile.start_stride = first ? stride : 0;
        for (int64_t column = 0; column < at->columns; column += isa->panel) {
            tile.b = b + column * depth + first * isa->panel;
            for (int64_t row = 0; row < at->rows; row += TN_TILE_ROWS) {
                tile.a = memory->rows + row;
                tile.c = sums + row * stride + column;
                tile.start = first ? tile.c : memory->bias + column;
                multiply_and_prefetch(isa, &tile, tn_least(TN_TILE_ROWS, at->rows - row),
                                      tn_least(isa->panel, at->columns - column), streams);
            }
        }
    }
    if (!output) finish_block(p, at, memory->sums, stride);
}

static const tn_loose_float *whole_packed_b(const product *p, int64_t batch, scratch *memory) {
    const tn_cpu_matmul *m = &p->matmul;
    const tn_isa *isa = p->workers->isa;
    const tn_loose_float *b = right_operand(p, batch);
    if (m->packed) return b;
    for (int64_t column = 0; column < m->columns; column += isa->panel)
        isa->pack(memory->b + column * m->depth, b + column * m->b.column_stride, m->b.row_stride,
                  m->b.column_stride, m->depth, tn_least(isa->panel, m->columns - column));
    return memory->b;
}

static void run_strips(void *argument, int64_t task, int worker) {
    const product *p = argument;
    const tn_cpu_matmul *m = &p->matmul;
    scratch *memory = tn_scratch_of(p->workers, worker);
    tn_range units = tn_task_units(p->workers, p->units, p->tasks, task);
    stream streams[STREAMS] = {0};
    int64_t strip = tn_least(STRIP_SUMS / m->columns, BLOCK_ROWS / 2) / TN_TILE_ROWS * TN_TILE_ROWS;
    if (!strip) strip = TN_TILE_ROWS;
    for (int64_t unit = units.first, count; unit < units.end; unit += count) {
        count = tn_least(p->row_blocks - unit % p->row_blocks, units.end - unit);
        block at = {unit / p->row_blocks, unit % p->row_blocks * TN_TILE_ROWS, 0, 0, m->columns};
        int64_t end = tn_least(at.first_row + count * TN_TILE_ROWS, m->rows);
        const tn_loose_float *b = whole_packed_b(p, at.batch, memory);
        tn_copy_bias(memory->bias, &m->output, output_column(p, &at), at.columns);
        for (; at.first_row < end; at.first_row += strip) {
            at.rows = tn_least(strip, end - at.first_row);
            run_strip(p, &at, b, memory, streams);
        }
    }
}

// ---- The whole product.

// Each thread reads all of b, which needs enough rows to pay for it.
static bool suits_strips(const product *p, int64_t threads) {
    const tn_cpu_matmul *m = &p->matmul;
    return !suits_dots(p) && m->columns <= STRIP_COLUMNS &&
           p->panels * p->workers->isa->panel * m->depth <= SMALL_B &&
           m->batches * m->rows >= 48 * threads && m->rows >= 24;
}

static void run_product(product *p) {
    const tn_cpu_matmul *m = &p->matmul;
    if (m->batches == 0 || m->rows == 0 || m->columns == 0) return;
    p->panels = tn_pieces(m->columns, p->workers->isa->panel);
    // Reading b costs about as much as 8 rows do, and storing a sum as 16 of its terms.
    double work =
        (double)m->batches * (double)(m->rows + 8) * (double)(m->columns * (m->depth + 16));
    int64_t wanted = tn_task_count(p->workers, INT64_MAX, work);
    int64_t threads = tn_least(wanted, tn_pool_size(p->workers->pool));
    p->slice = tn_even_piece(m->depth, BLOCK_DEPTH, 16);
    if (suits_strips(p, threads)) {
        p->row_blocks = tn_pieces(m->rows, TN_TILE_ROWS);
        p->units = m->batches * p->row_blocks;
        p->tasks = tn_task_count(p->workers, p->units, work);
        tn_parallel(p->workers->pool, p->tasks, run_strips, p);
        return;
    }
    // Blocks get shorter until the threads can have nearly equal shares.
    for (int64_t limit = BLOCK_ROWS;; limit = p->block_rows - TN_TILE_ROWS) {
        p->block_rows = tn_even_piece(m->rows, limit, TN_TILE_ROWS);
        p->row_blocks = tn_pieces(m->rows, p->block_rows);
        p->units = m->batches * p->row_blocks * p->panels;
        bool even = p->units % threads == 0 || p->units >= 12 * threads;
        if (even || p->block_rows <= 4L * TN_TILE_ROWS) break;
    }
    p->tasks = tn_task_count(p->workers, p->units, work);
    tn_parallel(p->workers->pool, p->tasks, run_blocks, p);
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

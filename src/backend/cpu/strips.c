// Where all of b fits in the second-level cache, it is a and the output that come from afar. The
// work then goes by strips of a few rows and all the columns, whose sums stay in the first-level
// cache, and what is prefetched is the rows to come.
#include "backend/cpu/product.h"

// Memory that is used in order, and how far it has been prefetched.
typedef struct stream {
    uintptr_t reached, goal;
} stream;

enum { STREAMS = 3, STRIP_SUMS = 3072 };

static void want(stream *s, const void *base, int64_t first, int64_t end) {
    uintptr_t start = (uintptr_t)base + (uintptr_t)first * 4;
    if (!base) return;
    s->goal = (uintptr_t)base + (uintptr_t)end * 4;
    if (s->reached < start || s->reached > s->goal + 4096) s->reached = start;
}

// An epilogue comes after the strip's own sums; all else is wanted for the next strip.
static void set_goals(const tn_product *p, const tn_part *at, bool in_place, stream *streams) {
    const tn_cpu_matmul *m = &p->matmul;
    if (tn_output_stride(p) != m->columns) return;
    int64_t size = at->rows * m->columns, first = tn_output_corner(p, at) + (in_place ? size : 0);
    want(&streams[0], m->output.epilogue ? m->output.streams[0] : m->output.dense, first,
         first + size);
    want(&streams[1], m->output.streams[1], first, first + size);
    if (!p->conv && m->a.column_stride == 1 && m->a.row_stride == m->depth)
        want(&streams[2], (const void *)tn_matrix_at(&m->a, m->arguments, at->batch),
             (at->first_row + at->rows) * m->depth, (at->first_row + 2 * at->rows) * m->depth);
}

// Multiplies some rows by a panel while it prefetches the stream that is furthest behind.
static void multiply_and_prefetch(const tn_isa *isa, const tn_tiles *tiles, tn_tile *tile,
                                  int64_t rows, int64_t columns, stream *streams) {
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
    tiles->narrow[rows - 1][tn_vectors(isa, columns) - 1](tile);
    if (behind > 0) chosen->reached = tile->ahead;
}

static void run_strip(const tn_product *p, const tn_part *at, const tn_loose_float *b,
                      const tn_tiles *tiles, tn_product_scratch *memory, stream *streams) {
    const tn_isa *isa = p->workers->isa;
    tn_loose_float *output = tn_own_output(p, at), *sums = output ? output : memory->sums;
    int64_t depth = p->matmul.depth;
    int64_t stride = output ? tn_output_stride(p) : (tn_vectors(isa, at->columns) | 1) * isa->lanes;
    tn_tile tile = {.a_stride = BLOCK_ROWS, .b_stride = isa->panel, .c_stride = stride};
    set_goals(p, at, output, streams);
    for (int64_t first = 0; first < depth; first += tile.segments * tile.depth) {
        tn_find_rows_of_a(p, at, first, memory, &tile);
        for (int64_t column = 0; column < at->columns; column += isa->panel) {
            tile.b = b + column * depth + first * isa->panel;
            for (int64_t row = 0; row < at->rows; row += TN_TILE_ROWS) {
                tile.a = memory->rows + row;
                tile.c = sums + row * stride + column;
                tn_start_tile(&tile, first, memory->bias + column);
                multiply_and_prefetch(isa, tiles, &tile, tn_least(TN_TILE_ROWS, at->rows - row),
                                      tn_least(isa->panel, at->columns - column), streams);
            }
        }
    }
    if (!output) tn_finish_sums(p, at, memory->sums, stride);
}

static const tn_loose_float *whole_packed_b(const tn_product *p, int64_t batch,
                                            tn_product_scratch *memory) {
    const tn_cpu_matmul *m = &p->matmul;
    const tn_isa *isa = p->workers->isa;
    const tn_loose_float *b = tn_right_operand(p, batch);
    if (m->packed) return b;
    for (int64_t column = 0; column < m->columns; column += isa->panel)
        isa->pack(memory->b + column * m->depth, b + column * m->b.column_stride, m->b.row_stride,
                  m->b.column_stride, m->depth, tn_least(isa->panel, m->columns - column));
    return memory->b;
}

static void run_strips(void *argument, int64_t task, int worker) {
    const tn_product *p = argument;
    const tn_cpu_matmul *m = &p->matmul;
    tn_product_scratch *memory = tn_scratch_of(p->workers, worker);
    tn_range units = tn_task_units(p->workers, p->units, p->tasks, task);
    stream streams[STREAMS] = {0};
    int64_t strip = tn_least(STRIP_SUMS / m->columns, BLOCK_ROWS / 2) / TN_TILE_ROWS * TN_TILE_ROWS;
    if (!strip) strip = TN_TILE_ROWS;
    for (int64_t unit = units.first, count; unit < units.end; unit += count) {
        count = tn_least(p->row_blocks - unit % p->row_blocks, units.end - unit);
        tn_part at = {unit / p->row_blocks, unit % p->row_blocks * TN_TILE_ROWS, 0, 0, m->columns};
        int64_t end = tn_least(at.first_row + count * TN_TILE_ROWS, m->rows);
        const tn_loose_float *b = whole_packed_b(p, at.batch, memory);
        int64_t panel = p->workers->isa->panel;
        tn_tile whole = {.segments = p->panels, .depth = m->depth, .b = b, .b_stride = panel};
        const tn_tiles *tiles = tn_tiles_for(p, m->packed ? &whole : NULL, m->rows, panel);
        tn_copy_bias(memory->bias, &m->output, tn_output_column(p, &at), at.columns);
        for (; at.first_row < end; at.first_row += strip) {
            at.rows = tn_least(strip, end - at.first_row);
            run_strip(p, &at, b, tiles, memory, streams);
        }
    }
}

// Each thread reads all of b, which needs enough rows to pay for it.
bool tn_suits_strips(const tn_product *p, int64_t threads) {
    const tn_cpu_matmul *m = &p->matmul;
    return !tn_suits_dots(p) && !m->packing.group && m->columns <= STRIP_COLUMNS &&
           p->panels * p->workers->isa->panel * m->depth <= SMALL_B &&
           m->batches * m->rows >= 48 * threads && m->rows >= 24;
}

void tn_run_strips(tn_product *p, double work) {
    p->row_blocks = tn_pieces(p->matmul.rows, TN_TILE_ROWS);
    p->units = p->matmul.batches * p->row_blocks;
    p->tasks = tn_task_count(p->workers, p->units, work);
    tn_parallel(p->workers->pool, p->tasks, run_strips, p);
}

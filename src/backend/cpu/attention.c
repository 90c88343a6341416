// A unit of work is a block of one batch's queries. It packs a block of keys and of values, and
// takes a strip of queries at a time through the scores, a running softmax and the weighted sum, so
// that the strip's scores never leave the first-level cache.
//
// A product with a table of distances is an ordinary one whose rows are each shifted by one more
// place, which is only a stride.
#include "backend/cpu/attention.h"

#include <math.h>
#include <string.h>

enum {
    BLOCK_QUERIES = 264,
    BLOCK_KEYS = 256,
    KEY_ALIGNMENT = 64, // of where a score map's keys start and end
    STRIP = TN_SOFTMAX_ROWS,
    MARGIN = 48, // beside a row of scores, for what shifted rows spill
    SCORES_STRIDE = BLOCK_KEYS + MARGIN,
    DISTANCES = (BLOCK_QUERIES + BLOCK_KEYS) / TN_MAX_PANEL * TN_MAX_PANEL + TN_MAX_PANEL,
    KEY_STRIP = 12,
    SHIFTED_STRIDE = BLOCK_QUERIES + TN_MAX_PANEL + 40,
};

typedef struct scratch {
    float margin[MARGIN], scores[STRIP * SCORES_STRIDE];
    float maxima[BLOCK_QUERIES], sums[BLOCK_QUERIES];
    tn_range seen[BLOCK_QUERIES]; // the keys of each query's span
    float sized[];                // holds the arrays of `unit`
} scratch;

typedef struct job {
    const tn_workers *workers;
    const tn_cpu_attention *attention;
    int64_t block_queries, query_blocks, units, tasks;
} job;

typedef struct unit {
    const tn_isa *isa;
    const tn_cpu_attention *attention;
    int64_t batch, first_query, queries, first_key, keys;
    int64_t packed_count;            // of keys, of which a strip may take fewer
    const tn_loose_float *q, *k, *v; // at the first query and key
    int64_t q_stride, weighted_stride;
    bool keys_in_place, values_in_place;
    scratch *memory;
    float *packed_keys, *packed_values, *weighted, *gathered_queries;
    float *packed_table, *shifted,
        *key_terms; // the last as [panels of keys][queries, last first][panel]
} unit;

size_t tn_attention_scratch_size(int64_t depth, int64_t width, bool tables) {
    int64_t floats = (BLOCK_KEYS + BLOCK_QUERIES) * (depth + tn_whole_pieces(width, TN_MAX_PANEL));
    if (tables)
        floats += DISTANCES * depth + (int64_t)TN_MAX_PANEL * SHIFTED_STRIDE +
                  (int64_t)BLOCK_KEYS * BLOCK_QUERIES;
    return (size_t)tn_whole_pieces((int64_t)sizeof(scratch) + floats * 4, 64);
}

static void pack_keys_and_values(const unit *u) {
    const tn_cpu_attention *a = u->attention;
    int64_t panel = u->isa->panel;
    for (int64_t key = 0; key < u->keys && !u->keys_in_place; key += panel)
        u->isa->pack(u->packed_keys + key * a->depth, u->k + key * a->k.row_stride,
                     a->k.column_stride, a->k.row_stride, a->depth, tn_least(panel, u->keys - key));
    for (int64_t column = 0; column < a->width && !u->values_in_place; column += panel)
        u->isa->pack(u->packed_values + column * u->keys, u->v + column * a->v.column_stride,
                     a->v.row_stride, a->v.column_stride, u->keys,
                     tn_least(panel, a->width - column));
}

// Distance 0 of the packed table is from the unit's last query to its first key.
static void pack_table(const unit *u, const tn_matrices *table) {
    const tn_cpu_attention *a = u->attention;
    int64_t first = u->first_key + a->queries - u->first_query - u->queries;
    const tn_loose_float *rows =
        tn_matrix_at(table, a->arguments, u->batch) + first * table->row_stride;
    for (int64_t row = 0, count = u->queries + u->keys - 1; row < count; row += u->isa->panel)
        u->isa->pack(u->packed_table + row * a->depth, rows + row * table->row_stride,
                     table->column_stride, table->row_stride, a->depth,
                     tn_least(u->isa->panel, count - row));
}

// Multiplies the tile's rows by some of the packed table's distances, widened to whole vectors.
// `c` stands for the first of them.
static void multiply_distances(const unit *u, tn_tile tile, int64_t rows, tn_range distances,
                               bool adds) {
    const tn_isa *isa = u->isa;
    float *c = (float *)tile.c;
    for (int64_t at = distances.first & -(int64_t)isa->lanes, count; at < distances.end;
         at += count) {
        int64_t within = at % isa->panel;
        count = tn_least(isa->panel - within, distances.end - at);
        tile.b = u->packed_table + (at - within) * tile.depth + within;
        tile.c = c + (at - distances.first);
        tile.start = adds ? tile.c : tn_zeros;
        tile.start_stride = adds ? tile.c_stride : 0;
        tn_multiply_panel(isa, isa->tiles, &tile, rows, count);
    }
}

static tn_tile tile_along_depth(const unit *u, const tn_loose_float *const *rows, float *c,
                                int64_t stride) {
    return (tn_tile){.a = rows,
                     .segments = 1,
                     .depth = u->attention->depth,
                     .b_stride = u->isa->panel,
                     .start = tn_zeros,
                     .c = c,
                     .c_stride = stride,
                     .ahead = (uintptr_t)c};
}

static void find_key_terms(const unit *u) {
    const tn_cpu_attention *a = u->attention;
    pack_table(u, &a->tables[1]);
    for (int64_t first = 0; first < u->keys; first += u->isa->panel) {
        int64_t keys = tn_least(u->isa->panel, u->keys - first);
        for (int64_t key = 0; key < keys; key += KEY_STRIP) {
            const tn_loose_float *rows[KEY_STRIP];
            int64_t count = tn_least(KEY_STRIP, keys - key), nearest = first + key;
            for (int64_t i = 0; i < count; i++) rows[i] = u->k + (nearest + i) * a->k.row_stride;
            multiply_distances(
                u,
                tile_along_depth(u, rows, u->shifted + key * (SHIFTED_STRIDE + 1), SHIFTED_STRIDE),
                count, (tn_range){nearest, nearest + count + u->queries - 1}, false);
        }
        u->isa->pack(u->key_terms + first * u->queries, u->shifted, 1, SHIFTED_STRIDE + 1,
                     u->queries, keys);
    }
}

static void add_query_terms(const unit *u, const tn_loose_float *const *rows, int64_t first,
                            int64_t count) {
    int64_t nearest = u->queries - first - count;
    multiply_distances(
        u, tile_along_depth(u, rows, u->memory->scores - (count - 1), SCORES_STRIDE + 1), count,
        (tn_range){nearest, nearest + count + u->keys - 1}, true);
}

static void score_strip(const unit *u, int64_t first, int64_t count) {
    const tn_cpu_attention *a = u->attention;
    const tn_loose_float *rows[STRIP];
    for (int64_t i = 0; i < count; i++) rows[i] = u->q + (first + i) * u->q_stride;
    float *scores = u->memory->scores;
    for (int64_t i = 0; i < count && u->keys_in_place; i++) {
        memset(scores + i * SCORES_STRIDE, 0, (size_t)u->keys * sizeof(float));
        u->isa->add_dots(scores + i * SCORES_STRIDE, rows[i], u->k, a->k.row_stride, u->keys,
                         a->depth);
    }
    for (int64_t key = 0; key < u->keys && !u->keys_in_place; key += u->isa->panel) {
        tn_tile tile = tile_along_depth(u, rows, scores + key, SCORES_STRIDE);
        tile.b = u->packed_keys + key * a->depth;
        if (a->tables[1].base) {
            tile.start = u->key_terms + key * u->queries + (u->queries - 1 - first) * u->isa->panel;
            tile.start_stride = -u->isa->panel;
        }
        tn_multiply_panel(u->isa, u->isa->tiles, &tile, count,
                          tn_least(u->isa->panel, u->keys - key));
    }
    if (a->tables[0].base) add_query_terms(u, rows, first, count);
    if (a->score)
        a->score(a->arguments, u->batch, u->first_query + first, count, u->first_key, u->keys,
                 scores, SCORES_STRIDE);
}

static void weigh_strip(const unit *u, int64_t first, int64_t count) {
    const tn_cpu_attention *a = u->attention;
    const tn_loose_float *rows[STRIP];
    float *weighted = u->weighted + first * u->weighted_stride;
    bool goes_on = u->first_key || a->span;
    u->isa->soften(&(tn_softmax_step){count, u->keys, u->memory->scores, weighted, SCORES_STRIDE,
                                      u->weighted_stride, u->memory->maxima + first,
                                      u->memory->sums + first});
    for (int64_t i = 0; i < count; i++) rows[i] = u->memory->scores + i * SCORES_STRIDE;
    for (int64_t column = 0; column < a->width; column += u->isa->panel) {
        tn_tile tile = {.a = rows,
                        .segments = 1,
                        .depth = u->keys,
                        .b = u->values_in_place ? u->v + column
                                                : u->packed_values + column * u->packed_count,
                        .b_stride = u->values_in_place ? a->v.row_stride : u->isa->panel,
                        .start = goes_on ? weighted + column : tn_zeros,
                        .start_stride = goes_on ? u->weighted_stride : 0,
                        .c = weighted + column,
                        .c_stride = u->weighted_stride,
                        .ahead = (uintptr_t)weighted};
        tn_multiply_panel(u->isa, u->isa->tiles, &tile, count,
                          tn_least(u->isa->panel, a->width - column));
    }
}

static void store_output(const unit *u) {
    const tn_cpu_attention *a = u->attention;
    tn_loose_float *output = (tn_loose_float *)tn_matrix_at(&a->output, a->arguments, u->batch);
    for (int64_t query = 0; query < u->queries; query++) {
        tn_loose_float *row = output + (u->first_query + query) * a->output.row_stride;
        const float *weighted = u->weighted + query * u->weighted_stride;
        float sum = u->memory->sums[query], scale = 1 / sum;
        if (a->sinks)
            scale = 1 / (sum + expf(a->sinks[u->batch % a->sink_count] - u->memory->maxima[query]));
        bool empty = sum == 0 && (a->zero_masked_rows || a->keys == 0);
        int64_t column = 0;
        if (!empty && a->output.column_stride == 1) {
            typedef float four __attribute__((vector_size(16), aligned(1), may_alias));
            for (; column + 4 <= a->width; column += 4)
                *(four *)(row + column) = *(const four *)(weighted + column) * scale;
        }
        for (; column < a->width; column++)
            row[column * a->output.column_stride] = empty ? 0 : weighted[column] * scale;
    }
}

// ---- Spans ----

// The keys that any of these queries sees, in whole runs of KEY_ALIGNMENT.
static tn_range keys_seen(const unit *u, int64_t first, int64_t count) {
    int64_t keys = u->attention->keys;
    if (!u->attention->span) return (tn_range){0, keys};
    tn_range all = {keys, 0};
    for (const tn_range *own = u->memory->seen + first; count--; own++) {
        all.first = tn_least(all.first, own->first);
        if (own->end > all.end) all.end = own->end;
    }
    return (tn_range){all.first / KEY_ALIGNMENT * KEY_ALIGNMENT,
                      tn_least(tn_whole_pieces(all.end, KEY_ALIGNMENT), keys)};
}

// A strip may then start at any block, or at none.
static void find_spans(const unit *u) {
    const tn_cpu_attention *a = u->attention;
    for (int64_t query = 0; query < u->queries; query++) {
        int64_t span = a->span(a->arguments, u->batch, u->first_query + query);
        u->memory->seen[query] = (tn_range){span & INT32_MAX, a->keys - (span >> 32 & INT32_MAX)};
    }
    memset(u->weighted, 0, (size_t)(u->queries * u->weighted_stride) * sizeof(float));
}

static void hide_unseen(const unit *u, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        tn_range seen = u->memory->seen[first + i];
        float *scores = u->memory->scores + i * SCORES_STRIDE;
        int64_t before = tn_least(seen.first - u->first_key, u->keys);
        for (int64_t key = 0; key < before; key++) scores[key] = -INFINITY;
        for (int64_t key = seen.end > u->first_key ? seen.end - u->first_key : 0; key < u->keys;
             key++)
            scores[key] = -INFINITY;
    }
}

// ---- Units ----

static void run_strip(unit *u, int64_t first, int64_t count) {
    tn_range seen = keys_seen(u, first, count);
    u->keys = tn_least(u->packed_count, seen.end - u->first_key);
    if (u->keys <= 0 || seen.first >= u->first_key + u->keys) return;
    score_strip(u, first, count);
    if (u->attention->span) hide_unseen(u, first, count);
    weigh_strip(u, first, count);
}

static void run_unit(unit *u) {
    const tn_cpu_attention *a = u->attention;
    u->q = tn_matrix_at(&a->q, a->arguments, u->batch) + u->first_query * a->q.row_stride;
    u->q_stride = a->q.row_stride;
    if (a->q.column_stride != 1) {
        for (int64_t query = 0; query < u->queries; query++)
            for (int64_t i = 0; i < a->depth; i++)
                u->gathered_queries[query * a->depth + i] =
                    u->q[query * u->q_stride + i * a->q.column_stride];
        u->q = u->gathered_queries;
        u->q_stride = a->depth;
    }
    for (int64_t query = 0; query < u->queries; query++) {
        u->memory->maxima[query] = -INFINITY;
        u->memory->sums[query] = 0;
    }
    if (a->span) find_spans(u);
    tn_range seen = keys_seen(u, 0, u->queries);
    for (u->first_key = seen.first; u->first_key < seen.end; u->first_key += BLOCK_KEYS) {
        u->keys = u->packed_count = tn_least(BLOCK_KEYS, seen.end - u->first_key);
        u->k = tn_matrix_at(&a->k, a->arguments, u->batch) + u->first_key * a->k.row_stride;
        u->v = tn_matrix_at(&a->v, a->arguments, u->batch) + u->first_key * a->v.row_stride;
        pack_keys_and_values(u);
        if (a->tables[1].base) find_key_terms(u);
        if (a->tables[0].base) pack_table(u, &a->tables[0]);
        for (int64_t first = 0; first < u->queries; first += STRIP)
            run_strip(u, first, tn_least(STRIP, u->queries - first));
    }
    store_output(u);
}

static void run_task(void *argument, int64_t task, int worker) {
    const job *j = argument;
    const tn_cpu_attention *a = j->attention;
    unit u = {.isa = j->workers->isa, .attention = a};
    // Packing does not pay for the few queries of a decoding step.
    u.keys_in_place = a->queries <= 2 && a->k.column_stride == 1 && !a->tables[1].base;
    u.values_in_place =
        a->queries <= TN_TILE_ROWS && a->v.column_stride == 1 && a->width % u.isa->lanes == 0;
    u.weighted_stride = tn_whole_pieces(a->width, u.isa->panel);
    u.memory = tn_scratch_of(j->workers, worker);
    u.packed_keys = u.memory->sized;
    u.packed_values = u.packed_keys + BLOCK_KEYS * a->depth;
    u.weighted = u.packed_values + BLOCK_KEYS * u.weighted_stride;
    u.gathered_queries = u.weighted + BLOCK_QUERIES * u.weighted_stride;
    if (a->tables[0].base || a->tables[1].base) {
        u.packed_table = u.gathered_queries + BLOCK_QUERIES * a->depth;
        u.key_terms = u.packed_table + DISTANCES * a->depth;
        u.shifted = u.key_terms + (int64_t)BLOCK_KEYS * BLOCK_QUERIES + 16;
    }
    tn_range units = tn_task_units(j->workers, j->units, j->tasks, task);
    for (int64_t i = units.first; i < units.end; i++) {
        u.batch = i / j->query_blocks;
        u.first_query = i % j->query_blocks * j->block_queries;
        u.queries = tn_least(j->block_queries, a->queries - u.first_query);
        run_unit(&u);
    }
}

void tn_run_attention(const tn_workers *workers, const tn_cpu_attention *attention) {
    const tn_cpu_attention *a = attention;
    if (a->batches == 0 || a->queries == 0 || a->width == 0) return;
    int64_t blocks = tn_pieces(a->queries, BLOCK_QUERIES), threads = tn_pool_size(workers->pool);
    while (a->batches * blocks % threads && a->batches * blocks < 6 * threads &&
           a->queries > blocks * 2 * STRIP)
        blocks++;
    job j = {.workers = workers, .attention = a};
    j.block_queries = tn_whole_pieces(tn_pieces(a->queries, blocks), TN_TILE_ROWS);
    j.query_blocks = tn_pieces(a->queries, j.block_queries);
    j.units = a->batches * j.query_blocks;
    double scores = (double)a->batches * (double)(a->queries + 4) * (double)a->keys;
    j.tasks = tn_task_count(workers, j.units, scores * (double)(a->depth + a->width + 32));
    tn_parallel(workers->pool, j.tasks, run_task, &j);
}

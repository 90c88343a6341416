// Candidates for attention: templates/attention.cuh in the tilings that suit the expected sizes.
//
// With few queries, the time is a block's latency, so blocks are small and their warps share out
// the keys; with very few, as in decoding, so do several blocks. With many, it is the traffic of
// keys and values, so a block takes as many rows as it can.
#include "backend/cuda/attention.h"
#include "backend/cuda/draft.h"

enum { MOST_SPLITS = 32, REGISTERS = 65536, SCORES_PER_CYCLE = 10 };
enum { SHORT_ROW = 128, SPLIT_ROW = 256, LONG_ROW = 2048 }; // in keys
// So many rows do not repay a 16-bit copy of a cache; half as many, not even in blocks of 16.
enum { FEW_ROWS = 128 };

// As named in the templates.
typedef struct tiling {
    int row_tiles; // of 16 rows, in a warp
    int row_warps, key_warps;
    int groups; // of 32 keys, that a warp takes in a pass
    int passes; // over a tile
    int stages;
    bool warpgroups; // it multiplies with wgmma
    bool splits_keys;
    bool reorders; // gathers in the score
} tiling;

typedef struct problem {
    const tn_gpu *gpu;
    const tn_step *step;
    tn_ir *ir;
    tn_score scores[2]; // by tiling.reorders
    int depth, width;
    int bytes;   // of an element
    bool strict; // float32 takes the three products of tf32.cuh
    int heads;   // in a stack
    int tables;  // of relative positions
    tn_dim stacks, rows, keys;
    tn_widened wide;
    tn_candidates *candidates;
} problem;

static int clamp(int64_t x, int low, int high) {
    return x < low ? low : x > high ? high : (int)x;
}

static int64_t expected(tn_dim size) {
    return clamp(tn_hint(size), 1, 1 << 24);
}

// ---- What a tiling takes ----

static int block_rows(tiling t) {
    return 16 * t.row_tiles * t.row_warps;
}

static int tile_keys(tiling t) {
    return 32 * t.groups * t.key_warps * t.passes;
}

static int threads(tiling t) {
    return 32 * t.row_warps * t.key_warps;
}

static int pitch(int columns) {
    return 16 * (int)tn_divide_up(columns, 16) + 8;
}

// Of a row of an operand, for ldmatrix.
static int row_bytes(const problem *a, int columns) {
    return 16 * (int)tn_divide_up(columns, 16) * a->bytes + 16;
}

// Of a key (side 0) or a value, as the step has it.
static int stored_bytes(const problem *a, int side) {
    int bits = a->step->node->caches[side].bits;
    return row_bytes(a, (side ? a->width : a->depth) * (bits ? bits : 16) / 16);
}

static int part_bytes(const problem *a, tiling t) {
    return block_rows(t) * pitch(a->width) * 4;
}

// As attention_tf32.cuh does.
static bool recasts(const problem *a, tiling t) {
    return t.warpgroups && a->bytes == 4;
}

static int shared_bytes(const problem *a, tiling t) {
    int queries = block_rows(t) * row_bytes(a, a->depth > a->width ? a->depth : a->width);
    int key_bytes = t.warpgroups && !recasts(a, t)
                        ? 128 * (int)(tn_divide_up(a->depth, 64) + tn_divide_up(a->width, 64))
                        : stored_bytes(a, 0) + stored_bytes(a, 1);
    int ring = t.stages * tile_keys(t) * key_bytes;
    if (recasts(a, t))
        ring += (1 + a->strict) * 128 * tile_keys(t) *
                (int)(tn_divide_up(a->depth, 32) + tn_divide_up(a->width, 32));
    if (a->tables)
        ring += a->tables * (block_rows(t) + t.stages * tile_keys(t)) * row_bytes(a, a->depth);
    int scratch = t.reorders ? t.key_warps * block_rows(t) * 36 * 4 : 0;
    if (a->step->node->weighting) scratch += t.key_warps * block_rows(t) * 2 * 4;
    int parts = t.key_warps > 1 || t.splits_keys ? t.key_warps * part_bytes(a, t) : 0;
    return queries + ring + scratch > parts ? queries + ring + scratch : parts;
}

// About what a thread needs: sums, queries, products, terms, and some for addresses.
static int registers(const problem *a, tiling t) {
    const tn_score *score = &a->scores[t.reorders];
    int sums = t.warpgroups ? 32 * (int)tn_divide_up(a->width, 64) : a->width / 2;
    int queries =
        t.warpgroups || t.row_tiles * a->depth * a->bytes <= 256 ? a->depth * a->bytes / 8 : 4;
    int terms = score->tile_terms < 2 ? score->tile_terms : 2; // further ones are masks, mostly
    if (recasts(a, t)) {
        sums = 16 * (int)tn_divide_up(a->width, 32);
        if (a->strict) queries = 80; // a run's operands and its sums
    } else if (a->strict) {
        sums += 32 * t.groups + 8;
    }
    if (a->tables) sums += 24;
    return t.row_tiles * (sums + queries + 16 * t.groups * (1 + terms)) +
           8 * t.groups * (score->term_count > score->tile_terms) + 32;
}

// Registers are dealt out to a multiprocessor's four quarters, a warp at a time.
static int blocks_that_fit(const problem *a, tiling t) {
    int warps = REGISTERS / 4 / 32 / registers(a, t) * 4;
    int by_registers = clamp(warps, 0, 48) / (threads(t) / 32);
    int by_memory = (a->gpu->shared_bytes + 1024) / (shared_bytes(a, t) + 1024);
    return clamp(by_registers, 0, clamp(by_memory, 0, 16));
}

// On mma, the registers that it takes cost as much as it saves.
static bool keeps_maxima(const problem *a, tiling t) {
    return t.warpgroups && !recasts(a, t) && a->keys->high > SHORT_ROW;
}

// ---- Printing ----

// const element *table_row(args, side, batch, row)
static void print_tables(tn_printer *p, const tn_step *step) {
    const tn_view *views = step->views + TN_FIRST_TABLE_VIEW;
    bool fixed = true;
    for (int side = 0; side < 2; side++) {
        if (!views[side].value) continue;
        fixed &= views[side].value->fixed;
        tn_print_index_function(p, side ? "table_1_offset" : "table_0_offset", views[side].offset);
    }
    tn_print(&p->text,
             "constexpr bool QUERY_TABLE = %d, KEY_TABLE = %d, FIXED_TABLES = %d;\n"
             "TN_DEVICE const element *table_row(const tn_arguments *args, int side, "
             "tn_index batch, tn_index row) {\n",
             views[0].value != NULL, views[1].value != NULL, fixed);
    for (int side = 0; side < 2; side++) {
        if (!views[side].value) continue;
        int slot = tn_value_slot(p, views[side].value);
        tn_print(&p->text,
                 "    if (side == %d) return (const element *)args->slot[%d].pointer + "
                 "(table_%d_offset(args, batch) + row * (tn_index)(%s));\n",
                 side, slot, side, tn_symbolic_text(p, views[side].strides[0]));
    }
    tn_print(&p->text, "    return nullptr;\n}\n");
}

// Merging blocks takes as long as one block takes over a few tiles.
static int most_unsplit_tiles(const problem *a, tiling t) {
    enum { BYTES = 128 << 10 };
    return t.key_warps > 1 ? BYTES / (tile_keys(t) * (a->depth + a->width) * a->bytes) : 0;
}

// Has enough blocks share the keys to give each multiprocessor two. Where a block's warps share
// them too, one is enough, unless there are so many tiles that an even load matters more.
static void split_keys(const problem *a, tiling t, tn_candidate *candidate, tn_kernel *kernel) {
    enum { MANY_TILES = 16 }; // for each multiprocessor
    int each = a->gpu->multiprocessors, wanted = 2 * each;
    tn_dim one = tn_size(a->ir, 1), blocks = tn_like(one, wanted);
    tn_dim tiles = tn_ceil_quotient(a->keys, tn_size(a->ir, tile_keys(t)));
    if (t.key_warps > 1)
        blocks =
            tn_select(tn_less(tn_multiply(tiles, kernel->grid[0]), tn_like(one, MANY_TILES * each)),
                      tn_like(one, each), blocks);
    tn_dim splits = tn_select(tn_less(tn_like(one, most_unsplit_tiles(a, t)), tiles),
                              tn_quotient(blocks, tn_max(kernel->grid[0], one)), one);
    kernel->grid[1] = tn_clamp(tn_min(splits, tiles), one, tn_size(a->ir, MOST_SPLITS));
    kernel->spreads = true;
    kernel->workspace_slot = tn_spare_slot(kernel->printer);
    kernel->counters_slot = tn_spare_slot(kernel->printer);
    candidate->workspace = tn_size(a->ir, (int64_t)wanted * part_bytes(a, t));
}

static tn_candidate make_candidate(const problem *a, tiling t, const char *label) {
    tn_printer *p = tn_printer_create(a->ir, TN_DIALECT_CUDA, a->step->wide);
    tn_dim row_blocks = tn_ceil_quotient(a->rows, tn_size(a->ir, block_rows(t)));
    tn_candidate candidate = {.label = label};
    tn_kernel kernel = {.name = "attention",
                        .printer = p,
                        .grid = {tn_multiply(a->stacks, row_blocks)},
                        .threads = threads(t),
                        .shared_bytes = shared_bytes(a, t)};
    int multiprocessors = a->gpu->multiprocessors;
    int64_t wanted = t.splits_keys ? 2 : tn_divide_up(expected(kernel.grid[0]), multiprocessors);
    int resident = clamp(wanted, 1, blocks_that_fit(a, t));
    if (blocks_that_fit(a, t) > resident && !t.splits_keys)
        kernel.block_cycles =
            tn_quotient(tn_times(a->keys, block_rows(t)), tn_size(a->ir, SCORES_PER_CYCLE));
    if (t.splits_keys) split_keys(a, t, &candidate, &kernel);
    tn_print_attention_operands(a->gpu, p, a->step, a->heads);
    print_tables(p, a->step);
    tn_print_score(p, &a->scores[t.reorders], a->tables ? 2 : 8);
    tn_print(&p->text,
             "constexpr int ROW_TILES = %d, ROW_WARPS = %d, KEY_WARPS = %d, GROUPS = %d;\n"
             "constexpr int PASSES = %d, STAGES = %d, RESIDENT_BLOCKS = %d;\n"
             "constexpr bool WARPGROUPS = %d, SPLITS_KEYS = %d, WHOLE_TILES = %d;\n"
             "constexpr bool KEEPS_MAXIMA = %d;\nconstexpr int MOST_UNSPLIT_TILES = %d;\n"
             "#define WORKSPACE ((float *)args->slot[%d].pointer)\n"
             "#define COUNTERS ((unsigned *)args->slot[%d].pointer)\n"
             "#include \"attention_%s.cuh\"\n"
             "#include \"attention.cuh\"\n",
             t.row_tiles, t.row_warps, t.key_warps, t.groups, t.passes, t.stages, resident,
             t.warpgroups, t.splits_keys, tn_is_multiple(a->keys, tile_keys(t)), keeps_maxima(a, t),
             most_unsplit_tiles(a, t), kernel.workspace_slot, kernel.counters_slot,
             recasts(a, t)  ? "tf32"
             : t.warpgroups ? "wgmma"
                            : "mma");
    TN_PUSH(a->ir->arena, candidate.kernels, kernel);
    return candidate;
}

// ---- Choosing ----

// Makes a tiling smaller until the GPU can run it, if it ever can.
static tiling fit(const problem *a, tiling t) {
    t.reorders &= a->scores[1].gathers && !a->tables;
    if (expected(a->keys) <= 32 || registers(a, t) > 240) t.groups = 1;
    if (registers(a, t) > 240) t.row_tiles = 1;
    int pass_keys = tile_keys(t) / t.passes;
    t.passes =
        clamp(tn_divide_up(a->keys->high < 1024 ? a->keys->high : 1024, pass_keys), 1, t.passes);
    t.stages = expected(a->keys) <= tile_keys(t) ? 1 : t.stages;
    while (!blocks_that_fit(a, t)) {
        bool lacks_memory = shared_bytes(a, t) > a->gpu->shared_bytes;
        if (lacks_memory && t.passes > 1)
            t.passes = (t.passes + 1) / 2;
        else if (lacks_memory && t.stages > 2)
            t.stages--;
        else if (t.groups > 1)
            t.groups--;
        else if (t.key_warps > 1)
            t.key_warps = (t.key_warps + 1) / 2;
        else if (t.row_warps > (t.warpgroups ? 4 : 1))
            t.row_warps = t.warpgroups ? t.row_warps - 4 : (t.row_warps + 1) / 2;
        else if ((a->bytes == 4 || a->wide.count) && t.stages > 1)
            t.stages--;
        else
            break;
    }
    return t;
}

static void add(const problem *a, tn_candidate candidate, bool widens) {
    if (widens) tn_lead_with_copies(&a->wide, &candidate);
    if (!tn_is_offered(a->candidates, candidate.label))
        TN_PUSH(a->ir->arena, *a->candidates, candidate);
}

static bool must_read_stored(const problem *a) {
    return a->wide.count && a->rows->high <= FEW_ROWS;
}

static void offer(const problem *given, tiling wanted) {
    if (must_read_stored(given)) wanted.warpgroups = false;
    bool widens =
        wanted.warpgroups || (expected(given->rows) > FEW_ROWS && block_rows(wanted) > 32);
    problem own = *given, *a = &own;
    if (widens) own.step = own.wide.step;
    tiling t = fit(a, wanted);
    if (!blocks_that_fit(a, t)) return;
    const char *label =
        tn_format(a->ir->arena, "attention %s %dx%d, %dx%d warps, %dx%d keys%s%s%s",
                  t.warpgroups ? "wgmma" : "mma", block_rows(t), tile_keys(t) / t.passes,
                  t.row_warps, t.key_warps, t.stages, tile_keys(t), t.splits_keys ? ", split" : "",
                  t.reorders ? ", reordered" : "",
                  a->strict       ? ", 3xtf32"
                  : a->bytes == 4 ? ", tf32"
                                  : "");
    if (!tn_is_offered(a->candidates, label)) add(a, make_candidate(a, t, label), widens);
}

static void offer_pipelines(const problem *a) {
    tn_candidates pipelines = {0};
    if (!must_read_stored(a)) tn_offer_attention_pipelines(a->gpu, a->wide.step, &pipelines);
    for (int i = 0; i < pipelines.count; i++) add(a, pipelines.items[i], true);
}

// How many takers of `each`, at most `most`, cover `size` in equal rounds with least left over.
static int even_share(tn_dim size, int each, int most) {
    int64_t takers = tn_divide_up(expected(size), each);
    if (!tn_known(size, NULL)) return clamp(takers, most / 2, most);
    return (int)tn_divide_up(takers, tn_divide_up(takers, most));
}

static tiling by_keys(int row_warps, int key_warps, int groups, bool reorders) {
    return (tiling){1, row_warps, key_warps, groups, 1, 2, .reorders = reorders};
}

static void offer_for_latency(const problem *a, bool reorders) {
    int key_warps = even_share(a->keys, 32, 8);
    offer(a, by_keys(1, key_warps, 1, reorders));
    if (expected(a->rows) <= 16) return;
    offer(a, by_keys(2, key_warps, 1, reorders));
    offer(a, by_keys(2, even_share(a->keys, 64, 4), 2, reorders));
}

static void offer_for_throughput(const problem *a, bool reorders) {
    int groups = a->scores[reorders].tile_terms > 1 ? 1 : 2;
    if (a->tables) {
        offer(a, (tiling){2, even_share(a->rows, 32, 4), 1, 1, 1, .stages = 2});
        offer(a, (tiling){2, even_share(a->rows, 32, 8), 1, 1, 2, .stages = 2});
        offer(a, (tiling){2, even_share(a->rows, 32, 8), 1, 1, 1, .stages = 2});
        offer(a, (tiling){1, even_share(a->rows, 16, 8), 1, 1, 1, .stages = 2});
        offer(a, (tiling){1, even_share(a->rows, 16, 16), 1, 1, 2, .stages = 2});
        return;
    }
    if (a->bytes == 4) {
        if (a->gpu->has_wgmma && expected(a->rows) > 32) {
            for (int most = 2; most <= 3; most++) {
                int row_warps = 4 * even_share(a->rows, 64, most);
                offer(a, (tiling){1, row_warps, 1, groups, 1, 1, true, .reorders = reorders});
                offer(a, (tiling){1, row_warps, 1, 1, 1, 1, true, .reorders = reorders});
            }
            offer(a, (tiling){1, 4, 1, 1, 1, 1, true, .reorders = reorders});
        }
        offer(a, (tiling){2, even_share(a->rows, 32, 4), 1, 1, 1, 2, .reorders = reorders});
        offer(a, (tiling){1, even_share(a->rows, 16, 8), 1, 1, 1, 2, .reorders = reorders});
        offer(a, (tiling){1, even_share(a->rows, 16, 4), 1, 1, 1, 2, .reorders = reorders});
        return;
    }
    if (a->gpu->has_wgmma && expected(a->rows) > 32) {
        int row_warps = 4 * even_share(a->rows, 64, 2);
        offer(a, (tiling){1, row_warps, 1, groups, 2, 2, true, .reorders = reorders});
        offer(a, (tiling){1, 4, 1, groups, 2 / groups, 2, true, .reorders = reorders});
    }
    offer(a, (tiling){2, even_share(a->rows, 32, 4), 1, groups, 1, 3, .reorders = reorders});
    offer(a,
          (tiling){1, even_share(a->rows, 16, 8), 1, groups, 2 / groups, 2, .reorders = reorders});
}

// Sizes are told apart by their volume alone, and a decoder's step over a long cache has that of a
// short prompt. So where it is possible and not expected, every candidate leaves it to one kernel.
static void add_decoding(const problem *a) {
    tiling t = fit(a, (tiling){1, 1, 4, 1, 1, 2, .splits_keys = true, .reorders = true});
    tn_dim tiles = tn_pieces(a->rows, 16), one = tn_like(tiles, 1);
    tn_expr *is_idle =
        tn_less_equal(tn_multiply(a->stacks, tiles), tn_like(one, a->gpu->multiprocessors));
    tn_expr *is_step = tn_equal(tiles, one);
    tn_expr *decodes = tn_or(tn_and(is_step, tn_less(tn_like(one, SPLIT_ROW), a->keys)),
                             tn_and(is_idle, tn_less(tn_like(one, 2 * SPLIT_ROW), a->keys)));
    // A tiling that was chosen for a prompt is slow for one token, even over a few keys.
    if (tn_hint(a->step->domain.at[1]) > 1)
        decodes =
            tn_or(decodes, tn_and(tn_and(is_step, is_idle), tn_equal(a->step->domain.at[1], one)));
    // Even where it is expected, the volume must not decide on a copy of the whole cache.
    if (a->wide.count)
        decodes = tn_or(decodes, tn_less_equal(a->rows, tn_like(one, FEW_ROWS >> 1)));
    bool is_expected = tn_hint(decodes);
    if (tn_is(decodes, 0) || (is_expected && !a->wide.count) || a->step->node->weighting) return;
    for (t.stages = 3; t.stages > 1 && !blocks_that_fit(a, t);) t.stages--;
    if (!blocks_that_fit(a, t)) return;
    tn_candidate decoding = make_candidate(a, t, NULL);
    tn_kernel kernel = decoding.kernels.items[0];
    kernel.grid[0] = tn_only_if(decodes, kernel.grid[0]);
    for (int i = 0; i < a->candidates->count; i++) {
        tn_candidate *own = &a->candidates->items[i];
        if (is_expected && (!own->temporaries.count || tn_is(decodes, 1))) continue;
        for (int k = 0; k < own->kernels.count; k++)
            own->kernels.items[k].grid[0] =
                tn_only_if(tn_not(decodes), own->kernels.items[k].grid[0]);
        own->picks_one = own->kernels.count == 1;
        TN_PUSH(a->ir->arena, own->kernels, kernel);
        if (own->temporaries.count) own->workspace = tn_only_if(tn_not(decodes), own->workspace);
        own->workspace =
            own->workspace ? tn_max(own->workspace, decoding.workspace) : decoding.workspace;
    }
}

void tn_cuda_attention_candidates(const tn_gpu *gpu, const tn_step *step,
                                  tn_candidates *candidates) {
    if (tn_scores_codes(step->node)) {
        tn_offer_attention_pipelines(gpu, step, candidates);
        return;
    }
    problem a = {.gpu = gpu,
                 .step = step,
                 .ir = step->depth->ir,
                 .scores = {tn_split_score(step, false), tn_split_score(step, true)},
                 .depth = (int)tn_hint(step->depth),
                 .width = (int)tn_hint(step->width),
                 .bytes = tn_attends_in_floats(step) ? 4 : 2,
                 .strict = tn_attends_in_floats(step) && !gpu->tf32,
                 .tables = step->node->relative[0] + step->node->relative[1],
                 .keys = step->domain.at[2],
                 .wide = tn_widen_caches(gpu, step),
                 .candidates = candidates};
    a.heads = a.tables ? 1 : tn_heads_that_share(step);
    a.stacks = tn_quotient(step->domain.at[0], tn_size(a.ir, a.heads));
    a.rows = tn_times(step->domain.at[1], a.heads);

    // How many tiles of 16 rows there are for each multiprocessor.
    double load =
        (double)(expected(a.stacks) * tn_divide_up(expected(a.rows), 16)) / gpu->multiprocessors;
    bool many_rows = expected(a.rows) > 16;
    bool pipelines = load > 2 && expected(step->domain.at[1]) > 32;
    bool reads_little = a.scores[0].span || !a.scores[0].tile_terms;
    if (pipelines && reads_little && expected(a.keys) > 128) offer_pipelines(&a);
    for (int reorders = 1; reorders >= 0; reorders--) {
        if (load <= 1 && expected(a.keys) > SPLIT_ROW && !step->node->weighting) {
            offer(&a, (tiling){1, 1, 4, 1, 1, 3, .splits_keys = true, .reorders = reorders});
            offer(&a, (tiling){1, 1, 2, 1, 1, 3, .splits_keys = true, .reorders = reorders});
        }
        if (load <= 4 && expected(a.rows) > 32 && expected(a.keys) >= LONG_ROW &&
            !step->node->weighting && !a.tables) {
            for (int warps = 4; warps <= (expected(a.rows) > 64 ? 8 : 4); warps += 4)
                offer(&a, (tiling){1, warps, 1, 4 / a.bytes, 1, 2, gpu->has_wgmma && a.bytes == 2,
                                   true, reorders});
        }
        if (load <= 4 || !many_rows) offer_for_latency(&a, reorders);
        if (load > 2 && many_rows) offer_for_throughput(&a, reorders);
        if (load <= 8) offer_for_latency(&a, reorders);
    }
    // An engine for every size may meet far more queries than it expects.
    bool may_grow = step->domain.at[1]->high > 32 && !tn_known(tn_multiply(a.stacks, a.rows), NULL);
    if (pipelines || may_grow) offer_pipelines(&a);
    if (may_grow) offer_for_throughput(&a, true);
    add_decoding(&a);
}

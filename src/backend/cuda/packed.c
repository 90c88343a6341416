// Candidates for a matmul with packed weights, from the templates that use packed_sums.cuh.
#include "backend/cuda/codes.h"
#include "backend/cuda/draft.h"
#include "backend/cuda/sizes.h"

typedef struct tiling {
    int rows, warps_k, warps_n;
    int warps;                     // that a multiprocessor is to hold, which limits their registers
    bool prefetches;               // its one panel, whole
    int64_t least_rows, most_rows; // that it is worth timing for
} tiling;

static const tiling tilings[] = {
    {8, 8, 1, 16, true, 1, 8},           {8, 4, 1, 16, true, 1, 8},
    {8, 16, 1, 16, true, 1, 8},          {8, 8, 1, 16, false, 1, 8},
    {8, 16, 1, 16, false, 1, 8},         {8, 8, 1, 24, false, 1, 8},
    {8, 16, 1, 32, false, 1, 8},         {16, 4, 1, 16, true, 9, 32},
    {16, 4, 1, 16, false, 9, 32},        {32, 4, 1, 4, false, 17, 256},
    {64, 2, 4, 8, false, 33, INT64_MAX},
};

// SPAN is that of packed_ring.cuh.
enum { MOST_DIAGONAL_ROWS = 2, SPAN = 128, BARRIER_BYTES = 8 };

typedef struct staging {
    int warps, resident; // in a block, and the blocks that a multiprocessor is to hold
    int least_rows, most_rows;
    int least_bits; // of a code
} staging;

static const staging stagings[] = {
    {12, 2, 1, 1, 4}, {8, 2, 1, 1, 4},   {12, 2, 2, 2, 4}, {12, 2, 3, 8, 4},
    {8, 2, 2, 8, 8},  {12, 1, 9, 16, 4}, {8, 2, 9, 16, 4},
};

// The kernels take two groups of 16 as the halves of one.
static int halves_of(const tn_step *step) {
    return step->node->packing.group < TN_PACKED_DEPTH ? 2 : 1;
}

static int group_of(const tn_step *step) {
    return halves_of(step) * step->node->packing.group;
}

static int64_t groups_of(const tn_step *step) {
    return tn_hint(step->depth) / group_of(step);
}

// What a column has of such a group, with its scales.
static int words_of(const tn_step *step) {
    return halves_of(step) * (tn_code_words(&step->node->packing) + 1);
}

static bool has_short_groups(const tn_step *step) {
    return words_of(step) <= 6;
}

static const char *name_of_codes(const tn_step *step) {
    return tn_code_bits(step->node->packing.kind) == 4 ? "nibbles" : "bytes";
}

// How many groups a warp has in flight: what its registers hold, or it has.
static int64_t groups_ahead(const tn_step *step, const tiling *t) {
    int64_t most = has_short_groups(step) ? 4 : 2;
    if (t->warps > 24 || (t->warps > 16 && !has_short_groups(step))) most /= 2;
    if (t->rows > 16 || words_of(step) > 18) most = 1;
    int64_t own = tn_divide_up(groups_of(step), t->warps_k);
    return own < most ? own : most;
}

// tn_epilogue_0 finishes a sum. With gates, tn_epilogue_1 takes the odd columns.
static void print_epilogue(tn_printer *p, const tn_step *step, int side) {
    tn_expr *given = tn_given(p->ir, TN_FLOAT32), *sum = given;
    tn_expr *body = tn_is_gated(step->node) ? step->node->gates[side] : step->body;
    if (step->bias) sum = tn_add(sum, tn_load_at(step->bias, tn_axes(step->domain).at[2]));
    if (body) sum = tn_cast(tn_replace(body, given, sum), TN_FLOAT32);
    tn_print_lanes_function(p, side ? "tn_epilogue_1" : "tn_epilogue_0", step->domain, sum, 1);
}

static void define_number(tn_kernel *kernel, const char *name, int64_t value) {
    tn_print(&kernel->printer->text, "#define TN_%s %lld\n", name, (long long)value);
}

// A level is rounded to the rows' type. For float32 it is the sum of up to three bfloat16s.
static void define_levels(tn_printer *p, const float *levels, tn_type rows) {
    tn_type type = rows == TN_FLOAT16 ? TN_FLOAT16 : TN_BFLOAT16;
    double rest[TN_LEVEL_COUNT];
    for (int i = 0; i < TN_LEVEL_COUNT; i++) rest[i] = levels[i];
    int terms = 0;
    tn_print(&p->text, "#define TN_LEVEL_WORDS");
    for (bool more = true; more && terms < (rows == TN_FLOAT32 ? 3 : 1); terms++) {
        uint16_t bits[TN_LEVEL_COUNT];
        more = false;
        for (int i = 0; i < TN_LEVEL_COUNT; i++) {
            tn_write_element(type, bits, i, (tn_scalar){.real = rest[i]});
            rest[i] -= tn_read_element(type, bits, i).real;
            more |= rest[i] != 0;
        }
        for (const uint16_t *four = bits; four < bits + TN_LEVEL_COUNT; four += 4)
            tn_print(&p->text, " 0x%04x%04x%04x%04xull,", four[3], four[2], four[1], four[0]);
    }
    tn_print(&p->text, "\n#define TN_LEVEL_TERMS %d\n", terms);
}

void tn_define_packing(tn_printer *p, const tn_step *step) {
    const tn_packing *packing = &step->node->packing;
#define X(name, ...)                                                                               \
    tn_print(&p->text, "#define TN_" #name " %d\n", packing->kind == TN_PACKED_##name);
    TN_PACKED_KINDS(X)
#undef X
    tn_print(&p->text, "#define TN_CODE_BITS %d\n#define TN_ZERO_MASK %uu\n",
             tn_code_bits(packing->kind), tn_zero_mask(packing->kind));
    if (packing->levels)
        define_levels(p, packing->levels, step->views[0].value->storage);
    else
        tn_print(&p->text, "#define TN_LEVEL_TERMS 1\n");
}

static int sums_bytes(const tiling *t) {
    return t->warps_k * t->rows * (TN_PACKED_PANEL * t->warps_n + 4) * (int)sizeof(float);
}

// What packed_sums.cuh needs.
static tn_kernel begin_sums(const tn_step *step, const char *name, const tiling *t) {
    tn_type type = step->views[0].value->storage;
    tn_kernel kernel = tn_begin_draft(step, name, 32 * t->warps_k * t->warps_n);
    tn_printer *p = kernel.printer;
    tn_define_packing(p, step);
    define_number(&kernel, "HALVES", halves_of(step));
    define_number(&kernel, "GROUP", group_of(step));
    define_number(&kernel, "GROUPS", groups_of(step));
    define_number(&kernel, "ROWS", t->rows);
    define_number(&kernel, "WARPS_K", t->warps_k);
    define_number(&kernel, "WARPS_N", t->warps_n);
    define_number(&kernel, "RESIDENT_BLOCKS", t->warps / (t->warps_k * t->warps_n));
    define_number(&kernel, "PREFETCHES", t->prefetches);
    define_number(&kernel, "FLOAT32", type == TN_FLOAT32);
    define_number(&kernel, "BFLOAT", type != TN_FLOAT16);
    for (int i = 0; i < 2; i++)
        tn_print(&p->text, "#define TN_%c args->slot[%d].pointer\n", "AB"[i],
                 tn_value_slot(p, step->views[i].value));
    tn_define_size(&kernel, "TN_M", step->domain.at[1]);
    tn_define_size(&kernel, "TN_N", step->domain.at[2]);
    define_number(&kernel, "GATED", tn_is_gated(step->node));
    for (int side = 0; side <= tn_is_gated(step->node); side++) print_epilogue(p, step, side);
    tn_define_store(&kernel, "tn_store", step->outputs.items[0]);
    kernel.shared_bytes = sums_bytes(t);
    kernel.grid[0] = tn_multiply(tn_pieces(step->domain.at[1], t->rows),
                                 tn_pieces(step->domain.at[2], TN_PACKED_PANEL * t->warps_n));
    return kernel;
}

tn_kernel tn_unpacking_kernel(const tn_step *step, const tn_value *unpacked) {
    enum { WARPS = 8 };
    tn_kernel kernel = begin_sums(step, "unpack_weights", &(tiling){8, WARPS, 1, .warps = WARPS});
    tn_print(&kernel.printer->text,
             "#define TN_UNPACKED args->slot[%d].pointer\n#include \"unpack_weights.cuh\"\n",
             tn_value_slot(kernel.printer, unpacked));
    kernel.shared_bytes = 0;
    kernel.grid[0] =
        tn_pieces(tn_times(tn_pieces(step->domain.at[2], TN_PACKED_PANEL), groups_of(step)), WARPS);
    return kernel;
}

static tn_candidate mma_candidate(const tn_step *step, const tiling *t) {
    tn_kernel kernel = begin_sums(step, "matmul_packed", t);
    define_number(&kernel, "AHEAD", groups_ahead(step, t));
    tn_define_next_weights(&kernel);
    tn_candidate candidate = {
        .label = tn_format(step->depth->ir->arena, "mma %s %dx%d split %d warps %d%s",
                           name_of_codes(step), t->rows, TN_PACKED_PANEL * t->warps_n, t->warps_k,
                           t->warps, t->prefetches ? " prefetching" : "")};
    tn_finish_draft(&kernel, "matmul_packed.cuh", &candidate);
    return candidate;
}

// How many panels a block takes, so that the busiest multiprocessor has the fewest.
static int panels_for_each(const tn_gpu *gpu, int64_t panels) {
    int best = 0;
    int64_t least = INT64_MAX;
    for (int each = 4; each >= 1; each--) {
        int64_t busiest = each * tn_divide_up(tn_divide_up(panels, each), gpu->multiprocessors);
        if (busiest < least) best = each, least = busiest;
    }
    return best;
}

// The diagonal kernel's rows, each with some padding and a sum for every 32 elements.
static int64_t held_bytes(int rows, int64_t spans) {
    return rows * (spans * (2 * SPAN + 4 * (int)sizeof(float)) + 64);
}

// Shared memory holds the warps' sums, the diagonal kernel's rows, the rings and their barriers.
static void offer_staged(const tn_gpu *gpu, const tn_step *step, const staging *s,
                         tn_candidates *candidates) {
    tn_dim m = step->domain.at[1];
    int64_t spans = tn_divide_up(tn_hint(step->depth), SPAN);
    int each = panels_for_each(gpu, tn_divide_up(tn_hint(step->domain.at[2]), TN_PACKED_PANEL));
    int warps = s->warps / each * each, rows = m->high < s->most_rows ? (int)m->high : s->most_rows;
    tiling t = {rows, warps / each, each, .warps = s->resident * warps};
    bool diagonal = rows <= MOST_DIAGONAL_ROWS && step->views[0].value->storage == TN_FLOAT16 &&
                    step->node->packing.kind == TN_PACKED_NIBBLES && halves_of(step) == 1;

    int64_t rings_at = 128 * tn_divide_up(sums_bytes(&t) + diagonal * held_bytes(rows, spans), 128);
    int64_t share = (gpu->shared_bytes + TN_RESERVED_SHARED_BYTES) / s->resident;
    int64_t stage_bytes =
        warps * ((int64_t)SPAN / group_of(step) * words_of(step) * TN_PACKED_PANEL * 4);
    int64_t stages =
        (share - TN_RESERVED_SHARED_BYTES - rings_at) / (stage_bytes + warps * BARRIER_BYTES);
    if (stages < 2) return;
    if (stages > tn_divide_up(spans, t.warps_k)) stages = tn_divide_up(spans, t.warps_k);

    tn_kernel kernel = begin_sums(step, diagonal ? "matmul_diagonal_nibbles" : "matmul_staged", &t);
    define_number(&kernel, "STAGES", stages);
    define_number(&kernel, "HELD_AT", sums_bytes(&t));
    define_number(&kernel, "RINGS_AT", rings_at);
    define_number(&kernel, "BARRIERS_AT", rings_at + stages * stage_bytes);
    kernel.shared_bytes = (int)(rings_at + stages * (stage_bytes + warps * BARRIER_BYTES));
    tn_candidate candidate = {tn_format(m->ir->arena, "%s %s %d by %d warps %d of %d",
                                        diagonal ? "diagonal" : "staged", name_of_codes(step), rows,
                                        each * TN_PACKED_PANEL, warps, t.warps),
                              .most_rows = rows};
    tn_finish_draft(&kernel, tn_format(m->ir->arena, "%s.cuh", kernel.name), &candidate);
    TN_PUSH(m->ir->arena, *candidates, candidate);
}

// Those whose one block has all of the rows, or the others.
static void staged_candidates(const tn_gpu *gpu, const tn_step *step, bool whole,
                              tn_candidates *candidates) {
    tn_dim rows = step->domain.at[1];
    if (!gpu->has_wgmma || step->views[0].value->storage == TN_FLOAT32 || !groups_of(step)) return;
    for (const staging *s = stagings; s < stagings + TN_COUNT(stagings); s++)
        if (rows->high >= s->least_rows && rows->low <= s->most_rows &&
            tn_code_bits(step->node->packing.kind) >= s->least_bits &&
            whole == (rows->high <= s->most_rows))
            offer_staged(gpu, step, s, candidates);
}

void tn_cuda_packed_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    tn_dim rows = step->domain.at[1];
    int64_t expected = tn_hint(rows);
    staged_candidates(gpu, step, true, candidates);
    for (int likely = 1; likely >= 0; likely--)
        for (const tiling *t = tilings; t < tilings + TN_COUNT(tilings); t++)
            if (likely == (expected >= t->least_rows && expected <= t->most_rows) &&
                (t->warps <= 24 || has_short_groups(step)) && rows->high >= t->least_rows &&
                rows->low <= t->most_rows)
                TN_PUSH(rows->ir->arena, *candidates, mma_candidate(step, t));
    // It takes a timing at a few rows to choose these.
    if (!tn_is_timed_at_a_guess(step)) staged_candidates(gpu, step, false, candidates);
}

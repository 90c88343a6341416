// Candidates for a matmul with 4-bit weights, from matmul_nibbles.cuh.
#include "backend/cuda/codes.h"
#include "backend/cuda/draft.h"

typedef struct tiling {
    int row_tiles, warps_k, warps_n;
    int warps;                     // that a multiprocessor is to hold, which limits their registers
    bool prefetches;               // its one panel, whole
    int64_t least_rows, most_rows; // that it is worth timing for
} tiling;

static const tiling tilings[] = {
    {1, 8, 1, 16, true, 1, 8},    {1, 4, 1, 16, true, 1, 8},          {1, 16, 1, 16, true, 1, 8},
    {1, 8, 1, 16, false, 1, 8},   {1, 16, 1, 16, false, 1, 8},        {1, 8, 1, 24, false, 1, 8},
    {1, 8, 1, 24, true, 1, 8},    {1, 8, 1, 32, false, 1, 8},         {1, 8, 1, 32, true, 1, 8},
    {1, 16, 1, 32, false, 1, 8},  {2, 4, 1, 16, true, 9, 32},         {2, 4, 1, 16, false, 9, 32},
    {4, 4, 1, 4, false, 17, 256}, {8, 2, 4, 8, false, 33, INT64_MAX},
};

// How many groups a warp has in flight: what its registers hold, or it has.
static int64_t groups_ahead(const tiling *t, int group, int64_t groups) {
    int64_t most = group == TN_LEAST_NIBBLE_GROUP ? 4 : 2;
    if (t->warps > 24 || (t->warps > 16 && group > TN_LEAST_NIBBLE_GROUP)) most /= 2;
    if (t->row_tiles > 2) most = 1;
    int64_t own = (groups + t->warps_k - 1) / t->warps_k;
    return own < most ? own : most;
}

static void print_epilogue(tn_printer *p, const tn_step *step) {
    tn_expr *given = tn_given(p->ir, TN_FLOAT32), *sum = given;
    if (step->bias) sum = tn_add(sum, tn_load_at(step->bias, tn_axes(step->domain).at[2]));
    if (step->body) sum = tn_cast(tn_replace(step->body, given, sum), TN_FLOAT32);
    tn_print_lanes_function(p, "tn_epilogue", step->domain, sum, 1);
}

static tn_candidate nibble_candidate(const tn_step *step, const tiling *t) {
    tn_ir *ir = step->depth->ir;
    int group = step->node->group, rows = 8 * t->row_tiles, columns = TN_NIBBLE_PANEL * t->warps_n;
    int64_t groups = tn_hint(step->depth) / group;
    tn_type type = step->views[0].value->storage;
    tn_kernel kernel = tn_begin_draft(step, "matmul_nibbles", 32 * t->warps_k * t->warps_n);
    tn_printer *p = kernel.printer;
    const struct {
        const char *name;
        int64_t value;
    } numbers[] = {{"GROUP", group},
                   {"GROUPS", groups},
                   {"AHEAD", groups_ahead(t, group, groups)},
                   {"ROW_TILES", t->row_tiles},
                   {"WARPS_K", t->warps_k},
                   {"WARPS_N", t->warps_n},
                   {"RESIDENT_BLOCKS", t->warps / (t->warps_k * t->warps_n)},
                   {"PREFETCHES", t->prefetches},
                   {"FLOAT32", type == TN_FLOAT32},
                   {"BFLOAT", type != TN_FLOAT16}};
    for (int i = 0; i < TN_COUNT(numbers); i++)
        tn_print(&p->text, "#define TN_%s %lld\n", numbers[i].name, (long long)numbers[i].value);
    for (int i = 0; i < 2; i++)
        tn_print(&p->text, "#define TN_%c args->slot[%d].pointer\n", "AB"[i],
                 tn_value_slot(p, step->views[i].value));
    tn_define_size(&kernel, "TN_M", step->domain.at[1]);
    tn_define_size(&kernel, "TN_N", step->domain.at[2]);
    tn_define_next_weights(&kernel);
    print_epilogue(p, step);
    tn_define_store(&kernel, "tn_store", step->outputs.items[0]);
    kernel.shared_bytes = t->warps_k * rows * (columns + 4) * (int)sizeof(float);
    kernel.grid[0] = tn_multiply(tn_ceil_quotient(step->domain.at[1], tn_size(ir, rows)),
                                 tn_ceil_quotient(step->domain.at[2], tn_size(ir, columns)));
    tn_candidate candidate = {.label = tn_format(ir->arena, "mma nibbles %dx%d split %d warps %d%s",
                                                 rows, columns, t->warps_k, t->warps,
                                                 t->prefetches ? " prefetching" : "")};
    tn_finish_draft(&kernel, "matmul_nibbles.cuh", &candidate);
    return candidate;
}

void tn_cuda_nibble_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    (void)gpu;
    tn_dim rows = step->domain.at[1];
    int64_t expected = tn_hint(rows);
    for (int likely = 1; likely >= 0; likely--)
        for (const tiling *t = tilings; t < tilings + TN_COUNT(tilings); t++)
            if (likely == (expected >= t->least_rows && expected <= t->most_rows) &&
                (t->warps <= 24 || step->node->group == TN_LEAST_NIBBLE_GROUP) &&
                rows->high >= t->least_rows && rows->low <= t->most_rows)
                TN_PUSH(rows->ir->arena, *candidates, nibble_candidate(step, t));
}

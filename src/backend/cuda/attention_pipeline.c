// Candidates for attention with many queries on Hopper: templates/attention_pipeline.cuh.
#include "backend/cuda/attention.h"
#include "backend/cuda/codes.h"
#include "backend/cuda/draft.h"

enum { TEAM_ROWS = 64, PANEL_ROW_BYTES = 128, MOST_STAGES = 4, BARRIER_AND_NOTE_BYTES = 512 };

// In a tile. More than usual pay only where one tile then holds them all.
enum { LEAST_KEYS = 48, USUAL_KEYS = 128 };

// As named in the templates.
typedef struct tiling {
    int teams, keys, stages, query_buffers;
} tiling;

typedef struct problem {
    const tn_gpu *gpu;
    const tn_step *step;
    tn_ir *ir;
    tn_spanned score;
    int depth_bytes, width;
} problem;

static int in_panels(int bytes) {
    return PANEL_ROW_BYTES * (int)tn_divide_up(bytes, PANEL_ROW_BYTES);
}

static int shared_bytes(const problem *a, tiling t) {
    int depth = in_panels(a->depth_bytes), width = in_panels(2 * a->width);
    int query_row = depth > width ? depth : width, key_row = depth + width;
    return t.query_buffers * t.teams * TEAM_ROWS * (query_row + (a->score.span ? 8 : 0)) +
           t.stages * t.keys * key_row + BARRIER_AND_NOTE_BYTES;
}

// ---- Printing ----

// Its elements have 16 bits. The third dimension counts chunks of eight, from the value's start to
// its end.
static tn_tensor_map operand_map(const problem *a, int operand, int box_rows) {
    const tn_step *step = a->step;
    const tn_view *view = &step->views[operand];
    bool pairs = operand < 2 && tn_scores_codes(step->node);
    return (tn_tensor_map){
        .value = view->value,
        .pairs = pairs,
        .rank = 3,
        .sizes = {tn_size(a->ir, operand == 2 ? a->width : a->depth_bytes / 2),
                  step->domain.at[operand ? 2 : 1],
                  tn_ceil_quotient(tn_stored_bytes(view->value), tn_size(a->ir, 16))},
        .strides = {tn_size(a->ir, 1), tn_quotient(view->strides[0], tn_size(a->ir, 1 + pairs)),
                    tn_size(a->ir, 8)},
        .box = {64, box_rows, 1},
        .swizzle_bytes = PANEL_ROW_BYTES};
}

// The instruction as far as its sums, in a macro whose string is left open.
static void open_wgmma(tn_text *text, const char *name, const char *opening, int columns,
                       tn_type left, tn_type right) {
    tn_print(text, "#define %s_SUMS(x) ", name);
    for (int i = 0; i < columns / 2; i++) tn_print(text, "%s\"+f\"(x[%d])", i ? "," : "", i);
    tn_print(text, "\n#define %s \"%swgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {", name,
             opening, columns, 256 / tn_type_bits(left), tn_ptx_type(left), tn_ptx_type(right));
    for (int i = 0; i < columns / 2; i++) tn_print(text, "%s%%%d", i ? "," : "", i);
}

static void print_instructions(tn_text *text, const problem *a, tiling t) {
    tn_type types[3];
    for (int i = 0; i < 3; i++) types[i] = a->step->views[i].value->storage;
    bool codes = tn_scores_codes(a->step->node);
    if (codes)
        tn_print(text, "#define TN_CODE_TYPES \"%s.%s\"\n", tn_ptx_type(types[0]),
                 tn_ptx_type(types[1]));
    tn_print(text, "constexpr int DEPTH_BYTES = %d;\n", a->depth_bytes);
    int next = t.keys / 2;
    open_wgmma(text, "TN_SCORING",
               tn_format(a->ir->arena, "{ .reg .pred p; setp.ne.b32 p, %%%d, 0; ", next + 2),
               t.keys, types[0], types[1]);
    tn_print(text, "}, %%%d, %%%d, p, 1, 1%s; }\"\n", next, next + 1, codes ? "" : ", 0, 0");
    next = a->width / 2;
    open_wgmma(text, "TN_MIXING", "", a->width, types[2], types[2]);
    tn_print(text, "}, {%%%d,%%%d,%%%d,%%%d}, %%%d, 1, 1, 1, 1;\"\n", next, next + 1, next + 2,
             next + 3, next + 4);
}

// Whether the mask is in words of bits, which tiles that start with a word would load just once.
static bool has_words(const problem *a, tiling t) {
    tn_exprs loads = tn_loads(a->score.masked);
    for (int i = 0; i < loads.count; i++)
        if (loads.items[i]->type == TN_UINT32 && loads.items[i]->axes & TN_AXIS_BIT(2))
            return t.keys % 32 == 0 && tn_is_multiple(a->step->domain.at[2], 32);
    return false;
}

static void print_scores(tn_printer *p, const problem *a, tiling t) {
    tn_dims domain = a->step->domain;
    int lanes = tn_is_multiple(domain.at[2], 2) ? 2 : 1;
    tn_expr *plain = a->score.plain, *masked = a->score.masked;
    tn_print_exponent_scale(p, "PLAIN_SCALE", tn_take_out_scale(&plain), false);
    tn_print_exponent_scale(p, "MASKED_SCALE", tn_take_out_scale(&masked), false);
    tn_print_lanes_function(p, "plain_score", domain, plain, lanes);
    bool words = has_words(a, t);
    (words ? tn_print_by_groups : tn_print_lanes_function)(p, "masked_score", domain, masked,
                                                           lanes);
    tn_print_span(p, domain, a->score.span);
    tn_print(&p->text, "constexpr int LANES = %d;\n#define WORDS %d\n", lanes, words);
}

static tn_candidate make_candidate(const problem *a, tiling t, const char *label) {
    const tn_dim *sizes = a->step->domain.at;
    tn_printer *p = tn_printer_create(a->ir, TN_DIALECT_CUDA, a->step->wide);
    int rows = TEAM_ROWS * t.teams;
    tn_dim jobs = tn_multiply(sizes[0], tn_ceil_quotient(sizes[1], tn_size(a->ir, rows)));
    tn_kernel kernel = {
        .name = "attention_pipeline",
        .printer = p,
        .grid = {tn_min(jobs, tn_size(a->ir, a->gpu->multiprocessors))},
        .threads = 128 * (t.teams + 1),
        .shared_bytes = shared_bytes(a, t),
        .map_count = 3,
        .maps = {operand_map(a, 0, rows), operand_map(a, 1, t.keys), operand_map(a, 2, t.keys)},
        .counters_slot = tn_spare_slot(p)};
    tn_print_attention_operands(a->gpu, p, a->step, 1);
    tn_define_course(&kernel);
    print_scores(p, a, t);
    print_instructions(&p->text, a, t);
    tn_print(&p->text,
             "constexpr int TEAMS = %d, TILE_KEYS = %d, STAGES = %d, QUERY_BUFFERS = %d;\n"
             "constexpr bool WHOLE_TILES = %d, ONE_TILE = %d;\n"
             "#define COUNTERS ((unsigned *)args->slot[%d].pointer)\n"
             "#include \"attention_pipeline.cuh\"\n",
             t.teams, t.keys, t.stages, t.query_buffers, tn_is_multiple(sizes[2], t.keys),
             sizes[2]->high <= t.keys, kernel.counters_slot);
    tn_candidate candidate = {.label = label};
    TN_PUSH(a->ir->arena, candidate.kernels, kernel);
    return candidate;
}

// ---- Choosing ----

// The tile, of at most `most` keys, that covers them all in the fewest rounds with least left over.
static int even_tile(tn_dim keys, int most) {
    int64_t count;
    if (!tn_known(keys, &count)) return most;
    int64_t rounds = (count + most - 1) / most;
    return (int)((count + 16 * rounds - 1) / (16 * rounds) * 16);
}

// A thread holds its sums, a tile's scores and the weights of the tile before.
static int most_keys(const problem *a, int teams) {
    int registers = teams == 2 ? 232 : teams == 3 ? 160 : 112, others = 32;
    return (registers - others - a->width / 2) * 4 / 3 / 16 * 16;
}

static void offer(const problem *a, int teams, tn_candidates *candidates) {
    tn_dim keys = a->step->domain.at[2];
    int most = most_keys(a, teams);
    if (most < LEAST_KEYS) return;
    if (most > USUAL_KEYS && keys->high > most) most = USUAL_KEYS;
    tiling t = {teams, even_tile(keys, most), MOST_STAGES, 2};
    while (shared_bytes(a, t) > a->gpu->shared_bytes) {
        if (t.stages > 2)
            t.stages--;
        else if (t.query_buffers > 1)
            t.query_buffers--;
        else if (t.keys > LEAST_KEYS)
            t.keys -= 16;
        else
            return;
    }
    const char *label = tn_format(a->ir->arena, "attention pipeline %dx%d, %d stages",
                                  TEAM_ROWS * t.teams, t.keys, t.stages);
    if (!tn_is_offered(candidates, label))
        TN_PUSH(a->ir->arena, *candidates, make_candidate(a, t, label));
}

void tn_offer_attention_pipelines(const tn_gpu *gpu, const tn_step *step,
                                  tn_candidates *candidates) {
    // A tensor map ends at 32 GiB. Of wide steps, only those on codes are known to stay within
    // that.
    bool codes = tn_scores_codes(step->node);
    if (!gpu->has_wgmma || tn_attends_in_floats(step) || (step->wide && !codes) ||
        step->node->relative[0] || step->node->relative[1])
        return;
    problem a = {gpu,
                 step,
                 step->depth->ir,
                 tn_quick_parts(step),
                 (int)tn_hint(step->depth) * (codes ? 1 : 2),
                 (int)tn_hint(step->width)};
    for (int teams = 2; teams <= 4; teams++) offer(&a, teams, candidates);
}

// Lists the ways to tile a product, and estimates how many cycles each takes. The estimates only
// rank: a timing chooses among the first few.
#include "backend/cuda/matmul.h"

#include <math.h>
#include <stdlib.h>

enum {
    ROW_BYTES = 2 * TN_PRODUCT_STEP,
    BARRIER_BYTES = 1024,
    MOST_STAGES = 24,
    LARGEST_CLUSTER = 8,
    STRICT_REGISTERS = 72, // that a warpgroup needs beside its sums and those of a run
};

// Per cycle and multiprocessor: the bytes that one can fetch from L2, and that each gets when all
// do.
static const double LONE_FETCH = 56, SHARED_FETCH = 36;
static const double FETCH_LATENCY = 900;

typedef struct search {
    const tn_gpu *gpu;
    const tn_product *product;
    double batch, m, n;
    tn_tilings found;
} search;

static int lesser(int a, int b) {
    return a < b ? a : b;
}

static int greater(int a, int b) {
    return a > b ? a : b;
}

int tn_tiling_threads(const tn_tiling *tiling) {
    switch (tiling->form) {
    case TN_FORM_MMA: return 32 * tiling->warps_m * tiling->warps_n;
    case TN_FORM_PERSISTENT:
    case TN_FORM_UNPACKING: return 128 * (tiling->teams * tiling->groups + 1);
    default: return 2 * tiling->m + (tiling->strict ? 128 : 32);
    }
}

int tn_tiling_slab_columns(const tn_product *product, const tn_tiling *tiling) {
    return tiling->n % 64 || product->output_bytes == 4 ? 32 : 64;
}

// Of weights in a stage, with any rests.
static int weight_rows(const tn_tiling *t) {
    return t->strict && t->form != TN_FORM_MMA ? 2 * t->n : t->n;
}

int tn_tiling_shared_bytes(const tn_tiling *tiling) {
    int rings = (tiling->a_stages * tiling->m + tiling->stages * weight_rows(tiling)) * ROW_BYTES;
    int sums = tiling->m * tiling->n * 4;
    switch (tiling->form) {
    case TN_FORM_MMA: return greater(rings, tiling->m * (tiling->n + 8) * 4);
    case TN_FORM_PERSISTENT:
        return rings + 4 * tiling->teams * tiling->groups * tiling->warp_bytes + BARRIER_BYTES;
    case TN_FORM_UNPACKING: {
        int weights = tiling->n * (tiling->column_bytes);
        return tiling->stages * (tiling->m * ROW_BYTES + weights) + BARRIER_BYTES +
               (tiling->teams - 1) * sums;
    }
    default: return (tiling->split > 1 ? rings + sums : greater(rings, sums)) + BARRIER_BYTES;
    }
}

int tn_tiling_resident_blocks(const tn_gpu *gpu, const tn_tiling *tiling) {
    int by_memory = tn_blocks_by_shared_bytes(gpu, tn_tiling_shared_bytes(tiling));
    int threads = tn_tiling_threads(tiling), sums = tiling->m * tiling->n / threads;
    int registers = tiling->form == TN_FORM_MMA ? sums * 5 / 4 + 88 : 2 * sums + 48;
    if (tiling->strict)
        registers = tiling->form == TN_FORM_MMA ? 2 * sums + 104 : tiling->n + STRICT_REGISTERS;
    return greater(1, lesser(by_memory, 65536 / (threads * registers)));
}

const char *tn_tiling_label(tn_arena *arena, const tn_tiling *tiling) {
    static const char *const forms[] = {"mma", "wgmma persistent", "wgmma prompt",
                                        "wgmma unpacking"};
    tn_text text = {.arena = arena};
    tn_print(&text, "%s %dx%d", forms[tiling->form], tiling->m, tiling->n);
    if (tiling->teams) tn_print(&text, " teams %dx%d", tiling->teams, tiling->groups);
    tn_print(&text, " stages %d", tiling->stages);
    if (tiling->a_stages != tiling->stages) tn_print(&text, "/%d", tiling->a_stages);
    if (tiling->split > 1) tn_print(&text, " split %d", tiling->split);
    if (tiling->share_a > 1) tn_print(&text, " share a %d", tiling->share_a);
    if (tiling->share_b > 1) tn_print(&text, " share b %d", tiling->share_b);
    return tn_text_string(&text);
}

static tn_tiling plain_tiling(const search *s, tn_matmul_form form, int m, int n) {
    return (tn_tiling){.form = form,
                       .m = m,
                       .n = n,
                       .split = 1,
                       .share_a = 1,
                       .share_b = 1,
                       .strict = s->product->strict};
}

// An operand that does not lie along the depth is fetched in panels of 64 rows or columns.
static bool holds_panels(const search *s, const tn_tiling *t) {
    return !(s->product->a_m_major && t->m / t->share_a % 64) &&
           !(s->product->b_n_major && t->n / t->share_b % 64);
}

static double blocks_of(const search *s, const tn_tiling *t) {
    double columns = s->product->group_filters ? (double)s->product->group_filters : s->n;
    double groups = s->product->group_filters ? s->n / columns : 1;
    return s->batch * groups * ceil(s->m / (t->m * t->share_b)) * t->share_b *
           ceil(columns / (t->n * t->share_a)) * t->share_a * t->split;
}

// The cycles that one block takes to fetch a step, with `blocks` at work.
static double fetch_cycles(const search *s, const tn_tiling *t, double rows, double columns,
                           double blocks) {
    double busy = fmin(1, blocks / s->gpu->multiprocessors);
    return ROW_BYTES * fmax((rows + columns) / LONE_FETCH,
                            busy * (rows / t->share_a + columns / t->share_b) / SHARED_FETCH);
}

// A wgmma narrower than 64 waits for shared memory, and wider ones lose less to it.
// In strict work, a warpgroup rests between its steps.
static double wgmma_cycles(const tn_tiling *t) {
    if (t->strict) {
        double band = 12 * fmax(t->n / 2.0 + 2, 20);
        int bands = t->m / 64, groups = t->groups ? t->groups : bands;
        return bands * fmax(band, (band + 250 + 2 * t->n) / groups);
    }
    return t->m / 16.0 * fmax(t->n / 2.0 + 4, 20 + t->n / 4.0);
}

static double epilogue_cycles(const search *s, const tn_tiling *t) {
    return t->m * t->n / 128.0 * (5 + s->product->epilogue_cost);
}

// ---- mma.sync ----

static double mma_cycles(const search *s, const tn_tiling *t, double steps) {
    double blocks = blocks_of(s, t), each = ceil(blocks / s->gpu->multiprocessors);
    double together = fmin(each, tn_tiling_resident_blocks(s->gpu, t));
    double rate = s->gpu->architecture >= 90 ? 1200 : s->gpu->architecture == 80 ? 900 : 400;
    if (t->strict) rate /= 3;
    double fragments = (t->m * t->warps_n + t->n * t->warps_m + t->m + t->n) * 1.2;
    double step = fmax(fmax(t->m * t->n * TN_PRODUCT_STEP / rate, fragments),
                       fetch_cycles(s, t, t->m, t->n, blocks));
    step = fmax(step + 100 / together, FETCH_LATENCY / (t->stages - 1) / together);
    double ends = FETCH_LATENCY + 600 + epilogue_cycles(s, t);
    if (t->split > 1) ends += 2500 + t->m * t->n * 4 * (t->split + 1) / LONE_FETCH;
    // Beside the copy engine's forms, it has been timed at about this much more.
    double handicap = s->product->steps ? 1.6 : 1;
    return handicap * each * (ceil(steps / t->split) * step + ends / together);
}

static void add_mma_tilings(search *s) {
    static const struct {
        int m, n, warps_m, warps_n, stages;
    } shapes[] = {{128, 128, 2, 4, 3}, {128, 256, 2, 4, 3}, {256, 128, 4, 2, 3},
                  {128, 128, 2, 2, 3}, {256, 64, 4, 1, 2},  {128, 64, 2, 2, 3},
                  {64, 128, 2, 2, 3},  {64, 64, 2, 2, 4},   {128, 32, 4, 1, 3},
                  {64, 32, 2, 2, 6},   {32, 64, 2, 2, 6},   {32, 32, 2, 2, 8},
                  {16, 64, 1, 4, 6}};
    double steps = ceil((double)tn_hint(s->product->k) / TN_PRODUCT_STEP);
    // The first is for strict work, whose sums take twice the registers.
    for (size_t i = !s->product->strict; i < sizeof shapes / sizeof *shapes; i++) {
        tn_tiling t = plain_tiling(s, TN_FORM_MMA, shapes[i].m, shapes[i].n);
        t.warps_m = shapes[i].warps_m;
        t.warps_n = shapes[i].warps_n;
        if (t.strict && t.m * t.n > 64 * tn_tiling_threads(&t)) continue;
        if (!holds_panels(s, &t)) continue;
        for (; t.split <= 16; t.split *= 2) {
            if (t.split > 1 && (steps < 2 * t.split || t.m * t.n > 128 * 128 ||
                                blocks_of(s, &t) > 2 * s->gpu->multiprocessors))
                break;
            t.stages = t.a_stages = (int)fmin(shapes[i].stages, fmax(1, ceil(steps / t.split)) + 1);
            if (tn_tiling_shared_bytes(&t) > s->gpu->shared_bytes) break;
            t.cycles = mma_cycles(s, &t, steps);
            TN_PUSH(s->product->ir->arena, s->found, t);
        }
    }
}

// ---- Hopper, persistent ----

static double persistent_cycles(const search *s, const tn_tiling *t) {
    double blocks = blocks_of(s, t), each = ceil(blocks / s->gpu->multiprocessors);
    double step = fmax(wgmma_cycles(t), fetch_cycles(s, t, t->m, t->n, blocks));
    double products = s->product->steps * fmax(step, (FETCH_LATENCY + step) / (t->stages - 1));
    double written = t->m * t->n * (s->product->residual ? 2 : 1) * s->product->output_bytes / 16.0;
    double epilogue = epilogue_cycles(s, t) * (t->groups == 1 ? 1.4 : 1.1) + 400;
    double start = FETCH_LATENCY + 1200 + (t->share_a * t->share_b > 1 ? 300 : 0);
    if (t->teams == 1) return start + each * fmax(products + epilogue, written);
    double period = fmax(fmax(products, (products + epilogue) / 2), written);
    return start + (each - 1) * fmax(period, epilogue_cycles(s, t)) + products + epilogue;
}

// Gives the ring all the shared memory that the results' slots leave.
static bool fit_persistent(const search *s, tn_tiling *t) {
    int slabs = t->m / t->groups / 64 * t->n / tn_tiling_slab_columns(s->product, t);
    t->slots = s->product->residual ? slabs : s->product->copies_output ? 2 : 0;
    t->warp_bytes = s->product->ragged ? 16 * 32 * (int)sizeof(float)
                                       : t->slots * 16 * tn_tiling_slab_columns(s->product, t) *
                                             s->product->output_bytes;
    t->stages = t->a_stages = 0;
    int room = s->gpu->shared_bytes - tn_tiling_shared_bytes(t);
    t->stages = t->a_stages = lesser(8, room / ((t->m + weight_rows(t)) * ROW_BYTES));
    return t->stages >= 3;
}

// Whether a thread with these many registers can do strict work on so many bands.
static bool holds_runs(const tn_tiling *t, int bands, int registers) {
    return (bands + 1) * t->n / 2 + STRICT_REGISTERS <= registers;
}

static void add_persistent_tilings(search *s) {
    static const struct {
        int teams, groups, m, widest;
    } shapes[] = {{2, 1, 64, 256},  {2, 1, 128, 192}, {2, 1, 192, 128}, {2, 1, 256, 64},
                  {2, 2, 128, 128}, {1, 2, 128, 256}, {1, 2, 256, 192}, {1, 3, 192, 192}};
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        for (int n = 32; n <= shapes[i].widest; n += 32) {
            tn_tiling t = plain_tiling(s, TN_FORM_PERSISTENT, shapes[i].m, n);
            t.teams = shapes[i].teams;
            t.groups = shapes[i].groups;
            if (!fit_persistent(s, &t)) continue;
            if (t.strict &&
                (t.teams > 1 || !holds_runs(&t, t.m / t.groups / 64, t.groups == 2 ? 232 : 168)))
                continue;
            if (t.teams > 1 && blocks_of(s, &t) <= s->gpu->multiprocessors) continue;
            for (int sharing = 0; sharing < 3; sharing++) {
                t.share_a = sharing == 1 ? 2 : 1;
                t.share_b = sharing == 2 ? 2 : 1;
                if ((t.share_a > 1 && s->n <= t.n) || (t.share_b > 1 && s->m <= t.m) ||
                    !holds_panels(s, &t))
                    continue;
                t.cycles = persistent_cycles(s, &t);
                TN_PUSH(s->product->ir->arena, s->found, t);
            }
        }
    }
}

// ---- Hopper, prompt ----

// The weights were fitted to timings on an H200.
static double prompt_cycles(const search *s, const tn_tiling *t, int steps) {
    double blocks = blocks_of(s, t), busy = blocks / s->gpu->multiprocessors, each = ceil(busy);
    int resident = tn_tiling_resident_blocks(s->gpu, t);
    double waves = ceil(each / resident);
    // The steps whose weights are not fetched in another kernel's time.
    int late = s->product->step->views[1].value->fixed && waves == 1 ? steps - t->stages : steps;
    double fetches = busy * steps * (3.6 * t->m + 2.1 * t->n) + each * late * 0.4 * t->n;
    double products = fmax(fetches, each * steps * 1.2 * wgmma_cycles(t)) +
                      waves * 600.0 * (steps - t->a_stages) / t->a_stages;
    double ends =
        waves * 1500 + each * (0.17 * t->m * t->n + epilogue_cycles(s, t) / 1.5) / t->split;
    if (t->split > 1) ends += 560 + 170 * (t->split - 1) + each * 0.19 * t->m * t->n;
    // Clusters cannot use every multiprocessor.
    bool crowded = t->split > 2 && busy * 1.1 > resident;
    return products + ends + (crowded ? 4000 : 0);
}

// Fills `room` bytes: with all of the weights if they leave enough for a, else evenly.
static bool fit_prompt(tn_tiling *t, int steps, int room) {
    t->stages = steps;
    for (t->a_stages = steps; steps <= MOST_STAGES && t->a_stages >= lesser(steps, 4);
         t->a_stages--)
        if (tn_tiling_shared_bytes(t) <= room) return true;
    for (int stages = lesser(steps, MOST_STAGES / 2); stages >= 3; stages--) {
        t->stages = t->a_stages = stages;
        if (tn_tiling_shared_bytes(t) <= room) return true;
    }
    return false;
}

static void add_prompt_tiling(search *s, tn_tiling t) {
    int steps = (s->product->steps + t.split - 1) / t.split, last_stages = 0;
    // Half of the shared memory leaves room for a block of the next kernel.
    for (int parts = 2; parts >= 1 && last_stages < steps; parts--) {
        int room =
            (s->gpu->shared_bytes + TN_RESERVED_SHARED_BYTES) / parts - TN_RESERVED_SHARED_BYTES;
        if (!fit_prompt(&t, steps, room)) continue;
        last_stages = t.a_stages;
        t.cycles = prompt_cycles(s, &t, steps);
        TN_PUSH(s->product->ir->arena, s->found, t);
    }
}

static void add_prompt_tilings(search *s) {
    static const int widths[] = {8, 16, 24, 32, 40, 48, 64, 72, 80, 96, 128};
    for (int m = 64; m <= 128; m += 64) {
        for (size_t i = 0; i < sizeof widths / sizeof *widths; i++) {
            tn_tiling t = plain_tiling(s, TN_FORM_PROMPT, m, widths[i]);
            if (!holds_panels(s, &t)) continue;
            if (t.strict && !holds_runs(&t, 1, m == 64 ? 255 : 160)) continue;
            if (s->product->of_codes && t.n > 32 && t.n % 16)
                continue; // integers have no such wgmma
            for (; t.split <= lesser(LARGEST_CLUSTER, s->product->steps); t.split *= 2)
                if (t.split == 1 || blocks_of(s, &t) <= 2 * s->gpu->multiprocessors)
                    add_prompt_tiling(s, t);
        }
    }
}

// ---- Hopper, unpacking ----

// A band of 64 columns takes the time of its products, or with few rows that of its unpacking. The
// weights were fitted to timings on an H200.
static double unpacking_cycles(const search *s, const tn_tiling *t) {
    double each = ceil(blocks_of(s, t) / s->gpu->multiprocessors);
    double band = fmax(2 * t->m + 5, 155 + 1.1 * t->m) + (t->n == 64 ? 70 : 0);
    double step = t->n / 64.0 * band;
    return FETCH_LATENCY + each * (s->product->steps * step + epilogue_cycles(s, t) + 1000);
}

static void add_unpacking_tilings(search *s) {
    static const struct {
        int teams, groups, n, shortest, tallest;
    } shapes[] = {{2, 1, 64, 16, 128},
                  {2, 1, 128, 16, 128},
                  {1, 2, 128, 144, 256},
                  {1, 3, 192, 16, 176},
                  {1, 2, 256, 16, 176}};
    const tn_packing *packing = &s->product->step->node->packing;
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        for (int m = shapes[i].shortest; m <= shapes[i].tallest; m += 16) {
            tn_tiling t = plain_tiling(s, TN_FORM_UNPACKING, m, shapes[i].n);
            t.teams = shapes[i].teams;
            t.groups = shapes[i].groups;
            t.units = greater(1, TN_PRODUCT_STEP / s->product->group);
            t.column_bytes = TN_PRODUCT_STEP * tn_code_bits(packing->kind) / 8 + 4 * t.units;
            t.stages = MOST_STAGES;
            while (tn_tiling_shared_bytes(&t) > s->gpu->shared_bytes) t.stages -= t.teams;
            // A team gives up a stage only once it has the next.
            if (t.stages < 2 * t.teams) continue;
            t.a_stages = t.stages;
            t.cycles = unpacking_cycles(s, &t);
            TN_PUSH(s->product->ir->arena, s->found, t);
        }
    }
}

static search new_search(const tn_gpu *gpu, const tn_product *product, int64_t rows) {
    return (search){.gpu = gpu,
                    .product = product,
                    .batch = fmax(1, (double)tn_hint(product->batch)),
                    .m = fmax(1, (double)rows),
                    .n = fmax(1, (double)tn_hint(product->n))};
}

bool tn_tiling_pairs(const tn_gpu *gpu, const tn_product *product, int64_t rows,
                     const tn_tiling *tiling) {
    search s = new_search(gpu, product, rows);
    return tiling->form == TN_FORM_PROMPT && tn_tiling_resident_blocks(gpu, tiling) >= 2 &&
           blocks_of(&s, tiling) <= gpu->multiprocessors;
}

tn_tilings tn_rank_tilings(const tn_gpu *gpu, const tn_product *product, int64_t rows) {
    search s = new_search(gpu, product, rows);
    (product->group ? add_unpacking_tilings : add_mma_tilings)(&s);
    if (product->steps && !product->group) {
        add_persistent_tilings(&s);
        add_prompt_tilings(&s);
    }
    // Stable, so that every C library gives one order.
    tn_tiling *items = s.found.items;
    for (int i = 1; i < s.found.count; i++) {
        tn_tiling moved = items[i];
        int j = i;
        for (; j > 0 && items[j - 1].cycles > moved.cycles; j--) items[j] = items[j - 1];
        items[j] = moved;
    }
    return s.found;
}

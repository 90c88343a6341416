// The kernels that sort: for a SORT step, and to put a scatter's updates in order.
#include "backend/cuda/draft.h"
#include "backend/cuda/order.h"
#include "ir/order.h"
#include "ir/tensor.h"

enum { TILE = 1024, THREADS = 256 };
enum { FEW = 32 }; // results, which a warp takes out of a tile one by one
enum { SIFTED_KEYS = 16, SIFTED_TILE = 1024 * SIFTED_KEYS }; // of a thread, and of a block at most

typedef struct sorting {
    const tn_step *step;
    tn_dim rows, length, count; // the first `count` of each row are wanted
    tn_dim axis;                // over all the rows
    tn_expr *key;               // uint32 or uint64
    bool selects;
    tn_expr *by_radix;     // NULL, or the sizes at which a radix sort does all
    tn_dim sifted_room;    // NULL, or the items that a row keeps between passes that sift it first
    const tn_value *order; // NULL to leave the items, keys and all, in the workspace
} sorting;

static int item_bytes(const sorting *s) {
    return s->step->wide || s->key->type == TN_UINT64 ? 16 : 8;
}

// The items that a row keeps between passes.
static tn_dim row_room(const sorting *s) {
    tn_dim kept = tn_min(s->count, tn_like(s->count, TILE));
    return tn_min(s->length, tn_multiply(tn_pieces(s->length, TILE), kept));
}

static tn_kernel begin_sorting(const sorting *s, const char *name, int threads) {
    tn_kernel kernel = tn_begin_draft(s->step, name, threads);
    tn_print(&kernel.printer->text, "typedef %s tn_key;\n#define TN_ITEM_BYTES %d\n",
             tn_c_type(s->key->type), item_bytes(s));
    tn_define_size(&kernel, "TN_ROWS", s->rows);
    tn_define_size(&kernel, "TN_LENGTH", s->length);
    tn_define_size(&kernel, "TN_COUNT", s->count);
    tn_define_size(&kernel, "TN_ROOM", row_room(s));
    if (s->sifted_room) tn_define_size(&kernel, "TN_SIFTED_ROOM", s->sifted_room);
    if (s->order) {
        tn_print(&kernel.printer->text, "#define TN_HAS_ORDER\n");
        tn_define_store(&kernel, "tn_put_order", s->order);
    }
    return kernel;
}

static tn_dim unless_by_radix(const sorting *s, tn_dim blocks) {
    return s->by_radix ? tn_only_if(tn_not(s->by_radix), blocks) : blocks;
}

static void add_tile_pass(const sorting *s, tn_candidate *candidate) {
    tn_kernel kernel = begin_sorting(s, "sort_tiles", TILE);
    tn_dim span = tn_power_of_two(s->length, TILE);
    tn_define_size(&kernel, "TN_SPAN", span);
    tn_define_function(&kernel, "tn_key_at", s->axis, s->key);
    tn_dim tiles = tn_multiply(s->rows, tn_pieces(s->length, TILE));
    kernel.grid[0] = unless_by_radix(s, tn_pieces(tn_multiply(tiles, span), TILE));
    kernel.shared_bytes = 2 * TILE * item_bytes(s);
    tn_finish_draft(&kernel, "sort_tiles.cuh", candidate);
}

static void add_selecting_pass(const sorting *s, tn_candidate *candidate) {
    enum { WARPS = 4, KEYS_OF_A_WARP = 32 * 33 };
    tn_kernel kernel = begin_sorting(s, "sort_select", 32 * WARPS);
    tn_define_function(&kernel, "tn_key_at", s->axis, s->key);
    kernel.grid[0] = tn_pieces(tn_multiply(s->rows, tn_pieces(s->length, TILE)), WARPS);
    kernel.shared_bytes = WARPS * KEYS_OF_A_WARP * tn_type_bits(s->key->type) / 8;
    tn_finish_draft(&kernel, "sort_select.cuh", candidate);
}

// Taking a tile's items out one by one costs less work than sorting it, but takes longer past a
// few.
static bool selects(const tn_gpu *gpu, const sorting *s) {
    enum { SHORT_ROW = 64, MOST = 256 };
    int64_t tiles = tn_hint(tn_multiply(s->rows, tn_pieces(s->length, TILE)));
    int64_t waves = tiles / (2 * (int64_t)gpu->multiprocessors) + 1, count = s->count->high;
    return s->length->high > SHORT_ROW && count <= MOST && (count - 1) / FEW < waves &&
           (count <= FEW || count <= tn_hint(s->length) / 4);
}

// Few items wait for each pass, and many for their searches, which are fewest with two ways.
static int ways_of(const sorting *s) {
    enum { MANY_ITEMS = 1 << 18 };
    return tn_hint(tn_multiply(s->rows, row_room(s))) >= MANY_ITEMS ? 2 : 8;
}

static void add_merge_pass(const sorting *s, int pass, int64_t run, tn_candidate *candidate) {
    tn_ir *ir = s->length->ir;
    tn_dim whole = tn_size(ir, run), kept = tn_min(s->count, whole);
    tn_dim items = tn_add(tn_multiply(tn_quotient(s->length, whole), kept),
                          tn_min(tn_remainder(s->length, whole), s->count));
    tn_kernel kernel = begin_sorting(s, "sort_merge", THREADS);
    tn_print(&kernel.printer->text, "#define TN_WAYS %d\n", ways_of(s));
    tn_define_passed_size(&kernel, "TN_SOURCE", tn_size(ir, pass % 2));
    tn_define_passed_size(&kernel, "TN_ITEMS", items);
    tn_define_passed_size(&kernel, "TN_KEPT", kept);
    tn_define_passed_size(&kernel, "TN_NEXT_KEPT", tn_min(s->count, tn_size(ir, run * ways_of(s))));
    tn_define_passed_size(&kernel, "TN_RUNS", tn_pieces(s->length, run));
    tn_dim blocks = tn_pieces(tn_multiply(s->rows, items), THREADS);
    kernel.grid[0] = unless_by_radix(s, tn_only_if(tn_less(whole, s->length), blocks));
    tn_finish_draft(&kernel, "sort_merge.cuh", candidate);
}

static int64_t longest_row(const tn_step *step, tn_dim length) {
    int64_t most = step->wide ? INT64_C(1) << 40 : INT32_MAX;
    return length->high < most ? length->high : most;
}

static void add_sorting_passes(const sorting *s, tn_candidate *candidate) {
    (s->selects ? add_selecting_pass : add_tile_pass)(s, candidate);
    int64_t run = TILE;
    for (int pass = 0; run < longest_row(s->step, s->length); pass++, run *= ways_of(s))
        add_merge_pass(s, pass, run, candidate);
}

// ---- Radix sorts ----

enum { BINS = 256, TALLIES = BINS + 8 };

static int radix_keys(const sorting *s) {
    return 128 / item_bytes(s);
}

static int count_bytes(const sorting *s) {
    return s->step->wide ? 8 : 4;
}

static tn_kernel begin_radix(const sorting *s, const char *name, int threads) {
    tn_kernel kernel = begin_sorting(s, name, threads);
    tn_print(&kernel.printer->text, "#define TN_KEYS %d\n", radix_keys(s));
    tn_define_function(&kernel, "tn_key_at", s->axis, s->key);
    kernel.shared_bytes = threads * radix_keys(s) * item_bytes(s) + (threads / 32 + 1) * BINS * 4 +
                          BINS * count_bytes(s);
    return kernel;
}

// Returns the sizes that it takes, of those that are `allowed`.
static tn_expr *add_radix_of_rows(const sorting *s, tn_expr *allowed, tn_candidate *candidate) {
    int threads = 32;
    while (threads < THREADS && threads * radix_keys(s) < s->length->high) threads *= 2;
    tn_dim tile = tn_like(s->length, threads * radix_keys(s));
    tn_expr *fits = tn_and(tn_less(tn_pieces(tile, threads < THREADS ? 2 : 4), s->length),
                           tn_less_equal(s->length, tile));
    tn_kernel kernel = begin_radix(s, "sort_radix_rows", threads);
    kernel.grid[0] = tn_only_if(tn_and(allowed, fits), s->rows);
    tn_finish_draft(&kernel, "sort_radix_rows.cuh", candidate);
    return tn_and(allowed, fits);
}

static tn_expr *add_radix_of_tiles(const sorting *s, tn_expr *allowed, tn_candidate *candidate) {
    static const char *const names[] = {"sort_radix_counts", "sort_radix_sums", "sort_radix_moves"};
    tn_dim tiles = tn_pieces(s->length, (int64_t)THREADS * radix_keys(s));
    tn_dim span = tn_power_of_two(tiles, 32), tallies = tn_times(s->rows, TALLIES);
    tn_expr *takes = tn_and(allowed, tn_less(tn_like(tiles, 1), tiles));
    for (int pass = 0; pass < tn_type_bits(s->key->type) / 8 && !tn_is(takes, 0); pass++) {
        for (int phase = 0; phase < TN_COUNT(names); phase++) {
            tn_kernel kernel = begin_radix(s, names[phase], THREADS);
            tn_print(&kernel.printer->text, "#define TN_PHASE %d\n#define TN_AREAS %d\n", phase,
                     s->order ? 2 : 3);
            tn_define_size(&kernel, "TN_SPAN", span);
            tn_define_passed_size(&kernel, "TN_PASS", tn_like(tiles, pass));
            if (phase < 2) kernel.shared_bytes = TALLIES * 4;
            kernel.grid[0] =
                tn_only_if(takes, phase == 1 ? tn_pieces(tn_multiply(tallies, span), THREADS)
                                             : tn_multiply(s->rows, tiles));
            tn_finish_draft(&kernel, "sort_radix_tiles.cuh", candidate);
        }
    }
    tn_dim bytes = tn_times(tn_multiply(tallies, tn_plus(tiles, 1)), count_bytes(s));
    candidate->workspace = tn_add(candidate->workspace, tn_only_if(takes, bytes));
    return takes;
}

// They do far less work for each item, but wait longer: for a block, or for many launches.
static tn_expr *add_radix_sorts(const tn_gpu *gpu, const sorting *s, tn_candidate *candidate) {
    enum { LEAST_ITEMS = 2048 }; // for each multiprocessor
    tn_dim least = tn_size(s->length->ir, (int64_t)LEAST_ITEMS * gpu->multiprocessors);
    tn_expr *pays = tn_and(tn_less_equal(least, tn_multiply(s->rows, s->length)),
                           tn_less_equal(tn_min(s->length, tn_like(least, TILE)), s->count));
    tn_expr *of_rows = add_radix_of_rows(s, pays, candidate);
    return tn_or(of_rows, add_radix_of_tiles(s, pays, candidate));
}

static tn_candidate sorting_candidate(const tn_gpu *gpu, sorting *s, const char *label) {
    tn_dim room = tn_multiply(s->rows, row_room(s));
    tn_dim merged = tn_only_if(tn_less(tn_like(room, TILE), s->length), tn_times(room, 2));
    tn_candidate candidate = {
        label, .workspace = tn_times(s->order ? merged : tn_times(room, 3), item_bytes(s))};
    if (!s->selects) s->by_radix = add_radix_sorts(gpu, s, &candidate);
    add_sorting_passes(s, &candidate);
    return candidate;
}

// ---- Sifting ----

// It pays where most of a long row is not wanted, unless a warp can as soon select what is.
static bool sifts(const sorting *s) {
    enum { LEAST_SHRINKAGE = 4, LEAST_LENGTH = 2 * TILE };
    int64_t count = s->count->high, length = s->length->high;
    return count > FEW && count <= SIFTED_TILE / LEAST_SHRINKAGE && length >= LEAST_LENGTH &&
           length >= LEAST_SHRINKAGE * count;
}

static int sifting_threads(int64_t most_items) {
    int threads = 64;
    while (threads * SIFTED_KEYS < most_items && threads * SIFTED_KEYS < SIFTED_TILE) threads *= 2;
    return threads;
}

// A row has `items`, or none if an earlier pass has finished it.
static void add_sifting_pass(const sorting *s, int pass, tn_dim items, int threads,
                             tn_candidate *candidate) {
    tn_kernel kernel = begin_sorting(s, "sort_sift", threads);
    tn_print(&kernel.printer->text, "#define TN_KEYS %d\n#define TN_IS_FIRST %d\n", SIFTED_KEYS,
             pass == 0);
    tn_define_function(&kernel, "tn_key_at", s->axis, s->key);
    tn_define_passed_size(&kernel, "TN_SOURCE", tn_size(items->ir, 1 - pass % 2));
    tn_define_passed_size(&kernel, "TN_ITEMS", items);
    kernel.grid[0] = tn_multiply(s->rows, tn_pieces(items, (int64_t)threads * SIFTED_KEYS));
    kernel.shared_bytes = 4 * (32 + tn_type_bits(s->key->type) / 8 * BINS);
    tn_finish_draft(&kernel, "sort_sift.cuh", candidate);
}

// All its kernels are told of the rows that sifting leaves.
static tn_candidate sifting_candidate(sorting s) {
    tn_dim items = s.length, one = tn_like(items, 1);
    int64_t most_items = longest_row(s.step, items);
    s.length = s.count;
    s.selects = false;
    s.sifted_room = tn_multiply(tn_pieces(items, SIFTED_TILE), s.count);
    tn_dim room = tn_add(tn_times(row_room(&s), 2), tn_times(s.sifted_room, 3));
    tn_candidate candidate = {"sifting",
                              .workspace = tn_times(tn_multiply(s.rows, room), item_bytes(&s))};
    tn_expr *goes_on = tn_less_equal(one, s.count);
    for (int pass = 0; most_items; pass++) {
        add_sifting_pass(&s, pass, tn_only_if(goes_on, items), sifting_threads(most_items),
                         &candidate);
        tn_dim tiles = tn_pieces(items, SIFTED_TILE);
        goes_on = tn_less(one, tiles);
        items = tn_multiply(tiles, s.count);
        most_items =
            most_items > SIFTED_TILE ? tn_divide_up(most_items, SIFTED_TILE) * s.count->high : 0;
    }
    add_sorting_passes(&s, &candidate);
    return candidate;
}

// ---- Steps ----

void tn_cuda_sort_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    tn_ir *ir = step->outputs.items[0]->ir;
    tn_dims shape = step->node->inputs.items[0]->shape;
    sorting s = {step,
                 shape.at[0],
                 shape.at[1],
                 step->node->outputs.items[0]->shape.at[1],
                 tn_axis(0, tn_volume(ir, shape)),
                 .order = step->outputs.items[0]};
    s.key = tn_order_key(tn_load_at(step->inputs.items[0], s.axis));
    if (step->node->descending) s.key = tn_not(s.key);
    s.selects = selects(gpu, &s);
    TN_PUSH(ir->arena, *candidates,
            sifts(&s) ? sifting_candidate(s)
                      : sorting_candidate(gpu, &s, s.selects ? "selection" : "sort"));
}

bool tn_scatter_needs_order(const tn_step *step) {
    if (step->node->combine == TN_GIVEN) return step->offset->holds & TN_HAS_LOAD;
    return tn_is_float(step->outputs.items[0]->type);
}

void tn_cuda_ordered_scatter_candidates(const tn_gpu *gpu, const tn_step *step,
                                        tn_candidates *candidates) {
    tn_value *output = step->outputs.items[0];
    tn_ir *ir = output->ir;
    tn_dim updates = tn_volume(ir, step->domain);
    sorting s = {step, tn_size(ir, 1), updates, updates, .axis = tn_axis(0, updates)};
    tn_dims index = tn_unflatten(s.axis, step->domain);
    s.key = tn_cast(tn_substitute(step->offset, index), step->wide ? TN_UINT64 : TN_UINT32);
    tn_candidate candidate = sorting_candidate(gpu, &s, "ordered scatter");

    tn_kernel kernel = begin_sorting(&s, "ordered_scatter", THREADS);
    tn_define_combine(&kernel, step->node->combine, step->body->type);
    tn_define_function(&kernel, "tn_update", s.axis, tn_substitute(step->body, index));
    tn_define_load(&kernel, "tn_old", output);
    tn_define_store(&kernel, "tn_output", output);
    kernel.grid[0] = tn_pieces(updates, THREADS);
    tn_finish_draft(&kernel, "ordered_scatter.cuh", &candidate);
    TN_PUSH(ir->arena, *candidates, candidate);
}

// Candidates for a convolution with one filter for each channel, from depthwise.cuh.
#include <math.h>

#include "backend/cuda/draft.h"

enum {
    THREADS = 128,
    LIGHT_REGISTERS = 104,
    MOST_REGISTERS = 200,
    MOST_READ = 256,
    CANDIDATES = 6
};

// What one thread makes.
typedef struct tile {
    int lanes, height, width;
    double cycles;
} tile;

typedef TN_VECTOR(tile) tiles;

static tn_dim threads_for(const tn_step *step, const tile *t) {
    tn_dims out = step->node->outputs.items[0]->shape;
    tn_dim count = tn_multiply(tn_pieces(out.at[1], t->height), tn_pieces(out.at[2], t->width));
    return tn_multiply(tn_multiply(out.at[0], count), tn_pieces(out.at[3], t->lanes));
}

// ---- Which tiles to time ----

static double span(const tn_window *window, int axis, int pixels) {
    return (pixels - 1) * (double)window->stride[axis] +
           (double)(window->size[axis] - 1) * (double)window->dilation[axis] + 1;
}

static double registers_for(const tn_step *step, const tile *t) {
    return ((double)tn_hint(step->depth) + t->height * t->width) * t->lanes + 32;
}

// How many blocks a multiprocessor must have room for, which keeps a light tile light.
static int resident_blocks(const tn_step *step, const tile *t) {
    return registers_for(step, t) <= LIGHT_REGISTERS ? 4 : 2;
}

// Only to rank by; INFINITY if the tile does not fit a thread.
static double estimate(const tn_gpu *gpu, const tn_step *step, const tile *t) {
    const tn_window *window = &step->node->window;
    double taps = (double)(window->size[0] * window->size[1]), pixels = t->height * t->width;
    double read = span(window, 0, t->height) * span(window, 1, t->width);
    double registers = registers_for(step, t);
    if (registers > MOST_REGISTERS || read > MOST_READ) return INFINITY;
    double loads = fmin(read, taps * pixels) + taps, ending = step->body ? tn_cost(step->body) : 0;
    double instructions =
        40 + loads * (3 + t->lanes) + pixels * (4 + t->lanes * (taps + ending + 1));
    double warps = (double)tn_hint(threads_for(step, t)) / 32 / (4.0 * gpu->multiprocessors);
    // A scheduler with few warps waits on them, and each wave of warps waits once for memory.
    return instructions * fmax(warps, 2) + 600 * ceil(warps / floor(512 / registers));
}

// Estimates err alike for like tiles, so the list holds few of each sort.
static bool has_enough_like(const tn_step *step, const tiles *chosen, const tile *t) {
    int as_heavy = 0, as_wide = 0;
    for (int i = 0; i < chosen->count; i++) {
        const tile *other = &chosen->items[i];
        if (resident_blocks(step, other) != resident_blocks(step, t)) continue;
        as_heavy++;
        as_wide += other->lanes == t->lanes;
    }
    return as_heavy >= CANDIDATES / 2 || as_wide >= CANDIDATES / 3;
}

static tiles likeliest_tiles(const tn_gpu *gpu, const tn_step *step) {
    static const int shapes[][2] = {{1, 1}, {1, 2}, {2, 1}, {2, 2}, {1, 4}, {4, 1},
                                    {2, 4}, {1, 7}, {8, 1}, {4, 4}, {2, 7}, {1, 16}};
    tn_arena *arena = step->depth->ir->arena;
    tiles all = {0}, chosen = {0};
    for (int lanes = 128 / tn_type_bits(step->views[0].value->storage); lanes; lanes /= 2) {
        for (int i = 0; step->node->window.groups % lanes == 0 && i < TN_COUNT(shapes); i++) {
            tile t = {.lanes = lanes, .height = shapes[i][0], .width = shapes[i][1]};
            t.cycles = estimate(gpu, step, &t);
            TN_PUSH(arena, all, t);
        }
    }
    while (all.count && chosen.count < CANDIDATES) {
        tile *best = all.items;
        for (tile *t = all.items; t < all.items + all.count; t++)
            if (t->cycles < best->cycles) best = t;
        if (isinf(best->cycles)) break;
        if (!has_enough_like(step, &chosen, best)) TN_PUSH(arena, chosen, *best);
        best->cycles = INFINITY;
    }
    return chosen;
}

// ---- The kernel ----

static void print_widen(tn_printer *p, tn_type storage) {
    tn_print(&p->text, "typedef %s tn_stored;\n", tn_c_storage(storage));
    tn_print(&p->text, "TN_DEVICE float tn_widen(tn_stored x) { return %s; }\n",
             tn_from_storage(p, storage, "x"));
}

// The bias, the epilogue and the store, for one pixel's lanes.
static void print_finish(tn_printer *p, const tn_step *step, int lanes) {
    const tn_value *output = step->outputs.items[0];
    tn_dims axes = tn_axes(step->domain);
    tn_expr *given = tn_given(p->ir, TN_FLOAT32), *result = given;
    if (step->bias) result = tn_add(result, tn_load_at(step->bias, axes.at[2]));
    if (step->body) result = tn_replace(step->body, given, result);
    const char *type =
        tn_format(p->ir->arena, "tn_vector<%s, %d>", tn_c_storage(output->storage), lanes);
    tn_begin_function(p, "TN_DEVICE void tn_finish(const tn_arguments *args, tn_index row, "
                         "tn_index column, const float *sums)");
    tn_bind(p, axes.at[1], "row");
    tn_bind(p, given, "sums[lane]");
    tn_line(p, "%s result;", type);
    tn_open_lanes(p, (tn_lanes){.axis = axes.at[2], .first = "column", .width = lanes}, &result, 1);
    tn_line(p, "result.at[lane] = %s;", tn_to_storage(p, output, tn_emit(p, result)));
    tn_close(p);
    tn_line(p, "*(%s *)(%s + row * TN_CHANNELS + column) = result;", type,
            tn_buffer_name(p, output));
    tn_end_function(p);
}

static void print_axis(tn_kernel *kernel, const tn_node *node, int axis, int pixels) {
    const tn_window *window = &node->window;
    const char *const names[] = {"TILE", "TAPS", "STRIDE", "DILATION", "IN", "OUT", "PAD"};
    const int64_t numbers[] = {pixels, window->size[axis], window->stride[axis],
                               window->size[axis] > 1 ? window->dilation[axis] : 1};
    const tn_dim sizes[] = {node->inputs.items[0]->shape.at[axis + 1],
                            node->outputs.items[0]->shape.at[axis + 1], node->sizes.items[axis]};
    tn_printer *p = kernel->printer;
    for (int i = 0; i < TN_COUNT(names); i++) {
        const char *name = tn_format(p->ir->arena, "TN_%s_%c", names[i], "HW"[axis]);
        if (i < TN_COUNT(numbers))
            tn_print(&p->text, "#define %s %lld\n", name, (long long)numbers[i]);
        else
            tn_define_size(kernel, name, sizes[i - TN_COUNT(numbers)]);
    }
}

static tn_candidate depthwise_candidate(const tn_step *step, const tile *t) {
    const tn_node *node = step->node;
    const tn_value *input = step->views[0].value, *weights = step->views[1].value;
    tn_kernel kernel = tn_begin_draft(step, "depthwise", THREADS);
    tn_printer *p = kernel.printer;
    tn_define_course(&kernel);
    tn_print(&p->text, "#define TN_CHANNELS %lld\n", (long long)node->window.groups);
    tn_print(&p->text, "#define TN_LANES %d\n", t->lanes);
    tn_print(&p->text, "#define TN_RESIDENT_BLOCKS %d\n", resident_blocks(step, t));
    tn_print(&p->text, "#define TN_WEIGHTS_FIXED %d\n", weights->fixed);
    tn_print(&p->text, "#define TN_INPUT args->slot[%d].pointer\n", tn_value_slot(p, input));
    tn_print(&p->text, "#define TN_WEIGHTS args->slot[%d].pointer\n", tn_value_slot(p, weights));
    tn_define_size(&kernel, "TN_IMAGES", node->inputs.items[0]->shape.at[0]);
    print_axis(&kernel, node, 0, t->height);
    print_axis(&kernel, node, 1, t->width);
    print_widen(p, input->storage);
    print_finish(p, step, t->lanes);
    kernel.grid[0] = tn_pieces(threads_for(step, t), THREADS);
    tn_candidate candidate = {.label = tn_format(p->ir->arena, "depthwise %dx%d of %d channels",
                                                 t->height, t->width, t->lanes)};
    tn_finish_draft(&kernel, "depthwise.cuh", &candidate);
    return candidate;
}

void tn_cuda_depthwise_candidates(const tn_gpu *gpu, const tn_step *step,
                                  tn_candidates *candidates) {
    const tn_window *window = &step->node->window;
    if (window->stride[0] > MOST_READ || window->stride[1] > MOST_READ) return;
    tiles chosen = likeliest_tiles(gpu, step);
    for (int i = 0; i < chosen.count; i++)
        TN_PUSH(step->depth->ir->arena, *candidates, depthwise_candidate(step, &chosen.items[i]));
}

// Candidates for a convolution with one filter for each channel, from depthwise.cuh and, for wide
// windows, depthwise_mma.cuh.
#include <math.h>

#include "backend/cuda/draft.h"
#include "ir/tensor.h"

enum {
    THREADS = 128,
    LIGHT_REGISTERS = 104,
    MOST_REGISTERS = 200,
    MOST_READ = 256,
    MOST_HELD_TAPS = 128,
    FEW_TAPS = 9, // up to this many, memory is the limit even without tensor cores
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

// The part of the window that a thread takes at a time.
static tn_window pass_of(const tn_step *step) {
    tn_window window = step->node->window;
    if (window.size[0] * window.size[1] > MOST_HELD_TAPS) window.size[0] = 1;
    return window;
}

static double registers_for(const tn_step *step, const tile *t) {
    tn_window pass = pass_of(step);
    return ((double)(pass.size[0] * pass.size[1]) + t->height * t->width) * t->lanes + 32;
}

// How many blocks a multiprocessor must have room for, which keeps a light tile light.
static int resident_blocks(const tn_step *step, const tile *t) {
    return registers_for(step, t) <= LIGHT_REGISTERS ? 4 : 2;
}

// Only to rank by; INFINITY if the tile does not fit a thread.
static double estimate(const tn_gpu *gpu, const tn_step *step, const tile *t) {
    tn_window pass = pass_of(step);
    double taps = (double)(pass.size[0] * pass.size[1]), pixels = t->height * t->width;
    double read = span(&pass, 0, t->height) * span(&pass, 1, t->width);
    double registers = registers_for(step, t);
    if (registers > MOST_REGISTERS || read > MOST_READ) return INFINITY;
    double loads = fmin(read, taps * pixels) + taps, ending = step->body ? tn_cost(step->body) : 0;
    double passes = (double)tn_hint(step->depth) / taps;
    double instructions = 40 + passes * (loads * (3 + t->lanes) + pixels * t->lanes * taps) +
                          pixels * (4 + t->lanes * (ending + 1));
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
    tn_print(&p->text, "#define TN_CODES %d\n", tn_is_integer(storage));
    tn_print(&p->text, "TN_DEVICE float tn_widen(tn_stored x) { return %s; }\n",
             tn_from_storage(p, storage, "x"));
}

static void print_bias(tn_kernel *kernel, const tn_step *step) {
    tn_dim channel = tn_axis(0, step->domain.at[2]);
    tn_define_function(kernel, "tn_bias", channel,
                       step->bias ? tn_load_at(step->bias, channel)
                                  : tn_number(channel->ir, TN_FLOAT32, 0));
}

// The epilogue and the store, for one pixel's lanes, and first the bias if it is still to add.
static void print_finish(tn_printer *p, const tn_step *step, int lanes, bool adds_bias) {
    const tn_value *output = step->outputs.items[0];
    tn_dims axes = tn_axes(step->domain);
    tn_expr *given = tn_given(p->ir, TN_FLOAT32), *result = given;
    if (step->bias && adds_bias) result = tn_add(result, tn_load_at(step->bias, axes.at[2]));
    if (step->body) result = tn_replace(step->body, given, result);
    const char *type =
        tn_format(p->ir->arena, "tn_vector<%s, %d>", tn_c_storage(output->storage), lanes);
    tn_begin_function(p, "TN_DEVICE void tn_finish(const tn_arguments *args, tn_index row, "
                         "tn_index column, const float *sums)");
    tn_bind(p, axes.at[1], "row");
    tn_bind(p, given, "sums[lane]");
    tn_line(p, "%s result;", type);
    tn_open_lanes(p, (tn_lanes){.axis = axes.at[2], .first = "column", .width = lanes}, &result, 1);
    tn_line(p, "result.at[lane] = %s;", tn_emit_stored(p, output, result));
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

static void print_slices(tn_kernel *kernel, const tn_node *node) {
    tn_slicing slicing = tn_slicing_of(node);
    tn_print(&kernel->printer->text,
             "#define TN_TAPS_D %lld\n#define TN_STRIDE_D %lld\n#define TN_DILATION_D %lld\n",
             (long long)slicing.taps, (long long)slicing.stride, (long long)slicing.dilation);
    tn_define_size(kernel, "TN_IN_D", slicing.in);
    tn_define_size(kernel, "TN_OUT_D", slicing.out);
    tn_define_size(kernel, "TN_PAD_D", slicing.padding);
}

// What both templates are told.
static tn_kernel begin_depthwise(const tn_step *step, const tile *t, int threads, int resident) {
    const tn_node *node = step->node;
    const tn_value *input = step->views[0].value, *weights = step->views[1].value;
    tn_kernel kernel = tn_begin_draft(step, "depthwise", threads);
    tn_printer *p = kernel.printer;
    tn_define_course(&kernel);
    tn_print(&p->text, "#define TN_CHANNELS %lld\n", (long long)node->window.groups);
    tn_print(&p->text, "#define TN_LANES %d\n", t->lanes);
    tn_print(&p->text, "#define TN_RESIDENT_BLOCKS %d\n", resident);
    tn_print(&p->text, "#define TN_WEIGHTS_FIXED %d\n",
             weights->fixed && (!step->bias || step->bias->fixed));
    tn_print(&p->text, "#define TN_PIXEL %lld\n", (long long)tn_hint(step->views[0].strides[0]));
    tn_print(&p->text, "#define TN_INPUT ((const tn_stored *)args->slot[%d].pointer + %lld)\n",
             tn_value_slot(p, input), (long long)tn_hint(step->views[0].offset));
    tn_print(&p->text, "#define TN_WEIGHTS args->slot[%d].pointer\n", tn_value_slot(p, weights));
    tn_define_size(&kernel, "TN_IMAGES", node->outputs.items[0]->shape.at[0]);
    print_axis(&kernel, node, 0, t->height);
    print_axis(&kernel, node, 1, t->width);
    print_widen(p, input->storage);
    return kernel;
}

static tn_candidate depthwise_candidate(const tn_step *step, const tile *t) {
    tn_kernel kernel = begin_depthwise(step, t, THREADS, resident_blocks(step, t));
    print_slices(&kernel, step->node);
    tn_print(&kernel.printer->text, "#define TN_PASS_ROWS %lld\n",
             (long long)pass_of(step).size[0]);
    print_finish(kernel.printer, step, t->lanes, true);
    kernel.grid[0] = tn_pieces(threads_for(step, t), THREADS);
    tn_candidate candidate = {.label = tn_format(step->depth->ir->arena,
                                                 "depthwise %dx%d of %d channels", t->height,
                                                 t->width, t->lanes)};
    tn_finish_draft(&kernel, "depthwise.cuh", &candidate);
    return candidate;
}

// ---- On tensor cores ----

// What one block makes, as named in depthwise_mma.cuh.
typedef struct patches {
    int count, height, width; // in quads
    int octets, threads;
} patches;

static int reach(const tn_window *window, int axis) {
    return ((int)span(window, axis, 1) + 2) / 2;
}

static bool suits_tensor_cores(const tn_step *step) {
    const tn_window *window = &step->node->window;
    return tn_type_bits(step->views[0].value->storage) == 16 && window->groups % 8 == 0 &&
           !tn_has_slices(step->node) && window->stride[0] == 1 && window->stride[1] == 1 &&
           window->size[0] * window->size[1] > FEW_TAPS &&
           span(window, 0, 1) * span(window, 1, 1) <= MOST_READ;
}

// The least number from x on that leaves this remainder of 8, so that neighbours are in other
// banks.
static int staggered(int x, int remainder) {
    return x + (remainder - x % 8 + 8) % 8;
}

static tn_dim blocks_for(const tn_step *step, patches t) {
    tn_dims out = step->node->outputs.items[0]->shape;
    tn_dim each =
        tn_multiply(tn_pieces(out.at[1], 2 * t.height), tn_pieces(out.at[2], 2 * t.width));
    return tn_multiply(tn_pieces(tn_multiply(out.at[0], each), t.count),
                       tn_pieces(out.at[3], 8 * t.octets));
}

static void offer_patches(const tn_gpu *gpu, const tn_step *step, patches t,
                          tn_candidates *candidates) {
    const tn_window *window = &step->node->window;
    tn_arena *arena = step->depth->ir->arena;
    int down = reach(window, 0), across = reach(window, 1);
    int read = (t.height + down - 1) * (t.width + across - 1), sums = 2 * t.height * t.width;
    int patch_pitch = t.count > 2 ? staggered(read, 4) : read;
    int plane_pitch = staggered(t.count * (patch_pitch > sums ? patch_pitch : sums), 8 / t.octets);
    int table = (2 * down + 1) * (4 * ((across + 1) / 2) + 1) + 2;
    int bytes = 4 * t.octets * (16 * plane_pitch + 4 * table);
    int fetching = 16 * t.count * (int)tn_divide_up((int64_t)read * t.octets, t.threads);
    int multiplying = down * (across + across % 2) + 4 * t.height + 4;
    int registers = 24 + (fetching > multiplying ? fetching : multiplying);
    int resident = tn_blocks_by_shared_bytes(gpu, bytes);
    if (resident > 65536 / t.threads / registers) resident = 65536 / t.threads / registers;
    const char *label = tn_format(arena, "depthwise mma %dx%dx%d of %d channels, %d warps", t.count,
                                  2 * t.height, 2 * t.width, 8 * t.octets, t.threads / 32);
    if (!resident || registers > MOST_REGISTERS || tn_is_offered(candidates, label)) return;

    tn_kernel kernel = begin_depthwise(step, &(tile){8, t.height, t.width, 0}, t.threads, resident);
    print_bias(&kernel, step);
    print_finish(kernel.printer, step, 8, false);
    tn_print(&kernel.printer->text,
             "constexpr int TN_PATCHES = %d, TN_OCTETS = %d, TN_SHARED_BYTES = %d;\n"
             "constexpr int TN_PATCH_PITCH = %d, TN_PLANE_PITCH = %d;\n"
             "#define TN_MMA tn_mma_%s\n",
             t.count, t.octets, bytes, patch_pitch, plane_pitch,
             step->views[0].value->storage == TN_BFLOAT16 ? "bfloat16" : "float16");
    kernel.grid[0] = blocks_for(step, t);
    kernel.shared_bytes = bytes;
    tn_candidate candidate = {.label = label};
    tn_finish_draft(&kernel, "depthwise_mma.cuh", &candidate);
    TN_PUSH(arena, *candidates, candidate);
}

// How many quads, at most `most`, cover the pixels in equal rounds with least left over.
static int even_share(tn_dim pixels, int most) {
    if (!tn_known(pixels, NULL) || tn_is(pixels, 0)) return most;
    int64_t quads = tn_divide_up(tn_hint(pixels), 2);
    return (int)tn_divide_up(quads, tn_divide_up(quads, most));
}

static void offer_tensor_cores(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    tn_dims out = step->node->outputs.items[0]->shape;
    int count = 1;
    while (count < 4 && tn_hint(out.at[2]) <= 16 / count) count *= 2;
    // The most quads down, the octets and the threads. Later ones are for fewer pixels.
    static const int forms[][3] = {{8, 4, 256}, {8, 2, 256}, {8, 4, 512}, {4, 2, 256}};
    for (int i = 0; i < TN_COUNT(forms); i++)
        offer_patches(gpu, step,
                      (patches){count, even_share(out.at[1], forms[i][0]),
                                even_share(out.at[2], 16 / count), forms[i][1], forms[i][2]},
                      candidates);
}

void tn_cuda_depthwise_candidates(const tn_gpu *gpu, const tn_step *step,
                                  tn_candidates *candidates) {
    const tn_window *window = &step->node->window;
    if (window->stride[0] > MOST_READ || window->stride[1] > MOST_READ) return;
    if (suits_tensor_cores(step)) offer_tensor_cores(gpu, step, candidates);
    tiles chosen = likeliest_tiles(gpu, step);
    for (int i = 0; i < chosen.count; i++)
        TN_PUSH(step->depth->ir->arena, *candidates, depthwise_candidate(step, &chosen.items[i]));
}

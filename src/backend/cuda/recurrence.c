// The kernel for a RECURRENCE step, from recurrence.cuh.
#include "backend/cuda/recurrence.h"

#include "backend/cuda/draft.h"
#include "backend/source/spelling.h"
#include "ir/tensor.h"

enum {
    MOST_ROWS = 8,     // items of the batch, in a cluster
    LONE_UNITS = 64,   // that one block holds in float32
    SHARED_UNITS = 32, // that each block of a cluster takes
    HELD_DEPTH = 256,  // of a unit's weights in registers; a cluster then has 8 blocks
};

// The axes of the domain.
enum { STEP, LAYER, DIRECTION, ITEM, UNIT };

int tn_widest_recurrence(const tn_gpu *gpu, int bits) {
    return (gpu->has_wgmma ? HELD_DEPTH : LONE_UNITS) * 32 / bits;
}

typedef struct layer {
    const tn_step *step;
    int width, gates, count;
    tn_expr *next[2]; // each layer of the state
    tn_exprs fetched; // the loads that can be made a step ahead
} layer;

static bool find_plain_load(void *state, tn_expr *x) {
    tn_exprs *found = state;
    if (x->op != TN_LOAD_AT || x->args[0]->holds & (TN_HAS_LOAD | TN_HAS_CHECK))
        return x->holds & TN_HAS_LOAD && x->op != TN_CHOOSE && x->op != TN_REDUCE;
    for (int i = 0; i < found->count; i++)
        if (found->items[i] == x) return false;
    if (tn_type_bits(x->value->storage) >= 8) TN_PUSH(x->ir->arena, *found, x);
    return false;
}

static layer read_layer(const tn_step *step) {
    tn_dims domain = step->domain, at = tn_axes(domain);
    layer l = {step, (int)domain.at[UNIT]->low, .count = (int)domain.at[LAYER]->low};
    l.gates = (int)step->inputs.items[1]->shape.at[1]->low / l.width;
    for (int i = 0; i < l.count; i++) {
        l.next[i] = tn_substitute(step->body, tn_dims_set(at, LAYER, tn_like(at.at[LAYER], i)));
        tn_visit(l.next[i], find_plain_load, &l.fetched);
    }
    return l;
}

static void begin_at_place(tn_printer *p, const layer *l, const char *head, const char *more) {
    static const char *const names[] = {
        [STEP] = "step", [DIRECTION] = "direction", [ITEM] = "item", [UNIT] = "unit"};
    tn_begin_function(p,
                      "TN_DEVICE %s(const tn_arguments *args, tn_index step, tn_index direction, "
                      "tn_index item, tn_index unit%s)",
                      head, more);
    for (int k = 0; k < TN_COUNT(names); k++)
        if (names[k]) tn_bind(p, tn_axes(l->step->domain).at[k], names[k]);
}

// They stay as they are stored, so that nothing waits for them until they are needed.
static void print_fetch(tn_printer *p, const layer *l) {
    tn_print(&p->text, "struct tn_fetched {");
    for (int i = 0; i < l->fetched.count; i++)
        tn_print(&p->text, " %s x%d;", tn_c_storage(l->fetched.items[i]->value->storage), i);
    tn_print(&p->text, " };\n");
    begin_at_place(p, l, "tn_fetched tn_fetch", "");
    tn_line(p, "tn_fetched fetched;");
    for (int i = 0; i < l->fetched.count; i++) {
        tn_expr *load = l->fetched.items[i];
        const char *offset = tn_emit(p, load->args[0]);
        tn_line(p, "fetched.x%d = %s[%s];", i, tn_buffer_name(p, load->value), offset);
    }
    tn_line(p, "return fetched;");
    tn_end_function(p);
}

static void print_advance(tn_printer *p, const layer *l) {
    tn_arena *arena = p->ir->arena;
    begin_at_place(p, l, "void tn_advance",
                   ", const tn_fetched &fetched, const float *sums, float *state");
    for (int i = 0; i < l->count; i++) tn_line(p, "const float old%d = state[%d];", i, i);
    for (int i = 0; i < l->gates + l->count; i++)
        tn_bind(p, tn_numbered_given(p->ir, i),
                i < l->gates ? tn_format(arena, "sums[%d]", i)
                             : tn_format(arena, "old%d", i - l->gates));
    for (int i = 0; i < l->fetched.count; i++) {
        tn_expr *load = l->fetched.items[i];
        const char *element =
            tn_from_storage(p, load->value->storage, tn_format(arena, "fetched.x%d", i));
        tn_bind(p, load, tn_format(arena, "((%s)%s)", tn_c_type(load->type), element));
    }
    for (int i = 0; i < l->count; i++) tn_line(p, "state[%d] = %s;", i, tn_emit(p, l->next[i]));
    tn_end_function(p);
}

// Of each block in a cluster.
static int shared_units(const layer *l) {
    return l->width <= HELD_DEPTH ? SHARED_UNITS : 2 * SHARED_UNITS;
}

static int blocks_of(const tn_gpu *gpu, const layer *l) {
    bool is_alone = l->width <= LONE_UNITS || !gpu->has_wgmma;
    return is_alone ? 1 : (int)tn_divide_up(l->width, shared_units(l));
}

static tn_dim clusters_of(const layer *l, int rows) {
    tn_dims domain = l->step->domain;
    return tn_multiply(domain.at[DIRECTION], tn_pieces(domain.at[ITEM], rows));
}

// It runs only if it `suits`.
static void add_kernel(const layer *l, int blocks, int rows, tn_expr *suits,
                       tn_candidate *candidate) {
    enum { WARP = 32, BARRIER_BYTES = 16 };
    const tn_step *step = l->step;
    tn_value *weights = step->inputs.items[1];
    int bytes = tn_type_bits(weights->storage) / 8, team = 2 * bytes;
    int warps = (int)tn_divide_up((int64_t)(blocks > 1 ? shared_units(l) : l->width) * team, WARP);
    int depth = (int)tn_divide_up(l->width, shared_units(l)) * shared_units(l);
    int held = depth < HELD_DEPTH ? depth : HELD_DEPTH, hidden_bytes = rows * depth * bytes;
    tn_kernel kernel = tn_begin_draft(step, "recurrence", warps * WARP);
    tn_printer *p = kernel.printer;
    tn_print(&p->text,
             "#define TN_BLOCKS %d\n"
             "constexpr int TN_ROWS = %d, TN_WIDTH = %d, TN_GATES = %d, TN_LAYERS = %d;\n"
             "constexpr int TN_DIRECTIONS = %d, TN_HIDDEN_BYTES = %d, TN_WEIGHTS_FIXED = %d;\n"
             "constexpr int TN_DEPTH = %d, TN_HELD_DEPTH = %d;\n",
             blocks, rows, l->width, l->gates, l->count, (int)step->domain.at[DIRECTION]->low,
             hidden_bytes, weights->fixed, depth, held);
    if (weights->storage != TN_FLOAT32)
        tn_print(&p->text, "#define TN_MMA tn_mma_%s\n#define TN_PACK tn_pack_%s\n",
                 tn_type_name(weights->storage), tn_type_name(weights->storage));
    tn_define_size(&kernel, "TN_STEPS", step->domain.at[STEP]);
    tn_define_size(&kernel, "TN_BATCH", step->domain.at[ITEM]);
    tn_define_load(&kernel, "tn_initial", step->inputs.items[0]);
    tn_print(&p->text, "#define TN_WEIGHTS args->slot[%d].pointer\n", tn_value_slot(p, weights));
    tn_define_store(&kernel, "tn_put", step->outputs.items[0]);
    print_fetch(p, l);
    print_advance(p, l);
    kernel.grid[0] = tn_only_if(suits, tn_times(clusters_of(l, rows), blocks));
    kernel.shared_bytes = 2 * hidden_bytes + BARRIER_BYTES +
                          (depth - held) * (l->gates + l->gates % 2) * shared_units(l) * bytes;
    if (blocks > 1) {
        kernel.cluster[0] = blocks;
        kernel.cluster[1] = kernel.cluster[2] = 1;
    }
    tn_finish_draft(&kernel, "recurrence.cuh", candidate);
}

// In float32, steps are soonest over with the fewest rows to a cluster that let all clusters run at
// once. Large clusters cannot use every multiprocessor.
void tn_cuda_recurrence_candidates(const tn_gpu *gpu, const tn_step *step,
                                   tn_candidates *candidates) {
    tn_ir *ir = step->body->ir;
    layer l = read_layer(step);
    int blocks = blocks_of(gpu, &l), usable = gpu->multiprocessors - (blocks > 2) * 2 * blocks;
    tn_dim room = tn_size(ir, usable > 2 * blocks ? usable / blocks : 2);
    bool of_floats = step->inputs.items[1]->storage == TN_FLOAT32;
    tn_candidate candidate = {.label = of_floats ? "resident weights" : "resident weights mma"};
    tn_expr *is_left = tn_boolean(ir, true);
    for (int rows = 1; of_floats && rows < MOST_ROWS; rows *= 2) {
        add_kernel(&l, blocks, rows, tn_and(is_left, tn_less_equal(clusters_of(&l, rows), room)),
                   &candidate);
        is_left = tn_less(room, clusters_of(&l, rows));
    }
    add_kernel(&l, blocks, MOST_ROWS, is_left, &candidate);
    TN_PUSH(ir->arena, *candidates, candidate);
}

// A loop carries its state as the model declares it, so a recurrent layer in 16 bits would begin
// each iteration with a step that narrows it. The loop carries a narrow twin instead, which the
// kernel that makes the state can write.
#include "passes/pass.h"

static int place_among(tn_values values, const tn_value *value) {
    int place = values.count - 1;
    while (place >= 0 && values.items[place] != value) place--;
    return place;
}

// Those read any run of a larger value where it lies.
static bool is_only_multiplied(const tn_pass *pass, const tn_value *x) {
    tn_nodes readers = tn_readers(pass, x);
    for (int i = 0; i < readers.count; i++) {
        const tn_node *reader = readers.items[i];
        if (!reader || !reader->outputs.count) return false;
        const tn_value *next = reader->outputs.items[0];
        if (tn_is_transparent(next)
                ? !is_only_multiplied(pass, next)
                : reader->primitive != TN_MATMUL_NODE || reader->packing.group ||
                      reader->part_alignment || reader->inputs.items[0] != x)
            return false;
    }
    return true;
}

// Whether the load takes the first half of its value, or more, in order.
static bool takes_the_start(const tn_value *copy, tn_expr *load) {
    tn_ir *ir = copy->ir;
    return tn_loads_in_place(copy, load) &&
           tn_is(tn_less_equal(tn_volume(ir, load->value->shape),
                               tn_times(tn_volume(ir, copy->shape), 2)),
                 1);
}

// The pass's table has each parameter's twin.
static void read_twin(tn_pass *pass, const tn_node *node) {
    tn_value *copy = node->outputs.items[0];
    tn_expr *load = node->body;
    if (!copy->pinned || copy->type != TN_FLOAT32 || tn_type_bits(copy->storage) != 16 ||
        load->op != TN_LOAD || load->value->type != TN_FLOAT32 || !node->block->parent)
        return;
    int place = place_among(node->block->parameters, load->value);
    if (place < 0 || !tn_is_map(node->block->results.items[place]) ||
        !takes_the_start(copy, load) || !is_only_multiplied(pass, copy))
        return;
    tn_value *twin = tn_pointer_get(tn_pass_table(pass), load->value);
    if (!twin) twin = tn_new_value(pass->ir, copy->storage, load->value->shape);
    if (twin->type != copy->storage) return;
    tn_pointer_set(tn_pass_table(pass), load->value, twin);
    tn_replace_value(pass, copy,
                     tn_map(TN_FLOAT32, copy->shape, tn_load(twin, tn_load_index(load))));
}

// Moves the last value to `place`.
static void move_up(tn_values *values, int place) {
    tn_value *last = values->items[values->count - 1];
    for (int i = values->count - 1; i > place; i--) values->items[i] = values->items[i - 1];
    values->items[place] = last;
}

static tn_value *narrowed(tn_value *x, tn_type type) {
    return tn_pinned_copy(tn_convert_value(x, type), type);
}

static void carry_twins(tn_pass *pass, tn_node *loop) {
    tn_ir *ir = pass->ir;
    tn_block *body = loop->blocks[0];
    for (int i = 0, count = body->parameters.count; i < count; i++) {
        tn_value *twin = tn_pointer_get(tn_pass_table(pass), body->parameters.items[i]);
        if (!twin) continue;
        int place = body->parameters.count;
        TN_PUSH(ir->arena, body->parameters, twin);
        TN_PUSH(ir->arena, loop->inputs, narrowed(loop->inputs.items[i], twin->type));
        tn_new_output(ir, loop, twin->type, loop->outputs.items[i]->shape);
        move_up(&loop->outputs, place);
        ir->block = body;
        TN_PUSH(ir->arena, body->results, narrowed(body->results.items[i], twin->type));
        move_up(&body->results, place);
        ir->block = loop->block;
    }
}

void tn_carry_narrow_states(tn_pass *pass, tn_node *node) {
    if (!pass->target->byproducts) return;
    if (node->primitive == TN_MAP_NODE) read_twin(pass, node);
    if (node->primitive == TN_LOOP_NODE) carry_twins(pass, node);
}

// Turns the nodes that fusion left standing into steps, with all that was fused inlined into them.
#include "schedule/steps.h"

#include <math.h>

#include "ir/tensor.h"
#include "schedule/origins.h"

typedef struct builder {
    tn_program *program;
    tn_ir *ir;
    const tn_fate *fates;
    tn_expr **bodies; // by value id: a map's body with its own inlined inputs expanded
    tn_ancestry *ancestry;
} builder;

// ---- Expressions ----

static tn_expr *expand_load(void *state, tn_expr *x) {
    builder *b = state;
    if (x->op != TN_LOAD || !b->fates[x->value->id].inlined) return x;
    tn_expr **body = &b->bodies[x->value->id];
    if (!*body) *body = tn_rewrite(x->value->producer->body, TN_HAS_LOAD, expand_load, b);
    return tn_substitute(*body, tn_load_index(x));
}

static tn_expr *expanded(builder *b, tn_expr *x) {
    return tn_rewrite(x, TN_HAS_LOAD, expand_load, b);
}

static tn_expr *flatten_load(void *state, tn_expr *x) {
    (void)state;
    if (x->op != TN_LOAD) return x;
    return tn_load_at(x->value, tn_flatten(x->ir, tn_load_index(x), x->value->shape));
}

tn_expr *tn_flatten_loads(tn_expr *x) {
    return tn_rewrite(x, TN_HAS_LOAD, flatten_load, NULL);
}

// x with axes k and k + 1 as one, or NULL if it tells them apart. The merged form is a guess, which
// is right if splitting the axis again gives x back.
static tn_expr *merge_axes(tn_expr *x, tn_dims domain, tn_dims merged, int k) {
    tn_dims before = tn_axes(domain), after = tn_axes(merged);
    tn_expr *guess = tn_substitute(x, tn_dims_insert(after, k, tn_size(x->ir, 0)));
    tn_dim joined = tn_add(tn_multiply(before.at[k], domain.at[k + 1]), before.at[k + 1]);
    return tn_substitute(guess, tn_dims_set(tn_dims_remove(before, k), k, joined)) == x ? guess
                                                                                        : NULL;
}

void tn_set_domain(tn_step *step, tn_dims shape, tn_expr *body, tn_dim offset) {
    tn_dims index, domain = tn_squeezed(shape, &index);
    body = tn_substitute(body, index);
    if (offset) offset = tn_substitute(offset, index);
    for (int k = domain.rank - 2; k >= 0; k--) {
        tn_dims merged =
            tn_dims_set(tn_dims_remove(domain, k), k, tn_span(body->ir, domain, k, k + 2));
        tn_expr *merged_body = merge_axes(body, domain, merged, k);
        tn_dim merged_offset = merged_body && offset ? merge_axes(offset, domain, merged, k) : NULL;
        if (!merged_body || (offset && !merged_offset)) continue;
        if (step->upright && k >= domain.rank - 1 - step->upright) step->upright--;
        domain = merged;
        body = merged_body;
        offset = merged_offset;
    }
    step->domain = domain.rank ? domain : TN_DIMS(tn_size(body->ir, 1));
    step->body = body;
    step->offset = offset;
}

// A weight that is stored narrow saturates, so that one huge entry does not become infinite.
static tn_expr *stored_form(const tn_value *output, tn_expr *body) {
    // Storing rounds in any case.
    if (body->op == TN_NARROW && body->detail == (int)output->storage &&
        tn_is_float(output->storage) && output->storage != TN_FLOAT8_E8M0) {
        double largest = body->saturate ? tn_float_max(output->storage) : INFINITY;
        return tn_clamp(body->args[0], tn_like(body, -largest), tn_like(body, largest));
    }
    bool narrowed = output->fixed && output->type == TN_FLOAT32 && output->storage != TN_FLOAT32;
    if (!narrowed) return body;
    tn_expr *finite = tn_equal(tn_subtract(body, body), tn_like(body, 0));
    return tn_select(finite, tn_narrow(body, output->storage, true), body);
}

// ---- Buffers and provenance ----

static void give_buffer(builder *b, tn_value *value) {
    if (value->buffer >= 0) return;
    tn_value *alias = b->fates[value->id].alias;
    if (alias && alias != value) {
        give_buffer(b, alias);
        value->buffer = alias->buffer;
        if (tn_is_transparent(value)) value->storage = alias->storage;
        return;
    }
    value->buffer = b->program->buffers.count;
    TN_PUSH(b->ir->arena, b->program->buffers,
            (tn_buffer){.value = value, .bytes = value->sequence ? NULL : tn_stored_bytes(value)});
}

static void add_read(builder *b, tn_step *step, tn_value *value) {
    give_buffer(b, value);
    TN_PUSH(b->ir->arena, step->reads, value);
}

static void add_loads(builder *b, tn_step *step, tn_expr *x) {
    tn_exprs loads = x ? tn_loads(x) : (tn_exprs){0};
    for (int i = 0; i < loads.count; i++) {
        int known = 0;
        while (known < step->reads.count && step->reads.items[known] != loads.items[i]->value)
            known++;
        if (known == step->reads.count) add_read(b, step, loads.items[i]->value);
        if (known < 64 && loads.items[i]->args[0]->holds & TN_HAS_LOAD)
            step->tables |= 1ull << known;
    }
}

// ---- Steps ----

static tn_view view_of(builder *b, tn_step *step, tn_value *operand, bool strided) {
    tn_view view = {.value = operand};
    if (strided) TN_ASSERT(tn_find_view(operand, &view));
    add_read(b, step, view.value);
    return view;
}

static tn_view left_view(builder *b, tn_step *step, tn_value *operand) {
    tn_view view;
    TN_ASSERT((step->primitive == TN_CONV_NODE ? tn_find_pixels : tn_find_view)(operand, &view));
    add_read(b, step, view.value);
    return view;
}

static void set_parts(builder *b, tn_step *step) {
    const tn_node *node = step->node;
    int64_t start = 0, alignment = node->part_alignment;
    for (int i = 0; i < node->inputs.count; i++) {
        if (!tn_is_left_input(i)) continue;
        tn_value *operand = node->inputs.items[i];
        tn_left_part part = {i ? left_view(b, step, operand) : step->views[0], start,
                             tn_hint(operand->shape.at[operand->shape.rank - 1])};
        TN_PUSH(b->ir->arena, step->parts, part);
        start += (part.width + alignment - 1) / alignment * alignment;
    }
    if (node->primitive == TN_MATMUL_NODE) step->depth = node->inputs.items[1]->shape.at[1];
}

static void set_product(builder *b, tn_step *step) {
    const tn_node *node = step->node;
    tn_value *const *in = node->inputs.items;
    tn_dims shape = node->outputs.items[0]->shape;
    bool is_conv = node->primitive == TN_CONV_NODE;
    step->views[0] = left_view(b, step, in[0]);
    step->views[1] = view_of(b, step, in[1], !is_conv && !node->panel);
    if (!is_conv && node->panel && !node->packing.group) {
        tn_dim each = tn_ceil_quotient(shape.at[2], tn_size(b->ir, node->panel));
        if (in[1]->shape.at[0] != each)
            step->views[1].offset = tn_multiply(tn_multiply(tn_axis(0, shape.at[0]), each),
                                                tn_span(b->ir, in[1]->shape, 1, 3));
    }
    if (node->inputs.count > 2) step->bias = view_of(b, step, in[2], false).value;
    step->domain =
        is_conv ? TN_DIMS(tn_size(b->ir, 1), tn_span(b->ir, shape, 0, 3), shape.at[3]) : shape;
    if (tn_is_gated(node)) step->domain.at[2] = tn_times(shape.at[2], 2);
    step->depth = !is_conv      ? in[0]->shape.at[2]
                  : node->panel ? in[1]->shape.at[1]
                                : tn_span(b->ir, in[1]->shape, 1, 4);
    if (node->part_alignment) set_parts(b, step);
}

static tn_expr *take_given(void *product, tn_expr *x) {
    return x->op == TN_LOAD && x->value == product ? tn_given(x->ir, x->type) : x;
}

static void set_epilogue(builder *b, tn_step *step, const tn_node *map, tn_value *product) {
    tn_value *output = map->outputs.items[0];
    tn_expr *body = tn_rewrite(expanded(b, map->body), TN_HAS_LOAD, take_given, product);
    tn_dim position = tn_flatten(b->ir, tn_axes(step->domain), step->domain);
    body = tn_flatten_loads(tn_substitute(body, tn_unflatten(position, output->shape)));
    // Storing rounds in any case.
    if (body->op == TN_NARROW && body->detail == (int)output->storage && !body->saturate &&
        tn_type_bits(output->storage) == 16)
        body = body->args[0];
    step->body = body->op == TN_GIVEN ? NULL : body;
}

static void set_attention(builder *b, tn_step *step) {
    const tn_node *node = step->node;
    tn_value *const *in = node->inputs.items;
    for (int i = 0; i < 3; i++) step->views[i] = view_of(b, step, in[i], true);
    for (int side = 0, next = 3; side < 2; side++)
        if (node->relative[side])
            step->views[TN_FIRST_TABLE_VIEW + side] = view_of(b, step, in[next++], true);
    if (node->has_sinks) step->bias = view_of(b, step, in[3], true).value;
    if (node->has_gains) step->gains = view_of(b, step, in[node->inputs.count - 1], true).value;
    step->domain = TN_DIMS(in[0]->shape.at[0], in[0]->shape.at[1], in[1]->shape.at[1]);
    step->depth = in[0]->shape.at[2];
    step->width = node->outputs.items[0]->shape.at[3];
    step->body = tn_flatten_loads(expanded(b, node->body));

    tn_value *output = node->outputs.items[0];
    tn_dim batch = tn_axis(0, step->domain.at[0]), heads = node->sizes.items[0],
           zero = tn_size(b->ir, 0);
    tn_dims first = TN_DIMS(tn_quotient(batch, heads), zero, tn_remainder(batch, heads), zero);
    step->views[3] = (tn_view){output,
                               tn_flatten(b->ir, first, output->shape),
                               {tn_multiply(heads, step->width), tn_size(b->ir, 1)}};
}

static void plan_block(builder *b, const tn_block *block, tn_plan *plan);

// A nested plan's reads of values from outside it count as its step's.
static void add_captures(builder *b, tn_step *step, const tn_plan *plan) {
    tn_table inside = {.arena = b->ir->arena};
    const tn_values *parameters = &plan->block->parameters;
    for (int i = 0; i < parameters->count; i++)
        tn_table_set(&inside, &parameters->items[i]->buffer, sizeof(int), b);
    for (int s = 0; s <= plan->steps.count; s++) {
        const tn_step *inner = s < plan->steps.count ? plan->steps.items[s] : NULL;
        const tn_values *reads = inner ? &inner->reads : &plan->block->results;
        for (int i = 0; i < reads->count; i++) {
            if (tn_table_get(&inside, &reads->items[i]->buffer, sizeof(int))) continue;
            tn_table_set(&inside, &reads->items[i]->buffer, sizeof(int), b);
            add_read(b, step, reads->items[i]);
        }
        for (int i = 0; inner && i < inner->outputs.count; i++)
            tn_table_set(&inside, &inner->outputs.items[i]->buffer, sizeof(int), b);
    }
}

static tn_step *make_step(builder *b, const tn_node *node) {
    tn_value *output = node->outputs.count ? node->outputs.items[0] : NULL;
    tn_value *product = output ? b->fates[output->id].product : NULL;
    tn_step *step = TN_NEW(b->ir->arena, tn_step, 1);
    step->node = product ? product->producer : node;
    step->primitive = step->node->primitive;
    step->inputs = step->node->inputs;
    step->outputs = node->outputs;
    tn_list_origins(b->ancestry, step, node);

    if (step->primitive == TN_MATMUL_NODE || step->primitive == TN_CONV_NODE) {
        set_product(b, step);
        if (product) set_epilogue(b, step, node, product);
    } else if (step->primitive == TN_ATTENTION_NODE) {
        set_attention(b, step);
    } else {
        for (int i = 0; i < node->inputs.count; i++) add_read(b, step, node->inputs.items[i]);
        tn_expr *indexed = node->body ? expanded(b, node->body) : NULL;
        tn_expr *body = indexed ? tn_flatten_loads(indexed) : NULL;
        if (node->primitive == TN_MAP_NODE && output) {
            step->indexed_body = indexed;
            step->upright = b->fates[output->id].upright;
            tn_set_domain(step, output->shape, stored_form(output, tn_reduce_in_memory_order(body)),
                          NULL);
        } else if (node->primitive == TN_RECURRENCE_NODE) {
            step->domain = node->domain;
            step->body = body;
        } else if (body) {
            tn_set_domain(step, node->domain, body,
                          node->offset ? tn_flatten_loads(expanded(b, node->offset)) : NULL);
        }
    }
    add_loads(b, step, step->body);
    add_loads(b, step, step->offset);
    for (int i = 0; i < TN_COUNT(node->blocks) && node->blocks[i]; i++) {
        step->plans[i] = TN_NEW(b->ir->arena, tn_plan, 1);
        plan_block(b, node->blocks[i], step->plans[i]);
        add_captures(b, step, step->plans[i]);
    }
    for (int i = 0; i < step->outputs.count; i++) give_buffer(b, step->outputs.items[i]);
    return step;
}

static bool needs_step(const builder *b, const tn_node *node) {
    if (!node->outputs.count) return true;
    const tn_value *output = node->outputs.items[0];
    const tn_fate *fate = &b->fates[output->id];
    return !fate->inlined && !fate->absorbed && fate->alias != output &&
           !(fate->alias && tn_is_transparent(output));
}

static void plan_block(builder *b, const tn_block *block, tn_plan *plan) {
    tn_program *program = b->program;
    plan->block = block;
    for (int i = 0; i < block->parameters.count; i++) give_buffer(b, block->parameters.items[i]);
    for (int i = 0; i < block->nodes.count; i++) {
        const tn_node *node = block->nodes.items[i];
        if (!needs_step(b, node)) continue;
        b->ir->origin = node->origin;
        tn_step *step = make_step(b, node);
        bool fixed = step->outputs.count && step->outputs.items[0]->fixed;
        TN_PUSH(b->ir->arena, (fixed ? &program->prepare : plan)->steps, step);
        if (tn_runs_on_device(step->primitive)) TN_PUSH(b->ir->arena, program->device_steps, step);
    }
    for (int i = 0; i < block->results.count; i++) give_buffer(b, block->results.items[i]);
}

void tn_make_steps(tn_program *program, const tn_fate *fates) {
    tn_ir *ir = program->ir;
    builder b = {program, ir, fates, TN_NEW(ir->arena, tn_expr *, ir->values.count),
                 tn_trace_ancestry(ir, fates)};
    plan_block(&b, ir->main, &program->main);
    ir->origin = NULL;
}

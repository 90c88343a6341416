// The sequences that a run keeps: lists on the host of tensors on the device.
//
// A sequence is the first `length` items of a list, and several may share one. So appending to the
// longest of them changes nothing for the others, and takes constant time. Any other change is made
// in place if nothing else needs the list, and else in a copy.
#include <string.h>

#include "runtime/execute.h"

typedef struct item {
    tn_share share;
    int64_t shape[TN_MAX_RANK];
} item;

typedef struct list {
    int64_t count;
    item items[];
} list;

static list *list_in(const tn_pooled *block) {
    return block->region.data;
}

static tn_pooled *new_list(tn_context *context, int64_t capacity) {
    if (capacity > INT32_MAX)
        tn_raise(TN_OUT_OF_MEMORY, "a sequence would have more than %d elements", INT32_MAX);
    tn_pooled *block =
        tn_take_block(&context->host_pool, sizeof(list) + (size_t)capacity * sizeof(item));
    list_in(block)->count = 0;
    return block;
}

static void shorten(tn_context *context, list *l, int64_t count) {
    while (l->count > count) tn_drop_block(&context->pool, l->items[--l->count].share.block);
}

void tn_drop_list(tn_context *context, tn_pooled *block) {
    if (block && block->references == 1) shorten(context, list_in(block), 0);
    tn_drop_block(&context->host_pool, block);
}

// An item may outlast the run, as an output, and so owns its memory.
static item item_of(tn_execution *e, const tn_value *value) {
    item made = {.share = tn_share_of(e, value)};
    if (!made.share.block) made.share = tn_pooled_copy(e, made.share.data, tn_bytes_now(e, value));
    for (int k = 0; k < value->shape.rank; k++)
        made.shape[k] = tn_evaluate_size(value->shape.at[k], e->frame->symbols);
    return made;
}

static size_t item_bytes(const tn_value *sequence, const item *x) {
    return tn_type_bytes(sequence->type, tn_element_count(sequence->shape.rank, x->shape));
}

static tn_pooled *make(tn_execution *e, const tn_step *step) {
    tn_pooled *block = new_list(e->context, step->inputs.count);
    list *l = list_in(block);
    for (; l->count < step->inputs.count; l->count++)
        l->items[l->count] = item_of(e, step->inputs.items[l->count]);
    return block;
}

static tn_pooled *unstack(tn_execution *e, const tn_step *step) {
    item whole = item_of(e, step->inputs.items[0]), part = whole;
    memmove(part.shape, part.shape + 1, sizeof part.shape - sizeof *part.shape);
    size_t bytes = whole.shape[0] ? item_bytes(step->outputs.items[0], &part) : 0;
    tn_pooled *block = new_list(e->context, whole.shape[0]);
    for (list *l = list_in(block); l->count < whole.shape[0]; l->count++) {
        l->items[l->count] = part;
        part.share.block->references++;
        part.share.data = (char *)part.share.data + bytes;
    }
    tn_drop_block(&e->context->pool, whole.share.block);
    return block;
}

// A reference to a list of just the input's items, with room for one more, that may be changed from
// `position` on.
static tn_pooled *changeable(tn_execution *e, const tn_step *step, int64_t position) {
    const tn_value *sequence = step->inputs.items[0];
    int64_t length = tn_evaluate_size(sequence->length, e->frame->symbols);
    tn_pooled *block = e->instance->blocks[sequence->buffer];
    list *old = list_in(block);
    bool has_room = sizeof(list) + (size_t)(length + 1) * sizeof(item) <= block->region.size;
    if (has_room && (position == old->count || tn_is_last_use(e, step, sequence))) {
        shorten(e->context, old, length);
        block->references++;
        return block;
    }
    block = new_list(e->context, 2 * length + 1);
    for (list *l = list_in(block); l->count < length; l->count++) {
        l->items[l->count] = old->items[l->count];
        l->items[l->count].share.block->references++;
    }
    return block;
}

static tn_pooled *edit(tn_execution *e, const tn_step *step) {
    int64_t position = tn_evaluate_size(step->node->sizes.items[0], e->frame->symbols);
    tn_pooled *block = changeable(e, step, position);
    list *l = list_in(block);
    item *place = &l->items[position];
    if (step->node->list_operation == TN_LIST_INSERT) {
        memmove(place + 1, place, (size_t)(l->count++ - position) * sizeof(item));
        *place = item_of(e, step->inputs.items[1]);
    } else {
        tn_drop_block(&e->context->pool, place->share.block);
        memmove(place, place + 1, (size_t)(--l->count - position) * sizeof(item));
    }
    return block;
}

static tn_share take(tn_execution *e, const tn_step *step) {
    const tn_value *sequence = step->inputs.items[0], *output = step->outputs.items[0];
    const item *x = &list_in(e->instance->blocks[sequence->buffer])
                         ->items[tn_evaluate_size(step->node->sizes.items[0], e->frame->symbols)];
    for (int k = 0; k < output->shape.rank; k++) {
        tn_dim dim = output->shape.at[k];
        if (dim->op == TN_SYMBOL && dim->symbol->definer == step->node)
            e->frame->symbols[dim->symbol->id] = x->shape[k];
    }
    if (!tn_is_aligned(e, x->share.data))
        return tn_pooled_copy(e, x->share.data, item_bytes(sequence, x));
    x->share.block->references++;
    return x->share;
}

void tn_run_list_operation(tn_execution *e, const tn_step *step) {
    tn_share made = {0};
    switch (step->node->list_operation) {
    case TN_LIST_MAKE: made.block = make(e, step); break;
    case TN_LIST_UNSTACK: made.block = unstack(e, step); break;
    case TN_LIST_AT: made = take(e, step); break;
    default: made.block = edit(e, step);
    }
    tn_assign(e, step->outputs.items[0], made);
}

void tn_deliver_list(tn_execution *e, const tn_value *sequence, tn_binding *binding) {
    binding->list = tn_share_of(e, sequence).block;
    tn_resize_binding(e->context, binding,
                      (int)tn_evaluate_size(sequence->length, e->frame->symbols));
    for (int i = 0; i < binding->count; i++) {
        const item *x = &list_in(binding->list)->items[i];
        binding->tensors[i] = (tn_tensor){sequence->type, sequence->shape.rank, x->shape,
                                          x->share.data, e->context->engine->device->memory};
    }
}

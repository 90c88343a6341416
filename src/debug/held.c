#include "debug/held.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"

static void free_held(tn_held *value) {
    *value->link = value->next;
    if (value->next) value->next->link = value->link;
    tn_arena_release(&value->arena);
    free(value);
}

static void free_all(void *argument) {
    for (tn_held *value = ((tn_holder *)argument)->first, *next; value; value = next) {
        next = value->next;
        free_held(value);
    }
}

tn_holder *tn_new_holder(tn_arena *arena) {
    tn_holder *holder = TN_NEW(arena, tn_holder, 1);
    tn_defer(arena, free_all, holder);
    return holder;
}

tn_held *tn_new_held(tn_holder *holder, tn_type type, int count, bool is_sequence) {
    tn_held *value = malloc(sizeof *value);
    if (!value) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    *value = (tn_held){.next = holder->first,
                       .link = &holder->first,
                       .references = 1,
                       .is_sequence = is_sequence,
                       .count = count,
                       .type = type,
                       .declared = type};
    if (value->next) value->next->link = &value->next;
    holder->first = value;
    value->tensors = TN_NEW(&value->arena, tn_tensor, count > 0 ? count : 0);
    return value;
}

tn_held *tn_hold_view(tn_holder *holder, const tn_tensor *tensor) {
    tn_held *value = tn_new_held(holder, tensor->type, 1, false);
    *value->tensors = *tensor;
    value->tensors->shape = TN_COPY(&value->arena, int64_t, tensor->shape, tensor->rank);
    return value;
}

tn_held *tn_hold_as(tn_holder *holder, tn_held *value, tn_type type) {
    if (value->type == type) return tn_retain(value);
    tn_held *copy = tn_new_held(holder, type, value->count, value->is_sequence);
    copy->declared = value->declared;
    copy->fixed = value->fixed;
    copy->random = value->random;
    copy->fragile = value->fragile;
    for (int i = 0; i < value->count; i++)
        copy->tensors[i] = tn_copy_tensor(&copy->arena, &value->tensors[i], type);
    return copy;
}

tn_held *tn_retain(tn_held *value) {
    if (value) value->references++;
    return value;
}

void tn_drop(tn_held *value) {
    if (value && !--value->references) free_held(value);
}

// ---- Host tensors ----

tn_tensor tn_new_tensor(tn_arena *arena, tn_type type, int rank, const int64_t *shape) {
    tn_tensor tensor = {type, rank, TN_COPY(arena, int64_t, shape, rank), NULL, TN_HOST_MEMORY};
    tensor.data = tn_allocate(arena, tn_bytes_of(&tensor), 1);
    return tensor;
}

tn_tensor tn_copy_tensor(tn_arena *arena, const tn_tensor *tensor, tn_type type) {
    tn_tensor copy = tn_new_tensor(arena, type, tensor->rank, tensor->shape);
    tn_copy_elements(arena, &copy, 0, tensor, 0, tn_count_of(tensor));
    return copy;
}

double tn_real_at(const tn_tensor *tensor, int64_t position) {
    if (tensor->type == TN_FLOAT32) {
        float real;
        memcpy(&real, (const char *)tensor->data + position * sizeof real, sizeof real);
        return real;
    }
    tn_scalar element = tn_read_element(tensor->type, tensor->data, position);
    return tn_is_float(tensor->type)   ? element.real
           : tensor->type == TN_UINT64 ? (double)element.raw[0]
                                       : (double)element.integer;
}

void tn_read_reals(const tn_tensor *tensor, int64_t first, int64_t count, double *reals) {
    switch (tensor->type) {
#define X(type, c_type, field)                                                                     \
    case type:                                                                                     \
        for (int64_t i = 0; i < count; i++) {                                                      \
            c_type element;                                                                        \
            memcpy(&element, (const char *)tensor->data + (first + i) * sizeof element,            \
                   sizeof element);                                                                \
            reals[i] = (double)element;                                                            \
        }                                                                                          \
        break;
        TN_NATIVE_TYPES(X)
#undef X
    default:
        for (int64_t i = 0; i < count; i++) reals[i] = tn_real_at(tensor, first + i);
    }
}

void tn_copy_elements(tn_arena *arena, const tn_tensor *target, int64_t to, const tn_tensor *source,
                      int64_t from, int64_t count) {
    int64_t bytes = tn_type_bits(target->type) / 8;
    if (target->type == TN_STRING) {
        for (int64_t i = 0; i < count; i++) {
            tn_string string = ((const tn_string *)source->data)[from + i];
            tn_text copy = {.arena = arena};
            tn_append(&copy, string.bytes, string.length);
            ((tn_string *)target->data)[to + i] = (tn_string){tn_text_string(&copy), copy.length};
        }
    } else if (source->type == target->type && bytes) {
        if (count)
            memcpy((char *)target->data + to * bytes, (const char *)source->data + from * bytes,
                   (size_t)(count * bytes));
    } else if (target->type == TN_FLOAT64) {
        if (count) tn_read_reals(source, from, count, (double *)target->data + to);
    } else if (target->type == TN_FLOAT32 && tn_is_float(source->type)) {
        double reals[TN_SOME_REALS];
        for (int64_t done = 0, some; done < count; done += some) {
            some = tn_some_of(count - done);
            tn_read_reals(source, from + done, some, reals);
            for (int64_t i = 0; i < some; i++)
                ((float *)target->data)[to + done + i] = (float)reals[i];
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            tn_scalar element = tn_read_element(source->type, source->data, from + i);
            tn_write_element(target->type, target->data, to + i,
                             tn_cast_scalar(source->type, element, target->type, false));
        }
    }
}

bool tn_same_shape(const tn_tensor *a, const tn_tensor *b) {
    return a->rank == b->rank &&
           (!a->rank || !memcmp(a->shape, b->shape, a->rank * sizeof(int64_t)));
}

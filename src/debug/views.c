#include "debug/views.h"

// Transformer Engine's operators give FP8 codes as plain bytes.
static bool is_bytes_of_codes(const tn_expr *body) {
    return body->op == TN_ENCODE && body->args[0]->op == TN_LOAD &&
           (int)body->args[0]->value->type == body->detail &&
           tn_type_bits((tn_type)body->detail) == 8;
}

// What the passes left in a value's place, or else the value that it only loads from.
static const tn_value *next_of(const tn_value *x) {
    if (x->successor) return x->successor;
    tn_expr *body = tn_is_map(x) ? x->producer->body : NULL;
    if (body && is_bytes_of_codes(body)) body = body->args[0];
    if (!body || body->op != TN_LOAD) return NULL;
    for (int k = 0; k < body->count; k++)
        if (body->args[k]->holds & (TN_HAS_LOAD | TN_HAS_CHECK | TN_HAS_REDUCE)) return NULL;
    return body->value;
}

const tn_value *tn_copied_value(const tn_value *x) {
    tn_expr *body = x->pinned && tn_is_map(x) ? x->producer->body : NULL;
    if (!body || body->op != TN_LOAD || !tn_is_map(body->value) ||
        !tn_same_dims(x->shape, body->value->shape))
        return NULL;
    for (int k = 0; k < body->count; k++)
        if (!tn_is(x->shape.at[k], 1) &&
            (body->args[k]->op != TN_AXIS || body->args[k]->detail != k))
            return NULL;
    return body->value;
}

static bool mentions(tn_expr *x, const tn_symbol *symbol) {
    for (int i = 0; x->holds & TN_HAS_LATE_SYMBOL && i < x->count; i++)
        if (mentions(x->args[i], symbol)) return true;
    return x->op == TN_SYMBOL && x->symbol == symbol;
}

// Of the late symbols, only those in the source's own shape are sure to be set when it is made.
static bool is_known_with(tn_expr *x, const tn_value *source) {
    if (x->op == TN_SYMBOL && x->symbol->definer) {
        for (int k = 0; k < source->shape.rank; k++)
            if (mentions(source->shape.at[k], x->symbol)) return true;
        return false;
    }
    for (int i = 0; x->holds & TN_HAS_LATE_SYMBOL && i < x->count; i++)
        if (!is_known_with(x->args[i], source)) return false;
    return true;
}

const tn_value *tn_stored_source(const tn_table *stored, const tn_value *x) {
    const tn_value *source = x;
    while (source && (source->successor || !tn_pointer_get(stored, source)))
        source = next_of(source);
    for (; source && x != source; x = next_of(x)) {
        if (!x->successor && !is_known_with(x->producer->body, source)) return NULL;
        for (int k = 0; k < x->shape.rank; k++)
            if (!tn_is_symbolic(x->shape.at[k]) || !is_known_with(x->shape.at[k], source))
                return NULL;
    }
    return source;
}

tn_tensor tn_describe_value(tn_arena *arena, const tn_value *value, const int64_t *symbols) {
    int64_t *shape = TN_NEW(arena, int64_t, value->shape.rank);
    for (int k = 0; k < value->shape.rank; k++)
        shape[k] = tn_evaluate_size(value->shape.at[k], symbols);
    return (tn_tensor){value->storage, value->shape.rank, shape, NULL, TN_HOST_MEMORY};
}

// ---- Gathering ----

static tn_scalar index_at(tn_expr *x, const int64_t *axes, const int64_t *symbols) {
    if (!x->axes) return tn_evaluate(x, symbols);
    if (x->op == TN_AXIS) return (tn_scalar){.integer = axes[x->detail]};
    if (x->op != TN_SUM && x->op != TN_PRODUCT) {
        tn_scalar args[3];
        for (int i = 0; i < x->count; i++) args[i] = index_at(x->args[i], axes, symbols);
        return tn_apply(x, args);
    }
    int64_t total = x->op == TN_SUM ? x->constant.integer : 1;
    for (int i = 0; i < x->count; i++) {
        int64_t value = index_at(x->args[i], axes, symbols).integer;
        total = x->op == TN_SUM ? total + x->factors[i] * value : total * value;
    }
    return (tn_scalar){.integer = total};
}

static bool is_affine(tn_expr *x, int axis) {
    int varying = 0;
    if (!(x->axes & TN_AXIS_BIT(axis)) || x->op == TN_AXIS) return true;
    for (int i = 0; i < x->count; i++) {
        if (!is_affine(x->args[i], axis)) return false;
        varying += (x->args[i]->axes & TN_AXIS_BIT(axis)) != 0;
    }
    return x->op == TN_SUM || (x->op == TN_PRODUCT && varying == 1);
}

static int64_t offset_at(tn_expr *load, const tn_tensor *source, const int64_t *axes,
                         const int64_t *symbols) {
    int64_t offset = 0;
    for (int k = 0; k < load->count; k++)
        offset = offset * source->shape[k] + index_at(load->args[k], axes, symbols).integer;
    return offset;
}

static void gather(tn_arena *arena, const tn_tensor *view, tn_expr *load, const tn_tensor *source,
                   const int64_t *symbols) {
    int last = view->rank - 1;
    bool by_rows = last >= 0 && view->shape[last] > 1;
    for (int k = 0; by_rows && k < load->count; k++) by_rows = is_affine(load->args[k], last);
    int64_t length = by_rows ? view->shape[last] : 1, axes[TN_MAX_RANK] = {0};
    for (int64_t at = 0, count = tn_count_of(view); at < count; at += length) {
        int64_t start = offset_at(load, source, axes, symbols), stride = 1;
        if (by_rows) {
            axes[last] = 1;
            stride = offset_at(load, source, axes, symbols) - start;
            axes[last] = 0;
        }
        if (stride == 1) tn_copy_elements(arena, view, at, source, start, length);
        for (int64_t i = 0; stride != 1 && i < length; i++)
            tn_copy_elements(arena, view, at + i, source, start + i * stride, 1);
        for (int k = last - by_rows; k >= 0 && ++axes[k] == view->shape[k]; k--) axes[k] = 0;
    }
}

tn_tensor tn_read_through(tn_arena *arena, const tn_value *x, const tn_value *source,
                          tn_tensor elements, const int64_t *symbols) {
    if (x == source) return elements;
    tn_tensor inner = tn_read_through(arena, next_of(x), source, elements, symbols);
    if (x->successor) return inner;
    tn_expr *body = x->producer->body;
    if (is_bytes_of_codes(body)) inner = tn_copy_tensor(arena, &inner, (tn_type)body->detail);
    tn_tensor view = tn_describe_value(arena, x, symbols);
    view = tn_new_tensor(arena, inner.type, view.rank, view.shape);
    gather(arena, &view, is_bytes_of_codes(body) ? body->args[0] : body, &inner, symbols);
    if (is_bytes_of_codes(body)) view.type = x->type;
    return view;
}

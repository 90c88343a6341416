// Each expression becomes one constant variable in the scope that first needs it. The printer keeps
// a stack of what is bound to which name; closing a scope pops it, and binding an axis again hides
// all that was computed from its old value.
#include <math.h>

#include "backend/source/spelling.h"

typedef struct binding {
    const void *key;
    const char *text;
    int hidden; // the binding of the same key that this one hides, plus one
} binding;

typedef struct tn_function {
    tn_text declarations, body;
    TN_VECTOR(binding) bindings;
    TN_VECTOR(int) scopes; // how many bindings there were as each opened
    tn_table latest;       // from a key to its binding, plus one
    tn_table declared;     // from a value or a symbolic expression to its local copy
    char axis_keys[64];    // only their addresses matter: an axis goes by its number
    int names;
} tn_function;

tn_printer *tn_printer_create(tn_ir *ir, tn_dialect dialect, bool wide) {
    tn_printer *p = TN_NEW(ir->arena, tn_printer, 1);
    *p = (tn_printer){.ir = ir, .dialect = dialect, .wide = wide, .text.arena = ir->arena};
    tn_spare_slot(p);
    return p;
}

// ---- Slots ----

static int slot_of(tn_printer *p, tn_parameter parameter) {
    for (int i = 0; (parameter.value || parameter.expr) && i < p->signature.count; i++)
        if (p->signature.items[i].value == parameter.value &&
            p->signature.items[i].expr == parameter.expr &&
            p->signature.items[i].user == parameter.user)
            return i;
    TN_PUSH(p->ir->arena, p->signature, parameter);
    return p->signature.count - 1;
}

int tn_value_slot(tn_printer *p, const tn_value *value) {
    return slot_of(p, (tn_parameter){.value = value});
}

int tn_spare_slot(tn_printer *p) {
    return slot_of(p, (tn_parameter){0});
}

// Layers that differ only in a number, such as a quantiser's scale, are to share their kernels. So
// a float32 constant is an argument, unless it is one that a compiler does better for knowing.
static bool is_passed_constant(tn_expr *x) {
    if (x->op != TN_CONSTANT || x->type != TN_FLOAT32) return false;
    double size = fabs(x->constant.real);
    return isfinite(size) && frexp(size, &(int){0}) != 0.5 && (size > 16 || size != floor(size));
}

// Whether x's second operand may be made of a zero point. Those are small whole numbers, which that
// rule would spell, and which often coincide. So each of their uses has an argument of its own.
static bool takes_zero_point(tn_expr *x) {
    if (x->count != 2 || x->args[1]->op != TN_CONSTANT) return false;
    if (x->type == TN_INT32) return x->op == TN_MULTIPLY;
    double size = fabs(x->args[1]->constant.real);
    if (x->type != TN_FLOAT32 || !isfinite(size) || size != floor(size)) return false;
    if (x->op == TN_MIN || x->op == TN_MAX) return size > 16;
    const tn_expr *first = x->args[0];
    bool is_code =
        first->op == TN_RINT || (first->op == TN_CAST && tn_is_integer(first->args[0]->type));
    return (x->op == TN_ADD || x->op == TN_SUBTRACT) && (size > 16 || is_code);
}

static bool is_passed_as_bits(tn_expr *x) {
    return x->op == TN_CONSTANT && x->type == TN_FLOAT32;
}

static const char *slot_text(tn_printer *p, tn_expr *x, tn_expr *user) {
    int slot = slot_of(p, (tn_parameter){.expr = x, .user = user});
    if (is_passed_as_bits(x))
        return tn_format(p->ir->arena, "tn_float32_to_float((unsigned)args->slot[%d].integer)",
                         slot);
    return tn_format(p->ir->arena, "((%s)args->slot[%d].%s)", tn_c_type(x->type), slot,
                     tn_is_float(x->type) ? "real" : "integer");
}

const char *tn_symbolic_text(tn_printer *p, tn_expr *x) {
    return x->op == TN_CONSTANT && !is_passed_constant(x) ? tn_literal(x) : slot_text(p, x, NULL);
}

void tn_fill_slots(const tn_signature *signature, const tn_frame *frame, volatile void *fault,
                   tn_slot *slots) {
    slots[0].pointer = (void *)fault;
    for (int i = 1; i < signature->count; i++) {
        const tn_parameter *parameter = &signature->items[i];
        if (parameter->value) slots[i].pointer = frame->buffers[parameter->value->buffer];
        if (parameter->expr && is_passed_as_bits(parameter->expr))
            slots[i].integer =
                (int64_t)tn_encode_float(TN_FLOAT32, parameter->expr->constant.real, false);
        else if (parameter->expr)
            slots[i].integer = tn_size_in(frame, parameter->expr);
    }
}

// ---- Functions and scopes ----

void tn_begin_function(tn_printer *p, const char *header, ...) {
    tn_arena *arena = p->ir->arena;
    tn_function *f = p->function = TN_NEW(arena, tn_function, 1);
    f->declarations.arena = f->body.arena = f->latest.arena = f->declared.arena = arena;
    va_list arguments;
    va_start(arguments, header);
    tn_vprint(&f->declarations, header, arguments);
    va_end(arguments);
    tn_print(&f->declarations, " {\n");
}

void tn_end_function(tn_printer *p) {
    TN_ASSERT(!p->function->scopes.count);
    tn_print(&p->text, "%s%s}\n\n", p->function->declarations.bytes,
             tn_text_string(&p->function->body));
    p->function = NULL;
}

static void print_line(tn_function *f, const char *format, va_list arguments, const char *end) {
    tn_print(&f->body, "%*s", 2 + 2 * f->scopes.count, "");
    tn_vprint(&f->body, format, arguments);
    tn_print(&f->body, "%s\n", end);
}

void tn_line(tn_printer *p, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(p->function, format, arguments, "");
    va_end(arguments);
}

void tn_open(tn_printer *p, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(p->function, format, arguments, " {");
    va_end(arguments);
    TN_PUSH(p->ir->arena, p->function->scopes, p->function->bindings.count);
}

static int latest(const tn_function *f, const void *key) {
    return (int)(intptr_t)tn_pointer_get(&f->latest, key);
}

static void set_latest(tn_function *f, const void *key, int place) {
    tn_pointer_set(&f->latest, key, (void *)(intptr_t)place); // NOLINT(performance-no-int-to-ptr)
}

void tn_close(tn_printer *p) {
    tn_function *f = p->function;
    int kept = f->scopes.items[--f->scopes.count];
    while (f->bindings.count > kept) {
        binding *gone = &f->bindings.items[--f->bindings.count];
        set_latest(f, gone->key, gone->hidden);
    }
    tn_line(p, "}");
}

const char *tn_new_name(tn_printer *p, const char *prefix) {
    return tn_format(p->ir->arena, "%s%d", prefix, p->function->names++);
}

const char *tn_buffer_name(tn_printer *p, const tn_value *value) {
    const char *name = tn_pointer_get(&p->function->declared, value);
    if (name) return name;
    name = tn_new_name(p, "buffer");
    const char *type = tn_c_storage(value->storage);
    tn_print(&p->function->declarations, "  %s *const %s = (%s *)args->slot[%d].pointer;\n", type,
             name, type, tn_value_slot(p, value));
    tn_pointer_set(&p->function->declared, value, name);
    return name;
}

// The function's copy of an argument. One that serves `user` alone is known by that.
static const char *argument_name(tn_printer *p, tn_expr *x, tn_expr *user) {
    const tn_expr *key = user ? user : x;
    const char *name = tn_pointer_get(&p->function->declared, key);
    if (name) return name;
    name = tn_new_name(p, "size");
    tn_print(&p->function->declarations, "  const %s %s = %s;\n", tn_c_type(x->type), name,
             slot_text(p, x, user));
    tn_pointer_set(&p->function->declared, key, name);
    return name;
}

// ---- Bindings ----

static const void *key_of(const tn_function *f, tn_expr *x) {
    return x->op == TN_AXIS ? &f->axis_keys[x->detail] : (const void *)x;
}

static void bind_key(tn_printer *p, const void *key, const char *text) {
    tn_function *f = p->function;
    TN_PUSH(p->ir->arena, f->bindings, (binding){key, text, latest(f, key)});
    set_latest(f, key, f->bindings.count);
}

void tn_bind(tn_printer *p, tn_expr *x, const char *text) {
    if (x->op == TN_CONSTANT) return;
    // Givens of different types are bound apart, and each hides what was computed from any.
    if (x->op == TN_GIVEN) bind_key(p, &p->function->axis_keys[63], text);
    bind_key(p, key_of(p->function, x), text);
}

static const char *bound_text(const tn_function *f, tn_expr *x) {
    int place = latest(f, key_of(f, x));
    for (uint64_t axes = x->op == TN_AXIS || x->op == TN_GIVEN ? 0 : x->axes; place && axes;
         axes &= axes - 1)
        if (latest(f, &f->axis_keys[__builtin_ctzll(axes)]) > place) return NULL;
    return place ? f->bindings.items[place - 1].text : NULL;
}

// Whether x is at hand in this scope.
static bool is_bound(tn_printer *p, tn_expr *x) {
    return tn_is_symbolic(x) || bound_text(p->function, x);
}

// ---- Expressions ----

static bool find_flag(void *found, tn_expr *x) {
    bool is_flag = (x->op == TN_CAST && x->args[0]->type == TN_BOOL) ||
                   ((x->op == TN_SELECT || x->op == TN_CHOOSE) && tn_known(x->args[1], NULL) &&
                    tn_known(x->args[2], NULL));
    *(bool *)found |= is_flag && x->axes;
    return x->op != TN_LOAD_AT;
}

// An offset may come down to a condition as a number; see tn_opaque.
static const char *offset_text(tn_printer *p, tn_dim offset) {
    bool found = false;
    if (p->dialect != TN_DIALECT_CUDA) tn_visit(offset, find_flag, &found);
    const char *text = tn_emit(p, offset);
    return found ? tn_format(p->ir->arena, "tn_opaque(%s)", text) : text;
}

static const char *load_text(tn_printer *p, tn_expr *x) {
    tn_arena *arena = p->ir->arena;
    const char *offset = offset_text(p, x->args[0]), *buffer = tn_buffer_name(p, x->value);
    int bits = tn_type_bits(x->value->storage);
    const char *element =
        bits >= 8 ? tn_format(arena, "%s[%s]", buffer, offset)
                  : tn_format(arena, "(%s[%s / %d] >> (%s %% %d * %d) & %d)", buffer, offset,
                              8 / bits, offset, 8 / bits, bits, (1 << bits) - 1);
    if (bits == 6) // four elements to three bytes, so that two of them straddle
        element = tn_format(
            arena,
            "((%s[%s - (%s + 3) / 4] | %s[%s - (%s + 1) / 4] << 8) >> (%s %% 4 * 6 %% 8) & 63)",
            buffer, offset, offset, buffer, offset, offset, offset);
    return tn_from_storage(p, x->value->storage, element);
}

static const char *checked_text(tn_printer *p, tn_expr *x) {
    const char *index = tn_emit(p, x->args[0]), *extent = tn_emit(p, x->args[1]);
    // The origin is an argument, so that like steps of different nodes share their text.
    const char *origin =
        slot_text(p, tn_integer(p->ir, TN_INT64, x->origin ? x->origin->id + 1 : -1), NULL);
    return tn_format(p->ir->arena, "(tn_index)tn_checked(args->slot[0].pointer, %s, %s, %s)",
                     origin, index, extent);
}

static const char *emit_choose(tn_printer *p, tn_expr *x) {
    const char *condition = tn_emit(p, x->args[0]), *name = tn_new_name(p, "v");
    tn_line(p, "%s %s;", tn_c_type(x->type), name);
    for (int side = 1; side <= 2; side++) {
        if (side == 1)
            tn_open(p, "if (%s)", condition);
        else
            tn_open(p, "else");
        tn_line(p, "%s = %s;", name, tn_emit(p, x->args[side]));
        tn_close(p);
    }
    return name;
}

static const char *emit_reduce(tn_printer *p, tn_expr *x) {
    tn_dim axis = x->args[0];
    tn_hoist(p, x->args[1], TN_AXIS_BIT(axis->detail));
    const char *extent = tn_emit(p, axis->args[0]), *total = tn_new_name(p, "total"),
               *k = tn_new_name(p, "k");
    tn_line(p, "%s %s = %s;", tn_c_type(x->type), total,
            tn_literal(tn_identity(p->ir, (tn_op)x->detail, x->type)));
    tn_open(p, "for (tn_index %s = 0; %s < %s; %s++)", k, k, extent, k);
    tn_bind(p, axis, k);
    tn_line(p, "%s = %s;", total,
            tn_combine_text(p, (tn_op)x->detail, x->type, total, tn_emit(p, x->args[1])));
    tn_close(p);
    return total;
}

// In C, a quantiser, or its code as a float less a zero point. NULL if x is neither.
static const char *code_text(tn_printer *p, tn_expr *x) {
    bool shifts = x->op == TN_SUBTRACT && x->type == TN_FLOAT32 && x->args[1]->op == TN_CONSTANT;
    double shift = shifts ? x->args[1]->constant.real : 0;
    tn_expr *real = shifts ? x->args[0] : x, *steps, *zero;
    tn_expr *code = real->op == TN_CAST && real->type == TN_FLOAT32 ? real->args[0] : x;
    if (shift != rint(shift) || fabs(shift) > UINT8_MAX ||
        !tn_is_byte_quantizer(code, &steps, &zero) || bound_text(p->function, code))
        return NULL;
    const char *operand = tn_emit(p, steps), *own = argument_name(p, zero, code);
    const char *raised =
        tn_format(p->ir->arena, "tn_raised_%s(%s, %s)", tn_type_name(code->type), operand, own);
    if (code == x) return tn_format(p->ir->arena, "tn_lower_to_int(%s, %s)", raised, own);
    if (shifts) own = tn_format(p->ir->arena, "%s - %s", own, argument_name(p, x->args[1], x));
    return tn_format(p->ir->arena, "tn_lower_to_float(%s, %s)", raised, own);
}

static const char *operation_text(tn_printer *p, tn_expr *x) {
    if (x->op == TN_LOAD_AT) return load_text(p, x);
    if (x->op == TN_CHECKED) return checked_text(p, x);
    TN_ASSERT(x->op != TN_AXIS && x->op != TN_GIVEN && x->op != TN_LOAD);
    tn_expr *operand, *gain;
    if (p->dialect == TN_DIALECT_CUDA && tn_is_rough_gelu(x, &operand, &gain)) {
        const char *first = tn_emit(p, operand);
        return tn_format(p->ir->arena, "tn_rough_gelu(%s, %s)", first, tn_literal(gain));
    }
    tn_expr *zero;
    if (p->dialect == TN_DIALECT_CUDA && tn_is_byte_quantizer(x, &operand, &zero)) {
        const char *steps = tn_emit(p, operand);
        if (!tn_is(zero, 0))
            steps = tn_format(p->ir->arena, "tn_shifted_whole(%s, %s)", steps,
                              argument_name(p, zero, x));
        return tn_format(p->ir->arena, "tn_nearest_%s(%s)", tn_type_name(x->type), steps);
    }
    const char *code = p->dialect == TN_DIALECT_C ? code_text(p, x) : NULL;
    if (code) return code;
    const char **args = TN_NEW(p->ir->arena, const char *, x->count);
    for (int i = 0; i < x->count; i++)
        args[i] =
            i && takes_zero_point(x) ? argument_name(p, x->args[i], x) : tn_emit(p, x->args[i]);
    return tn_spell(p, x, args);
}

const char *tn_emit(tn_printer *p, tn_expr *x) {
    if (x->op == TN_CONSTANT && !is_passed_constant(x)) return tn_literal(x);
    if (tn_is_symbolic(x)) return argument_name(p, x, NULL);
    const char *name = bound_text(p->function, x);
    if (name) return name;
    if (x->op == TN_CHOOSE) {
        name = emit_choose(p, x);
    } else if (x->op == TN_REDUCE) {
        name = emit_reduce(p, x);
    } else {
        const char *text = operation_text(p, x);
        name = tn_new_name(p, "v");
        tn_line(p, "const %s %s = %s;", tn_c_type(tn_variable_type(p, x)), name, text);
    }
    tn_bind(p, x, name);
    return name;
}

const char *tn_emit_stored(tn_printer *p, const tn_value *value, tn_expr *x) {
    if (x->op == TN_NARROW && x->saturate && x->detail == TN_FLOAT8_E4M3FN &&
        value->storage == TN_FLOAT8_E4M3FN)
        return tn_format(p->ir->arena, "tn_nearest_float8_e4m3fn(%s)", tn_emit(p, x->args[0]));
    return tn_to_storage(p, value, tn_emit(p, x));
}

typedef struct hoisting {
    tn_printer *p;
    uint64_t axes;
    unsigned unsafe; // what may not be evaluated here, since the original might not be
} hoisting;

static bool hoist_node(void *state, tn_expr *x) {
    const hoisting *h = state;
    if (x->op == TN_AXIS || x->op == TN_GIVEN || is_bound(h->p, x)) return false;
    if (!(x->axes & h->axes) && !(x->holds & h->unsafe)) {
        tn_emit(h->p, x);
        return false;
    }
    hoisting inner = *h;
    if (x->op == TN_CHOOSE) {
        tn_visit(x->args[0], hoist_node, state);
        inner.unsafe = TN_HAS_LOAD | TN_HAS_CHECK | TN_HAS_REDUCE;
        for (int side = 1; side <= 2; side++) tn_visit(x->args[side], hoist_node, &inner);
    } else if (x->op == TN_REDUCE) {
        tn_dim extent = x->args[0]->args[0];
        tn_visit(extent, hoist_node, state);
        inner.axes |= TN_AXIS_BIT(x->args[0]->detail);
        if (extent->low < 1) inner.unsafe |= TN_HAS_CHECK;
        tn_visit(x->args[1], hoist_node, &inner);
    }
    return x->op != TN_CHOOSE && x->op != TN_REDUCE;
}

void tn_hoist(tn_printer *p, tn_expr *x, uint64_t axes) {
    tn_visit(x, hoist_node, &(hoisting){p, axes, 0});
}

// ---- Whole functions ----

void tn_print_index_function(tn_printer *p, const char *name, tn_dim x) {
    tn_begin_function(p, "TN_INLINE tn_index %s(const tn_arguments *args, tn_index batch)", name);
    tn_bind(p, tn_axis(0, tn_size(p->ir, 2)), "batch");
    tn_line(p, "return %s;", tn_emit(p, x));
    tn_end_function(p);
}

void tn_print_lanes_function(tn_printer *p, const char *name, tn_dims domain, tn_expr *body,
                             int lanes) {
    tn_dims at = tn_axes(domain);
    tn_begin_function(p,
                      "TN_INLINE void %s(const tn_arguments *args, tn_index batch, tn_index row, "
                      "tn_index column, float *values)",
                      name);
    tn_bind(p, at.at[0], "batch");
    tn_bind(p, at.at[1], "row");
    tn_bind(p, tn_given(p->ir, TN_FLOAT32), "values[lane]");
    tn_open_lanes(p, (tn_lanes){.axis = at.at[2], .first = "column", .width = lanes}, &body, 1);
    tn_line(p, "values[lane] = %s;", tn_emit(p, body));
    tn_close(p);
    tn_end_function(p);
}

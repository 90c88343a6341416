// The IR as text, for messages and for people who work on the compiler.
#include "ir/guards.h"
#include "ir/internal.h"

typedef struct printing {
    tn_text *text;
    int budget; // of nodes, since a DAG can be exponential as a tree
} printing;

static void print_expr(printing *p, tn_expr *x);

static const char *infix(tn_op op) {
    switch (op) {
    case TN_ADD: return " + ";
    case TN_SUBTRACT: return " - ";
    case TN_MULTIPLY: return " * ";
    case TN_DIVIDE:
    case TN_QUOTIENT: return " / ";
    case TN_REMAINDER: return " % ";
    case TN_EQUAL: return " == ";
    case TN_LESS: return " < ";
    case TN_LESS_EQUAL: return " <= ";
    case TN_AND: return " and ";
    case TN_OR: return " or ";
    default: return NULL;
    }
}

static void print_operand(printing *p, tn_expr *x) {
    bool brackets = x->op == TN_SUM || infix(x->op);
    if (brackets) tn_print(p->text, "(");
    print_expr(p, x);
    if (brackets) tn_print(p->text, ")");
}

static void print_args(printing *p, tn_expr *x, const char *separator) {
    for (int i = 0; i < x->count; i++) {
        if (i) tn_print(p->text, "%s", separator);
        (*separator == ',' ? print_expr : print_operand)(p, x->args[i]);
    }
}

static void print_sum(printing *p, tn_dim x) {
    for (int i = 0; i < tn_term_count(x); i++) {
        tn_term term = tn_term_at(x, i);
        unsigned long long size = term.factor < 0 ? -(uint64_t)term.factor : (uint64_t)term.factor;
        tn_print(p->text, "%s", term.factor < 0 ? (i ? " - " : "-") : i ? " + " : "");
        if (size != 1 || !term.monomial)
            tn_print(p->text, "%llu%s", size, term.monomial ? "*" : "");
        if (term.monomial) print_operand(p, term.monomial);
    }
}

static void print_expr(printing *p, tn_expr *x) {
    if (p->budget-- <= 0) {
        tn_print(p->text, "...");
    } else if (x->op == TN_CONSTANT && tn_is_float(x->type)) {
        tn_print(p->text, "%g", x->constant.real);
    } else if (x->op == TN_CONSTANT) {
        tn_print(p->text, "%lld", (long long)x->constant.integer);
    } else if (x->op == TN_SYMBOL) {
        tn_print(p->text, "%s", x->symbol->name);
    } else if (x->op == TN_AXIS) {
        tn_print(p->text, "i%d", x->detail);
    } else if (x->op == TN_SUM) {
        print_sum(p, x);
    } else if (x->op == TN_PRODUCT || infix(x->op)) {
        print_args(p, x, x->op == TN_PRODUCT ? "*" : infix(x->op));
    } else if (x->op == TN_LOAD || x->op == TN_LOAD_AT) {
        tn_print(p->text, "v%d[", x->value->id);
        print_args(p, x, ", ");
        tn_print(p->text, "]");
    } else {
        if (x->op == TN_REDUCE)
            tn_print(p->text, "reduce_%s(", tn_op_name((tn_op)x->detail));
        else if (x->op == TN_CAST)
            tn_print(p->text, "%s(", x->type == TN_INDEX ? "index" : tn_type_name(x->type));
        else
            tn_print(p->text, "%s(", tn_op_name(x->op));
        print_args(p, x, ", ");
        tn_print(p->text, ")");
    }
}

void tn_print_expr(tn_text *text, tn_expr *x) {
    print_expr(&(printing){text, 400}, x);
}

static bool collect_late_symbol(void *state, tn_expr *x) {
    if (x->op == TN_SYMBOL && x->symbol->definer) tn_pointer_set(state, x, x);
    return x->holds & TN_HAS_LATE_SYMBOL;
}

// A message must not make its check wait for more data than the condition does.
static bool is_known_to(const tn_node *check, tn_dim x) {
    tn_table symbols = {.arena = x->ir->arena};
    tn_visit(check->sizes.items[0], collect_late_symbol, &symbols);
    size_t count = symbols.count;
    tn_visit(x, collect_late_symbol, &symbols);
    return tn_is_symbolic(x) && symbols.count == count;
}

static void print_dim(tn_text *text, tn_dim x, bool by_hint) {
    tn_node *check = x && x->op != TN_CONSTANT ? x->ir->open_check : NULL;
    if (!x || (check && !is_known_to(check, x))) {
        tn_print(text, "?");
    } else if (check) {
        tn_print(text, "{%d}", check->sizes.count);
        TN_PUSH(x->ir->arena, check->sizes, x);
    } else if (by_hint && tn_is_symbolic(x) && !(x->holds & TN_HAS_LATE_SYMBOL)) {
        tn_print(text, "%lld", (long long)tn_hint(x));
    } else {
        tn_print_expr(text, x);
    }
}

static void print_dims(tn_text *text, tn_dims dims, bool by_hint) {
    tn_print(text, "[");
    for (int k = 0; k < dims.rank; k++) {
        if (k) tn_print(text, ", ");
        print_dim(text, dims.at[k], by_hint);
    }
    tn_print(text, "]");
}

void tn_print_dims(tn_text *text, tn_dims dims) {
    print_dims(text, dims, false);
}

static bool has_real_sizes(const tn_ir *ir) {
    return ir->assumptions && ir->assumptions->real;
}

const char *tn_dim_text(tn_dim x) {
    tn_text text = {.arena = x->ir->arena};
    print_dim(&text, x, has_real_sizes(x->ir));
    return text.bytes;
}

const char *tn_shape_text(tn_ir *ir, tn_dims shape) {
    tn_text text = {.arena = ir->arena};
    print_dims(&text, shape, has_real_sizes(ir));
    return text.bytes;
}

static void print_values(tn_text *text, const tn_values *values, bool with_types) {
    for (int i = 0; i < values->count; i++) {
        const tn_value *value = values->items[i];
        tn_print(text, "%sv%d", i ? ", " : "", value->id);
        if (!with_types) continue;
        tn_print(text, " %s%s", value->fixed ? "fixed " : "", tn_type_name(value->storage));
        print_dims(text, value->shape, false);
    }
}

static void print_block(tn_text *text, const tn_block *block, int indent) {
    tn_print(text, "%*sgiven ", indent, "");
    print_values(text, &block->parameters, true);
    for (int i = 0; i < block->nodes.count; i++) {
        const tn_node *node = block->nodes.items[i];
        tn_print(text, "\n%*s", indent, "");
        print_values(text, &node->outputs, true);
        for (int j = 0; j < node->symbols.count; j++)
            tn_print(text, " %s", node->symbols.items[j]->name);
        tn_print(text, " = %s ", tn_primitive_name(node->primitive));
        print_values(text, &node->inputs, false);
        for (int j = -1; j < node->sizes.count; j++) {
            tn_expr *x = j < 0 ? node->body : node->sizes.items[j];
            if (!x) continue;
            tn_print(text, " ");
            tn_print_expr(text, x);
        }
        if (node->origin) tn_print(text, "  # %s", node->origin->name);
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++) {
            tn_print(text, "\n");
            print_block(text, node->blocks[b], indent + 4);
        }
    }
    tn_print(text, "\n%*sgives ", indent, "");
    print_values(text, &block->results, false);
    for (int i = 0; i < block->sizes.count; i++) {
        tn_print(text, "; ");
        tn_print_expr(text, block->sizes.items[i]);
    }
}

void tn_print_ir(tn_text *text, const tn_ir *ir) {
    print_block(text, ir->main, 0);
    tn_print(text, "\n");
}

// A norm shares a kernel with its reader only if that takes each row once, along an axis of its
// own. These two rewrites bring more readers to that form, those of a block's peak among them.
#include "passes/pass.h"

static bool is_computed_map(const tn_value *value) {
    return tn_is_map(value) && !value->fixed && !value->pinned && !tn_is_transparent(value);
}

// ---- Rolls ----

enum { MOST_ROLLS = 3 }; // one after another

// A choice between two rows of one map becomes a load of the chosen row.
static tn_expr *load_chosen_row(void *state, tn_expr *x) {
    const uint64_t *along_row = state;
    if (x->op != TN_CHOOSE) return x;
    tn_expr *condition = x->args[0], *yes = x->args[1], *no = x->args[2];
    if (yes->op != TN_LOAD || no->op != TN_LOAD || yes->value != no->value ||
        !is_computed_map(yes->value) || condition->axes & *along_row ||
        condition->holds & TN_HAS_LOAD)
        return x;
    tn_dims index = tn_load_index(yes);
    for (int k = 0; k < index.rank; k++) {
        if (yes->args[k] == no->args[k]) continue;
        // Each side's index is now worked out on the other side too.
        if (k == index.rank - 1 || (yes->args[k]->holds | no->args[k]->holds) & TN_HAS_LOAD)
            return x;
        index.at[k] = tn_select(condition, yes->args[k], no->args[k]);
    }
    return tn_load(yes->value, index);
}

// A reader that went across the rows would take the norm in, and leave its statistics a step each.
static bool is_read_by_rows(const tn_pass *pass, const tn_value *value, int rolls_left) {
    tn_nodes readers = tn_readers(pass, value);
    for (int r = 0; r < readers.count; r++) {
        const tn_node *reader = readers.items[r];
        if (!reader || reader->primitive != TN_MAP_NODE || !reader->outputs.items[0]->shape.rank)
            return false;
        const tn_value *next = reader->outputs.items[0];
        uint64_t along_row = TN_AXIS_BIT(next->shape.rank - 1);
        tn_exprs loads = tn_loads(reader->body);
        for (int i = 0; i < loads.count; i++)
            for (int k = 0; loads.items[i]->value == value && k + 1 < value->shape.rank; k++)
                if (loads.items[i]->args[k]->axes & along_row) return false;
        if (reader->body->op == TN_CHOOSE && !next->pinned &&
            !(rolls_left && is_read_by_rows(pass, next, rolls_left - 1)))
            return false;
    }
    return true;
}

void tn_merge_rolls(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MAP_NODE || node->body->op != TN_CHOOSE) return;
    tn_value *value = node->outputs.items[0];
    if (!is_computed_map(value) || value->shape.rank < 2 ||
        !is_read_by_rows(pass, value, MOST_ROLLS))
        return;
    uint64_t along_row = TN_AXIS_BIT(value->shape.rank - 1);
    tn_expr *body = tn_rewrite(node->body, TN_HAS_LOAD, load_chosen_row, &along_row);
    if (body->op == TN_LOAD) tn_replace_value(pass, value, tn_map(value->type, value->shape, body));
}

// ---- Rows that are laid end to end ----

// What the pass's table says of a map. Its axis is the last.
static const char is_statistic, is_normed;

static const void *kind_of(tn_pass *pass, const tn_value *value) {
    return tn_pointer_get(tn_pass_table(pass), value);
}

static const void *find_kind(tn_pass *pass, const tn_value *value) {
    tn_expr *body = value->producer->body;
    if (body->holds & TN_HAS_REDUCE) return &is_statistic;
    uint64_t along_row = TN_AXIS_BIT(value->shape.rank - 1);
    tn_exprs loads = tn_loads(body);
    bool reads_statistic = false, reads_normed = false, reads_other = false;
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        const void *kind = kind_of(pass, load->value);
        if (kind == &is_statistic && !(load->axes & along_row))
            reads_statistic = true;
        else if (kind == &is_normed && tn_readers(pass, load->value).count == 1)
            reads_normed |= load->args[load->count - 1]->axes == along_row;
        else
            reads_other |= !load->value->fixed;
    }
    if (reads_normed || (reads_statistic && reads_other)) return &is_normed;
    return reads_statistic ? &is_statistic : NULL;
}

// The length of the blocks along the map's last axis, if it reads a value and a statistic of each
// of its blocks, as a dynamic quantiser does. Else NULL.
static tn_dim block_of(tn_pass *pass, const tn_value *value, tn_value **blocked) {
    int last = value->shape.rank - 1;
    tn_dims at = tn_axes(value->shape);
    tn_exprs loads = tn_loads(value->producer->body);
    for (int i = 0; i < loads.count; i++) {
        const tn_value *statistic = loads.items[i]->value;
        if (kind_of(pass, statistic) != &is_statistic || statistic->shape.rank != last + 1)
            continue;
        tn_dim block = tn_exact_quotient(value->shape.at[last], statistic->shape.at[last]);
        if (!block || block->low < 2 || block == value->shape.at[last] ||
            !tn_same_dims(tn_load_index(loads.items[i]),
                          tn_dims_set(at, last, tn_quotient(at.at[last], block))))
            continue;
        for (int j = 0; j < loads.count; j++) {
            *blocked = loads.items[j]->value;
            if (tn_reads_value(statistic->producer->body, *blocked)) return block;
        }
    }
    return NULL;
}

// The length of a norm's rows, if the map's last axis runs through several of them, and is no other
// norm's row. Else NULL.
static tn_dim joined_row(tn_pass *pass, const tn_value *value) {
    int last = value->shape.rank - 1;
    tn_exprs loads = tn_loads(value->producer->body);
    tn_dim found = NULL;
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        if (kind_of(pass, load->value) != &is_normed) continue;
        tn_dim row = load->value->shape.at[load->count - 1], along = tn_axes(value->shape).at[last];
        if (load->args[load->count - 1] == along) return NULL;
        if (row->low > 1 && tn_readers(pass, load->value).count == 1 &&
            load->args[load->count - 1] == tn_remainder(along, row) &&
            tn_exact_quotient(value->shape.at[last], row))
            found = row;
    }
    return found;
}

static bool is_a_result(const tn_pass *pass, const tn_value *value) {
    tn_nodes readers = tn_readers(pass, value);
    for (int i = 0; i < readers.count; i++)
        if (!readers.items[i]) return true;
    return false;
}

// Such a map is made with those rows as an axis, and leaves a view in its own shape.
void tn_split_joined_rows(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MAP_NODE) return;
    tn_value *value = node->outputs.items[0];
    int last = value->shape.rank - 1;
    if (value->fixed || last < 0 || tn_is_transparent(value)) return;
    bool splits =
        last + 1 < TN_MAX_RANK && !(node->body->holds & TN_HAS_REDUCE) && !is_a_result(pass, value);
    tn_value *blocked;
    tn_dim row = splits ? block_of(pass, value, &blocked) : NULL;
    // Inlined among blocks, a norm would leave its statistics a step each.
    if (row && kind_of(pass, blocked) == &is_normed) blocked->pinned = true;
    if (splits && !row) row = joined_row(pass, value);
    if (row) {
        tn_dims shape =
            tn_dims_set(value->shape, last, tn_exact_quotient(value->shape.at[last], row));
        shape = tn_dims_append(shape, row);
        tn_dims at = tn_axes(shape), index = tn_dims_range(at, 0, last + 1);
        index.at[last] = tn_add(tn_multiply(at.at[last], row), at.at[last + 1]);
        tn_value *split = tn_map(value->type, shape, tn_substitute(node->body, index));
        if (value->pinned) split = tn_pinned_copy(split, value->storage);
        split->storage = value->storage;
        split->name = value->name;
        tn_inherit_readers(pass, split, value);
        tn_replace_value(pass, value, tn_reshape(split, value->shape));
        value = split;
    }
    tn_pointer_set(tn_pass_table(pass), value, (void *)find_kind(pass, value));
}

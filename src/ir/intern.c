// The table that makes equal expressions one node, and the memo that walks over them use.
#include <string.h>

#include "ir/internal.h"

struct tn_interner {
    tn_expr **nodes;
    int count, capacity;
};

const char *tn_op_name(tn_op op) {
    static const char *const names[] = {
#define X(op, name, operands) #name,
        TN_ARITHMETIC(X) TN_STRUCTURE(X)
#undef X
    };
    return names[op];
}

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
    hash = (hash ^ (hash >> 32)) * 0xd6e8feb86659fd93u;
    return hash ^ (hash >> 29);
}

static uint64_t subject_hash(tn_expr *x) {
    if (x->op == TN_SYMBOL) return (uint64_t)x->symbol->id;
    if (x->op != TN_LOAD && x->op != TN_LOAD_AT) return 0;
    return x->value->fixed ? x->value->fingerprint.low : (uint64_t)x->value->id;
}

static uint64_t structural_hash(tn_expr *x) {
    uint64_t hash = mix(x->op | (uint64_t)x->type << 8 | (uint64_t)x->detail << 16 |
                            (uint64_t)x->saturate << 32 | (uint64_t)x->care << 33,
                        0x51ed27);
    hash = mix(mix(mix(hash, x->constant.raw[0]), x->constant.raw[1]), subject_hash(x));
    for (int i = 0; i < x->count; i++) {
        hash = mix(hash, x->args[i]->hash);
        if (x->factors) hash = mix(hash, (uint64_t)x->factors[i]);
    }
    return hash;
}

static bool same_node(tn_expr *a, tn_expr *b) {
    if (a->hash != b->hash || a->op != b->op || a->type != b->type || a->count != b->count ||
        a->subject != b->subject || a->detail != b->detail || a->saturate != b->saturate ||
        a->care != b->care || a->constant.raw[0] != b->constant.raw[0] ||
        a->constant.raw[1] != b->constant.raw[1])
        return false;
    for (int i = 0; i < a->count; i++)
        if (a->args[i] != b->args[i] || (a->factors && a->factors[i] != b->factors[i]))
            return false;
    return true;
}

static tn_expr **find(const struct tn_interner *table, tn_expr *x) {
    size_t mask = (size_t)table->capacity - 1, place = x->hash & mask;
    while (table->nodes[place] && !same_node(table->nodes[place], x)) place = (place + 1) & mask;
    return &table->nodes[place];
}

static struct tn_interner *table_with_room(tn_ir *ir) {
    if (!ir->interner) ir->interner = TN_NEW(ir->arena, struct tn_interner, 1);
    struct tn_interner *table = ir->interner;
    if (2 * table->count < table->capacity) return table;
    struct tn_interner larger = {NULL, table->count, table->capacity ? 4 * table->capacity : 1024};
    larger.nodes = TN_NEW(ir->arena, tn_expr *, larger.capacity);
    for (int i = 0; i < table->capacity; i++)
        if (table->nodes[i]) *find(&larger, table->nodes[i]) = table->nodes[i];
    *table = larger;
    return table;
}

static void derive_contents(struct tn_expr *x) {
    x->holds = 0;
    x->axes = 0;
    for (int i = 0; i < x->count; i++) {
        x->holds |= x->args[i]->holds;
        x->axes |= x->args[i]->axes;
    }
    switch (x->op) {
    case TN_SYMBOL:
        x->holds |= x->symbol->definer ? TN_HAS_LATE_SYMBOL : TN_HAS_INPUT_SYMBOL;
        break;
    case TN_GIVEN: x->axes = TN_GIVEN_BIT; break;
    case TN_AXIS:
        // A loop binds an axis, so using it evaluates nothing in its extent.
        x->ir->has_ragged_axes |= !tn_is_symbolic(x->args[0]);
        x->holds &= TN_HAS_SYMBOL;
        x->axes |= TN_AXIS_BIT(x->detail);
        break;
    case TN_CHECKED: x->holds |= TN_HAS_CHECK; break;
    case TN_LOAD:
    case TN_LOAD_AT: x->holds |= TN_HAS_LOAD; break;
    case TN_REDUCE:
        x->holds |= TN_HAS_REDUCE | x->args[0]->args[0]->holds;
        x->axes &= ~TN_AXIS_BIT(x->args[0]->detail);
        break;
    default: break;
    }
}

static void derive_depths(struct tn_expr *x) {
    x->formula_depth = x->height = 0;
    for (int i = 0; i < x->count; i++) {
        if (x->args[i]->formula_depth > x->formula_depth)
            x->formula_depth = x->args[i]->formula_depth;
        if (x->args[i]->height > x->height) x->height = x->args[i]->height;
    }
    ++*(tn_is_symbolic(x) ? &x->formula_depth : &x->height);
    if (x->formula_depth > TN_MAX_FORMULA_DEPTH || x->height > TN_MAX_FORMULA_DEPTH)
        tn_refuse(x->ir,
                  "a size or an index needs a formula more than %d levels deep\n"
                  "export the model with fixed input sizes",
                  TN_MAX_FORMULA_DEPTH);
}

tn_expr *tn_intern(tn_ir *ir, struct tn_expr draft) {
    enum { WORK_OF_A_NEW_NODE = 32 };
    tn_spend(ir, 1 + draft.count);
    draft.ir = ir;
    draft.hash = structural_hash(&draft);
    struct tn_interner *table = table_with_room(ir);
    tn_expr **place = find(table, &draft);
    if (*place) return *place;

    tn_spend(ir, WORK_OF_A_NEW_NODE + draft.count);
    derive_contents(&draft);
    derive_depths(&draft);
    tn_derive_range(&draft);
    bool single = draft.low == draft.high && draft.low != INT64_MIN && draft.low != INT64_MAX;
    if (single && draft.op != TN_CONSTANT && !(draft.holds & TN_HAS_CHECK))
        return tn_integer(ir, draft.type, draft.low);

    draft.id = table->count++;
    if (draft.count) draft.args = TN_COPY(ir->arena, tn_expr *, draft.args, draft.count);
    if (draft.factors) draft.factors = TN_COPY(ir->arena, int64_t, draft.factors, draft.count);
    return *place = TN_COPY(ir->arena, struct tn_expr, &draft, 1);
}

tn_expr *tn_make(tn_op op, tn_type type, int count, tn_expr *const *args) {
    return tn_intern(args[0]->ir,
                     (struct tn_expr){.op = op, .type = type, .count = count, .args = args});
}

static tn_memo_entry *memo_place(tn_memo_entry *entries, int capacity, tn_expr *key) {
    size_t mask = (size_t)capacity - 1, place = ((size_t)key->id * 0x9e3779b1u >> 8) & mask;
    while (entries[place].key && entries[place].key != key) place = (place + 1) & mask;
    return &entries[place];
}

tn_expr *tn_memo_get(const tn_memo *memo, tn_expr *key) {
    return memo->entries ? memo_place(memo->entries, memo->capacity, key)->value : NULL;
}

// The IR keeps a list of spare tables for each size, linked through their first entries.
static tn_memo_entry **spare_tables(tn_ir *ir, int capacity) {
    return &ir->spare_memos[__builtin_ctz((unsigned)capacity) / 2];
}

static tn_memo_entry *empty_table(tn_ir *ir, int capacity) {
    tn_memo_entry **spares = spare_tables(ir, capacity), *entries = *spares;
    if (!entries) return TN_NEW(ir->arena, tn_memo_entry, capacity);
    *spares = entries->next_spare;
    return memset(entries, 0, (size_t)capacity * sizeof *entries);
}

tn_expr *tn_end_memo(tn_memo *memo, tn_expr *result) {
    if (memo->capacity > TN_COUNT(memo->first)) {
        tn_memo_entry **spares = spare_tables(result->ir, memo->capacity);
        memo->entries->next_spare = *spares;
        *spares = memo->entries;
    }
    return result;
}

void tn_memo_set(tn_memo *memo, tn_expr *key, tn_expr *value) {
    if (!memo->entries) {
        memo->entries = memo->first;
        memo->capacity = TN_COUNT(memo->first);
    } else if (4 * memo->count >= 3 * memo->capacity) {
        int capacity = 4 * memo->capacity;
        tn_memo_entry *entries = empty_table(key->ir, capacity);
        for (int i = 0; i < memo->capacity; i++)
            if (memo->entries[i].key)
                *memo_place(entries, capacity, memo->entries[i].key) = memo->entries[i];
        tn_end_memo(memo, key);
        memo->entries = entries;
        memo->capacity = capacity;
    }
    tn_memo_entry *place = memo_place(memo->entries, memo->capacity, key);
    memo->count += !place->key;
    *place = (tn_memo_entry){.key = key, .value = value};
}

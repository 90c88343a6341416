// Comparing. One walk goes over the real run's values and asks up to three things of each tensor:
//
//   - Is it what was expected? That is from the caller, or from an earlier walk in float64.
//   - If the run stored it, is it what the reference makes of the run's own inputs to that step?
//   - If the caller's value is another, does the node at least give it from the caller's inputs?
//
// The first says where results part. The other two say whether that is this node's doing.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/pattern.h"
#include "debug/comparison.h"
#include "debug/nodes.h"
#include "debug/observe.h"
#include "debug/spool.h"
#include "runtime/context.h"

enum {
    MOST_PICTURES = 3000,
    FEW_ELEMENTS = 16,     // too few for their own size to say what an error is small against
    FRAGILE_SHARE = 50,    // one element in this many may fall on the other side of a rounding
    FEWEST_FOR_A_FLIP = 5, // elements for each that is flipped; a wrong rounding moves half
};

// The default relative tolerances, by the coarsest arithmetic that the walk has met so far.
typedef enum grain { FINE, HALF, QUANTIZED, BRAIN } grain;
static const struct {
    double step, total;
} defaults[] = {[FINE] = {1e-4, 1e-3},
                [HALF] = {1e-2, 5e-2},
                [QUANTIZED] = {1e-2, 2e-1},
                [BRAIN] = {8e-2, 4e-1}};

typedef struct comparing {
    tn_comparison *result;
    tn_context *context;
    tn_compare_options options;
    tn_arena *arena;
    tn_walker walker;
    tn_spool *spool;
    tn_table reference;         // from a key to a tn_spooled
    tn_table rows;              // by key
    grain grain, earlier_grain; // with the tensor at hand, and before it
} comparing;

// Sequences inside loops would take room by the square of their length, and their elements are
// compared where they are made.
static int items_of(const tn_stop *stop) {
    return stop->value->is_sequence && stop->scope->depth ? 0 : stop->value->count;
}

static const char *item_key(tn_arena *arena, const char *key, bool is_sequence, int item) {
    return is_sequence ? tn_format(arena, "%s/%d", key, item) : key;
}

// ---- What is expected ----

static void keep_reference(void *user, const tn_stop *stop) {
    comparing *c = user;
    if (!stop->node) return;
    if (c->context->cancelled) tn_raise(TN_CANCELLED, "the comparison was cancelled");
    // Rounding once to float32 costs nothing that a tolerance could see, and halves the file.
    tn_type type = stop->value->type == TN_FLOAT64 && stop->value->declared != TN_FLOAT64
                       ? TN_FLOAT32
                       : stop->value->type;
    tn_held *value = tn_hold_as(c->walker.holder, stop->value, type);
    for (int i = 0; i < items_of(stop); i++) {
        tn_spooled kept = tn_spool_tensor(c->spool, &value->tensors[i]);
        tn_name_set(&c->reference, item_key(c->arena, stop->key, value->is_sequence, i),
                    TN_COPY(c->arena, tn_spooled, &kept, 1));
    }
    tn_drop(value);
}

static void walk_reference(comparing *c, tn_held *const *inputs) {
    tn_walker walker = c->walker;
    walker.wide = TN_FLOAT64;
    walker.computes_all = false;
    walker.adopts_only_random = true;
    walker.visit = keep_reference;
    tn_walk(&walker, inputs);
}

// NULL if nothing is expected under that key.
static tn_held *expected_tensor(comparing *c, const char *key) {
    tn_tensor tensor = {0};
    const tn_spooled *kept = tn_name_get(&c->reference, key);
    if (c->options.expected && c->options.expected(c->options.user, key, &tensor) != TN_OK)
        tn_raise(TN_CANCELLED, "the expected value of '%s' could not be had", key);
    if (!kept && !tensor.type) return NULL;
    if (!kept &&
        (!tn_type_bits(tensor.type) || tensor.memory != TN_HOST_MEMORY || tensor.rank < 0 ||
         tn_count_of(&tensor) < 0 || (!tensor.data && tn_count_of(&tensor))))
        tn_raise(TN_INVALID_ARGUMENT, "what is expected of '%s' is no tensor in host memory", key);
    tn_held *value =
        tn_new_held(c->walker.holder, kept ? kept->tensor.type : tensor.type, 1, false);
    *value->tensors = kept ? tn_unspool(c->spool, kept, &value->arena)
                           : tn_copy_tensor(&value->arena, &tensor, tensor.type);
    return value;
}

// ---- Tolerances ----

static void follow_grain(comparing *c, const tn_stop *stop) {
    tn_type type = stop->value->declared;
    bool quantizes = stop->node && strstr(stop->node->type, "Quantize");
    bool rounds =
        type == TN_FLOAT16 || (stop->node && tn_node_integer(stop->node, "accuracy_level", 0) >= 2);
    grain met = type == TN_BFLOAT16 ? BRAIN : quantizes ? QUANTIZED : rounds ? HALF : FINE;
    c->earlier_grain = c->grain;
    if (met > c->grain && !stop->value->fixed) c->grain = met;
}

static tn_allowance allowance(const comparing *c, tn_row *row, const char *name, double rtol) {
    double atol = -1;
    for (int i = 0; i < c->options.tolerance_count; i++) {
        const tn_tolerance *given = &c->options.tolerances[i];
        if (given->pattern && !tn_matches_pattern(given->pattern, row->name) &&
            !tn_matches_pattern(given->pattern, name))
            continue;
        row->decisive |= given->pattern != NULL;
        if (given->rtol >= 0) rtol = given->rtol;
        if (given->atol >= 0) atol = given->atol;
    }
    return (tn_allowance){rtol, atol < 0 ? rtol * row->scale : atol};
}

static double scale_of(const tn_row *row, const tn_tensor *like) {
    double scale = tn_measure_magnitude(like).scale;
    for (int i = 0; tn_count_of(like) < FEW_ELEMENTS && i < row->inputs.count; i++)
        if (tn_is_float(row->inputs.items[i]->tensor.type) && !row->inputs.items[i]->fixed)
            scale = fmax(scale, fmin(row->inputs.items[i]->scale, 1));
    return scale;
}

static bool fails(const tn_difference *difference, bool fragile) {
    return tn_differs(difference) && (difference->other_shape || difference->lost || !fragile ||
                                      difference->failures * FRAGILE_SHARE > difference->count);
}

// Many steps' worth of rounding lies between the inputs and the outputs of these.
static bool is_one_step(const comparing *c, const tn_onnx_node *node) {
    return !tn_has_subgraphs(node) && !tn_find_function(c->walker.network, node) &&
           !tn_node_is(node, "LSTM GRU RNN");
}

static double own_rtol(const comparing *c, const tn_onnx_node *node, grain met) {
    return is_one_step(c, node) ? defaults[met].step : defaults[met].total;
}

// ---- A node on the expected inputs ----

static tn_held *expected_sequence(comparing *c, const tn_named_value *named) {
    const tn_held *like = named->value;
    tn_held *list = tn_new_held(c->walker.holder, like->type, like->count, true);
    for (int i = 0; i < like->count; i++) {
        tn_held *item = expected_tensor(c, item_key(&list->arena, named->key, true, i));
        bool usable = item && (item->type == TN_STRING) == (like->type == TN_STRING);
        if (usable) list->tensors[i] = tn_copy_tensor(&list->arena, item->tensors, like->type);
        tn_drop(item);
        if (usable) continue;
        tn_drop(list);
        return NULL;
    }
    return list;
}

// The model's own weights, and else the caller's values. NULL if one is missing.
static tn_held *expected_input(comparing *c, const tn_walk_scope *scope, const char *name) {
    const tn_named_value *named = tn_look_up(scope, name);
    tn_held *own = named->value;
    if (named->is_initializer || own->count < 1) return tn_retain(own);
    tn_held *value =
        own->is_sequence ? expected_sequence(c, named) : expected_tensor(c, named->key);
    if (value && (value->type == TN_STRING) == (own->type == TN_STRING)) {
        value->declared = own->declared;
        return value;
    }
    tn_drop(value);
    bool made_by_node = tn_name_get(&c->rows, item_key(c->arena, named->key, own->is_sequence, 0));
    return own->fixed || (!made_by_node && !scope->owner) ? tn_retain(own) : NULL;
}

typedef struct replay {
    tn_evaluation evaluation;
    tn_held **outputs;
} replay;

static void evaluate_replay(void *argument) {
    replay *r = argument;
    tn_evaluate_node(&r->evaluation, r->outputs);
}

// NULL if the node cannot be evaluated on the expected inputs.
static tn_held *replay_node(comparing *c, const tn_stop *stop) {
    const tn_evaluation *e = stop->evaluation;
    tn_held **values = TN_NEW(c->arena, tn_held *, e->names.count);
    replay r = {*e, TN_NEW(c->arena, tn_held *, e->node->outputs.count)};
    r.evaluation.values = values;
    bool whole = true;
    for (int i = 0; i < e->names.count && whole; i++) {
        if (e->values[i]) values[i] = expected_input(c, stop->scope, e->names.items[i]);
        whole = values[i] || !e->values[i];
    }
    bool evaluated = whole && tn_protect(evaluate_replay, &r) == TN_OK;
    tn_held *output = evaluated ? tn_retain(r.outputs[stop->position]) : NULL;
    for (int i = 0; i < e->names.count; i++) tn_drop(values[i]);
    for (int i = 0; i < e->node->outputs.count; i++) tn_drop(r.outputs[i]);
    return output;
}

static const char *find_changed_weight(comparing *c, const tn_stop *stop) {
    const tn_evaluation *e = stop->evaluation;
    for (int i = 0; i < e->names.count; i++) {
        const tn_named_value *named = tn_look_up(stop->scope, e->names.items[i]);
        tn_held *saved = named && named->is_initializer ? expected_tensor(c, named->key) : NULL;
        if (!saved) continue;
        const tn_allowance half_rounding = {1e-3, 1e-7};
        tn_difference difference =
            tn_measure_difference(named->value->tensors, saved->tensors, half_rounding, 0);
        tn_drop(saved);
        if (tn_differs(&difference)) return tn_format(&c->result->arena, "%s", named->key);
    }
    return NULL;
}

static void judge_node(comparing *c, tn_row *row, const tn_stop *stop, int item,
                       const tn_tensor *expected) {
    // A weight that is another needs no allowance for coarse arithmetic to show.
    const char *weight = find_changed_weight(c, stop);
    tn_allowance allowed =
        allowance(c, row, stop->name, own_rtol(c, stop->node, weight ? FINE : c->grain));
    tn_difference close =
        tn_measure_difference(&stop->value->tensors[item], expected, allowed, row->scale);
    tn_held *replayed = tn_differs(&close) ? replay_node(c, stop) : NULL;
    if (replayed && item < replayed->count) {
        tn_difference own =
            tn_measure_difference(&replayed->tensors[item], expected, allowed, row->scale);
        // One operator on equal inputs has no excuse, unless it rounds to a grid.
        bool rounds = strstr(stop->node->type, "Quantize") || !is_one_step(c, stop->node);
        if (fails(&own, rounds && replayed->fragile)) {
            row->own = own;
            row->verdict = TN_DEPARTS;
            row->changed_weight = weight;
        }
    }
    tn_drop(replayed);
}

// ---- The rows ----

static tn_row *new_row(comparing *c, const tn_stop *stop, int item) {
    tn_arena *arena = &c->result->arena;
    const tn_tensor *found = &stop->value->tensors[item];
    tn_row *row = TN_NEW(arena, tn_row, 1);
    *row = (tn_row){
        .place = c->result->rows.count,
        .name =
            tn_format(arena, "%s", item_key(c->arena, stop->key, stop->value->is_sequence, item)),
        .node = tn_format(arena, "%s", tn_node_label(stop->node)),
        .operation = tn_format(arena, "%s", stop->node->type),
        .source = tn_format(arena, "%s", stop->node->source),
        .inside = tn_format(arena, "%s", stop->scope->prefix),
        .tensor = {stop->value->declared, found->rank,
                   TN_COPY(arena, int64_t, found->shape, found->rank), NULL, TN_HOST_MEMORY},
        .storage = tn_observed_storage(c->walker.observed, stop->scope, stop->name),
        .kept_work = tn_observed_float32_work(c->walker.observed, stop->scope, stop->name),
        .fixed = stop->computed->fixed,
        .random = stop->computed->random,
        .magnitude = tn_measure_magnitude(found)};
    row->exact_peak = row->magnitude.peak;
    const tn_onnx_graph *main = &c->walker.network->graph;
    for (int i = 0; !stop->scope->owner && i < main->outputs.count; i++)
        row->decisive = row->is_output |= !strcmp(main->outputs.items[i].name, stop->name);
    for (int i = 0; i < stop->evaluation->names.count; i++) {
        const tn_named_value *named = tn_look_up(stop->scope, stop->evaluation->names.items[i]);
        tn_row *input = named ? tn_name_get(&c->rows, named->key) : NULL;
        if (input) TN_PUSH(arena, row->inputs, input);
    }
    tn_name_set(&c->rows, row->name, row);
    TN_PUSH(arena, c->result->rows, row);
    return row;
}

// A quantiser's codes as numbers. Transformer Engine's are FP8, given as bytes.
static tn_tensor as_numbers(tn_arena *arena, const tn_onnx_node *node, tn_tensor codes) {
    if (codes.type == TN_UINT8 && strstr(node->type, "FP8")) codes.type = TN_FLOAT8_E4M3FN;
    return tn_copy_tensor(arena, &codes, TN_FLOAT32);
}

typedef struct excuse {
    const tn_row *row;
    const tn_onnx_node *node;
    const tn_tensor *found, *computed;
    bool holds;
} excuse;

// What a step quantises may be off by that step's own tolerance, and its code then by one more.
static void excuse_codes(tn_arena *arena, void *argument) {
    excuse *e = argument;
    tn_tensor found = as_numbers(arena, e->node, *e->found);
    tn_tensor computed = as_numbers(arena, e->node, *e->computed);
    bool is_even = tn_is_integer(e->found->type) && !strstr(e->node->type, "FP8");
    double rtol = e->row->own.allowed.rtol, scale = tn_measure_magnitude(&computed).scale;
    double apart = tn_type_bits(e->found->type) < 8   ? 1
                   : e->found->type == TN_FLOAT8_E5M2 ? 0.25
                                                      : 0.125;
    tn_allowance allowed = {rtol + (is_even ? 0 : apart), rtol * scale + is_even};
    tn_difference gross = tn_measure_difference(&found, &computed, allowed, scale);
    e->holds = !fails(&gross, true);
}

static bool are_flips(const tn_row *row, const tn_stop *stop, const tn_tensor *found,
                      const tn_tensor *computed) {
    excuse e = {row, stop->node, found, computed, false};
    if (stop->computed->fragile && strstr(stop->node->type, "Quantize") &&
        tn_type_bits(found->type) <= 8 && !row->own.other_shape &&
        row->own.failures * FEWEST_FOR_A_FLIP <= row->own.count)
        tn_check(tn_with_arena(excuse_codes, &e));
    return e.holds;
}

static void judge_step(comparing *c, tn_row *row, const tn_stop *stop, const tn_tensor *found,
                       const tn_tensor *computed) {
    tn_allowance allowed = allowance(c, row, stop->name, own_rtol(c, stop->node, c->grain));
    row->own = tn_measure_difference(found, computed, allowed, row->scale);
    if (!fails(&row->own, stop->computed->fragile)) return;
    // Float32's own rounding flips too few codes to need an excuse.
    if (c->earlier_grain != FINE && are_flips(row, stop, found, computed)) return;
    row->exact_peak = tn_measure_magnitude(computed).peak;
    row->verdict = TN_WRONG;
    if (row->own.other_shape)
        row->expected_shape = tn_format_shape(&c->result->arena, computed->rank, computed->shape);
}

// Whether the expected sequence, if there is one, has as many elements.
static bool has_length(comparing *c, const tn_stop *stop) {
    int count = stop->value->count, present[3];
    const int items[] = {0, count - 1, count};
    for (int i = 0; i < TN_COUNT(items); i++) {
        tn_held *item = expected_tensor(c, item_key(c->arena, stop->key, true, items[i]));
        present[i] = item != NULL;
        tn_drop(item);
    }
    return !present[0] || (present[1] && !present[2]);
}

// Whether a few of its elements are one step off, where it rounds inputs that match.
static bool is_flipped(const tn_row *row, const tn_onnx_node *node) {
    bool rounds = tn_node_is(node, "Round Floor Ceil") ||
                  (tn_is_integer(row->tensor.type) &&
                   (strstr(node->type, "Quantize") || strstr(node->type, "QLinear") ||
                    tn_node_is(node, "Cast QGemm")));
    const tn_difference *d = &row->total;
    bool few = d->failures == 1 || d->failures * FEWEST_FOR_A_FLIP <= d->count;
    if (!rounds || !few || d->other_shape || d->lost || d->absolute != 1) return false;
    for (int i = 0; i < row->inputs.count; i++)
        if (row->inputs.items[i]->verdict != TN_MATCHES) return false;
    return row->inputs.count;
}

static void judge(comparing *c, const tn_stop *stop, int item) {
    tn_row *row = new_row(c, stop, item);
    const tn_tensor *found = &stop->value->tensors[item];
    const tn_tensor *computed =
        stop->observed && !stop->computed->random && item < stop->computed->count
            ? &stop->computed->tensors[item]
            : NULL;
    tn_held *held = stop->value->random ? NULL : expected_tensor(c, row->name);
    const tn_tensor *expected = held ? held->tensors : NULL;
    row->scale = scale_of(row, expected ? expected : computed ? computed : found);
    if (expected) {
        row->total = tn_measure_difference(
            found, expected, allowance(c, row, stop->name, defaults[c->grain].total), row->scale);
        row->expected_shape = tn_format_shape(&c->result->arena, expected->rank, expected->shape);
        if (stop->value->is_sequence && !item && !has_length(c, stop)) {
            row->total.other_shape = true;
            row->expected_shape = "a sequence of another length";
        }
        row->verdict = tn_differs(&row->total) ? TN_ACCUMULATED : TN_MATCHES;
    }
    if (computed) judge_step(c, row, stop, found, computed);
    if (expected && c->options.expected && row->verdict < TN_WRONG)
        judge_node(c, row, stop, item, expected);
    if (row->verdict == TN_ACCUMULATED && is_flipped(row, stop->node)) row->verdict = TN_FLIPPED;
    if (c->options.finite && row->verdict < TN_WRONG && !row->fixed &&
        (row->magnitude.nans || row->magnitude.infinities))
        row->verdict = TN_NOT_FINITE;
    if (c->options.pictures &&
        (row->place < MOST_PICTURES || row->verdict >= TN_WRONG || row->is_output))
        row->picture = tn_draw(&c->result->arena, found, expected, row->scale);
    tn_drop(held);
}

// The caller's values are of no use if they came from other inputs.
static void check_input(comparing *c, const tn_stop *stop) {
    bool is_input = false;
    for (int i = 0; !stop->scope->owner && i < stop->scope->graph->inputs.count; i++)
        is_input |= !strcmp(stop->scope->graph->inputs.items[i].name, stop->name);
    tn_held *saved = is_input && !stop->value->is_sequence && stop->value->count == 1
                         ? expected_tensor(c, stop->key)
                         : NULL;
    if (!saved) return;
    tn_allowance rounding = {defaults[c->grain].step, defaults[c->grain].step};
    tn_difference difference =
        tn_measure_difference(stop->value->tensors, saved->tensors, rounding, 0);
    tn_drop(saved);
    if (tn_differs(&difference))
        tn_raise(TN_INVALID_ARGUMENT, "input '%s' is not the one that %s was made with", stop->name,
                 c->result->against);
}

static void visit(void *user, const tn_stop *stop) {
    comparing *c = user;
    if (c->context->cancelled) tn_raise(TN_CANCELLED, "the comparison was cancelled");
    follow_grain(c, stop);
    if (!stop->node) check_input(c, stop);
    for (int item = 0; stop->computed && item < items_of(stop); item++) judge(c, stop, item);
}

static void check_patterns(const comparing *c) {
    for (int i = 0; i < c->options.tolerance_count; i++) {
        const char *pattern = c->options.tolerances[i].pattern;
        const char *inner = pattern ? tn_format(c->arena, "*/%s", pattern) : NULL;
        bool used = !pattern;
        for (int r = 0; r < c->result->rows.count && !used; r++)
            used = tn_matches_pattern(pattern, c->result->rows.items[r]->name) ||
                   tn_matches_pattern(inner, c->result->rows.items[r]->name);
        if (!used)
            tn_log(&c->context->engine->hooks, TN_WARNING,
                   "the tolerance for '%s' matches no tensor of this run", pattern);
    }
}

static void compare(tn_arena *arena, void *argument) {
    comparing *c = argument;
    tn_comparison *result = c->result;
    const tn_engine *engine = c->context->engine;
    if (c->options.tolerance_count < 0 || (c->options.tolerance_count && !c->options.tolerances))
        tn_raise(TN_INVALID_ARGUMENT, "the list of tolerances is NULL or has a negative length");
    result->against_reference = !c->options.expected;
    result->against = tn_format(&result->arena, "%s",
                                !c->options.expected ? "the float64 reference"
                                : c->options.against ? c->options.against
                                                     : "the expected tensors");
    result->device = tn_format(&result->arena, "%s", engine->device->name);
    result->precision = engine->build.precision;
    result->widens_operands = engine->kind == TN_DEVICE_CPU;
    c->grain = result->precision == TN_PRECISION_BF16 ? BRAIN : result->precision ? HALF : FINE;
    c->arena = c->reference.arena = c->rows.arena = arena;
    c->spool = tn_new_spool(arena);
    c->walker = tn_walker_for(arena, c->context);
    c->walker.computes_all = true;
    c->walker.user = c;
    c->walker.visit = visit;
    tn_held **inputs = tn_hold_inputs(arena, c->walker.holder, c->context);
    tn_observe(arena, c->context, &c->walker);
    if (!c->options.expected) walk_reference(c, inputs);
    tn_walk(&c->walker, inputs);
    check_patterns(c);

    bool checked = !c->options.expected;
    for (int i = 0; i < result->rows.count; i++) checked |= result->rows.items[i]->total.measured;
    if (!checked)
        tn_raise(TN_INVALID_ARGUMENT, "%s holds none of the tensors that the model computes",
                 result->against);
    tn_conclude(result);
}

// Compares a context's run into `comparison`, raising. The device must be entered.
static void compare_run(tn_comparison *comparison, tn_context *context,
                        const tn_compare_options *options) {
    comparing c = {.result = comparison, .context = context};
    tn_read_sized(&c.options, sizeof c.options, options, "tn_compare_options");
    tn_check(tn_with_arena(compare, &c));
}

// ---- The public functions ----

typedef struct request {
    tn_comparison *comparison;
    tn_context *context;
    const tn_compare_options *options;
} request;

static void serve_request(void *argument) {
    const request *r = argument;
    compare_run(r->comparison, r->context, r->options);
}

tn_status tn_context_compare(tn_context *context, const tn_compare_options *options,
                             tn_comparison **comparison) {
    if (!comparison) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    *comparison = calloc(1, sizeof **comparison);
    if (!*comparison) return tn_error(TN_OUT_OF_MEMORY, "out of host memory");
    tn_status status = tn_serve(context, serve_request, &(request){*comparison, context, options});
    if (status == TN_OK) return TN_OK;
    tn_comparison_destroy(*comparison);
    *comparison = NULL;
    return status;
}

const char *tn_comparison_node(const tn_comparison *comparison) {
    return comparison && comparison->culprit ? comparison->culprit->node : NULL;
}

void tn_comparison_destroy(tn_comparison *comparison) {
    if (!comparison) return;
    tn_arena_release(&comparison->arena);
    free(comparison);
}

// From a comparison's rows to the node that is to blame, and what to try.
#include <math.h>

#include "debug/comparison.h"
#include "debug/nodes.h"

static const double LEAST_NORMAL_FLOAT16 = 0x1p-14;

// The recomputed tensors between a row and the stored ones before it, in the model's order.
static tn_rows step_of(tn_comparison *c, const tn_row *last) {
    bool *member = TN_NEW(&c->arena, bool, last->place + 1);
    member[last->place] = true;
    for (int r = last->place; r >= 0; r--) {
        const tn_rows *inputs = &c->rows.items[r]->inputs;
        for (int i = 0; member[r] && i < inputs->count; i++) {
            const tn_row *input = inputs->items[i];
            member[input->place] |= !input->storage && !input->fixed && input->place < r &&
                                    tn_is_float(input->tensor.type);
        }
    }
    tn_rows rows = {0};
    for (int r = 0; r < last->place; r++)
        if (member[r]) TN_PUSH(&c->arena, rows, c->rows.items[r]);
    return rows;
}

static bool is_half(const tn_comparison *c, const tn_row *row) {
    return row->storage == TN_FLOAT16 || row->tensor.type == TN_FLOAT16 ||
           c->precision == TN_PRECISION_FP16;
}

static bool outgrows_half(const tn_row *row) {
    return row->exact_peak > tn_float_max(TN_FLOAT16);
}

static tn_row *oversized_input(const tn_comparison *c, const tn_row *row) {
    for (int i = 0; i < row->inputs.count; i++) {
        tn_row *input = row->inputs.items[i];
        if (!input->fixed && tn_is_float(input->tensor.type) && is_half(c, input) &&
            outgrows_half(input) && input->place < row->place)
            return input;
    }
    return NULL;
}

// A matrix product rounds its operands to float16, however they are stored.
static tn_row *oversized_operand(const tn_comparison *c, const tn_row *row) {
    tn_onnx_node node = {.type = row->operation, .domain = ""};
    return tn_node_is(&node, "MatMul Gemm Conv") && !row->kept_work ? oversized_input(c, row)
                                                                    : NULL;
}

// An operand that does not fit float16, and that only this device's wider arithmetic has saved.
static tn_row *hidden_overflow(const tn_comparison *c, const tn_row *row) {
    return c->widens_operands ? oversized_operand(c, row) : NULL;
}

// Values may outgrow float16 well before the step that stores them, or the product that rounds
// them.
static void find_overflow(tn_comparison *c, tn_row *evidence) {
    for (int i = 0; i <= c->fused.count; i++) {
        tn_row *row = i < c->fused.count ? c->fused.items[i] : evidence;
        for (tn_row *earlier = oversized_operand(c, row); earlier;
             earlier = oversized_input(c, row))
            row = earlier;
        if (!outgrows_half(row)) continue;
        row->verdict = evidence->verdict = TN_OVERFLOWS;
        c->culprit = row;
        return;
    }
}

// Of the tensors that a row is computed from, the first that differs.
static const tn_row *first_to_differ(tn_comparison *c, const tn_row *last) {
    bool *feeds = TN_NEW(&c->arena, bool, c->rows.count);
    const tn_row *first = last;
    feeds[last->place] = true;
    for (int r = last->place; r >= 0; r--) {
        const tn_row *row = c->rows.items[r];
        // The rows inside a node come just before its own.
        feeds[r] |= *row->inside && feeds[r + (r < last->place)];
        if (!feeds[r]) continue;
        if (tn_drifts(row)) first = row;
        for (int i = 0; i < row->inputs.count; i++) feeds[row->inputs.items[i]->place] = true;
    }
    return first;
}

static void explain_wrong(tn_comparison *c) {
    const tn_row *row = c->evidence;
    if (is_half(c, row) && row->exact_peak < LEAST_NORMAL_FLOAT16 && row->exact_peak > 0) {
        c->finding = tn_format(&c->arena,
                               "underflows: its values are at most %.3g, too small for "
                               "float16",
                               row->exact_peak);
        c->advice = "use bfloat16, which has float32's range, or scale the values up before here";
        return;
    }
    c->finding = "is itself wrong: from the same inputs, the reference computes something else";
    c->advice = c->precision ? "compare again without --precision. If the node is still wrong, it "
                               "is a fault in Tenon: `tenon reduce` makes a small case to report"
                             : "this is likely a fault in Tenon. --no-optimize or another --device "
                               "may avoid it, and `tenon reduce` makes a small case to report";
}

// Keeping a node leaves the products after it in float16.
static const char *advise_keeping(tn_comparison *c) {
    const char *advice =
        "use --precision bf16, or let --calibrate or --keep-fp32 keep it in float32";
    for (int r = c->culprit->place; r < c->rows.count; r++)
        if (oversized_operand(c, c->rows.items[r]))
            return tn_format(&c->arena, "%s, with node %s", advice, c->rows.items[r]->node);
    return advice;
}

static void explain_overflow(tn_comparison *c) {
    c->finding =
        tn_format(&c->arena, "overflows: its values reach %.6g, and float16 ends at 65504%s",
                  c->culprit->exact_peak,
                  c->evidence->own.lost ? "" : ". This device kept them wider; a GPU does not");
    c->advice = c->precision == TN_PRECISION_FP16 && c->evidence->tensor.type != TN_FLOAT16
                    ? advise_keeping(c)
                    : "export the model, or this part of it, in bfloat16 or float32, or scale the "
                      "values down before this node";
}

static void explain_departure(tn_comparison *c) {
    const char *weight = c->culprit->changed_weight;
    if (c->culprit->random && !weight) {
        c->finding =
            tn_format(&c->arena, "follows from random numbers, and %s drew others", c->against);
        c->advice = "compare with the reference, or make the random tensor an input with `tenon "
                    "sanitize --from`";
        return;
    }
    c->finding = tn_format(&c->arena,
                           "is where the model departs from %s: even from the inputs "
                           "there, it gives another output",
                           c->against);
    c->advice = weight ? tn_format(&c->arena, "its weight '%s' has other values there", weight)
                       : "Tenon agrees with its reference here, so check that both sides have the "
                         "same weights, constants and attributes for this node";
}

static void explain_accumulation(tn_comparison *c) {
    c->finding =
        "is the first to differ, but is right for the inputs that it got: no step is wrong";
    c->advice = !c->against_reference && !c->culprit->inputs.count
                    ? "check that both sides had the same inputs"
                : !c->against_reference && !c->culprit->inputs.items[0]->total.measured
                    ? "nothing was expected of the tensors before it. Save them all, as `tenon run "
                      "--tap all` does, to see where the two part"
                : c->precision
                    ? "rounding has accumulated. Use a higher --precision, or allow more "
                      "with --rtol"
                    : "rounding has accumulated, or this node magnifies it. Compute this "
                      "part in a wider type, or allow more with --rtol";
}

static void explain_flip(tn_comparison *c) {
    c->finding =
        tn_format(&c->arena,
                  "is the first to differ: from inputs that match, it rounds %lld of %lld "
                  "values to the next step. No step is wrong; what follows magnifies that",
                  (long long)c->culprit->total.failures, (long long)c->culprit->total.count);
    c->advice = "any two sound runs of this model can part so, since a last bit decides a value "
                "that lies between two steps. Judge it by its task's own measure, or leave this "
                "part in floats";
}

void tn_conclude(tn_comparison *c) {
    tn_row *evidence = NULL, *decisive = NULL, *hidden = NULL;
    for (int r = c->rows.count - 1; r >= 0; r--) {
        tn_row *row = c->rows.items[r];
        if (row->verdict >= TN_ACCUMULATED) c->first_differing = row;
        if (row->verdict >= TN_WRONG) evidence = row;
        if (hidden_overflow(c, row)) hidden = hidden_overflow(c, row);
        if (tn_drifts(row) && row->decisive) decisive = row;
        if (row->total.other_shape) c->first_reshaped = row;
    }
    if (!evidence) evidence = hidden;
    if (!evidence && decisive) {
        c->culprit = c->evidence = first_to_differ(c, decisive);
        (c->culprit->verdict == TN_FLIPPED ? explain_flip : explain_accumulation)(c);
    }
    if (!evidence) return;
    c->culprit = c->evidence = evidence;
    bool overflows = evidence == hidden ||
                     (evidence->verdict == TN_WRONG && evidence->own.lost && is_half(c, evidence));
    if (overflows || evidence->verdict == TN_WRONG) c->fused = step_of(c, evidence);
    if (overflows) find_overflow(c, evidence);
    if (evidence->verdict == TN_WRONG) explain_wrong(c);
    if (evidence->verdict == TN_OVERFLOWS) explain_overflow(c);
    if (evidence->verdict == TN_DEPARTS) explain_departure(c);
    if (evidence->verdict != TN_NOT_FINITE) return;
    c->finding =
        evidence->magnitude.nans ? "is the first to give NaN" : "is the first to give infinity";
    c->advice = "the reference does the same from these inputs, so look at the node's own inputs: "
                "`tenon run --tap` shows them";
}

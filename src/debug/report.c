// A comparison as text, as JSON, and as a page that draws that JSON.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/embedded.h"
#include "debug/comparison.h"

enum { MOST_NAMED = 6 };

static const char *verdict_name(tn_verdict verdict) {
    static const char *const names[] = {
#define X(verdict, name) #name,
        TN_VERDICTS(X)
#undef X
    };
    return names[verdict];
}

static const char *index_text(tn_arena *arena, const tn_tensor *tensor, int64_t position) {
    int64_t index[TN_MAX_RANK];
    for (int k = tensor->rank - 1; k >= 0; k--) {
        index[k] = tensor->shape[k] ? position % tensor->shape[k] : 0;
        position /= tensor->shape[k] ? tensor->shape[k] : 1;
    }
    return tn_format_shape(arena, tensor->rank, index);
}

// The length of the character that starts the text, or 0 if that is not UTF-8.
static int character_length(const unsigned char *text) {
    int length = *text < 0x80 ? 1 : *text < 0xc2 ? 0 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
    for (int i = 1; i < length; i++)
        if ((text[i] & 0xc0) != 0x80) return 0;
    int start = length > 2 ? text[0] << 8 | text[1] : 0;
    bool overlong = (start >= 0xe080 && start < 0xe0a0) || (start >= 0xf080 && start < 0xf090);
    return overlong || (start >= 0xeda0 && start < 0xee00) || start >= 0xf490 ? 0 : length;
}

// Control characters, and those of `special`, go as JSON's escapes.
static void print_escaped(tn_text *text, const char *string, const char *special) {
    for (const unsigned char *at = (const unsigned char *)string; *at;) {
        int length = character_length(at);
        if (!length)
            tn_print(text, "\\ufffd");
        else if (*at < 0x20 || *at == 0x7f || strchr(special, *at))
            tn_print(text, "\\u%04x", *at);
        else if (*at == 0xc2 && at[1] < 0xa0)
            tn_print(text, "\\u%04x", at[1]);
        else
            tn_append(text, at, length);
        at += length ? length : 1;
    }
}

// ---- Text ----

static const char *shown(tn_text *text, const char *name) {
    tn_text safe = {.arena = text->arena};
    print_escaped(&safe, name, "");
    return tn_text_string(&safe);
}

static void print_difference(tn_text *text, const tn_row *row, const tn_difference *d) {
    tn_print(text, "  %s %s%s: ", shown(text, row->name), tn_type_name(row->tensor.type),
             tn_format_shape(text->arena, row->tensor.rank, row->tensor.shape));
    if (!d->measured)
        tn_print(text, "nothing to compare with");
    else if (d->other_shape)
        tn_print(text, "expected %s", row->expected_shape);
    else if (!d->failures)
        tn_print(text, "matches, within %.2g", d->absolute);
    else
        tn_print(text, "%lld of %lld elements differ", (long long)d->failures, (long long)d->count);
    if (row->magnitude.nans) tn_print(text, "; %lld NaN", (long long)row->magnitude.nans);
    if (row->magnitude.infinities)
        tn_print(text, "; %lld infinite", (long long)row->magnitude.infinities);
    if (d->failures && row->tensor.type != TN_STRING)
        tn_print(text, "\n    worst at %s: got %.7g, expected %.7g",
                 index_text(text->arena, &row->tensor, d->worst), d->found, d->expected);
    if (d->failures && tn_is_float(row->tensor.type))
        tn_print(text, " (rtol %.2g, atol %.2g)", d->allowed.rtol, d->allowed.atol);
    tn_print(text, "\n");
}

static void print_failure(tn_text *text, const tn_comparison *c) {
    const tn_row *culprit = c->culprit, *evidence = c->evidence;
    tn_print(text, "FAIL: node %s (%s)", shown(text, culprit->node),
             shown(text, culprit->operation));
    if (*culprit->inside)
        tn_print(text, ", in %s",
                 shown(text, tn_format(text->arena, "%.*s", (int)strlen(culprit->inside) - 1,
                                       culprit->inside)));
    if (*culprit->source) tn_print(text, ", from %s", shown(text, culprit->source));
    tn_print(text, "\n  %s\n", shown(text, c->finding));
    if (evidence != culprit)
        tn_print(text, "  it shows after node %s (%s):\n", shown(text, evidence->node),
                 shown(text, evidence->operation));
    bool own = evidence->verdict >= TN_WRONG && evidence->verdict != TN_NOT_FINITE;
    print_difference(text, evidence, own ? &evidence->own : &evidence->total);
    if (evidence->verdict == TN_WRONG && c->fused.count) {
        int first = c->fused.count > MOST_NAMED ? c->fused.count - MOST_NAMED : 0;
        tn_print(text, "  the same step also computes%s", first ? " ...," : "");
        for (int i = first; i < c->fused.count; i++)
            tn_print(text, " %s (%s)%s", shown(text, c->fused.items[i]->node),
                     shown(text, c->fused.items[i]->operation),
                     i + 1 < c->fused.count ? "," : "\n");
    }
    tn_print(text, "  next: %s\n", shown(text, c->advice));
}

static void print_text(tn_text *text, const tn_comparison *c) {
    int compared = 0, stored = 0;
    const tn_row *first_nan = NULL;
    bool nan_in_outputs = false;
    tn_print(text, "outputs:\n");
    for (int r = 0; r < c->rows.count; r++) {
        const tn_row *row = c->rows.items[r];
        compared += row->total.measured;
        stored += row->storage != TN_UNDEFINED;
        if (row->magnitude.nans && !first_nan) first_nan = row;
        nan_in_outputs |= row->is_output && row->magnitude.nans;
        if (row->is_output) print_difference(text, row, &row->total);
    }
    tn_print(text, "%d of %d tensors were compared with %s; the run on %s stored %d\n", compared,
             c->rows.count, shown(text, c->against), c->device, stored);
    if (c->first_differing && c->first_differing != c->evidence && c->first_differing != c->culprit)
        tn_print(text, "the first to differ is %s, by %s\n", shown(text, c->first_differing->name),
                 c->first_differing->verdict == TN_FLIPPED ? "values that rounded the other way"
                                                           : "rounding that has accumulated");
    if (c->first_reshaped && c->first_reshaped != c->evidence && tn_drifts(c->first_reshaped))
        tn_print(text,
                 "shapes part at %s; tensors of other shapes are judged by their own steps alone\n",
                 shown(text, c->first_reshaped->name));
    if (nan_in_outputs && !c->culprit)
        tn_print(text, "both sides give NaN, first in %s; --finite makes that a failure\n",
                 shown(text, first_nan->name));
    if (c->culprit)
        print_failure(text, c);
    else
        tn_print(text, "PASS\n");
}

// ---- JSON, which may stand inside a script element ----

static void put_string(tn_text *text, const char *key, const char *string) {
    if (key) tn_print(text, "\"%s\": ", key);
    tn_print(text, string ? "\"" : "null");
    if (string) print_escaped(text, string, "\"\\<>&");
    tn_print(text, "%s%s", string ? "\"" : "", key ? ", " : "");
}

// JSON has no NaN and no infinity, so they go as strings.
static void put_number(tn_text *text, const char *key, double number) {
    if (isfinite(number))
        tn_print(text, "\"%s\": %.9g, ", key, number);
    else
        put_string(text, key, isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
}

static void put_difference(tn_text *text, const char *key, const tn_row *row,
                           const tn_difference *d) {
    tn_print(text, "\"%s\": %s", key, d->measured ? "{" : "null, ");
    if (!d->measured) return;
    put_string(text, "expected_shape", d->other_shape ? row->expected_shape : NULL);
    put_number(text, "max_abs", d->absolute);
    put_number(text, "max_rel", d->relative);
    put_number(text, "rtol", d->allowed.rtol);
    put_number(text, "atol", d->allowed.atol);
    if (d->relative > 0) {
        tn_print(text, "\"worst\": %s, ", index_text(text->arena, &row->tensor, d->worst));
        put_number(text, "got", d->found);
        put_number(text, "expected", d->expected);
    }
    tn_print(text, "\"differing\": %lld}, ", (long long)d->failures);
}

static void put_picture(tn_text *text, const tn_picture *p) {
    tn_print(text, "\"picture\": {");
    put_number(text, "least", p->least);
    put_number(text, "most", p->most);
    tn_print(text, "\"found\": %s, \"expected\": %s, \"levels\": %s, ",
             tn_format_shape(text->arena, TN_BINS, p->found),
             tn_format_shape(text->arena, TN_BINS, p->expected),
             tn_format_shape(text->arena, TN_COUNT(p->levels), p->levels));
    tn_print(text, "\"rows\": %d, \"columns\": %d, \"map\": \"%s\"}, ", p->rows, p->columns,
             p->map);
}

static void put_row(tn_text *text, const tn_row *row, bool with_picture) {
    tn_print(text, "  {");
    put_string(text, "name", row->name);
    put_string(text, "node", row->node);
    put_string(text, "operator", row->operation);
    put_string(text, "source", *row->source ? row->source : NULL);
    put_string(text, "type", tn_type_name(row->tensor.type));
    tn_print(text, "\"shape\": %s, ",
             tn_format_shape(text->arena, row->tensor.rank, row->tensor.shape));
    put_string(text, "stored_as", row->storage ? tn_type_name(row->storage) : NULL);
    put_string(text, "verdict", verdict_name(row->verdict));
    put_difference(text, "error", row, &row->total);
    put_difference(text, "own_error", row, &row->own);
    if (row->magnitude.least <= row->magnitude.most) {
        put_number(text, "min", row->magnitude.least);
        put_number(text, "max", row->magnitude.most);
    }
    if (with_picture && row->picture) put_picture(text, row->picture);
    tn_print(text, "\"nans\": %lld, \"infinities\": %lld, \"output\": %s}",
             (long long)row->magnitude.nans, (long long)row->magnitude.infinities,
             row->is_output ? "true" : "false");
}

static void print_json(tn_text *text, const tn_comparison *c, bool with_pictures) {
    const tn_row *culprit = c->culprit;
    tn_print(text, "{\"passed\": %s, ", culprit ? "false" : "true");
    put_string(text, "node", culprit ? culprit->node : NULL);
    put_string(text, "operator", culprit ? culprit->operation : NULL);
    put_string(text, "source", culprit && *culprit->source ? culprit->source : NULL);
    put_string(text, "tensor", culprit ? culprit->name : NULL);
    put_string(text, "verdict", culprit ? verdict_name(culprit->verdict) : NULL);
    put_string(text, "finding", c->finding);
    put_string(text, "advice", c->advice);
    put_string(text, "first_differing", c->first_differing ? c->first_differing->name : NULL);
    put_string(text, "against", c->against);
    put_string(text, "device", c->device);
    tn_print(text, "\"fused_nodes\": [");
    for (int i = 0; i < c->fused.count; i++) {
        tn_print(text, "%s", i ? ", " : "");
        put_string(text, NULL, c->fused.items[i]->node);
    }
    tn_print(text, "], \"tensors\": [");
    for (int r = 0; r < c->rows.count; r++) {
        tn_print(text, "%s", r ? ",\n" : "\n");
        put_row(text, c->rows.items[r], with_pictures);
    }
    tn_print(text, "\n]}\n");
}

static void print_page(tn_text *text, const tn_comparison *c) {
    static const char marker[] = "@COMPARISON@";
    const char *page = tn_embedded("comparison.html"), *place = strstr(page, marker);
    TN_ASSERT(place);
    tn_append(text, page, (size_t)(place - page));
    print_json(text, c, true);
    tn_print(text, "%s", place + strlen(marker));
}

typedef struct request {
    const tn_comparison *comparison;
    tn_report_format format;
    char **text;
} request;

static void report(tn_arena *arena, void *argument) {
    const request *r = argument;
    tn_text text = {.arena = arena};
    switch (r->format) {
    case TN_REPORT_TEXT: print_text(&text, r->comparison); break;
    case TN_REPORT_JSON: print_json(&text, r->comparison, false); break;
    case TN_REPORT_HTML: print_page(&text, r->comparison); break;
    default: tn_raise(TN_INVALID_ARGUMENT, "%d is not a tn_report_format", (int)r->format);
    }
    *r->text = strdup(tn_text_string(&text));
    if (!*r->text) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
}

tn_status tn_comparison_report(const tn_comparison *comparison, tn_report_format format,
                               char **text) {
    if (!comparison || !text) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    *text = NULL;
    return tn_with_arena(report, &(request){comparison, format, text});
}

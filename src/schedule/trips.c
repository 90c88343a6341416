// Counts how often a step's innermost loops go round.
#include <math.h>

#include "schedule/plan.h"

typedef struct tally {
    const tn_step *step;
    const int64_t *symbols;
    double trips;
} tally;

// An extent that is loaded counts as what is expected of it.
static double size_of(const tally *count, tn_dim x) {
    if (!x) return 1;
    bool evaluates = count->symbols && !x->axes && !(x->holds & TN_HAS_LOAD);
    return (double)(evaluates ? tn_evaluate_size(x, count->symbols) : tn_hint(x));
}

static double trips_of(const tally *count, tn_expr *x);

static bool find_most_trips(void *state, tn_expr *x) {
    tally *most = state;
    if (x->op == TN_REDUCE)
        most->trips =
            fmax(most->trips, size_of(most, x->args[0]->args[0]) * trips_of(most, x->args[1]));
    return x->op != TN_REDUCE && x->holds & TN_HAS_REDUCE;
}

// How often the innermost of its reduces goes round.
static double trips_of(const tally *count, tn_expr *x) {
    tally most = {count->step, count->symbols, 1};
    tn_visit(x, find_most_trips, &most);
    return most.trips;
}

// The places along some of the domain's axes.
static double span_of(const tally *count, uint64_t axes) {
    double elements = 1;
    for (int i = 0; i < count->step->domain.rank; i++)
        if (axes & TN_AXIS_BIT(i)) elements *= size_of(count, count->step->domain.at[i]);
    return elements;
}

// A reduce that a row shares is counted once for the row.
static bool add_trips(void *state, tn_expr *x) {
    tally *count = state;
    if (x->op != TN_REDUCE) return x->holds & TN_HAS_REDUCE;
    count->trips += trips_of(count, x) * span_of(count, x->axes);
    return false;
}

double tn_step_trips(const tn_step *step, const int64_t *symbols) {
    tally count = {step, symbols, 0};
    for (int i = 0; i < step->members.count; i++)
        count.trips += tn_step_trips(step->members.items[i], symbols);
    if (step->members.count) return count.trips;
    count.trips = span_of(&count, UINT64_MAX) * size_of(&count, step->depth);
    if (step->body) tn_visit(step->body, add_trips, &count);
    return count.trips;
}

#include "backend/cuda/accesses.h"

#include <math.h>

#include "backend/source/lanes.h"

enum { WARP = 32, BANKS = 32, FAR = 1024 };

// About how far x moves with a step along an axis. A table that is fixed, as a resize's is, is
// taken to be in order, and other data not to be.
static double likely_stride(tn_expr *x, tn_dim axis, int *budget) {
    if (!(x->axes & axis->axes)) return 0;
    if (x->op == TN_AXIS) return 1;
    if (x->op == TN_LOAD_AT) return x->value->fixed ? 1 : FAR;
    if (--*budget < 0 || x->op == TN_REDUCE) return FAR;
    if (x->op == TN_QUOTIENT)
        return likely_stride(x->args[0], axis, budget) / fmax((double)tn_hint(x->args[1]), 1);
    double total = x->op == TN_PRODUCT;
    for (int i = x->op == TN_SELECT || x->op == TN_CHOOSE; i < x->count; i++) {
        double own = likely_stride(x->args[i], axis, budget);
        if (x->op == TN_SUM)
            total += own * fabs((double)x->factors[i]);
        else if (x->op == TN_PRODUCT)
            total *= own > 0 ? own : fabs((double)tn_hint(x->args[i]));
        else
            total = fmax(total, own);
    }
    return total;
}

// The cycles of a load whose threads are this many words apart: by banks, and then by lines.
static double passes(double words) {
    if (words <= 1) return 1;
    if (words >= BANKS) return WARP;
    int whole = (int)words;
    return fmax(whole == words ? whole & -whole : words / 2, words / 4);
}

typedef struct tally {
    tn_deal deal;
    tn_gathering lanes;
    tn_effort *effort; // for all of a thread's lanes
    int *budget;
    double times;    // that it comes to this place
    bool one_by_one; // the lanes part ways before it
} tally;

static void add_load(const tally *t, tn_expr *load) {
    tn_deal deal = t->deal;
    double words = tn_type_bits(load->value->storage) / 32.0;
    double apart = likely_stride(load->args[0], deal.threads, t->budget) * words;
    if (deal.lanes == deal.threads) apart *= deal.width;
    double cycles = passes(apart);
    if (load->axes & deal.lanes->axes) {
        bool is_vector = !t->one_by_one && tn_is_vector(&t->lanes, load);
        cycles = !is_vector                   ? cycles * deal.width
                 : deal.lanes == deal.threads ? fmax(words * deal.width, 1)
                                              : cycles * ceil(words * deal.width / 4);
        t->effort->loads += t->times * (is_vector ? 1 : deal.width);
        t->effort->is_regular &= is_vector || (deal.width == 1 && apart <= words);
    }
    t->effort->cache += t->times * cycles;
}

// A power is a library call with many cases, and far dearer than an exponential.
static double instructions(tn_expr *x) {
    return x->type == TN_INDEX ? 2 : x->op == TN_POWER ? 80 : tn_own_cost(x);
}

static bool add_node(void *state, tn_expr *x) {
    const tally *t = state;
    if (tn_is_symbolic(x) || x->op == TN_AXIS || --*t->budget < 0) return false;
    double lanes = t->one_by_one || x->axes & t->deal.lanes->axes ? t->deal.width : 1;
    t->effort->arithmetic += t->times * lanes * instructions(x);
    tally inner = *t;
    if (x->op == TN_LOAD_AT) {
        add_load(t, x);
        // A vector has one address.
        if (!t->one_by_one && tn_is_vector(&t->lanes, x)) inner.times /= t->deal.width;
        tn_visit(x->args[0], add_node, &inner);
    } else if (x->op == TN_REDUCE) {
        inner.times *= (double)tn_hint(x->args[0]->args[0]);
        inner.one_by_one |= (x->args[0]->args[0]->axes & t->deal.lanes->axes) != 0;
        tn_visit(x->args[1], add_node, &inner);
    } else if (x->op == TN_CHOOSE) {
        tn_visit(x->args[0], add_node, state);
        inner.one_by_one |= !tn_is_uniform(&t->lanes, x->args[0]);
        // A warp that covers a whole row runs both sides.
        bool runs_both = x->args[0]->axes & t->deal.threads->axes &&
                         tn_hint(t->deal.threads->args[0]) <= 2 * WARP;
        if (!runs_both && x->args[1]->holds & x->args[2]->holds & TN_HAS_LOAD) inner.times /= 2;
        for (int side = 1; side <= 2; side++) tn_visit(x->args[side], add_node, &inner);
    }
    return x->op != TN_LOAD_AT && x->op != TN_REDUCE && x->op != TN_CHOOSE;
}

tn_effort tn_effort_of(tn_expr *body, tn_deal deal) {
    enum { MOST_NODES = 8192, SCHEDULERS = 4 };
    tn_effort effort = {.is_regular = true};
    tn_printer cuda = {.ir = body->ir, .dialect = TN_DIALECT_CUDA};
    int budget = MOST_NODES;
    tn_gathering lanes = {&cuda, {.axis = deal.lanes, .width = deal.width}, deal.lanes->axes};
    tn_visit(body, add_node, &(tally){deal, lanes, &effort, &budget, .times = 1});
    if (budget < 0) return (tn_effort){INFINITY, INFINITY, .is_regular = true};
    effort.cache /= deal.width;
    effort.arithmetic /= deal.width * SCHEDULERS;
    return effort;
}

double tn_step_cycles(const tn_step *step, tn_effort effort, int width) {
    enum { BYTES_A_CYCLE = 18, CYCLES_TO_START = 8, CYCLES_OF_AN_AXIS = 2, BYTES_IN_FLIGHT = 12 };
    tn_ir *ir = step->body->ir;
    double elements = (double)tn_hint(tn_volume(ir, step->domain)), read = 0;
    for (int i = 0; i < step->reads.count; i++) {
        const tn_value *value = step->reads.items[i];
        read += (double)tn_hint(tn_volume(ir, value->shape)) * tn_type_bits(value->storage) / 8;
    }
    read /= fmax(elements, 1);
    double memory = (read + tn_type_bits(step->outputs.items[0]->storage) / 8.0) * WARP;
    // A thread that asks for little leaves memory waiting.
    if (read * width < BYTES_IN_FLIGHT) memory += (BYTES_IN_FLIGHT / (double)width - read) * WARP;
    memory /= BYTES_A_CYCLE;
    double cache = effort.cache + 1;
    double arithmetic = effort.arithmetic +
                        (CYCLES_TO_START + CYCLES_OF_AN_AXIS * step->domain.rank) / (double)width;
    // They overlap, but not wholly.
    return fmax(memory, fmax(cache, arithmetic)) + (memory + cache + arithmetic) / 4;
}

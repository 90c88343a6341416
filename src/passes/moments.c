// A group or instance norm of channels-last data needs a mean and a variance of a few channels of
// every pixel. Taken as written, that is two sweeps, each of which wastes most of what it fetches.
// Here one sweep goes along the channels, and leaves each channel's moments over a stretch of
// pixels. A small step then joins those of a group, since for any centre m
//
//     sum((x - m)^2) = sum((x - mean(x))^2) + count * (mean(x) - m)^2.
//
// No term is negative, so data that is far from zero keeps its variance. A small image with wide
// groups wastes little, and gets one step for both statistics instead.
#include <float.h>

#include "passes/pass.h"

// ---- Recognising ----

typedef struct norm {
    tn_value *mean, *spread;          // the latter is the variance, or what is made of it alone
    tn_expr *mean_body, *spread_body; // down to their reduces
    tn_expr *sum, *squares;           // those reduces
    tn_value *x;
    tn_dim images, pixels, groups, members; // x's elements lie in this order
    bool narrow; // they have 16 bits, so the statistics have some to spare
} norm;

// The value that an elementwise map is made of, if there is just one. Else NULL.
static tn_value *sole_source(const tn_node *node) {
    if (!node || node->primitive != TN_MAP_NODE || node->body->holds & TN_HAS_REDUCE) return NULL;
    tn_exprs loads = tn_loads(node->body);
    if (loads.count != 1) return NULL;
    tn_value *source = loads.items[0]->value;
    tn_dims shape = node->outputs.items[0]->shape;
    bool in_place = tn_same_dims(source->shape, shape) &&
                    tn_same_dims(tn_load_index(loads.items[0]), tn_axes(shape));
    return in_place && tn_is_map(source) && !source->pinned &&
                   source->producer->block == node->block
               ? source
               : NULL;
}

// Follows a short chain of such maps back to a sum, and gives that. `body` is the value's, in terms
// of it.
static tn_expr *sum_behind(const tn_value *value, tn_expr **body) {
    enum { LONGEST_CHAIN = 8 };
    if (!tn_is_map(value) || value->type != TN_FLOAT32 || value->pinned) return NULL;
    *body = value->producer->body;
    for (int i = 0; i < LONGEST_CHAIN; i++) {
        tn_expr *own = value->producer->body;
        if (own->op == TN_REDUCE)
            return own->detail == TN_ADD && own->type == TN_FLOAT32 ? own : NULL;
        value = sole_source(value->producer);
        if (!value) break;
        *body = tn_replace(*body, tn_loads(own).items[0], value->producer->body);
    }
    return NULL;
}

static tn_expr *look_through(tn_expr *x) {
    bool computed = x->op == TN_LOAD && tn_is_map(x->value) && !x->value->pinned;
    return computed ? tn_inline(x->value, tn_load_index(x)) : x;
}

// Finds the order of x's elements, given the load of a group's `member`-th. The groups lie along
// the mean's axis `last`.
static bool find_order(norm *n, tn_expr *load, tn_dim member, int last) {
    tn_ir *ir = load->ir;
    tn_dims shape = n->mean->shape, at = tn_axes(shape);
    tn_dim offset = tn_flatten(ir, tn_load_index(load), load->value->shape);
    if (last < 0 || (at.at[last]->axes && !(n->squares->axes & at.at[last]->axes))) return false;
    n->x = load->value;
    n->images = tn_span(ir, shape, 0, last);
    n->groups = shape.at[last];
    n->members =
        tn_is(n->groups, 1) ? n->x->shape.at[load->count - 1] : tn_stride(offset, at.at[last]);
    if (!n->members || !tn_known(n->members, NULL) || n->members->low < 1) return false;
    n->pixels = tn_exact_quotient(member->args[0], n->members);
    if (!n->pixels || !tn_is_symbolic(n->pixels)) return false;

    tn_dims order = TN_DIMS(n->images, n->pixels, n->groups, n->members);
    if (tn_volume(ir, order) != tn_volume(ir, n->x->shape)) return false;
    tn_dim image = tn_flatten(ir, tn_dims_range(at, 0, last), tn_dims_range(shape, 0, last));
    tn_dim pixel = tn_fresh_axis(n->pixels), channel = tn_fresh_axis(n->members);
    tn_dim wanted = tn_flatten(ir, TN_DIMS(image, pixel, at.at[last], channel), order);
    tn_dim by_channel = tn_add(tn_multiply(channel, n->pixels), pixel);
    tn_dim by_pixel = tn_add(tn_multiply(pixel, n->members), channel);
    return tn_replace_axis(offset, member, by_channel) == wanted ||
           tn_replace_axis(offset, member, by_pixel) == wanted;
}

static bool find_groups(norm *n, tn_expr *load, tn_dim member) {
    enum { LONG_ROW = 16384 };
    tn_dims shape = n->mean->shape;
    int last = shape.rank - 1;
    while (last >= 0 && tn_is(shape.at[last], 1)) last--;
    if (find_order(n, load, member, last) && !tn_is(n->pixels, 1)) return true;
    // One group of all the channels. If it is short, it is a layer norm's row, and needs no help.
    return last + 1 < shape.rank && load->count && tn_hint(member->args[0]) > LONG_ROW &&
           find_order(n, load, member, last + 1);
}

// Whether the spread sums the squares of x - mean, over the elements that the mean sums.
static bool recognize(norm *n) {
    n->squares = sum_behind(n->spread, &n->spread_body);
    // It is to be computed with the mean, when a further late symbol may not be known yet.
    if (!n->squares || !tn_has_late_symbols_of(n->mean_body, n->spread_body) ||
        n->spread->producer->block != n->mean->producer->block ||
        !tn_same_dims(n->spread->shape, n->mean->shape))
        return false;
    tn_expr *square = look_through(n->squares->args[1]);
    if (square->op != TN_MULTIPLY || square->args[0] != square->args[1]) return false;
    tn_dim member = n->squares->args[0];
    if (n->sum->args[0]->args[0] != member->args[0]) return false;
    tn_expr *load = tn_replace_axis(n->sum->args[1], n->sum->args[0], member);
    tn_expr *centred = tn_subtract(load, tn_load(n->mean, tn_axes(n->mean->shape)));
    return load->op == TN_LOAD && look_through(square->args[0]) == centred &&
           find_groups(n, load, member);
}

static tn_value *end_of_chain(const tn_pass *pass, tn_value *value) {
    for (;;) {
        tn_nodes readers = tn_readers(pass, value);
        if (readers.count != 1 || !sole_source(readers.items[0])) return value;
        value = readers.items[0]->outputs.items[0];
    }
}

// Tries the reduces that read `from`, through at most `maps` others.
static bool find_spread(const tn_pass *pass, norm *n, const tn_value *from, int maps) {
    tn_nodes readers = tn_readers(pass, from);
    for (int i = 0; i < readers.count; i++) {
        const tn_node *reader = readers.items[i];
        if (!reader || reader->primitive != TN_MAP_NODE) continue;
        if (reader->body->op == TN_REDUCE) {
            n->spread = end_of_chain(pass, reader->outputs.items[0]);
            if (recognize(n)) return true;
        } else if (maps && find_spread(pass, n, reader->outputs.items[0], maps - 1)) {
            return true;
        }
    }
    return false;
}

// ---- Rewriting ----

// A map has one result, so a pair of floats shares a 64-bit word.
static tn_expr *pair_of(tn_expr *first, tn_expr *second) {
    tn_expr *low = tn_cast(tn_encode(first, TN_FLOAT32), TN_UINT64);
    tn_expr *high = tn_cast(tn_encode(second, TN_FLOAT32), TN_UINT64);
    return tn_or(low, tn_binary(TN_SHIFT_LEFT, high, tn_like(high, 32)));
}

static tn_expr *half_of(tn_expr *pair, int which) {
    if (which) pair = tn_binary(TN_SHIFT_RIGHT, pair, tn_like(pair, 32));
    return tn_decode(tn_cast(pair, TN_UINT32), TN_FLOAT32);
}

// How many pixels a stretch has: the last may be short.
static tn_expr *count_in(const norm *n, tn_dim stretch, tn_dim length) {
    bool even = tn_is_multiple(n->pixels, length->low);
    tn_dim left = tn_subtract(n->pixels, tn_multiply(stretch, length));
    return tn_cast(even ? length : tn_min(left, length), TN_FLOAT32);
}

// All channels share the one division.
static tn_expr *mean_of(tn_expr *sum, tn_expr *count) {
    return tn_multiply(sum, tn_divide(tn_like(count, 1), count));
}

// Of the stretch and the channel in `at`. Past the image, it is the last pixel's.
static tn_expr *load_in_stretch(const norm *n, tn_dims at, tn_dim length, tn_dim step) {
    tn_dim pixel = tn_add(tn_multiply(at.at[1], length), step);
    if (!tn_is_multiple(n->pixels, length->low)) pixel = tn_min(pixel, tn_plus(n->pixels, -1));
    tn_dims shape = TN_DIMS(n->images, n->pixels, tn_multiply(n->groups, n->members));
    return tn_load(tn_reshape(n->x, shape), tn_dims_set(at, 1, pixel));
}

// The sum over a stretch of x less any centre, or of the squares of that.
static tn_expr *sum_stretch(const norm *n, tn_dims at, tn_dim length, tn_expr *centre,
                            bool squared) {
    tn_dim step = tn_fresh_axis(tn_min(length, n->pixels));
    tn_expr *term = load_in_stretch(n, at, length, step);
    if (centre) term = tn_subtract(term, centre);
    if (squared) term = tn_multiply(term, term);
    if (!tn_is_multiple(n->pixels, length->low))
        term = tn_select(tn_less(tn_add(tn_multiply(at.at[1], length), step), n->pixels), term,
                         tn_like(term, 0));
    return tn_reduce(TN_ADD, step, term);
}

static tn_expr *moments_in_two_loops(const norm *n, tn_dims at, tn_dim length) {
    tn_expr *sum = sum_stretch(n, at, length, NULL, false);
    return pair_of(sum,
                   sum_stretch(n, at, length, mean_of(sum, count_in(n, at.at[1], length)), true));
}

// About one of the stretch's own elements, which spares reading it twice. If that is an outlier,
// the squares lose up to as many bits as the length has, so it is taken from away from any edge.
static tn_expr *moments_in_one_loop(const norm *n, tn_dims at, tn_dim length) {
    tn_expr *sample = load_in_stretch(n, at, length, tn_size(length->ir, length->low * 3 / 7));
    tn_expr *zero = tn_like(sample, 0), *count = count_in(n, at.at[1], length);
    tn_expr *centre = tn_select(tn_equal(tn_subtract(sample, sample), zero), sample, zero);
    tn_expr *sum = sum_stretch(n, at, length, centre, false);
    tn_expr *excess = tn_min(tn_multiply(sum, mean_of(sum, count)), tn_like(sum, FLT_MAX));
    return pair_of(tn_add(sum, tn_multiply(count, centre)),
                   tn_max(tn_subtract(sum_stretch(n, at, length, centre, true), excess), zero));
}

// [images, stretches, channels]: each sum, and the sum of squares about its own mean.
static tn_value *stretch_moments(const norm *n, tn_dim length) {
    tn_dims shape =
        TN_DIMS(n->images, tn_ceil_quotient(n->pixels, length), tn_multiply(n->groups, n->members));
    tn_expr *pair =
        (n->narrow ? moments_in_one_loop : moments_in_two_loops)(n, tn_axes(shape), length);
    tn_value *moments = tn_map(TN_UINT64, shape, pair);
    moments->pinned = moments->paired = true;
    return moments;
}

// The sum along `step` of parts of `count` elements; or with a centre, their squares about that.
static tn_expr *join_parts(tn_expr *pair, tn_dim step, tn_expr *count, tn_expr *centre) {
    if (!centre) return tn_reduce(TN_ADD, step, half_of(pair, 0));
    tn_expr *gap = tn_subtract(mean_of(half_of(pair, 0), count), centre);
    return tn_reduce(TN_ADD, step,
                     tn_add(half_of(pair, 1), tn_multiply(count, tn_multiply(gap, gap))));
}

// The same moments, of each `run` neighbouring channels together.
static tn_value *moments_of_runs(const norm *n, tn_value *moments, tn_dim length, int64_t run) {
    tn_dim extent = tn_size(moments->ir, run);
    tn_dims shape = tn_dims_set(moments->shape, 2, tn_quotient(moments->shape.at[2], extent));
    tn_dims at = tn_axes(shape);
    tn_expr *count = count_in(n, at.at[1], length), *halves[2];
    for (int i = 0; i < 2; i++) {
        tn_dim step = tn_fresh_axis(extent);
        tn_expr *pair = tn_load(moments, tn_dims_set(at, 2, tn_add(tn_times(at.at[2], run), step)));
        tn_expr *centre =
            i ? mean_of(halves[0], tn_multiply(count, tn_like(count, (double)run))) : NULL;
        halves[i] = join_parts(pair, step, count, centre);
    }
    tn_value *joined = tn_map(TN_UINT64, shape, pair_of(halves[0], halves[1]));
    joined->pinned = joined->paired = true;
    return joined;
}

// One block joins a group. Where those are few and large, runs of this many channels are joined
// first; else it is 1.
static int64_t run_of_channels(const norm *n, const tn_value *moments) {
    enum { MANY_GROUPS = 64, MANY_PARTS = 32768, SHORTEST = 8, LONGEST = 1024 };
    int64_t members = n->members->low;
    if (tn_hint(tn_multiply(n->images, n->groups)) >= MANY_GROUPS ||
        tn_hint(moments->shape.at[1]) * members < MANY_PARTS)
        return 1;
    for (int64_t run = LONGEST; run >= SHORTEST; run--)
        if (members % run == 0) return run;
    return 1;
}

// The group's sum; or with a centre, its sum of squares about that.
static tn_expr *join(const norm *n, tn_value *moments, tn_dim length, int64_t run,
                     tn_expr *centre) {
    tn_ir *ir = moments->ir;
    tn_dims parts = TN_DIMS(moments->shape.at[1], tn_size(ir, n->members->low / run));
    tn_dim step = tn_fresh_axis(tn_volume(ir, parts));
    tn_dims part = tn_unflatten(step, parts);
    tn_dims group = tn_unflatten(tn_flatten(ir, tn_axes(n->mean->shape), n->mean->shape),
                                 TN_DIMS(n->images, n->groups));
    tn_dim channel = tn_add(tn_multiply(group.at[1], parts.at[1]), part.at[1]);
    tn_expr *count = count_in(n, part.at[0], length);
    if (run > 1) count = tn_multiply(count, tn_like(count, (double)run));
    return join_parts(tn_load(moments, TN_DIMS(group.at[0], part.at[0], channel)), step, count,
                      centre);
}

// The mean and the spread, by way of the stretches' moments.
static void by_stretches(const norm *n, tn_expr **mean, tn_expr **spread) {
    enum { SHORTEST = 64, LONGEST = 256, ENOUGH = 256 }; // the last in stretches
    int64_t pixels = SHORTEST;
    while (pixels < LONGEST && tn_hint(n->pixels) / pixels > ENOUGH) pixels *= 2;
    // Few blocks join the stretches, so a huge image has longer ones still.
    while (n->narrow && pixels < 4 * LONGEST && tn_hint(n->pixels) / pixels > 4 * ENOUGH)
        pixels *= 2;
    tn_dim length = tn_size(n->x->ir, pixels);
    tn_value *moments = stretch_moments(n, length);
    int64_t run = run_of_channels(n, moments);
    if (run > 1) moments = moments_of_runs(n, moments, length, run);
    *mean = tn_replace(n->mean_body, n->sum, join(n, moments, length, run, NULL));
    *spread = tn_replace(n->spread_body, n->squares, join(n, moments, length, run, *mean));
}

static void directly(const norm *n, tn_expr **mean, tn_expr **spread) {
    tn_expr *centred = tn_subtract(n->sum->args[1], n->mean_body);
    *mean = n->mean_body;
    *spread = tn_replace(n->spread_body, n->squares,
                         tn_reduce(TN_ADD, n->sum->args[0], tn_multiply(centred, centred)));
}

// A norm over the channels of a channels-first image looks like an instance norm of few pixels. It
// is one step as it stands.
static bool has_upright_rows(const tn_target *target, const norm *n) {
    bool is_one_axis = false;
    for (int k = 0; k < n->x->shape.rank; k++) is_one_axis |= n->x->shape.at[k] == n->pixels;
    return is_one_axis && tn_is(n->members, 1) && n->pixels->high <= target->upright_length &&
           tn_hint(n->groups) >= n->pixels->high;
}

void tn_take_moments(tn_pass *pass, tn_node *node) {
    enum { FEWEST_PIXELS = 32, WIDE_GROUP = 8 };
    if (node->primitive != TN_MAP_NODE || !pass->target->fuses) return;
    tn_ir *ir = pass->ir;
    norm n = {.mean = node->outputs.items[0]};
    n.sum = sum_behind(n.mean, &n.mean_body);
    if (!n.sum || n.mean->fixed || n.mean->shape.rank == TN_MAX_RANK ||
        !find_spread(pass, &n, n.mean, 2) || tn_hint(n.pixels) < FEWEST_PIXELS ||
        has_upright_rows(pass->target, &n))
        return;
    n.narrow = tn_type_bits(n.x->type) == 16 ||
               (pass->narrow != TN_FLOAT32 && !tn_stays_float32(pass, n.x) &&
                !tn_stays_float32(pass, n.spread));
    tn_expr *bodies[2];
    bool direct = tn_hint(n.pixels) <= pass->target->few_pixels && n.members->low >= WIDE_GROUP &&
                  !tn_is(n.groups, 1);
    (direct ? directly : by_stretches)(&n, &bodies[0], &bodies[1]);

    // One step makes both. Side by side they share its reduces, and apart they can be read by
    // vectors, which is worth more when the reduces are short.
    tn_dims shape = n.mean->shape;
    int place = direct ? shape.rank : 0;
    tn_dims both = tn_dims_insert(shape, place, tn_size(ir, 2)), at = tn_axes(both);
    for (int i = 0; i < 2; i++) bodies[i] = tn_substitute(bodies[i], tn_dims_remove(at, place));
    tn_value *results = tn_map(
        TN_FLOAT32, both, tn_select(tn_equal(at.at[place], tn_size(ir, 0)), bodies[0], bodies[1]));
    results->pinned = true;
    for (int i = 0; i < 2; i++) {
        tn_expr *result = tn_load(results, tn_dims_insert(tn_axes(shape), place, tn_size(ir, i)));
        tn_replace_value(pass, i ? n.spread : n.mean, tn_map(TN_FLOAT32, shape, result));
    }
}

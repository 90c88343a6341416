#include "debug/difference.h"

#include <float.h>
#include <math.h>
#include <string.h>

static bool is_real(tn_type type) {
    return tn_is_float(type) || tn_is_integer(type) || type == TN_BOOL;
}

// The lowest float32 or float16, or one of those with a score added.
static bool is_mask(double value) {
    return value < -1e30 || (value > -66000 && value < -65000);
}

static void widen(tn_magnitude *m, double value) {
    m->nans += isnan(value) != 0;
    m->infinities += isinf(value) != 0;
    if (!isfinite(value)) return;
    if (value < m->least) m->least = value;
    if (value > m->most) m->most = value;
    if (fabs(value) > m->peak && !is_mask(value)) m->peak = fabs(value);
}

tn_magnitude tn_measure_magnitude(const tn_tensor *tensor) {
    const double old_mask = -9000; // exporters also write -10000
    tn_magnitude m = {.least = INFINITY, .most = -INFINITY};
    double squares = 0;
    int64_t count = is_real(tensor->type) ? tn_count_of(tensor) : 0, summed = 0;
    for (int64_t first = 0, some; first < count; first += some) {
        double values[TN_SOME_REALS];
        tn_read_reals(tensor, first, some = tn_some_of(count - first), values);
        for (int64_t i = 0; i < some; i++) {
            double value = values[i];
            if (!(value >= m.least && value <= m.most && fabs(value) <= m.peak)) widen(&m, value);
            if (!(value >= old_mask && value <= 1e30)) continue;
            squares += value * value;
            summed++;
        }
    }
    m.scale = summed ? sqrt(squares / (double)summed) : 0;
    return m;
}

// 0 for elements that agree, and infinity where only one is finite.
static double error_of(double found, double expected) {
    if (found == expected || (isnan(found) && isnan(expected))) return 0;
    if (is_mask(found) && is_mask(expected)) return 0;
    double error = fabs(found - expected);
    return isnan(error) ? INFINITY : error;
}

static double relative_error(double error, double expected, double scale) {
    return error == 0 || isinf(error) ? error : error / fmax(fabs(expected) + scale, DBL_MIN);
}

static bool same_element(const tn_tensor *a, const tn_tensor *b, int64_t position) {
    if (a->type != TN_STRING)
        return tn_read_element(a->type, a->data, position).integer ==
               tn_read_element(b->type, b->data, position).integer;
    tn_string x = ((const tn_string *)a->data)[position],
              y = ((const tn_string *)b->data)[position];
    return x.length == y.length && (!x.length || !memcmp(x.bytes, y.bytes, x.length));
}

// Complex numbers as their parts.
static tn_tensor as_reals(tn_tensor tensor) {
    if (tensor.type == TN_COMPLEX64) tensor.type = TN_FLOAT32;
    if (tensor.type == TN_COMPLEX128) tensor.type = TN_FLOAT64;
    return tensor;
}

tn_difference tn_measure_difference(const tn_tensor *found, const tn_tensor *expected,
                                    tn_allowance allowed, double scale) {
    tn_difference d = {.measured = true, .allowed = allowed, .count = tn_count_of(found)};
    tn_tensor a = as_reals(*found), b = as_reals(*expected);
    int parts = a.type == found->type ? 1 : 2;
    d.other_shape = !tn_same_shape(found, expected) ||
                    (d.count && is_real(found->type) != is_real(expected->type)) ||
                    (d.count && is_real(a.type) != is_real(b.type));
    bool floats = tn_is_float(a.type) || tn_is_float(b.type), reals = is_real(a.type);
    bool tolerant = tn_is_float(a.type);
    // Narrower integers are equal if their doubles are.
    bool by_value = floats || (reals && tn_type_bits(a.type) < 64 && tn_type_bits(b.type) < 64);
    double furthest = -INFINITY, gots[TN_SOME_REALS] = {0}, wanteds[TN_SOME_REALS] = {0};
    for (int64_t first = 0, some; first < d.count * parts && !d.other_shape; first += some) {
        some = tn_some_of(d.count * parts - first);
        if (reals) tn_read_reals(&a, first, some, gots);
        if (reals) tn_read_reals(&b, first, some, wanteds);
        for (int64_t i = 0; i < some; i++) {
            double got = gots[i], wanted = wanteds[i], error = fabs(got - wanted);
            double limit = tolerant ? allowed.atol + allowed.rtol * fabs(wanted) : 0;
            // Most elements break no record, and can only add to the count.
            if (by_value && error < d.absolute && wanted > -65000 &&
                error < d.relative * (fabs(wanted) + scale) &&
                (d.failures ? error - limit <= furthest : error <= limit)) {
                d.failures += error > limit;
                continue;
            }
            error = by_value                          ? error_of(got, wanted)
                    : same_element(&a, &b, first + i) ? 0
                                                      : fmax(error, 1);
            if (error == 0) continue;
            double excess = isinf(error) ? error : error - limit;
            d.failures += excess > 0;
            d.lost += !isfinite(got) && isfinite(wanted);
            if (isfinite(error) && error > d.absolute) d.absolute = error;
            d.relative = fmax(d.relative, relative_error(error, wanted, scale));
            if (d.failures ? excess <= furthest : error < d.absolute) continue;
            furthest = excess;
            d.worst = (first + i) / parts;
            d.found = isnan(got) ? NAN : got;
            d.expected = isnan(wanted) ? NAN : wanted;
        }
    }
    d.failures = (d.failures + parts - 1) / parts;
    return d;
}

// ---- Pictures ----

static void find_range(tn_picture *picture, const tn_tensor *tensor) {
    for (int64_t i = tn_count_of(tensor); i--;) {
        double value = tn_real_at(tensor, i);
        if (!isfinite(value) || is_mask(value)) continue;
        if (value < picture->least) picture->least = value;
        if (value > picture->most) picture->most = value;
    }
}

static void count_value(const tn_picture *picture, int64_t *bins, double value) {
    if (!isfinite(value) || is_mask(value)) return;
    double width = picture->most / 2 - picture->least / 2;
    int bin = width > 0 ? (int)((value / 2 - picture->least / 2) / width * TN_BINS) : TN_BINS / 2;
    bins[bin < TN_BINS ? bin : TN_BINS - 1]++;
}

static int level_of(double relative) {
    static const double bounds[] = {1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1};
    int level = relative > 0;
    while (level && level < TN_ERROR_DECADES && relative >= bounds[level - 1]) level++;
    return level;
}

const tn_picture *tn_draw(tn_arena *arena, const tn_tensor *found, const tn_tensor *expected,
                          double scale) {
    int64_t count = tn_count_of(found);
    if (!count || !is_real(found->type)) return NULL;
    if (expected && (!is_real(expected->type) || !tn_same_shape(found, expected))) expected = NULL;
    tn_picture *p = TN_NEW(arena, tn_picture, 1);
    p->least = INFINITY;
    p->most = -INFINITY;
    find_range(p, found);
    if (expected) find_range(p, expected);
    int64_t columns = found->rank ? found->shape[found->rank - 1] : 1, rows = count / columns;
    if (expected) {
        p->rows = rows < TN_MAP_ROWS ? (int)rows : TN_MAP_ROWS;
        p->columns = columns < TN_MAP_COLUMNS ? (int)columns : TN_MAP_COLUMNS;
        memset(p->map, '0', (size_t)p->rows * p->columns);
    }
    for (int64_t i = 0; i < count; i++) {
        double got = tn_real_at(found, i);
        count_value(p, p->found, got);
        if (!expected) continue;
        double wanted = tn_real_at(expected, i);
        count_value(p, p->expected, wanted);
        int level = level_of(relative_error(error_of(got, wanted), wanted, scale));
        p->levels[level]++;
        char *cell =
            &p->map[i / columns * p->rows / rows * p->columns + i % columns * p->columns / columns];
        if ('0' + level > *cell) *cell = (char)('0' + level);
    }
    return p;
}

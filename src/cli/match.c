#include "match.h"

#include "report.h"
#include "tensors.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static tolerance with_defaults(tolerance allowed, tn_type type) {
    double usual = 1e-4;
    if (type == TN_FLOAT16) usual = 2e-3;
    if (type == TN_BFLOAT16) usual = 2e-2;
    return (tolerance){isnan(allowed.rtol) ? usual : allowed.rtol,
                       isnan(allowed.atol) ? usual : allowed.atol};
}

// How far apart two floats are, infinitely so if just one of them is NaN.
static double distance(double found, double expected) {
    if (found == expected || (isnan(found) && isnan(expected))) return 0;
    return isfinite(found) && isfinite(expected) ? fabs(found - expected) : INFINITY;
}

// Zero if the elements of two widened tensors match; else larger for a worse mismatch.
static double mismatch(const tn_tensor *found, const tn_tensor *expected, int64_t index,
                       tolerance allowed) {
    if (found->type == TN_STRING) {
        tn_string a = ((const tn_string *)found->data)[index];
        tn_string b = ((const tn_string *)expected->data)[index];
        return a.length != b.length || (a.length && memcmp(a.bytes, b.bytes, a.length) != 0);
    }
    if (family_of(found->type) == INTEGERS)
        return ((const uint64_t *)found->data)[index] != ((const uint64_t *)expected->data)[index];

    int parts = found->type == TN_COMPLEX128 ? 2 : 1;
    const double *a = (const double *)found->data + parts * index;
    const double *b = (const double *)expected->data + parts * index;
    double error = 0, size = 0;
    for (int part = 0; part < parts; part++) {
        error = hypot(error, distance(a[part], b[part]));
        if (isfinite(b[part])) size = hypot(size, b[part]);
    }
    double limit = allowed.atol + allowed.rtol * size;
    return isinf(error) || error > limit ? error : 0;
}

static void print_pair(FILE *report, const char *which, const tn_tensor *found,
                       const tn_tensor *expected, int64_t index, int digits) {
    fprintf(report, "    %s at [", which);
    int64_t stride = element_count(found);
    for (int axis = 0; axis < found->rank; axis++) {
        stride /= found->shape[axis];
        fprintf(report, "%s%" PRId64, axis ? ", " : "", index / stride % found->shape[axis]);
    }
    fputs("]: got ", report);
    print_element(report, found, index, digits);
    fputs(", expected ", report);
    print_element(report, expected, index, digits);
    fputc('\n', report);
}

// `type` is the one that the two had before they were widened.
static bool elements_match(FILE *report, const char *label, tn_type type, const tn_tensor *found,
                           const tn_tensor *expected, tolerance allowed) {
    int64_t count = element_count(found), wrong = 0, first = 0, worst = 0;
    double largest = 0;
    for (int64_t i = 0; i < count; i++) {
        double error = mismatch(found, expected, i, allowed);
        if (error == 0) continue;
        if (wrong++ == 0) first = i;
        if (error > largest) {
            largest = error;
            worst = i;
        }
    }
    if (!wrong) return true;

    fprintf(report, "  %s: %" PRId64 " of %" PRId64 " elements differ", label, wrong, count);
    if (family_of(type) == FLOATS || family_of(type) == COMPLEX_NUMBERS)
        fprintf(report, ", by up to %.3g (rtol %g, atol %g)", largest, allowed.rtol, allowed.atol);
    fputc('\n', report);
    int digits = type == TN_FLOAT64 || type == TN_COMPLEX128 ? 17 : 9;
    print_pair(report, "first", found, expected, first, digits);
    if (worst != first) print_pair(report, "worst", found, expected, worst, digits);
    return false;
}

static bool tensors_match(FILE *report, const char *label, const tn_tensor *found,
                          const tn_tensor *expected, tolerance allowed) {
    bool alike = found->type == expected->type && found->rank == expected->rank;
    for (int axis = 0; alike && axis < found->rank; axis++)
        alike = found->shape[axis] == expected->shape[axis];
    if (!alike) {
        fprintf(report, "  %s: got ", label);
        print_type(report, found);
        fputs(", expected ", report);
        print_type(report, expected);
        fputc('\n', report);
        return false;
    }
    pool scratch = {0};
    tn_tensor a, b;
    bool match = false;
    if (widen_tensor(&scratch, found, &a) && widen_tensor(&scratch, expected, &b))
        match =
            elements_match(report, label, found->type, &a, &b, with_defaults(allowed, found->type));
    else
        fprintf(report, "  %s: %s\n", label, failure_message());
    pool_release(&scratch);
    return match;
}

static const char *describe_structure(pool *memory, int count, bool is_sequence) {
    if (count == TN_ABSENT) return "an empty optional";
    return is_sequence ? pool_format(memory, "a sequence of %d", count) : "a tensor";
}

bool values_match(FILE *report, const char *label, const tn_tensor *found, int found_count,
                  const value *expected, bool is_sequence, tolerance allowed) {
    pool scratch = {0};
    bool match = found_count == expected->count;
    if (!match)
        fprintf(report, "  %s: got %s, expected %s\n", label,
                describe_structure(&scratch, found_count, is_sequence),
                describe_structure(&scratch, expected->count, is_sequence));
    for (int i = 0; match && i < found_count; i++) {
        const char *name = is_sequence ? pool_format(&scratch, "%s, element %d", label, i) : label;
        match = tensors_match(report, name, &found[i], &expected->tensors[i], allowed);
    }
    pool_release(&scratch);
    return match;
}

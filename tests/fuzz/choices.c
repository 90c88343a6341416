#include "choices.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/error.h"

#define ONE_OF(array) (array)[below(TN_COUNT(array))]

void seed_choices(unsigned seed) {
    srand48(seed);
}

int below(int count) {
    return (int)(lrand48() % count);
}

bool one_in(int count) {
    return below(count) == 0;
}

int64_t other_integer(int64_t old) {
    static const int edges[] = {7, 8, 16, 31, 32, 40, 56, 62, 63};
    uint64_t nudge = (uint64_t)below(3) - 1;
    switch (below(8)) {
    case 0: return (int64_t)((uint64_t)old + nudge);
    case 1: return (int64_t)((uint64_t)old * (one_in(2) ? 2 : UINT64_MAX));
    case 2: return (int64_t)(((uint64_t)1 << ONE_OF(edges)) * (one_in(3) ? UINT64_MAX : 1) + nudge);
    case 3: return below(70);
    case 4: return -below(6);
    default: return below(5);
    }
}

int64_t other_size(int64_t old) {
    int64_t size = other_integer(old);
    return size < 0 ? ~size : size;
}

double other_real(double old) {
    static const double edges[] = {0,      -0.0,   1,       -1,       0.5,       2,  1e-30,
                                   0x1p31, 0x1p63, FLT_MAX, INFINITY, -INFINITY, NAN};
    return one_in(2) ? ONE_OF(edges) : one_in(2) ? -old : (double)other_integer(0);
}

tn_type some_type(void) {
    static const tn_type usual[] = {TN_FLOAT32, TN_FLOAT16, TN_INT64, TN_INT32,
                                    TN_INT8,    TN_UINT8,   TN_BOOL,  TN_STRING};
    return one_in(2) ? ONE_OF(usual) : (tn_type)(1 + below(TN_FLOAT6_E3M2));
}

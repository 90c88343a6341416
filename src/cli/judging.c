#include "judging.h"

#include <math.h>

static double or_default(double value) {
    return isnan(value) ? -1 : value;
}

tn_compare_options compare_options(const arguments *given) {
    tn_tolerance *tolerances = NULL;
    int count = 0;
    APPEND(given->memory, tolerances, count,
           (tn_tolerance){NULL, or_default(given->rtol), or_default(given->atol)});
    for (int i = 0; i < given->tolerances.count; i++) {
        named_pair pair = given->tolerances.items[i];
        APPEND(given->memory, tolerances, count,
               (tn_tolerance){pair.name, or_default(pair.first), or_default(pair.second)});
    }
    return (tn_compare_options){.size = sizeof(tn_compare_options),
                                .tolerances = tolerances,
                                .tolerance_count = count,
                                .finite = given->finite};
}

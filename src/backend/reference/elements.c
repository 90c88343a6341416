#include "backend/reference/elements.h"

#include <string.h>

void tn_read_elements(tn_type type, const void *data, const tn_scalar *offsets, tn_scalar *values,
                      int count) {
    switch (type) {
#define X(type, c_type, field)                                                                     \
    case type:                                                                                     \
        for (int i = 0; i < count; i++) {                                                          \
            c_type element;                                                                        \
            memcpy(&element, (const char *)data + offsets[i].integer * (int64_t)sizeof element,    \
                   sizeof element);                                                                \
            values[i].field = (__typeof__(values->field))element;                                  \
        }                                                                                          \
        break;
        TN_NATIVE_TYPES(X)
#undef X
    default:
        for (int i = 0; i < count; i++) values[i] = tn_read_element(type, data, offsets[i].integer);
    }
}

void tn_write_elements(tn_type type, void *data, int64_t first, int64_t stride, tn_scalars values,
                       int count) {
    switch (type) {
#define X(type, c_type, field)                                                                     \
    case type:                                                                                     \
        for (int i = 0; i < count; i++) {                                                          \
            c_type element = (c_type)values.at[i * values.step].field;                             \
            memcpy((char *)data + (first + i * stride) * (int64_t)sizeof element, &element,        \
                   sizeof element);                                                                \
        }                                                                                          \
        break;
        TN_NATIVE_TYPES(X)
#undef X
    default:
        for (int i = 0; i < count; i++)
            tn_write_element(type, data, first + i * stride, values.at[i * values.step]);
    }
}

#include "tensors.h"

#include "report.h"
#include "unicode.h"

#include <inttypes.h>
#include <math.h>

family family_of(tn_type type) {
    switch (type) {
    case TN_STRING: return STRINGS;
    case TN_BOOL: return BOOLEANS;
    case TN_COMPLEX64:
    case TN_COMPLEX128: return COMPLEX_NUMBERS;
    case TN_INT2:
    case TN_INT4:
    case TN_INT8:
    case TN_INT16:
    case TN_INT32:
    case TN_INT64:
    case TN_UINT2:
    case TN_UINT4:
    case TN_UINT8:
    case TN_UINT16:
    case TN_UINT32:
    case TN_UINT64: return INTEGERS;
    default: return FLOATS;
    }
}

int64_t element_count(const tn_tensor *tensor) {
    uint64_t count = 1; // an empty tensor's other sizes may be huge
    for (int axis = 0; axis < tensor->rank; axis++) count *= (uint64_t)tensor->shape[axis];
    return (int64_t)count;
}

bool convert_tensor(pool *memory, const tn_tensor *tensor, tn_type type, tn_tensor *converted) {
    tn_tensor source = *tensor;
    *converted = source;
    if (source.type == type) return true;
    int64_t count = element_count(&source);
    converted->type = type;
    converted->data = pool_allocate(memory, tn_type_bytes(type, count), 1);
    return count == 0 ||
           succeeded(tn_convert(source.type, source.data, type, converted->data, count));
}

bool widen_tensor(pool *memory, const tn_tensor *tensor, tn_tensor *wide) {
    static const tn_type widest[] = {[FLOATS] = TN_FLOAT64,
                                     [COMPLEX_NUMBERS] = TN_COMPLEX128,
                                     [INTEGERS] = TN_INT64,
                                     [BOOLEANS] = TN_INT64,
                                     [STRINGS] = TN_STRING};
    tn_type type = tensor->type == TN_UINT64 ? TN_UINT64 : widest[family_of(tensor->type)];
    return convert_tensor(memory, tensor, type, wide);
}

bool has_nan(const tn_tensor *tensor) {
    enum { PIECE = 1024 };
    int64_t count = family_of(tensor->type) == FLOATS ? element_count(tensor) : 0;
    for (int64_t first = 0; first < count; first += PIECE) {
        float piece[PIECE];
        int64_t length = count - first < PIECE ? count - first : PIECE;
        const char *start = (const char *)tensor->data + tn_type_bytes(tensor->type, first);
        if (tn_convert(tensor->type, start, TN_FLOAT32, piece, length) != TN_OK) return false;
        for (int64_t i = 0; i < length; i++)
            if (isnan(piece[i])) return true;
    }
    return false;
}

double real_element(const tn_tensor *wide, int64_t index) {
    if (wide->type == TN_INT64) return (double)((const int64_t *)wide->data)[index];
    if (wide->type == TN_UINT64) return (double)((const uint64_t *)wide->data)[index];
    return ((const double *)wide->data)[index];
}

void print_element(FILE *stream, const tn_tensor *wide, int64_t index, int digits) {
    const double *numbers = wide->data;
    const tn_string *strings = wide->data;
    switch (wide->type) {
    case TN_STRING: print_quoted(stream, strings[index].bytes, strings[index].length); break;
    case TN_INT64: fprintf(stream, "%" PRId64, ((const int64_t *)wide->data)[index]); break;
    case TN_UINT64: fprintf(stream, "%" PRIu64, ((const uint64_t *)wide->data)[index]); break;
    case TN_COMPLEX128:
        fprintf(stream, "%.*g%+.*gi", digits, numbers[2 * index], digits, numbers[2 * index + 1]);
        break;
    default: fprintf(stream, "%.*g", digits, numbers[index]);
    }
}

void print_sizes(FILE *stream, const int64_t *sizes, int rank) {
    fputc('[', stream);
    for (int axis = 0; axis < rank; axis++)
        fprintf(stream, "%s%" PRId64, axis ? ", " : "", sizes[axis]);
    fputc(']', stream);
}

void print_type(FILE *stream, const tn_tensor *tensor) {
    fputs(tn_type_name(tensor->type), stream);
    print_sizes(stream, tensor->shape, tensor->rank);
}

void print_byte_count(FILE *stream, double count) {
    static const char *const units[] = {"bytes", "kB", "MB", "GB", "TB"};
    int unit = 0;
    for (; count >= 1000 && unit + 1 < COUNT_OF(units); unit++) count /= 1000;
    fprintf(stream, "%.*f %s", unit > 0, count, units[unit]);
}

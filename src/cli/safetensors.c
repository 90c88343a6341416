#include "safetensors.h"

#include "report.h"
#include "unicode.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8, MOST_DEPTH = 64 };

bool is_safetensors(bytes file) {
    return file.size > LENGTH_BYTES + 1 && memcmp(file.data + 5, "\0\0\0{", 4) == 0;
}

// ---- JSON ----

typedef struct json {
    pool *memory;
    const char *at; // in a terminated copy
} json;

static bool take(json *j, char wanted) {
    j->at += strspn(j->at, " \t\r\n");
    if (*j->at != wanted) return false;
    j->at++;
    return true;
}

static bool read_code_unit(json *j, uint32_t *unit) {
    char digits[5] = "";
    for (int i = 0; i < 4; i++)
        if (!isxdigit((unsigned char)(digits[i] = *j->at++))) return false;
    *unit = (uint32_t)strtoul(digits, NULL, 16);
    return true;
}

// After a backslash. Returns the bytes written, or 0.
static int read_escape(json *j, char *target) {
    static const char written[] = "\"\\/bfnrt", meant[] = "\"\\/\b\f\n\r\t";
    const char *plain = *j->at ? strchr(written, *j->at) : NULL;
    uint32_t character, low;
    if (plain) {
        j->at++;
        *target = meant[plain - written];
        return 1;
    }
    if (!take(j, 'u') || !read_code_unit(j, &character)) return 0;
    if (character >> 10 == 0xD800 >> 10) {
        if (!take(j, '\\') || !take(j, 'u') || !read_code_unit(j, &low)) return 0;
        character = 0x10000 + ((character & 0x3FF) << 10 | (low & 0x3FF));
    }
    return encode_utf8(character, target);
}

static const char *read_string(json *j) {
    if (!take(j, '"')) return NULL;
    const char *close = j->at;
    while (*close && *close != '"') close += *close == '\\' && close[1] ? 2 : 1;
    if (!*close) return NULL;
    char *text = pool_allocate(j->memory, (size_t)(close - j->at) + 1, 1), *end = text;
    while (j->at < close) {
        int written = 1;
        if ((*end = *j->at++) == '\\') written = read_escape(j, end);
        if (!written) return NULL;
        end += written;
    }
    *end = '\0';
    return take(j, '"') ? text : NULL;
}

static bool read_naturals(json *j, int64_t **numbers, int *count) {
    if (!take(j, '[')) return false;
    if (take(j, ']')) return true;
    do {
        char *end;
        int64_t number = strtoll(j->at, &end, 10);
        if (end == j->at || number < 0) return false;
        j->at = end;
        APPEND(j->memory, *numbers, *count, number);
    } while (take(j, ','));
    return take(j, ']');
}

static bool skip_value(json *j, int depth) {
    bool is_object = take(j, '{');
    if (!is_object && !take(j, '[')) {
        if (*j->at == '"') return read_string(j);
        size_t length = strcspn(j->at, ",]}");
        j->at += length;
        return length;
    }
    if (take(j, is_object ? '}' : ']')) return true;
    do {
        if (depth > MOST_DEPTH || (is_object && !(read_string(j) && take(j, ':'))) ||
            !skip_value(j, depth + 1))
            return false;
    } while (take(j, ','));
    return take(j, is_object ? '}' : ']');
}

// ---- Tensors ----

static tn_type type_named(const char *name) {
    static const char *const names[] = {
        [TN_FLOAT32] = "F32",         [TN_UINT8] = "U8",           [TN_INT8] = "I8",
        [TN_UINT16] = "U16",          [TN_INT16] = "I16",          [TN_INT32] = "I32",
        [TN_INT64] = "I64",           [TN_BOOL] = "BOOL",          [TN_FLOAT16] = "F16",
        [TN_FLOAT64] = "F64",         [TN_UINT32] = "U32",         [TN_UINT64] = "U64",
        [TN_COMPLEX64] = "C64",       [TN_BFLOAT16] = "BF16",      [TN_FLOAT8_E4M3FN] = "F8_E4M3",
        [TN_FLOAT8_E5M2] = "F8_E5M2", [TN_FLOAT8_E8M0] = "F8_E8M0"};
    for (int type = 0; name && type < COUNT_OF(names); type++)
        if (names[type] && strcmp(names[type], name) == 0) return (tn_type)type;
    return TN_UNDEFINED;
}

static bool read_tensor(json *j, bytes data, tn_tensor *tensor) {
    int64_t *shape = NULL, *offsets = NULL, count = 1;
    int offset_count = 0;
    if (!take(j, '{')) return false;
    do {
        const char *key = read_string(j);
        if (!key || !take(j, ':')) return false;
        bool read = strcmp(key, "dtype") == 0   ? (tensor->type = type_named(read_string(j))) != 0
                    : strcmp(key, "shape") == 0 ? read_naturals(j, &shape, &tensor->rank)
                    : strcmp(key, "data_offsets") == 0 ? read_naturals(j, &offsets, &offset_count)
                                                       : skip_value(j, 0);
        if (!read) return false;
    } while (take(j, ','));
    for (int k = 0; k < tensor->rank; k++)
        if (__builtin_mul_overflow(count, shape[k], &count) || count > INT64_MAX / 128)
            return false;
    if (offset_count != 2 || !tensor->type || offsets[0] > offsets[1] ||
        (uint64_t)offsets[1] > data.size ||
        (size_t)(offsets[1] - offsets[0]) != tn_type_bytes(tensor->type, count))
        return false;
    tensor->shape = shape;
    tensor->data = (void *)(data.data + offsets[0]);
    return take(j, '}');
}

bool parse_safetensors(pool *memory, bytes file, weight_list *weights) {
    uint64_t length;
    memcpy(&length, file.data, sizeof length);
    if (length > file.size - LENGTH_BYTES) return fail("the safetensors file is cut short");
    char *header = memcpy(pool_allocate(memory, length + 1, 1), file.data + LENGTH_BYTES, length);
    bytes data = {file.data + LENGTH_BYTES + length, file.size - LENGTH_BYTES - length};
    json j = {memory, header};
    bool fine = take(&j, '{');
    if (fine && take(&j, '}')) return true;
    while (fine) {
        tn_named_tensor weight = {.name = read_string(&j)};
        if (!weight.name || !take(&j, ':')) break;
        if (strcmp(weight.name, "__metadata__") == 0)
            fine = skip_value(&j, 0);
        else if (read_tensor(&j, data, &weight.tensor))
            APPEND(memory, weights->items, weights->count, weight);
        else
            return fail("tensor '%s' is cut short, damaged or of an unknown type", weight.name);
        if (fine && take(&j, '}')) return true;
        fine = fine && take(&j, ',');
    }
    return fail("the safetensors header is damaged");
}

// A file is a magic string, a version, the header's length, the header and the elements. The
// header is a Python dictionary: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
#include "npy.h"

#include "report.h"
#include "tensors.h"
#include "unicode.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char magic[] = "\x93NUMPY";
enum { MAGIC_SIZE = sizeof magic - 1, MAX_RANK = 64, HEADER_ALIGNMENT = 64 };

static const struct {
    const char *code;
    tn_type type;
} numpy_types[] = {
    {"f2", TN_FLOAT16},     {"f4", TN_FLOAT32}, {"f8", TN_FLOAT64}, {"c8", TN_COMPLEX64},
    {"c16", TN_COMPLEX128}, {"i1", TN_INT8},    {"i2", TN_INT16},   {"i4", TN_INT32},
    {"i8", TN_INT64},       {"u1", TN_UINT8},   {"u2", TN_UINT16},  {"u4", TN_UINT32},
    {"u8", TN_UINT64},      {"b1", TN_BOOL},
};

// ---- Reading ----

// How the file lays its elements out.
typedef struct layout {
    char kind; // NumPy's letter
    bool big_endian;
    bool column_major;
    size_t item_size;
} layout;

bool is_npy(bytes file) {
    return file.size >= MAGIC_SIZE && memcmp(file.data, magic, MAGIC_SIZE) == 0;
}

// The text of a key's value, up to the header's end; "" if there is no such key.
static const char *find_value(const char *header, const char *key) {
    const char *found = strstr(header, key);
    if (!found) return "";
    found += strlen(key);
    if (*found != '\'' && *found != '"') return "";
    return found + 1 + strspn(found + 1, ": ");
}

static bool parse_type(pool *memory, const char *text, npy_array *array, layout *stored) {
    if (*text == '[') return fail("the array has a structured type, which no tensor has");
    if (*text != '\'' && *text != '"') return fail("the array's header names no type");
    text++;
    stored->big_endian = *text == '>';
    text += strspn(text, "<>|=");
    const char *code = pool_format(memory, "%.*s", (int)strcspn(text, "'\""), text);
    stored->kind = code[0];

    tn_type *type = &array->tensor.type;
    for (int i = 0; i < COUNT_OF(numpy_types); i++)
        if (strcmp(numpy_types[i].code, code) == 0) *type = numpy_types[i].type;
    array->untyped = !strcmp(code, "V1") || !strcmp(code, "V2") || !strcmp(code, "f1");
    if (array->untyped) *type = code[1] == '1' ? TN_UINT8 : TN_UINT16;
    if (*type != TN_UNDEFINED) {
        stored->item_size = tn_type_bytes(*type, 1);
        return true;
    }
    if (stored->kind == 'U' || stored->kind == 'S') {
        char *end;
        long length = strtol(code + 1, &end, 10);
        *type = TN_STRING;
        stored->item_size = (size_t)length * (stored->kind == 'U' ? 4 : 1);
        if (!*end && length > 0 && length <= INT32_MAX) return true;
    }
    if (stored->kind != 'O') return fail("no tensor has NumPy's type '%.20s'", code);
    record_failure("the array holds pickled Python objects, which Tenon does not load");
    return fail_more("save strings with astype(str), and a sequence as NAME/0, NAME/1 and so on");
}

static bool parse_shape(pool *memory, const char *text, tn_tensor *tensor) {
    int64_t *shape = pool_allocate(memory, MAX_RANK, sizeof *shape);
    tensor->shape = shape;
    if (*text++ != '(') return false;
    while (text += strspn(text, " ,L"), *text != ')') {
        if (!isdigit((unsigned char)*text) || tensor->rank == MAX_RANK) return false;
        char *end;
        errno = 0;
        shape[tensor->rank++] = strtoll(text, &end, 10);
        if (errno) return false;
        text = end;
    }
    return true;
}

// The bytes that the elements take, or SIZE_MAX if no memory could hold them.
static size_t stored_size(const tn_tensor *tensor, size_t item_size) {
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0) return 0;
    size_t size = item_size;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(size, tensor->shape[axis], &size)) return SIZE_MAX;
    return size;
}

static void copy_to_row_major(uint8_t *target, const uint8_t *source, const tn_tensor *tensor,
                              size_t item_size) {
    int64_t count = element_count(tensor);
    for (int64_t index = 0; index < count; index++) {
        int64_t rest = index, from = 0;
        for (int axis = tensor->rank - 1; axis >= 0; axis--) {
            from = from * tensor->shape[axis] + rest % tensor->shape[axis];
            rest /= tensor->shape[axis];
        }
        memcpy(target + index * item_size, source + from * item_size, item_size);
    }
}

static void swap_bytes(uint8_t *data, size_t size, const layout *stored) {
    size_t word = stored->item_size;
    if (stored->kind == 'S') return;
    if (stored->kind == 'U') word = 4;
    if (stored->kind == 'c') word /= 2;
    for (size_t start = 0; start < size; start += word)
        for (size_t low = start, high = start + word - 1; low < high; low++, high--) {
            uint8_t held = data[low];
            data[low] = data[high];
            data[high] = held;
        }
}

// Strings are padded with zeros to one length: bytes for 'S', UCS-4 for 'U'. UTF-8 is never longer
// than UCS-4, so it takes that text's place.
static bool decode_strings(pool *memory, tn_tensor *tensor, const layout *stored) {
    int64_t count = element_count(tensor);
    tn_string *strings = pool_allocate(memory, count, sizeof *strings);
    for (int64_t index = 0; index < count; index++) {
        char *item = (char *)tensor->data + index * stored->item_size;
        size_t length = stored->kind == 'S' ? stored->item_size : 0;
        for (size_t at = 0; stored->kind == 'U' && at < stored->item_size; at += 4) {
            uint32_t character;
            memcpy(&character, item + at, sizeof character);
            int used = encode_utf8(character, item + length);
            if (!used) return fail("string %" PRId64 " is not valid Unicode", index);
            length += used;
        }
        while (length && !item[length - 1]) length--;
        strings[index] = (tn_string){item, length};
    }
    tensor->data = strings;
    return true;
}

// Splits a file into its header, as text, and what follows.
static bool split_file(pool *memory, bytes file, const char **header, bytes *body) {
    if (!is_npy(file)) return fail("this is not a NumPy array");
    if (file.size < MAGIC_SIZE + 6) return fail("the array is cut short in its header");
    int version = file.data[MAGIC_SIZE];
    if (version < 1 || version > 3) return fail("version %d of .npy is not known", version);
    size_t length_size = version == 1 ? 2 : 4, start = MAGIC_SIZE + 2 + length_size;
    uint32_t length = 0;
    memcpy(&length, file.data + MAGIC_SIZE + 2, length_size);
    if (length > file.size - start) return fail("the array is cut short in its header");
    *header = memcpy(pool_allocate(memory, (size_t)length + 1, 1), file.data + start, length);
    *body = (bytes){file.data + start + length, file.size - start - length};
    return true;
}

bool parse_npy(pool *memory, bytes file, npy_array *array) {
    *array = (npy_array){0};
    tn_tensor *tensor = &array->tensor;
    const char *header;
    bytes body;
    layout stored = {0};
    if (!split_file(memory, file, &header, &body) ||
        !parse_type(memory, find_value(header, "descr"), array, &stored))
        return false;
    if (!parse_shape(memory, find_value(header, "shape"), tensor))
        return fail("the shape in the array's header is damaged");
    stored.column_major = *find_value(header, "fortran_order") == 'T';

    size_t size = stored_size(tensor, stored.item_size);
    if (size == SIZE_MAX) return fail("the shape in the array's header is impossibly large");
    if (size > body.size)
        return fail("the array is cut short: it has %zu bytes of elements, and its shape needs %zu",
                    body.size, size);
    uint8_t *data = pool_allocate(memory, size, 1);
    tensor->data = data;
    if (stored.column_major)
        copy_to_row_major(data, body.data, tensor, stored.item_size);
    else
        memcpy(data, body.data, size);
    if (stored.big_endian) swap_bytes(data, size, &stored);
    for (size_t i = 0; tensor->type == TN_BOOL && i < size; i++) data[i] = data[i] != 0;
    return tensor->type != TN_STRING || decode_strings(memory, tensor, &stored);
}

// ---- Writing ----

static const char *numpy_code(tn_type type) {
    for (int i = 0; i < COUNT_OF(numpy_types); i++)
        if (numpy_types[i].type == type) return numpy_types[i].code;
    return NULL;
}

// Fills `characters`, if it is not NULL, and returns their number. The text is valid UTF-8.
static size_t to_characters(tn_string text, uint32_t *characters) {
    size_t count = 0;
    for (size_t at = 0; at < text.length; count++) {
        uint32_t character;
        at += decode_utf8(text.bytes + at, text.length - at, &character);
        if (characters) characters[count] = character;
    }
    return count;
}

// Returns the strings' type code: Unicode if they all are, else bytes.
static const char *encode_strings(pool *memory, const tn_tensor *tensor, bytes *body) {
    const tn_string *strings = tensor->data;
    int64_t count = element_count(tensor);
    bool unicode = true;
    for (int64_t i = 0; i < count; i++) unicode &= is_utf8(strings[i].bytes, strings[i].length);
    size_t longest = 1;
    for (int64_t i = 0; i < count; i++) {
        size_t length = unicode ? to_characters(strings[i], NULL) : strings[i].length;
        if (length > longest) longest = length;
    }
    size_t item_size = longest * (unicode ? 4 : 1);
    void *data = pool_allocate(memory, count, item_size);
    for (int64_t i = 0; i < count; i++) {
        if (unicode)
            to_characters(strings[i], (uint32_t *)data + i * longest);
        else if (strings[i].length)
            memcpy((char *)data + i * longest, strings[i].bytes, strings[i].length);
    }
    *body = (bytes){data, count * item_size};
    return pool_format(memory, "%c%zu", unicode ? 'U' : 'S', longest);
}

static bytes format_header(pool *memory, const char *code, const tn_tensor *tensor) {
    const char *shape = "";
    for (int axis = 0; axis < tensor->rank; axis++)
        shape = pool_format(memory, "%s%" PRId64 ",", shape, tensor->shape[axis]);
    const char *text = pool_format(
        memory, "{'descr': '<%s', 'fortran_order': False, 'shape': (%s), }", code, shape);

    enum { START = MAGIC_SIZE + 4 };
    int size = (START + (int)strlen(text) + HEADER_ALIGNMENT) / HEADER_ALIGNMENT * HEADER_ALIGNMENT;
    int length = size - START;
    const char *header = pool_format(memory, "%s%c%c%c%c%-*s\n", magic, 1, 0, length & 0xff,
                                     length >> 8, length - 1, text);
    return (bytes){(const uint8_t *)header, size};
}

bool format_npy(pool *memory, const char *name, const tn_tensor *tensor, bytes *header,
                bytes *body) {
    if (tensor->type == TN_STRING) {
        *header = format_header(memory, encode_strings(memory, tensor, body), tensor);
        return true;
    }
    tn_tensor saved = *tensor;
    if (!numpy_code(saved.type)) {
        tn_type integer = saved.type == TN_UINT4 || saved.type == TN_UINT2 ? TN_UINT8 : TN_INT8;
        tn_type wider = family_of(saved.type) == FLOATS ? TN_FLOAT32 : integer;
        note("NumPy has no %s, so '%s' is saved as %s", tn_type_name(saved.type), name,
             tn_type_name(wider));
        if (!convert_tensor(memory, tensor, wider, &saved)) return false;
    }
    *header = format_header(memory, numpy_code(saved.type), &saved);
    *body = (bytes){saved.data, tn_type_bytes(saved.type, element_count(&saved))};
    return true;
}

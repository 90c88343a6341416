#include "values.h"

#include "npy.h"
#include "report.h"
#include "tensors.h"
#include "zip.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

value_set empty_values(pool *memory, const char *role, port_list ports) {
    return (value_set){memory, role, ports, pool_allocate(memory, ports.count, sizeof(value))};
}

const char *quoted_port_names(const value_set *set, bool only_missing) {
    const char *names = "";
    for (int i = 0; i < set->ports.count; i++) {
        const tn_port *port = set->ports.items[i];
        if (only_missing && (set->values[i].given || is_optional(port))) continue;
        names = pool_format(set->memory, "%s%s'%s'", names, *names ? ", " : "", port->name);
    }
    return names;
}

static bool list_ports(const value_set *set) {
    if (!set->ports.count) return fail_more("the model has no %ss", set->role);
    return fail_more("the model's %ss are %s", set->role, quoted_port_names(set, false));
}

// The value of the port at `index`, which nothing may have filled before.
static value *claim(value_set *set, int index) {
    value *slot = &set->values[index];
    if (slot->given) {
        record_failure("%s '%s' is given twice", set->role, set->ports.items[index]->name);
        return NULL;
    }
    slot->given = true;
    return slot;
}

// N, if `text` is `prefix` followed by the number N; else -1.
static int number_after(const char *text, const char *prefix) {
    size_t length = strlen(prefix);
    if (strncmp(text, prefix, length) != 0 || !isdigit((unsigned char)text[length])) return -1;
    char *end;
    long number = strtol(text + length, &end, 10);
    return *end || number > INT_MAX ? -1 : (int)number;
}

// ---- Arrays ----

// Gives an untyped array the port's type, packing the elements if they are narrower than a byte.
static bool adopt_port_type(const tn_port *port, tn_tensor *tensor) {
    int bits = (int)tn_type_bytes(port->type, 8);
    bool numpy_lacks_it = port->type >= TN_BFLOAT16;
    if (!numpy_lacks_it || tn_type_bytes(port->type, 1) != tn_type_bytes(tensor->type, 1)) {
        record_failure("'%s' is %s, but its array has a type that NumPy does not name", port->name,
                       tn_type_name(port->type));
        return fail_more("save it with astype(numpy.float32), or an integer type");
    }
    uint8_t *data = tensor->data;
    int64_t count = element_count(tensor);
    for (int64_t i = 0; bits < 8 && i < count; i++) {
        unsigned element = data[i] & ((1U << bits) - 1), shift = i * bits % 8;
        data[i * bits / 8] = (shift ? data[i * bits / 8] : 0) | element << shift;
        if (shift + bits > 8) data[i * bits / 8 + 1] = element >> (8 - shift);
    }
    tensor->type = port->type;
    return true;
}

static bool append_array(value_set *set, int index, npy_array array) {
    value *slot = &set->values[index];
    if (array.untyped && !adopt_port_type(set->ports.items[index], &array.tensor)) return false;
    APPEND(set->memory, slot->tensors, slot->count, array.tensor);
    return true;
}

// One array for a sequence stands for its slices along the first axis.
static bool append_slices(value_set *set, int index, npy_array array) {
    const tn_tensor *whole = &array.tensor;
    int64_t most = element_count(whole) ? INT_MAX / 2 : UINT16_MAX;
    if (whole->rank == 0 || whole->shape[0] > most)
        return fail("'%s' is a sequence; save its elements as NAME/0, NAME/1 and so on",
                    set->ports.items[index]->name);
    for (int64_t i = 0; i < whole->shape[0]; i++) {
        npy_array slice = array;
        slice.tensor.rank--;
        slice.tensor.shape++;
        size_t size = tn_type_bytes(whole->type, element_count(&slice.tensor));
        slice.tensor.data = (char *)whole->data + i * size;
        if (!append_array(set, index, slice)) return false;
    }
    return true;
}

static bool read_npy(value_set *set, int index, bytes file) {
    npy_array array;
    if (!parse_npy(set->memory, file, &array) || !claim(set, index)) return false;
    return holds_sequence(set->ports.items[index]) ? append_slices(set, index, array)
                                                   : append_array(set, index, array);
}

// ---- Archives ----

typedef struct archive {
    bytes file;
    zip_directory directory;
    bool *used; // for each member
} archive;

static bool has_key(const char *member_name, const char *key) {
    size_t length = strlen(key);
    return strncmp(member_name, key, length) == 0 &&
           (!member_name[length] || strcmp(member_name + length, ".npy") == 0);
}

// Marks the member as used. NULL if there is none.
static const zip_member *take_member(archive *from, const char *key) {
    for (int i = 0; i < from->directory.count; i++) {
        if (from->used[i] || !has_key(from->directory.members[i].name, key)) continue;
        from->used[i] = true;
        return &from->directory.members[i];
    }
    return NULL;
}

static bool read_sequence_members(value_set *set, int index, archive *from) {
    const char *name = set->ports.items[index]->name;
    for (int element = 0;; element++) {
        const zip_member *member =
            take_member(from, pool_format(set->memory, "%s/%d", name, element));
        if (!member) return true;
        bytes contents;
        npy_array array;
        if ((element == 0 && !claim(set, index)) ||
            !read_zip_member(set->memory, from->file, member, &contents) ||
            !parse_npy(set->memory, contents, &array) || !append_array(set, index, array))
            return fail_more("in %s", member->name);
    }
}

static bool read_member(value_set *set, int index, archive *from, const char *key) {
    const zip_member *member = take_member(from, key);
    bytes contents;
    return !member ||
           (read_zip_member(set->memory, from->file, member, &contents) &&
            read_npy(set, index, contents)) ||
           fail_more("in %s", member->name);
}

static bool read_npz(value_set *set, const char *path, bytes file) {
    archive from = {.file = file};
    if (!read_zip_directory(set->memory, file, &from.directory)) return false;
    from.used = pool_allocate(set->memory, from.directory.count, sizeof(bool));
    for (int i = 0; i < set->ports.count; i++)
        if (!read_member(set, i, &from, set->ports.items[i]->name)) return false;
    for (int i = 0; i < set->ports.count; i++) {
        if (holds_sequence(set->ports.items[i]) && !read_sequence_members(set, i, &from))
            return false;
        // numpy.savez gives these names to the arrays that it is passed by position.
        if (!read_member(set, i, &from, pool_format(set->memory, "arr_%d", i))) return false;
    }
    for (int i = 0; path && i < from.directory.count; i++)
        if (!from.used[i])
            warn("%s in %s is not one of the model's %ss", from.directory.members[i].name, path,
                 set->role);
    return true;
}

bool read_archived_values(value_set *set, bytes file) {
    return read_npz(set, NULL, file);
}

// ---- ONNX's .pb files ----

static void *copy_of(pool *memory, const void *data, size_t size) {
    void *copy = pool_allocate(memory, size, 1);
    return size ? memcpy(copy, data, size) : copy;
}

static tn_tensor copy_tensor(pool *memory, tn_tensor tensor) {
    int64_t count = element_count(&tensor);
    tensor.shape = copy_of(memory, tensor.shape, tensor.rank * sizeof(int64_t));
    tensor.data = copy_of(memory, tensor.data, tn_type_bytes(tensor.type, count));
    tn_string *strings = tensor.data;
    for (int64_t i = 0; tensor.type == TN_STRING && i < count; i++)
        strings[i].bytes = copy_of(memory, strings[i].bytes, strings[i].length);
    return tensor;
}

// Protocol buffers do not say what they are, so a port's kind decides how the bytes are read. The
// file is for the port whose name it holds, else for the one at `fallback`.
static int port_for_proto(const value_set *set, bytes file, int fallback) {
    tn_kind tried = fallback >= 0 ? set->ports.items[fallback]->kind : TN_TENSOR;
    tn_proto *proto = NULL;
    int named = -1;
    if (tn_proto_parse(file.data, file.size, tried, &proto) == TN_OK && proto->name)
        named = find_port(set->ports, proto->name);
    tn_proto_destroy(proto);
    // A model may list one output twice.
    if (named >= 0 && fallback >= 0 &&
        strcmp(set->ports.items[named]->name, set->ports.items[fallback]->name) == 0)
        return fallback;
    return named >= 0 ? named : fallback;
}

static bool read_proto(value_set *set, int index, bytes file) {
    tn_proto *proto;
    value *slot = claim(set, index);
    if (!slot ||
        !succeeded(tn_proto_parse(file.data, file.size, set->ports.items[index]->kind, &proto)))
        return false;
    for (int i = 0; i < proto->count; i++)
        APPEND(set->memory, slot->tensors, slot->count,
               copy_tensor(set->memory, proto->tensors[i]));
    slot->count = proto->count;
    tn_proto_destroy(proto);
    return true;
}

// ---- Files and folders ----

// The port that a file's name points to: NAME.ext, ROLE_N.ext, or anything if there is one port.
static int port_for_path(const value_set *set, const char *path) {
    const char *slash = strrchr(path, '/');
    char *stem = pool_format(set->memory, "%s", slash ? slash + 1 : path);
    char *dot = strrchr(stem, '.');
    if (dot) *dot = '\0';
    int index = find_port(set->ports, stem);
    if (index < 0) index = number_after(stem, pool_format(set->memory, "%s_", set->role));
    if (index < 0 || index >= set->ports.count) return set->ports.count == 1 ? 0 : -1;
    return index;
}

static bool has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    return dot && strcmp(dot + 1, extension) == 0;
}

static bool check_fetched(bytes file) {
    static const char pointer[] = "version https://git-lfs";
    if (file.size < strlen(pointer) || memcmp(file.data, pointer, strlen(pointer)) != 0)
        return true;
    return fail("this is a Git LFS pointer; fetch the real file with `git lfs pull`");
}

bool read_contents(value_set *set, int index, const char *path, bytes file) {
    if (!check_fetched(file)) return false;
    if (is_zip(file))
        return index < 0 ? read_npz(set, path, file)
                         : fail("an .npz file names its own arrays, so it takes no NAME=");
    if (!is_npy(file) && !has_extension(path, "pb"))
        return fail(
            "this is not NumPy's .npz or .npy format, nor named as one of ONNX's .pb files");
    if (index < 0) {
        index = port_for_path(set, path);
        if (!is_npy(file)) index = port_for_proto(set, file, index);
    }
    if (index >= 0) return is_npy(file) ? read_npy(set, index, file) : read_proto(set, index, file);
    record_failure("cannot tell which %s this is; give it as NAME=FILE", set->role);
    return list_ports(set);
}

static bool read_folder(value_set *set, const char *folder) {
    for (int number = 0;; number++) {
        const char *path = pool_format(set->memory, "%s/%s_%d.pb", folder, set->role, number);
        bool in_range = number < set->ports.count;
        if (!path_exists(path)) {
            if (in_range) continue;
            return true;
        }
        bytes file;
        if (!read_file(set->memory, path, &file)) return false;
        int index = port_for_proto(set, file, in_range ? number : -1);
        if (index < 0) {
            record_failure("%s matches none of the model's %ss", path, set->role);
            return list_ports(set);
        }
        if (!check_fetched(file) || !read_proto(set, index, file)) return fail_more("in %s", path);
    }
}

bool read_values(value_set *set, const char *source) {
    if (is_folder(source)) return read_folder(set, source);
    const char *path = source;
    int index = -1;
    const char *first_equals = path_exists(source) ? NULL : strchr(source, '=');
    // Either the name or the path may hold another "=".
    for (const char *equals = first_equals; equals && index < 0; equals = strchr(path, '=')) {
        index =
            find_port(set->ports, pool_format(set->memory, "%.*s", (int)(equals - source), source));
        path = equals + 1;
    }
    if (first_equals && index < 0) {
        record_failure("there is no file %s, and no %s named '%.*s'", source, set->role,
                       (int)(first_equals - source), source);
        return list_ports(set);
    }
    bytes file;
    if (!read_file(set->memory, path, &file)) return false;
    return read_contents(set, index, path, file) || fail_more("in %s", path);
}

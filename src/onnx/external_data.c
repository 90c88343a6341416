// Weights that lie in files beside the model. A model from a stranger must not be able to read
// other files into its outputs, so a location has to stay in the model's folder, symbolic links
// resolved.
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "onnx/read.h"
#include "onnx/schema.h"

tn_bytes tn_entry_value(tn_bytes entry, const char *key) {
    tn_bytes found = {0}, value = {(const uint8_t *)"", 0};
    for (tn_field field; tn_next_field(&entry, &field);) {
        if (field.number == ENTRY_KEY) found = tn_field_bytes(&field);
        if (field.number == ENTRY_VALUE) value = tn_field_bytes(&field);
    }
    bool same = found.data && found.size == strlen(key) && memcmp(found.data, key, found.size) == 0;
    return same ? value : (tn_bytes){0};
}

static tn_bytes find_entry(tn_bytes tensor, const char *key) {
    tn_bytes found = {0};
    for (tn_field field; tn_next_field(&tensor, &field);) {
        if (field.number != TENSOR_EXTERNAL_DATA) continue;
        tn_bytes value = tn_entry_value(tn_field_bytes(&field), key);
        if (value.data) found = value;
    }
    return found;
}

// Zero if it is absent.
static uint64_t find_number(tn_bytes tensor, const char *key, const char *name) {
    tn_bytes digits = find_entry(tensor, key);
    uint64_t number = 0;
    for (size_t i = 0; i < digits.size; i++) {
        unsigned digit = digits.data[i] - (unsigned)'0';
        if (digit > 9 || number > INT64_MAX / 10)
            tn_raise(TN_INVALID_MODEL, "the external data of tensor %s has no valid %s", name, key);
        number = 10 * number + digit;
    }
    return number;
}

static bool climbs_out(const char *location) {
    int depth = 0;
    for (const char *part = location; *part && depth >= 0; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", 2) == 0)
            depth--;
        else if (length != 1 || part[0] != '.')
            depth++;
        part += length;
    }
    return location[0] == '/' || depth < 0;
}

static bool lies_under(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return strcmp(folder, "/") == 0 || (strncmp(path, folder, length) == 0 && path[length] == '/');
}

// A Hugging Face cache links REPOSITORY/snapshots/REVISION/NAME to REPOSITORY/blobs/HASH.
static bool is_blob_of_snapshot(const char *path, const char *folder) {
    static const char blobs[] = "/blobs", snapshots[] = "/snapshots/";
    size_t parent = (size_t)(strrchr(path, '/') - path);
    if (parent < strlen(blobs)) return false;
    size_t repository = parent - strlen(blobs);
    return strncmp(path + repository, blobs, strlen(blobs)) == 0 &&
           strncmp(path, folder, repository) == 0 &&
           strncmp(folder + repository, snapshots, strlen(snapshots)) == 0;
}

// A blob may be a link in turn, to CACHE/blobs/PREFIX/HASH, where the cache keeps one copy for all
// its repositories. A marker tells that folder from any other of its name.
static bool is_shared_blob(tn_arena *arena, const char *path, const char *folder) {
    static const char snapshots[] = "/snapshots/";
    for (const char *end = strstr(folder, snapshots); end; end = strstr(end + 1, snapshots)) {
        const char *repository = memrchr(folder, '/', (size_t)(end - folder));
        if (!repository) continue;
        const char *store = tn_format(arena, "%.*s/blobs", (int)(repository - folder), folder);
        if (lies_under(path, store) &&
            access(tn_format(arena, "%s/.huggingface-shared-blobs", store), F_OK) == 0)
            return true;
    }
    return false;
}

// The model may itself be a link, into the same folder as its data's.
static bool lies_beside(const char *path, const char *model) {
    char real[PATH_MAX];
    if (!model || !realpath(model, real)) return false;
    size_t length = (size_t)(strrchr(real, '/') - real) + 1;
    return strncmp(path, real, length) == 0 && !strchr(path + length, '/');
}

static _Noreturn void refuse_outside(const char *name, const char *location) {
    tn_raise(TN_INVALID_MODEL,
             "tensor %s keeps its data in %s, which is outside the model's folder\n"
             "  external data must lie beside the model or below it, and links may not lead out",
             name, location);
}

static tn_bytes map_data_file(tn_reader *reader, const char *location, const char *name) {
    if (!reader->folder)
        tn_raise(TN_INVALID_ARGUMENT,
                 "tensor %s keeps its data in the file %s, and no folder was given to look in\n"
                 "  load the model from its path, or name its folder",
                 name, location);
    if (climbs_out(location)) refuse_outside(name, location);
    const char *path = tn_format(reader->arena, "%s/%s", reader->folder, location);
    char real[PATH_MAX], folder[PATH_MAX];
    if (!realpath(path, real) || !realpath(reader->folder, folder)) {
        int code = errno;
        if (code != ENOENT)
            tn_raise(TN_IO_ERROR, "cannot open the external data file %s: %s", path,
                     strerror_r(code, real, sizeof(real)));
        tn_raise(TN_IO_ERROR,
                 "the model's external data file %s is missing\n"
                 "  it holds the weights, such as %s; copy or download it along with the model",
                 path, name);
    }
    if (!lies_under(real, folder) && !is_blob_of_snapshot(real, folder) &&
        !is_shared_blob(reader->arena, real, folder) && !lies_beside(real, reader->path))
        refuse_outside(name, location);
    TN_PUSH(reader->arena, reader->data_paths, path);
    return tn_map_file(reader->arena, real);
}

static tn_bytes data_file(tn_reader *reader, const char *location, const char *name) {
    if (reader->weights.data) return reader->weights;
    reader->data_files.arena = reader->arena;
    const tn_bytes *known = tn_name_get(&reader->data_files, location);
    if (known) return *known;
    tn_bytes mapped = map_data_file(reader, location, name);
    tn_name_set(&reader->data_files, location, TN_COPY(reader->arena, tn_bytes, &mapped, 1));

    // A pointer file can be longer than the few weights that it stands for.
    static const char pointer[] = "version https://git-lfs";
    enum { LONGEST_POINTER = 1024 };
    if (mapped.size == 0 || (mapped.size >= strlen(pointer) && mapped.size < LONGEST_POINTER &&
                             memcmp(mapped.data, pointer, strlen(pointer)) == 0))
        tn_refuse_known_format(mapped, location, "the model's external data");
    return mapped;
}

const void *tn_read_external_data(tn_reader *reader, tn_bytes tensor, const char *name,
                                  size_t size) {
    tn_field spelt = {.type = TN_WIRE_BYTES, .bytes = find_entry(tensor, "location")};
    if (!spelt.bytes.size)
        tn_raise(TN_INVALID_MODEL, "tensor %s has external data, but names no file", name);
    const char *location = tn_field_name(reader->arena, &spelt);
    uint64_t offset = find_number(tensor, "offset", name);
    uint64_t length = find_number(tensor, "length", name);
    if (length && length != size)
        tn_raise(TN_INVALID_MODEL,
                 "tensor %s has %" PRIu64
                 " bytes of external data, but its type and shape take %zu",
                 name, length, size);
    tn_bytes file = data_file(reader, location, name);
    if (offset > file.size || size > file.size - offset)
        tn_raise(
            TN_INVALID_MODEL,
            "the external data file %s is truncated: it has %zu bytes, and tensor %s needs %zu "
            "from byte %" PRIu64 "\n  download or export it again, together with the model",
            location, file.size, name, size, offset);
    return file.data + offset;
}

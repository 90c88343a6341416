// Format 1 of the engine file, which docs/engine-format.md defines. Every size is known before the
// first byte is written, and each section ends with its checksum, so a file is written in one pass
// and every byte of it is checked on load.
#include "runtime/engine_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "onnx/read.h"
#include "onnx/write.h"

// Stored engines hold every number and layout from here to the first function.
enum { FORMAT_VERSION = 1, ALIGNMENT = 64, CHUNK_BYTES = 1 << 20 };
enum { SECTION_NETWORK = 1, SECTION_WEIGHTS = 2, SECTION_OPTIONS = 3, SECTION_BLOB = 4 };

enum {
    OPTION_DEVICE = 1,
    OPTION_PRECISION = 2,
    OPTION_SHAPE = 3,
    OPTION_ARCHITECTURE = 4,
    OPTION_DETERMINISTIC = 5,
    OPTION_UNOPTIMIZED = 6,
    OPTION_SEALED = 7,
    OPTION_MIN_SHAPE = 8,
    OPTION_MAX_SHAPE = 9,
    OPTION_ARCHITECTURES = 10,
    OPTION_KEEP_FLOAT32 = 11,
};
enum { SHAPE_NAME = 1, SHAPE_SIZE = 2 };

static const uint8_t magic[8] = {0x89, 'T', 'E', 'N', 'O', 'N', '\r', '\n'};

typedef struct file_header {
    uint8_t magic[8];
    uint32_t version;
    uint32_t zero;
    uint64_t file_size;
    char writer[24]; // Tenon's version
    tn_hash checksum;
} file_header;

typedef struct section_header {
    uint32_t kind;
    uint32_t blob_kind;
    uint64_t size;
    tn_hash blob_key;
    uint8_t zeros[32];
} section_header;

_Static_assert(sizeof(file_header) == ALIGNMENT && sizeof(section_header) == ALIGNMENT, "layout");
_Static_assert(ALIGNMENT % TN_WEIGHT_ALIGNMENT == 0, "weights must stay aligned in the file");
_Static_assert(offsetof(tn_build_options, keep_float32_count) + sizeof(size_t) ==
                   sizeof(tn_build_options),
               "a new build option needs a tag in put_options and read_options");

// With its header, its padding and its checksum.
static uint64_t section_span(uint64_t size) {
    return (sizeof(section_header) + size + sizeof(tn_hash) + ALIGNMENT - 1) / ALIGNMENT *
           ALIGNMENT;
}

static tn_hash header_checksum(const file_header *header) {
    return tn_hash_bytes((tn_hash){0}, header, offsetof(file_header, checksum));
}

// ---- Writing ----

static void put_shapes(tn_wire_writer *wire, int tag, const tn_named_shape *shapes, int count) {
    for (int i = 0; i < count; i++) {
        int message = tn_open_message(wire, tag);
        tn_put_name(wire, SHAPE_NAME, shapes[i].name);
        for (int axis = 0; axis < shapes[i].rank; axis++)
            tn_put_integer(wire, SHAPE_SIZE, shapes[i].shape[axis]);
        tn_close_message(wire, message);
    }
}

static void put_options(tn_wire_writer *wire, const tn_build_options *build,
                        tn_device_kind device) {
    tn_put_integer(wire, OPTION_DEVICE, device);
    tn_put_integer(wire, OPTION_PRECISION, build->precision);
    put_shapes(wire, OPTION_SHAPE, build->shapes, build->shape_count);
    tn_put_integer(wire, OPTION_ARCHITECTURE, build->architecture);
    tn_put_integer(wire, OPTION_DETERMINISTIC, build->deterministic);
    tn_put_integer(wire, OPTION_UNOPTIMIZED, build->unoptimized);
    tn_put_integer(wire, OPTION_SEALED, build->sealed);
    put_shapes(wire, OPTION_MIN_SHAPE, build->min_shapes, build->min_shape_count);
    put_shapes(wire, OPTION_MAX_SHAPE, build->max_shapes, build->max_shape_count);
    for (int i = 0; i < build->architecture_count; i++)
        tn_put_integer(wire, OPTION_ARCHITECTURES, build->architectures[i]);
    for (int i = 0; i < build->keep_float32_count; i++)
        tn_put_name(wire, OPTION_KEEP_FLOAT32, build->keep_float32[i]);
}

static tn_bytes encode_options(tn_arena *arena, const tn_build_options *build,
                               tn_device_kind device) {
    tn_wire_writer wire = {.arena = arena};
    put_options(&wire, build, device);
    tn_start_emitting(&wire, NULL, arena);
    put_options(&wire, build, device);
    return (tn_bytes){wire.memory, wire.position};
}

// Gathers a section's bytes into the chunks that its checksum is defined over.
typedef struct section_writer {
    tn_output_file *file; // or NULL, to write at `memory`
    uint8_t *memory;
    uint8_t *chunk;
    size_t filled;
    size_t padding; // that the open section needs
    tn_hash checksum;
} section_writer;

static void emit(section_writer *out, const void *data, size_t size) {
    if (out->file)
        tn_write_file(out->file, data, size);
    else
        out->memory = mempcpy(out->memory, data, size);
}

static void flush_chunk(section_writer *out) {
    if (out->filled == 0) return;
    out->checksum = tn_hash_bytes(out->checksum, out->chunk, out->filled);
    emit(out, out->chunk, out->filled);
    out->filled = 0;
}

static void put(void *argument, const void *data, size_t size) {
    section_writer *out = argument;
    for (size_t done = 0; done < size;) {
        size_t room = CHUNK_BYTES - out->filled, taken = size - done < room ? size - done : room;
        memcpy(out->chunk + out->filled, (const uint8_t *)data + done, taken);
        out->filled += taken;
        done += taken;
        if (out->filled == CHUNK_BYTES) flush_chunk(out);
    }
}

static void open_section(section_writer *out, section_header header) {
    out->checksum = (tn_hash){0};
    out->padding = section_span(header.size) - sizeof(header) - header.size - sizeof(tn_hash);
    put(out, &header, sizeof(header));
}

static void close_section(section_writer *out) {
    static const uint8_t zeros[ALIGNMENT];
    put(out, zeros, out->padding);
    flush_chunk(out);
    emit(out, &out->checksum, sizeof(out->checksum));
}

static void write_section(section_writer *out, section_header header, tn_bytes contents) {
    header.size = contents.size;
    open_section(out, header);
    put(out, contents.data, contents.size);
    close_section(out);
}

typedef struct writing {
    tn_engine_target target;
    const tn_network *network;
    const tn_build_options *build;
    tn_device_kind device;
    tn_store *store;
    size_t size;
} writing;

static void write_engine(tn_arena *arena, void *argument) {
    writing *call = argument;
    tn_split_model split = tn_split_network(arena, call->network, "weights");
    tn_bytes options = encode_options(arena, call->build, call->device);
    file_header header = {.version = FORMAT_VERSION, .writer = TN_VERSION};
    memcpy(header.magic, magic, sizeof(magic));
    header.file_size = sizeof(header) + section_span(options.size) +
                       section_span(split.model.size) + section_span(split.weights_size);
    // Other threads may add to the store meanwhile, so its blobs are listed once.
    TN_VECTOR(tn_blob) blobs = {0};
    tn_blob blob;
    for (size_t cursor = 0; call->store && tn_store_next(call->store, &cursor, &blob);) {
        TN_PUSH(arena, blobs, blob);
        header.file_size += section_span(blob.bytes.size);
    }
    header.checksum = header_checksum(&header);

    call->size = header.file_size;
    const char *path = call->target.path;
    if (!path && call->target.capacity < call->size) return;

    section_writer out = {.file = path ? tn_create_file(arena, path) : NULL,
                          .memory = call->target.memory,
                          .chunk = TN_NEW(arena, uint8_t, CHUNK_BYTES)};
    emit(&out, &header, sizeof(header));
    write_section(&out, (section_header){.kind = SECTION_OPTIONS}, options);
    write_section(&out, (section_header){.kind = SECTION_NETWORK}, split.model);
    open_section(&out, (section_header){.kind = SECTION_WEIGHTS, .size = split.weights_size});
    tn_stream_weights(&split, put, &out);
    close_section(&out);
    for (int i = 0; i < blobs.count; i++) {
        blob = blobs.items[i];
        section_header section = {
            .kind = SECTION_BLOB, .blob_kind = blob.kind, .blob_key = blob.key};
        write_section(&out, section, blob.bytes);
    }
    if (path) tn_commit_file(out.file, true);
}

size_t tn_write_engine(tn_engine_target target, const tn_network *network,
                       const tn_build_options *build, tn_device_kind device, tn_store *store) {
    writing call = {target, network, build, device, store, 0};
    tn_check(tn_with_arena(write_engine, &call));
    return call.size;
}

// ---- Reading ----

#define COPY_AGAIN "\n  copy or build it again"

static _Noreturn void damaged(const char *path, const char *how) {
    tn_raise(TN_INVALID_MODEL, "%s is damaged: %s" COPY_AGAIN, path, how);
}

static void check_header(tn_bytes bytes, const char *path) {
    size_t compared = bytes.size < sizeof(magic) ? bytes.size : sizeof(magic);
    if (bytes.size == 0 || memcmp(bytes.data, magic, compared) != 0) {
        tn_refuse_known_format(bytes, path, "a Tenon engine");
        tn_raise(TN_INVALID_MODEL,
                 "%s is not a Tenon engine\n  `tenon build` makes one from an ONNX model", path);
    }
    file_header header;
    if (bytes.size < sizeof(header))
        tn_raise(TN_INVALID_MODEL, "%s is truncated: it has only %zu bytes" COPY_AGAIN, path,
                 bytes.size);
    memcpy(&header, bytes.data, sizeof(header));
    if (!tn_hash_equal(header.checksum, header_checksum(&header)))
        damaged(path, "its header fails its checksum");
    if (header.version != FORMAT_VERSION)
        tn_raise(TN_UNSUPPORTED,
                 "%s has engine format %" PRIu32
                 ", from Tenon %.24s, and Tenon %s reads format %d\n"
                 "  upgrade Tenon, or build the engine again from its ONNX model",
                 path, header.version, header.writer, TN_VERSION, FORMAT_VERSION);
    if (bytes.size < header.file_size)
        tn_raise(TN_INVALID_MODEL,
                 "%s is truncated: it has %zu of its %" PRIu64 " bytes" COPY_AGAIN, path,
                 bytes.size, header.file_size);
    if (bytes.size > header.file_size) damaged(path, "other data follows its end");
}

// The kernel maps pages around each one that is read, so eviction reaches some way back.
static void check_section(tn_bytes file, size_t start, size_t span, const char *path, bool mapped) {
    enum { EVICTED_BEHIND = 4 * CHUNK_BYTES };
    size_t end = start + span - sizeof(tn_hash);
    tn_hash found = {0}, expected;
    for (size_t at = start; at < end; at += CHUNK_BYTES) {
        size_t size = end - at < CHUNK_BYTES ? end - at : CHUNK_BYTES;
        found = tn_hash_bytes(found, file.data + at, size);
        size_t behind = at < EVICTED_BEHIND ? at : EVICTED_BEHIND;
        if (mapped && size == CHUNK_BYTES) tn_evict_mapped(file.data + at - behind, behind + size);
    }
    memcpy(&expected, file.data + end, sizeof(expected));
    if (!tn_hash_equal(found, expected))
        tn_raise(TN_INVALID_MODEL,
                 "%s is damaged: the section at byte %zu fails its checksum" COPY_AGAIN, path,
                 start);
}

static tn_named_shape read_shape(tn_arena *arena, tn_bytes message) {
    const char *name = "";
    TN_VECTOR(int64_t) sizes = {0};
    for (tn_field field; tn_next_field(&message, &field);) {
        if (field.number == SHAPE_NAME) name = tn_field_name(arena, &field);
        if (field.number == SHAPE_SIZE) TN_PUSH(arena, sizes, tn_field_integer(&field));
    }
    if (sizes.count > TN_MAX_RANK)
        tn_raise(TN_UNSUPPORTED, "the shape for %s has more than %d dimensions", name, TN_MAX_RANK);
    return (tn_named_shape){name, sizes.count, TN_COPY(arena, int64_t, sizes.items, sizes.count)};
}

static const tn_named_shape *read_shapes(tn_arena *arena, tn_bytes options, int tag, int *count) {
    TN_VECTOR(tn_named_shape) shapes = {0};
    for (tn_field field; tn_next_field(&options, &field);)
        if (field.number == tag) TN_PUSH(arena, shapes, read_shape(arena, tn_field_bytes(&field)));
    *count = shapes.count;
    return shapes.items;
}

static int read_choice(tn_bytes options, int tag, int greatest, const char *what) {
    int64_t value = 0;
    for (tn_field field; tn_next_field(&options, &field);)
        if (field.number == tag) value = tn_field_integer(&field);
    if (value < 0 || value > greatest)
        tn_raise(TN_UNSUPPORTED,
                 "the engine's %s option is %" PRId64 ", which Tenon %s does not know\n"
                 "  upgrade Tenon, or build the engine again from its ONNX model",
                 what, value, TN_VERSION);
    return (int)value;
}

static void read_options(tn_arena *arena, tn_bytes options, tn_engine_file *file) {
    tn_build_options *build = &file->build;
    build->size = sizeof(*build);
    file->device = read_choice(options, OPTION_DEVICE, TN_DEVICE_REFERENCE, "device");
    build->precision = read_choice(options, OPTION_PRECISION, TN_PRECISION_BF16, "precision");
    build->architecture = read_choice(options, OPTION_ARCHITECTURE, INT_MAX, "architecture");
    build->deterministic = read_choice(options, OPTION_DETERMINISTIC, true, "deterministic");
    build->unoptimized = read_choice(options, OPTION_UNOPTIMIZED, true, "unoptimized");
    build->sealed = read_choice(options, OPTION_SEALED, true, "sealed");
    build->shapes = read_shapes(arena, options, OPTION_SHAPE, &build->shape_count);
    build->min_shapes = read_shapes(arena, options, OPTION_MIN_SHAPE, &build->min_shape_count);
    build->max_shapes = read_shapes(arena, options, OPTION_MAX_SHAPE, &build->max_shape_count);
    tn_names kept = {0};
    tn_bytes rest = options;
    for (tn_field field; tn_next_field(&rest, &field);)
        if (field.number == OPTION_KEEP_FLOAT32) TN_PUSH(arena, kept, tn_field_name(arena, &field));
    build->keep_float32 = kept.items;
    build->keep_float32_count = kept.count;
    TN_VECTOR(int) architectures = {0};
    for (tn_field field; tn_next_field(&options, &field);)
        if (field.number == OPTION_ARCHITECTURES)
            TN_PUSH(arena, architectures, (int)tn_field_integer(&field));
    build->architectures = architectures.items;
    build->architecture_count = architectures.count;
}

typedef struct reading {
    const char *path; // or what messages call `given`
    const tn_bytes *given;
    tn_engine_file file;
    tn_bytes sections[SECTION_OPTIONS + 1]; // those that a file has exactly one of
    bool verified;                          // from here on, messages do not name the file
} reading;

static void take_section(reading *call, const section_header *header, tn_bytes contents) {
    if (header->kind >= SECTION_NETWORK && header->kind <= SECTION_OPTIONS) {
        if (call->sections[header->kind].data) damaged(call->path, "a section appears twice");
        call->sections[header->kind] = contents;
    } else if (header->kind == SECTION_BLOB && header->blob_kind >= TN_BLOB_TUNING &&
               header->blob_kind <= TN_BLOB_NOTE) {
        TN_PUSH(&call->file.network->arena, call->file.blobs,
                (tn_blob){header->blob_kind, header->blob_key, contents});
    }
}

static tn_bytes aligned_copy(tn_arena *arena, tn_bytes bytes) {
    uint8_t *copy = TN_NEW(arena, uint8_t, bytes.size + ALIGNMENT);
    copy += -(uintptr_t)copy % ALIGNMENT;
    return (tn_bytes){memcpy(copy, bytes.data, bytes.size), bytes.size};
}

static void read_engine(void *argument) {
    reading *call = argument;
    tn_network *network = call->file.network;
    bool mapped = !call->given;
    tn_bytes bytes = mapped ? tn_map_file(&network->arena, call->path)
                            : aligned_copy(&network->arena, *call->given);
    check_header(bytes, call->path);
    for (size_t at = sizeof(file_header); at < bytes.size;) {
        section_header header;
        size_t left = bytes.size - at;
        if (left < sizeof(header)) damaged(call->path, "its last section is cut short");
        memcpy(&header, bytes.data + at, sizeof(header));
        if (header.size > left || section_span(header.size) > left)
            damaged(call->path, "a section runs past its end");
        check_section(bytes, at, section_span(header.size), call->path, mapped);
        take_section(call, &header, (tn_bytes){bytes.data + at + sizeof(header), header.size});
        at += section_span(header.size);
    }
    for (int kind = SECTION_NETWORK; kind <= SECTION_OPTIONS; kind++)
        if (!call->sections[kind].data) damaged(call->path, "a section is missing");
    call->verified = true;

    read_options(&network->arena, call->sections[SECTION_OPTIONS], &call->file);
    tn_reader reader = {
        .arena = &network->arena, .mapped = mapped, .weights = call->sections[SECTION_WEIGHTS]};
    tn_expect_model(call->sections[SECTION_NETWORK], "the engine's network");
    tn_read_model(&reader, call->sections[SECTION_NETWORK], network);
    if (mapped) tn_evict_mapped(bytes.data, bytes.size);
}

static tn_engine_file read_from(const char *path, const tn_bytes *given) {
    reading call = {.path = path, .given = given, .file.network = tn_network_new()};
    tn_status status = tn_protect(read_engine, &call);
    if (status == TN_OK) return call.file;
    if (call.verified) tn_error_note("in %s", path);
    tn_network_destroy(call.file.network);
    tn_reraise(status);
}

tn_engine_file tn_read_engine_file(const char *path) {
    return read_from(path, NULL);
}

tn_engine_file tn_parse_engine_file(tn_bytes bytes) {
    return read_from("the data", &bytes);
}

bool tn_is_engine_file(const char *path) {
    int descriptor = path ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    if (descriptor < 0) return false;
    uint8_t start[sizeof(magic)];
    bool matches = pread(descriptor, start, sizeof(start), 0) == (ssize_t)sizeof(start) &&
                   memcmp(start, magic, sizeof(magic)) == 0;
    close(descriptor);
    return matches;
}

// The blobs' keys alone decide what is made again. Notes only explain it.
#include "runtime/provenance.h"

#include <string.h>

#include "base/table.h"
#include "base/text.h"

void tn_note_provenance(const tn_device *device) {
    tn_store_note(device->store, "tenon", "Tenon %s", TN_VERSION);
    tn_store_note(device->store, device->backend->name, "%s", device->name);
}

typedef struct comparison {
    const tn_device *device;
    const tn_engine_file *file;
} comparison;

static tn_hash identity(const tn_blob *blob) {
    return tn_hash_integer(blob->key, blob->kind);
}

static bool have_same_bytes(tn_bytes a, tn_bytes b) {
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

// A file's note may hold anything.
static void print_note(tn_text *text, tn_bytes note) {
    enum { LONGEST = 100 };
    if (text->length) tn_print(text, " and ");
    for (size_t i = 0; i < note.size && i < LONGEST; i++)
        tn_print(text, "%c", note.data[i] >= ' ' && note.data[i] <= '~' ? note.data[i] : '?');
}

static void compare(tn_arena *arena, void *argument) {
    const tn_device *device = ((comparison *)argument)->device;
    const tn_engine_file *file = ((comparison *)argument)->file;
    tn_table stored = {.arena = arena};
    for (int i = 0; i < file->blobs.count; i++) {
        tn_hash key = identity(&file->blobs.items[i]);
        tn_table_set(&stored, &key, sizeof key, &file->blobs.items[i]);
    }
    tn_text then = {.arena = arena}, now = {.arena = arena};
    bool compiled = false, tuned = false;
    tn_blob blob;
    for (size_t cursor = 0; tn_store_next(device->store, &cursor, &blob);) {
        tn_hash key = identity(&blob);
        const tn_blob *old = tn_table_get(&stored, &key, sizeof key);
        if (old && have_same_bytes(old->bytes, blob.bytes)) continue;
        tuned |= blob.kind == TN_BLOB_TUNING;
        compiled |= blob.kind == TN_BLOB_DEVICE_CODE || blob.kind == TN_BLOB_HOST_CODE;
        if (blob.kind != TN_BLOB_NOTE || !old) continue;
        print_note(&then, old->bytes);
        print_note(&now, blob.bytes);
    }
    if (!now.length) return;
    // An engine for a named architecture is meant to be tuned where it is opened.
    bool for_elsewhere = file->build.architecture || file->build.architecture_count;
    const char *outcome = compiled && tuned ? "so it was compiled and tuned again"
                          : compiled        ? "so it was compiled again"
                          : tuned           ? "so it was tuned again"
                                            : "and its kernels still serve";
    bool warns = compiled || (tuned && !for_elsewhere);
    tn_log(device->hooks, warns ? TN_WARNING : TN_INFO,
           "the engine was built with %s, and opened with %s, %s%s", tn_text_string(&then),
           tn_text_string(&now), outcome, warns ? "\n  build or save it here to spare that" : "");
}

void tn_report_changes(const tn_device *device, const tn_engine_file *file) {
    tn_check(tn_with_arena(compare, &(comparison){device, file}));
}

// A store has an arena of its own under its lock, since its owner's belongs to one thread at a
// time. Disk work happens outside the lock.
#include "base/store.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/disk_cache.h"
#include "base/table.h"

typedef struct entry {
    tn_blob blob;
    bool forgotten;
} entry;

struct tn_store {
    pthread_mutex_t lock;
    tn_arena arena;
    tn_table index;
    TN_VECTOR(entry *) entries;
    tn_disk_cache disk;
};

static void destroy_store(void *argument) {
    tn_store *store = argument;
    tn_disk_cache_close(&store->disk);
    tn_arena_release(&store->arena);
    pthread_mutex_destroy(&store->lock);
}

tn_store *tn_store_create(tn_arena *arena, const char *folder) {
    tn_store *store = TN_NEW(arena, tn_store, 1);
    pthread_mutex_init(&store->lock, NULL);
    store->index.arena = &store->arena;
    store->disk = tn_disk_cache_open(folder);
    tn_defer(arena, destroy_store, store);
    return store;
}

static entry *find(const tn_store *store, tn_blob_kind kind, tn_hash key) {
    const uint64_t words[] = {kind, key.low, key.high};
    return tn_table_get(&store->index, words, sizeof(words));
}

typedef struct insertion {
    tn_store *store;
    tn_blob blob;
} insertion;

// Bytes that are replaced stay where they are, for whoever still holds them.
static void insert(void *argument) {
    insertion *call = argument;
    tn_store *store = call->store;
    tn_blob *blob = &call->blob;
    uint8_t *copy = TN_NEW(&store->arena, uint8_t, blob->bytes.size + 1);
    if (blob->bytes.size) memcpy(copy, blob->bytes.data, blob->bytes.size);
    blob->bytes.data = copy;
    entry *found = find(store, blob->kind, blob->key);
    if (!found) {
        found = TN_NEW(&store->arena, entry, 1);
        found->forgotten = true; // until it is whole
        TN_PUSH(&store->arena, store->entries, found);
        const uint64_t words[] = {blob->kind, blob->key.low, blob->key.high};
        tn_table_set(&store->index, words, sizeof(words), found);
    }
    *found = (entry){.blob = *blob};
}

static tn_bytes keep(tn_store *store, tn_blob blob) {
    insertion call = {store, blob};
    pthread_mutex_lock(&store->lock);
    tn_status status = tn_protect(insert, &call);
    pthread_mutex_unlock(&store->lock);
    return status == TN_OK ? call.blob.bytes : (tn_bytes){0};
}

static tn_bytes mark(tn_store *store, tn_blob_kind kind, tn_hash key, bool forgotten) {
    pthread_mutex_lock(&store->lock);
    entry *found = find(store, kind, key);
    if (found) found->forgotten = forgotten;
    tn_bytes bytes = found ? found->blob.bytes : (tn_bytes){0};
    pthread_mutex_unlock(&store->lock);
    return bytes;
}

static tn_hash key_on_disk(tn_hash key, const char *maker) {
    return maker ? tn_hash_string(key, maker) : key;
}

tn_bytes tn_store_get_made_by(tn_store *store, tn_blob_kind kind, tn_hash key, const char *maker) {
    tn_bytes bytes = mark(store, kind, key, false);
    if (bytes.data) return bytes;
    tn_bytes read = tn_disk_cache_read(&store->disk, kind, key_on_disk(key, maker));
    if (read.data) bytes = keep(store, (tn_blob){kind, key, read});
    free((void *)read.data);
    return bytes;
}

tn_bytes tn_store_put_made_by(tn_store *store, tn_blob blob, const char *maker) {
    tn_disk_cache_write(&store->disk,
                        (tn_blob){blob.kind, key_on_disk(blob.key, maker), blob.bytes});
    return keep(store, blob);
}

tn_bytes tn_store_get(tn_store *store, tn_blob_kind kind, tn_hash key) {
    return tn_store_get_made_by(store, kind, key, NULL);
}

tn_bytes tn_store_put(tn_store *store, tn_blob blob) {
    return tn_store_put_made_by(store, blob, NULL);
}

bool tn_store_adopt(tn_store *store, tn_blob blob) {
    return keep(store, blob).data != NULL;
}

void tn_store_note(tn_store *store, const char *subject, const char *format, ...) {
    char text[256] = "";
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    tn_hash key = tn_hash_string((tn_hash){0}, subject);
    keep(store, (tn_blob){TN_BLOB_NOTE, key, {(const uint8_t *)text, strlen(text)}});
}

void tn_store_forget(tn_store *store, tn_blob_kind kind, tn_hash key) {
    mark(store, kind, key, true);
}

bool tn_store_next(tn_store *store, size_t *cursor, tn_blob *blob) {
    bool found = false;
    pthread_mutex_lock(&store->lock);
    while (!found && *cursor < (size_t)store->entries.count) {
        const entry *next = store->entries.items[(*cursor)++];
        found = !next->forgotten;
        if (found) *blob = next->blob;
    }
    pthread_mutex_unlock(&store->lock);
    return found;
}

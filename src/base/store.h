// Compiled code and tuning choices, keyed by a hash of all that they were made from. A store holds
// what one engine has used, which its file keeps, in front of the user's disk cache. A disk cache
// that is absent, damaged or read-only only costs time. Safe from any thread; nothing here raises
// but tn_store_create.
#pragma once

#include "base/file.h"
#include "base/hash.h"

// Engine files hold these values.
typedef enum tn_blob_kind {
    TN_BLOB_TUNING = 1,
    TN_BLOB_DEVICE_CODE = 2,
    TN_BLOB_HOST_CODE = 3,
    TN_BLOB_NOTE = 4,
} tn_blob_kind;

typedef struct tn_blob {
    tn_blob_kind kind;
    tn_hash key;
    tn_bytes bytes;
} tn_blob;

typedef struct tn_store tn_store;

// `folder` is as tn_runtime_options.cache. The store, and every blob's bytes, last as the arena
// does.
tn_store *tn_store_create(tn_arena *arena, const char *folder);

// The blob's bytes, aligned to 16; NULL data on a miss.
tn_bytes tn_store_get(tn_store *store, tn_blob_kind kind, tn_hash key);

// Keeps a copy, on disk too, and returns it; NULL data if memory ran out.
tn_bytes tn_store_put(tn_store *store, tn_blob blob);

// The same two, for a blob whose `maker` the key leaves out. Each maker's is kept apart on disk,
// but one that the store already holds, as from an engine file, serves whoever made it.
tn_bytes tn_store_get_made_by(tn_store *store, tn_blob_kind kind, tn_hash key, const char *maker);
tn_bytes tn_store_put_made_by(tn_store *store, tn_blob blob, const char *maker);

// Keeps a copy of a blob from an engine file, never on disk. False if memory ran out.
bool tn_store_adopt(tn_store *store, tn_blob blob);

// Notes, for people, something that the other blobs were made with, such as "cuDNN 91002". It takes
// the place of any note on the same subject, and is never put on disk.
TN_PRINTF(3) void tn_store_note(tn_store *store, const char *subject, const char *format, ...);

// Leaves a blob out of the engine's file until it is next got or put: a candidate that lost a
// timing.
void tn_store_forget(tn_store *store, tn_blob_kind kind, tn_hash key);

// The blobs for the engine's file, in the order of first use. False past the last.
bool tn_store_next(tn_store *store, size_t *cursor, tn_blob *blob);

// The disk cache behind a store: one checksummed file for each blob. Any number of threads and
// processes may share it. Nothing here raises or sets the error message.
#pragma once

#include "base/store.h"

typedef struct tn_disk_cache {
    int folder;     // a descriptor; negative if there is no cache
    uint64_t limit; // in bytes
} tn_disk_cache;

// `folder` is as tn_runtime_options.cache. One that other users can write to is not used, since the
// cache holds code.
tn_disk_cache tn_disk_cache_open(const char *folder);
void tn_disk_cache_close(tn_disk_cache *cache);

// A copy to free(), followed by a zero byte; NULL data on a miss.
tn_bytes tn_disk_cache_read(const tn_disk_cache *cache, tn_blob_kind kind, tn_hash key);

// Now and then this also trims the cache, on average once for each sixteenth of the limit written.
void tn_disk_cache_write(const tn_disk_cache *cache, tn_blob blob);

// If the cache is past its limit, removes the blobs that were used longest ago.
void tn_disk_cache_trim(const tn_disk_cache *cache);

// A fast 128-bit hash, for tables, cache keys and checksums. It is no defence against an adversary.
// Engine files hold its values, so it must never change.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct tn_hash {
    uint64_t low;
    uint64_t high;
} tn_hash;

// Extends `seed` with more bytes. Start from (tn_hash){0}. Where the pieces split matters.
tn_hash tn_hash_bytes(tn_hash seed, const void *bytes, size_t size);
tn_hash tn_hash_string(tn_hash seed, const char *string);
tn_hash tn_hash_integer(tn_hash seed, int64_t value);

static inline bool tn_hash_equal(tn_hash a, tn_hash b) {
    return a.low == b.low && a.high == b.high;
}

// A hash table from byte strings to pointers, in an arena.
#pragma once

#include "base/arena.h"

typedef struct tn_table_entry {
    const void *key; // the table's own copy, terminated; NULL in an unused entry
    size_t key_size;
    uint64_t hash;
    void *value;
} tn_table_entry;

// Start one as `tn_table table = {.arena = arena}`. To visit it, walk `capacity` entries.
typedef struct tn_table {
    tn_arena *arena;
    tn_table_entry *entries;
    size_t count;
    size_t capacity;
} tn_table;

// NULL if the key is absent.
void *tn_table_get(const tn_table *table, const void *key, size_t key_size);
void tn_table_set(tn_table *table, const void *key, size_t key_size, const void *value);

// The same, keyed by a C string and by an address.
void *tn_name_get(const tn_table *table, const char *name);
void tn_name_set(tn_table *table, const char *name, const void *value);
void *tn_pointer_get(const tn_table *table, const void *pointer);
void tn_pointer_set(tn_table *table, const void *pointer, const void *value);

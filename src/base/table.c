// Open addressing with linear probing, at most half full.
#include "base/table.h"

#include <string.h>

#include "base/hash.h"

static uint64_t hash_key(const void *key, size_t key_size) {
    return tn_hash_bytes((tn_hash){0}, key, key_size).low;
}

// The key's entry, or the unused one where it belongs.
static tn_table_entry *probe(const tn_table *table, const void *key, size_t key_size,
                             uint64_t hash) {
    for (uint64_t i = hash;; i++) {
        tn_table_entry *entry = &table->entries[i & (table->capacity - 1)];
        if (!entry->key) return entry;
        if (entry->hash == hash && entry->key_size == key_size &&
            (key_size == 0 || memcmp(entry->key, key, key_size) == 0))
            return entry;
    }
}

static void grow(tn_table *table) {
    tn_table larger = *table;
    larger.capacity = table->capacity ? 2 * table->capacity : 8;
    larger.entries = TN_NEW(table->arena, tn_table_entry, larger.capacity);
    for (size_t i = 0; i < table->capacity; i++) {
        const tn_table_entry *entry = &table->entries[i];
        if (entry->key) *probe(&larger, entry->key, entry->key_size, entry->hash) = *entry;
    }
    *table = larger;
}

void *tn_table_get(const tn_table *table, const void *key, size_t key_size) {
    return table->count ? probe(table, key, key_size, hash_key(key, key_size))->value : NULL;
}

void tn_table_set(tn_table *table, const void *key, size_t key_size, const void *value) {
    if (table->capacity == 0) grow(table);
    uint64_t hash = hash_key(key, key_size);
    tn_table_entry *entry = probe(table, key, key_size, hash);
    if (!entry->key) {
        if (2 * table->count >= table->capacity) {
            grow(table);
            entry = probe(table, key, key_size, hash);
        }
        char *copy = TN_NEW(table->arena, char, key_size + 1);
        if (key_size) memcpy(copy, key, key_size);
        *entry = (tn_table_entry){.key = copy, .key_size = key_size, .hash = hash};
        table->count++;
    }
    entry->value = (void *)value;
}

void *tn_name_get(const tn_table *table, const char *name) {
    return tn_table_get(table, name, strlen(name));
}

void tn_name_set(tn_table *table, const char *name, const void *value) {
    tn_table_set(table, name, strlen(name), value);
}

void *tn_pointer_get(const tn_table *table, const void *pointer) {
    return tn_table_get(table, (const void *)&pointer, sizeof(pointer));
}

void tn_pointer_set(tn_table *table, const void *pointer, const void *value) {
    tn_table_set(table, (const void *)&pointer, sizeof(pointer), value);
}
